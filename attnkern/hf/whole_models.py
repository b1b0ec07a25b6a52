"""The Hugging Face side of `patch`, `intervene`, `record` and `inject`, for `attnkern._models` to call."""

from attnkern.hf._inject import inject
from attnkern.hf._passes import following
from attnkern.hf._patch import patch
from attnkern.hf._sites import head_count, places

__all__ = ["following", "head_count", "inject", "patch", "places"]
