"""The output layer, in bounded memory."""

import abc
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from attnkern._core.errors import InputError
from attnkern._decoding.products import linear_into
from attnkern._decoding.seq2seq.network import Network
from attnkern._decoding.transfer import download, upload

_MOST_LOGITS = 2**25
_MOST_CPU_ROWS = 256  # enough for a product at full speed, and a small vocabulary's logits then stay in cache
_CACHED_LOGITS = 2**18


def logit_rows(vocabulary: int, device: torch.device) -> int:
    """How many rows of logits to compute at a time."""
    rows = max(1, _MOST_LOGITS // vocabulary)
    return min(rows, _MOST_CPU_ROWS) if device.type == "cpu" else rows


class TokenChooser(abc.ABC):
    """Picks tokens from the logits that a subclass gives."""

    def __init__(self, vocabulary: int, never: Sequence[int], device: torch.device) -> None:
        self.device = device
        self.vocabulary = vocabulary
        self._never = upload(never, device, torch.int64)

    @abc.abstractmethod
    def logits(self, states: Tensor) -> Tensor:
        """`[P, vocabulary]`, which the caller may overwrite."""

    def ban(self, logits: Tensor, banned: Sequence[Sequence[int]]) -> Tensor:
        """In place: -inf for the tokens that never win, and for those in each row's list."""
        if pairs := [(row, token) for row, bans in enumerate(banned) for token in bans]:
            rows, columns = upload(pairs, self.device).T
            logits[rows, columns] = logits.new_full((), -torch.inf)  # a number would be copied, with a wait
        return logits.index_fill_(1, self._never, -torch.inf)

    def choose(
        self, states: Tensor, banned: Sequence[Sequence[int]], tokens: Sequence[int] | None = None
    ) -> tuple[list[int], list[float]]:
        """For each row, the best token that is not in its list of `banned`, the lowest on a tie; and the
        log-probability of its entry in `tokens`, or else of that winner, among the tokens that are not banned."""
        size = logit_rows(self.vocabulary, self.device)
        results: list[Tensor] = []
        for start in range(0, len(states), size):
            part = slice(start, start + size)
            logits = self.ban(self.logits(states[part]), banned[part])
            best = argmax(logits)
            top = logits.gather(1, best[:, None])
            wanted = best if tokens is None else upload(tokens[part], self.device)
            results += [top, best, _logprobs(logits, top, wanted)]
        results = download(results)
        tops, winners, logprobs = (torch.cat(results[column::3]) for column in range(3))
        if not tops.isfinite().all():  # a NaN counts as the largest
            raise InputError(
                f"the model gave no token a finite score in {str(tops.dtype).removeprefix('torch.')}. "
                "Use `dtype` float32; if this is float32, its weights or its bans are at fault."
            )
        return winners.tolist(), logprobs.tolist()


class OutputLayer(TokenChooser):
    def __init__(self, network: Network, never: Sequence[int]) -> None:
        self._final = network.decoder.final
        self._weight = network.output_weight
        self._bias = network.output_bias
        super().__init__(len(self._weight), never, self._weight.device)
        # Kept between calls: a fresh buffer of this size would be paid for again in page faults.
        self._buffer = self._weight.new_empty(0, len(self._weight))

    def logits(self, states: Tensor) -> Tensor:
        """`[P, vocabulary]` from the last layer's `[P, width]`. The next call overwrites it."""
        if states.requires_grad and torch.is_grad_enabled():
            return F.linear(self._final(states), self._weight, self._bias)
        if len(states) > len(self._buffer):
            self._buffer = self._weight.new_empty(len(states), len(self._weight))
        logits = linear_into(self._buffer[: len(states)], self._final(states), self._weight)
        return logits if self._bias is None else logits.add_(self._bias)


def _logprobs(logits: Tensor, top: Tensor, tokens: Tensor) -> Tensor:
    """`[P]`, given each row's largest logit. It works in place, where `log_softmax` would allocate as much again."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    lead = logits.gather(1, tokens[:, None]).to(wide) - top
    size = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    blocks = zip(logits.split(size), top.split(size), strict=True)
    return lead[:, 0] - torch.cat([rows.to(wide).sub_(row_max).exp_().sum(1) for rows, row_max in blocks]).log()


def argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32:
        return torch.from_numpy(logits.numpy().argmax(1))  # vectorised, which torch's is not
    return logits.argmax(1)
