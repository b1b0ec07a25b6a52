"""Telling a model which languages to translate between. Each family has a way of its own."""

import dataclasses
import difflib
import re
from collections.abc import Collection
from typing import Any

from attnkern._core.errors import InputError
from attnkern._decoding.rules import Rules
from attnkern.corpus.language_codes import first_subtag, language_names, macrolanguage, script_of, standard_code
from attnkern.corpus.language_codes import language_of as language_of
from attnkern.corpus.text import is_text

_LANGUAGE_TOKEN = re.compile(r"[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}")  # mBART's and NLLB's
_ADDED_LANGUAGE = re.compile(r"[a-z]{2,3}([_-][A-Za-z0-9]+)+|__\w+__")  # such as `gsw_CH`, or M2M100's `__gsw__`


def choose_prefix(config: Any, tokenizer: Any, given: str | None, source: str, target: str) -> str:
    """What goes before each sentence: T5's instruction, or a multilingual Marian's `>>deu<<`."""
    stated = getattr(tokenizer, "target_lang", None) or ""
    codes = [code[2:-2] for code in getattr(tokenizer, "supported_language_codes", ())]
    # A model with one target may share its vocabulary, codes and all, with the model for the other direction.
    has_one_target = _is_one_language(stated) and not any(_same_language(code, stated) for code in codes)
    if has_one_target and not _same_language(stated, target):
        raise InputError(
            f"this model translates into {stated!r}, but `target_lang` is {target!r}. "
            "If it was fine-tuned for that, correct target_lang in its tokenizer_config.json."
        )
    if given is not None:
        if not is_text(given):
            raise InputError("`prefix` is not valid text in this terminal's encoding.")
        return given
    if codes and not has_one_target:
        return f">>{_match(target, codes, '`target_lang`')}<< "
    tasks = getattr(config, "task_specific_params", None) or {}
    prefixes = {
        name.removeprefix("translation_"): task["prefix"]
        for name, task in tasks.items()
        if name.startswith("translation_") and task.get("prefix")
    }
    if not prefixes:
        return ""
    as_given = f"{first_subtag(source)}_to_{first_subtag(target)}"
    pair = as_given if as_given in prefixes else f"{language_of(source)}_to_{language_of(target)}"
    if pair not in prefixes:
        raise InputError(f"this model has a prefix for {', '.join(prefixes)}, but not for {pair}. Give `prefix`.")
    return prefixes[pair]


def set_languages(config: Any, tokenizer: Any, rules: Rules, source: str, target: str) -> Rules:
    """Set a multilingual tokenizer's two languages, and return rules that start the target language."""
    if not hasattr(tokenizer, "src_lang"):
        return rules
    tokens = _language_tokens(tokenizer, (source, target))
    codes = _match(source, tokens, "`source_lang`"), _match(target, tokens, "`target_lang`")
    for code in codes:
        if tokens[code] >= config.vocab_size:
            raise InputError(f"the model has no embedding for {code}. Call resize_token_embeddings after adding it.")
        register_language(tokenizer, code)
    tokenizer.src_lang, tokenizer.tgt_lang = codes
    if config.model_type == "mbart" and not tokenizer.prefix_tokens:  # mBART-25 starts from the language token
        return dataclasses.replace(rules, start=tokens[codes[1]])
    return dataclasses.replace(rules, forced_first=tokens[codes[1]])


def _language_tokens(tokenizer: Any, asked: Collection[str]) -> dict[str, int]:
    """The family's own languages, and those that were added to it. An added token of any form serves if `asked` for."""
    built_in = dict(getattr(tokenizer, "lang_code_to_id", None) or {}) or {
        token: index for token, index in tokenizer.get_vocab().items() if _LANGUAGE_TOKEN.fullmatch(token)
    }
    taken = {*built_in.values(), *tokenizer.convert_tokens_to_ids(list(tokenizer.special_tokens_map.values()))}
    added = {}
    for token, index in tokenizer.get_added_vocab().items():
        code = token.strip("_") if hasattr(tokenizer, "lang_code_to_token") else token
        if index in taken or not (code in asked or _ADDED_LANGUAGE.fullmatch(token)):
            continue
        if code in asked or not any(_same_language(code, stated) for stated in built_in):  # `de` is not `de_formal`
            added[code] = index
    return added | built_in


def register_language(tokenizer: Any, code: str) -> None:
    """mBART's and M2M100's tokenizers look languages up in tables that adding a token leaves as they were."""
    if code not in getattr(tokenizer, "lang_code_to_id", [code]):
        tokenizer.lang_code_to_id[code] = index = _language_tokens(tokenizer, [code])[code]
        if hasattr(tokenizer, "lang_code_to_token"):
            tokenizer.lang_code_to_token[code] = token = tokenizer.convert_ids_to_tokens(index)
            tokenizer.lang_token_to_id[token] = index


def _is_one_language(code: str) -> bool:
    """A Marian's target may also be a group, such as `ROMANCE`, `gmw` or `mul`."""
    return len(code) == 2 or (len(code) == 3 and code != "mul" and code in language_names())


def _same_language(one: str, other: str) -> bool:
    return first_subtag(one) == first_subtag(other) or macrolanguage(one) == macrolanguage(other)


def _match(code: str, known: Collection[str], flag: str) -> str:
    """The model's own code for a language, which may be given in any standard's form."""
    if code in known:
        return code
    alike = [name for name in known if name.lower() == code.lower().replace("-", "_")]
    if len(alike) == 1:
        return alike[0]
    alike = [name for name in known if first_subtag(name) == first_subtag(code)]
    if not alike or len(first_subtag(code)) == 2:  # `pt` fits `por` as well as `pt_BR`
        alike = [name for name in known if standard_code(name) == standard_code(code)]
    fitting = alike
    if first_subtag(code) != code.lower() and (script := script_of(code)):
        fitting = [name for name in alike if script_of(name) == script]
        fitting = fitting or [name for name in alike if script_of(name) is None]
    if len(fitting) == 1:
        return fitting[0]
    close = alike or [name for name in known if _same_language(name, code)]
    close = sorted(close) or difflib.get_close_matches(code, known, n=5, cutoff=0)
    raise InputError(f"{flag} {code} does not name one language of this model. Its nearest are {', '.join(close)}.")
