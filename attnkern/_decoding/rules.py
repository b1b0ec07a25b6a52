"""Which tokens a model's generation config forces and bans.

Both depend on the earlier tokens alone, which a counterfactual leaves as they were. So they are worked out once,
while translating, and hold for every counterfactual too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
import transformers as tf

from attnkern._core.errors import InputError

DEFAULT_MAX_NEW_TOKENS = 256

# Settings that reweigh tokens without banning them, each with the value at which it does nothing.
_PENALTIES = {
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "guidance_scale": 1.0,
}


@dataclass(frozen=True)
class Rules:
    start: int
    ends: tuple[int, ...]
    max_new_tokens: int
    min_new_tokens: int = 0
    forced_first: int | None = None
    forced_last: int | None = None  # at the cap
    never: tuple[int, ...] = ()
    never_first: tuple[int, ...] = ()  # at the first step that is not forced
    bad_phrases: tuple[tuple[int, ...], ...] = ()  # of two tokens or more
    no_repeat: int = 0  # the size of n-gram that may not occur twice
    no_copy: int = 0  # the size of n-gram that may not be taken from the source

    @property
    def settings(self) -> dict[str, Any]:
        """As a run stores them."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.compare}

    def forced(self, step: int) -> int | None:
        if step == self.max_new_tokens - 1 and self.forced_last is not None:
            return self.forced_last
        return self.forced_first if step == 0 else None

    def history(self, source: Sequence[int], generated: Sequence[int]) -> tuple[int, ...]:
        """All that the decoder has read."""
        return (self.start, *generated)

    def has_ended(self, generated: Sequence[int]) -> bool:
        return generated[-1] in self.ends

    def processors(self, source: Sequence[int]) -> list[Any]:
        """Those of `generate()` that ban a token at some steps only."""
        read, found = len(self.history(source, ())), []
        if self.min_new_tokens:
            found.append(tf.MinNewTokensLengthLogitsProcessor(read, self.min_new_tokens, list(self.ends)))
        if self.never_first:
            found.append(
                tf.SuppressTokensAtBeginLogitsProcessor(self.never_first, read + (self.forced_first is not None))
            )
        if self.no_repeat:
            found.append(tf.NoRepeatNGramLogitsProcessor(self.no_repeat))
        if self.no_copy:
            found.append(tf.EncoderNoRepeatNGramLogitsProcessor(self.no_copy, torch.tensor([source])))
        return found


class Bans:
    """What may not come next in one translation, beside `never`. It is worked out on the host."""

    def __init__(self, rules: Rules, source: Sequence[int], vocabulary: int) -> None:
        self._rules, self._source, self._vocabulary = rules, source, vocabulary
        with torch.device("cpu"):
            self._processors = rules.processors(source)

    def after(self, generated: Sequence[int]) -> list[int]:
        history = self._rules.history(self._source, generated)
        # Not transformers' processor, which in 5.17 misses a phrase that starts with the first token of the history.
        banned = [phrase[-1] for phrase in self._rules.bad_phrases if history[1 - len(phrase) :] == phrase[:-1]]
        if not self._processors:
            return banned
        size = max(self._vocabulary, *history, *self._source) + 1  # a model may read ids that it cannot write
        ids, scores = torch.tensor([history], device="cpu"), torch.zeros(1, size, device="cpu")
        for processor in self._processors:
            scores = processor(ids, scores)
        return banned + scores[0, : self._vocabulary].numpy().nonzero()[0].tolist()


def read_rules(config: Any, max_new_tokens: int | None, positions: int | None) -> Rules:
    """From a `GenerationConfig`, with the meaning that its settings have in `generate()`."""
    start = _ids(config.decoder_start_token_id) or _ids(config.bos_token_id)
    ends = _ids(config.eos_token_id)
    if not start or not ends:
        raise InputError("the model's generation config must give decoder_start_token_id and eos_token_id.")
    if max_new_tokens is None:
        # max_length counts the start token. 20 is the library's placeholder, which older checkpoints have saved.
        stated = config.max_length - 1 if config.max_length not in (None, 20) else DEFAULT_MAX_NEW_TOKENS
        max_new_tokens = config.max_new_tokens or stated
        max_new_tokens = min(max_new_tokens, positions or max_new_tokens)
    elif positions is not None and max_new_tokens > positions:
        raise InputError(f"`max_new_tokens` is {max_new_tokens}, but the model has only {positions} positions.")
    phrases = [tuple(phrase) for phrase in config.bad_words_ids or ()]
    words = [phrase[0] for phrase in phrases if len(phrase) == 1 and phrase[0] not in ends]
    least = config.min_new_tokens if config.min_new_tokens is not None else max((config.min_length or 0) - 1, 0)
    return Rules(
        start=start[0],
        ends=ends,
        max_new_tokens=max_new_tokens,
        min_new_tokens=least,
        forced_first=config.forced_bos_token_id,
        forced_last=min(_ids(config.forced_eos_token_id), default=None),
        never=tuple(sorted({*words, *_ids(config.suppress_tokens)})),
        never_first=_ids(config.begin_suppress_tokens),
        bad_phrases=tuple(phrase for phrase in phrases if len(phrase) > 1),
        no_repeat=config.no_repeat_ngram_size or 0,
        no_copy=config.encoder_no_repeat_ngram_size or 0,
    )


def unused_penalties(config: Any) -> list[str]:
    return [name for name, idle in _PENALTIES.items() if getattr(config, name, None) not in (None, idle)]


def _ids(setting: int | Sequence[int] | None) -> tuple[int, ...]:
    if setting is None:
        return ()
    return (setting,) if isinstance(setting, int) else tuple(setting)
