"""The calls that take a whole model, Hugging Face's or plain PyTorch's."""

from attnkern._models._inject import inject
from attnkern._models._intervene import intervene
from attnkern._models._patch import patch

__all__ = ["inject", "intervene", "patch"]
