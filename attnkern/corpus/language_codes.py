"""Language codes and names, as Babel knows them. A table's headers and a model's language tokens share these."""

import functools
import re
from typing import Any

from attnkern._core.imports import require

Languages = tuple[str | None, str | None]  # the source's and the target's, as they were given


def first_subtag(code: str) -> str:
    return re.split("[-_]", code)[0].lower()


def language_key(code: str) -> str:
    """The same for `de`, `de-CH`, `deu_Latn`, `ger` and `German`."""
    return language_names().get(first_subtag(code), first_subtag(code))


def keys_of(languages: Languages) -> tuple[str, ...]:
    return tuple(language_key(language) for language in languages if language)


def language_of(code: str) -> str:
    """Like `language_key`, but a two-letter code stays as it is, even one that has been replaced, such as `iw`."""
    return language_key(code) if len(first_subtag(code)) == 3 else first_subtag(code)


def standard_code(code: str) -> str:
    """`es` for `spa_Latn`. Unlike `language_key`, this tells Dari (`fa_AF`) from Persian (`fa`)."""
    return _babel().core.get_global("language_aliases").get(first_subtag(code), first_subtag(code))


def macrolanguage(code: str) -> str:
    """`no` for `nob` and `nno`, and otherwise the language's own key."""
    parent = _babel().core.get_global("parent_exceptions").get(language_key(code), "root")
    return language_key(code) if parent == "root" else parent


def script_of(code: str) -> str | None:
    """`Hant` for `zho_Hant` and for `zh-TW`. `None` if the code leaves the script open."""
    _, *subtags = re.split("[-_]", code)
    if subtags and len(subtags[0]) != 4:  # a region
        likely, key = _babel().core.get_global("likely_subtags"), language_key(code)
        subtags = likely.get(f"{key}_{subtags[0].upper()}", likely.get(key, "")).split("_")[1:]
    return subtags[0].title() if subtags else None


def language_pair(name: str, in_use: tuple[str, ...]) -> dict[str, str]:
    """Each side's language in `news.de-en.tsv`, `deen` or `German_to_English`, if one of them is in use."""
    known = language_names(in_use)
    words = re.findall(r"[^\W\d_]+", name.casefold())
    words = [part for word in words for part in ([word[:2], word[2:]] if {word[:2], word[2:]} == {*in_use} else [word])]
    pairs = [list(dict.fromkeys(known[word] for word in words if known.get(word) in in_use))]
    # A language that is not in use counts only in `xx-yy`, since `my`, `to` and `new` are codes too.
    hyphenated = re.findall(r"(?<![a-z])([a-z]{2,3})-(?=([a-z]{2,3})(?![a-z]))", name)
    pairs += [[known[code] for code in codes if code in known] for codes in hyphenated]
    pair = next((pair for pair in pairs if len({*pair}) == 2 and {*pair} & {*in_use}), [])
    return dict(zip(("source", "target"), pair, strict=False))


@functools.cache
def language_names(in_use: tuple[str, ...] = ()) -> dict[str, str]:
    """From codes and English names, in lower case, to keys. Also from what the languages in use call each other."""
    babel = _babel()
    names = {key: key for key in in_use}
    for speaker in filter(babel.localedata.exists, sorted(in_use)):
        called = babel.Locale(speaker).languages
        names |= {called[key].casefold(): key for key in in_use if key in called}
    known = {code: name for code, name in babel.Locale("en").languages.items() if "_" not in code}
    aliases = {code: first_subtag(alias) for code, alias in babel.core.get_global("language_aliases").items()}
    keys = {code: code for code in known} | {code: alias for code, alias in aliases.items() if alias in known}
    return names | {name.casefold(): keys[code] for code, name in known.items()} | keys


@functools.cache
def scripts_and_regions() -> frozenset[str]:
    """In lower case, with mBART's `XX`."""
    english = _babel().Locale("en")
    return frozenset({"xx", *map(str.lower, (*english.scripts, *english.territories))})


def _babel() -> Any:
    return require("babel", "looking up a language's code or name")
