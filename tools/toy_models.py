"""A random model of toy size for each text family of the installed transformers."""

import contextlib
import copy
import dataclasses
import inspect
import re
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

VOCAB, HEADS, DEPTH = 96, 4, 4
SOURCE_LENGTH, TARGET_LENGTH = 8, 6
MOST_ELEMENTS = 25_000_000  # of weights and buffers. A config can hold sizes under names that `_SIZES` lacks.

# A family is built for the first of these tasks that it has. Those that take images too are run on text alone.
_TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION",
    "QUESTION_ANSWERING", "TEXT_ENCODING", "IMAGE_TEXT_TO_TEXT",
)  # fmt: skip

# The most that each integer field of a config may be, by the first pattern that matches its whole name.
_SIZES = {
    r"(.*_)?vocab(_size)?(_per_layer_input|_base)?": VOCAB,
    r"pad_token_id": 0,
    r"(bos|sep|cls|mask|unk|blank|decoder_start)_token_id": 1,
    r"eos_token_id": 2,
    r"mamba_n_heads|mamba_num_heads": 8,
    r"mamba_d_head|mamba_head_dim|mamba_headdim|(.*_)?(lora_rank|d_state|state_size)|(mamba_)?chunk_size": 8,
    r"mamba_d_ssm": 64,
    r"(.*_)?(attention_heads|num_heads|n_heads?|num_key_heads|num_value_heads)": HEADS,
    r"(.*_)?(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size)(_.*)?|d_ff|dff|n_inner|d_inner|mlp_dim": 32,
    r"hidden_dim|moe_hidden_size|share_expert_dim|(.*_)?(latent_channels|base_channels|num_embeddings)": 32,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace": 1,
    r"(.*_)?sliding_window(_size)?|window_size|local_attention": 4,  # shorter than the inputs
    r"max_position_embeddings|n_positions|max_seq_len": 64,
}
_WIDTH = r"(.*_)?(hidden_size|embed_dim|embedding_size|embedding_dim|d_model|proj_dim|bottleneck_size)|n_embd|emb_dim"
_WIDTH += r"|dim|lru_width|d_latents|codebook_dim|hidden_size_(per_layer_input|global)"
_HEAD_WIDTH = r"(.*_)?(head_dim|d_head|head_size)|d_kv|kv_channels|rotary_dim"
_KEY_HEADS = r"(.*_)?(num_key_value_heads|num_kv_heads|kv_n_heads)"
_DEPTH = r"(num_)?(hidden|encoder|decoder)_layers|num_layers|n_layers?|depth|num_blocks|num_self_attends_per_block"

_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
_LAYERED_ROPE = {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}}
_INDEXER = {
    "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}  # fmt: skip

# Fields that a family's config leaves unset though the model needs them, or that must agree with the toy's sizes.
# They also hold for each sub-config that has such a field, unless it gets a dict of its own.
_SETTINGS: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"num_hidden_layers": 2, "layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": VOCAB, "patch_in_forward": False, "patch_size": 2, "use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "cohere_compass": {"text_config": _LAYERED_ROPE},
    "cohere_compass_text": _LAYERED_ROPE,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "encoder-decoder": {"decoder": {"is_decoder": True, "add_cross_attention": True}},
    "ernie4_5_vl_moe": {"text_config": {**_MROPE, "moe_intermediate_size": [32, 32]}},
    "esm": {"vocab_size": VOCAB, "pad_token_id": 0},
    "esmc": {"vocab_size": VOCAB},
    "florence2": {"vision_config": {"embed_dim": [32] * 4, "num_heads": [4] * 4, "num_groups": [4] * 4}},
    "gemma3n_text": {"intermediate_size": 32, "num_kv_shared_layers": 0},
    "glm46v": {"text_config": _MROPE},
    "glm4v": {"text_config": _MROPE},
    "glm4v_moe": {"text_config": {**_MROPE, "head_dim": 16, "hidden_size": 64}},
    "glmga": {"text_config": _MROPE},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "hunyuan_vl": {"text_config": {**_MROPE, "head_dim": 8}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "visual_embed": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lilt": {"hidden_size": 48},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "musicgen": {"num_codebooks": 1},
    "musicgen_melody": {"num_codebooks": 1},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h_omni": {"video_temporal_patch_size": 2},
    "qwen2_5_omni_thinker": {"text_config": _MROPE, "vision_start_token_id": 1},
    "qwen2_5_vl": {"text_config": _MROPE},
    "qwen2_vl": {"text_config": _MROPE},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 1},
    "qwen4_exp": _INDEXER,
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "step3p7": {"sliding_window": 4},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16, "num_hidden_layers": 14},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
}


