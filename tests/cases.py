"""Seeded random calls, and the check that holds a backend to the accuracy rule on one."""

import random
from dataclasses import dataclass, replace

import torch

import attnkern
from attnkern._core.call import KINDS, OPS, Packed
from attnkern._core.stats import NAMES
from attnkern.backends import accuracy
from attnkern.backends.accuracy import largest
from tests.tf32 import as_on_a_card

COUNTERFACTUALS = KINDS[1:]
STATS = tuple(name for name in NAMES if name not in ("top_keys", "top_weights", "pooled"))  # see `random_ranking`
NEED_TOP = ("zero_out_max", "only_max", "keep_max_uniform")
MODES = [None, *COUNTERFACTUALS, *(f"{op}-{on}" for on in ("scores", "weights") for op in OPS)]
MASKS = [None, "padding", "left_padding", "holes", "rows", "per_head", "float", "float_padding"]
LAYOUTS = ["contiguous", "transposed", "sliced", "column_major"]
DIFFERENTIABLE = ("query", "key", "value", "attn_mask", "bias", "map", "sinks", "key_weights")


@dataclass(frozen=True)
class Case:
    """`mode` is one of MODES, or "frozen". `bias` and `map` name the axes that they keep, such as "BTS"."""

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
    window: tuple[int | None, int | None] | None = None
    align: str = "top_left"  # of a window without `causal`
    softcap: float | None = None
    sinks: bool = False
    table: tuple[int, int] | None = None  # the map is a GroupMap with this many groups of queries and of keys
    flags: str = ""  # which of the axes T and S the counterfactual has flags for
    packed: bool = False  # several sentences in each row
    stats: tuple[str, ...] = ()  # call attention_stats, with no value if `weights`
    groups: int = 3  # for `mass` and `pooled`
    query_groups: int = 4
    top_k: int = 3
    key_weights: str | None = None  # which of the axes B and H they keep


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
        needs=rng.choice([DIFFERENTIABLE, tuple(rng.sample(DIFFERENTIABLE[:6], 3))]),
        seed=seed,
    )
    return replace(case, **fixed)


def random_edit(seed, **options):
    """A `random_case` with some of a window, a cap, sinks, groups, flags and packed sentences."""
    case, rng = random_case(seed, **options), random.Random(-1 - seed)
    sides = [None, 0, rng.randint(1, 5), rng.randint(1, case.keys)]
    sizes = [1, 2, 3, 8, 32, 45]
    drawn = {
        "window": rng.choice([None, (rng.choice(sides), rng.choice(sides))]),
        "align": rng.choice(["top_left", "bottom_right"]),
        "softcap": rng.choice([None, None, 2.5, 30.0]),
        "sinks": rng.random() < 0.3,
        "table": rng.choice([None, (rng.choice(sizes), rng.choice(sizes)), (rng.choice(sizes), rng.choice(sizes))]),
        "flags": rng.choice(["", "T", "S", "TS"]),
        "packed": rng.random() < 0.2,
        "groups": rng.choice(sizes),
    }
    return replace(case, **{name: x for name, x in drawn.items() if name not in options})


def random_reading(seed, **options):
    """A `random_edit` that asks for statistics. Half are in modes whose output comes from the same pass."""
    rng = random.Random(f"stats {seed}")
    stats = rng.choice([STATS, tuple(rng.sample(STATS, rng.randint(1, 3)))])
    direct = {"mode": rng.choice([None, *(f"{op}-scores" for op in OPS)]), "also": None, "dropout_p": 0.0}
    return random_edit(seed, **{"stats": stats, **(direct if seed % 2 else {}), **options})


def random_ranking(seed, draw=random_edit, **options):
    """A case from `draw` that asks for top keys or pooled weights, often with key weights and other statistics."""
    rng = random.Random(f"ranking {seed}")
    first = rng.choice([("top_keys", "top_weights"), ("pooled",), ("pooled", "mass"), ("top_weights", "mass")])
    drawn = {
        "stats": rng.choice([NAMES, first, tuple(dict.fromkeys([*first, *rng.sample(STATS, 2)]))]),
        "groups": rng.choice([1, 3, 32, 45, 150]),
        "query_groups": rng.choice([1, 4, 45, 150]),
        "top_k": rng.choice([1, 2, 8, 32]),
        "key_weights": rng.choice([None, None, "", "B", "H", "BH"]),
    }
    direct = {"mode": rng.choice([None, *(f"{op}-scores" for op in OPS)]), "also": None, "dropout_p": 0.0}
    return draw(seed, **drawn | (direct if seed % 2 else {}) | options)


