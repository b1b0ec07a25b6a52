"""Time group maps, statistics and windows on a long causal sequence, and write edits-DEVICE.csv.

It also times them in a step of decoding, in edits-decoding-DEVICE.csv.
`--memory` also measures what each adds to the memory in use, with its backward pass, on a much longer one.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import one_hot, scaled_dot_product_attention

import attnkern
from attnkern.backends.accuracy import largest, violation
from bench import _measure

HEADS, WIDTH, GROUPS, WINDOW, CAP = 8, 64, 8, 256, 50.0
TOP_K, SPANS = 8, 256
ROW_STATS = ["lse", "entropy", "top_key", "mass"]
READINGS = {
    "stats": ROW_STATS,
    "stats_and_received": [*ROW_STATS, "received"],
    "top_keys": ["top_keys", "top_weights"],
    "pooled": ["pooled"],
}
JOBS = ("plain", "group_map", *READINGS, "window", "softcap", "sinks", "uniform_on_some_keys")
MEMORY_JOBS = ("group_map", *READINGS, "window")
# Query heads, key heads, width and keys. In the first, the host takes most of the time.
DECODING = {"small": (4, 4, 16, 100), "large": (32, 8, 128, 4096)}

Results = dict[str, Tensor]


class Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    table: Tensor
    sinks: Tensor
    labels: Tensor  # scattered, which is the hardest case
    spans: Tensor  # SPANS runs of random lengths

    @classmethod
    def draw(cls, length: int, device: torch.device, dtype: torch.dtype) -> "Inputs":
        torch.manual_seed(0)
        with device:
            qkv = (torch.randn(1, HEADS, length, WIDTH, dtype=dtype) for _ in range(3))
            drawn = *qkv, torch.randn(GROUPS, GROUPS), torch.randn(HEADS), torch.randint(GROUPS, (1, length))
            return cls(*drawn, torch.randint(SPANS, (1, length)).sort().values)

    def last_head(self, dtype: torch.dtype) -> "Inputs":
        return Inputs(*(x[:, -1:].to(dtype) for x in self[:3]), self.table, self.sinks[-1:], self.labels, self.spans)


def ours(job: str, x: Inputs, backend: str = "auto") -> Results:
    options: dict[str, Any]
    if names := READINGS.get(job):
        spans = {"groups": x.spans, "query_groups": x.spans, "num_groups": SPANS, "num_query_groups": SPANS}
        options = {"top_keys": {"top_k": TOP_K}, "pooled": spans}.get(job, {"groups": x.labels})  # type: ignore[assignment]
        found = attnkern.attention_stats(
            x.query, x.key, stats=names, value=x.value, is_causal=True, backend=backend, **options
        )
        return {name: getattr(found, name) for name in ("output", *names)}
    options = {
        "group_map": {"compose": attnkern.Compose(attnkern.GroupMap(x.table, x.labels, x.labels))},
        "window": {"window": (WINDOW - 1, 0)},
        "softcap": {"softcap": CAP},
        "sinks": {"sinks": x.sinks},
        "uniform_on_some_keys": {"counterfactual": attnkern.Counterfactual("uniform", keys=x.labels == 0)},
    }.get(job, {})
    return {"output": attnkern.attention(*x[:3], is_causal=True, backend=backend, **options)}


def eager(job: str, x: Inputs) -> Callable[[], Results]:
    """Its mask, with any map added, is made beforehand."""
    length = x.key.shape[2]
    allowed = torch.ones(length, length, dtype=torch.bool, device=x.key.device).tril()
    allowed = allowed.triu(1 - WINDOW) if job == "window" else allowed
    shift = x.table[x.labels.mT, x.labels] if job == "group_map" else x.table.new_zeros(length, length)
    shift = shift.masked_fill(~allowed, -torch.inf).to(x.key.dtype)
    flagged, groups = allowed & (x.labels == 0), one_hot(x.labels[0], GROUPS).float()
    spans = one_hot(x.spans[0], SPANS).float()
    even = flagged / flagged.sum(-1, keepdim=True).clamp(min=1)

    def run() -> Results:
        scores = (x.query * WIDTH**-0.5) @ x.key.mT
        if job == "softcap":
            scores = scores.div_(CAP).tanh_().mul_(CAP)
        scores += shift
        p, found = scores.softmax(-1, torch.float32), {}
        if job.startswith("stats") or job == "sinks":
            top_weight, top_key = p.max(-1)
            lse = scores.gather(-1, top_key[..., None])[..., 0] - top_weight.log()
        if job.startswith("stats"):
            found = {"lse": lse, "entropy": torch.special.entr(p).sum(-1), "top_key": top_key, "mass": p @ groups}
        if job == "stats_and_received":
            found["received"] = p.sum(-2)
        if job == "top_keys":
            found["top_weights"], found["top_keys"] = p.topk(TOP_K)
        if job == "pooled":  # summing rows first is the faster order
            by_span = p.new_zeros(*p.shape[:2], SPANS, length).index_add_(2, x.spans[0], p)
            found["pooled"] = by_span @ spans
        if job == "uniform_on_some_keys":
            p = torch.where(flagged, (p @ groups[:, :1]) * even, p)
        output = p.to(x.value.dtype) @ x.value
        if job == "sinks":
            output = output * torch.sigmoid(lse - x.sinks[:, None])[..., None]
        return {"output": output, **found}

    return run


def flex(job: str, x: Inputs) -> Callable[[], Results] | None:
    """`None` for what needs the weights, or the log-sum-exp, which it does not return on a CPU."""
    table, labels, length = x.table, x.labels[0], x.key.shape[2]
    score_mods = {
        "plain": None,
        "window": None,
        "group_map": lambda score, b, h, t, s: score + table[labels[t], labels[s]],
        "softcap": lambda score, b, h, t, s: CAP * torch.tanh(score / CAP),
    }
    if job not in score_mods:
        return None
    reach = WINDOW if job == "window" else length
    blocks = create_block_mask(lambda b, h, t, s: (s <= t) & (t - s < reach), 1, 1, length, length, labels.device)
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    return lambda: {"output": compiled(*x[:3], score_mods[job], blocks)}


def check(job: str, x: Inputs, runs: dict[str, Callable[[], Results]]) -> None:
    """On the last head. attnkern must meet its accuracy rule, and a peer be seen to compute the same thing."""
    ref, ref64 = (ours(job, x.last_head(dtype), "reference") for dtype in (x.key.dtype, torch.float64))
    for contender, run in runs.items():
        for name, result in run().items():
            result, exact = result[:, -1:], ref64[name]
            if name in ("top_key", "top_keys"):  # rounding may decide between two keys
                fault = "other keys" if ((result != exact) & (exact >= 0)).float().mean() > 0.02 else None
            elif contender == "attnkern":
                fault = violation(result, ref[name], exact)
            else:
                close = largest(result - exact) <= torch.finfo(x.key.dtype).eps ** 0.5 * largest(exact)
                fault = None if close else "other values"
            if fault:
                raise SystemExit(f"{contender} is wrong on {job}, in {name}: {fault}")


def decoding(
    shape: tuple[int, int, int, int], device: torch.device, dtype: torch.dtype
) -> dict[str, Callable[..., Any]]:
    """One query against a cache. Our calls are held to the accuracy rule here."""
    heads, key_heads, width, length = shape
    with device:
        query, (key, value) = (
            torch.randn(1, heads, 1, width, dtype=dtype),
            torch.randn(2, 1, key_heads, length, width, dtype=dtype),
        )
        flags = torch.arange(length)[None] // 10 == 3
    emphasis = attnkern.emphasize(flags, 2.0)
    calls: dict[str, Callable[..., Any]] = {
        "plain": partial(attnkern.attention, value=value),
        "emphasize": partial(attnkern.attention, value=value, compose=emphasis),
        "mass": partial(attnkern.attention_stats, value=value, stats=["mass"], groups=flags, num_groups=2),
        "entropy": partial(attnkern.attention_stats, value=value, stats=["entropy"]),
    }
    for job, call in calls.items():
        results = [call(query, key, enable_gqa=True, backend=backend) for backend in ("auto", "reference")]
        results.append(call(query.double(), key.double(), value=value.double(), enable_gqa=True, backend="reference"))
        if fault := violation(*(getattr(result, job, result) for result in results)):
            raise SystemExit(f"attnkern is wrong on {job} in decoding: {fault}")
    calls["sdpa"] = partial(scaled_dot_product_attention, value=value)
    return {job: partial(call, query, key, enable_gqa=True) for job, call in calls.items()}


def time_decoding(device: torch.device, dtype: torch.dtype) -> list[dict[str, object]]:
    rows = []
    for size, shape in DECODING.items():
        times = _measure.race(decoding(shape, device, dtype), device, 1)
        for job, samples in times.items():
            over_plain = statistics.median(samples) / statistics.median(times["plain"])
            print(f"decoding, {size} {job:<16} {over_plain:6.2f}x our plain attention")
            rows.append({"size": size, "job": job, **_measure.summary(samples), "time_over_plain": f"{over_plain:.2f}"})
    return rows


def added_mib(job: str, x: Inputs) -> str:
    """The peak of a forward and a backward pass, less the results and the gradients."""
    leaves = [leaf.requires_grad_() for leaf in (x[:4] if job == "group_map" else x[:3])]
    rows = torch.randn(x.query.shape[:3], device=x.query.device)
    given = {"output": torch.randn_like(x.query), "lse": rows, "entropy": rows}
    given["mass"] = torch.randn(*rows.shape, GROUPS, device=rows.device)
    given["pooled"] = torch.randn(1, HEADS, SPANS, SPANS, device=rows.device)
    kept: list[Tensor] = []

    def run() -> None:
        found = ours(job, x)
        names = [name for name in found if name in given]
        gradients = torch.autograd.grad([found[name] for name in names], leaves, [given[name] for name in names])
        kept.extend([*found.values(), *gradients])

    peak = _measure.peak_mib(run, x.query.device)
    return peak and f"{float(peak) - sum(tensor.nbytes for tensor in kept) / 2**20:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench/results"), metavar="DIR")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", type=int, nargs="?", const=32768, metavar="LENGTH")
    options = parser.parse_args()
    device, dtype = options.device, torch.bfloat16 if options.device.type == "cuda" else torch.float32
    about = {"hardware": _measure.hardware(device), "threads": torch.get_num_threads(), "torch": torch.__version__}

    x, runs = Inputs.draw(options.length, device, dtype), {}
    for job in JOBS:
        contenders = {"attnkern": partial(ours, job, x), "eager": eager(job, x), "flex": flex(job, x)}
        if job == "plain":
            contenders["sdpa"] = lambda: {"output": scaled_dot_product_attention(*x[:3], is_causal=True)}
        able = {name: run for name, run in contenders.items() if run is not None}
        check(job, x, able)
        runs |= {(job, name): run for name, run in able.items()}
    times = _measure.race(runs, device, 0, rounds=options.rounds)
    medians, rows = {name: statistics.median(samples) for name, samples in times.items()}, []
    for (job, contender), samples in times.items():
        over_plain, over_ours = (medians[job, contender] / medians[base, "attnkern"] for base in ("plain", job))
        print(f"{job:<22} {contender:<9} {over_plain:6.2f}x our plain attention {over_ours:6.2f}x attnkern")
        rows.append({
            "job": job, "contender": contender, **_measure.summary(samples), "time_over_plain": f"{over_plain:.2f}",
            "time_over_attnkern": f"{over_ours:.2f}", "length": options.length, **about,
        })  # fmt: skip
    _measure.write_csv(options.out / f"edits-{device.type}.csv", rows)
    rows = [row | about for row in time_decoding(device, dtype)]
    _measure.write_csv(options.out / f"edits-decoding-{device.type}.csv", rows)

    if options.memory:
        rows = []
        for job in MEMORY_JOBS:
            added = added_mib(job, Inputs.draw(options.memory, device, dtype))
            print(f"{job:<22} adds {added} MiB")
            rows.append({"job": job, "added_mib": added, "length": options.memory, **about})
        _measure.write_csv(options.out / f"edits-memory-{device.type}.csv", rows)


if __name__ == "__main__":
    main()
