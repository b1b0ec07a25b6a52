"""The student study's tables of scores, for one task."""

import statistics
from collections.abc import Sequence

from attnkern._runs.methods import BASELINE, METHODS
from attnkern._runs.runs import Json
from attnkern.report._cautions import cautions
from attnkern.report._tables import Cell, Column, Sheet, Table, figure
from attnkern.report._variants import LEVEL, METRICS, Setting, Variant, finished, paired

CAVEAT = "The gain ranks explanation methods; it is not a better translator."
REFERENCE = {
    "yes": "The test maps were made from the reference, so they leak its length and word order.",
    "length": "The test maps took only their length from the reference.",
    "no": "Nothing was taken from the reference.",
}
MARKS = {"yes": "†", "length": "‡", "no": ""}
LEGEND = (f"† {REFERENCE['yes']} ‡ {REFERENCE['length']} Unmarked scores took nothing from it.", CAVEAT)
READING = (
    "Scores are the mean ± standard deviation over seeds, and a gain is over the baseline on the seeds that both have. "
    f"* Each of those seeds differs from its baseline in that direction, with p < {LEVEL} in a paired bootstrap "
    "(uncorrected). Two starred scores need not differ from each other."
)
RESULT_COLUMNS = (
    "task", *Setting._fields, "seed", "bleu", "chrf", "bleu_interval", "bleu_p", "chrf_p", "epochs",
    "uses_reference", "note", "cut", "precision",
)  # fmt: skip

_PAPER_TASKS = ("de-en", "fr-en", "ar-en")
# BLEU in those tasks, from "An Evaluation Framework for Explainability Approaches in Seq2Seq Machine Translation
# Models". The baseline and all the methods come first.
_PAPER_BASELINE = (22.85, 28.79, 16.85)
_PAPER = {
    (BASELINE, None, None): _PAPER_BASELINE,
    ("attention", "multiply", "encoder"): (35.08, 49.31, 51.53),
    ("value_zeroing", "multiply", "encoder"): (35.01, 49.14, 51.64),
    ("saliency", "multiply", "encoder"): (27.98, 38.54, 43.74),
    ("integrated_gradients", "multiply", "encoder"): (27.75, 35.94, 40.28),
    ("gradient_shap", "multiply", "encoder"): (21.65, 29.66, 37.59),
    ("deeplift", "multiply", "encoder"): (21.73, 28.88, 37.03),
    ("layer_gradient_x_activation", "multiply", "encoder"): (21.85, 29.30, 36.78),
    ("input_x_gradient", "multiply", "encoder"): (21.59, 29.29, 37.06),
    ("attention", "add", "encoder"): (31.58, None, None),
    ("attention", "average", "encoder"): (30.47, None, None),
    ("attention", "replace", "encoder"): (31.57, None, None),
    ("attention", "add", "cross"): (14.21, None, None),
    ("attention", "multiply", "cross"): (3.14, 5.82, 6.17),
    ("attention", "average", "cross"): (14.89, None, None),
    ("attention", "replace", "cross"): (4.69, None, None),
}
_OPS = ("add", "multiply", "average", "replace")
_NAMING = [Column(name, text=True) for name in ("method", "operator", "site")]


def disclosure(uses_reference: str) -> Json:
    """The columns of each record with a score. A CSV file has no other place for a note."""
    return {"uses_reference": uses_reference, "note": f"{REFERENCE[uses_reference]} {CAVEAT}"}


def results(task: Json) -> list[Json]:
    """A record for each finished cell."""
    shared = {"task": task["name"], "cut": None, "precision": None}  # older summaries lack the last two
    return [{**shared, **cell, **disclosure(cell["uses_reference"])} for cell in finished(task)]


