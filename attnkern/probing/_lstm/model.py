"""The paper's model: a bidirectional LSTM encoder, and an LSTM decoder with Luong's general attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from attnkern._core.interventions import Counterfactual
from attnkern._decoding.output import argmax
from attnkern._decoding.packing import Packing
from attnkern._decoding.transfer import upload
from attnkern._fitting import Dropout, Prediction
from attnkern.functional import counterfactuals
from attnkern.nn import LuongAttention
from attnkern.probing._faithful import WEIGHTS, faithfulness
from attnkern.probing._lstm.moses import END, PAD, START, UNKNOWN, Moses, Vocabulary
from attnkern.probing._translator import Translator

OBJECTIVES = ("none", "faithful", "entropy")
_ENTROPY_WEIGHT = 0.04  # as in the code of Moradi et al. (2021)

State = list[tuple[Tensor, Tensor]]  # for each layer, the hidden and the cell state, [1, B, width]


@dataclass(frozen=True)
class Shape:
    width: int  # of the embeddings, the decoder, and the encoder's two directions together
    layers: int
    dropout: float


class LSTMTranslator(Translator):
    """As in the paper's published training script, no context is fed back and the source has no end token."""

    start, end, unknown, banned = START, END, UNKNOWN, (PAD, START)
    objective = "none"  # what training adds to the cross-entropy
    strength = 1.0  # multiplies the term of the objective `faithful`

    def __init__(
        self,
        shape: Shape,
        source: Vocabulary,
        target: Vocabulary,
        source_lang: str,
        target_lang: str,
        curly_apostrophes: bool = True,
    ) -> None:
        super().__init__()
        self.shape, self.curly_apostrophes = shape, curly_apostrophes
        self.source_lang, self.target_lang = source_lang, target_lang
        self.source_vocabulary, self.target_vocabulary = source.names, target.names
        self.vocabularies = self._source, self._target = source, target
        self._source_moses, self._target_moses = (Moses(x, curly_apostrophes) for x in (source_lang, target_lang))

        width, layers = shape.width, range(shape.layers)
        self.source_embedding = nn.Embedding(len(source.names), width)
        self.target_embedding = nn.Embedding(len(target.names), width)
        # A module for each layer, because the dropout inside nn.LSTM could not be replayed on resuming.
        self.encoder = nn.ModuleList(nn.LSTM(width, width // 2, batch_first=True, bidirectional=True) for _ in layers)
        self.decoder = nn.ModuleList(nn.LSTM(width, width, batch_first=True) for _ in layers)
        self.attention = LuongAttention(width, score="general")
        self.combine = nn.Linear(2 * width, width, bias=False)
        self.output = nn.Linear(width, len(target.names))
        self.dropout = Dropout(shape.dropout)
        for embedding in (self.source_embedding, self.target_embedding):
            nn.init.normal_(embedding.weight, std=0.3)
        # torch's own start shrinks the signal in each layer, which leaves attention little to tell words apart by.
        for name, weight in (*self.encoder.named_parameters(), *self.decoder.named_parameters()):
            if "weight_ih" in name:
                nn.init.normal_(weight, std=2 * width**-0.5)

    def forward(
        self, source: Tensor, target: Tensor, source_lengths: Sequence[int], target_lengths: Sequence[int]
    ) -> Prediction:
        """All steps at once, for training. Both sides are `[B, length]`, padded on the right."""
        memory, state = self._encode(source, source_lengths)
        hidden, _ = self._decode(torch.cat([torch.full_like(target[:, :1], START), target[:, :-1]], 1), state)
        padding, real = source == PAD, Packing.of_lengths(target_lengths, source.device)
        context, weights = self.attention(hidden, memory, padding, need_weights=self.objective == "entropy")
        kept = real.pack(self.dropout(torch.ones_like(hidden)))  # the counterfactuals lose the same units

        def states_of(context: Tensor) -> Tensor:
            return self._attentional(real.pack(hidden), real.pack(context)) * kept

        states, penalty = states_of(context), None
        if self.objective == "faithful":
            with torch.no_grad():
                predicted = argmax(self.output(states))
            contexts = zip(WEIGHTS, self._changed_contexts(hidden, memory, padding), strict=True)
            changed = {kind: self.output(states_of(x)) for kind, x in contexts}
            penalty = -self.strength * faithfulness(predicted, changed).sum()
        elif self.objective == "entropy":
            p = real.pack(weights).float()
            penalty = -_ENTROPY_WEIGHT * (p * p.clamp(min=torch.finfo(p.dtype).tiny).log()).sum()
        return Prediction(states, target[real.rows, real.columns], self.output.weight, self.output.bias, penalty)

    def source_ids(self, text: str) -> list[int]:
        return self._source.ids(self._source_moses.split(text))

    def target_ids(self, text: str) -> list[int]:
        return self._target.ids(self._target_moses.split(text))

    def join(self, tokens: Sequence[str]) -> str:
        return self._target_moses.join(tokens)

    def encode(self, source: Tensor, padding: Tensor) -> tuple[Tensor, Tensor, State]:
        memory, state = self._encode(source, (~padding).sum(1).tolist())
        return memory, memory, state

    def advance(self, tokens: Tensor, context: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        hidden, state = self._decode(tokens[:, None], state)
        assert self.attention.weight is not None
        return hidden[:, 0] @ self.attention.weight, hidden[:, 0], state

    def predict(self, hidden: Tensor, context: Tensor) -> Tensor:
        return self.output(self._attentional(hidden, context))

    def _encode(self, source: Tensor, lengths: Sequence[int]) -> tuple[Tensor, State]:
        # Sorted here, because `enforce_sorted=False` waits for the device twice in each layer.
        descending, order = torch.tensor(lengths, device="cpu").sort(descending=True)
        sort, unsort = upload(torch.stack([order, order.argsort()]), source.device)
        x, state = self.source_embedding(source), []
        for index, layer in enumerate(self.encoder):
            x = (self.dropout(x) if index else x).index_select(0, sort)
            with _without_autocast(x):
                packed, finals = layer(pack_padded_sequence(x, descending, batch_first=True))
            x = pad_packed_sequence(packed, batch_first=True, total_length=source.shape[1])[0].index_select(0, unsort)
            # Each decoder layer starts from both directions of its encoder layer.
            hidden, cell = (torch.cat(final.index_select(1, unsort).split(1), -1) for final in finals)
            state.append((hidden, cell))
        return x, state

    def _decode(self, tokens: Tensor, before: State) -> tuple[Tensor, State]:
        x, after = self.target_embedding(tokens), []
        for index, layer in enumerate(self.decoder):
            with _without_autocast(x):
                x, final = layer(self.dropout(x) if index else x, before[index])
            after.append(final)
        return x, after

    def _changed_contexts(self, hidden: Tensor, memory: Tensor, padding: Tensor) -> list[Tensor]:
        """For each kind of the faithfulness loss. Their weights are constants."""
        assert self.attention.weight is not None
        seeds = self.dropout.seeds(len(hidden), hidden.device)
        kinds = [Counterfactual(kind, seed=seeds) for kind in WEIGHTS]
        q, h = (hidden @ self.attention.weight).detach()[:, None], memory[:, None]
        return [x[:, 0] for x in counterfactuals(q, h.detach(), h, ~padding[:, None, None], kinds=kinds, scale=1.0)]

    def _attentional(self, hidden: Tensor, context: Tensor) -> Tensor:
        return self.combine(torch.cat([context, hidden], -1)).tanh()


def _without_autocast(x: Tensor) -> torch.autocast:
    """On a card autocast runs an LSTM in float16 whatever was asked for, where small gradients would vanish."""
    return torch.autocast(x.device.type, enabled=False)
