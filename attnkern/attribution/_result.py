"""What a run comes to: the counts of all its shards."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnkern._core.errors import InputError
from attnkern._runs import shards
from attnkern._runs.checksums import digest
from attnkern._runs.runs import FORMAT_VERSION, SKIPPED, SUMMARY, Json, write_json, write_text
from attnkern._runs.shards import FLAGS
from attnkern._runs.stores import flagged_rows
from attnkern.attribution._reader import open_maps
from attnkern.report import frames


@dataclass(frozen=True)
class AttributionResult:
    """`summary` is what summary.json holds. It is None on a rank that finished before another."""

    folder: Path
    summary: Json | None

    def to_pandas(self, lines: Iterable[int] | None = None) -> Any:
        """`Maps.to_pandas` of all the store's methods, one below the other."""
        if self.summary is None:
            raise InputError("this rank has only its share of the store. Call `open_maps` once all ranks are done.")
        wanted = None if lines is None else list(lines)
        parts = [open_maps(self.folder, method).to_pandas(wanted) for method in self.summary["settings"]["methods"]]
        return frames.pandas().concat(parts, ignore_index=True).astype({"method": "category"})

    def __str__(self) -> str:
        if self.summary is None:
            return f"This rank's share of {self.folder} is done. The last rank to finish completes the store."
        pairs, settings = self.summary["pairs"], self.summary["settings"]
        lines = [
            f"Stored {', '.join(settings['methods'])} for {pairs:,} of {settings['lines']:,} lines in {self.folder}"
        ]
        if skipped := ", ".join(f"{reason} {count:,}" for reason, count in self.summary["skipped"].items()):
            lines.append(f"Skipped: {skipped}. {SKIPPED} lists the lines.")
        return "\n".join([*lines, *flagged_rows(self.summary)])


def finish(folder: Path, manifest: Json) -> AttributionResult:
    """Write the summary, which marks the store as complete, if every shard is there."""
    settings = manifest["settings"]
    flagged = {method: {name: Counter(maps=0, rows=0) for name in FLAGS} for method in settings["methods"]}
    counts, rows, environments, skipped = [], 0, [], []
    for index in range(shards.shard_count(settings)):
        if (notes := shards.read_notes(folder, settings, index)) is None:
            return AttributionResult(folder, None)
        counts.append(notes["pairs"])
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
        "pairs": sum(counts),
        "rows": rows,
        "skipped": Counter(reason for _, reason in skipped),
        "flagged": flagged,
        "shards": counts,
        "skipped_digest": digest(sorted(line for line, _ in skipped)),
    }
    write_json(folder / SUMMARY, summary)
    return AttributionResult(folder, json.loads(json.dumps(summary)))
