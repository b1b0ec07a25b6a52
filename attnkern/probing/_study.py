"""A model made ready for one experiment: text goes in, and the stored records come out."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from attnkern._errors import InputError
from attnkern._runs import Json, versions
from attnkern.backends._select import resolve
from attnkern.corpus._corpus import Line
from attnkern.hf._languages import choose_prefix, set_languages
from attnkern.hf._loading import fingerprint, source_limit
from attnkern.hf._network import take_apart
from attnkern.hf._rules import read_rules, unused_penalties
from attnkern.probing._engine import Engine, Experiment, Outcome, check_against_model
from attnkern.probing._selection import Selection, select_indices
from attnkern.probing._words import FunctionWords, Labeller


class Study:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        function_words: FunctionWords,
        *,
        prefix: str | None,
        source_lang: str,
        target_lang: str,
        layers: Selection,
        heads: Selection,
        kinds: tuple[str, ...],
        seed: int,
        max_new_tokens: int | None,
        max_source_tokens: int | None,
        backend: str,
    ) -> None:
        network = take_apart(model)
        device, dtype = network.output_weight.device, network.output_weight.dtype
        try:
            backend_used = resolve(backend, device, dtype)
        except RuntimeError as error:
            raise InputError(f"{error}.") from error

        self._tokenizer = copy.deepcopy(tokenizer) if hasattr(tokenizer, "src_lang") else tokenizer
        self._vocabulary = model.get_encoder().embed_tokens.num_embeddings
        self._prefix = choose_prefix(model.config, tokenizer, prefix, source_lang, target_lang)
        self._limit = source_limit(max_source_tokens, network.positions, tokenizer)
        rules = read_rules(model.generation_config, max_new_tokens, network.positions)
        rules = set_languages(model.config, self._tokenizer, rules, source_lang, target_lang)
        decoder = network.decoder.layers
        experiment = Experiment(
            select_indices("layers", layers, len(decoder)),
            select_indices("heads", heads, decoder[0].own.heads),
            kinds,
            seed,
        )
        check_against_model(network, model, self._encode(["A test."])[0][-self._limit :], rules.start, backend)
        self._engine = Engine(network, rules, experiment, backend)
        control = {rules.start, *rules.ends, *([] if rules.forced_first is None else [rules.forced_first])}
        self._labeller = Labeller(self._tokenizer, function_words, control)

        self.settings: Json = {
            "model": fingerprint(model, tokenizer),
            "dtype": str(dtype).removeprefix("torch."),
            "prefix": self._prefix,
            "source_lang": source_lang,
            "target_lang": target_lang,
            "function_words": function_words.digest,
            **dataclasses.asdict(experiment),
            "max_source_tokens": self._limit,
            "decoding": dataclasses.asdict(rules),
            "unused_penalties": unused_penalties(model.generation_config),
        }
        self.environment: Json = {"backend": backend_used, "device": device.type, "versions": versions()}

    def run(
        self, lines: Sequence[Line], batch_size: int, advance: Callable[[int], object]
    ) -> tuple[list[Json], list[Json]]:
        """The records of the probed lines and of the skipped ones, each in order. `advance` is told of lines done."""
        kept: list[tuple[Line, list[int]]] = []
        skipped: list[Json] = []
        for line, source in zip(lines, self._encode([line.text for line in lines]), strict=True):
            if not line.text or not source:
                skipped.append({"line": line.number, "reason": "blank"})
            elif len(source) > self._limit:
                skipped.append({"line": line.number, "reason": "too_long", "tokens": len(source)})
            else:
                kept.append((line, source))
        advance(len(skipped))
        records: dict[int, Json] = {}
        for index, outcome in self._engine.run([source for _, source in kept], batch_size):
            records[index] = self._record(*kept[index], outcome)
            advance(1)
        return [records[index] for index in range(len(kept))], skipped

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        sources = self._tokenizer([self._prefix + text for text in texts], truncation=False, verbose=False)["input_ids"]
        if (largest := max(max(source, default=0) for source in sources)) >= self._vocabulary:
            raise InputError(f"the tokenizer gave token {largest}, but the model has only {self._vocabulary}.")
        return sources

    def _record(self, line: Line, source: list[int], outcome: Outcome) -> Json:
        name = self._labeller.name
        labels = self._labeller.label(outcome.tokens)
        replaced = {
            kind: [None if new == old else name(new) for old, new in zip(outcome.tokens, winners, strict=True)]
            for kind, winners in outcome.winners.items()
        }
        return {
            "line": line.number,
            "source": line.text,
            "translation": " ".join("".join(labels.pieces).split()),
            "cut": outcome.cut,
            "source_ids": source,
            "token_ids": outcome.tokens,
            "tokens": [name(token) for token in outcome.tokens],
            **labels._asdict(),
            "forced": outcome.forced,
            "preserved": {kind: [new is None for new in names] for kind, names in replaced.items()},
            "replaced_by": replaced,
        }
