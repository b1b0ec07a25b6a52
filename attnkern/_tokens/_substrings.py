"""From substrings of a text to flags and labels for its tokens."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import regex
import torch
from torch import Tensor

from attnkern._tokens._alignment import align
from attnkern._tokens._offsets import Located, character_end, locate
from attnkern._tokens._pieces import Range, TokenReader, rows_of

Texts = str | Sequence[str]

_VISIBLE = regex.compile(r"[^\s\p{C}]")
_LETTER = regex.compile(r"[\p{L}\p{N}]")
_FEWEST_IN_A_ROW = 3  # substrings that stand side by side by chance less often than by intent
_BY_TOKENIZER = "For a target, a processor's batch with images, a slow tokenizer or bare ids, pass tokenizer="


def token_flags(
    batch: Any, text: Any, substring: Texts, *, occurrence: int | str | None = None, tokenizer: Any = None
) -> Tensor:
    """Bool `[B, S]`: true at each token that shares a character with `substring`. The rest is as in `token_labels`."""
    return token_labels(batch, text, [substring], occurrence=occurrence, tokenizer=tokenizer).bool()


def token_labels(
    batch: Any, text: Any, substrings: Sequence[Texts], *, occurrence: int | str | None = None, tokenizer: Any = None
) -> Tensor:
    """Int64 `[B, S]`: 1 at the tokens of the first substring, 2 at those of the second and so on, and 0 elsewhere.

    Args:
        batch: what a tokenizer returned for `text`. The result has its columns, with padding and special tokens.
        text: a string, or a list with one for each row. After a chat template, it is the text that the template made.
            A row that was split into words may be their list. For a pair it is either side, or a tuple of both.
        substrings: each is a string to find in every text, or a list with one for each text. Spaces around it are
            ignored. A substring that is missing, cut off or in one token with another raises.
        occurrence: which to take where a substring occurs more than once: 0 for the first, -1 for the last, or
            `"all"`. Left out, that raises, unless the substrings spell out a passage, as `text.split()` does.
        tokenizer: the tokenizer or processor, where the batch has no offsets for `text`. Then `batch` may also be bare
            ids, and if `text` is its target, the result has the columns of its `labels`.
    """
    if isinstance(substrings, str) or not substrings:
        raise TypeError(f"substrings must be a list of one or more strings, not {substrings!r}")
    if occurrence not in (None, "all") and type(occurrence) is not int:
        raise ValueError(f"occurrence must be an index or 'all', not {occurrence!r}")
    rows = _locate_rows(batch, text, tokenizer)
    for entry in substrings:
        if not isinstance(entry, str) and len(entry) != len(rows):
            raise ValueError(f"{entry!r} must be one string, or hold one for each of the {len(rows)} texts")
    by_row = ([entry if isinstance(entry, str) else entry[row] for entry in substrings] for row in range(len(rows)))
    labels = [_label(rows[row], wanted, occurrence, row) for row, wanted in enumerate(by_row)]
    return torch.tensor(labels, dtype=torch.int64)


def _locate_rows(batch: Any, text: Any, tokenizer: Any) -> list[Located]:
    encodings = getattr(batch, "encodings", None)
    if not encodings and tokenizer is None:
        raise TypeError(f"batch has no offsets, which only a fast tokenizer's own result has. {_BY_TOKENIZER}")
    if encodings:
        if len({len(encoding) for encoding in encodings}) > 1:
            raise ValueError("the rows of batch differ in length; tokenize with padding=True")
        ids = rows_of(batch)
        if [len(row) for row in ids] != [len(encoding) for encoding in encodings]:
            problem = "the rows or columns of batch have changed since it was tokenized, so its offsets are out of date"
        else:
            found = [locate(*pair) for pair in zip(encodings, _texts(text, len(encodings)), strict=True)]
            if None not in found:
                return [row for row in found if row is not None]
            problem = f"row {found.index(None)} of batch was not made from text {found.index(None)}"
        if tokenizer is None:
            raise ValueError(f"{problem}. {_BY_TOKENIZER}")
    return _align_rows(batch, text, TokenReader(tokenizer))


def _align_rows(batch: Any, text: Any, reader: TokenReader) -> list[Located]:
    """With the source or with the target, whichever spells more of the texts out whole."""
    fields = ["input_ids", *["labels"] * (isinstance(batch, Mapping) and "labels" in batch)]
    sides, failed = [], 0
    for field in fields:
        rows = rows_of(batch, field)
        found = [align(reader, row, _joined(x)) for row, x in zip(rows, _texts(text, len(rows)), strict=True)]
        if None in found:
            failed = max(failed, found.index(None))
        else:
            sides.append([row for row in found if row is not None])
    if not sides:
        raise ValueError(f"row {failed} of batch was not made from text {failed}: its ids decode to another text")
    return [row for row, _ in max(sides, key=lambda side: sum(is_whole for _, is_whole in side))]


def _joined(given: Any) -> str:
    return given if isinstance(given, str) else " ".join(_joined(part) for part in given)


def _texts(text: Any, rows: int) -> Sequence[Any]:
    """One entry for each row. The words or the two sides of a lone row need no list around them."""
    if not isinstance(text, str | Sequence) and not hasattr(text, "__len__"):
        raise TypeError(f"text must be a string or a list with one for each row, not {type(text).__name__}")
    texts = [text] if isinstance(text, str) else [list(text)] if rows == 1 and len(text) > 1 else list(text)
    if len(texts) != rows:
        raise ValueError(f"batch has {rows} rows, but there are {len(texts)} texts")
    return texts


def _label(located: Located, wanted: list[str], occurrence: int | str | None, row: int) -> list[int]:
    text, labels = located.text, [0] * len(located.ranges)
    for substring in wanted:
        if not isinstance(substring, str) or not substring:
            raise ValueError(f"a substring must be a string of one character or more, not {substring!r}")
    tokens = sorted((*found, column) for column, found in enumerate(located.ranges) if found and found[0] < found[1])
    starts, reaches = [start for start, _, _ in tokens], list(itertools.accumulate((x[1] for x in tokens), max))
    passage = _passage(text, wanted) if occurrence is None else None
    for label, substring in enumerate(wanted, 1):
        for start, end in [passage[label - 1]] if passage else _occurrences(text, substring, occurrence, row):
            first, last = bisect.bisect_right(reaches, start), bisect.bisect_left(starts, end)
            if first >= last or _is_cut_off(located, (start, end), starts[first], reaches[last - 1]):
                raise ValueError(f"the tokens of text {row} do not cover {substring!r}; was it truncated?")
            if any(a < edge < b for a, b in located.blurred for edge in (start, end)):
                raise ValueError(f"{substring!r} is among unknown tokens in text {row}, which cannot be told apart")
            for column in (column for _, reach, column in tokens[first:last] if reach > start):
                if labels[column] not in (0, label):
                    raise ValueError(f"{wanted[labels[column] - 1]!r} and {substring!r} share a token in text {row}")
                labels[column] = label
    return labels


def _is_cut_off(located: Located, substring: Range, start: int, end: int) -> bool:
    """Whether its tokens, which reach from `start` to `end`, leave out more than the marks that a tokenizer drops."""
    text = located.text
    end = end if located.is_cut and end == max(x[1] for x in located.ranges if x) else character_end(text, end)
    return any(_VISIBLE.search(part) for part in (text[substring[0] : start], text[end : substring[1]]))


def _passage(text: str, substrings: list[str]) -> list[Range] | None:
    """Their places, if there is just one where they follow one another with no letter between them."""
    cores, passages = [substring.strip() or substring for substring in substrings], []
    if len(cores) == 1:
        return None
    for first in regex.finditer(regex.escape(cores[0]), text, overlapped=True):
        found = [first.span()]
        for core in cores[1:]:
            letter = _LETTER.search(text, found[-1][1])
            start = text.find(core, found[-1][1], letter.start() + len(core) if letter else None)
            if start < 0:
                break
            found.append((start, start + len(core)))
        else:
            passages.append(found)
        if len(passages) > 1:
            return None
    if not passages:
        return None
    is_whole = not _LETTER.search(text[: passages[0][0][0]] + text[passages[0][-1][1] :])
    return passages[0] if is_whole or len(cores) >= _FEWEST_IN_A_ROW else None


def _occurrences(text: str, substring: str, occurrence: int | str | None, row: int) -> list[Range]:
    """The range of characters of each chosen one, without the spaces around it, which may be other words' tokens."""
    starts = [match.start() for match in regex.finditer(regex.escape(substring), text, overlapped=True)]
    if not starts:
        raise ValueError(f"{substring!r} is not in text {row}")
    if occurrence is None and len(starts) > 1:
        raise ValueError(
            f"{substring!r} occurs {len(starts)} times in text {row}; pass occurrence=0, -1 or 'all', or a longer one"
        )
    if isinstance(occurrence, int):
        if not -len(starts) <= occurrence < len(starts):
            raise ValueError(f"{substring!r} has no occurrence {occurrence} in text {row}, only {len(starts)} from 0")
        starts = [starts[occurrence]]
    core = substring.strip() or substring
    return [(start + substring.index(core), start + substring.index(core) + len(core)) for start in starts]
