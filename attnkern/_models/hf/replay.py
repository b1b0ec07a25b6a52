"""Spare a scan the layers before its edit. They get the same inputs as without it, so they give the same outputs."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from transformers import Cache

from attnkern._models.hf import families
from attnkern._models.sites import Placement

_MOST_BYTES = 2**30  # of kept inputs and outputs


class _CacheWasSkipped(BaseException):
    """The metric has come back to a cache that a skipped layer left unfilled. It must not be able to catch this."""


class Replay:
    """Only layers that are known to do nothing but return an output are skipped, and never if their cache is read."""

    def __init__(self, model: nn.Module, places: Sequence[Placement]) -> None:
        known = [x for x in places if x.stack and families.is_tested(getattr(x.module, "config", None))]
        numbers = {model.get_submodule(f"{x.stack}.{x.number}"): x.number for x in known}
        self.layers = {layer: number for layer, number in numbers.items() if "forward" not in vars(layer)}
        self.kept: dict[tuple[nn.Module, int], tuple[Any, Any]] = {}  # by layer and call: its inputs and its output
        self.bytes = 0

    def first(self, run: Callable[[], Any]) -> Any:
        """Run without an edit, and keep what the layers do."""
        with self._wrapped((), keeps=True):
            found = run()
        # A metric may read what a layer leaves beside its output, in any way. It then misses that with all skipped.
        try:
            with self._wrapped((), keeps=False):
                is_same = not self.kept or bool(run() == found)
        except (Exception, _CacheWasSkipped):
            is_same = False
        if not is_same:
            self.layers, self.kept = {}, {}
        return found

    def again(self, run: Callable[[], Any], edited: Collection[nn.Module]) -> Any:
        with contextlib.suppress(_CacheWasSkipped), self._wrapped(edited, keeps=False):
            return run()
        return run()

    @contextlib.contextmanager
    def _wrapped(self, edited: Collection[nn.Module], keeps: bool) -> Iterator[None]:
        layers = [layer for layer in self.layers if not any(x in edited for x in layer.modules())]
        for layer in layers:
            vars(layer)["forward"] = functools.partial(self._forward, layer, [], keeps)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]

    def _forward(self, layer: Any, earlier: list[Any], keeps: bool, *args: Any, **kwargs: Any) -> Any:
        """`earlier` has an entry for each call of the layer in this run: its cache, if it had one."""
        run = functools.partial(type(layer).forward, layer, *args, **kwargs)
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not self.layers:
            return run()
        inputs = _pytree.tree_leaves((args, kwargs))
        cache, key = next((x for x in inputs if isinstance(x, Cache)), None), (layer, len(earlier))
        inputs = [x for x in inputs if not isinstance(x, Cache)]
        is_read_again = cache is not None and any(cache is x for x in earlier)
        earlier.append(cache)
        if is_read_again or (cache is not None and cache.get_seq_length(self.layers[layer]) > 0):
            self.layers, self.kept = {}, {}
            if not keeps:
                raise _CacheWasSkipped
        elif not _is_pure(layer):  # which the metric may change, by opening a block or asking for the weights
            return run()
        elif keeps and self.bytes < _MOST_BYTES:
            inputs, output = _copy(inputs), run()
            self.kept[key] = inputs, _copy(output)
            self.bytes += sum(x.nbytes for x in _pytree.tree_leaves(self.kept[key]) if isinstance(x, Tensor))
            return output
        elif key in self.kept and _are_equal(inputs, self.kept[key][0]):
            return _copy(self.kept[key][1])
        return run()


def _is_pure(layer: nn.Module) -> bool:
    """No dropout, no block that names it, and no hook or wrapper that might look inside it or change it."""
    for module in layer.modules():
        is_hooked = module is not layer and (
            module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        )
        if module.training or is_hooked or getattr(vars(module).get("_attnkern_blocks"), "asked", None) is not None:
            return False
    return True


def _copy(tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, Tensor.clone, tree)


def _are_equal(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(
        isinstance(b, Tensor) and a.dtype == b.dtype and torch.equal(a, b)
        if isinstance(a, Tensor)
        else not isinstance(b, Tensor) and a == b
        for a, b in zip(first, second, strict=True)
    )