def decoding_case(seed, widths=(8, 31, 64, 80), **options):
    """A few queries against a long cache, half of them with the edits of `random_edit`."""
    rng = random.Random(f"decoding {seed}")
    key_heads, group = rng.choice([1, 1, 2]), rng.choice([1, 2, 3, 7])
    keys = rng.choice([rng.randint(64, 200), rng.randint(512, 700), rng.randint(2048, 2300)])
    shape = {"heads": key_heads * group, "key_heads": key_heads, "rows": rng.choice([1, 1, 2, 4]), "keys": keys}
    fixed = {"batch": rng.choice([1, 1, 2]), "chosen": rng.choice([None, (0,)]), "weights": False, **shape}
    fixed["causal"] = rng.choice([None, "bottom_right"])
    dtypes = (torch.float32, torch.float32, torch.float16, torch.bfloat16)
    return rng.choice([random_case, random_edit])(seed, widths=widths, dtypes=dtypes, **fixed | options)


def check_bfloat16_products():
    """For the instruction set that has them. The weights are rounded, and the key after an odd last one is not read."""
    query, key, value = torch.zeros(3, 1, 1, 8, 2, dtype=torch.bfloat16)
    query[..., 0], key[..., 1, 0], value[..., 3:, :] = 1, -0.75, torch.nan
    second = torch.tensor(-0.75).exp()
    value[..., 0, :], value[..., 1, :] = -second, 1  # which cancel only if the second weight is rounded as the value is
    assert not attnkern.attention(query, key, value, torch.arange(8) < 3, scale=1.0, backend="cpu").any()


def few_heads(case):
    """For Triton's interpreter, whose time grows with the number of tiles: two sentences, or two heads in a group."""
    if case.mode == "random_permute":  # which may have a table for each row
        case = replace(case, rows=min(case.rows, 3), keys=min(case.keys, 20))
    if case.batch * case.heads <= 2:
        return case
    if case.heads == 1 or (case.batch > 1 and case.heads == case.key_heads and case.chosen is None):
        return replace(case, batch=2, heads=1, key_heads=1, chosen=None)
    return replace(
        case, batch=1, heads=2, key_heads=2 if case.heads == case.key_heads else 1, chosen=case.chosen and (1,)
    )


def _positions(case, name, length, first, end, device):
    """Labels for each sentence or for all, in runs or scattered. Each `name` has a draw of its own."""
    rng = random.Random(f"{name} {case.seed}")
    rows = [[rng.randrange(first, end) for _ in range(length)] for _ in range(rng.choice([1, case.batch]))]
    return torch.tensor([sorted(row) for row in rows] if rng.random() < 0.4 else rows, device=device)


def _flags(case, axis, device):
    length = case.rows if axis == "T" else case.keys
    return _positions(case, axis, length, 0, 2, device).bool() if axis in case.flags else None


def _laid_out(x, layout):
    if x.dim() != 4:
        return x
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
        shape = over(case.map) if case.table is None else [*over(case.map)[:2], *case.table]
        tensors["map"] = torch.rand(shape).to(case.map_dtype or dtype)
    if case.sinks:
        tensors["sinks"] = torch.randn(case.heads, dtype=dtype) * 2
    if case.key_weights is not None:
        shape = over(case.key_weights + "S")
        tensors["key_weights"] = (torch.rand(shape) * 3 * (torch.rand(shape) < 0.9)).squeeze(2)
    return {name: x for name, x in tensors.items() if x is not None}


def _has_clear_winners(case, tensors):
    """Whether rounding in a kernel cannot change a row's top key. Exact ties are stable: the lowest index wins."""
    finds_top = "top_key" in case.stats or "top_weight" in case.stats
    if not (case.mode in NEED_TOP or finds_top) or case.keys < 2:
        return True
    on_scores = "-scores" in (case.mode or "")
    plain = replace(case, mode=case.mode if on_scores else None, weights=True, dropout_p=0.0, stats=())
    doubled = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    doubled = {name: x for name, x in doubled.items() if name not in ("value", "key_weights")}
    weights, flags = evaluate(plain, doubled, "reference"), _flags(case, "S", "cpu")
    rivals = weights if flags is None else torch.cat([weights, weights * flags[:, None, None]])
    first, second = rivals.topk(2).values.unbind(-1)
    return bool(((second == first) | (second < first * (1 - 1e-4))).all())


