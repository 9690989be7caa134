"""A paged, quantized KV cache for LLM servers.

Start from `Cache`, which owns pages, page tables and a prefix cache. An engine with its own block
manager needs only a `PageLayout` and the kernels, such as `store_kv` and `attend`.

The reference uses these terms:

- A **row** is one head of one token, `dim` values wide. A **page** holds the rows of
  `rows_per_page` tokens, and a **slot** is `page * rows_per_page + row`.
- A **plane** is one part of every row, such as its quantized codes or its scales.
- A **group** is a set of layers that share a layout, a pool of pages and a page table.
- A **step** is one forward pass, from `Cache.reserve` to `Cache.commit`. A **draft** is a
  speculative token, which the commit may reject.
- A **block** is the shortest run of tokens that fills whole pages in every group, and is the unit
  of prefix caching. A **checkpoint** is what the groups with a sliding window or a recurrent state
  need in order to continue from the end of a block.
- **Exact rows** are a second copy of a sequence's first and latest rows, in a wider format.

These rules hold for every call:

- Arrays are PyTorch, CuPy or NumPy arrays, and are never copied or converted. Results are arrays of
  the same library, and take no part in autograd. Index arrays, such as slots and page tables, are
  int32 or int64.
- GPU work is enqueued on the current stream of the arrays' library. A kernel call does not wait for
  the device, and can be captured in a CUDA graph.
- A negative slot, position or page id is padding. Stores and attention skip it, and reads give
  zeros for it.
- An index past the end never touches memory. The CPU raises `ValueError`. A GPU skips the row, and
  counts it in the `FaultRecord` given as `faults`.
- An argument of the wrong type or an unknown keyword raises `TypeError`, and any other bad argument
  raises `ValueError`. A refused call changes nothing. Running out of memory raises `MemoryError`,
  and a CUDA error raises `RuntimeError`.

Later releases may add fields to the dataclasses, so read and pass fields by name.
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
from kvcache._device import check_device, default_device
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
        """Imports a submodule on first use, since compat needs PyTorch and hf Transformers too."""
        import importlib

        if name in ("compat", "hf", "offload", "stores"):
            return importlib.import_module(f"kvcache.{name}")
        raise AttributeError(f"module 'kvcache' has no attribute {name!r}")


__version__ = _version()
"""The library's version, as a string."""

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
    "check_device",
    "clear_pages",
    "compress",
    "compress_store",
    "copy_pages",
    "cuda_device_count",
    "default_device",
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
