"""The calls that take a whole model, Hugging Face's or plain PyTorch's."""

from attnkern._models._inject import inject
from attnkern._models._intervene import intervene
from attnkern._models._log import AttentionLog
from attnkern._models._patch import patch
from attnkern._models._record import record

__all__ = ["AttentionLog", "inject", "intervene", "patch", "record"]
