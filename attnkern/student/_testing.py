"""Scoring a trained student on test pairs, alone and against a baseline."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._runs.checksums import digest, file_checksum
from attnkern._runs.metrics import paired_bootstrap, score
from attnkern._runs.runs import Json, read_summary, write_json, write_text
from attnkern.student._maps import Guided
from attnkern.student._student import Student

TRANSLATIONS = "translations"  # a folder, with files for each test set and decoding that was tried


def decoding_name(beams: int) -> str:
    return "greedy" if beams == 1 else f"beam {beams}"


@dataclass(frozen=True)
class Test:
    pairs: Guided
    beams: int

    @property
    def decoding(self) -> str:
        return decoding_name(self.beams)

    def stored(self, folder: Path) -> Json | None:
        """The result of `run`, if it has been run. Translations that have changed since are refused."""
        result = _read(folder / f"{self._name}.json") if (folder / f"{self._name}.txt").exists() else None
        if result is not None:
            self.read(folder, result)
        return result

    def run(self, folder: Path, student: Student, maps: Sequence[Tensor] | None, progress: bool) -> Json:
        split = self.pairs.split
        found, cut = student._translate([x.source for x in split.examples], maps, self.beams, progress)
        lines = [""] * split.identity["lines"]  # a skipped line stays, empty
        for example, text in zip(split.examples, found, strict=True):
            lines[example.line - 1] = text
        (folder / TRANSLATIONS).mkdir(exist_ok=True)
        for comparison in folder.glob(f"{self._name}.against-*.json"):  # of the translations that these replace
            comparison.unlink()
        write_text(folder / f"{self._name}.txt", "".join(f"{line}\n" for line in lines))
        result = {
            "inputs": split.names,
            "text": self._text,
            "decoding": self.decoding,
            "uses_reference": self.pairs.uses_reference,
            "pairs": len(found),
            "skipped": dict(split.skipped),
            "cut": cut,
            "translations": f"{self._name}.txt",
            "crc32": file_checksum(folder / f"{self._name}.txt"),
            **score(found, self._references),
        }
        write_json(folder / f"{self._name}.json", result)
        return result

    def translations_of(self, folder: Path) -> list[str]:
        """Another student's translations of the same pairs, decoded in the same way."""
        summary = read_summary(folder)
        if summary is None or summary["command"] != "train":
            raise InputError(f"{folder} holds no finished student. Run its `attnkern train` command first.")
        test = summary["test"]
        if test is None or (test["text"], test["decoding"]) != (self._text, self.decoding):
            raise InputError(
                f"the student in {folder} was not scored on these test pairs with {self.decoding} decoding. "
                "Run its command again with the same test options."
            )
        return self.read(folder, test)

    def read(self, folder: Path, result: Json) -> list[str]:
        """The translations that `result` scored."""
        return self._lines(folder / result["translations"], result.get("crc32"))

    def scores_of(self, translations: Sequence[str]) -> Json:
        found = score(translations, self._references)
        return {name: found[name] for name in ("bleu", "chrf")}

    def against(self, translations: Path, baseline: Sequence[str]) -> Json:
        """The paired bootstrap, which is kept since it takes seconds."""
        path = translations.with_suffix(f".against-{digest(baseline)[:12]}.json")
        if (found := _read(path)) is None:
            found = paired_bootstrap(self._lines(translations), baseline, self._references)
            write_json(path, found)
        return found

    @property
    def _name(self) -> str:
        return f"{TRANSLATIONS}/{self.decoding.replace(' ', '')}-{digest(self.pairs.identity)[:12]}"

    @property
    def _text(self) -> str:
        return digest({**self.pairs.identity, "maps": None})

    @property
    def _references(self) -> list[str]:
        return [example.reference for example in self.pairs.split.examples]

    def _lines(self, path: Path, checksum: int | None = None) -> list[str]:
        lines = path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1] if path.exists() else []
        if len(lines) != self.pairs.split.identity["lines"] or checksum not in (None, file_checksum(path)):
            raise InputError(f"{path} has been changed. Delete {path.parent}, and run that student's command again.")
        return [lines[example.line - 1] for example in self.pairs.split.examples]


def _read(path: Path) -> Json | None:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
