"""Time the attribution methods against Inseq at its best batch size, once the two have been seen to agree.

    python -m bench.attribution --source val.en --target val.de --out bench/results

The teacher is t5-small, English to German. Our time includes tokenising, the guards and reducing; Inseq's is that of
its `attribute` call with default settings. Neither includes loading the model or saving the maps.
"""

import argparse
import copy
import csv
import functools
import itertools
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

if not __package__:  # run as a file
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from attnkern._decoding.teacher import Teacher
from attnkern._decoding.tokens import Pair
from attnkern._runs.methods import METHODS, ONE_PASS
from attnkern.attribution._gradients import draws
from attnkern.attribution._guards import reduce
from attnkern.attribution._native import NativeEngine
from attnkern.corpus.pairs import Filters, TextPair, open_pairs
from bench import _inseq as oracle
from bench._measure import hardware, version, write_csv

MODEL = "google-t5/t5-small"
ONE_AT_A_TIME = ("attention", "value_zeroing")  # Inseq ignores its batch size for these
CROSS_ONLY = {"output_encoder_self_scores": False, "output_decoder_self_scores": False}


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL, attn_implementation="eager")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.teacher = Teacher(model.to(options.device), self.tokenizer, target_lang="de")
        self.options = options
        self.size = 32 if options.device.type == "cpu" else 256
        self.clock = time.process_time if options.cpu_time else time.perf_counter

    def pair(self, text: TextPair) -> Pair:
        pair = self.teacher.tokenise(text, Filters())
        return pair if isinstance(pair, Pair) else sys.exit(f"line {text.number} is {pair}")

    def ours(self, methods: Sequence[str], texts: Sequence[TextPair], **options: Any) -> list[torch.Tensor]:
        options = {"steps": self.options.steps, "samples": self.options.samples, **options}
        engine = NativeEngine(self.teacher, methods, self.size, **options)
        pairs = [self.pair(text) for text in texts]
        engine.check(pairs[0])
        return [reduce(scores, "mean").map for scores in engine.scores(pairs)]

    def theirs(self, wrapped: Any, texts: Sequence[TextPair], size: int, **options: Any) -> Any:
        name = wrapped.attribution_method.method_name
        options |= {"n_steps": self.options.steps} if name == "integrated_gradients" else {}
        options |= {"n_samples": self.options.samples} if name == "gradient_shap" else {}
        sources = [self.teacher.prefix + text.source for text in texts]
        return oracle.run(wrapped, sources, [str(text.target) for text in texts], batch_size=size, **options)

    def error(self, method: str, wrapped: Any, text: TextPair) -> float:
        """Also warms both up. Inseq's own float32 rounding can exceed the tolerance, and then its float64 decides."""
        error = self._error(method, wrapped, text)
        if error < oracle.TOLERANCE:
            return error
        print(f"{method} is {error:.1e} from Inseq in float32 on line {text.number}; comparing with it in float64")
        exact = oracle.load(copy.deepcopy(self.teacher.model).double(), self.tokenizer, method)
        return self._error(method, exact, text, exact_softmax=True)

    def _error(self, method: str, wrapped: Any, text: TextPair, **options: Any) -> float:
        pair = self.pair(text)
        with oracle.comparable(wrapped, [point.alpha for point in draws(pair, self.options.samples, 0)]):
            output = self.theirs(wrapped, [text], 1, **(CROSS_ONLY if method == "value_zeroing" else {}))
        expected = oracle.rows(output)[0].mean(2)[:, pair.columns]
        return oracle.error(self.ours([method], [text], threshold=0.0, **options)[0], expected)

    def seconds(self, work: Callable[[], object], repeats: int) -> float:
        """The least of `repeats`. Both sides end by copying their maps to the host, so a GPU has finished."""
        times = []
        for _ in range(repeats):
            start = self.clock()
            work()
            times.append(self.clock() - start)
        return min(times)


def until_slower(seconds: Callable[[int], float], sizes: Sequence[int]) -> dict[int, float]:
    times: dict[int, float] = {}
    for size in sizes:
        times[size] = seconds(size)
        if times[size] > min(times.values()):
            break
    return times


