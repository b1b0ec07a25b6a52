"""A new Marian, and the form in which the training loop takes it and its pairs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, MarianConfig, MarianMTModel

from attnkern._fitting import Dropout, Prediction
from attnkern._models import inject, patch
from attnkern._runs.runs import Json
from attnkern.student._options import MarianShape
from attnkern.student._vocabulary import StudentVocabulary

_NO_LABEL = -1


def build(
    shape: MarianShape,
    source: StudentVocabulary,
    target: StudentVocabulary,
    positions: int,
    cap: int,
    injection: Json | None,
    seed: int,
) -> Any:
    """As in Opus-MT: swish, scaled embeddings, a tied output layer, and a decoder that starts from padding."""
    tokens = {"pad_token_id": target.pad, "eos_token_id": target.end, "decoder_start_token_id": target.pad}
    stacks = {
        f"{stack}_{name}": value
        for stack in ("encoder", "decoder")
        for name, value in (("layers", shape.layers), ("attention_heads", shape.heads), ("ffn_dim", shape.feed_forward))
    }
    config = MarianConfig(
        vocab_size=len(source),
        decoder_vocab_size=len(target),
        share_encoder_decoder_embeddings=source is target,
        d_model=shape.width,
        max_position_embeddings=positions,
        activation_function="swish",
        scale_embedding=True,
        dropout=shape.dropout,
        init_std=shape.init_std,
        forced_eos_token_id=None,
        **stacks,
        **tokens,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = MarianMTModel(config)
    model.generation_config = GenerationConfig(max_new_tokens=cap, suppress_tokens=[target.pad], **tokens)
    return patch(model) if injection is None else inject(model, **injection)


def encoder_inputs(sources: Sequence[Tensor], maps: Sequence[Tensor] | None, pad: int) -> dict[str, Tensor]:
    ids = pad_sequence(list(sources), batch_first=True, padding_value=pad)
    lengths = torch.tensor([len(source) for source in sources])
    inputs = {"input_ids": ids, "attention_mask": torch.arange(ids.shape[1]) < lengths[:, None]}
    if maps is not None:
        inputs["attribution"] = padded = torch.zeros(len(maps), max(map(len, maps)), ids.shape[1])
        for row, map_ in enumerate(maps):
            padded[row, : map_.shape[0], : map_.shape[1]] = map_
    return inputs


@dataclass(frozen=True)
class StudentDataset:
    """Pairs in the student's ids, with their normalised maps."""

    sources: list[Tensor]
    targets: list[Tensor]
    maps: list[Tensor] | None
    pad: int
    lengths: list[tuple[int, int]]

    def batch(self, indices: Sequence[int]) -> dict[str, Tensor | list[int]]:
        maps = None if self.maps is None else [self.maps[index] for index in indices]
        labels = pad_sequence([self.targets[index] for index in indices], batch_first=True, padding_value=_NO_LABEL)
        inputs = encoder_inputs([self.sources[index] for index in indices], maps, self.pad)
        return {**inputs, "labels": labels, "target_lengths": [len(self.targets[index]) for index in indices]}


class _MarianForTraining(nn.Module):
    def __init__(self, marian: Any) -> None:
        super().__init__()
        self.marian, self.dropout = marian, Dropout(marian.config.dropout)

    def forward(self, labels: Tensor, target_lengths: Sequence[int], **inputs: Tensor) -> Prediction:
        shifted = self.marian.prepare_decoder_input_ids_from_labels(labels)
        shifted = shifted.masked_fill(shifted == _NO_LABEL, self.marian.config.pad_token_id)
        states = self.marian.model(decoder_input_ids=shifted, use_cache=False, **inputs).last_hidden_state
        return Prediction(states, labels, self.marian.lm_head.weight).unpadded(target_lengths)


@contextlib.contextmanager
def learning(marian: Any) -> Iterator[nn.Module]:
    """The model for `fit`. Marian's own dropout is turned off, and the loop's is hooked in at the same places."""
    learner = _MarianForTraining(marian)
    with contextlib.ExitStack() as undo:
        for stack in (marian.model.encoder, marian.model.decoder):
            for module in (stack, *stack.layers):
                undo.callback(setattr, module, "dropout", module.dropout)
                module.dropout = 0.0
            first = stack.layers[0]
            undo.enter_context(first.register_forward_pre_hook(lambda _, x: (learner.dropout(x[0]), *x[1:])))
            for name, module in stack.named_modules():
                if name.endswith((".out_proj", ".fc2")):
                    undo.enter_context(module.register_forward_hook(lambda _, x, y: learner.dropout(y)))
        yield learner
