"""Time long calls and whole models beside cuDNN, FlashAttention and FlexAttention, and write gpu-peers-DEVICE.csv.

All cores compile and check the contenders first. Then one group at a time is timed, with the other processes idle.
On a CPU it rehearses the same steps at toy size, and its times mean nothing.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import re
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.functional import one_hot, scaled_dot_product_attention

import attnkern
from attnkern.backends.accuracy import violation
from bench import _measure
from bench._checks import peer_fault

Run = Callable[[], dict[str, Tensor]]
GROUPS, CHECKED_ROWS, TOY_LENGTH = 8, 128, 48
SDPA = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,  # FlashAttention-2, as torch ships it
    "efficient": SDPBackend.EFFICIENT_ATTENTION,  # the only one of the three that takes float32
}


class Shape(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    rows: int
    keys: int
    width: int
    dtype: torch.dtype = torch.bfloat16
    causal: bool = True


SHAPES = {
    "4096-d64-causal": Shape(4, 16, 16, 4096, 4096, 64),
    "4096-d128-causal": Shape(4, 16, 16, 4096, 4096, 128),
    "4096-d128": Shape(4, 16, 16, 4096, 4096, 128, causal=False),
    "32768-grouped-causal": Shape(1, 32, 8, 32768, 32768, 128),
    "32768-grouped-decode": Shape(1, 32, 8, 1, 32768, 128, causal=False),
    "1024-float32-causal": Shape(8, 12, 12, 1024, 1024, 64, torch.float32),
}
JOBS = ("plain", "knockout", "groups", "entropy", "mass", "plain+backward", "knockout+backward")
# A model with random weights, its batch and its prompt's length. The Llama has four of Llama 3.1 8B's layers.
MODELS = {"gpt2-1024": ("gpt2", 8, 1024), "llama-4096": ("llama", 1, 4096), "llama-32768": ("llama", 1, 32768)}
MODEL_JOBS = ("prefill", "generate")


class Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    grad: Tensor
    table: Tensor
    query_labels: Tensor  # eight spans, whose ends fall inside tiles
    key_labels: Tensor
    causal: bool


@functools.cache
def draw(shape: Shape, device: torch.device) -> Inputs:
    if device.type != "cuda":
        shape = Shape(1, 2, 2 if shape.heads == shape.key_heads else 1, min(shape.rows, TOY_LENGTH), TOY_LENGTH, 16,
                      torch.float32, shape.causal)  # fmt: skip
    torch.manual_seed(0)
    with device:
        query, grad = torch.randn(2, shape.batch, shape.heads, shape.rows, shape.width, dtype=shape.dtype)
        key, value = torch.randn(2, shape.batch, shape.key_heads, shape.keys, shape.width, dtype=shape.dtype)
        labels = ((torch.arange(shape.keys) + 3)[None] * GROUPS // shape.keys).clamp(max=GROUPS - 1)
        return Inputs(
            query, key, value, grad, torch.randn(GROUPS, GROUPS), labels[:, -shape.rows :], labels, shape.causal
        )


def ours(job: str, x: Inputs, backend: str = "auto") -> Run:
    """The knockout keeps the second half of the tokens from the second and third spans."""
    options: dict[str, Any] = {"is_causal": x.causal, "causal_align": "bottom_right", "enable_gqa": True}
    if job == "knockout":
        options["compose"] = attnkern.knockout(x.query_labels >= 4, (x.key_labels == 1) | (x.key_labels == 2))
    elif job == "groups":
        options["compose"] = attnkern.Compose(attnkern.GroupMap(x.table, x.query_labels, x.key_labels))
    elif job == "mass":
        options |= {"groups": x.key_labels, "num_groups": GROUPS}

    def read() -> dict[str, Tensor]:
        found = attnkern.attention_stats(x.query, x.key, value=x.value, stats=[job], **options, backend=backend)
        return {"output": found.output, job: getattr(found, job)}

    return (
        read
        if job in ("entropy", "mass")
        else lambda: {"output": attnkern.attention(*x[:3], **options, backend=backend)}
    )


def sdpa(name: str, x: Inputs) -> Run:
    def run() -> dict[str, Tensor]:
        with sdpa_kernel(SDPA[name]):
            grouped = x.query.shape[1] != x.key.shape[1]
            return {"output": scaled_dot_product_attention(*x[:3], is_causal=x.causal, enable_gqa=grouped)}

    return run


def flex(job: str, x: Inputs) -> Run:
    """A knockout is a block mask. A statistic takes a second call, with the keys or one-hot labels as its values."""
    of_query, of_key, table = x.query_labels[0], x.key_labels[0], x.table

    def allowed(b: Tensor, h: Tensor, t: Tensor, s: Tensor) -> Tensor:
        seen = s <= t if x.causal else s >= 0
        return seen & ~((of_query[t] >= 4) & (of_key[s] >= 1) & (of_key[s] <= 2)) if job == "knockout" else seen

    make_mask, attend = create_block_mask, flex_attention
    if x.query.is_cuda:
        make_mask, attend = torch.compile(make_mask), torch.compile(attend, fullgraph=True, dynamic=False)
    blocks = None
    if x.causal or job == "knockout":
        blocks = make_mask(allowed, 1, 1, len(of_query), len(of_key), x.query.device)
    score_mod = (lambda score, b, h, t, s: score + table[of_query[t], of_key[s]]) if job == "groups" else None
    attend = functools.partial(attend, x.query, x.key, score_mod=score_mod, block_mask=blocks, enable_gqa=True)
    members = one_hot(of_key, 16).to(x.key.dtype).expand(*x.key.shape[:3], 16).contiguous()

    def run() -> dict[str, Tensor]:
        found = {"output": attend(x.value)}
        if job == "mass":
            found["mass"] = attend(members)[..., :GROUPS].float()
        elif job == "entropy":  # the log-sum-exp less the mean score
            mean_key, aux = attend(x.key, return_aux=AuxRequest(lse=True))
            found["entropy"] = aux.lse - (x.query.float() * mean_key).sum(-1) * x.query.shape[3] ** -0.5
        return found

    return run


def with_gradient(run: Run, x: Inputs) -> Run:
    def train() -> dict[str, Tensor]:
        output = run()["output"]
        return {"output": output.detach(), "query's gradient": torch.autograd.grad(output, x[:3], x.grad)[0]}

    return train if x.query.requires_grad else run


def call_runs(shape: str, job: str, device: torch.device) -> dict[str, Run]:
    """The contenders that can run, each checked on the last rows of the last head."""
    job, _, backward = job.partition("+")
    x = draw(SHAPES[shape], device)
    x = x._replace(**{name: getattr(x, name).detach().requires_grad_(bool(backward)) for name in x._fields[:3]})

    def expected(dtype: torch.dtype) -> dict[str, Tensor]:
        query, grad = (each[-1:, -1:, -CHECKED_ROWS:].detach().to(dtype) for each in (x.query, x.grad))
        leaves = [each[-1:, -1:].detach().to(dtype).requires_grad_(bool(backward)) for each in (query, x.key, x.value)]
        part = Inputs(*leaves, grad, x.table, x.query_labels[:, -CHECKED_ROWS:], x.key_labels, x.causal)
        return with_gradient(ours(job, part, "reference"), part)()

    makers = {"attnkern": functools.partial(ours, job), "flex": functools.partial(flex, job)}
    makers |= {name: functools.partial(sdpa, name) for name in SDPA if job == "plain"}
    ref, ref64, runs = expected(x.query.dtype), expected(torch.float64), {}
    for contender, make in makers.items():
        try:
            run = with_gradient(make(x), x)
            results = {name: found[-1:, -1:, -CHECKED_ROWS:] for name, found in run().items()}
        except RuntimeError as error:
            if contender == "attnkern":
                raise
            print(f"{contender} cannot run {job} on {shape}: {error}".splitlines()[0], file=sys.stderr)
            continue
        for name, found in results.items():
            if contender == "attnkern":
                fault = violation(found, ref[name], ref64[name], gradient="gradient" in name, terms=1.0)
            else:
                fault = peer_fault(found, ref64[name], x.query.dtype)
            if fault:
                raise RuntimeError(f"{contender} is wrong in {name}: {fault}")
        runs[contender] = run
    return runs


def model_named(name: str, device: torch.device) -> Any:
    import transformers

    is_toy, shared = device.type != "cuda", {"vocab_size": 4096, "bos_token_id": None, "eos_token_id": None}
    config: Any = transformers.GPT2Config(n_layer=1 if is_toy else 12, n_positions=2048, **shared)
    if name == "llama":
        sizes = {"hidden_size": 256 if is_toy else 4096, "intermediate_size": 64 if is_toy else 14336}
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2**16}
        config = transformers.LlamaConfig(num_hidden_layers=1 if is_toy else 4, **sizes, **heads, **shared)
    torch.manual_seed(0)
    with device:
        dtype = torch.bfloat16 if name == "llama" else torch.float32
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").eval()


def model_runs(shape: str, job: str, device: torch.device) -> dict[str, Run]:
    """The model on SDPA; and patched, alone and inside each block. Only the knockout may move the first logits."""
    name, batch, length = MODELS[shape]
    length = length if device.type == "cuda" else TOY_LENGTH
    plain, patched = model_named(name, device), attnkern.patch(model_named(name, device))
    ids, positions = torch.randint(4096, (batch, length), device=device), torch.arange(length + 32)[None]
    knockout = attnkern.knockout(positions >= length // 2, (positions >= length // 8) & (positions < length // 2))

    @torch.no_grad()
    def run(model: Any, block: Callable[[], Any]) -> dict[str, Tensor]:
        with block():
            if job == "prefill":
                return {"logits": model(ids, use_cache=False, logits_to_keep=1).logits}
            options = {"max_new_tokens": 32, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
            return {"logits": model.generate(ids, attention_mask=torch.ones_like(ids), **options).logits[0]}

    runs = {
        "sdpa": functools.partial(run, plain, contextlib.nullcontext),
        "attnkern": functools.partial(run, patched, contextlib.nullcontext),
        "attnkern knockout": functools.partial(run, patched, lambda: attnkern.intervene(patched, knockout)),
        "attnkern entropy": functools.partial(run, patched, lambda: attnkern.record(patched, "entropy")),
    }
    logits = {contender: each()["logits"] for contender, each in runs.items()}
    if fault := peer_fault(logits["attnkern"], logits["sdpa"].double(), plain.dtype):
        raise RuntimeError(f"the patched model is wrong: {fault}")
    if not torch.equal(logits["attnkern entropy"], logits["attnkern"]):
        raise RuntimeError("recording moved the logits")
    if torch.equal(logits["attnkern knockout"], logits["attnkern"]):
        raise RuntimeError("the knockout changed nothing")
    return runs


_ready: dict[tuple[str, str], dict[str, Run]] = {}  # in a worker


def prepare(group: tuple[str, str], device: torch.device) -> None:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    _ready[group] = (model_runs if group[0] in MODELS else call_runs)(*group, device)
    torch.cuda.empty_cache()


def time_group(group: tuple[str, str], device: torch.device) -> dict[str, list[float]]:
    times = _measure.race(_ready.pop(group), device, 0)
    torch.cuda.empty_cache()
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("bench/results"), metavar="DIR")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--match", default="", metavar="REGEX", help='only the groups whose "shape job" has this')
    parser.add_argument(
        "--jobs", type=int, default=min(12, os.cpu_count() or 1), help="processes, which share the card"
    )
    options = parser.parse_args()
    groups = [(shape, job) for shape in SHAPES for job in JOBS if SHAPES[shape].rows > 1 or "+" not in job]
    groups += [(shape, job) for shape in MODELS for job in MODEL_JOBS if job == "prefill" or "32768" not in shape]
    groups = [group for group in groups if re.search(options.match, " ".join(group))]
    if not groups or options.jobs < 1:
        parser.error(f"no group matches {options.match!r}" if not groups else "--jobs must be at least 1")

    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    rows: list[dict[str, object]] = []
    cudnn_plain, failures = {}, 0
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(min(options.jobs, len(groups)))]
        owners = {group: workers[i % len(workers)] for i, group in enumerate(groups)}
        prepared = {group: worker.submit(prepare, group, options.device) for group, worker in owners.items()}
        errors = {group: future.exception() for group, future in prepared.items()}
        for (shape, job), worker in owners.items():
            if errors[shape, job] is not None:
                print(f"{shape} {job} FAILED: {errors[shape, job]!r}", flush=True)
                failures += 1
                continue
            times = worker.submit(time_group, (shape, job), options.device).result()
            medians, passes = {name: statistics.median(x) for name, x in times.items()}, (shape, "+" in job)
            base = cudnn_plain.setdefault(passes, medians.get("cudnn"))  # the plain job comes first
            for contender, seconds in medians.items():
                print(f"{shape:<22}{job:<19}{contender:<19}{seconds / medians['attnkern']:6.2f}x attnkern", flush=True)
                rows.append({
                    "shape": shape, "job": job, "contender": contender, **_measure.summary(times[contender]),
                    "time_over_attnkern": f"{seconds / medians['attnkern']:.2f}",
                    "time_over_cudnn_plain": f"{seconds / base:.2f}" if base else "",
                    "hardware": _measure.hardware(options.device),
                    **{package: _measure.version(package) for package in ("torch", "triton")},
                })  # fmt: skip
            _measure.write_csv(options.out / f"gpu-peers-{options.device.type}.csv", rows)  # in case it is cut short
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
