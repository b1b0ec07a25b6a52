"""Telling a model which languages to translate between. Each family has a way of its own."""

import dataclasses
import difflib
import re
from collections.abc import Collection
from typing import Any

from attnkern._errors import InputError
from attnkern.corpus._text import is_text
from attnkern.hf._rules import Rules

# The languages that have a word list, under the other names that models give them.
_SHORT = {"eng": "en", "deu": "de", "ger": "de", "fra": "fr", "fre": "fr", "ara": "ar", "arb": "ar"}
_LANGUAGE_TOKEN = re.compile(r"[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}")  # mBART's and NLLB's


def language_of(code: str) -> str:
    """`de` for `de`, `de-CH`, `de_DE`, `deu` and `deu_Latn`."""
    first = re.split("[-_]", code)[0].lower()
    return _SHORT.get(first, first)


def choose_prefix(config: Any, tokenizer: Any, given: str | None, source: str, target: str) -> str:
    """What goes before each sentence: T5's instruction, or a multilingual Marian's `>>deu<<`."""
    own = getattr(tokenizer, "target_lang", None)
    if own in _SHORT.values() and own != language_of(target):
        raise InputError(f"this model translates into {own!r}, but --target-lang is {target!r}.")
    if given is not None:
        if not is_text(given):
            raise InputError("--prefix is not valid text in this terminal's encoding.")
        return given
    codes = [code[2:-2] for code in getattr(tokenizer, "supported_language_codes", ())]
    # A model with one target may share its vocabulary, codes and all, with the model for the other direction.
    if codes and (own != language_of(target) or own in map(language_of, codes)):
        return f">>{_match(target, codes, '--target-lang')}<< "
    tasks = getattr(config, "task_specific_params", None) or {}
    prefixes = {
        name.removeprefix("translation_"): task["prefix"]
        for name, task in tasks.items()
        if name.startswith("translation_") and task.get("prefix")
    }
    pair = f"{language_of(source)}_to_{language_of(target)}"
    if prefixes and pair not in prefixes:
        raise InputError(f"this model has a prefix for {', '.join(prefixes)}, but not for {pair}. Give --prefix.")
    return prefixes.get(pair, "")


def set_languages(config: Any, tokenizer: Any, rules: Rules, source: str, target: str) -> Rules:
    """Set a multilingual tokenizer's source language, and return rules that start the target language."""
    if not hasattr(tokenizer, "src_lang"):
        return rules
    tokens = dict(getattr(tokenizer, "lang_code_to_id", None) or {}) or {
        token: index for token, index in tokenizer.get_vocab().items() if _LANGUAGE_TOKEN.fullmatch(token)
    }
    tokenizer.src_lang = _match(source, tokens, "--source-lang")
    token = tokens[_match(target, tokens, "--target-lang")]
    if config.model_type == "mbart" and not tokenizer.prefix_tokens:  # mBART-25 starts from the language token
        return dataclasses.replace(rules, start=token)
    return dataclasses.replace(rules, forced_first=token)


def _match(code: str, known: Collection[str], flag: str) -> str:
    if code in known:
        return code
    alike = sorted(name for name in known if language_of(name) == language_of(code))
    if len(alike) == 1:
        return alike[0]
    close = alike or difflib.get_close_matches(code, known, n=5, cutoff=0)
    raise InputError(f"{flag} {code} does not name one language of this model. Its nearest are {', '.join(close)}.")