def tensors_of(case, device="cpu"):
    for attempt in range(100):
        torch.manual_seed(100 * case.seed + attempt)
        tensors = _draw(case)
        if _has_clear_winners(case, tensors):
            return {name: _laid_out(x.to(device), case.layout) for name, x in tensors.items()}
    raise AssertionError(f"no draw of {case} has clear winners")


def evaluate(case, tensors, backend):
    tensors, device = dict(tensors), tensors["query"].device
    options = {"is_causal": case.causal is not None, "causal_align": case.causal or case.align, "enable_gqa": True}
    options |= {"window": case.window, "softcap": case.softcap, "backend": backend}
    map_ = tensors.pop("map", None)
    if case.also or "-" in (case.mode or ""):
        op, on = (case.also, "scores") if case.also else case.mode.split("-")
        if case.table:
            queries = _positions(case, "queries", case.rows, 0, case.table[0], device)
            map_ = attnkern.GroupMap(map_, queries, _positions(case, "keys", case.keys, 0, case.table[1], device))
        options["compose"] = attnkern.Compose(map_, op, None if case.also else case.chosen, on)
    if case.mode in (*COUNTERFACTUALS, "frozen"):
        seeds = torch.arange(case.batch) * (2**40 + 1) - case.seed
        flags = (_flags(case, axis, device) for axis in "TS")
        seed = seeds if case.seed % 3 else 1
        options["counterfactual"] = attnkern.Counterfactual(case.mode, case.chosen, seed, *flags)
    if case.packed:
        starts = _positions(case, "starts", case.rows, 0, 3, device) * case.keys // 3
        tensors["attn_mask"] = Packed(starts, tensors.get("attn_mask"))
    torch.manual_seed(case.seed)
    if case.stats:
        if "top_keys" in case.stats or "top_weights" in case.stats:
            options["top_k"] = case.top_k
        if "pooled" in case.stats:
            options |= {"query_groups": _positions(case, "query_groups", case.rows, 0, case.query_groups, device)}
            options |= {"num_query_groups": case.query_groups}
        if "mass" in case.stats or "pooled" in case.stats:
            options |= {"groups": _positions(case, "groups", case.keys, 0, case.groups, device)}
            options |= {"num_groups": case.groups}
        if "weight_at" in case.stats:
            options["at"] = _positions(case, "at", case.rows, -1, case.keys, device)
        return attnkern.attention_stats(**tensors, **options, stats=case.stats, dropout_p=case.dropout_p)
    if case.weights:
        return attnkern.attention_weights(**tensors, **options)
    return attnkern.attention(**tensors, **options, dropout_p=case.dropout_p)


def _draw_grads(case, device):
    """A gradient for each result that takes one. Now and then the output has none, beside the statistics."""
    rows = (case.batch, case.heads, case.rows)
    width = case.keys if case.weights else case.value_width or case.width
    grads = {"output": _laid_out(torch.randn(*rows, width, dtype=case.dtype).to(device), case.layout)}
    if case.stats and (case.weights or case.seed % 5 == 0):
        grads = {}
    shapes = {"mass": (*rows, case.groups), "pooled": (*rows[:2], case.query_groups, case.groups)}
    for name in (name for name in case.stats if name not in ("top_key", "received", "top_keys", "top_weights")):
        grads[name] = torch.randn(shapes.get(name, rows)).to(device)
    return grads


def _results(case, tensors, backend, grads):
    leaves = {name: x.detach() for name, x in tensors.items()}
    # Without a gradient of the output, these take no part.
    idle = () if "output" in grads else ("value", "map") if "-weights" in (case.mode or "") else ("value",)
    idle += () if "mass" in grads or "pooled" in grads else ("key_weights",)
    wanted = {n: x for n, x in leaves.items() if grads and n in case.needs and n not in idle and x.is_floating_point()}
    for x in wanted.values():
        x.requires_grad_()
    found = evaluate(case, leaves, backend)
    found = {name: x for name, x in found._asdict().items() if x is not None} if case.stats else {"output": found}
    pairs = [(found[name], grad.to(found[name].dtype)) for name, grad in grads.items() if found[name].requires_grad]
    outputs, given = zip(*pairs, strict=True) if wanted else ((), ())
    gradients = torch.autograd.grad(outputs, list(wanted.values()), given) if wanted else ()
    return {name: x.detach() for name, x in found.items()} | dict(zip(wanted, gradients, strict=True))


