"""What a run comes to: the counts of all its shards."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from attnkern._studies.checksums import digest
from attnkern._studies.runs import FORMAT_VERSION, SKIPPED, SUMMARY, Json, write_json, write_text
from attnkern.attribution import _shards
from attnkern.attribution._guards import FLAGS

_FLAGGED = {
    "noise": "are rounding noise: their terms cancel (try the l2 reduction)",
    "constant": "are constant",
    "unconverged": "did not converge (try more steps)",
    "saturated": "are over 1% off, as Inseq's are, because their probability is near 1 (try the exact softmax)",
    "cut": "belong to targets that were cut at a length limit",
    "truncated": "belong to sources that were truncated",
}


@dataclass(frozen=True)
class AttributionResult:
    """`summary` is what summary.json holds. It is None on a rank that finished before another."""

    folder: Path
    summary: Json | None

    def __str__(self) -> str:
        if self.summary is None:
            return f"This rank's share of {self.folder} is done. The last rank to finish completes the store."
        pairs, rows, settings = self.summary["pairs"], self.summary["rows"], self.summary["settings"]
        lines = [
            f"Stored {', '.join(settings['methods'])} for {pairs:,} of {settings['lines']:,} lines in {self.folder}"
        ]
        if skipped := ", ".join(f"{reason} {count:,}" for reason, count in self.summary["skipped"].items()):
            lines.append(f"Skipped: {skipped}. {SKIPPED} lists the lines.")
        for method, flags in self.summary["flagged"].items():
            lines += [
                f"{method}: {count['rows']:,} of {rows:,} rows, in {count['maps']:,} maps, {_FLAGGED[name]}."
                for name, count in flags.items()
                if count["rows"]
            ]
        return "\n".join(lines)


def finish(folder: Path, manifest: Json) -> AttributionResult:
    """Write the summary, which marks the store as complete, if every shard is there."""
    settings = manifest["settings"]
    flagged = {method: {name: Counter(maps=0, rows=0) for name in FLAGS} for method in settings["methods"]}
    shards, rows, environments, skipped = [], 0, [], []
    for index in range(_shards.shard_count(settings)):
        if (notes := _shards.read_notes(folder, settings, index)) is None:
            return AttributionResult(folder, None)
        shards.append(notes["pairs"])
        rows += notes["rows"]
        skipped += notes["skipped"]
        if notes["environment"] not in environments:
            environments.append(notes["environment"])
        for method, flags in notes["flagged"].items():
            for name, count in flags.items():
                flagged[method][name].update(count)
    write_text(folder / SKIPPED, "".join(json.dumps({"line": line, "reason": why}) + "\n" for line, why in skipped))
    summary = {
        "format_version": FORMAT_VERSION,
        **{name: manifest[name] for name in ("command", "inputs", "settings")},
        "extra_settings": manifest.get("extra_settings", {}),
        "environments": environments,
        "pairs": sum(shards),
        "rows": rows,
        "skipped": Counter(reason for _, reason in skipped),
        "flagged": flagged,
        "shards": shards,
        "skipped_digest": digest(sorted(line for line, _ in skipped)),
    }
    write_json(folder / SUMMARY, summary)
    return AttributionResult(folder, json.loads(json.dumps(summary)))
