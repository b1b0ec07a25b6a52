"""The report on one trained model, a student or an LSTM, from its `summary.json` alone."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from attnkern._runs.methods import BASELINE
from attnkern._runs.runs import REPORT, Json, write_text
from attnkern.report._exports import Exports, about, file_names
from attnkern.report._figures import BLUE, GREY, ORANGE, one_column
from attnkern.report._pages import render
from attnkern.report._student_tables import CAVEAT, MARKS, REFERENCE
from attnkern.report._tables import Cell, Column, Sheet, Table, counted, figure
from attnkern.report._variants import LEVEL, METRICS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OUTPUTS = (REPORT, *file_names(("test", "epochs"), ("loss",)))

_LOSSES = {"train_loss": "training", "valid_loss": "validation"}


def write(folder: Path, summary: Json) -> Path:
    """Write the page, the tables and the figure, and return the page's path."""
    sheets = {"test": _test(summary), "epochs": _epochs(summary)}
    sheets = {name: about(_subject(summary), sheet) for name, sheet in sheets.items()}
    exports = Exports(sheets, {"loss": functools.partial(_losses, summary)})
    page = render(
        "training.html",
        summary=summary,
        subject=_subject(summary),
        finding=_finding(summary),
        facts=_facts(summary),
        remarks=_remarks(summary),
        sheets=sheets,
        exports=exports,
    )
    write_text(folder / REPORT, page)
    exports.write(folder)
    return folder / REPORT


def _subject(summary: Json) -> str:
    settings = summary["settings"]
    if "teacher" not in summary["inputs"]:
        return f"an LSTM, {' to '.join(settings['languages'])}"
    maps = "no" if settings["method"] == BASELINE else settings["method"]
    return f"a student of {summary['inputs']['teacher']} with {maps} maps"


def _kept(summary: Json) -> int:
    """The epoch whose weights were saved, from 1."""
    losses = [epoch["valid_loss"] for epoch in summary["epochs"]]
    return 1 + losses.index(min(losses))


def _reference(test: Json) -> list[str]:
    """What the scores owe to the reference. An LSTM has no maps."""
    uses = test.get("uses_reference", "no")
    return [] if uses == "no" else [f"{MARKS[uses]} {REFERENCE[uses]} {CAVEAT}"]


def _finding(summary: Json) -> list[str]:
    kept, epochs, test = _kept(summary), summary["epochs"], summary["test"]
    training = (
        f"Epoch {kept} of {len(epochs)} was kept, with a validation loss of {epochs[kept - 1]['valid_loss']:.3f}."
    )
    if test is None:
        return [training, "It was given no test pairs, so it has no scores."]
    mark = MARKS[test.get("uses_reference", "no")]
    scores = " and ".join(f"{figure(test[metric])}{mark} {name}" for metric, name in METRICS.items())
    found = [f"It scores {scores} on {counted(summary['pairs']['test'], 'test pair')}."]
    if paired := test.get("baseline"):
        verb = "differs" if paired["bleu_p"] < LEVEL else "does not clearly differ"
        found.append(f"Its BLEU {verb} from that of {paired['folder']} (p {paired['bleu_p']:.3f}, paired bootstrap).")
    return [*found, *_reference(test), training]


def _listed(values: Json) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items() if value is not None)


def _facts(summary: Json) -> dict[str, str]:
    settings, texts = summary["settings"], summary["inputs"]["train"]
    recipe = {name: settings.get("recipe", settings)[name] for name in ("epochs", "batch_size", "learning_rate")}
    injection = settings.get("injection")
    return {
        "Text": f"{texts['source']} and {texts['target']}",
        "Pairs": ", ".join(f"{count:,} {split}" for split, count in summary["pairs"].items()),
        **({"Maps": _listed({**injection, "normalise": settings["normalise"]})} if injection else {}),
        "Shape": _listed(settings["shape"]),
        "Training": _listed({**recipe, "objective": settings.get("objective"), "seed": settings["seed"]}),
    }


def _remarks(summary: Json) -> list[str]:
    found = [
        f"{counted(count, 'line')} skipped in {split}: {reason}"
        for split, skipped in summary["skipped"].items()
        for reason, count in skipped.items()
        if count
    ]
    found += [f"{counted(n, 'pair')} truncated in {split}" for split, n in summary.get("truncated", {}).items() if n]
    if summary["test"] and (cut := summary["test"].get("cut")):
        found.append(f"{counted(cut, 'translation')} cut at the length cap")
    return found


def _test(summary: Json) -> Sheet:
    if (test := summary["test"]) is None:
        return Sheet([], [])
    uses, paired = test.get("uses_reference", "no"), test.get("baseline", {})
    records: list[Json] = [
        {"metric": name, "score": test[metric], "p": paired.get(f"{metric}_p"), "uses_reference": uses}
        | {"signature": test["signatures"][metric], "note": " ".join(_reference(test))}
        for metric, name in METRICS.items()
    ]
    columns = [Column("metric", text=True), Column("score"), *([Column("p against the baseline")] if paired else [])]
    rows = [
        [Cell(x["metric"]), Cell(figure(x["score"], ".2f") + MARKS[uses]), Cell(figure(x["p"], ".3f"))] for x in records
    ]
    notes = [*_reference(test), *(f"{record['metric']}: {record['signature']}." for record in records)]
    title = f"Test scores, with {test['decoding']} decoding"
    return Sheet(records, [Table(title, columns, [row[: len(columns)] for row in rows], notes)])


def _epochs(summary: Json) -> Sheet:
    kept = _kept(summary)
    records = [{"epoch": number, **epoch, "kept": number == kept} for number, epoch in enumerate(summary["epochs"], 1)]
    rows = [
        [Cell(text, bold=x["kept"]) for text in (str(x["epoch"]), f"{x['step']:,}", *(f"{x[n]:.3f}" for n in _LOSSES))]
        for x in records
    ]
    note = (
        "In nats for a target token. The training loss includes dropout and any label smoothing, and the validation "
        "loss does not. The epoch in bold was kept."
    )
    return Sheet(records, [Table("Loss by epoch", [*map(Column, ("epoch", "step", *_LOSSES.values()))], rows, [note])])


def _losses(summary: Json) -> "Figure":
    from matplotlib.ticker import MaxNLocator

    picture, epochs = one_column(1.9), summary["epochs"]
    axes = picture.subplots()
    for (name, label), colour, marker in zip(_LOSSES.items(), (ORANGE, BLUE), "so", strict=True):
        losses = [epoch[name] for epoch in epochs]
        axes.plot(range(1, len(epochs) + 1), losses, color=colour, marker=marker, markersize=3, label=label)
    axes.axvline(_kept(summary), color=GREY, linewidth=0.8, linestyle=":", label="kept")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch", ylabel="loss (nats a token)")
    axes.grid(axis="y")
    picture.legend(loc="outside upper center", ncols=3, borderpad=0)
    return picture
