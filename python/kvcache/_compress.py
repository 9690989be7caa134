"""DeepSeek-V4's compressor: CSA is ratio=4 with overlap, and HCA is ratio=128 without.

`kv` and `gate` are [tokens, dim], or [tokens, 2 * dim] with overlap. `bias` is [ratio, width].
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kvcache import _arrays, _core
from kvcache._arrays import Array
from kvcache._dense import Quantized, fields_of
from kvcache._launch import launch
from kvcache._layout import PageLayout, empty_planes
from kvcache._options import EncodeOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


def compress(
    kv: Array,
    gate: Array,
    *,
    ratio: int,
    overlap: bool = False,
    bias: Array | None = None,
    format: str | None = None,
    out: Any = None,
    dtype: Any = None,
    **options: Unpack[EncodeOptions],
) -> Any:
    """The [tokens // ratio, dim] entries of one sequence: float32, `dtype`, or as `out` is.

    With a `format` the result is a Quantized, and `out` is its planes.
    """
    shape = _arrays.shape_of("kv", kv)
    if len(shape) != 2:
        raise ValueError(f"kv: got shape {list(shape)}, needs [tokens, width]")
    count, dim = (
        shape[0] // max(_arrays.integer("ratio", ratio), 1),
        shape[1] // (2 if overlap is True else 1),
    )
    if format is None:
        out = _arrays.output(out, "kv", kv, (count, dim), dtype)
        launch("compress", kv, gate, ratio, overlap, bias, out, None, options)
        return out
    planes = empty_planes("kv", kv, (count,), format, dim) if out is None else out
    result = Quantized(format, _arrays.expect("out", planes, (dict,), "a dict of arrays"))
    launch("compress", kv, gate, ratio, overlap, bias, None, fields_of("out", result), options)
    return result


def compress_store(
    layout: PageLayout,
    pages: Array,
    page_table: Array,
    kv: Array,
    gate: Array,
    *,
    state: tuple[PageLayout, Array, Array],
    offsets: Array,
    starts: Array,
    ratio: int,
    overlap: bool = False,
    bias: Array | None = None,
    unsettled: Array | None = None,
    **options: Unpack[EncodeOptions],
) -> None:
    """Stores every entry that a ragged batch completes, in one kernel.

    Sequence i has rows [offsets[i], offsets[i + 1]) of `kv`, the first at position starts[i], and
    its last unsettled[i] tokens may be undone. `state` is the layout (see `state_layout_of`), pages
    and page table where raw rows wait for later calls, by token position.
    """
    if not isinstance(state, tuple) or len(state) != 3:
        raise TypeError(f"state: got {type(state).__name__}, needs (layout, pages, page_table)")
    inputs = (kv, gate, ratio, overlap, bias, offsets, starts, unsettled)
    launch("compress_store", layout, pages, page_table, *state, *inputs, options)


def state_layout_of(
    dim: int, dtype: Any, *, overlap: bool = False, rows_per_page: int = 64
) -> PageLayout:
    """The layout of the state for entries of `dim`, from inputs of `dtype`."""
    return PageLayout(
        **_core.state_layout_of(overlap, dim, _arrays.float_name(dtype), rows_per_page)
    )


def first_state_position(length: int, *, ratio: int, overlap: bool = False) -> int:
    """The first position whose state a sequence of this length needs. Earlier pages can go."""
    return _core.first_state_position(ratio, overlap, length)
