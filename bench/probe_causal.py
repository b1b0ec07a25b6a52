"""Time the probe on a decoder-only model against a cached loop with all kinds in one batch, once the two agree.

    python -m bench.probe_causal --out bench/results    # SmolLM2; on the GPU if there is one

A prompt holds example translations and then a sentence, all from the bundled, model-written pairs. There are two
comparisons. In `shared`, all prompts have the same examples, as they do under `--template`, and the probe runs those
once. In `distinct`, each prompt has its own, so that the probe saves nothing there.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import attnkern.student
from attnkern._decoding.causal.forward import PackedModel
from attnkern._decoding.causal.prompts import Template
from attnkern._decoding.rules import Rules
from attnkern._decoding.tokens import Encoded
from attnkern._decoding.twins import twin
from attnkern.backends.select import resolve
from attnkern.probing._causal import CausalEngine
from attnkern.probing._engine import Experiment
from bench._measure import hardware, write_csv
from bench._stepwise import Decisions
from bench._stepwise_causal import stacked_loop
from bench.probe import LEAST_AGREEMENT, agreement

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = Path(attnkern.student.__file__).with_name("studies") / "sample.tsv"
LINE = "{contender:<13}{median_s:>8} s ({cpu_s} of CPU)  {time_over_attnkern}x  agrees on {agreed} of {decisions}"


def make_prompts(tokenizer: Any, count: int, length: int, shared: bool) -> list[Encoded]:
    """The examples are cut at their start, so that the prompts have `length` tokens on average."""
    pairs = [line.split("\t") for line in PAIRS.read_text(encoding="utf-8").splitlines()[1:]]
    template = Template(tokenizer, "English: {source}\nGerman:", chat=False)
    questions = [template.encode(english) for english, _ in pairs[:count]]
    room = length - round(statistics.mean(len(question.ids) for question in questions))
    text = "".join(f"English: {english}\nGerman: {german}\n\n" for english, german in pairs[count:])
    examples = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if not 0 < room <= len(examples) // count:
        sys.exit(f"the bundled pairs cannot make {count} prompts of {length} tokens")
    prompts = []
    for index, (ids, sentence) in enumerate(questions):
        end = len(examples) - (0 if shared else index * room)
        prompts.append(Encoded(examples[end - room : end] + ids, range(room + sentence.start, room + sentence.stop)))
    return prompts


def engine(model: Any, prompts: Sequence[Encoded], steps: int) -> list[Decisions]:
    layers = tuple(range(model.config.num_hidden_layers))
    rules = Rules(start=0, ends=(), max_new_tokens=steps)  # no token ends an answer
    probe = CausalEngine(PackedModel(model, model.config.vocab_size, ()), layers, rules, Experiment(layers), "auto")
    outcomes = dict(probe.run([x.ids for x in prompts], 64, spans=[x.sentence for x in prompts]))
    return [Decisions(outcomes[index].tokens, outcomes[index].winners) for index in range(len(prompts))]


def timed(run: Callable[..., list[Decisions]], *arguments: object) -> tuple[list[Decisions], tuple[float, float]]:
    """The result, and its wall and CPU seconds. The result is on the host, so the run has waited for the device."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = run(*arguments)
    return result, (time.perf_counter() - wall, time.process_time() - cpu)


def check_agreement(ours: list[Decisions], theirs: list[Decisions]) -> tuple[int, int]:
    same, total = agreement(ours, theirs)
    if same < LEAST_AGREEMENT * total:
        sys.exit(f"the loop agrees with attnkern on only {same:,} of {total:,} decisions")
    return same, total


def compare(model: Any, prompts: Sequence[Encoded], steps: int, repeats: int) -> list[dict[str, object]]:
    """A row for each contender. A small run checks and warms them before any is timed. Timed runs are checked too."""
    contenders = {
        "attnkern": functools.partial(engine, twin(model)),
        "loop_stacked": functools.partial(stacked_loop, twin(model)),
    }
    check_agreement(*(run(prompts[:2], min(steps, 4)) for run in contenders.values()))
    rounds = []
    for _ in range(repeats):
        results, times = zip(*(timed(run, prompts, steps) for run in contenders.values()), strict=True)
        same, total = check_agreement(*results)
        rounds.append(times)
    wall, cpu = torch.tensor(rounds).quantile(0.5, dim=0).T.tolist()
    return [
        {
            "contender": name, "median_s": f"{wall[place]:.3f}", "cpu_s": f"{cpu[place]:.3f}",
            "time_over_attnkern": f"{wall[place] / wall[0]:.2f}", "agreed": same, "decisions": total,
        }
        for place, name in enumerate(contenders)
    ]  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, metavar="DIR", help="write probe_causal.csv there")
    parser.add_argument("--examples", nargs="+", choices=["shared", "distinct"], default=["shared", "distinct"])
    parser.add_argument("--sentences", type=int, default=16, help="default: 16")
    parser.add_argument("--prompt-tokens", type=int, default=200, help="default: 200")
    parser.add_argument("--new-tokens", type=int, default=24, help="default: 24")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(options.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    setting = {
        **{name: getattr(options, name) for name in ("repeats", "sentences", "prompt_tokens", "new_tokens")},
        "backend": resolve("auto", options.device, torch.float32), "hardware": hardware(options.device),
        "threads": torch.get_num_threads(), "torch": torch.__version__, "transformers": transformers.__version__,
    }  # fmt: skip

    rows = []
    for examples in options.examples:
        prompts = make_prompts(tokenizer, options.sentences, options.prompt_tokens, examples == "shared")
        for row in compare(model, prompts, options.new_tokens, options.repeats):
            print(f"{examples:<9}", LINE.format(**row), flush=True)
            rows.append({"model": MODEL, "examples": examples, **row, **setting})
    if options.out:
        write_csv(options.out / "probe_causal.csv", rows)


if __name__ == "__main__":
    main()
