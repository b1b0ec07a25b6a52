"""The probe's report, from a run's manifest and logs alone."""

import heapq
from collections.abc import Iterator, Mapping
from pathlib import Path

from attnkern._core.errors import InputError
from attnkern._runs.runs import FORMAT_VERSION, REPORT, SKIPPED, SUMMARY, Json, check_records, read_log, write_text
from attnkern.report import _probe_figures, _probe_sweep, _probe_tables
from attnkern.report._exports import Exports, about, file_names
from attnkern.report._finding import finding
from attnkern.report._html import packs, render
from attnkern.report._kinds import MEANINGS, UNIONS, row_names
from attnkern.report._kinds import with_weights as with_weights
from attnkern.report._probe_text import describe as describe
from attnkern.report._probe_text import facts, remarks, subject
from attnkern.report._summary import summarise

TOKENS = "tokens.jsonl"
OUTPUTS = (SUMMARY, REPORT, *file_names(_probe_tables.SHEETS, _probe_figures.NAMES))

_SHOWN = (
    "line", "source", "translation", "tokens", "pieces", "words", "classes", "forced", "cut", "replaced_by",
    "source_tokens", "source_cut", "logprob", "logprob_change", "predicted", "permutations_preserved",
)  # fmt: skip


def read(folder: Path, manifest: Json) -> Json:
    """The run's summary, counted afresh from its logs."""
    check_lines(folder, manifest, {})
    for name in (TOKENS, SKIPPED):
        check_records(folder, manifest, name)
    figures = summarise(read_log(folder / TOKENS), read_log(folder / SKIPPED), manifest["settings"])
    return {
        "format_version": FORMAT_VERSION,
        **{name: manifest[name] for name in ("command", "inputs", "settings", "environments")},
        **figures,
    }


def check_finished(folder: Path, manifest: Json, summary: Json | None) -> None:
    done, total = manifest["progress"].get("lines", 0), manifest["progress"].get("total")
    # A run that recorded no total is known to be finished by its summary, which is written last.
    finished = summary is not None if total is None else done >= total
    if not finished:
        share = f"{done:,} lines" if total is None else f"{done:,} of {total:,} lines"
        raise InputError(
            f"the probe in {folder} is not finished: {share} are done. The same `attnkern probe` command resumes it."
        )


def check_lines(folder: Path, manifest: Json, sizes: Mapping[str, int]) -> None:
    """Refuse logs that do not hold each line that is done once, in order. `sizes` limits the bytes that are read."""

    def damaged(fault: str) -> InputError:
        return InputError(f"{folder} is damaged: {fault}. Restore its logs, or run the probe again with `overwrite`.")

    def lines(name: str) -> Iterator[tuple[int, str]]:
        for record in read_log(folder / name, sizes.get(name)):
            if not isinstance(record, dict) or not isinstance(record.get("line"), int):
                raise damaged(f"{name} has a record with no line")
            yield record["line"], name

    found, last = 0, -1
    for line, name in heapq.merge(lines(TOKENS), lines(SKIPPED)):
        if line <= last:
            raise damaged(f"{name} has input line {line:,} twice, or out of order")
        found, last = found + 1, line
    if found != (expected := manifest["progress"].get("lines", 0)):
        raise damaged(f"its logs hold {found:,} of the {expected:,} lines that were written to them")


def write(folder: Path, summary: Json) -> Path:
    """Write the page, the tables and the figures, and return the page's path."""
    settings = summary["settings"]
    sheets = {name: about(subject(summary), settings, build(summary)) for name, build in _probe_tables.SHEETS.items()}
    exports = Exports(sheets, _probe_figures.drawings(summary, sheets))
    page = render(
        "probe.html",
        summary=summary,
        finding=finding(summary),
        exports=exports,
        facts=facts(summary),
        remarks=remarks(summary),
        sheets=sheets,
        where=_probe_sweep.finding(summary),
        meanings={row: MEANINGS.get(row, "") for row in summary["tokens"]["preserved"]},
        choices=row_names(with_weights(settings)),
        study={
            "kinds": with_weights(settings),
            "unions": UNIONS,
            "permutations": settings.get("permutations"),
            "lines": sum(summary["sentences"][fate] for fate in ("probed", "blank", "too_long")),
        },
        packs=packs(map(_for_page, read_log(folder / TOKENS))),
    )
    write_text(folder / REPORT, page)
    exports.write(folder)
    return folder / REPORT


def _for_page(record: Json) -> Json:
    """`planes` has the original weights and the kinds', and then any that a search found."""
    shown = {name: record[name] for name in _SHOWN if name in record}
    shown["planes"] = [part["attention"] for part in (record, record.get("search", {})) if "attention" in part]
    return shown | ({"search_steps": record["search"]["steps"]} if "search" in record else {})


def fragment(summary: Json, page: Path) -> str:
    """The main chart and tables for a notebook."""
    whole = ("preservation", "without_repeats", "logprob_change")
    sheets = {name: _probe_tables.SHEETS[name](summary) for name in (*whole, "sweep")}
    tables = [*(table for name in whole for table in sheets[name].tables), *sheets["sweep"].tables[:1]]
    chart = Exports({}, {"chart": _probe_figures.drawings(summary, sheets)["preservation_words"]})
    pieces = render(
        "notebook.html",
        finding=[*finding(summary), *_probe_sweep.finding(summary)],
        facts={**facts(summary), "Report": str(page)},
        remarks=remarks(summary),
        exports=chart,
        tables=tables,
    )
    return "".join(pieces)
