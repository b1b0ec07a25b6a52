"""Tiny random decoder-only models, a tokenizer for them, and the probe as a plain loop over their steps."""

import copy

import tokenizers
import torch
import transformers as tf

from attnkern.probing._engine import sentence_seed
from tests.models import build
from tests.probing.stepwise import changed_within, judged
from tests.probing.translators import SENTENCES

VOCABULARY = 300
_SHAPE = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128, "initializer_range": 0.3,
    "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "tie_word_embeddings": False,
}  # fmt: skip
_RECIPES = {
    "llama": {},  # rotary positions and grouped heads
    "mistral": {"sliding_window": 9},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 8.0,
               "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 1,
                "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},  # sinks
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},  # a hybrid
    "phi3": {"original_max_position_embeddings": 40,
             "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}},
    "llama4_text": {"floor_scale": 41, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 48},
    "doge": {},  # its mask is computed from the values
}  # fmt: skip


def language_model(family):
    if family == "gpt2":  # learned positions
        return build("gpt2", vocab_size=VOCABULARY, tie_word_embeddings=False)
    config = tf.AutoConfig.for_model(family, **_SHAPE, **_RECIPES[family])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        for name, weight in model.named_parameters():
            if name.endswith("sinks"):
                weight.detach().normal_(3, 1)
            elif name.endswith("self_attn.A"):  # at zero, Doge's mask would be the same for every token
                weight.detach().normal_()
    return model


def byte_tokenizer():
    """It starts each text with `<s>`, and has a chat template."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<pad>", "</s>", "<s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(SENTENCES, trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 2)])
    chat = "<s>U: {{ messages[0].content }}</s>{% if add_generation_prompt %}A:\n{% endif %}"
    special = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat, **special)


def _attention(module, query, key, value, mask, *, scaling, softcap=None, s_aux=None, change, **_):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scaling
    scores = (scores if softcap is None else softcap * (scores / softcap).tanh()) + mask
    sinks = torch.full((query.shape[1],), -torch.inf) if s_aux is None else s_aux
    weights = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]
    return (change(module.layer_idx, scores, weights, mask[0, 0, -1] == 0) @ value).transpose(1, 2), None


tf.AttentionInterface.register("plain_causal_loop", _attention)
tf.AttentionMaskInterface.register("plain_causal_loop", tf.AttentionMaskInterface()["eager"])


def plain_copy(model):
    model = copy.deepcopy(model)
    model.config._attn_implementation = "plain_causal_loop"
    return model


def last_logits(plain_model, text, columns, experiment, seed):
    """With the last position changed on `columns`: the logits and the mean weights, for the original and each kind."""
    heads, applied = list(experiment.heads or range(4)), []

    def change(layer, scores, weights, allowed):
        if layer not in experiment.layers:
            return weights
        weights, visible = weights.clone(), [column for column in columns if allowed[column]]
        for row, kind in enumerate(experiment.kinds, 1):
            before = scores[row, heads, -1].detach(), weights[row, heads, -1].detach()
            weights[row, heads, -1] = changed_within(kind, *before, visible, seed)
        applied.append(weights[:, heads, -1])
        return weights

    ids = torch.tensor([text] * (1 + len(experiment.kinds)))
    logits = plain_model(ids, attention_mask=torch.ones_like(ids), use_cache=False, change=change).logits[:, -1]
    return logits, torch.cat(applied, 1).mean(1)


@torch.no_grad()
def causal_steps(model, prompt, columns, experiment, max_new_tokens, reference=None):
    """`generate` gives the tokens and the bans. Each step then runs the whole text again."""
    ids, bans = torch.tensor([prompt]), []

    def steer(prefix, scores):
        bans.append(scores.isneginf())
        return scores if reference is None else torch.eye(scores.shape[1])[None, reference[len(bans) - 1]]

    text = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False, use_cache=False,
        logits_processor=[steer],
    )[0].tolist()  # fmt: skip
    plain, seed, logits, attention = plain_copy(model), sentence_seed(experiment.seed, prompt), [], []
    for step, banned in enumerate(bans):
        found, weights = last_logits(plain, text[: len(prompt) + step], columns, experiment, seed)
        logits.append(found.masked_fill(banned, -torch.inf))
        attention.append(weights[:, : len(prompt)])
    return judged(text[len(prompt) :], logits, attention)
