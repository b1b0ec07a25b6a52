"""Small calls on random numbers, and the check of a backend against the reference on one."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnkern
from attnkern._core.call import OPS, Call
from attnkern._core.checks import check
from attnkern._core.kinds import KINDS, TABLE
from attnkern.backends.accuracy import largest, violation

MODES = (*KINDS, *(f"{op}-{on}" for on in ("scores", "weights") for op in OPS))
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_MOST_WORKERS = 8  # each takes a share of the card's memory


class Trial(NamedTuple):
    mode: str
    dtype: str
    width: int
    rows: int
    keys: int
    batch: int = 2
    heads: int = 2
    group: int = 1
    limit: str = "padded"  # or "causal", or ""
    learns_map: bool = False

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        """Query, key, value, any map, and the gradient of the output. The caller's own seed is left alone."""
        generator, key_heads = torch.Generator(device).manual_seed(0), self.heads // self.group

        def draw(heads: int, length: int) -> Tensor:
            return torch.randn(self.batch, length, heads, self.width, generator=generator, device=device).transpose(
                1, 2
            )

        found = {"query": draw(self.heads, self.rows), "grad": draw(self.heads, self.rows)}
        found |= {name: draw(key_heads, self.keys) for name in ("key", "value")}
        if self.mode not in KINDS:
            found["map"] = torch.rand(self.batch, self.rows, self.keys, generator=generator, device=device)
        elif TABLE[KINDS.index(self.mode)].top:  # no score is rounded, so every backend finds the same top key
            found |= {name: (4 * found[name]).round() / 4 for name in ("query", "key")}
        return {name: x.to(DTYPES[self.dtype]) for name, x in found.items()}

    def options(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        """The keywords of `attention`."""
        options: dict[str, Any] = {name: inputs[name] for name in ("query", "key", "value")}
        options |= {"scale": self.scale, "enable_gqa": True, "is_causal": self.limit == "causal"}
        if self.limit == "padded":
            device = inputs["query"].device
            lengths = torch.linspace(self.keys, self.keys - self.keys // 4, self.batch, device=device)
            options["attn_mask"] = torch.arange(self.keys, device=device) < lengths.view(-1, 1, 1, 1)
        if self.mode not in KINDS:
            op, on = self.mode.split("-")
            options["compose"] = attnkern.Compose(inputs["map"], op, on=on)
        elif self.mode != "plain":
            options["counterfactual"] = self.mode
        return options

    def call(self, inputs: dict[str, Tensor]) -> Call:
        given = self.options(inputs)
        return check(
            inputs["query"], inputs["key"], inputs["value"], given.get("attn_mask"), bias=None, dropout_p=0.0,
            is_causal=given["is_causal"], scale=self.scale, enable_gqa=True, causal_align="top_left",
            mask_threshold=None, compose=given.get("compose"), kinds=[given.get("counterfactual")], backend="triton",
        ).call  # fmt: skip

    @property
    def scale(self) -> float:
        return 2.0 ** -(self.width.bit_length() // 2)

    def runner(self, inputs: dict[str, Tensor], backend: str, backward: bool) -> Callable[[], dict[str, Tensor]]:
        """Makes the call, and gives the output and, with `backward`, the gradients."""
        names = ("query", "key", "value", *["map"] * (self.learns_map and "map" in inputs)) if backward else ()
        leaves = {name: inputs[name].detach().requires_grad_() for name in names}
        options = self.options(inputs | leaves)

        def run() -> dict[str, Tensor]:
            with torch.enable_grad():
                output = attnkern.attention(**options, backend=backend)
                gradients = torch.autograd.grad(output, list(leaves.values()), inputs["grad"]) if leaves else ()
            return {"the output": output.detach()} | {
                f"gradient of {n}": x for n, x in zip(names, gradients, strict=True)
            }

        return run

    def fault(self, backend: str, device: torch.device, backward: bool = True) -> str | None:
        """How the backend breaks the accuracy rule, or fails to repeat itself. `None` if it is right."""
        inputs = self.inputs(device)
        doubled = {name: x.double() for name, x in inputs.items()}
        run = self.runner(inputs, backend, backward)
        got, again = run(), run()
        ref, ref64 = (self.runner(x, "reference", backward)() for x in (inputs, doubled))
        terms = self._terms(doubled)
        for name, x in got.items():
            gradient = name != "the output"
            if fault := violation(x, ref[name], ref64[name], gradient=gradient, terms=terms[name.split()[-1]]):
                return f"differs from the reference in {name}: {fault}"
            if not torch.equal(x, again[name]):
                return f"gave two results for {name}"
        return None

    def _terms(self, inputs: dict[str, Tensor]) -> dict[str, float]:
        """For each result, the size of its terms before they cancel."""
        d_weights = largest(inputs["grad"] @ inputs["value"].repeat_interleave(self.group, 1).mT)
        return {
            "output": largest(inputs["value"]),
            "query": self.scale * d_weights * largest(inputs["key"]),
            "key": self.scale * d_weights * largest(inputs["query"]),
            "value": largest(inputs["grad"]),
            "map": d_weights,
        }


@contextlib.contextmanager
def in_parallel(device: torch.device) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` that, on a card, uses several processes, since nearly all the time goes to compiling kernels."""
    if device.type != "cuda":
        yield map
        return
    with ProcessPoolExecutor(min(_MOST_WORKERS, os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        yield pool.map
