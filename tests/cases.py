"""Seeded random calls, and the check that holds a backend to the accuracy rule on one."""

import random
from dataclasses import dataclass, replace

import torch

import attnkern
from attnkern._core.call import KINDS, OPS
from attnkern.backends import accuracy
from attnkern.backends.accuracy import largest
from tests.tf32 import as_on_a_card

COUNTERFACTUALS = KINDS[1:]
NEED_TOP = ("zero_out_max", "only_max", "keep_max_uniform")
MODES = [None, *COUNTERFACTUALS, *(f"{op}-{on}" for on in ("scores", "weights") for op in OPS)]
MASKS = [None, "padding", "left_padding", "holes", "rows", "per_head", "float", "float_padding"]
LAYOUTS = ["contiguous", "transposed", "sliced", "column_major"]
DIFFERENTIABLE = ("query", "key", "value", "attn_mask", "bias", "map")


@dataclass(frozen=True)
class Case:
    """`mode` is one of MODES. The shape of `bias` and `map` is given by the axes that they keep, such as "BTS"."""

    mode: str | None = None
    batch: int = 2
    heads: int = 2
    key_heads: int | None = None
    rows: int = 7
    keys: int = 13
    width: int = 16
    value_width: int | None = None
    mask: str | None = None
    causal: str | None = None
    bias: str | None = None
    map: str = "BTS"
    chosen: tuple[int, ...] | None = None
    also: str | None = None  # an operator composed on the scores, under a counterfactual
    dropout_p: float = 0.0
    layout: str = "contiguous"
    dtype: torch.dtype = torch.float32
    map_dtype: torch.dtype | None = None
    weights: bool = False  # call attention_weights
    needs: tuple[str, ...] = DIFFERENTIABLE
    seed: int = 0


def random_case(seed, *, longest=70, widths=(1, 8, 16, 31, 64, 80, 96, 256), dtypes=(torch.float32,), **fixed):
    rng = random.Random(seed)
    key_heads, group = rng.choice([1, 2, 3]), rng.choice([1, 1, 2])
    heads = key_heads * group
    mode = MODES[seed % len(MODES)]
    shapes = ["BHTS", "BTS", "HTS", "TS", "BS", "BHT"]
    weights = rng.random() < 0.15
    case = Case(
        mode=mode,
        batch=rng.choice([1, 2, 3]),
        heads=heads,
        key_heads=key_heads,
        rows=rng.choice([1, 2, rng.randint(1, longest), rng.randint(1, longest)]),
        keys=rng.choice([1, 2, *(rng.randint(1, longest) for _ in range(6))]),
        width=rng.choice(widths),
        value_width=rng.choice([None, None, rng.choice(widths)]),
        mask=rng.choice(MASKS),
        causal=rng.choice([None, None, "top_left", "bottom_right"]),
        bias=rng.choice([None, None, None, *shapes]),
        map=rng.choice(["BTS", *shapes]),
        chosen=rng.choice([None, tuple(rng.sample(range(heads), rng.randint(1, heads)))]),
        also=rng.choice([None, None, None, None, *OPS]) if mode in COUNTERFACTUALS else None,
        dropout_p=0.0 if weights else rng.choice([0.0, 0.0, 0.3]),
        layout=rng.choice(LAYOUTS),
        dtype=rng.choice(dtypes),
        map_dtype=rng.choice([None, None, torch.float32, torch.float16, torch.float64]),
        weights=weights,
        needs=rng.choice([DIFFERENTIABLE, tuple(rng.sample(DIFFERENTIABLE, 3))]),
        seed=seed,
    )
    return replace(case, **fixed)


def _laid_out(x, layout):
    if layout == "transposed":
        return x.transpose(1, 2).contiguous().transpose(1, 2)
    if layout == "column_major":
        return x.mT.contiguous().mT
    if layout == "sliced":  # rows that are not aligned, with NaN between them
        wide = x.new_full((*x.shape[:-1], x.shape[-1] + 3), torch.nan if x.is_floating_point() else True)
        return wide[..., 1:-2].copy_(x)
    return x


def _mask(case):
    batch, keys = case.batch, case.keys
    padding = torch.arange(keys) < torch.randint(0 if batch > 2 else 1, keys + 1, (batch, 1, 1, 1))
    match case.mask:
        case "padding":
            return padding
        case "left_padding":
            return padding.flip(-1)
        case "holes":
            return torch.rand(batch, 1, 1, keys) < 0.7
        case "rows":
            return (torch.rand(batch, 1, case.rows, keys) < 0.7) & (torch.rand(batch, 1, case.rows, 1) < 0.9)
        case "per_head":
            return torch.rand(1, case.heads, case.rows, keys) < 0.5
        case "float":
            noise = torch.randn(batch, 1, case.rows, keys, dtype=case.dtype)
            return noise.masked_fill(torch.rand(noise.shape) < 0.3, [-torch.inf, -1e4][case.seed % 2])
        case "float_padding":
            return torch.randn(padding.shape, dtype=case.dtype).masked_fill(~padding, torch.finfo(case.dtype).min)
    return None


