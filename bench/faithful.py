"""Train the small LSTM, fine-tune that one checkpoint under each objective for equal steps, and probe each model.

    python -m bench.faithful multi30k --out bench/results

The folder holds train, val and test, each as .de and .en. The same command resumes a run that was stopped.
"""

import argparse
import sys
from pathlib import Path

from attnkern._runs.runs import Json
from attnkern.probing import probe, train_lstm
from attnkern.probing._faithful import WEIGHTS
from attnkern.probing._lstm.model import OBJECTIVES
from bench._measure import write_csv

LEARNING_RATE = 0.002  # at its peak. It falls to 0, so its mean is the 0.001 of the paper's LSTM.


def train_and_probe(data: Path, folder: Path, **options: object) -> tuple[Json, Json]:
    """The summaries of the training and of the probe."""
    files = {
        f"{keyword}{side}": data / f"{split}.{language}"
        for keyword, split in (("", "train"), ("valid_", "val"), ("test_", "test"))
        for side, language in (("source", "de"), ("target", "en"))
    }
    trained = train_lstm(**files, source_lang="de", target_lang="en", out=folder, **options)
    probed = probe(folder, data / "test.de", out=folder.with_name(f"{folder.name}-probe"))
    print(trained, probed, sep="\n", end="\n\n", flush=True)
    return trained.summary, probed.summary


def rates(probed: Json, kind: str) -> dict[str, str]:
    """Per cent of tokens preserved, by class."""
    preserved, counted = probed["tokens"]["preserved"][kind], probed["tokens"]["counted"]
    return {
        name: f"{100 * preserved[name] / counted[name]:.1f}" if counted[name] else ""
        for name in ("function", "content")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the corpus")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="write the two CSV files there")
    parser.add_argument("--runs", type=Path, default=Path("runs/faithful"), metavar="DIR", help="for the models")
    parser.add_argument("--epochs", type=int, default=1, help="of each fine-tuning (default: 1)")
    parser.add_argument("--seed", type=int, default=0, help="of each fine-tuning (default: 0)")
    options = parser.parse_args()

    start = options.runs / "start"
    train_and_probe(options.data, start)
    aggregates, kinds = [], []
    for objective in OBJECTIVES:
        folder = options.runs / f"{objective}-epochs{options.epochs}-seed{options.seed}"
        trained, probed = train_and_probe(
            options.data, folder, init=start, objective=objective, epochs=options.epochs, seed=options.seed,
            learning_rate=LEARNING_RATE,
        )  # fmt: skip
        losses = [epoch["valid_loss"] for epoch in trained["epochs"]]
        if (kept := losses.index(min(losses)) + 1) != options.epochs:
            sys.exit(f"{folder} kept epoch {kept} of {options.epochs}, so the steps are not equal. Lower --epochs.")
        aggregates.append(
            {"objective": objective, **rates(probed, "aggregate"), "bleu": f"{trained['test']['bleu']:.2f}"}
        )
        for kind in probed["settings"]["kinds"]:
            in_loss = "yes" if kind in WEIGHTS else "no"
            kinds.append({"objective": objective, "kind": kind, "in_faithful_loss": in_loss, **rates(probed, kind)})
    write_csv(options.out / "faithful.csv", aggregates)
    write_csv(options.out / "faithful_kinds.csv", kinds)


if __name__ == "__main__":
    main()
