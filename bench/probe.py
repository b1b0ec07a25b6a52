"""Time the probe against batched, cached, step-by-step loops, once all have been seen to agree.

    python -m bench.probe --out bench/results           # t5-small; on the GPU if there is one
    python -m bench.probe --random --device cuda        # random weights of that shape, with no download

All contenders get the same model, the same tokens and the same batches of like length, and translate as well as test.
`loop` makes a forward pass for each step and kind. `loop_dropping` also drops finished sentences from its batch.
`loop_stacked` also puts the seven kinds and the original into one pass, at eight times the cache memory.
On a CPU, `loop_stacked_onednn` is that loop with the matrix product that attnkern uses, and `attnkern_mkl` is attnkern
without it.
"""

import argparse
import functools
import itertools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

if not __package__:  # run as a file
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from attnkern._core.selection import select_indices
from attnkern._decoding.products import use_projections
from attnkern._decoding.rules import Rules, read_rules
from attnkern._decoding.seq2seq.network import take_apart
from attnkern._decoding.twins import twin
from attnkern.backends.select import resolve
from attnkern.corpus.sentences import SAMPLE
from attnkern.corpus.text import read_lines
from attnkern.probing._engine import PAPER_KINDS, Experiment
from attnkern.probing._transformer import TransformerEngine
from bench._measure import hardware, race, write_csv
from bench._stepwise import Decisions, step_by_step

MODEL, PREFIX = "google-t5/t5-small", "translate English to German: "
RANDOM_STEPS = 24  # random weights never choose to stop
LEAST_AGREEMENT = 0.998  # rounding decides a near-tie differently in a batch of another shape


def pretrained(source: Path, count: int) -> tuple[Any, list[list[int]], Rules]:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL, dtype=torch.float32)
    lines = itertools.islice(itertools.cycle(filter(None, read_lines(source))), count)
    sources = transformers.AutoTokenizer.from_pretrained(MODEL)([PREFIX + line for line in lines])["input_ids"]
    return model, sources, read_rules(model.generation_config, None, None)


def random_model(count: int) -> tuple[Any, list[list[int]], Rules]:
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0))  # t5-small's shape
    # Tied to random embeddings, the output layer would repeat its input whatever attention did.
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    sources = [torch.randint(3, 32000, (int(length),)).tolist() for length in torch.randint(16, 33, (count,))]
    return model, sources, read_rules(model.generation_config, RANDOM_STEPS, None)


def engine(model: Any, sources: list[list[int]], rules: Rules, layers: tuple[int, ...], size: int) -> list[Decisions]:
    outcomes = dict(TransformerEngine(take_apart(model), rules, Experiment(layers)).run(sources, size))
    return [Decisions(outcomes[index].tokens, outcomes[index].winners) for index in range(len(sources))]


def without_onednn(run: Callable[[], list[Decisions]]) -> list[Decisions]:
    torch.backends.mkldnn.enabled = False
    try:
        return run()
    finally:
        torch.backends.mkldnn.enabled = True


def agreement(ours: list[Decisions], theirs: list[Decisions]) -> tuple[int, int]:
    """How many winners are the same token in both, and out of how many."""
    same = sum(
        a == b
        for mine, other in zip(ours, theirs, strict=True)
        for kind in PAPER_KINDS
        for a, b in zip(mine.winners[kind], other.winners[kind], strict=False)
    )
    steps = sum(max(len(mine.tokens), len(other.tokens)) for mine, other in zip(ours, theirs, strict=True))
    return same, steps * len(PAPER_KINDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, metavar="DIR", help="write probe.csv there")
    parser.add_argument("--random", action="store_true", help="use random weights and tokens")
    parser.add_argument("--source", type=Path, default=SAMPLE, help="English sentences, repeated as needed")
    parser.add_argument("--sentences", type=int, help="default: one batch")
    parser.add_argument("--batch-size", type=int, help="default: 64 on a CPU, 256 on a GPU")
    parser.add_argument("--layers", nargs="+", default=["all"], help="one comparison for each, such as: all last")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    device = options.device
    size = options.batch_size or (64 if device.type == "cpu" else 256)
    count = options.sentences or size
    model, sources, rules = random_model(count) if options.random else pretrained(options.source, count)
    model = model.to(device).eval()

    rows = []
    for choice in options.layers:
        job = model, sources, rules, select_indices("layers", choice, model.config.num_decoder_layers), size
        contenders: dict[str, Callable[[], list[Decisions]]] = {
            "attnkern": functools.partial(engine, *job),
            "loop": functools.partial(step_by_step, *job, drop_finished=False, stack_kinds=False),
            "loop_dropping": functools.partial(step_by_step, *job, drop_finished=True, stack_kinds=False),
            "loop_stacked": functools.partial(step_by_step, *job, drop_finished=True, stack_kinds=True),
        }
        if device.type == "cpu":
            faster_job = (use_projections(twin(model)), *job[1:])
            contenders["loop_stacked_onednn"] = functools.partial(
                step_by_step, *faster_job, drop_finished=True, stack_kinds=True
            )
            contenders["attnkern_mkl"] = functools.partial(without_onednn, contenders["attnkern"])
        results = {name: run() for name, run in contenders.items()}
        agreed = {name: agreement(results["attnkern"], result) for name, result in results.items()}
        for name, (same, total) in agreed.items():
            if same < LEAST_AGREEMENT * total:
                sys.exit(f"{name} agrees with attnkern on only {same:,} of {total:,} decisions")

        seconds = race(contenders, device, 0, options.repeats)
        for name, times in seconds.items():
            median = statistics.median(times)
            ratio = median / statistics.median(seconds["attnkern"])
            same, total = agreed[name]
            print(f"layers {choice:<5} {name:<14} {median:8.2f} s  {ratio:5.2f}x  agrees on {same:,} of {total:,}")
            rows.append({
                "model": "random" if options.random else MODEL, "layers": choice, "contender": name,
                "median_s": f"{median:.3f}", "min_s": f"{min(times):.3f}", "max_s": f"{max(times):.3f}",
                "time_over_attnkern": f"{ratio:.2f}", "agreed": same, "decisions": total, "repeats": options.repeats,
                "sentences": count, "tokens": sum(len(one.tokens) for one in results[name]), "batch_size": size,
                "backend": resolve("auto", device, torch.float32), "hardware": hardware(device),
                "threads": torch.get_num_threads(), "torch": torch.__version__,
                "transformers": transformers.__version__,
            })  # fmt: skip
    if options.out:
        write_csv(options.out / "probe.csv", rows)


if __name__ == "__main__":
    main()
