"""The global attention of Luong, Pham and Manning (2015), for recurrent decoders."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnkern._core.checks import Window
from attnkern._core.interventions import Compose, Counterfactual, check_name
from attnkern._core.stats import AttentionStats
from attnkern.functional import attention, attention_stats, attention_weights, counterfactuals
from attnkern.nn._masks import allowed_keys, check_mask
from attnkern.nn.weight_gradients import on_the_path


class LuongAttention(nn.Module):
    """One head that scores a decoder state `s` against each encoder state `h`, unscaled, and mixes the `h`.

    Args:
        query_dim: the width of `s`.
        memory_dim: the width of `h`; `query_dim` by default. The GPU kernels take up to 1,024.
        score: `"general"` for `sᵀ W h`, where `W` is `weight`, `[query_dim, memory_dim]`; or `"dot"` for `sᵀ h`.
    """

    weight: nn.Parameter | None

    def __init__(
        self,
        query_dim: int,
        memory_dim: int | None = None,
        score: str = "general",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_name("score", score, ("general", "dot"))
        memory_dim = query_dim if memory_dim is None else memory_dim
        if not all(isinstance(width, int) and width > 0 for width in (query_dim, memory_dim)):
            raise ValueError(f"query_dim and memory_dim must be positive ints, not {query_dim!r} and {memory_dim!r}")
        if score == "dot" and query_dim != memory_dim:
            raise ValueError(f"score='dot' needs one width, not {query_dim} and {memory_dim}; use score='general'")
        self.query_dim, self.memory_dim, self.score = query_dim, memory_dim, score
        if score == "general":
            self.weight = nn.Parameter(torch.empty(query_dim, memory_dim, device=device, dtype=dtype))
        else:
            self.register_parameter("weight", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.uniform_(self.weight, -(self.query_dim**-0.5), self.query_dim**-0.5)

    def extra_repr(self) -> str:
        return f"query_dim={self.query_dim}, memory_dim={self.memory_dim}, score={self.score!r}"

    def forward(
        self,
        query: Tensor,
        memory: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        *,
        compose: Compose | None = None,
        counterfactual: str | Counterfactual | None = None,
        window: Window = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The context `[B, T, memory_dim]` and, if `need_weights`, the weights `[B, T, S]`, which its gradient reaches.

        Args:
            query: `[B, T, query_dim]`, or `[B, query_dim]` for one step, whose results then have no `T` axis either.
            memory: `[B, S, memory_dim]`.
            key_padding_mask: `[B, S]`. `True` forbids a position; floats are added to the scores.
        """
        q, h, mask = self._operands(query, memory, key_padding_mask)
        options: dict[str, Any] = {
            "attn_mask": mask,
            "scale": 1.0,
            "window": window,
            "softcap": softcap,
            "sinks": sinks,
        }
        blocks, found = getattr(self, "_attnkern_blocks", None), None  # set by attnkern.intervene and attnkern.record
        if blocks is not None:
            kind = "step" if query.dim() == 2 else "cross"
            found = blocks.attend_in_module(
                self, (q, h, h, options), (compose, counterfactual), 0.0, need_weights, kind
            )
        if found is None:
            options |= {"compose": compose, "counterfactual": counterfactual}
            found = attention(q, h, h, **options), attention_weights(q, h, **options) if need_weights else None
        context, weights = found
        if weights is None:
            return _like(query, context), None
        return on_the_path(_like(query, context), _like(query, weights), memory)

    def counterfactuals(
        self,
        query: Tensor,
        memory: Tensor,
        key_padding_mask: Tensor | None = None,
        *,
        kinds: Sequence[str | Counterfactual | None],
        compose: Compose | None = None,
        window: Window = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """One context for each entry of `kinds`, from shared scores. `None` stands for plain attention."""
        if getattr(getattr(self, "_attnkern_blocks", None), "asked", None) is not None:
            raise RuntimeError(
                "LuongAttention.counterfactuals would ignore the enclosing attnkern.intervene or attnkern.record; "
                "call the module itself there"
            )
        q, h, mask = self._operands(query, memory, key_padding_mask)
        options: dict[str, Any] = {"compose": compose, "window": window, "softcap": softcap, "sinks": sinks}
        contexts = counterfactuals(q, h, h, mask, kinds=kinds, scale=1.0, **options)
        return tuple(_like(query, context) for context in contexts)

    def attention_stats(
        self, query: Tensor, memory: Tensor, key_padding_mask: Tensor | None = None, **options: Any
    ) -> AttentionStats:
        """`attnkern.attention_stats` with these `options`, for this module's one head: `H` is 1."""
        q, h, mask = self._operands(query, memory, key_padding_mask)
        return attention_stats(q, h, mask, scale=1.0, **options)

    def _operands(self, query: Tensor, memory: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        if (
            query.dim() not in (2, 3)
            or memory.dim() != 3
            or (query.shape[0], query.shape[-1], memory.shape[2]) != (memory.shape[0], self.query_dim, self.memory_dim)
        ):
            raise ValueError(
                f"query must be [B, T, {self.query_dim}] or [B, {self.query_dim}], and memory "
                f"[B, S, {self.memory_dim}]; got {list(query.shape)} and {list(memory.shape)}"
            )
        if padding is not None:
            check_mask("key_padding_mask", padding, [(memory.shape[0], memory.shape[1])])
            padding = allowed_keys(padding)[:, None, None]
        if self.weight is not None:
            query = query @ self.weight  # (sᵀ W) h: a step then projects one state, not the whole source
        return query[:, None, None] if query.dim() == 2 else query[:, None], memory[:, None], padding


def _like(query: Tensor, x: Tensor) -> Tensor:
    """Drop the head axis of `x`, and the step axis too if `query` has none."""
    return x.squeeze((1, 2) if query.dim() == 2 else (1,))
