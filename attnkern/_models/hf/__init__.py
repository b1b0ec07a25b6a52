"""The Hugging Face side. Importing this registers `attn_implementation="attnkern"` with transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from attnkern._models.hf import attention
from attnkern._models.hf.attention import intercept
from attnkern._models.hf.families import check_served
from attnkern._models.hf.inject import inject_model
from attnkern._models.hf.passes import following
from attnkern._models.hf.patch import check_model, count_served, patch_model
from attnkern._models.hf.projections import projection
from attnkern._models.hf.replay import Replay
from attnkern._models.hf.sites import head_count, places
from attnkern._models.sites import IMPLEMENTATION

__all__ = [
    "Replay", "check_model", "check_served", "count_served", "following", "head_count", "inject_model",
    "intercept", "patch_model", "places", "projection",
]  # fmt: skip

AttentionInterface.register(IMPLEMENTATION, attention.attend)
# Without a mask function of the same name, transformers silently passes no mask at all.
AttentionMaskInterface.register(IMPLEMENTATION, attention.build_mask)
