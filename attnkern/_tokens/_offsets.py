"""Where each token lies in the user's text, by a fast tokenizer's offsets, once they are seen to be that text's."""

import functools
import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import regex

from attnkern._tokens._pieces import Range

Words = str | Sequence[str]  # a text, or its words as `is_split_into_words` takes them

_CHARACTER = regex.compile(r"\X")
_NO_LETTER = regex.compile(r"[^\p{L}\p{N}]")
_MARKERS = regex.compile(r"^##|</w>$|@@$")  # by which a token shows whether it starts or ends a word
_NAMES_NO_TEXT = regex.compile(r"<0x\w\w>|\W+unk(nown)?\W+", regex.IGNORECASE)


class Located(NamedTuple):
    text: str
    ranges: list[Range | None]  # for each column, the characters of its token
    is_cut: bool = False  # whether the tokenizer is known to have truncated the text
    blurred: Sequence[Range] = ()  # stretches of several unknown tokens, where it is not known which has which part


def locate(encoding: Any, given: Any) -> Located | None:
    """`given` is a row's text. For a pair it is either side, or both. `None` if the tokens were not made from it."""
    has_both = encoding.n_sequences == 2 and not isinstance(given, str) and len(given) == 2
    sequences, offsets, words, tokens = encoding.sequence_ids, encoding.offsets, encoding.word_ids, encoding.tokens
    special, is_cut = encoding.special_tokens_mask, bool(encoding.overflowing)
    texts: list[str] = []
    ranges: list[Range | None] = [None] * len(tokens)
    for sequence in range(encoding.n_sequences):
        columns = [column for column, found in enumerate(sequences) if found == sequence and not special[column]]
        for text, word_starts in _layouts(given[sequence] if has_both else given):
            if word_starts is not None and any(words[column] >= len(word_starts) for column in columns):
                continue
            shifts = (0 if word_starts is None else word_starts[words[column]] for column in columns)
            found = [(offsets[i][0] + shift, offsets[i][1] + shift) for i, shift in zip(columns, shifts, strict=True)]
            if _spell(text, [tokens[column] for column in columns], found):
                before = sum(len(earlier) + 1 for earlier in texts)
                for column, (start, end) in zip(columns, found, strict=True):
                    ranges[column] = before + start, before + end
                texts.append(text)
                break
    return Located("\n".join(texts), ranges, is_cut) if len(texts) > has_both else None


def _layouts(given: Words) -> Iterator[tuple[str, list[int] | None]]:
    """A text, and where its words start if the offsets are counted from those."""
    if isinstance(given, str):
        yield given, None
        yield given, [word.start() for word in regex.finditer(r"\S+", given)]
    elif all(isinstance(word, str) for word in given):
        yield " ".join(given), [0, *itertools.accumulate(len(word) + 1 for word in given)][:-1]


def _spell(text: str, tokens: list[str], ranges: list[Range]) -> bool:
    """Whether each token is a part of the text that it is said to come from."""
    starts = [start for start, end in ranges if start < end]
    if any(end > len(text) for _, end in ranges) or starts != sorted(starts):
        return False
    strangers = defaultdict(set)
    for token, source in {
        (x, text[start : character_end(text, end)]) for x, (start, end) in zip(tokens, ranges, strict=True)
    }:
        if not _comes_from(token, source):
            strangers[token].add(source)
    # One token that stands for several other texts is the unknown token, whatever it is called.
    return not strangers or (len(strangers) == 1 and len(*strangers.values()) > 1)


def character_end(text: str, end: int) -> int:
    """`end`, moved past any marks that combine with the character before it. Offsets may leave those out."""
    return _CHARACTER.match(text, end - 1).end() if end > 0 else 0  # type: ignore[union-attr]


def _comes_from(token: str, source: str) -> bool:
    """Tokenizers change case, accents and punctuation, and some spell their tokens with a letter for each byte."""
    if _NAMES_NO_TEXT.fullmatch(token):
        return True
    token, letters = _MARKERS.sub("", token), _letters(source)
    if _letters(token) in letters or _letters(token.strip("ĠĊĉč")) in letters:  # the bytes of spaces
        return True
    forms = (unicodedata.normalize(form, x) for form in ("NFC", "NFD", "NFKC") for x in (source, source.lower()))
    return any(token.lstrip("Ġ") in _as_bytes(form) for form in (source, *forms))


def _letters(text: str) -> str:
    return _NO_LETTER.sub("", unicodedata.normalize("NFKD", text).casefold())


def _as_bytes(text: str) -> str:
    return "".join(part for part, _ in _byte_level().pre_tokenize_str(text))


@functools.cache
def _byte_level() -> Any:
    from tokenizers.pre_tokenizers import ByteLevel

    return ByteLevel(add_prefix_space=False, use_regex=False)
