"""When a decoder-only model's answer ends, and which tokens it may not hold."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import GenerationConfig, MinLengthLogitsProcessor

from attnkern._core.errors import InputError
from attnkern._decoding.rules import DEFAULT_MAX_NEW_TOKENS, Rules, read_rules


@dataclass(frozen=True, kw_only=True)
class CausalRules(Rules):
    """The prompt is the source, and also the history that an answer goes on from. `start` is never read."""

    min_length: int  # of the prompt and the answer together
    stop: tuple[str, ...]
    decode: Callable[[Sequence[int]], str] = field(compare=False)

    def history(self, source: Sequence[int], generated: Sequence[int]) -> tuple[int, ...]:
        return (*source, *generated)

    def processors(self, source: Sequence[int]) -> list[Any]:
        too_short = [MinLengthLogitsProcessor(self.min_length, list(self.ends))] if self.min_length else []
        return [*super().processors(source), *too_short]

    def has_ended(self, generated: Sequence[int]) -> bool:
        text = self.decode(generated) if self.stop else ""
        return super().has_ended(generated) or any(stop in text for stop in self.stop)


def read_causal_rules(
    config: Any, tokenizer: Any, stop: Sequence[str], max_new_tokens: int | None, positions: int | None
) -> CausalRules:
    """From a `GenerationConfig`. Its `max_length` counts the prompt, so it is no cap for an answer."""
    ends = tokenizer.eos_token_id if config.eos_token_id is None else config.eos_token_id
    if ends is None:
        raise InputError("the model's generation config or its tokenizer must give eos_token_id.")
    if max_new_tokens is None:
        max_new_tokens = config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        max_new_tokens = min(max_new_tokens, positions // 2) if positions else max_new_tokens
    # `generate` forces a first token only after a prompt of one token.
    changes = {"eos_token_id": ends, "decoder_start_token_id": ends, "forced_bos_token_id": None, "min_length": None}
    answer = GenerationConfig()
    vars(answer).update(vars(config), **changes)
    return CausalRules(
        **dataclasses.asdict(read_rules(answer, max_new_tokens, positions)),
        min_length=(config.min_length or 0) if config.min_new_tokens is None else 0,
        stop=tuple(stop),
        decode=lambda tokens: tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False),
    )
