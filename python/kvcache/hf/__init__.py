"""A cache for Hugging Face Transformers. It needs PyTorch and Transformers 5.17 or later.

Importing it also gives Transformers the attention "kvcache", which reads that cache in place.
"""

from kvcache.hf._cache import PagedCache
from kvcache.hf._calibration import calibrate

__all__ = ["PagedCache", "calibrate"]
