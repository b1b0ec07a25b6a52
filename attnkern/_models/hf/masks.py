"""Masks, from transformers' description of them to the kernels' arguments.

`build` runs once a stack and `read` once an attention. What travels between them is one of:

    CompactMask     padding, the causal rule, a window and packed sentences, with no `[T, S]` tensor
    a 4-D tensor    the whole truth, as for eager attention; a user's own 4-D mask is of this kind
    None            no padding; causal if the module is

In a model that is not patched, `read` meets the masks of its own attention function too.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention
from transformers import masking_utils

from attnkern._core.tuples import replaced
from attnkern._models.edits import check
from attnkern._models.hf import families
from attnkern._models.hf.mask_rules import VisibleKeys, recognise
from attnkern._models.positions import ForwardPass


class CompactMask(NamedTuple):
    """The fields are the kernels' arguments of these names."""

    attn_mask: Tensor | None = None  # bool [B, 1, 1, S] for padding; `read` may put any mask here
    is_causal: bool = False
    causal_align: str = "bottom_right"
    window: tuple[int | None, int | None] | None = None
    first_keys: Tensor | None = None  # [B, T]: where each query's sentence starts

    # `generate` builds the mask for a static cache, and the model then asks for it again. Transformers hands it on to
    # `build` if it is neither 2-D nor a 4-D tensor, and reads its length on the way.
    @property
    def ndim(self) -> int:
        return 4

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, 1, 1, 1) if self.attn_mask is None else self.attn_mask.shape


def build(**request: Any) -> CompactMask | Tensor | None:
    config, padding = request.get("config"), request.get("attention_mask")
    families.check_config(config)
    if isinstance(padding, CompactMask):
        return padding
    if not families.is_tested(config):
        # Such a model may slice its mask or add to it, so it gets the very mask of its eager attention.
        return masking_utils.eager_mask(**request)
    if padding is not None and padding.dim() != 2:
        raise ValueError(f"attention_mask must be [B, S] or 4-D, not {list(padding.shape)}")

    rule = recognise(request.get("mask_function", masking_utils.causal_mask_function))
    seqlen_q, seqlen_k, first_key = request["q_length"], request["kv_length"], request.get("kv_offset", 0)
    mask = None if rule is None else _place(rule, request.get("q_offset", 0) - first_key, seqlen_q, seqlen_k)
    if mask is None:
        never_skipped = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return masking_utils.sdpa_mask(**{**request, **never_skipped})
    if padding is None:
        return mask
    if padding.shape[1] < first_key + seqlen_k:
        padding = F.pad(padding, (0, first_key + seqlen_k - padding.shape[1]))
    return replaced(mask, attn_mask=padding[:, None, None, first_key : first_key + seqlen_k].bool())


def _place(rule: VisibleKeys, shift: int | Tensor, seqlen_q: int, seqlen_k: int) -> CompactMask | None:
    """`rule` for a call whose first query is its key number `shift`, or None if the kernels have no words for that."""
    left, right, sentences = rule
    if left is None and right is None and sentences is None:
        return CompactMask()
    if isinstance(shift, Tensor):  # a static cache counts its tokens on the device
        if seqlen_q == 1 or torch.compiler.is_compiling():  # one row of a dense mask is cheaper than a wait
            return None
        shift = int(shift)
    if sentences is not None and (right != 0 or shift != 0 or seqlen_q != seqlen_k):
        return None
    first_keys = None if sentences is None else _first_keys(sentences)
    if shift + seqlen_q == seqlen_k:
        if seqlen_q == 1 and (left is None or left >= shift):  # a lone query is the last one, and sees every key
            return CompactMask()
        window = None if left is None and right in (0, None) else (left, right)
        return CompactMask(None, right == 0, "bottom_right", window, first_keys)
    # A static cache has unwritten keys after the last query. Counted from the top left, the window moves by `shift`.
    if seqlen_q == 1 or shift < 0 or (left is not None and left < shift):
        return None
    window = (None if left is None else left - shift, None if right is None else right + shift)
    return CompactMask(None, False, "top_left", window, first_keys)


