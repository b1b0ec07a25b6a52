"""Train the small LSTM, fine-tune that one checkpoint under each objective for equal steps, and probe each model.

    python -m bench.faithful multi30k --out bench/results

The folder holds train, val and test, each as .de and .en. The first seed gives the curve over the strengths. The
validation set then chooses one strength, which the other seeds repeat beside their own controls. The same command
resumes a run that was stopped.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from attnkern._runs.metrics import score
from attnkern._runs.runs import Json
from attnkern.corpus.text import read_lines
from attnkern.probing import probe, train_lstm
from attnkern.probing._faithful import WEIGHTS
from bench._measure import write_csv

LEARNING_RATE = 0.002  # at its peak. It falls to 0, so its mean is the 0.001 of the paper's LSTM.
STRENGTHS = (0.1, 0.15, 0.2, 0.4, 1.0)
MOST_BLEU_LOST = 1.0  # on the validation set, by the strength that is chosen


def train(data: Path, folder: Path, **options: object) -> Json:
    files = {
        f"{keyword}{side}": data / f"{split}.{language}"
        for keyword, split in (("", "train"), ("valid_", "val"), ("test_", "test"))
        for side, language in (("source", "de"), ("target", "en"))
    }
    return train_lstm(**files, source_lang="de", target_lang="en", out=folder, **options).summary


def rates(probed: Json, kind: str, prefix: str = "") -> dict[str, str]:
    """Per cent of tokens preserved, by class."""
    preserved, counted = probed["tokens"]["preserved"][kind], probed["tokens"]["counted"]
    return {
        prefix + name: f"{100 * preserved[name] / counted[name]:.1f}" if counted[name] else ""
        for name in ("function", "content")
    }


def fine_tune(options: argparse.Namespace, objective: str, strength: float | None, seed: int) -> tuple[Json, Json]:
    """The model's row of faithful.csv, and the summary of its probe on the test set."""
    data, name = options.data, f"{objective}{strength or ''}-epochs{options.epochs}-seed{seed}"
    trained = train(
        data, options.runs / name, init=options.runs / "start", objective=objective, strength=strength,
        epochs=options.epochs, seed=seed, learning_rate=LEARNING_RATE,
    )  # fmt: skip
    losses = [epoch["valid_loss"] for epoch in trained["epochs"]]
    if (kept := losses.index(min(losses)) + 1) != options.epochs:
        sys.exit(f"{name} kept epoch {kept} of {options.epochs}, so the steps are not equal. Lower --epochs.")
    tested = probe(options.runs / name, data / "test.de", out=options.runs / f"{name}-test").summary
    valid = probe(options.runs / name, data / "val.de", kinds=list(WEIGHTS), out=options.runs / f"{name}-val")
    references = list(read_lines(data / "val.en"))
    pairs = [(record["translation"], references[record["line"] - 1]) for record in valid.sentences()]
    row = {
        "objective": objective,
        "strength": strength or "",
        "seed": seed,
        **rates(tested, "aggregate"),
        "bleu": f"{trained['test']['bleu']:.2f}",
        "cut": tested["sentences"]["cut"],
        **rates(valid.summary, "aggregate", "valid_"),
        "valid_bleu": f"{score(*zip(*pairs, strict=True))['bleu']:.2f}",
        "valid_cut": valid.summary["sentences"]["cut"],
    }
    print(row, flush=True)
    return row, tested


def choose(control: Json, curve: Sequence[Json]) -> float:
    """Of the strengths that cost little BLEU, the one that preserves the fewest content words. It sees no test set."""
    cheap = [row for row in curve if float(row["valid_bleu"]) >= float(control["valid_bleu"]) - MOST_BLEU_LOST]
    if not cheap:
        sys.exit(f"Every strength costs more than {MOST_BLEU_LOST} BLEU on the validation set. Give lower --strengths.")
    return min(cheap, key=lambda row: float(row["valid_content"] or 0))["strength"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the corpus")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="write the two CSV files there")
    parser.add_argument("--runs", type=Path, default=Path("runs/faithful"), metavar="DIR", help="for the models")
    parser.add_argument("--epochs", type=int, default=1, help="of each fine-tuning (default: 1)")
    parser.add_argument("--strengths", type=float, nargs="+", default=STRENGTHS, help="of the objective faithful")
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2), help="of the fine-tunings")
    options = parser.parse_args()

    train(options.data, options.runs / "start")
    first, *others = options.seeds
    control = fine_tune(options, "none", None, first)
    curve = {strength: fine_tune(options, "faithful", strength, first) for strength in options.strengths}
    chosen = choose(control[0], [row for row, _ in curve.values()])
    print(f"The validation set chooses the strength {chosen}.", flush=True)
    repeats = [fine_tune(options, *one, seed) for seed in others for one in (("none", None), ("faithful", chosen))]
    entropy = fine_tune(options, "entropy", None, first)

    models = [control, *(curve[strength] for strength in sorted(curve)), entropy, *repeats]
    write_csv(options.out / "faithful.csv", [row for row, _ in models])
    kinds = [
        {
            **{name: row[name] for name in ("objective", "strength")},
            "kind": kind,
            "in_faithful_loss": "yes" if kind in WEIGHTS else "no",
            **rates(tested, kind),
        }
        for row, tested in (control, curve[chosen], entropy)
        for kind in tested["settings"]["kinds"]
    ]
    write_csv(options.out / "faithful_kinds.csv", kinds)


if __name__ == "__main__":
    main()