def _draw(case):
    def over(axes):
        sizes = {"B": case.batch, "H": case.heads, "T": case.rows, "S": case.keys}
        return [size if axis in axes else 1 for axis, size in sizes.items()]

    key_heads, dtype = case.key_heads or case.heads, case.dtype
    tensors = {
        "query": torch.randn(case.batch, case.heads, case.rows, case.width, dtype=dtype),
        "key": torch.randn(case.batch, key_heads, case.keys, case.width, dtype=dtype),
        "attn_mask": _mask(case),
    }
    if not case.weights:
        tensors["value"] = torch.randn(case.batch, key_heads, case.keys, case.value_width or case.width, dtype=dtype)
    if case.bias:
        bias = torch.randn(over(case.bias), dtype=dtype)
        tensors["bias"] = bias.masked_fill(torch.rand(bias.shape) < 0.1 * (case.seed % 2), -1e4)
    if case.also or "-" in (case.mode or ""):
        tensors["map"] = torch.rand(over(case.map)).to(case.map_dtype or dtype)
    return {name: x for name, x in tensors.items() if x is not None}


def _has_clear_winners(case, tensors):
    """Whether rounding in a kernel cannot change a row's top key. Exact ties are stable: the lowest index wins."""
    if case.mode not in NEED_TOP or case.keys < 2:
        return True
    plain = replace(case, mode=None, weights=True, dropout_p=0.0)
    doubled = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items() if name != "value"}
    first, second = evaluate(plain, doubled, "reference").topk(2).values.unbind(-1)
    return bool(((second == first) | (second < first * (1 - 1e-4))).all())


def tensors_of(case, device="cpu"):
    for attempt in range(100):
        torch.manual_seed(100 * case.seed + attempt)
        tensors = _draw(case)
        if _has_clear_winners(case, tensors):
            return {name: _laid_out(x.to(device), case.layout) for name, x in tensors.items()}
    raise AssertionError(f"no draw of {case} has clear winners")


def evaluate(case, tensors, backend):
    tensors = dict(tensors)
    options = {"is_causal": case.causal is not None, "causal_align": case.causal or "top_left", "enable_gqa": True}
    if "map" in tensors:
        op, on = (case.also, "scores") if case.also else case.mode.split("-")
        options["compose"] = attnkern.Compose(tensors.pop("map"), op, None if case.also else case.chosen, on)
    if case.mode in COUNTERFACTUALS:
        seeds = torch.arange(case.batch) * (2**40 + 1) - case.seed
        options["counterfactual"] = attnkern.Counterfactual(case.mode, case.chosen, seeds if case.seed % 3 else 1)
    torch.manual_seed(case.seed)
    if case.weights:
        return attnkern.attention_weights(**tensors, **options, backend=backend)
    return attnkern.attention(**tensors, **options, dropout_p=case.dropout_p, backend=backend)


def _results(case, tensors, backend, grad):
    leaves = {name: x.detach() for name, x in tensors.items()}
    wanted = {n: x for n, x in leaves.items() if grad is not None and n in case.needs and x.is_floating_point()}
    for x in wanted.values():
        x.requires_grad_()
    output = evaluate(case, leaves, backend)
    gradients = torch.autograd.grad(output, list(wanted.values()), grad.to(output.dtype)) if wanted else ()
    return {"output": output.detach(), **dict(zip(wanted, gradients, strict=True))}


def _terms(case, tensors, grad):
    """For each result, the size of its terms before they cancel."""
    gain = 1 / (1 - case.dropout_p)
    query, key, value = tensors["query"], tensors["key"], tensors.get("value")
    terms = {"output": gain * (1.0 if value is None else largest(value))}
    if grad is not None:
        group = case.heads // key.shape[1]
        d_weights = gain * largest(grad if value is None else grad.double() @ value.repeat_interleave(group, 1).mT)
        scale = case.width**-0.5
        multiplies = case.mode == "multiply-scores" or case.also == "multiply"
        scores = scale * largest(query @ key.repeat_interleave(group, 1).mT) if multiplies else 0.0
        terms |= {
            "query": scale * d_weights * largest(key),
            "key": scale * d_weights * largest(query),
            "value": gain * largest(grad),
            "attn_mask": d_weights,
            "bias": d_weights,
            "map": d_weights * max(1.0, scores),
        }
    return terms


def check(case, backend, device="cpu", *, backward=True):
    """Assert the accuracy rule for the output and, with `backward`, for the gradients in `case.needs`."""
    tensors = tensors_of(case, device)
    doubled = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    grad = None
    if backward:
        width = case.keys if case.weights else case.value_width or case.width
        grad = torch.randn(case.batch, case.heads, case.rows, width, dtype=case.dtype)
        grad = _laid_out(grad.to(device), case.layout)
    got = _results(case, tensors, backend, grad)
    with as_on_a_card(device):
        ref = _results(case, tensors, "reference", grad)
    ref64 = _results(case, doubled, "reference", grad)
    terms = _terms(case, doubled, grad)
    for name, x in got.items():
        assert x.dtype == ref[name].dtype, f"{name} is {x.dtype} in {case}"
        # A map in a finer dtype than the query's still gets its gradient from arithmetic in the query's.
        dtype = max(x.dtype, case.dtype, key=lambda dtype: torch.finfo(dtype).eps)
        fault = accuracy.violation(
            x.to(dtype), ref[name].to(dtype), ref64[name], gradient=name != "output", terms=terms[name]
        )
        assert fault is None, f"{name}: {fault} in {case}"
