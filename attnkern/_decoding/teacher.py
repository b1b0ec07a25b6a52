"""A translation model with its tokenizer, made ready for one pair of languages."""

import copy
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._core.tf32 import allows_tf32
from attnkern._decoding.adapters import is_quantised
from attnkern._decoding.behaviour import SAMPLE_LINES, config_settings, sample_output
from attnkern._decoding.loading import evaluating, fingerprint, source_limit
from attnkern._decoding.output import OutputLayer
from attnkern._decoding.packing import batches
from attnkern._decoding.rules import read_rules
from attnkern._decoding.seq2seq.languages import choose_prefix, set_languages
from attnkern._decoding.seq2seq.network import take_apart
from attnkern._decoding.seq2seq.sides import Side
from attnkern._decoding.tokens import Pair
from attnkern._decoding.transfer import Readback, upload
from attnkern._decoding.translate import Decoder, translate
from attnkern._decoding.twins import twin
from attnkern._runs.checksums import digest
from attnkern._runs.runs import Json
from attnkern._runs.vocabulary import vocabulary_digest
from attnkern.corpus.pairs import Filters, TextPair

_MOST_LOG_ERROR = 0.01  # float32 rounding gives about 1e-5
_MOST_LOG_ERROR_TF32 = 0.1


class Teacher:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        prefix: str | None = None,
        source_lang: str = "en",
        target_lang: str | None = None,
        max_length: int | None = None,
        max_new_tokens: int | None = None,
        truncate: bool = False,
    ) -> None:
        self.model, self._truncate = model, truncate
        if is_quantised(model):
            raise InputError("this model is quantised, and a teacher must be in float32. Load it without quantisation.")
        self.frozen = twin(model)
        self.network = take_apart(self.frozen)
        self.device, self.dtype = self.network.output_weight.device, self.network.output_weight.dtype
        if any(weight.dtype.itemsize < 4 for weight in model.parameters()):
            raise InputError(
                "attribution needs float32, because small gradients vanish in 16 bits. Call model.float()."
            )
        self.tokenizer = tokenizer = copy.deepcopy(tokenizer)  # languages are set on it
        positions = self.network.positions
        if max_length is not None and positions is not None and max_length > positions:
            raise InputError(f"`max_length` is {max_length}, but the model has only {positions} positions.")
        self.limit = max_length or source_limit(None, positions, tokenizer)
        self.rules = read_rules(model.generation_config, max_new_tokens, positions)
        if target_lang is None:
            _check_no_language_is_needed(model.config, tokenizer, prefix)
            self.prefix = prefix or ""
        else:
            self.prefix = choose_prefix(model.config, tokenizer, prefix, source_lang, target_lang)
            self.rules = set_languages(model.config, tokenizer, self.rules, source_lang, target_lang)
        self._source = Side(tokenizer, "text", len(model.get_encoder().embed_tokens.weight), self.prefix)
        first = None if self.rules.forced_first == self.rules.start else self.rules.forced_first
        self._target = Side(tokenizer, "text_target", len(self.network.output_weight), forced_first=first)
        self.settings: Json = {
            "model": fingerprint(model, tokenizer),
            "tokenizer": vocabulary_digest(tokenizer),
            "prefix": self.prefix,
            "source_lang": source_lang,
            "target_lang": target_lang,
            "decoder_start": self.rules.start,
            "max_length": self.limit,
            **({"truncate": True} if truncate else {}),
            **({"target_language_first": True} if self._target.is_reordered else {}),  # older stores lack the token
        }

    def extra_settings(self, texts: Iterable[TextPair]) -> Json:
        """What else decides the maps of `texts`."""
        sample = (self.tokenise(text, Filters()) for text in itertools.islice(texts, SAMPLE_LINES))
        ids = [(x.source, x.target, self.baseline(x.source)) for x in sample if isinstance(x, Pair)]
        return {**self.behaviour, "token_ids": digest(ids)}

    @functools.cached_property
    def behaviour(self) -> Json:
        """The extra settings that do not depend on the text."""
        shared_ids = min(len(self.model.get_encoder().embed_tokens.weight), len(self.network.output_weight))
        output = sample_output(lambda *ids: self.log_probabilities(*ids).tolist(), shared_ids, self.dtype)
        return {**config_settings(self.model.config), **output}

    def tokenise(self, text: TextPair, filters: Filters) -> Pair | str:
        """The pair, or the reason to skip it. Its target is empty if the text has none."""
        sides = [(self._source, text.source), *([] if text.target is None else [(self._target, text.target)])]
        words = [side.words(sentence, text.number) if sentence else [] for side, sentence in sides]
        if not all(words):
            return "blank"
        if reason := filters.drops(text, [len(ids) for ids in words]):
            return reason
        fitted = [(side, ids, self.limit - len(side.wrap([]))) for (side, _), ids in zip(sides, words, strict=True)]
        over = [len(ids) > room for _, ids, room in fitted]
        if any(over) and not (self._truncate and all(room > 0 for *_, room in fitted)):
            return "too_long"
        source, *target = (side.wrap(ids[:room]) for side, ids, room in fitted)
        return Pair(text.number, source, target[0] if target else [], self._source.prefix, any(over[1:]), over[0])

    def baseline(self, source: Sequence[int]) -> list[int]:
        """`<unk>` in place of everything but the end token."""
        unknown = self.tokenizer.pad_token_id if self.tokenizer.unk_token_id is None else self.tokenizer.unk_token_id
        return [token if token in self.rules.ends else unknown for token in source]

    @torch.no_grad()
    def translate(self, pairs: Sequence[Pair], batch_size: int, backend: str) -> list[Pair]:
        """The pairs with the teacher's greedy translations as their targets."""
        output, done = OutputLayer(self.network, self.rules.never), list(pairs)
        for group in batches([len(pair.source) for pair in pairs], batch_size, 64 * batch_size):
            sources = [pairs[index].source for index in group]
            decoder = Decoder(self.network, sources, len(self.network.decoder.layers) - 1, backend)
            for row, trace in translate(decoder, output, self.rules, sources):
                forced = self.rules.forced(len(trace.tokens) - 1) is not None
                cut = forced or trace.tokens[-1] not in self.rules.ends
                done[group[row]] = pairs[group[row]].translated(trace.tokens, cut)
        return done

    @torch.no_grad()
    def log_probabilities(self, source: Sequence[int], target: Sequence[int]) -> Tensor:
        """`[T]`, of the target's tokens, from the model's own forward pass."""
        ids, wanted = (upload([side], self.device) for side in (source, [self.rules.start, *target]))
        # A finished causal mask, and none for the source: transformers would wait for the device to build either.
        causal = ids.new_full((1, 1, len(target), len(target)), torch.finfo(self.dtype).min, dtype=self.dtype).triu(1)
        with evaluating(self.model):
            logits = self.model(
                input_ids=ids,
                decoder_input_ids=wanted[:, :-1],
                decoder_attention_mask=causal,
                use_cache=False,
                return_dict=True,
            ).logits
        return logits[0].log_softmax(-1).gather(1, wanted[0, 1:, None])[:, 0]

    def change(self, pair: Pair) -> Tensor:
        """`[T]`: how much likelier the source makes each target token than the baseline does."""
        real, blank = (self.log_probabilities(ids, pair.target) for ids in (pair.source, self.baseline(pair.source)))
        return real.exp() - blank.exp()

    def check(
        self, pair: Pair, found: Tensor, remedy: str, readback: Readback | None = None, floor: float = -torch.inf
    ) -> None:
        """Refuse log-probabilities `[T]` of the pair's target that are not the model's own: now, or in `readback`.

        Those under `floor` count as equal.
        """
        found, expected = found.clamp(min=floor), self.log_probabilities(pair.source, pair.target).clamp(min=floor)
        if readback is None:
            self._compare(pair, remedy, found, expected)
        else:
            readback.request(functools.partial(self._compare, pair, remedy), found, expected)

    def _compare(self, pair: Pair, remedy: str, found: Tensor, expected: Tensor) -> None:
        if not expected.isfinite().all():
            raise InputError(f"on line {pair.line}, the teacher's probabilities are not finite. Check its weights.")
        exact = self.device.type == "cpu" or not allows_tf32()
        errors = (found.to(expected) - expected).abs().nan_to_num(torch.inf)
        if errors.max() > (_MOST_LOG_ERROR if exact else _MOST_LOG_ERROR_TF32):
            step = int(errors.argmax())
            raise InputError(
                f"on line {pair.line}, the attributed forward pass gives target token {step + 1} a probability of "
                f"{found[step].exp():.3g} and the teacher gives {expected[step].exp():.3g}, so the maps would explain "
                f"another model. {remedy}"
            )


def _check_no_language_is_needed(config: Any, tokenizer: Any, prefix: str | None) -> None:
    if hasattr(tokenizer, "src_lang"):
        raise InputError("this model is multilingual. Give `source_lang` and `target_lang`.")
    tasks = getattr(config, "task_specific_params", None) or {}
    prefixed = any(name.startswith("translation_") and task.get("prefix") for name, task in tasks.items())
    if prefix is None and (prefixed or getattr(tokenizer, "supported_language_codes", None)):
        raise InputError("this model must be told what to translate into. Give `target_lang`, or `prefix`.")
