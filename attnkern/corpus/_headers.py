"""What a column's header says: `Source`, `de`, `German`, `translation.de` or `sentence_deu_Latn`."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import regex

from attnkern.corpus.language_codes import language_names, scripts_and_regions
from attnkern.corpus.text import clean

_SOURCE = dict.fromkeys(("source", "src", "original", "input"), "source")
_ROLES = _SOURCE | dict.fromkeys(("target", "tgt", "trg", "reference", "ref", "output"), "target")
_FILLERS = ("text", "sentence", "sent", "segment", "translation")
_SENTENCE = regex.compile(r"\p{Sentence_Terminal}\W*$|(\S+\s+){3}\S")  # it ends like one, or has four words


class Meaning(NamedTuple):
    role: str | None = None  # "source", "target", or "text" for a header that only says that it holds sentences
    language: str | None = None


def fold(header: str) -> str:
    return clean(header).casefold()


def is_sentence(cell: object) -> bool:
    return isinstance(cell, str) and bool(_SENTENCE.search(cell[:1000]))


def named(columns: Sequence[str], name: str) -> list[int]:
    """The columns with this header, or else with this last part, as `translation.de` has `de`."""
    return (
        [index for index, header in enumerate(columns) if header.strip() == name]
        or [index for index, header in enumerate(columns) if fold(header) == fold(name)]
        or [index for index, header in enumerate(columns) if fold(header).endswith(f".{fold(name)}")]
    )


@functools.lru_cache(maxsize=256)
def meaning(header: str, languages: tuple[str, ...]) -> Meaning:
    """`languages` are the keys of those in use. Each language is also known by what they call it, such as `Deutsch`."""
    if len(header) > 64 or fold(header).endswith((".", "!", "?")):  # a sentence
        return Meaning()
    words = [word for word in re.split(r"[\s_.()\[\]-]+", fold(header)) if word]
    singular = [word.removesuffix("s") for word in words]
    roles = {_ROLES[word] for word in singular if word in _ROLES}
    rest = [word for word, one in zip(words, singular, strict=True) if one not in (*_ROLES, *_FILLERS)]
    if not words or len(roles) > 1 or (len(words) > 1 and "id" in rest):  # `source_id` and `en_id` hold no sentences
        return Meaning()
    if not rest:
        return Meaning(next(iter(roles), "target" if "translation" in singular else "text"))
    names = language_names(languages)
    language = names.get(" ".join(rest)) or (scripts_and_regions().issuperset(rest[1:]) and names.get(rest[0]))
    return Meaning(next(iter(roles), None), language) if language else Meaning()
