"""An outcome as it is stored."""

import base64
import math
import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from attnkern._runs.runs import Json
from attnkern.probing._engine import Effect, Experiment, Outcome
from attnkern.probing._words import Labeller

_DECIMALS = 4


def pack_attention(weights: Tensor) -> str:
    """A byte for each weight. It holds the square root, which keeps small weights apart."""
    levels = (weights.clamp(0, 1).sqrt() * 255).round().to(torch.uint8)
    return base64.b64encode(zlib.compress(levels.numpy().tobytes())).decode()


def describe(
    outcome: Outcome, experiment: Experiment, labeller: Labeller, referenced: bool, stop: Sequence[str] = ()
) -> Json:
    """The fields of a record that are about the translation."""
    original, labels = outcome.original, labeller.label(outcome.tokens)

    def others(winners: list[int], usual: list[int]) -> list[str | None]:
        return [None if new == old else labeller.name(new) for new, old in zip(winners, usual, strict=True)]

    text = "".join(labels.pieces)
    end = min((text.index(mark) for mark in stop if mark in text), default=len(text))
    record = {
        "translation": " ".join(text[:end].split()),
        "cut": outcome.cut,
        "token_ids": outcome.tokens,
        "tokens": [labeller.name(token) for token in outcome.tokens],
        **labels._asdict(),
        "forced": outcome.forced,
        "logprob": [_rounded(logprob) for logprob in original.logprobs],
        **_against(original, outcome.effects),
        "replaced_by": {kind: others(effect.winners, original.winners) for kind, effect in outcome.effects.items()},
        "attention": pack_attention(outcome.attention),
    }
    if referenced:
        record["predicted"] = others(original.winners, outcome.tokens)
    if outcome.further:
        draws = [_preserved(original, effect) for effect in (outcome.effects["random_permute"], *outcome.further)]
        record["permutations_preserved"] = [sum(flags) for flags in zip(*draws, strict=True)]
    if experiment.cells:
        cells = zip(experiment.cells, outcome.cells, strict=True)
        record["sweep"] = [{**cell._asdict(), **_against(original, effects)} for cell, effects in cells]
    return record


def on_sentence(outcome: Outcome, span: range) -> Json:
    """Where the sentence lies in the source, and how much of each step's original attention it had."""
    weights = outcome.attention[0, :, span.start : span.stop].sum(1).tolist()
    return {"sentence_span": [span.start, span.stop], "sentence_weight": [_rounded(weight) for weight in weights]}


def _against(original: Effect, effects: Mapping[str, Effect]) -> Json:
    return {
        "preserved": {kind: _preserved(original, effect) for kind, effect in effects.items()},
        "logprob_change": {
            kind: [_rounded(new - old) for new, old in zip(effect.logprobs, original.logprobs, strict=True)]
            for kind, effect in effects.items()
        },
    }


def _preserved(original: Effect, effect: Effect) -> list[bool]:
    return [new == old for new, old in zip(effect.winners, original.winners, strict=True)]


def _rounded(x: float) -> float | None:
    """A banned token has no finite log-probability, and JSON no way to say so."""
    return round(x, _DECIMALS) + 0.0 if math.isfinite(x) else None  # adding turns -0.0 into 0.0
