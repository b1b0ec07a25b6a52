"""What the probe needs of a model that attends to the source once at each step."""

import abc
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


class Translator(nn.Module, abc.ABC):
    """Subclass this to probe a model of your own.

    The probe does the attention: at each step, `context = softmax(query · keys) · values`, unscaled, over the source
    without its padding. Only the original context is ever passed to `advance`, so each step is tested alone.

    Attributes:
        source_vocabulary: the name of each source token, by id.
        target_vocabulary: likewise. `predict` gives one logit for each.
        start: the target id that decoding starts from.
        end: the target id that ends a translation.
        unknown: the target id that stands for any unknown word, if there is one. It counts as a content word.
        banned: target ids that never win, such as padding.
        source_lang: the default for `probe`'s argument of that name.
        target_lang: likewise.
    """

    source_vocabulary: Sequence[str]
    target_vocabulary: Sequence[str]
    start: int
    end: int
    unknown: int | None = None
    banned: Sequence[int] = ()
    source_lang: str | None = None
    target_lang: str | None = None

    @abc.abstractmethod
    def source_ids(self, text: str) -> list[int]:
        """All that the encoder reads for a sentence."""

    def target_ids(self, text: str) -> list[int]:
        """A reference's ids, without `start` and `end`. Needed only to force a reference."""
        raise NotImplementedError(f"to force a reference, {type(self).__name__} must define target_ids(text)")

    def join(self, tokens: Sequence[str]) -> str:
        """The text of some target tokens. Words are found in it, so subwords must be joined here."""
        return " ".join(tokens)

    @abc.abstractmethod
    def encode(self, source: Tensor, padding: Tensor) -> tuple[Tensor, Tensor, Any]:
        """The keys `[B, S, D]`, the values `[B, S, V]`, and the decoder's first state, which may be anything.

        Args:
            source: ids `[B, S]`, padded on the right with 0.
            padding: `[B, S]`, true at the padding, which must not change a sentence's result.
        """

    @abc.abstractmethod
    def advance(self, tokens: Tensor, context: Tensor, state: Any) -> tuple[Tensor, Tensor, Any]:
        """A step up to its attention: the query `[B, D]`, whatever `predict` needs as `[B, H]`, and the next state.

        Args:
            tokens: `[B]`, the latest token of each translation.
            context: `[B, V]`, that of the step before, for input feeding. Zeros at the first step.
            state: from `encode` or from the step before.
        """

    @abc.abstractmethod
    def predict(self, hidden: Tensor, context: Tensor) -> Tensor:
        """The rest of a step: logits `[N, vocabulary]` from `[N, H]` and `[N, V]`. The rows are unrelated steps."""
