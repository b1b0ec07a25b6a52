"""The map that goes with each pair: from a store that was made for it, or drawn as a control."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._fitting import held_out
from attnkern._runs.checksums import digest
from attnkern._runs.methods import BASELINE, DRAWN, GENERATED, uses_reference
from attnkern._runs.runs import Json, extra_differences, read_manifest
from attnkern._runs.stores import skipped_lines
from attnkern.attribution import Maps, open_maps
from attnkern.student._splits import Example, Split

# A store's settings that may differ between the training, validation and test pairs of one student.
_PER_SPLIT = (
    "source", "target", "lines", "methods", "filters", "shard_size", "max_length", "generated", "decoding",
    "scores", "constrained_decoding",  # of maps that Inseq saved: their digest, and its word for gold targets
)  # fmt: skip


def open_store(folder: str | os.PathLike[str], method: str | None) -> Maps:
    if method in (BASELINE, *DRAWN):  # only its lines matter
        return open_maps(folder, read_manifest(Path(folder), "attribute")["settings"]["methods"][0])
    if method != GENERATED:
        return open_maps(folder, method)
    maps = open_maps(folder)
    if not maps.summary["settings"]["generated"]:
        raise InputError(
            f"the maps in {folder} were made from references, so they are not the generated control. "
            "Make those with `attnkern attribute --generate`."
        )
    return maps


def check_alike(stores: Sequence[Maps]) -> None:
    """A student tested on another kind of map than it was trained on would score low, and nothing would say why."""
    first, *others = ({**store.summary["settings"], "method": store.method} for store in stores)
    for store, other in zip(stores[1:], others, strict=True):
        shared = (first.keys() & other.keys()) - set(_PER_SPLIT)
        changed = sorted(name for name in shared if first[name] != other[name])
        if changed := changed or extra_differences(teacher_behaviour(stores[0]), teacher_behaviour(store)):
            raise InputError(
                f"the maps in {store.folder} and in {stores[0].folder} differ in {', '.join(changed)}. "
                "Make all of a student's maps with the same teacher and options."
            )


@dataclass(frozen=True)
class Guided:
    """A split's pairs, and where their maps come from."""

    split: Split
    method: str
    store: Maps | None

    @classmethod
    def match(cls, split: Split, method: str, store: Maps | None, teacher: Json) -> "Guided":
        """Refuse a store that was made for other text or other tokens, and leave out the lines that it skipped."""
        if store is None:
            return cls(split, method, None)
        settings = store.summary["settings"]
        if settings["tokenizer"] != teacher["tokenizer"]:
            raise InputError(
                f"the maps in {store.folder} were made with the tokenizer of {store.summary['inputs']['tokenizer']}, "
                "which is not this teacher's. Give the teacher that made them."
            )
        for side in ("source",) if settings["generated"] else ("source", "target"):
            if settings[side] != split.identity[side]:
                raise InputError(
                    f"the maps in {store.folder} were made for another {side} ({settings['lines']:,} lines) than "
                    f"{split.names[side]} ({split.identity['lines']:,} lines). Run `attnkern attribute` on this text."
                )
        missing = skipped_lines(store.folder, store.summary)
        kept = [example for example in split.examples if example.line not in missing]
        if not kept:
            raise InputError(
                f"{store.folder} has a map for none of the pairs that are left of {split.names['source']}."
            )
        skipped = split.skipped + Counter(no_map=len(split.examples) - len(kept))
        used = None if method in (BASELINE, *DRAWN) else store
        return cls(dataclasses.replace(split, examples=kept, skipped=skipped), method, used)

    @property
    def identity(self) -> Json:
        """Tells these pairs and maps from any others."""
        return {
            **self.split.identity,
            "pairs": digest([example.line for example in self.split.examples]),
            "maps": None if self.store is None else digest([self.store.method, self.store.summary["settings"]]),
        }

    @property
    def uses_reference(self) -> str:
        """A store of the teacher's own translations counts as that control, whichever method it is opened with."""
        generated = self.store is not None and self.store.summary["settings"]["generated"]
        return uses_reference(GENERATED if generated else self.method)

    def hold_out(self) -> tuple["Guided", "Guided"]:
        """The pairs to train on, and the last few to validate on."""
        examples = self.split.examples
        count = held_out(len(examples))
        first = dataclasses.replace(self.split, examples=examples[:-count])
        last = dataclasses.replace(self.split, examples=examples[-count:], skipped=Counter())
        return dataclasses.replace(self, split=first), dataclasses.replace(self, split=last)

    def read(self, seed: int) -> list[Tensor] | None:
        """A map for each example, not normalised."""
        if self.method == BASELINE:
            return None
        if self.store is None:
            return [_diagonal(x) if self.method == "diagonal" else _random(x, seed) for x in self.split.examples]
        wanted = {example.line: example for example in self.split.examples}
        generated, found = self.store.summary["settings"]["generated"], []
        for entry in self.store:
            if (example := wanted.get(entry.line)) is None:
                continue
            if entry.source_ids != example.source or not (generated or entry.target_ids == example.target):
                raise InputError(
                    f"the map for line {entry.line} in {self.store.folder} has other tokens than this teacher gives "
                    "that line. Give the `prefix` and the languages that the maps were made with."
                )
            found.append(entry.map)
        if len(found) != len(wanted):
            raise InputError(f"{self.store.folder} has lost maps. Run the same `attnkern attribute` command again.")
        return found


def teacher_behaviour(store: Maps | None) -> Json:
    """A store's extra settings, without the one that is about its text."""
    extra = {} if store is None else store.summary.get("extra_settings", {})
    return {name: value for name, value in extra.items() if name != "token_ids"}


def _diagonal(example: Example) -> Tensor:
    """Ones on the straight line from the first cell to the last."""
    columns = torch.linspace(0, len(example.source) - 1, len(example.target)).round().long()
    return torch.eye(len(example.source))[columns]


def _random(example: Example, seed: int) -> Tensor:
    """Seeded by the source and the shape alone, so that it says nothing more about the reference."""
    shape = len(example.target), len(example.source)
    return torch.from_numpy(np.random.default_rng([seed, *example.source]).random(shape, np.float32))