def families() -> dict[str, str]:
    """The name of the model class of each text family, by `model_type`."""
    found: dict[str, str] = {}
    for task in _TASKS:
        for family, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            found.setdefault(family, name if isinstance(name, str) else name[0])
    return dict(sorted(found.items()))


def build(family: str) -> Any:
    """In eval mode, with eager attention, and known to run. Some configs allow no fewer layers or narrower heads."""
    try:
        return _build(family, shallow=True, narrow=True)
    except Exception:
        for shallow, narrow in ((True, False), (False, True)):
            with contextlib.suppress(Exception):
                return _build(family, shallow, narrow)
        raise


def inputs(model: Any, padded: bool = True) -> dict[str, Tensor]:
    """Two sentences. If `padded`, the second is padded on the right."""
    generator, takes = torch.Generator().manual_seed(0), inspect.signature(model.forward).parameters
    lengths = {"": SOURCE_LENGTH, **({"decoder_": TARGET_LENGTH} if "decoder_input_ids" in takes else {})}
    found = {}
    for side, length in lengths.items():
        found[f"{side}input_ids"] = torch.randint(3, VOCAB, (2, length), generator=generator)
        if padded:
            found[f"{side}attention_mask"] = (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()
    if model.config.model_type == "diffusion_gemma":  # that mask would have to cover the prompt too
        found.pop("decoder_attention_mask", None)
    if "bbox" in takes:  # the layout of a page
        found["bbox"] = torch.zeros(
            2, SOURCE_LENGTH, 4, dtype=torch.float if "decoder_input_ids" in takes else torch.long
        )
    if "flattened_patches" in takes and "input_ids" not in takes:  # each a row, a column and its pixels
        width = model.config.vision_config.patch_embed_hidden_size
        pixels = torch.randn(2, SOURCE_LENGTH, width, generator=generator)
        found["flattened_patches"] = torch.cat([found.pop("input_ids")[..., None].expand(-1, -1, 2), pixels], -1)
    return found


def _build(family: str, shallow: bool, narrow: bool) -> Any:
    kind = getattr(transformers, families()[family])

    def new() -> Any:
        config = _shrunk(kind.config_class(), shallow, narrow, _SETTINGS.get(family, {}))
        config._attn_implementation = "eager"
        return kind(config).eval()

    with torch.device("meta"):
        empty = new()
    if (count := sum(x.numel() for x in (*empty.parameters(), *empty.buffers()))) > MOST_ELEMENTS:
        raise MemoryError(f"it would still hold {count:,} numbers")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = new().float()
        for weight in model.parameters():
            # Larger than usual, so that attention is peaked. A gate of zero would hide its attention altogether.
            if weight.dim() > 1 or not weight.any():
                weight.normal_(0, 0.15 if narrow else 0.04)
        if not model(**inputs(model))[0].isfinite().all():
            raise FloatingPointError("its output is not finite")
    return model


def _shrunk(default: Any, shallow: bool, narrow: bool, settings: dict[str, Any]) -> Any:
    """A new config, so that what it derives from its sizes is derived again."""
    given = vars(default)
    heads = given.get("num_attention_heads")
    head_width = 8 if narrow or not isinstance(heads, int) else given.get("hidden_size", 8 * heads) // heads
    sizes = {_DEPTH: DEPTH if shallow else None, **_SIZES, _WIDTH: HEADS * head_width}
    sizes[_HEAD_WIDTH] = 8 if narrow else None
    sizes[_KEY_HEADS] = HEADS if given.get("num_key_value_heads") == heads else HEADS // 2

    changes = copy.deepcopy(settings)
    for name in (field.name for field in dataclasses.fields(default)):
        if isinstance(given.get(name), PreTrainedConfig):
            inherited = {key: x for key, x in settings.items() if key in vars(given[name])}
            changes[name] = _shrunk(given[name], shallow, narrow, settings.get(name, inherited))
        elif name not in settings and type(given.get(name)) is int:
            most = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)
            if most is not None:
                changes[name] = min(most, given[name])
    return type(default)(**changes)
