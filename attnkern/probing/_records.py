"""An outcome as it is stored."""

import base64
import math
import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from attnkern._runs.runs import Json
from attnkern.probing._engine import Effect, Experiment, Outcome
from attnkern.probing._words import Labeller

_DECIMALS = 4


def pack_attention(weights: Tensor) -> str:
    """A byte for each weight. It holds the square root, which keeps small weights apart."""
    levels = (weights.clamp(0, 1).sqrt() * 255).round().to(torch.uint8)
    return _packed(levels)


def found_weights(record: Json, token: int) -> list[tuple[int, np.ndarray]]:
    """What the search found for one token: each changed layer, and its weights `[heads, keys]`."""
    steps = record["search"]["steps"]
    row = sum(step is not None for step in steps[:token])
    return [
        (part["layer"], np.frombuffer(_unpacked(part["weights"]), "<f2").reshape(part["shape"])[row].astype(np.float32))
        for part in record["search"]["found"]
    ]


def _packed(x: Tensor) -> str:
    return base64.b64encode(zlib.compress(x.numpy().tobytes())).decode()


def _unpacked(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def describe(
    outcome: Outcome, experiment: Experiment, labeller: Labeller, referenced: bool, stop: Sequence[str] = ()
) -> Json:
    """The fields of a record that are about the translation."""
    original, labels = outcome.original, labeller.label(outcome.tokens)

    def others(winners: list[int], usual: list[int]) -> list[str | None]:
        return [None if new == old else labeller.name(new) for new, old in zip(winners, usual, strict=True)]

    effects = {**outcome.effects, **(_searched_effects(outcome) if experiment.search else {})}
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
        **_against(original, effects),
        "replaced_by": {kind: others(effect.winners, original.winners) for kind, effect in effects.items()},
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
    if experiment.search:
        record["search"] = _search(outcome)
    return record


def _searched_effects(outcome: Outcome) -> dict[str, Effect]:
    """A forced step keeps its original result."""
    removed, best = (Effect(list(outcome.original.winners), list(outcome.original.logprobs)) for _ in range(2))
    for step, finding in outcome.findings.items():
        for effect, attempt in ((removed, finding.removed), (best, finding.best)):
            effect.winners[step], effect.logprobs[step] = attempt.winner, attempt.logprob
    return {"top_removed": removed, "search": best}


def _search(outcome: Outcome) -> Json:
    _, tokens, keys = outcome.attention.shape
    shown, steps = outcome.attention.new_zeros(2, tokens, keys), list[int | None]([None] * tokens)
    for step, finding in outcome.findings.items():
        shown[0, step], shown[1, step] = finding.removed.shown[:keys], finding.best.shown[:keys]
        steps[step] = finding.steps
    found = []
    for by_token in zip(*(x.weights for x in outcome.findings.values() if x.weights), strict=True):  # for each call
        weights = torch.stack([part for _, part in by_token])
        found.append({"layer": by_token[0][0], "shape": list(weights.shape), "weights": _packed(weights)})
    return {"attention": pack_attention(shown), "steps": steps, "found": found}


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
