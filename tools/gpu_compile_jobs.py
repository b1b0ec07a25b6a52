"""The calls that `tools.gpu_compile` compiles."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

import attnkern
from attnkern._core.call import KINDS, OPS, Packed
from attnkern._core.stats import NAMES

CARDS = (80, 86, 90)
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "tf32": torch.float32}
RANKS_AND_POOLS = ("top_keys", "top_weights", "pooled")
OF_ROWS = tuple(name for name in NAMES if name not in RANKS_AND_POOLS)  # and `received`
COMPOSITIONS = [f"{op}-{on}" for on in ("scores", "weights") for op in OPS]


@dataclass(frozen=True)
class Job:
    card: int
    mode: str = "plain"  # a kind, one of COMPOSITIONS, or "all" for every kind in one call
    dtype: str = "bf16"
    width: int = 64
    rows: int = 128
    keys: int = 128
    mask: str = ""  # "padding", "bool" or "float"
    causal: bool = False
    bias: bool = False  # [1, H, T, S], stored with the heads last as T5's is
    dropout: bool = False
    some_heads: bool = False
    grouped: bool = False
    odd: bool = False  # odd strides, and pointers that are not aligned
    far: bool = False  # offsets above 2^31 within one head
    map_dtype: str = ""
    weights: bool = False
    backward: bool = True  # for query, key and value
    learned: bool = False  # and for the bias and the map
    window: bool = False
    packed: bool = False  # several sentences in a row
    softcap: bool = False
    some_keys: bool = False  # the kind acts on flagged keys
    table: int = 0  # the map is a GroupMap, with this many groups a side
    stats: tuple[str, ...] = ()  # call attention_stats
    groups: int = 8  # for `mass` and `pooled`
    key_weights: bool = False

    @property
    def permutes_by_row(self) -> bool:
        """The one slow path, which has no long-sequence tiles."""
        by_row = self.causal or self.window or self.packed or self.bias or self.mask in ("bool", "float")
        return by_row and self.mode in ("random_permute", "all")

    def __str__(self) -> str:
        extras = [
            field.name if value is True else f"no {field.name}" if value is False else f"{field.name}={value}"
            for field in dataclasses.fields(self)[6:]
            if (value := getattr(self, field.name)) != field.default
        ]
        shape = f"{self.rows}x{self.keys}x{self.width}"
        return ", ".join([f"sm_{self.card} {self.mode} {self.dtype} {shape}", *extras])


def _tensor(job: Job, *shape: int, dtype: torch.dtype, learned: bool = False) -> Tensor:
    """Never read, so never filled."""
    x = torch.empty(*shape[:-1], shape[-1] + 3, dtype=dtype)[..., 1:-2] if job.odd else torch.empty(shape, dtype=dtype)
    return x.requires_grad_(learned and job.backward)


def call(job: Job) -> None:
    """Make the job's call through the public functions."""
    dtype, batch, heads = DTYPES[job.dtype], 2, 4
    key_heads = 2 if job.grouped else heads
    query = _tensor(job, batch, heads, job.rows, job.width, dtype=dtype, learned=True)
    key, value = (_tensor(job, batch, key_heads, job.keys, job.width, dtype=dtype, learned=True) for _ in range(2))
    if job.far:  # the memory is reserved, and never touched
        key = torch.empty(job.keys, 2**31 // job.keys + 64, dtype=dtype)[:, : job.width].expand_as(key)
    chosen = [0, 3] if job.some_heads else None
    options: dict = {"is_causal": job.causal, "enable_gqa": True, "backend": "triton"}
    options |= {"window": (255, None) if job.window else None, "softcap": 50.0 if job.softcap else None}
    options["causal_align"] = "bottom_right" if job.window else "top_left"
    query_labels, key_labels = (torch.zeros(batch, length, dtype=torch.int32) for length in (job.rows, job.keys))
    if job.mask:
        shape = (batch, 1, 1 if job.mask == "padding" else job.rows, job.keys)
        options["attn_mask"] = _tensor(job, *shape, dtype=dtype if job.mask == "float" else torch.bool)
    if job.packed:
        options["attn_mask"] = Packed(query_labels, options.get("attn_mask"))
    if job.bias:
        options["bias"] = _tensor(job, 1, job.rows, job.keys, heads, dtype=dtype, learned=job.learned).permute(
            0, 3, 1, 2
        )
    if job.mode in COMPOSITIONS:
        map_dtype = getattr(torch, job.map_dtype) if job.map_dtype else dtype
        map_ = _tensor(job, batch, job.rows, job.keys, dtype=map_dtype, learned=job.learned)
        if job.table:
            table = _tensor(job, job.table, job.table, dtype=torch.float32, learned=job.learned)
            map_ = attnkern.GroupMap(table, query_labels, key_labels)
        op, on = job.mode.split("-")
        options["compose"] = attnkern.Compose(map_, op, chosen, on)
    elif job.mode in KINDS[1:]:
        flags = key_labels == 0 if job.some_keys else None
        options["counterfactual"] = attnkern.Counterfactual(job.mode, chosen, seed=1, keys=flags)

    torch.backends.cuda.matmul.fp32_precision = "tf32" if job.dtype == "tf32" else "ieee"
    dropout_p = 0.1 if job.dropout else 0.0
    if job.stats:
        options |= {"groups": key_labels, "num_groups": job.groups} if {"mass", "pooled"} & {*job.stats} else {}
        options |= {"query_groups": query_labels, "num_query_groups": job.groups} if "pooled" in job.stats else {}
        options |= {"top_k": 8} if "top_keys" in job.stats else {}
        if job.key_weights:
            options["key_weights"] = torch.ones(1, heads, job.keys, requires_grad=job.learned)
        options |= {"at": query_labels} if "weight_at" in job.stats else {}
        found = attnkern.attention_stats(query, key, stats=job.stats, value=None if job.weights else value, **options)
        # The backward pass takes all the statistics of a row either way.
        output = found.pooled if "pooled" in job.stats else found.lse if job.weights else found.output
    elif job.weights:
        output = attnkern.attention_weights(query, key, **options)
    elif job.mode == "all":
        kinds = [None, *(attnkern.Counterfactual(kind, chosen, seed=1) for kind in KINDS[1:])]
        output = attnkern.counterfactuals(query, key, value, dropout_p=dropout_p, kinds=kinds, **options)[0]
    else:
        output = attnkern.attention(query, key, value, dropout_p=dropout_p, **options)
    if job.backward:
        output.backward(_tensor(job, *output.shape, dtype=output.dtype))


def sample() -> list[Job]:
    """Every kernel, every card and each kind of arithmetic, in few enough calls for CI."""
    return [
        Job(90, "multiply-scores", rows=4096, keys=4096),
        Job(90, "plain", rows=512, keys=512, mask="padding", backward=False),
        Job(90, "all", "fp16", 128, mask="padding", backward=False),
        Job(80, "zero_out_max", "fp16", rows=37, keys=45, bias=True, dropout=True, some_heads=True, learned=True),
        Job(86, "add-weights", width=128, rows=1024, keys=1024, causal=True, grouped=True, backward=False),
        Job(86, "random_permute", rows=33, keys=33, causal=True, backward=False),
        Job(86, "keep_max_uniform", "tf32", 500, rows=1, keys=50, mask="padding", backward=False),
        Job(80, "average-scores", "fp32", 31, rows=1, keys=1, odd=True, weights=True, backward=False),
        Job(90, "add-scores", rows=512, keys=512, window=True, softcap=True, table=8, stats=OF_ROWS, backward=False),
        Job(90, rows=100, keys=100, causal=True, stats=RANKS_AND_POOLS, groups=1000, backward=False),
    ]


def covering() -> list[Job]:
    """Every mode on every card, forward and backward, with the other choices spread over them."""
    # Its length shares no factor with the number of cards, so each entry meets each card.
    settings: list[dict] = [
        {},
        {"width": 128, "dtype": "fp16", "mask": "padding", "some_heads": True},
        {"rows": 37, "keys": 45, "mask": "padding", "dropout": True},
        {"rows": 4096, "keys": 4096, "width": 128},
        {"rows": 1000, "keys": 1001, "dtype": "fp16", "mask": "padding", "some_heads": True},
        {"width": 128, "rows": 100, "keys": 100, "causal": True, "grouped": True},
        {"rows": 1024, "keys": 1024, "mask": "float", "dropout": True},
    ]
    modes = [*KINDS, *COMPOSITIONS]
    pairs = [(mode, card) for mode in modes for card in CARDS]
    jobs = [Job(card, mode, **settings[i % len(settings)]) for i, (mode, card) in enumerate(pairs)]
    for card in CARDS:
        jobs += [
            Job(card, "all", rows=1024, keys=1024, mask="padding", some_heads=True, backward=False),
            Job(card, "multiply-scores", "fp16", 128, 61, 67, mask="bool", bias=True, dropout=True, learned=True),
            Job(card, "multiply-scores", width=1024, rows=1, keys=50, mask="padding"),
            Job(card, "add-scores", "tf32", 128, 1024, 1024, map_dtype="float64", backward=card == 86),
            Job(card, "only_max", "fp32", 1024, rows=50, keys=50, backward=card == 86),
        ]
    # Decoding, with its keys split and its heads packed; and long sentences whose terms start anywhere in a word.
    decoding = {"rows": 1, "keys": 4001, "mask": "padding", "grouped": True, "backward": False}
    for card in CARDS:
        jobs += [
            Job(card, "multiply-scores", width=128, some_heads=True, **decoding),
            Job(card, "all", **decoding),
            Job(card, "multiply-scores", "fp16", 128, 1001, 1001, mask="bool", backward=card == 90),
        ]
    jobs += [
        Job(90, "plain", width=128, rows=1024, keys=1024, causal=True, grouped=True, mask="padding"),
        Job(90, "add-weights", "fp32", rows=3, keys=1000, backward=False),
    ]
    awkward = [
        Job(90, "plain", "fp16", 500, rows=50, keys=50, mask="padding", dropout=True),
        Job(86, "all", "fp16", 256, rows=1024, keys=1024, backward=False),
        Job(90, "plain", rows=1, keys=1, width=8),
        Job(80, "add-weights", width=128, mask="float", bias=True, odd=True, learned=True),
        Job(90, "multiply-scores", "fp16", rows=33, keys=33, odd=True),
        Job(90, "multiply-scores", "tf32"),
        Job(90, "multiply-scores", "tf32", 80, map_dtype="float16", learned=True),
        Job(90, "random_permute", "fp32", mask="bool"),
        Job(90, "plain", far=True),
        Job(90, "random_permute", rows=50, keys=50, mask="padding", weights=True),
        Job(80, "multiply-weights", width=128, weights=True, learned=True),
    ]
    long: dict = {"rows": 1024, "keys": 1024}
    edits = [
        Job(90, "multiply-scores", width=128, causal=True, packed=True, table=32, learned=True, **long),
        Job(90, "add-scores", width=128, table=2, stats=("lse", "entropy", "mass"), **decoding),
        Job(80, "zero_out_max", "fp16", window=True, some_keys=True, backward=False, **long),
        Job(80, "plain", "fp16", 128, causal=True, stats=OF_ROWS, groups=32, **long),
        Job(86, "add-weights", width=512, rows=50, keys=50, window=True, softcap=True, table=45, learned=True),
        Job(86, "plain", "fp32", rows=50, keys=50, stats=OF_ROWS, groups=45, weights=True),
        Job(80, causal=True, stats=("mass", *RANKS_AND_POOLS), key_weights=True, learned=True, **long),
        Job(90, "plain", "fp32", causal=True, backward=False, **long),
    ]
    return [*sample(), *jobs, *awkward, *edits]
