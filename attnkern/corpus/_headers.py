"""What a column's header says: `Source`, `de`, `German`, `translation.de` or `sentence_deu_Latn`."""

import functools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from attnkern._imports import require
from attnkern.corpus._text import clean

_ROLES = {
    **dict.fromkeys(("source", "src", "original", "input"), "source"),
    **dict.fromkeys(("target", "tgt", "trg", "reference", "ref", "output"), "target"),
}
_FILLERS = ("text", "sentence", "sent", "segment", "translation")
_LONGEST = 64  # characters; a longer cell is a sentence


class Meaning(NamedTuple):
    role: str | None = None  # "source", "target", or "text" for a header that only says that it holds sentences
    language: str | None = None


def fold(header: str) -> str:
    return clean(header).casefold()


def language_key(code: str) -> str:
    """The same for `de`, `de-CH`, `deu_Latn` and `ger`."""
    first = re.split("[-_]", code.lower())[0]
    return _english_names().get(first, first)


def meaning(header: str, languages: Collection[str] = ()) -> Meaning:
    """`languages` are the keys of those in use. Each language is also known by what they call it, such as `Deutsch`."""
    if len(header) > _LONGEST or fold(header).endswith((".", "!", "?")):
        return Meaning()
    words = [word for word in re.split(r"[\s_.()\[\]-]+", fold(header)) if word]
    singular = [word.removesuffix("s") for word in words]
    roles = {_ROLES[word] for word in singular if word in _ROLES}
    rest = [word for word, one in zip(words, singular, strict=True) if one not in (*_ROLES, *_FILLERS)]
    if not words or len(roles) > 1:
        return Meaning()
    if not rest:
        return Meaning(next(iter(roles), "target" if "translation" in singular else "text"))
    names = _names(frozenset(languages))
    language = names.get(" ".join(rest))
    if language is None and all(word in _variants() for word in rest[1:]):
        language = names.get(rest[0])
    if language is None or (language == "id" and len(words) > 1 and rest == ["id"]):  # `source_id` is no Indonesian
        return Meaning()
    return Meaning(next(iter(roles), None), language)


def _babel() -> Any:
    return require("babel", "reading a table's header")


@functools.cache
def _english_names() -> dict[str, str]:
    """From the codes and the English name of each language to its key."""
    babel = _babel()
    known = {code: name for code, name in babel.Locale("en").languages.items() if "_" not in code}
    aliases = {code: alias.split("_")[0] for code, alias in babel.core.get_global("language_aliases").items()}
    keys = {code: code for code in known} | {code: alias for code, alias in aliases.items() if alias in known}
    return {fold(name): keys[code] for code, name in known.items()} | keys


@functools.cache
def _names(languages: frozenset[str]) -> dict[str, str]:
    babel = _babel()
    names = {language: language for language in languages}
    for speaker in filter(babel.localedata.exists, sorted(languages)):
        called = babel.Locale(speaker).languages
        names |= {fold(called[language]): language for language in languages if language in called}
    return names | _english_names()


@functools.cache
def _variants() -> frozenset[str]:
    """What may follow a language: a script or a region. `XX` is mBART's, and `en_id` is not Indonesia's English."""
    english = _babel().Locale("en")
    return frozenset({"xx", *map(str.lower, (*english.scripts, *english.territories))} - {"id"})
