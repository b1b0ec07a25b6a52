"""What a training run comes to."""

from dataclasses import dataclass
from pathlib import Path

from attnkern._runs.runs import Json

_REFERENCE = {
    "yes": "The test maps were made from the references. The scores rank methods, and are not a translator's.",
    "length": "The test maps have the references' lengths, and nothing else of them.",
    "no": "Nothing of the references reached the student.",
}


@dataclass(frozen=True, repr=False)
class TrainResult:
    """`summary` is what summary.json holds. It is None on every rank but the first."""

    folder: Path
    summary: Json | None

    def __repr__(self) -> str:
        if self.summary is None:
            return f"This rank's share of {self.folder} is done."
        pairs, test, method = self.summary["pairs"], self.summary["test"], self.summary["settings"].get("method")
        losses = [epoch["valid_loss"] for epoch in self.summary["epochs"]]
        lines = [
            f"Trained on {pairs['train']:,} pairs{f' with method {method}' if method else ''}, into {self.folder}",
            f"Kept epoch {losses.index(min(losses)) + 1} of {len(losses)}: validation loss {min(losses):.3f} "
            f"on {pairs['valid']:,} pairs",
        ]
        for split, skipped in self.summary["skipped"].items():
            if skipped:
                lines.append(f"Skipped in {split}: " + ", ".join(f"{why} {count:,}" for why, count in skipped.items()))
        lines += [f"Truncated in {split}: {n:,}" for split, n in self.summary.get("truncated", {}).items() if n]
        return "\n".join(lines if test is None else [*lines, *_scores(test, pairs["test"])])


def _scores(test: Json, pairs: int) -> list[str]:
    lines, paired = [f"On {pairs:,} test pairs, with {test['decoding']} decoding:"], test.get("baseline")
    for name, label in (("bleu", "BLEU"), ("chrf", "chrF")):
        against = f" (p = {paired[f'{name}_p']:.3f} against {paired['folder']})" if paired else ""
        lines.append(f"  {label} {test[name]:.2f}{against}  {test['signatures'][name]}")
    if test["cut"]:
        lines.append(f"Translations cut at the length cap: {test['cut']:,}")
    return [*lines, _REFERENCE[test["uses_reference"]]] if "uses_reference" in test else lines
