"""Hugging Face models. Importing this registers `attn_implementation="attnkern"` with transformers."""

from attnkern._models.hf.inject import load

__all__ = ["load"]
