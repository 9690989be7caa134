"""A cache for Hugging Face Transformers. It needs PyTorch and Transformers 5.17 or later."""

from kvcache.hf._cache import PagedCache
from kvcache.hf._calibration import calibrate

__all__ = ["PagedCache", "calibrate"]
