"""The probe's tables, from its summary."""

import dataclasses
import itertools
from collections.abc import Iterable
from urllib.parse import urlencode

from attnkern._runs.runs import Json
from attnkern.report import _probe_sweep
from attnkern.report._kinds import (
    CLASSES,
    PAPER,
    PAPER_SHARES,
    PAPER_ZERO_OUT,
    UNIONS,
    UNITS,
    classes,
    is_classified,
    marked,
    other_way,
)
from attnkern.report._summary import RARE
from attnkern.report._tables import BRACKETS, Cell, Column, Sheet, Table, bounds, counted, estimate, figure, percentage

_PAPER = "The paper is Moradi, Kambhatla and Sarkar (2019): an LSTM on IWSLT 2014, German to English."
_WHOLE = "A subword takes the class of its word, and a whole word is preserved when all its tokens are."


def _kind_row(kind: str, figures: Iterable[Cell]) -> list[Cell]:
    """The aggregate is the study's main figure, so it is in bold."""
    return [cell._replace(bold=kind in UNIONS) for cell in (Cell(marked(kind)), *figures)]


def _without_paper(table: Table) -> Table:
    kept = [index for index, column in enumerate(table.columns) if column.group != "the paper"]
    columns = [table.columns[index] for index in kept]
    return dataclasses.replace(
        table,
        columns=[column._replace(group="") if column.group == "here" else column for column in columns],
        rows=[[row[index] for index in kept] for row in table.rows],
        notes=[note for note in table.notes if note not in (_PAPER, PAPER_ZERO_OUT)],
    )


def shares(summary: Json) -> Sheet:
    if not is_classified(summary["settings"]):
        return Sheet([], [])
    records = [
        {
            "class": label,
            "unit": unit,
            "counted": summary[unit]["counted"][label],
            "percent": percentage(summary[unit]["counted"][label], summary[unit]["counted"]["all"]),
            **bounds(summary[unit]["share_intervals"][label] if label != "all" else None),
            "paper": PAPER_SHARES[label],
        }
        for label in CLASSES
        for unit in UNITS
    ]
    rows = []
    for label in CLASSES:
        pairs = ((Cell(f"{r['counted']:,}"), estimate(r, "percent")) for r in records if r["class"] == label)
        rows.append([Cell(label), *itertools.chain(*pairs), Cell(str(PAPER_SHARES[label]))])
    columns = [Column(label, name) for name in UNITS.values() for label in ("count", "%")]
    columns = [Column("class", text=True), *columns, Column("%", "the paper")]
    words = summary["inputs"]["function_words"] or "the bundled, model-written list"
    notes = [f"Function words are the closed classes, punctuation and the end token, by {words}.", BRACKETS]
    table = Table("Shares of function and content words", columns, rows, [*notes, _PAPER])
    return Sheet(records, [table], [_without_paper(table)])


def preservation(summary: Json) -> Sheet:
    records, tables, compared = [], [], classes(summary)[:-1]
    for unit, name in UNITS.items():
        counts, rows = summary[unit], []
        for kind, preserved in counts["preserved"].items():
            published = PAPER.get(kind, {})
            found = [
                {
                    "unit": unit,
                    "kind": kind,
                    "class": label,
                    "preserved": preserved[label],
                    "counted": counts["counted"][label],
                    "percent": percentage(preserved[label], counts["counted"][label]),
                    **bounds(counts["intervals"][kind][label] if "intervals" in counts else None),
                    "paper": published.get(label),
                }
                for label in classes(summary)
            ]
            records += found
            theirs = [Cell(str(published.get(label, ""))) for label in compared]
            rows.append(_kind_row(kind, [*(estimate(record, "percent") for record in found), *theirs]))
        totals = [Cell(f"{counts['counted'][label]:,}") for label in classes(summary)]
        rows.append([Cell("out of"), *totals, *(Cell("") for _ in compared)])
        columns = [Column("counterfactual", text=True), *(Column(label, "here") for label in classes(summary))]
        columns += [Column(label, "the paper") for label in compared]
        notes = [BRACKETS, *other_way(counts["preserved"])]
        if compared:
            notes += [_WHOLE, _PAPER, *([PAPER_ZERO_OUT] if "zero_out" in counts["preserved"] else [])]
        tables.append(Table(f"Per cent of {name} preserved", columns, rows, notes, choice={"Count": name}))
    return Sheet(records, tables, [_without_paper(table) for table in tables if compared])


def without_punctuation(summary: Json) -> Sheet:
    """The rates of function words in `preservation`, without punctuation and the end token."""
    if not (units := summary.get("without_punctuation")):
        return Sheet([], [])
    records = [
        {"unit": unit, "kind": kind, "preserved": preserved["function"], "counted": counts["counted"]["function"]}
        | {"percent": percentage(preserved["function"], counts["counted"]["function"])}
        | bounds(counts["intervals"][kind]["function"])
        for unit, counts in units.items()
        for kind, preserved in counts["preserved"].items()
    ]
    cells = {(record["kind"], record["unit"]): estimate(record, "percent") for record in records}
    kinds = units["tokens"]["preserved"]
    rows = [_kind_row(kind, (cells.get((kind, unit), Cell("-")) for unit in UNITS)) for kind in kinds]
    rows.append([Cell("out of"), *(Cell(f"{units[unit]['counted']['function']:,}") for unit in UNITS)])
    columns = [Column("counterfactual", text=True), *map(Column, UNITS.values())]
    title = "Per cent of function words preserved, without punctuation and the end token"
    return Sheet(records, [Table(title, columns, rows, [BRACKETS, *other_way(kinds)])])


