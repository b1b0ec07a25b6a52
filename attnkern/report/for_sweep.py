"""The student study's report, from a sweep's `summary.json` alone."""

import json
from pathlib import Path

from attnkern._studies.methods import BASELINE
from attnkern._studies.runs import REPORT, SUMMARY, Json, write_text
from attnkern.report import _entropy, _student_tables
from attnkern.report._cautions import cautions
from attnkern.report._pages import render
from attnkern.report._student_tables import LEGEND, READING
from attnkern.report._tables import Sheet, counted, to_csv, to_text, wrapped, write_sheets
from attnkern.report._variants import variants

RESULTS = "results.csv"


def write(folder: Path) -> Path:
    """Write the page, `results.csv` and the tables, and return the page's path."""
    summary = json.loads((folder / SUMMARY).read_bytes())
    tasks = [_section(task) for task in summary["tasks"]]
    records = [record for task in summary["tasks"] for record in _student_tables.results(task)]
    sheets: dict[str, Sheet] = {}
    for task in tasks:
        for name, sheet in task["sheets"].items():
            before = sheets.get(name, Sheet([], []))
            sheets[name] = Sheet([*before.records, *sheet.records], [*before.tables, *sheet.tables])
    write_text(folder / REPORT, render("student.html", summary=summary, tasks=tasks, legend=LEGEND))
    write_text(folder / RESULTS, to_csv(_student_tables.RESULT_COLUMNS, records))
    write_sheets(folder, sheets)
    return folder / REPORT


def describe(summary: Json) -> str:
    """The scores for a terminal."""
    parts = [summary["title"]]
    for task in summary["tasks"]:
        if found := variants(task):
            parts.append(to_text(_student_tables.listing(task, found)))
        failed = [f"  {cell['name']}: {cell['error']}" for cell in task["cells"] if cell["status"] == "failed"]
        parts.append("\n".join([f"{task['name']}: {_progress(task)}", *failed, *cautions(task)]))
    return "\n\n".join([*parts, wrapped([READING, *LEGEND])])


def fragment(summary: Json) -> str:
    """The BLEU tables for a notebook."""
    tables = [table for task in summary["tasks"] for table in _student_tables.scores(task, variants(task)).tables]
    pieces = render(
        "notebook.html",
        facts={"Study": summary["title"], **{task["name"]: _progress(task) for task in summary["tasks"]}},
        remarks=[] if tables else LEGEND,
        charts=[],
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


def _section(task: Json) -> Json:
    found = variants(task)
    pairs = ", ".join(f"{count:,} {split}" for split, count in task["pairs"].items() if count is not None)
    if skipped := task["skipped_test_lines"]:
        pairs += f"; {counted(skipped, 'test line')} skipped"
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
        "violins": _entropy.violins(task),
        "sheets": {
            "scores": _student_tables.scores(task, found),
            "paper": _student_tables.paper(task, found),
            "heads": _student_tables.heads(task, found),
            "entropy": _entropy.entropy(task),
            "entropy_tests": _entropy.entropy_tests(task),
            "unfinished": _student_tables.unfinished(task),
        },
    }
