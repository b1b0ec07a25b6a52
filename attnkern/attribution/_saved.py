"""Attributions that Inseq saved, served as if by an engine.

The files are read as plain JSON. Inseq's own loader imports and instantiates whatever classes a file names.
"""

import base64
import gzip
import hashlib
import json
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._decoding.teacher import Teacher
from attnkern._decoding.tokens import Pair
from attnkern._decoding.transfer import Readback
from attnkern._runs.runs import Json, versions
from attnkern.attribution._inseq import as_rows
from attnkern.attribution._methods import MethodScores

_DEFINITION = ("attribution_method", "attributed_fn", "attribution_args", "constrained_decoding")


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
        if not checkable and getattr(teacher.model.get_decoder(), "embed_scale", 1.0) != 1.0:
            warnings.warn(
                "Inseq scales this model's target embeddings twice unless that was mended, so these maps may explain "
                "another model. Attributions saved with step_scores=['probability'] can be checked.",
                stacklevel=2,
            )

    def check(self, pair: Pair, readback: Readback | None = None) -> None:
        if (probabilities := self._entry(pair).probabilities) is not None:
            found = probabilities.log()
            self._teacher.check(pair, found, "Give the `model` that Inseq ran, or compute the maps anew.", readback)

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
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    try:
        saved = json.loads(gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content)["attributes"]
        info, entries = saved["info"], [_entry(sequence) for sequence in saved["sequence_attributions"]]
        if not (
            info["attribution_method"] and len(entries) == len(info["input_texts"]) == len(info["generated_texts"])
        ):
            raise ValueError("its texts and its attributions differ in number")
    except (ValueError, LookupError, TypeError, OSError, EOFError, zlib.error, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not an encoder-decoder's attributions as Inseq's save() writes them by default ({error!r})."
        ) from error
    return info, entries


def _entry(sequence: Json) -> SavedMap:
    def tensor(text: str) -> Tensor:
        return safetensors.torch.load(base64.b64decode(text))["attribution"].float()

    fields, granular = sequence["attributes"], sequence["__instance_type__"][1].startswith("Granular")
    source, target = ([token["attributes"]["id"] for token in fields[side]] for side in ("source", "target"))
    probabilities = (fields["step_scores"] or {}).get("probability")
    values = as_rows(tensor(fields["source_attributions"]), granular)
    return SavedMap(source, target, values, None if probabilities is None else tensor(probabilities))
