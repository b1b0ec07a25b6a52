"""The student study's report, from a sweep's `summary.json` alone."""

import functools
import re
from pathlib import Path

from attnkern._runs.methods import BASELINE
from attnkern._runs.runs import REPORT, Json, write_bytes, write_text
from attnkern.report import _entropy, _ranking_forms, _student_tables
from attnkern.report._cautions import cautions
from attnkern.report._exports import Drawing, Exports, about, data_address
from attnkern.report._html import render
from attnkern.report._ranking import neighbours as neighbours
from attnkern.report._ranking import rankings
from attnkern.report._student_tables import CAVEAT, LEGEND, READING
from attnkern.report._tables import Sheet, counted, slug, to_csv, to_text, wrapped
from attnkern.report._variants import Setting, variants

RESULTS = "results.csv"
SETTING = Setting._fields  # of a cell


def write(folder: Path, summary: Json) -> Path:
    """Write the page, `results.csv`, the tables and the figures, and return the page's path."""
    tasks = [_section(task, [folder.resolve().name, summary["title"]]) for task in summary["tasks"]]
    records = [record for task in summary["tasks"] for record in _student_tables.results(task)]
    sheets: dict[str, Sheet] = {}
    for task in tasks:
        for name, sheet in task["sheets"].items():
            before = sheets.get(name, Sheet([], []))
            sheets[name] = Sheet([*before.records, *sheet.records], [*before.tables, *sheet.tables])
    exports = Exports(sheets, dict(item for task in summary["tasks"] for item in _drawings(task).items()))
    results = to_csv(_student_tables.RESULT_COLUMNS, records).encode(errors="backslashreplace")
    address = data_address(RESULTS, results)
    page = render("sweep.html", summary=summary, tasks=tasks, legend=LEGEND, exports=exports, results=address)
    write_text(folder / REPORT, page)
    write_bytes(folder / RESULTS, results)
    exports.write(folder)
    return folder / REPORT


def describe(summary: Json) -> str:
    """The scores for a terminal."""
    parts = [summary["title"]]
    for task in summary["tasks"]:
        if found := variants(task):
            parts.append(to_text(_student_tables.listing(task, found)))
        parts += [wrapped([_ranking_forms.answer(task), *_ranking_forms.sentences(task)])]
        failed = [f"  {cell['name']}: {cell['error']}" for cell in task["cells"] if cell["status"] == "failed"]
        parts.append("\n".join([f"{task['name']}: {_progress(task)}", *failed, *cautions(task)]))
    return "\n\n".join([*parts, wrapped([READING, *LEGEND])])


def fragment(summary: Json) -> str:
    """The BLEU tables for a notebook."""
    tables = [table for task in summary["tasks"] for table in _student_tables.scores(task, variants(task)).tables]
    pieces = render(
        "notebook.html",
        finding=[f"{task['name']}: {_ranking_forms.answer(task)}" for task in summary["tasks"]],
        facts={"Study": summary["title"], **{task["name"]: _progress(task) for task in summary["tasks"]}},
        remarks=[] if tables else LEGEND,
        exports=Exports({}, {}),
        tables=[table for table in tables if table.choice["Metric"] == "BLEU"],
    )
    return "".join(pieces)


def _progress(task: Json) -> str:
    states = [cell["status"] for cell in task["cells"]]
    text = f"{states.count('done'):,} of {counted(len(states), 'cell')} done"
    text += "".join(f", {states.count(state):,} {state}" for state in ("failed", "pending") if state in states)
    if not any(cell["method"] == BASELINE and cell["status"] == "done" for cell in task["cells"]):
        text += "; no baseline is finished, so there are no gains"
    return text


def _figure_name(kind: str, task: Json) -> str:
    return kind + "." + re.sub(r"[^\w-]", "_", task["name"])  # which changes no name that a study may give


def _ranking_figures(task: Json) -> dict[str, str]:
    """The setting of each ranking's figure, by its name. The best setting's name does not say which that is."""
    plain = _figure_name("ranking", task)
    return {f"{plain}.{slug(setting)}" if index else plain: setting for index, setting in enumerate(rankings(task))}


def _drawings(task: Json) -> dict[str, Drawing]:
    plain = _figure_name("ranking", task)
    # Nothing is drawn under the names that are not in use, so a figure of an earlier order does not stay.
    drawings: dict[str, Drawing] = dict.fromkeys([plain, *(f"{plain}.{slug(x)}" for x in rankings(task))], lambda: None)
    drawings |= {name: functools.partial(_ranking_forms.chart, task, x) for name, x in _ranking_figures(task).items()}
    return drawings | {_figure_name("entropy", task): functools.partial(_entropy.violins, task)}


def _section(task: Json, study: list[str]) -> Json:
    """`study` tells this sweep from others, and does not change as it gains cells."""
    found, run = variants(task), [*study, *(task[name] for name in ("name", "teacher", "size", "pairs", "decoding"))]
    pairs = ", ".join(f"{count:,} {split}" for split, count in task["pairs"].items() if count is not None)
    if skipped := task["skipped_test_lines"]:
        pairs += f"; {counted(skipped, 'test line')} skipped"
    sheets = {
        "ranking": _ranking_forms.sheet(task),
        "scores": _student_tables.scores(task, found),
        "paper": _student_tables.paper(task, found),
        "heads": _student_tables.heads(task, found),
        "entropy": _entropy.entropy(task, CAVEAT),
        "entropy_tests": _entropy.entropy_tests(task, CAVEAT),
        "unfinished": _student_tables.unfinished(task),
    }
    return {
        "name": task["name"],
        "facts": {
            "Teacher": f"{task['teacher']}, {task['source_lang']} to {task['target_lang']}",
            "Students": f"{task['size']}, with {counted(task['head_count'], 'head')}; {task['decoding']} decoding",
            "Pairs": pairs,
            "Cells": _progress(task),
        },
        "signatures": {name: text for name, text in (task["signatures"] or {}).items() if text},
        "listing": _student_tables.listing(task, found),
        "answer": _ranking_forms.answer(task),
        "rankings": list(zip(_ranking_forms.sentences(task), _ranking_figures(task), strict=True)),
        "figures": {"entropy": _figure_name("entropy", task)},
        "sheets": {name: about(f"{task['size']} students of {task['teacher']}", run, x) for name, x in sheets.items()},
    }