def scores(task: Json, variants: Sequence[Variant]) -> Sheet:
    """Methods by site and operator: a table for each metric and each departure from the paper's setting."""
    records = [
        {
            "task": task["name"],
            **variant.setting._asdict(),
            "seeds": variant.seeds,
            **{
                metric if name == "mean" else f"{metric}_{name}": value
                for metric, score in variant.scores.items()
                for name, value in score._asdict().items()
            },
            **disclosure(variant.uses_reference),
        }
        for variant in variants
    ]
    baseline = [variant for variant in variants if variant.setting.method == BASELINE]
    grids: dict[str, list[Variant]] = {}
    for variant in sorted(variants[len(baseline) :], key=lambda variant: bool(variant.setting.departures)):
        grids.setdefault(variant.setting.departures, []).append(variant)
    tables = []
    for metric in METRICS:
        widest = max((abs(variant.scores[metric].gain or 0) for variant in variants), default=0) or 1
        for departures, members in (grids or {"": []}).items():
            tables.append(_grid(task, metric, departures, [*baseline, *members], widest))
    return Sheet(records, tables if variants else [])


def _grid(task: Json, metric: str, departures: str, variants: Sequence[Variant], widest: float) -> Table:
    """A gain of `widest` has the deepest shade."""
    used = {(variant.setting.site, variant.setting.op) for variant in variants}
    places = [(site, op) for site in ("encoder", "cross") for op in _OPS if (site, op) in used]
    rows: dict[str, list[Cell]] = {}
    for variant in variants:
        setting = variant.setting
        cell = score_cell(variant, metric)._replace(shade=(variant.scores[metric].gain or 0) / widest)
        if setting.method == BASELINE:
            rows[setting.label] = [cell] * max(len(places), 1)
        else:
            row = rows.setdefault(setting.label, [Cell("")] * len(places))
            row[places.index((str(setting.site), str(setting.op)))] = cell
    return Table(
        f"{task['name']}: {METRICS[metric]} and its gain" + (f", with {departures}" if departures else ""),
        [Column("method", text=True), *([Column(op, site) for site, op in places] or [Column(METRICS[metric])])],
        [[Cell(label), *row] for label, row in rows.items()],
        [READING, *LEGEND, *cautions(task)],
        stacked=True,
        choice={"Metric": METRICS[metric]},
    )


def score_cell(variant: Variant, metric: str) -> Cell:
    score = variant.scores[metric]
    spread = "" if score.spread is None else f" ± {figure(score.spread)}"
    gain = "" if score.gain is None else figure(score.gain, "+.1f") + "*" * score.significant
    return Cell(figure(score.mean) + spread + MARKS[variant.uses_reference], gain)


def _naming(setting: Setting) -> list[Cell]:
    return [Cell(setting.label), Cell(setting.op or ""), Cell(setting.site or "")]


def listing(task: Json, variants: Sequence[Variant]) -> Table:
    """A row for each setting."""
    columns = [*_NAMING, Column("with", text=True), Column("seeds")]
    columns += [Column(label) for name in METRICS.values() for label in (name, "gain", "p")]
    rows = []
    for variant in variants:
        row = [*_naming(variant.setting), Cell(variant.setting.departures), Cell(str(variant.seeds))]
        for metric, score in variant.scores.items():
            cell = score_cell(variant, metric)
            row += [Cell(cell.text), Cell(cell.detail), Cell("" if score.p is None else figure(score.p, ".3f"))]
        rows.append(row)
    return Table(f"{task['name']}: every setting", columns, rows, [READING, *LEGEND])


