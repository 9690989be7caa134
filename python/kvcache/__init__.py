"""Paged, quantized KV cache for LLM servers.

Arrays are PyTorch, CuPy or NumPy ones, and are never copied or converted. GPU work goes on their
library's current stream, and results are arrays of the same library.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from kvcache._allocator import Allocator, Pool, StepPlan, Transfers, Window
from kvcache._batch import Batch, BatchGroup
from kvcache._cache import Cache, CacheGroup
from kvcache._compress import compress, compress_store, first_state_position, state_layout
from kvcache._core import FaultError, OutOfPagesError, cuda_device_count
from kvcache._core import version as _version
from kvcache._dense import (
    ErrorMetrics,
    Quantized,
    matmul,
    measure_error,
    quantize,
    tile_scales,
    untile_scales,
)
from kvcache._faults import FaultCounts, FaultRecord
from kvcache._layout import FORMATS, PageLayout, Plane
from kvcache._model import Capacity, Model, ModelGroup, ModelOptions, Site
from kvcache._options import DecodeOptions, EncodeOptions, LaunchOptions
from kvcache._paged import (
    clear_pages,
    copy_pages,
    dequantize,
    gather,
    store,
    store_kv,
    store_quantized,
)
from kvcache._prefix import Entry, Match, PrefixEvent, Prompt
from kvcache._selection import PackedSequences, PaddedSequences, Positions

if TYPE_CHECKING:
    from kvcache import hf as hf
else:

    def __getattr__(name: str) -> ModuleType:
        """kvcache.hf needs PyTorch and Transformers, so it loads on first use."""
        if name == "hf":
            return importlib.import_module("kvcache.hf")
        raise AttributeError(f"module 'kvcache' has no attribute {name!r}")


__version__ = _version()

__all__ = [
    "FORMATS",
    "Allocator",
    "Batch",
    "BatchGroup",
    "Cache",
    "CacheGroup",
    "Capacity",
    "DecodeOptions",
    "EncodeOptions",
    "Entry",
    "ErrorMetrics",
    "FaultCounts",
    "FaultError",
    "FaultRecord",
    "LaunchOptions",
    "Match",
    "Model",
    "ModelGroup",
    "ModelOptions",
    "OutOfPagesError",
    "PackedSequences",
    "PaddedSequences",
    "PageLayout",
    "Plane",
    "Pool",
    "Positions",
    "PrefixEvent",
    "Prompt",
    "Quantized",
    "Site",
    "StepPlan",
    "Transfers",
    "Window",
    "clear_pages",
    "compress",
    "compress_store",
    "copy_pages",
    "cuda_device_count",
    "dequantize",
    "first_state_position",
    "gather",
    "matmul",
    "measure_error",
    "quantize",
    "state_layout",
    "store",
    "store_kv",
    "store_quantized",
    "tile_scales",
    "untile_scales",
]
