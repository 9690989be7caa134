"""DeepSeek-V4's compressor, which pools each run of `ratio` tokens into one entry."""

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
    """Runs DeepSeek-V4's compressor over one sequence, from its first token, in one kernel.

    Each run of `ratio` tokens becomes one entry. Channel by channel, the entry is the sum of the
    run's `kv` under the softmax of `gate + bias`. Tokens past the last whole run are left out.
    Compressed sparse attention (CSA) uses `ratio=4` with `overlap`, and heavily compressed
    attention (HCA) uses `ratio=128` without.

    Args:
        kv: Floats of `[tokens, width]`. The width is an entry's `dim`, which is at most 4,096, or
            twice that with `overlap`. On a GPU, rows must be aligned to 16 bytes.
        gate: The softmax's logits, with the shape and dtype of `kv`.
        ratio: The number of tokens in an entry, from 1 to 256.
        overlap: Whether an entry also pools the previous run. It then takes the first half of that
            run's columns, and the second half of its own.
        bias: `[ratio, width]`, added to `gate` by each token's place in its run.
        format: The format to quantize the entries to. By default they stay floats.
        out: The array to fill or, with `format`, a dict of planes.
        dtype: bfloat16, float16 or float32 (the default), for a new result with no `format`.
        **options: The keys of `EncodeOptions`, which apply to each entry. RoPE takes entry `i` to
            be at position `i * ratio`, so `positions` is refused, as are "halves" pairing and
            channel tables.

    Returns:
        The `[tokens // ratio, dim]` entries, as an array or, with `format`, as a `Quantized`.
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
    """Runs DeepSeek-V4's compressor over a ragged batch, and stores the entries in pages.

    One kernel stores every entry that the batch completes, computed as in `compress`. The rows of
    `kv` and `gate` that a later call needs wait in state pages. The stored bytes do not depend on
    how a sequence is cut into calls. A batch has at most 4,096 sequences, and a `Batch` has the
    `offsets`, `starts` and `unsettled` of a step.

    Args:
        layout: The layout of the entries' pages.
        pages: The entries' pages, as uint8 `[num_pages, page_bytes]`.
        page_table: `[sequences, pages]`, in which a sequence's entry `i` is at position `i`.
        kv: Floats of `[tokens, width]`. The width is an entry's `dim`, or twice that with
            `overlap`.
        gate: The softmax's logits, with the shape and dtype of `kv`.
        state: The `(layout, pages, page_table)` of the state pages. `state_layout_of` gives the
            layout. The table goes by token position, and needs pages from `first_state_position`
            on.
        offsets: `[sequences + 1]`. Sequence `i` has the rows of `kv` from `offsets[i]` up to
            `offsets[i + 1]`.
        starts: `[sequences]`, the position of each sequence's first row in this call.
        ratio: The number of tokens in an entry, from 1 to 256.
        overlap: Whether an entry also pools the previous run of `ratio` tokens.
        bias: `[ratio, width]`, added to `gate` by each token's place in its run.
        unsettled: `[sequences]`, how many of each sequence's last tokens may be undone, such as
            drafts. To roll back, pass a smaller start in the next call.
        **options: The keys of `EncodeOptions`, as `compress` takes them.
    """
    if not isinstance(state, tuple) or len(state) != 3:
        raise TypeError(f"state: got {type(state).__name__}, needs (layout, pages, page_table)")
    inputs = (kv, gate, ratio, overlap, bias, offsets, starts, unsettled)
    launch("compress_store", layout, pages, page_table, *state, *inputs, options)


def state_layout_of(
    dim: int, dtype: Any, *, overlap: bool = False, rows_per_page: int = 64
) -> PageLayout:
    """Returns the layout of the state pages that `compress_store` keeps between calls.

    A token has two heads there, its rows of `kv` and of `gate`, and neither is quantized.

    Args:
        dim: The width of an entry.
        dtype: The dtype of `kv` and `gate`.
        overlap: The compressor's `overlap`, which doubles the width of a row.
        rows_per_page: The number of tokens in a state page.
    """
    return PageLayout(
        **_core.state_layout_of(overlap, dim, _arrays.float_name(dtype), rows_per_page)
    )


def first_state_position(length: int, *, ratio: int, overlap: bool = False) -> int:
    """Returns the first position whose compressor state a sequence of `length` tokens needs.

    State pages that lie wholly before that position can be freed. `ratio` and `overlap` are those
    given to `compress_store`.
    """
    return _core.first_state_position(ratio, overlap, length)