def paper(task: Json, variants: Sequence[Variant]) -> Sheet:
    """The settings for which the paper's BLEU is at hand, whether or not they were run here."""
    here = {variant.setting[:3]: variant for variant in variants if not variant.setting.departures}
    records, rows = [], []
    for key, published in _PAPER.items():
        setting, variant = Setting(*key), here.get(key)
        uses_reference = "no" if setting.method == BASELINE else "yes"
        records.append(
            {
                "task": task["name"],
                **dict(zip(("method", "op", "site"), key, strict=True)),
                "bleu": variant and variant.scores["bleu"].mean,
                "bleu_gain": variant and variant.scores["bleu"].gain,
                **{f"paper_{name}": bleu for name, bleu in zip(_PAPER_TASKS, published, strict=True)},
                **disclosure(uses_reference),
            }
        )
        name = Cell(setting.label, "" if setting.op is None else f"{setting.op}, {setting.site}")
        row = [name, score_cell(variant, "bleu") if variant else Cell("")]
        for bleu, base in zip(published, _PAPER_BASELINE, strict=True):
            gain = "" if bleu is None or setting.method == BASELINE else figure(bleu - base, "+.1f")
            row.append(Cell("" if bleu is None else figure(bleu, ".2f") + MARKS[uses_reference], gain))
        rows.append(row)
    columns = [_NAMING[0], Column(task["name"], "here"), *(Column(name, "the paper") for name in _PAPER_TASKS)]
    origin = (
        "The paper (a later version is Nourbakhsh, Lamsiyah, Danilov and Schommer, arXiv 2603.11342) trains students "
        "of Opus-MT's size on 200,000 pairs, with Opus-MT teachers. On other data, compare the gains' order and not "
        "the scores. Where its cell is empty, attnkern does not have the figure."
    )
    if ("layer_gradient_x_activation", "multiply", "encoder") in here:
        origin += (
            " Its layer_gradient_x_activation is all but its input_x_gradient, as it would be on the embeddings; "
            "here it is taken at the encoder's output."
        )
    title, notes = f"{task['name']}: BLEU and its gain beside the paper's", [READING, *LEGEND, *cautions(task)]
    parts = {"by method": rows[: 1 + len(METHODS)], "by operator and site": [*rows[:2], *rows[1 + len(METHODS) :]]}
    tables = [
        Table(f"{title}, {by}", columns, part, [origin, *notes], True, {"Rows": by}) for by, part in parts.items()
    ]
    return Sheet(records, tables)


def heads(task: Json, variants: Sequence[Variant]) -> Sheet:
    """Each student with maps on some heads, against the one that differs only in having them on all."""
    by_setting = {variant.setting: variant for variant in variants}
    records, rows = [], []
    for some in variants:
        every = by_setting.get(some.setting._replace(heads="all"))
        if every is None or every is some or not (pairs := paired(every.cells, some.cells)):
            continue
        count = task["head_count"]
        chosen = (count + 1) // 2 if some.setting.heads == "even" else len(str(some.setting.heads).split(","))
        record = {"task": task["name"], **some.setting._asdict(), "seeds": len(pairs)}
        row = [*_naming(some.setting), Cell(f"{some.setting.heads} ({chosen} of {count})", every.setting.departures)]
        for metric in METRICS:
            whole, part = (statistics.fmean(cell[metric] for cell in side) for side in zip(*pairs, strict=True))
            record |= {f"{metric}_all_heads": whole, metric: part, f"{metric}_difference": part - whole}
            row += [Cell(figure(mean) + MARKS[some.uses_reference]) for mean in (whole, part)]
            row.append(Cell(figure(part - whole, "+.1f")))
        records.append(record | disclosure(some.uses_reference))
        rows.append(row)
    columns = [*_NAMING, Column("heads", text=True)]
    columns += [Column(label, name) for name in METRICS.values() for label in ("all", "these", "change")]
    notes = [
        "Means over the seeds that both have. The paper found that half the heads do about as well as all.",
        *LEGEND,
    ]
    return Sheet(records, [Table(f"{task['name']}: all heads against some", columns, rows, notes)] if rows else [])


def unfinished(task: Json) -> Sheet:
    cells = sorted((cell for cell in task["cells"] if cell["status"] != "done"), key=lambda cell: cell["status"])
    names = ("name", "status", "error")
    table = Table(
        f"{task['name']}: cells with no score",
        [Column(name, text=True) for name in ("cell", "status", "error")],
        [[Cell(cell[name] or "") for name in names] for cell in cells],
        ["These are in no mean. Running the sweep again takes them up.", CAVEAT],
    )
    records = [
        {"task": task["name"], **{name: cell[name] for name in names}, **disclosure(cell["uses_reference"])}
        for cell in cells
    ]
    return Sheet(records, [table] if cells else [])
