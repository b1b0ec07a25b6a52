"""Whole models, Hugging Face's or plain PyTorch's: sites, positions, blocks, logs, patch and inject."""

from attnkern._models.calls import intervene, output_projection, record
from attnkern._models.log import AttentionLog
from attnkern._models.patching import inject, patch
from attnkern._models.scanning import Scan, scan

__all__ = ["AttentionLog", "Scan", "inject", "intervene", "output_projection", "patch", "record", "scan"]