def put_row(path: Path, row: dict[str, Any]) -> None:
    """In place of the method's earlier row, if there is one. Each row carries its own settings and hardware."""
    earlier = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
    write_csv(path, list({one["method"]: one for one in (*earlier, row)}.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, required=True, metavar="FILE", help="English sentences")
    parser.add_argument("--target", type=Path, required=True, metavar="FILE", help="their German translations")
    parser.add_argument("--out", type=Path, metavar="DIR", help="add or replace these rows of attribution.csv there")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, metavar="NAME")
    parser.add_argument("--pairs", type=int, default=4, help="the first so many; see `pairs` in the result")
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32],
        help="Inseq tries them in rising order, up to the number of pairs, until one is slower than the last",
    )  # fmt: skip
    parser.add_argument("--steps", type=int, default=4, help="of integrated_gradients, for both")
    parser.add_argument("--samples", type=int, default=5, help="of gradient_shap, for both")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, on a busy machine")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    # The methods that take several passes get fewer pairs, and the cheapest gets more.
    few = max(1, options.pairs // 2)
    counts = dict.fromkeys(METHODS, options.pairs)
    counts |= {"integrated_gradients": few, "gradient_shap": few, "deeplift": few, "attention": 16 * options.pairs}
    with open_pairs(options.source, options.target) as corpus:
        texts = list(itertools.islice((text for text in corpus if text.source and text.target), max(counts.values())))
    bench = Bench(options)

    wrapped = {method: oracle.load(bench.teacher.model, bench.tokenizer, method) for method in options.methods}
    shortest = min(texts, key=lambda text: len(bench.pair(text).target))
    errors = {method: bench.error(method, wrapped[method], shortest) for method in options.methods}
    if wrong := {method: error for method, error in errors.items() if error >= oracle.TOLERANCE}:
        sys.exit(f"attnkern and Inseq disagree, by these shares of a row's largest value: {wrong}")

    def record(name: str, methods: Sequence[str], searches: Sequence[dict[int, float]], ours: float) -> None:
        """Inseq's time is the sum of each search's best."""
        theirs = sum(min(times.values()) for times in searches)
        best = "; ".join(str(min(times, key=times.__getitem__)) for times in searches)
        tried = "; ".join(" ".join(map(str, times)) for times in searches)
        print(f"{name:<28} {ours:7.2f} s   Inseq {theirs:7.2f} s at batch size {best}   {theirs / ours:5.1f}x")
        row = {
            "method": name, "pairs": len(texts[: counts[methods[0]]]), "attnkern_s": f"{ours:.3f}",
            "inseq_s": f"{theirs:.3f}", "speedup": f"{theirs / ours:.2f}", "inseq_batch_size": best,
            "inseq_batch_sizes_tried": tried, "error": f"{max(map(errors.get, methods)):.1e}",
            "steps": options.steps, "samples": options.samples, "repeats": options.repeats,
            "clock": "cpu" if options.cpu_time else "wall", "model": MODEL, "hardware": hardware(options.device),
            "threads": torch.get_num_threads(), **{x: version(x) for x in ("torch", "transformers", "inseq")},
        }  # fmt: skip
        if options.out:
            put_row(options.out / "attribution.csv", row)

    def timed(work: Callable[..., object], *args: Any, **keywords: Any) -> float:
        return bench.seconds(functools.partial(work, *args, **keywords), options.repeats)

    inseq_times: dict[str, dict[int, float]] = {}
    for method in options.methods:
        # Sorted, so that Inseq's batches hold as little padding as ours.
        chosen = sorted(texts[: counts[method]], key=lambda text: len(bench.pair(text).target))
        sizes = [1] if method in ONE_AT_A_TIME else sorted({min(size, len(chosen)) for size in options.batch_sizes})
        inseq_times[method] = until_slower(functools.partial(timed, bench.theirs, wrapped[method], chosen), sizes)
        ours = timed(bench.ours, [method], chosen)
        record(method, [method], [inseq_times[method]], ours)
        if method == "value_zeroing":  # by default Inseq also zeroes values in both self-attentions
            lean = timed(bench.theirs, wrapped[method], chosen, 1, **CROSS_ONLY)
            record("value_zeroing_cross_only", [method], [{1: lean}], ours)
    if set(ONE_PASS) <= set(inseq_times):
        together = [inseq_times[method] for method in ONE_PASS]
        record("three_one_pass_together", ONE_PASS, together, timed(bench.ours, ONE_PASS, texts[: options.pairs]))


if __name__ == "__main__":
    main()
