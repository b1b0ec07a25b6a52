"""Work out the `Tokens` of a Hugging Face model's attention call, from the pass that it is in."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from attnkern._models import checkpoints, sites
from attnkern._models.hf import families
from attnkern._models.hf.caches import slides
from attnkern._models.hf.sites import head_count
from attnkern._models.positions import ForwardPass, Tokens, each


class Locator:
    """Finds the tokens and the heads of one attention module's calls."""

    def __init__(self, place: sites.Placement, line: list[nn.Module], stack: Any, follower: Any, turns: int) -> None:
        self.site, self.turns = place.site, turns  # how many layers share the module
        self.depth = len(line)  # of two blocks, the one that was given more of the model knows better
        self.is_tested = families.is_tested(getattr(place.module, "config", None))
        self.stack = follower  # of the stack that runs the module, if the block was given that
        self.adapter: Any = next((x for x in line if is_adapter(x) and _learns_a_prompt(x)), None)
        # Qwen2.5-VL sorts an image's patches by window, also for the layers that attend to them all.
        self.is_shuffled = place.site == "encoder" and hasattr(stack, "fullatt_block_indexes")
        self.heads, self.rank, self.ranks = head_count(place.module), 0, 1
        for weight in (
            place.module.parameters() if torch.distributed.is_available() and torch.distributed.is_initialized() else ()
        ):
            if (mesh := getattr(weight, "device_mesh", None)) is not None:
                axis = mesh.mesh_dim_names.index("tp") if "tp" in (mesh.mesh_dim_names or ()) else mesh.ndim - 1
                self.rank, self.ranks = mesh.get_local_rank(axis), mesh.size(axis)

    def share(self, count: int) -> tuple[range, int]:
        """Which of the layer's heads a call with `count` heads holds, and how many the layer has."""
        if self.ranks == 1 or count == self.heads:
            return range(count), count
        if count * self.ranks != self.heads:
            raise NotImplementedError(
                f"under tensor parallelism this rank of {self.ranks} holds {count} of {self.heads} heads, so their "
                "numbers cannot be told; choose a number of ranks that divides the heads"
            )
        return range(self.rank * count, (self.rank + 1) * count), count * self.ranks

    def asks_for_weights(self) -> bool:
        current = None if self.stack is None else self.stack.current()
        return current is not None and current.asks_for_weights

    def locate(self, module: nn.Module, query: Tensor, key: Tensor) -> Tokens:
        current = None if self.stack is None else self.stack.current()
        if current is None or torch.compiler.is_compiling():
            return self._tokens(module, current, query, key, False)
        turn = current.calls[self] = current.calls.get(self, 0) + 1
        again = turn > self.turns
        shape = (self.site, query.shape, key.shape, again)
        tokens = current.located.get(shape)
        if tokens is None:
            tokens = self._tokens(module, current, query, key, again)
            if tokens.unknown is None:  # so not where keys were evicted, which each layer does in its own way
                current.located[shape] = tokens
        # In case some keys are evicted. Beam search replaces them at each step, so holding them would double the cache.
        if (
            current.cached is not None
            and self.site == "decoder"
            and not getattr(current.generation, "has_beams", False)
        ):
            current.cached.hold(current.cache, module, key, tokens.keys)
        return tokens

    def _tokens(
        self, module: nn.Module, current: ForwardPass | None, query: Tensor, key: Tensor, again: bool
    ) -> Tokens:
        batch, _, seqlen_q, _ = query.shape
        seqlen_k, (skipped_q, skipped_k) = key.shape[2], self._virtual_tokens()
        first, cache = (0, None) if current is None else (current.first, current.cache)
        is_self = self.site != "cross" and (self.site != "encoder" or seqlen_q == seqlen_k)
        prompt: Any = None if current is None else current.prompt
        if self.site == "encoder" or (
            prompt is None and isinstance(first, int) and (first == 0 or not torch.compiler.is_compiling())
        ):
            prompt = first + seqlen_q
        if prompt is not None and (current is None or current.generation is None or self.site == "encoder"):
            prompt = prompt - skipped_q
        prompts = prompt, prompt if is_self else seqlen_k - skipped_k
        found = Tokens(
            batch,
            seqlen_q,
            seqlen_k,
            None,
            None,
            seqlen_k,
            is_self,
            prompts,
            1 if current is None else current.repeats,
            current,
        )
        if reason := self._doubt(current, batch, seqlen_q, seqlen_k, again):
            found.unknown = _unknown(module, reason)
            return found

        end, device = first + seqlen_q, query.device
        found.queries = (
            first - skipped_q if isinstance(first, int) else each(-skipped_q, seqlen_q, device) + first.to(device)
        )
        if self.site == "cross" or (self.site == "encoder" and (is_self or cache is None)):
            found.keys = -skipped_k
        elif isinstance(
            end, Tensor
        ):  # a static cache: it hands over the latest keys, and then those that are unwritten
            found.keys = each(-skipped_k, seqlen_k, device) + (end - seqlen_k).clamp(min=0).to(device)
            found.written = end.clamp(max=seqlen_k)
        elif seqlen_k == end or (seqlen_k > end and getattr(cache, "is_compileable", False)):
            found.keys, found.written = -skipped_k, end
        elif seqlen_q + min(first, 1) <= seqlen_k < end and slides(cache, module):
            found.keys = end - seqlen_k - skipped_k
        elif seqlen_q <= seqlen_k < end and current is not None and current.cached is not None:
            kept = current.cached.kept_positions(module, key[:, :, : seqlen_k - seqlen_q])
            new = each(found.queries, seqlen_q, device)
            found.keys = None if kept is None else torch.cat([kept, new.expand(len(kept), -1)], 1)
            found.unknown = _unknown(
                module, "its cache has evicted keys, and which it kept differs by head or was not seen"
            )
        else:
            found.queries = None
            found.unknown = _unknown(module, f"it has {seqlen_k} keys for {seqlen_q} new tokens and a cache of {first}")
        if current is not None and current.guided is not None and found.queries is not None:
            _follow_the_main_pass(found, current.guided, end - skipped_q, device)
        return found

    def _doubt(self, current: ForwardPass | None, batch: int, seqlen_q: int, seqlen_k: int, again: bool) -> str | None:
        """Why the call's positions cannot be told, if they cannot."""
        if self.is_shuffled:
            return "its model reorders the patches by window"
        if current is None:  # a checkpoint reruns a layer without its stack, and never with a cache
            is_rerun = not torch.compiler.is_compiling() and checkpoints.running_node() is not None
            if (self.site == "cross" and not is_rerun) or (self.site == "decoder" and seqlen_k != seqlen_q):
                return "it ran with a cache or an encoder, outside the model that was passed to the block"
        elif current.cached is not None and current.cached.doubt:
            return current.cached.doubt
        elif current.batch is not None and batch > current.batch and current.width is None:
            return f"it has {batch} rows, such as windows, for a batch of {current.batch}"
        elif current.width is not None and current.width != seqlen_q:
            return f"it has {seqlen_q} queries for {current.width} tokens, so its model adds or merges some"
        elif again and current.width is None:
            return "it attends more than once in one forward pass, as to one window or image at a time"
        if self.adapter is not None and self.site != "encoder" and self._virtual_tokens() == (-1, -1):
            return "its adapter adds virtual tokens in some passes only"
        return None

    def _virtual_tokens(self) -> tuple[int, int]:
        """How many of them PEFT has put before the user's queries, and before the user's keys."""
        if self.adapter is None or not self.adapter.has_active_enabled_adapter:
            return 0, 0
        config = self.adapter.active_peft_config
        count = config.num_virtual_tokens if config.is_prompt_learning else 0
        if count == 0 or config.task_type != "SEQ_2_SEQ_LM":
            return count, count
        if config.peft_type in ("PREFIX_TUNING", "CARTRIDGE"):  # in the decoder's cache
            return {"encoder": (0, 0), "decoder": (count, count), "cross": (count, 0)}[self.site]
        if (
            self.site != "encoder"
            and config.peft_type not in ("PROMPT_TUNING", "P_TUNING")
            and config.num_transformer_submodules == 2
        ):
            return -1, -1
        return {"encoder": (count, count), "decoder": (0, 0), "cross": (0, count)}[self.site]


def _follow_the_main_pass(tokens: Tokens, guided: tuple[int, int], end: Any, device: torch.device) -> None:
    """A guidance pass has another prompt, whose tokens are not the user's, and then the same generated tokens."""
    start, main_end = guided

    def moved(where: Any, count: int) -> Tensor:
        positions = each(where, count, device) + (main_end - end)
        return positions.masked_fill(positions < start, -1)

    tokens.queries = moved(tokens.queries, tokens.seqlen_q)
    if tokens.is_self_attention and tokens.keys is not None:
        tokens.keys = moved(tokens.keys, tokens.seqlen_k)


def _unknown(module: nn.Module, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"attnkern cannot tell which positions a {type(module).__name__} attends from and to: {reason}; "
        "pass the whole model to the block and call that, with use_cache=False if it keeps a cache of its own"
    )


def is_adapter(module: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel)


def _learns_a_prompt(adapter: Any) -> bool:
    return any(config.is_prompt_learning for config in adapter.peft_config.values())
