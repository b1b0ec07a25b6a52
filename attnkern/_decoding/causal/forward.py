"""A decoder-only model's forward pass on any set of tokens, from any sentences and positions.

Each token is a row of the batch, with its own position. So the model spends nothing on padding, and only attention,
which the caller supplies, knows which tokens belong together.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attnkern._decoding.layers import decoder_of
from attnkern._decoding.output import TokenChooser
from attnkern._decoding.products import use_projections
from attnkern._decoding.twins import configs
from attnkern._models.hf.attention import AttentionCall, routed

# Takes the number of the call within the pass, and a call whose tensors are [N, heads, 1, D]. Gives [N, heads, Dv].
PackedAttend = Callable[[int, AttentionCall], Tensor]


class PositionRule:
    """Stands in for a mask. It holds the model's own rule of which positions a position may see."""

    def __init__(self, mask_function: Any = masking_utils.causal_mask_function, use_vmap: bool = False, **_: Any):
        if use_vmap:
            raise NotImplementedError("its mask depends on more than positions")
        self._function = mask_function

    def allowed(self, positions: Tensor, keys: int) -> Tensor:
        """Bool `[B, 1, T, keys]`, for queries at `positions` `[B, T]` and keys at 0, 1 and so on."""
        zero, columns = positions.new_zeros(1, 1, 1, 1), torch.arange(keys, device=positions.device)
        rows = positions[:, None, :, None]
        return self._function(zero, zero, rows, columns[None, None, None]) & (columns <= rows)


_CAUSAL = PositionRule()


def rule_of(call: AttentionCall) -> PositionRule:
    if call.bias is not None or not isinstance(call.mask, PositionRule | None):
        raise NotImplementedError("it adds a term of its own to the scores")
    return call.mask or _CAUSAL


class PackedModel(TokenChooser):
    """The layers and the output layer of a model, to be run apart. It is given a twin, since it changes the model."""

    def __init__(self, model: Any, vocabulary: int, never: Sequence[int]) -> None:
        super().__init__(vocabulary, never, model.device)
        self._model, self._configs = use_projections(model), configs(model)
        self._decoder = decoder_of(model)
        self._output_class: Any = None

    def states(self, ids: Tensor, positions: Tensor, attend: PackedAttend) -> Tensor:
        """The last layer's output `[N, width]`, for tokens `[N]` at `positions` `[N]`."""
        numbers = itertools.count()
        with routed(self._configs, lambda call: attend(next(numbers), call)[:, :, None], PositionRule):
            output = self._decoder(
                input_ids=ids[:, None],
                position_ids=positions[:, None],
                attention_mask=torch.ones_like(ids[:, None]),
                use_cache=False,
            )
        self._output_class = type(output)
        return output.last_hidden_state[:, 0]

    def logits(self, states: Tensor) -> Tensor:
        """Through the model's forward pass with its layers skipped, since some families scale or cap their logits."""
        self._decoder.forward = lambda *_, **__: self._output_class(last_hidden_state=states[:, None])
        try:
            ids = states.new_zeros(len(states), 1, dtype=torch.int64)
            return self._model(input_ids=ids, use_cache=False).logits[:, 0]
        finally:
            del self._decoder.forward
