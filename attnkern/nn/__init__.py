"""Attention modules that run on the fused kernels."""

from attnkern.nn._luong import LuongAttention
from attnkern.nn._multihead import MultiheadAttention

__all__ = ["LuongAttention", "MultiheadAttention"]
