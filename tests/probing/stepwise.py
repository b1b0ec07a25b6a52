"""The probe as its definition reads: one sentence, one step and one counterfactual at a time, in plain PyTorch."""

import copy

import torch
import transformers as tf

from attnkern.backends._hashing import derangement
from attnkern.probing._engine import sentence_seed


def changed_weights(kind, scores, seed):
    """`[H, S]` from one query's scores."""
    p, n = scores.softmax(-1), scores.shape[1]
    top = torch.nn.functional.one_hot(scores.argmax(-1), n).bool()
    if kind == "zero_out" or (kind == "zero_out_max" and n == 1):
        return torch.zeros_like(p)
    if n == 1:
        return p
    order = derangement(torch.tensor([seed]), torch.ones(1, 1, 1, n, dtype=torch.bool)).flatten()
    return {
        "random_permute": p[:, order],
        "uniform": torch.full_like(p, 1 / n),
        "zero_out_max": scores.masked_fill(top, -torch.inf).softmax(-1),
        "last_state": torch.eye(n)[-1].expand_as(p),
        "only_max": top.float(),
        "keep_max_uniform": torch.where(top, p, (1 - p.amax(-1, keepdim=True)) / (n - 1)),
    }[kind]


def _attention(module, query, key, value, mask, *, scaling, position_bias=None, change=None, **_):
    scores = query @ key.mT * scaling
    for term in (position_bias, mask):
        scores = scores if term is None else scores + term
    weights = scores.softmax(-1)
    if change is not None:
        change(module, scores, weights)
    return (weights @ value).transpose(1, 2), weights


tf.AttentionInterface.register("plain_loop", _attention)
tf.AttentionMaskInterface.register("plain_loop", tf.AttentionMaskInterface()["eager"])


@torch.no_grad()
def step_by_step(model, source, experiment, max_new_tokens, **generation):
    """The tokens that `generate` gives, and for each kind the winner of each step.

    A step reruns the whole prefix with only its last position changed, so the earlier ones are the original ones.
    The batch holds a copy of the sentence for each kind.
    """
    ids = torch.tensor([source])
    generated = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, num_beams=1,
        do_sample=False, use_cache=False, output_scores=True, return_dict_in_generate=True, **generation,
    )  # fmt: skip
    model = copy.deepcopy(model)
    for part in model.modules():
        if hasattr(part, "config"):
            part.config._attn_implementation = "plain_loop"
    cross = [m for name, m in model.named_modules() if name.endswith(("encoder_attn", "EncDecAttention"))]
    heads = slice(None) if experiment.heads is None else list(experiment.heads)
    seed, kinds = sentence_seed(experiment.seed, source), experiment.kinds

    def change(module, scores, weights):
        if any(module is cross[layer] for layer in experiment.layers):
            for row, kind in enumerate(kinds):
                weights[row, heads, -1] = changed_weights(kind, scores[row, heads, -1], seed)

    winners = []
    for step, scores in enumerate(generated.scores):
        prefix = generated.sequences[:, : step + 1].expand(len(kinds), -1)
        logits = model(ids.repeat(len(kinds), 1), decoder_input_ids=prefix, use_cache=False, change=change).logits
        winners.append(logits[:, -1].masked_fill(scores.isneginf(), -torch.inf).argmax(-1))
    return generated.sequences[0, 1:].tolist(), dict(zip(kinds, torch.stack(winners, 1).tolist(), strict=True))