def _terms(case, tensors, grads):
    """For each result, the size of its terms before they cancel."""
    gain = 1 / (1 - case.dropout_p)
    query, key, value = tensors["query"], tensors["key"], tensors.get("value")
    terms = {"output": gain * (1.0 if value is None else largest(value)), **dict.fromkeys(NAMES, 1.0)}
    heaviest = largest(tensors["key_weights"]) if "key_weights" in tensors else 1.0
    terms |= dict.fromkeys(("mass", "pooled", "top_weights"), heaviest)
    if grads:
        group, grad = case.heads // key.shape[1], grads.get("output")
        d_weights = sum(largest(x) * terms[name] for name, x in grads.items() if name != "output")
        if grad is not None:
            d_weights += gain * largest(grad if value is None else grad.double() @ value.repeat_interleave(group, 1).mT)
            terms["value"] = gain * largest(grad)
        scale = case.width**-0.5
        multiplies = case.mode == "multiply-scores" or case.also == "multiply"
        scores = scale * largest(query @ key.repeat_interleave(group, 1).mT) if multiplies else 0.0
        terms |= {
            "query": scale * d_weights * largest(key),
            "key": scale * d_weights * largest(query),
            "attn_mask": d_weights,
            "bias": d_weights,
            "map": d_weights * max(1.0, scores),
            "sinks": d_weights,
            "key_weights": d_weights,
        }
    return terms


def _check_top_keys(case, doubled, found, exact):
    """Rounding may swap two keys whose weights are all but equal, so keys are judged by their exact weights."""
    assert torch.equal(found < 0, exact < 0), f"other places of top_keys are empty in {case}"
    ordered = found.sort().values
    assert ((ordered.diff() > 0) | (ordered[..., 1:] == -1)).all(), f"top_keys lists a key twice in {case}"
    on_scores = "-scores" in (case.mode or "")
    plain = replace(case, mode=case.mode if on_scores else None, weights=True, dropout_p=0.0, stats=())
    weights = evaluate(plain, {n: x for n, x in doubled.items() if n not in ("value", "key_weights")}, "reference")
    if "key_weights" in doubled:
        weights = weights * doubled["key_weights"][:, :, None]
    ours, theirs = (weights.gather(-1, keys.clamp(min=0)) for keys in (found, exact))
    assert ((ours - theirs).abs() <= 1e-4 * theirs).all(), f"top_keys differs in {case}"


def check(case, backend, device="cpu", *, backward=True):
    """Assert the accuracy rule for the results and, with `backward`, for the gradients in `case.needs`."""
    tensors = tensors_of(case, device)
    doubled = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    grads = _draw_grads(case, device) if backward else {}
    got = _results(case, tensors, backend, grads)
    with as_on_a_card(device):
        ref = _results(case, tensors, "reference", grads)
    ref64 = _results(case, doubled, "reference", grads)
    terms = _terms(case, doubled, grads)
    assert got.keys() == ref.keys()
    for name, x in got.items():
        assert x.dtype == ref[name].dtype, f"{name} is {x.dtype} in {case}"
        if name == "top_key":
            assert torch.equal(x, ref64[name]), f"{name} differs in {case}"
            continue
        if name == "top_keys":
            _check_top_keys(case, doubled, x, ref64[name])
            continue
        results = x, ref[name], ref64[name]
        if name == "lse":  # which is -inf in an empty row
            assert torch.equal(x.isneginf(), ref64[name].isneginf()), f"other rows are empty in {case}"
            results = (x.masked_fill(x.isneginf(), 0) for x in results)
        x, in_dtype, exact = results
        # A map in a finer dtype than the query's still gets its gradient from arithmetic in the query's.
        is_gradient = name in DIFFERENTIABLE
        dtype = max(x.dtype, case.dtype, key=lambda dtype: torch.finfo(dtype).eps) if is_gradient else x.dtype
        fault = accuracy.violation(x.to(dtype), in_dtype.to(dtype), exact, gradient=is_gradient, terms=terms[name])
        assert fault is None, f"{name}: {fault} in {case}"
