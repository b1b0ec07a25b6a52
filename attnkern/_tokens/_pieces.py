"""The text that each token adds, found by decoding. So it needs no offsets, and serves any tokenizer and any ids."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

_UNFINISHED = "\ufffd"  # what a decoder writes for the bytes of a character that are not all there
_LONGEST_WAIT = 64  # tokens. Bytes that have made no character by then never will.

Range = tuple[int, int]


class Decoded(NamedTuple):
    pieces: list[str]
    ranges: list[Range | None]  # the characters that each token has a part in; `None` for a special token

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class TokenReader:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        if not hasattr(tokenizer, "all_special_ids"):
            raise TypeError(f"tokenizer must be a transformers tokenizer or processor, not {type(tokenizer).__name__}")
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {*tokenizer.all_special_ids, *(index for index, token in added.items() if token.special)}
        # These two stand for text, unless they have a second job, as GPT-2's one special token has.
        stand_ins = {tokenizer.unk_token_id, getattr(tokenizer, "mask_token_id", None)}
        self.special = special - (stand_ins - {tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id})
        self._end = max(len(tokenizer), max(added, default=0) + 1)
        self._known: dict[tuple[int, ...], str] = {}

    def decode(self, ids: Sequence[int]) -> Decoded:
        """Each token is decoded behind the one before it, since its spaces and its bytes depend on that.

        An id outside the vocabulary, such as a label of -100, counts as special.
        """
        pieces: list[str] = []
        ranges: list[Range | None] = []
        context: list[int] = []  # whole characters, which end in one that is no space
        recent: list[int] = []  # the tokens since
        length = taken = 0  # how much has been handed out: of the whole text, and of these tokens' text
        has_text = [0 <= token < self._end and token not in self.special for token in ids]
        for place, token in enumerate(ids):
            if not has_text[place]:
                pieces.append("")
                ranges.append(None)
                continue
            recent.append(token)
            text = self._text_of(*context, *recent)
            gives_up = len(recent) >= _LONGEST_WAIT or place + 1 == len(ids) or not has_text[place + 1]
            finished = text if gives_up else text.rstrip(_UNFINISHED)
            piece, waits = finished[taken:], len(finished) < len(text)
            pieces.append(piece)
            ranges.append((length, length + len(piece) + (waits or not (piece or gives_up))))
            length, taken = length + len(piece), taken + len(piece)
            if not waits and (piece[-1:].strip() or len(recent) >= _LONGEST_WAIT):
                context, recent = recent, []
                taken = len(self._text_of(*context))
        return Decoded(pieces, ranges)

    def _text_of(self, *ids: int) -> str:
        if ids not in self._known:
            self._known[ids] = self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
        return self._known[ids]


def token_pieces(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Joined, they are the decoded text. A special token adds `""`, and so do the first bytes of a character."""
    return TokenReader(tokenizer).decode(ids).pieces


def rows_of(ids: Any, field: str = "input_ids") -> list[list[int]]:
    """`ids` is `[T]`, `[B, T]`, or a batch with that field. The padding that a batch's mask shows becomes -1."""
    mask = None
    if isinstance(ids, Mapping):
        if field not in ids:
            raise ValueError(f"the batch has no {field}, only {', '.join(ids)}")
        ids, mask = ids[field], ids.get("attention_mask") if field == "input_ids" else None
    try:
        rows = torch.atleast_2d(torch.as_tensor(ids, device="cpu"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"ids must be token ids, [T] or [B, T] with rows padded to one length: {error}") from None
    if rows.dim() != 2 or (rows.numel() > 0 and (rows.is_floating_point() or rows.dtype == torch.bool)):
        raise ValueError(f"ids must be integers, [T] or [B, T], not {rows.dtype} {list(rows.shape)}")
    if mask is not None:
        rows = rows.long().masked_fill(torch.as_tensor(mask, device="cpu") == 0, -1)
    return rows.tolist()
