"""The output layer, in bounded memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern._errors import InputError
from attnkern.hf._network import Network

_MOST_LOGITS = 2**25


class OutputLayer:
    def __init__(self, network: Network, never: Sequence[int]) -> None:
        self._final = network.decoder.final
        self._weight = network.output_weight
        self._bias = network.output_bias
        self._never = torch.tensor(never, dtype=torch.int64, device=self._weight.device)
        # Kept between calls: a fresh buffer of this size would be paid for again in page faults.
        self._buffer = self._weight.new_empty(0, len(self._weight))

    def logits(self, states: Tensor) -> Tensor:
        """`[P, vocabulary]` from the last layer's `[P, width]`. The next call overwrites it."""
        if len(states) > len(self._buffer):
            self._buffer = self._weight.new_empty(len(states), len(self._weight))
        logits = torch.mm(self._final(states), self._weight.T, out=self._buffer[: len(states)])
        return logits if self._bias is None else logits.add_(self._bias)

    def winners(self, states: Tensor, banned: Sequence[Sequence[int]]) -> list[int]:
        """For each row, the best token that is not in its list of `banned`; the lowest on a tie."""
        size = max(1, _MOST_LOGITS // len(self._weight))
        winners: list[int] = []
        for start in range(0, len(states), size):
            logits = self.logits(states[start : start + size]).index_fill_(1, self._never, -torch.inf)
            if pairs := [(row, token) for row, tokens in enumerate(banned[start : start + size]) for token in tokens]:
                rows, tokens = torch.tensor(pairs, device=logits.device).T
                logits[rows, tokens] = -torch.inf
            best = argmax(logits)
            if not logits.gather(1, best[:, None]).isfinite().all():  # a NaN counts as the largest
                raise InputError(
                    f"the model gave no token a finite score in {str(logits.dtype).removeprefix('torch.')}. "
                    "Use --dtype float32; if this is float32, its weights or its bans are at fault."
                )
            winners += best.tolist()
        return winners


def argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32:
        return torch.from_numpy(logits.numpy().argmax(1))  # vectorised, which torch's is not
    return logits.argmax(1)
