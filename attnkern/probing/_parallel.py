"""The counterfactual pass: each step tested alone, and all steps at once.

A changed step attends to the original keys and values of the steps before it, and to its own changed key and value.
Self-attention is therefore given both sets, one after the other, under this mask:

                original    changed
    step 0      0 0 0       1 0 0
    step 1      1 0 0       0 1 0
    step 2      1 1 0       0 0 1
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnkern._interventions import Counterfactual
from attnkern.functional import counterfactuals
from attnkern.hf._network import Attention, Stack
from attnkern.hf._packing import Packing, by_head, length_mask
from attnkern.hf._translate import Trace


def changed_states(
    stack: Stack,
    traces: Sequence[Trace],
    tested: Tensor,
    kinds: Sequence[Counterfactual],
    layers: Collection[int],
    backend: str,
) -> list[Tensor]:
    """For each kind, the last layer's output `[P, width]` at the P true entries of `tested` `[B, T]`, in order."""
    packing = Packing(tested)
    steps, first = tested.shape[1], min(layers)
    source_mask = length_mask([len(trace.source) for trace in traces], tested.device)[:, None, None]
    same = torch.eye(steps, dtype=torch.bool, device=tested.device)
    own_mask = torch.cat([torch.ones_like(same).tril(-1), same], 1)
    bias = stack.bias(0, steps)
    own_bias = None if bias is None else torch.cat([bias, bias], -1)

    def attend(
        block: Attention,
        normed: Tensor,
        cache: Tensor,  # [B, keys, 2, inner]
        mask: Tensor,
        bias: Tensor | None,
        changes: Sequence[Counterfactual | None],
    ) -> list[Tensor]:
        q, k, v = (by_head(part, block.heads) for part in (packing.pad(block.query(normed)), *cache.unbind(2)))
        outputs = counterfactuals(q, k, v, mask, kinds=changes, scale=block.scale, bias=bias, backend=backend)
        return [packing.pack(mixed) for mixed in outputs]

    def source_cache(index: int) -> Tensor:
        return pad_sequence([trace.cross[:, index - first] for trace in traces], batch_first=True)

    # Up to here nothing has changed, so all kinds share their queries and scores.
    layer = stack.layers[first]
    assert layer.cross is not None
    x = packing.pack(pad_sequence([trace.entry for trace in traces], batch_first=True))
    outputs = attend(layer.cross, layer.cross.before(x), source_cache(first), source_mask, None, kinds)
    states = [layer.feed_forward(layer.cross.finish(x, mixed)) for mixed in outputs]

    for index, layer in enumerate(stack.layers[first + 1 :], first + 1):
        own, cross = layer.own, layer.cross
        assert cross is not None
        original = pad_sequence([trace.own[:, index - first - 1] for trace in traces], batch_first=True)
        both = torch.cat([original, original], 1)
        source = source_cache(index)
        for slot, kind in enumerate(kinds):
            x = states[slot]
            normed = own.before(x)
            packing.pad(own.key(normed), into=both[:, steps:, 0])
            packing.pad(own.value(normed), into=both[:, steps:, 1])
            x = own.finish(x, *attend(own, normed, both, own_mask, own_bias, [None]))
            change = kind if index in layers else None
            x = cross.finish(x, *attend(cross, cross.before(x), source, source_mask, None, [change]))
            states[slot] = layer.feed_forward(x)
    return states