def read(mask: Any, is_causal: bool, query: Tensor, key: Tensor, name: str, window: int | None) -> CompactMask:
    """What `mask` means to the attention function `name`. `is_causal` and `window` are what its module says."""
    if isinstance(mask, CompactMask):
        return mask
    seqlen_q, seqlen_k = query.shape[2], key.shape[2]
    if "flash" in name and (mask is None or mask.dim() == 2):
        sides = None if window is None else (window - 1, window - 1)
        if mask is None or mask.shape[1] == seqlen_k:
            return CompactMask(None if mask is None else mask[:, None, None].bool(), is_causal, window=sides)
        written = mask.shape[1]  # a static cache has more keys
        found = _place(VisibleKeys(sides and sides[0], 0), written - seqlen_q, seqlen_q, seqlen_k)
        padding = F.pad(mask.bool(), (0, seqlen_k - written))[:, None, None]
        if found is not None:
            return replaced(found, attn_mask=padding)
        behind = torch.arange(written - seqlen_q, written, device=key.device)[:, None] - torch.arange(
            seqlen_k, device=key.device
        )
        return CompactMask(padding & (behind >= 0) & (behind < (window or seqlen_k)))
    if mask is None:  # eager attention then masks nothing, and SDPA counts from the first key
        return CompactMask(
            None, is_causal and seqlen_q > 1 and name != "eager", "top_left" if name == "sdpa" else "bottom_right"
        )
    if isinstance(mask, flex_attention.BlockMask):
        return CompactMask(flex_attention.create_mask(mask.mask_mod, len(query), 1, seqlen_q, seqlen_k, key.device))
    if mask.dtype != torch.bool and not mask.is_floating_point():
        check(((mask == 0) | (mask == 1)).all(), "an integer attention_mask must hold only 0 and 1")
        mask = mask.bool()
    return CompactMask(mask)


def keep_apart(mask: CompactMask, query: Tensor, key: Tensor, keywords: dict[str, Any]) -> CompactMask:
    """`mask`, with each of the sequences that `DataCollatorWithFlattening` has packed into a row kept to itself.

    Transformers finds them too, but only without a cache, and not in all families.
    """
    sentences = _sentences(query, key, keywords)
    if mask.is_causal:
        first_keys = _first_keys(sentences)
        return replaced(mask, first_keys=first_keys if mask.first_keys is None else first_keys.maximum(mask.first_keys))
    together, given = sentences[:, None, :, None] == sentences[:, None, None, :], mask.attn_mask
    if given is not None:
        together = given & together if given.dtype == torch.bool else torch.where(together, given, -torch.inf)
    return replaced(mask, attn_mask=together)


def _sentences(query: Tensor, key: Tensor, keywords: dict[str, Any]) -> Tensor:
    """`[B, T]`: the number of each token's sentence."""
    batch, rows = query.shape[0], query.shape[2]
    ends, numbers = keywords.get("cu_seq_lens_q"), keywords.get("seq_idx")
    if key.shape[2] != rows:
        raise ValueError(
            f"packed sequences need a key for each query, not {key.shape[2]} for {rows}: "
            "cu_seq_lens_q and seq_idx go with no filled or static cache, and with no cross-attention"
        )
    if ends is not None:
        ends = torch.as_tensor(ends)
        fits = ends[-1] <= rows if batch == 1 else ends[-1] == batch * rows  # one row may end in padding
        check(fits & (ends[0] == 0), "cu_seq_lens_q must run from 0 to the number of tokens in the batch")
        if (key_ends := keywords.get("cu_seq_lens_k")) is not None:
            key_ends = torch.as_tensor(key_ends, device=ends.device)
            same = (key_ends == ends).all() if key_ends.shape == ends.shape else torch.tensor(False)
            check(same, "cu_seq_lens_k must equal cu_seq_lens_q")
        tokens = torch.arange(batch * rows, device=query.device).view(batch, rows)
        numbers = torch.bucketize(tokens, ends.to(query.device, non_blocking=ends.is_cpu), right=True)
    if numbers is None or numbers.shape != (batch, rows):
        raise ValueError(f"seq_idx must number the sequence of each token, as [{batch}, {rows}]")
    return numbers


def _first_keys(sentences: Tensor) -> Tensor:
    """The column at which each token's sentence starts."""
    columns = torch.arange(sentences.shape[1], device=sentences.device)
    return (columns * (sentences != sentences.roll(1, 1))).cummax(1).values


def check_apart(options: dict[str, Any], forward_pass: ForwardPass | None, name: str) -> None:
    """A block leaves a model's own attention as it is, so it refuses packed sequences which that would mix."""
    if forward_pass is None or forward_pass.seam is None or "flash" in name:
        return
    (row, column), mask = forward_pass.seam, options["attn_mask"]
    if mask is not None and mask.dim() == 4 and mask.shape[2] > 1:
        entry = mask[row % len(mask), 0, column, column - 1]
        if not entry if mask.dtype == torch.bool else entry < 0:
            forward_pass.seam = None
            return
    raise ValueError(
        f"the batch holds packed sequences, which this model's {name!r} attention lets attend to each other; "
        "call attnkern.patch(model), which keeps them apart"
    )
