"""The report on one trained model, a student or an LSTM, from its `summary.json` alone."""

import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from attnkern._core.errors import InputError
from attnkern._runs.methods import BASELINE
from attnkern._runs.runs import REPORT, Json, read_summary, write_text
from attnkern.report._exports import Exports, about, file_names
from attnkern.report._figures import BLUE, GREY, ORANGE, one_column
from attnkern.report._html import render
from attnkern.report._student_tables import CAVEAT, MARKS, REFERENCE
from attnkern.report._tables import Cell, Column, Sheet, Table, counted, figure, points
from attnkern.report._variants import LEVEL, METRICS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OUTPUTS = (REPORT, *file_names(("test", "epochs"), ("loss",)))

_LOSSES = {"train_loss": "training", "valid_loss": "validation"}


def write(folder: Path, summary: Json) -> Path:
    """Write the page, the tables and the figure, and return the page's path."""
    run = [summary["settings"], summary["test"] and [summary["test"].get(name) for name in ("text", "decoding")]]
    sheets = {"test": _test(summary), "epochs": _epochs(summary)}
    sheets = {name: about(_subject(summary), run, sheet) for name, sheet in sheets.items()}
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
    kept, test = _kept(summary), summary["test"]
    loss = f"{summary['epochs'][kept - 1]['valid_loss']:.3f}"
    training = f"{_why_it_stopped(summary)} Epoch {kept} was kept, as it has the lowest validation loss, {loss}."
    if test is None:
        return [f"This model reached a validation loss of {loss}, and was given no test pairs to score.", training]
    mark = MARKS[test.get("uses_reference", "no")]
    scores = " and ".join(f"{figure(test[metric])}{mark} {name}" for metric, name in METRICS.items())
    answer = f"This model scores {scores} on {counted(summary['pairs']['test'], 'test pair')}"
    if not (paired := test.get("baseline")):
        return [f"{answer}.", *_reference(test), training]
    clear = paired["bleu_p"] < LEVEL
    evidence = f"The baseline is {paired['folder']} (p {paired['bleu_p']:.3f}, paired bootstrap)."
    if (theirs := _baseline_scores(test).get("bleu")) is None:
        verdict = f"which {'differs' if clear else 'does not clearly differ'} from the baseline"
        evidence += " Its own score was not stored: run the same command again to see which is better."
    elif theirs == test["bleu"]:
        verdict = "the same BLEU as the baseline"
    else:
        side = "worse" if test["bleu"] < theirs else "better"
        verdict = f"{points(abs(test['bleu'] - theirs))} BLEU {side} than the baseline's {figure(theirs)}"
        verdict += "" if clear else ", which may be chance"
    return [f"{answer}, {verdict}.", evidence, *_reference(test), training]


def _baseline_scores(test: Json) -> Json:
    """A run that did not store them takes them from the baseline's folder, if that has the same test."""
    if "bleu" in (paired := test.get("baseline", {})) or not paired:
        return paired
    with contextlib.suppress(InputError, LookupError, TypeError):
        theirs = (read_summary(Path(paired["folder"])) or {})["test"]
        if all(theirs[name] == test[name] for name in ("text", "decoding")):
            return theirs
    return {}


def _why_it_stopped(summary: Json) -> str:
    recipe, epochs = summary["settings"].get("recipe", summary["settings"]), summary["epochs"]
    waited = len(epochs) - _kept(summary)
    if epochs[-1]["step"] == recipe["max_steps"]:
        reason = f"at its limit of {counted(recipe['max_steps'], 'step')}, in epoch {len(epochs)}"
    elif len(epochs) == recipe["epochs"]:
        reason = f"at its limit of {counted(len(epochs), 'epoch')}"
    else:
        reason = f"early, after epoch {len(epochs)} of {recipe['epochs']}: the validation loss had not fallen for "
        reason += counted(waited, "epoch")
    return f"Training stopped {reason}" + (
        ", while the validation loss was still falling." if not waited and epochs[1:] else "."
    )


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
        "Training": _listed(recipe | {name: settings.get(name) for name in ("objective", "strength", "seed")}),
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
    theirs = _baseline_scores(test)
    records: list[Json] = [
        {"metric": name, "score": test[metric], "baseline": theirs.get(metric), "p": paired.get(f"{metric}_p")}
        | {"uses_reference": uses, "signature": test["signatures"][metric], "note": " ".join(_reference(test))}
        for metric, name in METRICS.items()
    ]
    columns = [Column("metric", text=True), Column("score"), *([Column("baseline"), Column("p")] if paired else [])]
    rows = [
        [
            Cell(x["metric"]),
            Cell(figure(x["score"], ".2f") + MARKS[uses]),
            Cell(figure(x["baseline"], ".2f")),
            Cell(figure(x["p"], ".3f")),
        ]
        for x in records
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
