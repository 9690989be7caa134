"""Kernels on the caller's pages, which are uint8 [num_pages, page_bytes]."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvcache import _arrays, _selection
from kvcache._arrays import Array
from kvcache._launch import launch
from kvcache._layout import PageLayout, empty_planes, head_axes
from kvcache._options import DecodeOptions, EncodeOptions, LaunchOptions
from kvcache._selection import Selection

if TYPE_CHECKING:
    from typing_extensions import Unpack


def store(
    layout: PageLayout, pages: Array, slots: Array, rows: Array, **options: Unpack[EncodeOptions]
) -> None:
    """Quantizes rows and writes them to pages, in one kernel.

    Args:
        layout: The pages' layout.
        pages: uint8 `[num_pages, page_bytes]`, written in place.
        slots: Each token's slot, in any shape. A negative slot is skipped, and no other may appear
            twice.
        rows: bfloat16, float16 or float32 `[*slots.shape, heads, dim]`. With one head, the head
            axis may be left out.
        **options: The keys of `EncodeOptions`.

    Raises:
        ValueError: If a shape does not match or, on the CPU, a slot is past the end. A GPU skips
            such a slot, and counts it in `faults`.
    """
    launch("store", layout, pages, slots, rows, options)


def _options(name: str, options: EncodeOptions | None) -> Any:
    return {} if options is None else _arrays.expect(name, options, (dict,), "a dict of options")


def store_kv(
    layout: PageLayout,
    key_pages: Array,
    value_pages: Array,
    slots: Array,
    keys: Array,
    values: Array,
    *,
    value_layout: PageLayout | None = None,
    key_options: EncodeOptions | None = None,
    value_options: EncodeOptions | None = None,
    **options: Unpack[LaunchOptions],
) -> None:
    """Quantizes keys and values, and writes both to the same slots of their own pages.

    This is one kernel if keys and values have the same format and the same `search`. Padding and
    bad slots are treated as in `store`.

    Args:
        layout: The layout of the key pages.
        key_pages: uint8 `[num_pages, page_bytes]`, written in place.
        value_pages: The values' pages, written in place.
        slots: Each token's slot, in any shape.
        keys: Floats of `[*slots.shape, heads, dim]`.
        values: Floats of `[*slots.shape, heads, dim]`, with the width of the values' layout.
        value_layout: The layout of the value pages. The default is `layout`.
        key_options: A dict of `EncodeOptions` for the keys.
        value_options: A dict of `EncodeOptions` for the values.
        **options: The keys of `LaunchOptions`.
    """
    key_part = (layout, key_pages, keys, _options("key_options", key_options))
    value_layout = layout if value_layout is None else value_layout
    value_part = (value_layout, value_pages, values, _options("value_options", value_options))
    launch("store_kv", *key_part, *value_part, slots, options)


def store_quantized(
    layout: PageLayout,
    pages: Array,
    slots: Array,
    planes: Mapping[str, Array],
    **options: Unpack[LaunchOptions],
) -> None:
    """Copies rows that are already quantized into pages.

    Padding and bad slots are treated as in `store`.

    Args:
        layout: The pages' layout, whose format the rows must be in.
        pages: uint8 `[num_pages, page_bytes]`, written in place.
        slots: Each token's slot, in any shape.
        planes: Each of the format's planes by name, as from `gather` or `Quantized.planes`.
        **options: The keys of `LaunchOptions`.
    """
    launch("store_quantized", layout, pages, slots, _arrays.planes_of("planes", planes), options)


def gather(
    layout: PageLayout,
    pages: Array,
    slots: Selection,
    *,
    out: Mapping[str, Array] | None = None,
    skip_padding: bool = False,
    head_axis: bool = False,
    **options: Unpack[LaunchOptions],
) -> dict[str, Array]:
    """Copies rows out of pages as they are stored, without dequantizing them.

    Args:
        layout: The pages' layout.
        pages: uint8 `[num_pages, page_bytes]`.
        slots: An array of slots in any shape, or a `PaddedSequences`, `PackedSequences` or
            `Positions`. Padding, such as a negative slot, reads as zeros.
        out: An array for each plane, by name. By default new ones are allocated, and those of
            one-byte values are uint8.
        skip_padding: Whether to leave the padding's rows of `out` as they are, in place of zeroing
            them. It needs `out`.
        head_axis: Whether new planes have a head axis even when there is only one head.
        **options: The keys of `LaunchOptions`.

    Returns:
        A dict of "codes" and each other plane that the format has. Each is
        `[*tokens, heads, width]`, except that "row_scales" has no width axis.

    Raises:
        ValueError: If a shape does not match or, on the CPU, an index is past the end. A GPU gives
            zeros for such an index, and counts it in `faults`.
    """
    selection, tokens = _selection.fields_of(slots)
    if out is None:
        if skip_padding is True:
            raise ValueError("out: got none, but skip_padding needs the rows that it leaves")
        out = empty_planes(
            "pages", pages, (*tokens, *head_axes(layout, head_axis)), layout.format, layout.dim
        )
    planes = _arrays.planes_of("out", out)
    launch("gather", layout, pages, selection, planes, skip_padding, options)
    return planes


def dequantize(
    layout: PageLayout,
    pages: Array,
    slots: Selection,
    *,
    out: Array | None = None,
    dtype: Any = None,
    head_axis: bool = False,
    **options: Unpack[DecodeOptions],
) -> Array:
    """Reads rows from pages and decodes them to floats, in one kernel.

    Args:
        layout: The pages' layout.
        pages: uint8 `[num_pages, page_bytes]`.
        slots: An array of slots in any shape, or a `PaddedSequences`, `PackedSequences` or
            `Positions`. Padding, such as a negative slot, reads as zeros.
        out: The array to fill. With one head, it may have the head axis or not.
        dtype: bfloat16, float16 or float32 (the default), for a new result.
        head_axis: Whether a new result has a head axis even when there is only one head.
        **options: The keys of `DecodeOptions`, as the rows were stored with.

    Returns:
        `out` or a new array, of `[*tokens, heads, dim]`. The token axes are those of `slots`.

    Raises:
        ValueError: If a shape does not match or, on the CPU, an index is past the end. A GPU gives
            zeros for such an index, and counts it in `faults`.
    """
    selection, tokens = _selection.fields_of(slots)
    out = _arrays.output(
        out, "pages", pages, (*tokens, *head_axes(layout, head_axis), layout.dim), dtype
    )
    launch("dequantize", layout, pages, selection, out, options)
    return out


def copy_pages(
    layout: PageLayout,
    to: Array,
    to_ids: Array,
    source: Array,
    source_ids: Array,
    **options: Unpack[LaunchOptions],
) -> None:
    """Copies whole pages, as `to[to_ids] = source[source_ids]` would.

    A pair with a negative id is skipped. With the ids and one side on a GPU, the other side may be
    pinned host memory.

    Args:
        layout: The layout of both sides.
        to: uint8 `[num_pages, page_bytes]`, with an optional leading axis of layers.
        to_ids: The pages to write.
        source: The pages to copy from. It may be `to`, if no page is both read and written.
        source_ids: The page to read for each of `to_ids`.
        **options: The keys of `LaunchOptions`.
    """
    launch("copy_pages", layout, to, to_ids, source, source_ids, options)


def clear_pages(
    layout: PageLayout, pages: Array, page_ids: Array, **options: Unpack[LaunchOptions]
) -> None:
    """Zeroes whole pages, which then decode to zeros in every format.

    Args:
        layout: The pages' layout.
        pages: uint8 `[num_pages, page_bytes]`, with an optional leading axis of layers.
        page_ids: The pages to zero. A negative id is skipped.
        **options: The keys of `LaunchOptions`.
    """
    launch("clear_pages", layout, pages, page_ids, options)
