"""Labels that number the words, sentences or lines of any ids."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import regex
import torch
from torch import Tensor

from attnkern._core.interventions import check_name
from attnkern._tokens._pieces import Decoded, Range, TokenReader, rows_of

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}"  # scripts with no spaces between words
_WORD = regex.compile(rf"(?=[{_UNSPACED}])\X|[^\s{_UNSPACED}]+")
_LINE = regex.compile(r"[^\n\r\u2028\u2029]+")
_CLOSERS = r"""[\p{Pe}\p{Pf}\p{Pi}"'*_]*"""
# What may end a sentence: a mark before a space, a mark of a script that sets no space after it, or a line break.
_STOP = regex.compile(
    rf"(?P<mark>[\p{{Sentence_Terminal}}…]++){_CLOSERS}(?=\s)"
    r"|(?P<wide>[。｡！？]++[\p{Pe}\p{Pf}]*)|[\n\r\u2028\u2029]\s*"  # noqa: RUF001
)
_CAPITALISED = regex.compile(r"\p{Lu}\p{Ll}")
_NEXT = regex.compile(r"\s*(\S?)")
_WORD_BEFORE = regex.compile(r"(?r)[\w.]{0,20}")
_LIST_NUMBER = regex.compile(r"(?r)(?<![^\n])[\W_]{0,12}\d{1,3}")
_SHORTEST_WRAPPED_LINE = 40  # characters


def span_labels(tokenizer: Any, ids: Any, by: str = "word", *, language: str = "en") -> tuple[Tensor, list[list[str]]]:
    """Int64 labels `[B, T]` that number each row's spans from 1, and for each row the texts of its spans.

    Special tokens and padding get 0, and end a span. A token that lies across two spans goes to the one that holds
    most of it.

    Args:
        tokenizer: any of transformers' tokenizers, or a processor.
        ids: `[B, T]` or `[T]`, generated ones included, or a batch with `input_ids`.
        by: `"word"`, `"sentence"` or `"line"`.
        language: whose abbreviations, such as "Dr.", end no sentence.
    """
    check_name("value of by", by, ("word", "sentence", "line"))
    split: Callable[[str], Iterator[Range]]
    if by == "sentence":
        split = functools.partial(_sentences, abbreviations=_abbreviations(language))
    else:
        split = functools.partial(_matches, _WORD if by == "word" else _LINE)
    reader, rows = TokenReader(tokenizer), rows_of(ids)
    found = [_label(reader.decode(row), split) for row in rows]
    labels = torch.tensor([labels for labels, _ in found], dtype=torch.int64).view(
        len(rows), -1 if rows and rows[0] else 0
    )
    return labels.to(ids.device) if isinstance(ids, Tensor) else labels, [texts for _, texts in found]


def _label(decoded: Decoded, split: Callable[[str], Iterator[Range]]) -> tuple[list[int], list[str]]:
    text, spans, owners = decoded.text, list[Range](), list[int | None]()
    for is_special, group in itertools.groupby(decoded.ranges, lambda found: found is None):
        ranges = list(group)
        if is_special:
            owners += [None] * len(ranges)
            continue
        tokens = [found for found in ranges if found is not None]
        start, first = tokens[0][0], len(spans)
        parts = (_stripped(text, start + a, start + b) for a, b in split(text[start : tokens[-1][1]]))
        spans += [(a, b) for a, b in parts if a < b]
        owners += [_owner(text, spans, first, token) for token in tokens]
    spans = spans or [(0, 0)]  # for a text of nothing but spaces

    # A span that won no token lies inside tokens of its neighbour, and joins that.
    extents = {owner: spans[owner] for owner in owners if owner is not None}
    joined = set(extents)
    for found, owner in zip(decoded.ranges, owners, strict=True):
        if found is not None and owner is not None:
            for other in set(_overlapping(spans, 0, found)) - joined:
                extents[owner] = min(extents[owner][0], spans[other][0]), max(extents[owner][1], spans[other][1])
                joined.add(other)
    numbers = {owner: number for number, owner in enumerate(sorted(extents), 1)}
    return [0 if owner is None else numbers[owner] for owner in owners], [text[slice(*extents[x])] for x in numbers]


def _overlapping(spans: list[Range], first: int, token: Range) -> range:
    begin = bisect.bisect_right(spans, token[0], first, key=lambda span: span[1])
    return range(begin, bisect.bisect_left(spans, token[1], begin, key=lambda span: span[0]))


def _owner(text: str, spans: list[Range], first: int, token: Range) -> int:
    """Among the spans from `first` on. Spaces between two go with the next, but up to a line break with the last."""
    near = _overlapping(spans, first, token)
    if near:
        return max(near, key=lambda index: min(spans[index][1], token[1]) - max(spans[index][0], token[0]))
    goes_back = near.start == len(spans) or (near.start > first and "\n" in text[token[0] : spans[near.start][0]])
    return max(0, near.start - goes_back)


def _stripped(text: str, start: int, end: int) -> Range:
    part = text[start:end]
    return start + len(part) - len(part.lstrip()), start + len(part.rstrip())


def _matches(pattern: regex.Pattern[str], text: str) -> Iterator[Range]:
    return (match.span() for match in pattern.finditer(text))


def _sentences(text: str, abbreviations: dict[str, bool]) -> Iterator[Range]:
    is_cased, start, line_start = _CAPITALISED.search(text) is not None, 0, 0
    for stop in _STOP.finditer(text):
        following = _NEXT.match(text, stop.end())[1]  # type: ignore[index]
        goes_on = is_cased and following.islower() and not stop["wide"]
        if stop["mark"] == ".":
            word = _WORD_BEFORE.match(text, 0, stop.start())[0]  # type: ignore[index]
            known = abbreviations.get(word, None if is_cased else abbreviations.get(word.title()))
            goes_on |= known is False or (known is True and following.isdigit())
            goes_on |= "." in word.strip(".") and word.replace(".", "").isalpha() and len(word) < 6  # as in U.S.
            goes_on |= _LIST_NUMBER.match(text, 0, stop.start()) is not None
        elif not stop["mark"] and not stop["wide"]:
            goes_on &= stop[0].count("\n") == 1 and stop.start() - line_start >= _SHORTEST_WRAPPED_LINE
            line_start = stop.end()
        if not goes_on:
            yield start, stop.end()
            start = stop.end()
    yield start, len(text)


@functools.cache
def _abbreviations(language: str) -> dict[str, bool]:
    """Moses' list. For each, whether it is an abbreviation only before a number, as "No." is."""
    from sacremoses.corpus import NonbreakingPrefixes  # slow to import

    lists = NonbreakingPrefixes()
    check_name("language", language, sorted(set(lists.available_langs.values())))
    return {entry.split()[0]: "#NUMERIC_ONLY#" in entry for entry in lists.words(language)}
