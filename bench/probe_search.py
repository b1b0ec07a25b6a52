"""How far the search moves the probe's bound, and the time that it adds.

    python -m bench.probe_search runs/lstm multi30k/test.de --out bench/results/search_lstm.csv

Each row is a whole `probe` of a loaded model, with its report. `time_over_plain` compares it with the first row's,
which has no search.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import torch

from attnkern._decoding.loading import resolve_model
from attnkern.corpus.text import read_lines
from attnkern.probing import load_lstm, probe
from attnkern.probing._lstm.saved import holds_lstm
from bench._measure import hardware, write_csv
from bench.faithful import rates

ROWS = ("aggregate", "top_removed", "search", "aggregate_search")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an LSTM's folder, or an encoder-decoder")
    parser.add_argument("source", type=Path)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE")
    parser.add_argument("--sentences", type=int, help="the first so many (default: all)")
    parser.add_argument("--steps", type=int, nargs="+", default=[20])
    parser.add_argument("--forbid", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--keys", choices=["sentence", "all"], default="all")
    parser.add_argument("--target-lang")
    options = parser.parse_args()

    if holds_lstm(Path(options.model)):
        model, tokenizer = load_lstm(options.model), None
    else:
        _, model, tokenizer = resolve_model(options.model, None, "cpu", None)
    sentences, rows = list(itertools.islice(read_lines(options.source), options.sentences)), []

    def run(lines: list[str], forbid: int | None, steps: int | None) -> tuple[dict, float]:
        with tempfile.TemporaryDirectory() as out:
            given = {"tokenizer": tokenizer, "target_lang": options.target_lang, "keys": options.keys}
            start = time.perf_counter()
            summary = probe(model, lines, search=steps, forbid=forbid, out=out, progress=False, **given).summary
            return summary, time.perf_counter() - start

    run(sentences[:1], 1, 1)  # for the imports
    for forbid, steps in [(None, None), *itertools.product(options.forbid, options.steps)]:
        summary, seconds = run(sentences, forbid, steps)
        row = {"forbid": forbid, "steps": steps, "keys": options.keys, "tokens": summary["tokens"]["counted"]["all"]}
        for name in ROWS:
            known = name in summary["tokens"]["preserved"]
            row |= rates(summary, name, f"{name}_") if known else {f"{name}_function": "", f"{name}_content": ""}
        ratio = seconds / rows[0]["seconds"] if rows else 1
        rows.append({**row, "seconds": round(seconds, 2), "time_over_plain": f"{ratio:.2f}"})
        print(rows[-1], flush=True)
    machine = {"hardware": hardware(torch.device("cpu")), "threads": torch.get_num_threads()}
    write_csv(options.out, [row | machine for row in rows])


if __name__ == "__main__":
    main()
