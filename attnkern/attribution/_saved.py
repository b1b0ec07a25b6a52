"""Attributions that Inseq saved, served as if by an engine.

The files are read as plain JSON. Inseq's own loader imports and instantiates whatever classes a file names.
"""

import base64
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._decoding.teacher import Teacher
from attnkern._decoding.tokens import Pair
from attnkern._decoding.transfer import Readback
from attnkern._runs.runs import Json, versions
from attnkern.attribution._inseq import as_rows
from attnkern.attribution._methods import MethodScores
from attnkern.attribution._native import NativeEngine
from attnkern.corpus.text import open_bytes

_DEFINITION = ("attribution_method", "attributed_fn", "attribution_args", "constrained_decoding")
_LEAST_FLOAT16 = 1e-5  # float16 rounds a smaller number by over 0.3%
_REPEATABLE = ("attention", "value_zeroing", "saliency", "input_x_gradient", "deeplift")  # they take no options
_MOST_ERROR = 0.05  # of a map that is computed again, relative to its norm
_SCALED_TWICE = (
    "Inseq scales this model's target embeddings twice. Compute the maps anew with `attnkern attribute`, or set the "
    "decoder's embed_scale to 1 in Inseq and save them with step_scores=['probability']."
)


class SavedMap(NamedTuple):
    source: list[int]
    target: list[int]  # with the start token
    values: Tensor
    probabilities: Tensor | None


class SavedEngine:
    def __init__(self, teacher: Teacher, paths: Sequence[Path]) -> None:
        self._teacher = teacher
        self._places: list[tuple[Path, int]] = []  # of each line
        self._open: tuple[Path, list[SavedMap]] | None = None
        self.sources: list[str] = []
        self.targets: list[str] = []
        digest, definitions, checkable = hashlib.sha256(), [], True
        for path in paths:
            info, entries = _read(path)
            definitions.append({name: info.get(name) for name in _DEFINITION})
            if differing := [name for name in _DEFINITION if definitions[-1][name] != definitions[0][name]]:
                raise InputError(f"{path} and {paths[0]} differ in {differing[0]}. Import them into separate folders.")
            if not all(text.startswith(teacher.prefix) for text in info["input_texts"]):
                raise InputError(f"not every source in {path} starts with {teacher.prefix!r}. Give its `prefix`.")
            self.sources += [text.removeprefix(teacher.prefix) for text in info["input_texts"]]
            self.targets += info["generated_texts"]
            self._places += [(path, index) for index in range(len(entries))]
            checkable &= all(entry.probabilities is not None for entry in entries)
            for entry in entries:
                digest.update(entry.values.numpy().tobytes())
        self.method = str(definitions[0]["attribution_method"])
        self.gold = bool(definitions[0]["constrained_decoding"])
        self.settings: Json = {"engine": "saved", "scores": digest.hexdigest(), **definitions[0]}
        self.environment: Json = {"versions": versions()}
        # Inseq scales such a model's target embeddings twice, unless its user mended that.
        self._doubted = not checkable and getattr(teacher.model.get_decoder(), "embed_scale", 1.0) != 1.0
        if self._doubted and self.method not in _REPEATABLE:
            raise InputError(f"these maps cannot be checked, and may explain another model. {_SCALED_TWICE}")

    def check(self, pair: Pair, readback: Readback | None = None) -> None:
        entry = self._entry(pair)
        if entry.probabilities is not None:
            remedy = "Give the `model` that Inseq ran, or compute the maps anew."
            floor = math.log(_LEAST_FLOAT16) if entry.probabilities.dtype == torch.float16 else -math.inf
            self._teacher.check(pair, entry.probabilities.float().log(), remedy, readback, floor)
        elif self._doubted:
            [own] = NativeEngine(self._teacher, [self.method], 1).scores([pair])
            expected = own.values.cpu()
            if entry.values.shape != expected.shape or (entry.values - expected).norm() > _MOST_ERROR * expected.norm():
                raise InputError(f"the map of line {pair.line} explains another model than this one. {_SCALED_TWICE}")

    def scores(self, pairs: Sequence[Pair]) -> Iterator[MethodScores]:
        for pair in pairs:
            converges = self.method == "integrated_gradients" and self.settings["attributed_fn"] == "probability_fn"
            change = self._teacher.change(pair).cpu() if converges else None
            yield MethodScores(pair, self.method, self._entry(pair).values, change)

    def _entry(self, pair: Pair) -> SavedMap:
        path, index = self._places[pair.line - 1]
        if self._open is None or self._open[0] != path:
            self._open = path, _read(path)[1]
        entry = self._open[1][index]
        if (entry.source, entry.target[1:]) != (pair.source, pair.target):
            raise InputError(
                f"sentence {index + 1} of {path} does not have the tokens that this model gives its text. Inseq used "
                "another tokenizer, cut the sentence, or took text for a special token. Compute the maps anew."
            )
        return entry


def _read(path: Path) -> tuple[Json, list[SavedMap]]:
    try:
        with open_bytes(path, str(path)) as file:
            saved = json.load(file)["attributes"]
        info, entries = saved["info"], [_entry(sequence, path) for sequence in saved["sequence_attributions"]]
        if not (
            info["attribution_method"] and len(entries) == len(info["input_texts"]) == len(info["generated_texts"])
        ):
            raise ValueError("its texts and its attributions differ in number")
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not an encoder-decoder's attributions as Inseq's save() writes them by default ({error!r})."
        ) from error
    return info, entries


def _entry(sequence: Json, path: Path) -> SavedMap:
    def tensor(text: str) -> Tensor:
        return safetensors.torch.load(base64.b64decode(text))["attribution"]

    fields, granular = sequence["attributes"], sequence["__instance_type__"][1].startswith("Granular")
    source, target = ([token["attributes"]["id"] for token in fields[side]] for side in ("source", "target"))
    probabilities = (fields["step_scores"] or {}).get("probability")
    saved = tensor(fields["source_attributions"])
    values = as_rows(saved.float(), granular)
    sizes = values.abs().reshape(*values.shape[:2], -1).mean(2).amax(1)  # of each row's largest cell
    if saved.itemsize < 2 or (saved.dtype == torch.float16 and (sizes < _LEAST_FLOAT16).any()):
        raise InputError(
            f"{path} was saved with a precision of {8 * saved.itemsize} bits, which has rounded some of its scores "
            "away. Save it with scores_precision='float32', or compute the maps anew."
        )
    return SavedMap(source, target, values, None if probabilities is None else tensor(probabilities))
