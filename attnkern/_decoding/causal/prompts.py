"""A sentence inside a template, as a decoder-only model's tokens."""

import datetime
import json
import re
from typing import Any

from attnkern._core.errors import InputError, first_line
from attnkern._decoding.tokens import Encoded
from attnkern.corpus.text import is_text

PLACEHOLDER = "{source}"

_TODAY = re.compile(r"""strftime_now\s*\(\s*(['"])([^'"]*)\1\s*\)""")
_CHAT_DATE = datetime.datetime(2024, 7, 26)  # the one that Llama 3's templates fall back on


class Template:
    def __init__(self, tokenizer: Any, template: str, chat: bool) -> None:
        """With `chat`, `template` is a user's message, and the tokenizer's chat template goes round it."""
        if not is_text(template):
            raise InputError("`template` is not valid text in this terminal's encoding.")
        if template.count(PLACEHOLDER) != 1:
            raise InputError(f"`template` must hold {PLACEHOLDER} once, where the sentence goes: {template!r}.")
        if not tokenizer.is_fast:
            raise InputError(
                f"a {type(tokenizer).__name__} cannot tell which characters a token covers, so the sentence cannot be "
                "found in the prompt. Give a `tokenizer` that has a tokenizer.json."
            )
        self._tokenizer, self._chat = tokenizer, chat
        self._before, self._after = (_as_chat(tokenizer, template) if chat else template).split(PLACEHOLDER)
        added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._special = re.compile("|".join(map(re.escape, {*tokenizer.all_special_tokens, *added})) or "(?!)")

    def encode(self, sentence: str) -> Encoded:
        """The sentence's tokens are those whose characters overlap it."""
        first, end = len(self._before), len(self._before) + len(sentence)
        text = self._before + sentence + self._after
        found = self._tokenizer(text, add_special_tokens=not self._chat, return_offsets_mapping=True, verbose=False)
        ids = found["input_ids"]
        inside = [index for index, (a, b) in enumerate(found["offset_mapping"]) if a < end and b > first]
        if not inside:
            return Encoded(ids, range(0))
        start, stop = inside[0], inside[-1] + 1
        if not self._special.search(sentence):
            return Encoded(ids, range(start, stop))
        # The sentence spells a special token, which must stay text.
        covered = text[found["offset_mapping"][start][0] : found["offset_mapping"][stop - 1][1]]
        words = self._plain(covered)
        return Encoded([*ids[:start], *words, *ids[stop:]], range(start, start + len(words)))

    def continuation(self, answer: str, stop: str = "") -> list[int]:
        """The tokens of `answer` and then `stop`, as they would follow a prompt."""
        ending = f"a{self._after}"
        text = answer if self._chat or ending[-1].isspace() else f" {answer}"
        if self._special.search(text):
            return [*self._plain(text), *self._ids(stop)]
        # In context, since some tokenizers put a space before any text that stands alone.
        context, whole = self._ids(ending), self._ids(ending + text + stop)
        return whole[len(context) :] if whole[: len(context)] == context else self._ids(text + stop)

    def _plain(self, text: str) -> list[int]:
        return self._ids(text, split_special_tokens=True)

    def _ids(self, text: str, **options: Any) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]


def _undated(chat_template: str) -> str:
    """With a fixed date in place of today's, so that a command gives one result on any day."""
    fixed = _TODAY.sub(lambda call: json.dumps(_CHAT_DATE.strftime(call[2])), chat_template)
    if re.search(r"strftime_now\s*\(", fixed):
        raise ValueError("it prints the date in a way that cannot be fixed. Leave `chat` out, and write `template`")
    return fixed


def _as_chat(tokenizer: Any, message: str) -> str:
    if not tokenizer.chat_template:
        raise InputError("this tokenizer has no chat template. Leave `chat` out, and give the whole `template`.")
    messages = [{"role": "user", "content": message}]
    try:
        undated = _undated(tokenizer.get_chat_template())
        text = tokenizer.apply_chat_template(
            messages, chat_template=undated, add_generation_prompt=True, tokenize=False
        )
    except Exception as error:  # a template may raise anything
        raise InputError(f"cannot apply the tokenizer's chat template: {first_line(error)}") from error
    if text.count(PLACEHOLDER) != 1:
        raise InputError("the chat template does not keep a message as it is. Leave `chat` out, and write `template`.")
    return text
