"""Follow a cache from pass to pass. Between them it may be cropped, reordered, or have keys evicted."""

from typing import Any

import torch
from torch import Tensor, nn

from attnkern._models.positions import Where, each


class FollowedCache:
    """What is known of one cache. It may hold fewer tokens than it has seen."""

    def __init__(self, length: int, given: dict[str, Any], width: int | None) -> None:
        """`given` are the model's arguments in the first pass that meets the cache, which has `length` tokens."""
        self.seen = self.length = length
        self.sequence = object()
        self.prompt = None if width is None else length + width
        self.keys: Tensor | None = None  # the first layer's, as the latest pass left them
        self.held: dict[nn.Module, tuple[Tensor, Where]] = {}  # each layer's latest keys, and their positions
        self.is_coming = False  # whether the stack is about to make the cache, which is then not seen until it returns
        self.doubt: str | None = None
        mask, numbers = given.get("attention_mask"), given.get("position_ids")
        if length and width and given.get("encoder_hidden_states") is None:
            if isinstance(mask, Tensor) and mask.dim() == 2:
                has_lost = mask.shape[1] > length + width
            else:
                has_lost = isinstance(numbers, Tensor) and numbers.dim() == 2 and bool(numbers[:, 0].max() > length)
            if has_lost:
                self.doubt = "its cache holds fewer tokens than its inputs count, as after eviction before the block"

    def close(self, cache: Any, width: int | None) -> None:
        """A pass over `width` tokens has ended."""
        length = self.length + (width or 0) if cache is None else int(cache.get_seq_length())
        self.seen += length - self.length if width is None else width
        self.length, self.keys = length, _first_keys(cache)
        for module, (key, _) in list(self.held.items()) if self.is_coming else ():
            stored = getattr(_layer_of(cache, module), "keys", None)
            if stored is None or (stored is not key and stored.shape[-2] == key.shape[2]):  # stored in another form
                del self.held[module]
        self.is_coming = False

    def catch_up(self, cache: Any) -> None:
        """Take in what has been done to the cache since then. Only eviction lets its sequence go on."""
        before, keys, length = self.keys, _first_keys(cache), int(cache.get_seq_length())
        if keys is before and length == self.length:
            return
        is_start = keys is None or before is None or torch.equal(keys, before[:, :, : keys.shape[2]].to(keys.device))
        # A sliding or static layer counts the tokens that it has seen, and not the keys that it holds.
        if (
            keys is None
            or before is None
            or is_start
            or not keys.shape[2] == length < self.length
            or _are_starts(keys, before)
        ):
            self.seen += length - self.length
            self.sequence = self.sequence if is_start and length == self.length else object()
        elif len(keys) != len(before):
            self.doubt = "its cache has lost keys and changed its rows, both between the same two passes"
        self.length, self.keys = length, keys

    def hold(self, cache: Any, module: nn.Module, key: Tensor, positions: Where | None) -> None:
        """Only the cache's own tensor is held, which costs no memory until the cache lets go of it."""
        is_own = self.is_coming if cache is None else getattr(_layer_of(cache, module), "keys", None) is key
        if positions is not None and is_own and not getattr(cache, "offloading", False):
            self.held[module] = key, positions
        else:
            self.held.pop(module, None)

    def kept_positions(self, module: nn.Module, kept: Tensor) -> Tensor | None:
        """`[B, count]`: the positions of the keys that eviction has left, if each is just one of the earlier keys."""
        before, where = self.held.get(module, (None, 0))
        if before is None or before.shape[:2] != kept.shape[:2]:
            return None
        positions = each(where, before.shape[2], kept.device).expand(len(kept), -1)
        if before.shape[2] == kept.shape[2] and isinstance(where, Tensor):
            return positions
        (old, order), new = _fingerprints(before).sort(1), _fingerprints(kept)
        index = torch.searchsorted(old, new)
        if (torch.searchsorted(old, new, right=True) != index + 1).any():
            return None
        found = positions.gather(1, order.gather(1, index))
        return found if (found.diff(dim=1) > 0).all() else None


def slides(cache: Any, module: nn.Module) -> bool:
    """Whether the module's part of the cache keeps a window of the latest keys."""
    layer = _layer_of(cache, module)
    if hasattr(layer, "is_sliding"):
        return bool(layer.is_sliding)
    return any(getattr(x, "is_sliding", False) for x in _layers(cache))  # some layers read another's keys


def _layers(cache: Any) -> Any:
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", ())


def _layer_of(cache: Any, module: nn.Module) -> Any:
    layers, index = _layers(cache), getattr(module, "layer_idx", None)
    return layers[index] if isinstance(index, int) and index < len(layers) else None


def _first_keys(cache: Any) -> Tensor | None:
    for layer in _layers(cache):
        if isinstance(keys := getattr(layer, "keys", None), Tensor) and keys.dim() == 4:
            return keys
    return None


def _are_starts(keys: Tensor, before: Tensor) -> bool:
    """Whether each row of `keys` is the start of some row of `before`, as after a crop and a choice of rows."""
    new, old = _fingerprints(keys), _fingerprints(before[:, :, : keys.shape[2]]).to(keys.device)
    return old.shape[1] == new.shape[1] and all((old == row).all(1).any() for row in new)


def _fingerprints(keys: Tensor) -> Tensor:
    """`[B, S]`: a hash of the bits of each position's keys, in all heads."""
    found = keys.new_zeros(keys.shape[0], keys.shape[2], dtype=torch.int64)
    generator = torch.Generator().manual_seed(0)
    for head in keys.detach().unbind(1):
        bits = head.contiguous().view(torch.int16)
        found += (bits * torch.randint(2**40, bits.shape[-1:], generator=generator).to(keys.device)).sum(-1)
    return found
