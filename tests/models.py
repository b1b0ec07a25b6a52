"""Tiny random models of each supported family, and batches for them."""

import contextlib
from unittest import mock

import torch
import transformers as tf

import attnkern
from attnkern._models.hf import attention as _attention

VOCAB, PAD, EOS, START = 48, 0, 1, 2
WIDTH, HEADS, LAYERS, WINDOW = 32, 4, 2, 4
CLOSE = {"atol": 1e-4, "rtol": 1e-4}  # float32 rounding through a whole model

SEQ2SEQ = ("marian", "t5", "mt5", "bart", "mbart", "m2m_100")
CAUSAL = ("gpt2", "llama")
FAMILIES = (*SEQ2SEQ, *CAUSAL, "bert")
DECODERS = ("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "olmo2", "gpt_neox", "gpt_oss")

# Weights are larger than usual, so that attention is peaked and a wrong mask changes the tokens.
_BART = {
    "d_model": WIDTH, "encoder_layers": LAYERS, "decoder_layers": LAYERS, "encoder_attention_heads": HEADS,
    "decoder_attention_heads": HEADS, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "max_position_embeddings": 128,
    "dropout": 0.0, "attention_dropout": 0.0, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0, "init_std": 0.3,
    "decoder_start_token_id": START, "bos_token_id": START,
}  # fmt: skip
_UNFORCED = {**_BART, "forced_eos_token_id": None}
_T5 = {
    "d_model": WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": LAYERS, "num_decoder_layers": LAYERS, "num_heads": HEADS,
    "dropout_rate": 0.0, "decoder_start_token_id": START, "initializer_factor": 2.0,
}  # fmt: skip
_BERT = {
    "hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS,
    "max_position_embeddings": 128, "initializer_range": 0.3,
}  # fmt: skip
_GPT2 = {
    "n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS, "n_positions": 128, "initializer_range": 0.3,
    "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "bos_token_id": START,
}  # fmt: skip
# Today's families. Their windows are shorter than the sentences, and their caps low enough to matter.
_DECODER = {**_BERT, "num_key_value_heads": 2, "head_dim": 8, "bos_token_id": START}
_SLIDING = {**_DECODER, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_CAPPED = {**_SLIDING, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8}
_RECIPES = {
    "qwen2": ("Qwen2ForCausalLM", {**_SLIDING, "use_sliding_window": True}),
    "qwen3": ("Qwen3ForCausalLM", {**_SLIDING, "use_sliding_window": True}),
    "mistral": ("MistralForCausalLM", {**_DECODER, "sliding_window": WINDOW}),
    "gemma2": ("Gemma2ForCausalLM", _CAPPED),
    "gemma3_text": ("Gemma3ForCausalLM", {**_SLIDING, "query_pre_attn_scalar": 8}),
    "phi3": ("Phi3ForCausalLM", {**_DECODER, "sliding_window": WINDOW}),
    "olmo2": ("Olmo2ForCausalLM", _DECODER),
    "gpt_neox": ("GPTNeoXForCausalLM", {**_BERT, "bos_token_id": START}),
    "gpt_oss": ("GptOssForCausalLM", {**_SLIDING, "num_local_experts": 2, "num_experts_per_tok": 2}),
    "t5gemma": ("T5GemmaForConditionalGeneration", _CAPPED),
    "marian": ("MarianMTModel", _UNFORCED),
    "t5": ("T5ForConditionalGeneration", _T5),
    "mt5": ("MT5ForConditionalGeneration", {**_T5, "initializer_factor": 1.0}),
    "bart": ("BartForConditionalGeneration", _UNFORCED),
    "mbart": ("MBartForConditionalGeneration", _UNFORCED),
    "m2m_100": ("M2M100ForConditionalGeneration", _BART),
    "gpt2": ("GPT2LMHeadModel", _GPT2),
    "llama": ("LlamaForCausalLM", {**_BERT, "num_key_value_heads": 2, "bos_token_id": START}),
    "bert": ("BertForMaskedLM", {**_BERT, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
}


def build(family, *, seed=0, attn_implementation="eager", **settings):
    """A model in eval mode, without dropout. The same arguments give the same weights. `settings` go to its config."""
    name, recipe = _RECIPES[family]
    kind = getattr(tf, name)
    settings = {"vocab_size": VOCAB, "pad_token_id": PAD, "eos_token_id": EOS, **recipe, **settings}
    if family == "t5gemma":
        settings = {"encoder": settings, "decoder": dict(settings), "vocab_size": VOCAB, "initializer_range": 0.3}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return kind(kind.config_class(**settings, attn_implementation=attn_implementation)).eval()


def sentences(lengths, *, seed=0, left=False):
    """Padded ids `[B, S]` of sentences that end in EOS, and their mask."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.full((len(lengths), max(lengths)), PAD)
    for row, length in zip(ids, lengths, strict=True):
        words = row[-length:] if left else row[:length]
        words.copy_(torch.randint(START + 1, VOCAB, (length,), generator=generator))
        words[-1] = EOS
    return ids, (ids != PAD).long()


def prompts(family, lengths=(7, 3, 5), *, seed=0):
    """Arguments for `generate`. Decoder-only models are padded on the left."""
    ids, mask = sentences(lengths, seed=seed, left=family in CAUSAL + DECODERS)
    return {"input_ids": ids, "attention_mask": mask}


def batch(family, lengths=(7, 3, 5), target_lengths=(4, 6, 2), *, seed=0):
    """Arguments for `forward`, padded on both sides of an encoder-decoder."""
    inputs = prompts(family, lengths, seed=seed)
    if family in (*SEQ2SEQ, "t5gemma"):
        ids, mask = sentences(target_lengths, seed=seed + 1)
        inputs.update(decoder_input_ids=ids, decoder_attention_mask=mask)
    return inputs


def unpadded(logits, inputs):
    return logits[inputs.get("decoder_attention_mask", inputs["attention_mask"]).bool()]


@contextlib.contextmanager
def override(module, function):
    """Have one attention module of a patched model call `function` in place of `attnkern.attention`."""
    with (
        module.register_forward_pre_hook(lambda *_: setattr(_attention, "attention", function)),
        module.register_forward_hook(lambda *_: setattr(_attention, "attention", attnkern.attention), always_call=True),
    ):
        yield


@contextlib.contextmanager
def kernel_calls():
    """The keywords of each call of `attnkern.attention` that a patched model makes."""
    with mock.patch.object(_attention, "attention", wraps=attnkern.attention) as attention:
        calls = []
        yield calls
    calls += [call.kwargs for call in attention.call_args_list]
