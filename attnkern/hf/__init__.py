"""Hugging Face models. Importing this registers `attn_implementation="attnkern"` with transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from attnkern.hf import _attention, _families, _masks
from attnkern.hf._inject import load

__all__ = ["load"]

AttentionInterface.register(_families.IMPLEMENTATION, _attention.attend)
# Without a mask function of the same name, transformers silently passes no mask at all.
AttentionMaskInterface.register(_families.IMPLEMENTATION, _masks.build)