def without_repeats(summary: Json) -> Sheet:
    """The rates of `preservation`, without the translations that repeat themselves."""
    if "repeats" not in summary:
        return Sheet([], [])
    units = summary["repeats"]["without"]
    records = [
        {"unit": unit, "kind": kind, "class": label, "preserved": preserved[label], "counted": counts["counted"][label]}
        | {"percent": percentage(preserved[label], counts["counted"][label])}
        for unit, counts in units.items()
        for kind, preserved in counts["preserved"].items()
        for label in classes(summary)
    ]
    percents = {(record["kind"], record["unit"], record["class"]): record["percent"] for record in records}
    places = list(itertools.product(UNITS, classes(summary)))
    rows = [
        _kind_row(kind, (Cell(figure(percents.get((kind, *place)))) for place in places))
        for kind in units["tokens"]["preserved"]
    ]
    rows.append([Cell("out of"), *(Cell(f"{units[unit]['counted'][label]:,}") for unit, label in places)])
    columns = [Column("counterfactual", text=True), *(Column(label, UNITS[unit]) for unit, label in places)]
    title = (
        f"Per cent preserved, without the {counted(summary['repeats']['sentences'], 'translation')} caught in a loop"
    )
    return Sheet(records, [Table(title, columns, rows, other_way(units["tokens"]["preserved"]))])


def logprob_change(summary: Json) -> Sheet:
    if not (changes := summary.get("logprob_change")):
        return Sheet([], [])
    records, rows = [], []
    for kind, means in changes["mean"].items():
        found = [
            {"kind": kind, "class": label, "counted": changes["counted"][kind][label], "mean": means[label]}
            | bounds(changes["intervals"][kind][label])
            for label in classes(summary)
        ]
        records += found
        rows.append(_kind_row(kind, (estimate(record, "mean", "+.2f") for record in found)))
    notes = ["Counterfactual minus original, in nats: below 0, the token became less likely.", BRACKETS]
    notes += other_way(changes["mean"])
    if (known := records[-1]["counted"]) < (total := summary["tokens"]["counted"]["all"]):
        notes.append(f"It was recorded for {known:,} of the {total:,} tokens.")
    columns = [Column("counterfactual", text=True), *map(Column, classes(summary))]
    return Sheet(records, [Table("Mean change in a token's log-probability", columns, rows, notes)])


def top(summary: Json) -> Sheet:
    records, tables = [], []
    note = (
        f"Coverage is times preserved over times seen, for what was seen more than {RARE} times. "
        "What was never preserved is not listed, nor is a token that is only a space."
    )
    for unit, name in UNITS.items():
        for kind, by_class in sorted(summary["top"][unit].items(), key=lambda entry: entry[0] != "aggregate"):
            columns, lists = [Column("rank")], []
            for label, rankings in by_class.items():
                for ranking, entries in rankings.items():
                    group = f"{label}, by {ranking}"
                    measure = "preserved" if ranking == "count" else "%"
                    columns += [Column(unit.removesuffix("s"), group, text=True), Column(measure, group)]
                    place = {"unit": unit, "class": label, "kind": kind}
                    lists.append([_ranked(ranking, place, *entry) for entry in entries])
                    records += [
                        {"unit": unit, "kind": kind, "class": label, "by": ranking, "rank": rank, "text": text}
                        | {"preserved": preserved, "seen": seen, "coverage": percentage(preserved, seen)}
                        for rank, (text, preserved, seen) in enumerate(entries, 1)
                    ]
            ranks = enumerate(itertools.zip_longest(*lists, fillvalue=[Cell(""), Cell("")]), 1)
            rows = [[Cell(str(rank)), *itertools.chain(*cells)] for rank, cells in ranks]
            choice = {"Counterfactual": kind, "Count": name}
            tables.append(Table(f"The {name} that {kind} preserved most", columns, rows, [note], choice=choice))
    return Sheet(records, tables)


def _ranked(ranking: str, place: Json, text: str, preserved: int, seen: int) -> list[Cell]:
    """The text links to its sentences, by an address that browser.js reads."""
    return [
        Cell(text, link="#" + urlencode({"with": text, **place}, errors="replace")),
        Cell(f"{preserved:,}" if ranking == "count" else figure(100 * preserved / seen), f"of {seen:,}"),
    ]


SHEETS = {
    "shares": shares,
    "preservation": preservation,
    "without_punctuation": without_punctuation,
    "without_repeats": without_repeats,
    "logprob_change": logprob_change,
    "top": top,
    "sweep": _probe_sweep.sheet,
}
