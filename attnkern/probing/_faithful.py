"""Training for faithful attention, after Moradi, Kambhatla and Sarkar (2021)."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnkern._core.errors import InputError
from attnkern._core.interventions import Counterfactual
from attnkern._core.selection import Selection, select_indices
from attnkern._decoding.adapters import unwrapped
from attnkern.probing._teacher_forced import transformer_logits, translator_logits
from attnkern.probing._translator import Translator

WEIGHTS = {"zero_out_max": 0.568, "uniform": 0.285, "random_permute": 0.142}  # those of the paper's code
CAP = 2.5  # nats
NO_LABEL = -100


def counterfactual_logits(
    model: nn.Module,
    input_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    *,
    kinds: Sequence[str] = tuple(WEIGHTS),
    keys: Tensor | None = None,
    layers: Selection = None,
    seed: int | Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The teacher-forced logits `[B, T, vocabulary]`, and by kind the logits with each step's attention changed alone.

    All are differentiable. A counterfactual's weights are constants: gradients reach the values, not the scores.
    In train mode all of them come from one draw of dropout.

    Args:
        model: a `Translator`, or a Hugging Face encoder-decoder or decoder-only model.
        input_ids: `[B, S]`, the sources. For a decoder-only model, the prompts without the answers.
        labels: `[B, T]`, the tokens to predict, padded on the right with -100.
        attention_mask: `[B, S]`, 0 at the padding of `input_ids`.
        kinds: the counterfactuals. By default the three that the paper trains against.
        keys: bool `[B, S]`. Only these tokens' weights change, and they keep their total. By default all of them.
        layers: the decoder layers to change, as in `probe`. By default all.
        seed: for `random_permute`: an int, or int64 `[B]`. By default each call draws anew from torch's generator.
    """
    real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    if input_ids.dim() != 2 or labels.dim() != 2 or len(labels) != len(input_ids):
        raise ValueError(f"input_ids must be [B, S] and labels [B, T], not {[*input_ids.shape]} and {[*labels.shape]}")
    for name, flags in (("attention_mask", real), ("keys", keys)):
        if flags is not None and (flags.shape != input_ids.shape or flags.dtype != torch.bool):
            raise ValueError(f"{name} must be bool {[*input_ids.shape]}, not {flags.dtype} {[*flags.shape]}")
    if ((labels[:, :-1] == NO_LABEL) & (labels[:, 1:] != NO_LABEL)).any():
        raise ValueError(
            "labels must hold only the tokens to predict, with -100 after them. "
            "A decoder-only model's prompts go in input_ids, and have no place in labels"
        )
    if not real.any(1).all():
        raise ValueError("attention_mask leaves a row of input_ids with no token")
    if isinstance(kinds, str) or not kinds:
        raise ValueError(f"kinds must be a list of counterfactuals' names, not {kinds!r}")
    if seed is None:
        seed = torch.randint(2**62, (len(labels),), device=labels.device)
    changes = [Counterfactual(kind, seed=seed, keys=keys) for kind in kinds]

    model = unwrapped(model)
    if isinstance(model, Translator):
        select_indices("layers", layers, 1)
        original, *changed = translator_logits(model, input_ids, labels, real, changes)
    elif hasattr(model, "can_generate") and model.can_generate():  # type: ignore[operator]
        original, *changed = transformer_logits(model, input_ids, labels, real, changes, layers)
    else:
        raise TypeError(
            f"model must be a Translator or a Hugging Face model that generates, not {type(model).__name__}"
        )
    return original, dict(zip(kinds, changed, strict=True))


def faithfulness_loss(
    logits: Tensor,
    changed: Mapping[str, Tensor],
    labels: Tensor,
    *,
    weights: Mapping[str, float] | None = None,
    cap: float = CAP,
    strength: float = 1.0,
) -> Tensor:
    """The mean over the labelled tokens of `NLL(label) − strength · Σ_k weights[k] · min(−log P_k(ŷ), cap)`.

    `ŷ` is the token that `logits` prefer, and `P_k` comes from `changed[k]`. Both are as `counterfactual_logits` gives
    them. By default `zero_out_max` weighs 0.568, `uniform` 0.285 and `random_permute` 0.142, as in the paper's code.
    At full `strength` those cost the small LSTM several BLEU, so try a lower one on your validation set.
    """
    weights = WEIGHTS if weights is None else weights
    if set(weights) != set(changed):
        raise ValueError(f"weights has {', '.join(weights)}, but there are logits for {', '.join(changed)}")
    if wrong := [x for x in (logits, *changed.values()) if x.shape[:-1] != labels.shape]:
        raise ValueError(f"logits {[*wrong[0].shape]} do not go with labels {[*labels.shape]}")
    if not cap > 0:
        raise ValueError(f"cap must be above 0, not {cap!r}")
    check_strength(strength)
    labelled = labels != NO_LABEL
    losses = _nll(logits, labels) - strength * faithfulness(logits.argmax(-1), changed, weights, cap)
    return losses.where(labelled, 0).sum() / labelled.sum().clamp(min=1)


def check_strength(strength: float) -> None:
    if not (isinstance(strength, int | float) and 0 <= strength < math.inf):
        raise InputError(f"`strength` must be a number, at least 0, not {strength!r}.")


def faithfulness(
    predicted: Tensor, changed: Mapping[str, Tensor], weights: Mapping[str, float] = WEIGHTS, cap: float = CAP
) -> Tensor:
    """For each token, how unlikely the counterfactuals make the model's own prediction."""
    terms = [weights[kind] * _nll(logits, predicted).clamp(max=cap) for kind, logits in changed.items()]
    return torch.stack(terms).sum(0)


def _nll(logits: Tensor, tokens: Tensor) -> Tensor:
    wide = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide, tokens.flatten(), reduction="none", ignore_index=NO_LABEL).view_as(tokens)
