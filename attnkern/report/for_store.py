"""The report on a store of maps, from its files alone."""

import base64
import functools
import itertools
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from attnkern._core.errors import InputError
from attnkern._runs.map_rows import entropy
from attnkern._runs.runs import REPORT, Json, write_text
from attnkern._runs.shards import StoredPair, read_pairs
from attnkern._runs.stores import flagged_rows
from attnkern._runs.vocabulary import StoredVocabulary
from attnkern.report import _entropy, _store_tables
from attnkern.report._agreement import agreement
from attnkern.report._bootstrap import Ratios
from attnkern.report._exports import Exports, about, file_names
from attnkern.report._html import packs, render
from attnkern.report._tables import counted, figure
from attnkern.report.heat_maps import scale_rows

OUTPUTS = (REPORT, *file_names(("agreement", "entropy", "entropy_tests"), ("agreement", "entropy")))

Spelling = Callable[[str, Iterable[int]], list[str]]  # from a side and its ids to tokens

_MOST_CELLS = 40_000_000  # that the page holds, at about a byte each
_CAVEAT = "A low entropy says that a map is sharp, not that it is right."


def write(folder: Path, summary: Json) -> Path:
    """Write the page, the tables and the figures, and return the page's path."""
    settings, methods = summary["settings"], summary["settings"]["methods"]
    bits: dict[str, list[float | None]] = {method: [] for method in methods}
    shown = cells = 0
    with tempfile.TemporaryFile() as spool:
        ratios = Ratios(spool, (len(_store_tables.SCORES), 3, len(methods), len(methods)))
        for pair in _pairs(folder, summary):
            maps = _stacked(pair)
            if len(methods) > 1:
                ratios.add(np.stack([agreement(maps), agreement(np.abs(maps))], axis=1))
            for method, values in pair.maps.items():
                bits[method].append(entropy(values))
            cells += maps.size
            shown += cells <= _MOST_CELLS
        records = _store_tables.records(methods, ratios.sums, ratios.intervals(seed=0))

    task = {"name": "-".join(filter(None, (settings["source_lang"], settings["target_lang"]))), "entropy": bits}
    sheets = {
        "agreement": _store_tables.sheet(records),
        "entropy": _entropy.entropy(task, _CAVEAT),
        "entropy_tests": _entropy.entropy_tests(task, _CAVEAT),
    }
    sheets = {name: about(summary["inputs"]["model"], settings, sheet) for name, sheet in sheets.items()}
    drawings = {
        "agreement": functools.partial(_store_tables.chart, methods, records),
        "entropy": functools.partial(_entropy.violins, task),
    }
    exports, remarks = Exports(sheets, drawings), _remarks(summary, shown)
    spell: Spelling = StoredVocabulary.of(folder, summary).tokens
    try:
        spell("source", [])
    except InputError as error:
        remarks.append(f"Tokens are shown by their ids: {error}")
        spell = _as_ids
    page = render(
        "store.html",
        summary=summary,
        finding=_store_tables.finding(records) or _spread(sheets["entropy"].records),
        facts=_facts(summary),
        remarks=remarks,
        sheets=sheets,
        exports=exports,
        study={"lines": settings["lines"]},
        packs=packs(_for_page(pair, spell) for pair in itertools.islice(_pairs(folder, summary), shown)),
    )
    write_text(folder / REPORT, page)
    exports.write(folder)
    return folder / REPORT


def _spread(entropies: Sequence[Json]) -> list[str]:
    """What there is to say of one method."""
    return [
        f"The {x['method']} maps spread each target token over about {figure(2 ** x['mean'])} source tokens: their "
        f"entropy, a measure of that spread, is {figure(x['mean'], '.2f')} bits."
        for x in entropies
    ]


def _pairs(folder: Path, summary: Json) -> Iterator[StoredPair]:
    for shard, count in enumerate(summary["shards"]):
        yield from read_pairs(folder, summary, shard, range(count), summary["settings"]["methods"])


def _stacked(pair: StoredPair) -> np.ndarray:
    return np.stack([values.numpy() for values in pair.maps.values()])


def _as_ids(side: str, ids: Iterable[int]) -> list[str]:
    return [f"▁{one}" for one in ids]


def _for_page(pair: StoredPair, spell: Spelling) -> Json:
    """The plane is int8 `[method, target, source]`, in which 127 is a row's largest magnitude."""
    source, target = spell("source", pair.source_ids), spell("target", pair.target_ids)
    levels = (127 * scale_rows(_stacked(pair))).round().astype(np.int8)
    return {
        "line": pair.line,
        "source": _text(source),
        "translation": _text(target),
        "source_tokens": source,
        "tokens": target,
        "flags": list(pair.flags.values()),
        "planes": [base64.b64encode(zlib.compress(levels.tobytes())).decode()],
    }


def _text(tokens: Sequence[str]) -> str:
    """For searching. A store has the tokens of its sentences, and not their text."""
    marks_spaces = any(token.startswith(("▁", "Ġ")) for token in tokens)
    return "".join(tokens).replace("▁", " ").replace("Ġ", " ").strip() if marks_spaces else " ".join(tokens)


def _facts(summary: Json) -> dict[str, str]:
    settings, inputs = summary["settings"], summary["inputs"]
    source = inputs.get("source") or ", ".join(inputs["files"])  # the latter, for maps that Inseq saved
    return {
        "Model": inputs["model"],
        "Source": f"{source}; {counted(summary['pairs'], 'pair')}, with {counted(summary['rows'], 'target token')}",
        "Target": "the model's own translation" if settings["generated"] else inputs.get("target") or "the reference",
        "Methods": ", ".join(settings["methods"]),
        "Reduction": f"{settings['reduce']}, over the hidden axis",
    }


def _remarks(summary: Json, shown: int) -> list[str]:
    found = [f"{counted(count, 'line')} skipped: {reason}" for reason, count in summary["skipped"].items()]
    if len(summary["settings"]["methods"]) == 1:
        found.append("Agreement needs two methods in one store. Give `attnkern attribute` several.")
    if shown < summary["pairs"]:
        found.append(f"The figures are of all pairs, and the page shows the first {shown:,}. Python plots any map.")
    return [*found, *flagged_rows(summary)]
