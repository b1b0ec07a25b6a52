"""What training a student comes to."""

import json
from dataclasses import dataclass
from pathlib import Path

from attnkern._errors import InputError
from attnkern._runs import FORMAT_VERSION, Json

SUMMARY = "summary.json"

_REFERENCE = {
    "yes": "The test maps were made from the references. The scores rank methods, and are not a translator's.",
    "length": "The test maps have the references' lengths, and nothing else of them.",
    "no": "Nothing of the references reached the student.",
}


@dataclass(frozen=True)
class TrainResult:
    """`summary` is what summary.json holds. It is None on every rank but the first."""

    folder: Path
    summary: Json | None

    def __str__(self) -> str:
        if self.summary is None:
            return f"This rank's share of {self.folder} is done."
        epochs, pairs, test = self.summary["epochs"], self.summary["pairs"], self.summary["test"]
        best = min(range(len(epochs)), key=lambda index: epochs[index]["valid_loss"])
        lines = [
            f"Trained on {pairs['train']:,} pairs with method {self.summary['settings']['method']}, into {self.folder}",
            f"Kept epoch {best + 1} of {len(epochs)}: validation loss {epochs[best]['valid_loss']:.3f} "
            f"on {pairs['valid']:,} pairs",
        ]
        for split, skipped in self.summary["skipped"].items():
            if skipped:
                lines.append(f"Skipped in {split}: " + ", ".join(f"{why} {count:,}" for why, count in skipped.items()))
        lines += [f"Truncated in {split}: {count:,}" for split, count in self.summary["truncated"].items() if count]
        if test is not None:
            lines.append(f"On {test['pairs']:,} test pairs, with {test['decoding']} decoding:")
            for name, label in (("bleu", "BLEU"), ("chrf", "chrF")):
                paired = test.get("baseline")
                against = f" (p = {paired[f'{name}_p']:.3f} against {paired['folder']})" if paired else ""
                lines.append(f"  {label} {test[name]:.2f}{against}  {test['signatures'][name]}")
            if test["cut"]:
                lines.append(f"Translations cut at the length cap: {test['cut']:,}")
            lines.append(_REFERENCE[test["uses_reference"]])
        return "\n".join(lines)


def read_summary(folder: Path) -> Json:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        if summary["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a newer attnkern. Upgrade to read it.")
        if summary["command"] == "train" and "test" in summary:
            return summary
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeError, LookupError, TypeError):
        pass
    raise InputError(f"{folder} holds no finished student. Run its `attnkern train` command first.")
