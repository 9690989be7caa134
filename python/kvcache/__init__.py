"""Paged, quantized KV cache for LLM servers.

Arrays are PyTorch, CuPy or NumPy ones, and are never copied or converted. GPU work goes on their
library's current stream, and results are arrays of the same library.

Later releases may add fields to the dataclasses here, so read and give fields by name.
"""

import typing as _typing

from kvcache._allocator import PageAllocator, PoolSpec, Recurrence, Window
from kvcache._attention import AttentionSource, attend, attention_workspace_bytes, merge_attention
from kvcache._batch import Batch, BatchGroup
from kvcache._bookkeeping import SequenceInfo
from kvcache._cache import Cache
from kvcache._calibration import Calibration
from kvcache._capacity import Capacity, fit
from kvcache._coding import LayerCoding
from kvcache._compress import compress, compress_store, first_state_position, state_layout_of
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
from kvcache._group import CacheGroup, StateTensor, with_exact_groups
from kvcache._indexer import index_scores, slots_of, top_positions, top_slots
from kvcache._layers import CacheSource, Site
from kvcache._layout import FORMATS, PageLayout, Plane
from kvcache._model import Model, ModelGroup, ModelOptions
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
from kvcache._publisher import EventPublisher
from kvcache._selection import PackedSequences, PaddedSequences, Positions
from kvcache._step import (
    PageNeed,
    PlannedGroup,
    PlannedSequence,
    PlannedTable,
    RowMoves,
    StepPlan,
    TransferGroup,
    Transfers,
)

if _typing.TYPE_CHECKING:
    from kvcache import compat as compat
    from kvcache import hf as hf
    from kvcache import offload as offload
    from kvcache import stores as stores
else:

    def __getattr__(name: str) -> object:
        """These load on first use: compat needs PyTorch, and hf Transformers too."""
        import importlib

        if name in ("compat", "hf", "offload", "stores"):
            return importlib.import_module(f"kvcache.{name}")
        raise AttributeError(f"module 'kvcache' has no attribute {name!r}")


__version__ = _version()

__all__ = [
    "FORMATS",
    "AttentionSource",
    "Batch",
    "BatchGroup",
    "Cache",
    "CacheGroup",
    "CacheSource",
    "Calibration",
    "Capacity",
    "DecodeOptions",
    "EncodeOptions",
    "Entry",
    "ErrorMetrics",
    "EventPublisher",
    "FaultCounts",
    "FaultError",
    "FaultRecord",
    "LaunchOptions",
    "LayerCoding",
    "Match",
    "Model",
    "ModelGroup",
    "ModelOptions",
    "OutOfPagesError",
    "PackedSequences",
    "PaddedSequences",
    "PageAllocator",
    "PageLayout",
    "PageNeed",
    "Plane",
    "PlannedGroup",
    "PlannedSequence",
    "PlannedTable",
    "PoolSpec",
    "Positions",
    "PrefixEvent",
    "Prompt",
    "Quantized",
    "Recurrence",
    "RowMoves",
    "SequenceInfo",
    "Site",
    "StateTensor",
    "StepPlan",
    "TransferGroup",
    "Transfers",
    "Window",
    "attend",
    "attention_workspace_bytes",
    "clear_pages",
    "compress",
    "compress_store",
    "copy_pages",
    "cuda_device_count",
    "dequantize",
    "first_state_position",
    "fit",
    "gather",
    "index_scores",
    "matmul",
    "measure_error",
    "merge_attention",
    "quantize",
    "slots_of",
    "state_layout_of",
    "store",
    "store_kv",
    "store_quantized",
    "tile_scales",
    "top_positions",
    "top_slots",
    "untile_scales",
    "with_exact_groups",
]
