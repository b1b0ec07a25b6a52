"""From substrings of a text to flags and labels for its tokens, through the tokenizer's offsets."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Texts = str | Sequence[str]


def token_flags(batch: Any, text: Texts, substring: Texts, *, occurrence: int | str | None = None) -> Tensor:
    """Bool `[B, S]`: true at each token that shares a character with `substring`. The rest is as in `token_labels`."""
    return token_labels(batch, text, [substring], occurrence=occurrence).bool()


def token_labels(
    batch: Any, text: Texts, substrings: Sequence[Texts], *, occurrence: int | str | None = None
) -> Tensor:
    """Int64 `[B, S]`: 1 at the tokens of the first substring, 2 at those of the second and so on, and 0 elsewhere.

    Args:
        batch: what a fast tokenizer returned for `text`. The result has its columns, with padding and special tokens.
        text: a string, or a list of them. After a chat template, it is the text that the template made.
        substrings: each is a string to find in every text, or a list with one for each text. Spaces around it are
            ignored. A substring that is missing, cut off or in one token with another raises.
        occurrence: which to take where a substring occurs more than once: 0 for the first, -1 for the last, or
            `"all"`. Left out, that raises.
    """
    texts, encodings = [text] if isinstance(text, str) else list(text), getattr(batch, "encodings", None)
    if not encodings:
        raise TypeError(
            "batch has no offsets; pass what a fast tokenizer returned, as in tokenizer(text), and not a dict or ids"
        )
    if len(encodings) != len(texts):
        raise ValueError(f"batch has {len(encodings)} rows, but there are {len(texts)} texts")
    if len({len(encoding.ids) for encoding in encodings}) > 1:
        raise ValueError("the rows of batch differ in length; tokenize with padding=True")
    if isinstance(substrings, str) or not substrings:
        raise TypeError(f"substrings must be a list of one or more strings, not {substrings!r}")
    if occurrence not in (None, "all") and type(occurrence) is not int:
        raise ValueError(f"occurrence must be an index or 'all', not {occurrence!r}")
    for entry in substrings:
        if not isinstance(entry, str) and len(entry) != len(texts):
            raise ValueError(f"{entry!r} must be one string, or hold one for each of the {len(texts)} texts")

    labels = torch.zeros(len(texts), len(encodings[0].ids), dtype=torch.int64)
    for row, (whole, encoding) in enumerate(zip(texts, encodings, strict=True)):
        starts, ends = torch.tensor(encoding.offsets, dtype=torch.int64).view(-1, 2).T
        if encoding.n_sequences > 1 or (ends > len(whole)).any():
            raise ValueError(f"row {row} of batch was not made from text {row} alone")
        wanted = [entry if isinstance(entry, str) else entry[row] for entry in substrings]
        for label, substring in enumerate(wanted, 1):
            for start, end in _occurrences(whole, substring, occurrence, row):
                found = (starts < end) & (ends > start) & (ends > starts)
                if not found.any() or start < starts[ends > starts].min() or end > ends.max():
                    raise ValueError(f"the tokens of text {row} do not cover {substring!r}; was it truncated?")
                if others := set(labels[row, found].tolist()) - {0, label}:
                    raise ValueError(f"{wanted[others.pop() - 1]!r} and {substring!r} share a token in text {row}")
                labels[row, found] = label
    return labels


def _occurrences(text: str, substring: str, occurrence: int | str | None, row: int) -> Iterator[tuple[int, int]]:
    """The range of characters of each chosen one, without the spaces around it, which may be other words' tokens."""
    if not isinstance(substring, str) or not substring:
        raise ValueError(f"a substring must be a string of one character or more, not {substring!r}")
    starts = [match.start() for match in re.finditer(f"(?={re.escape(substring)})", text)]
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
    return ((start + substring.index(core), start + substring.index(core) + len(core)) for start in starts)
