"""Kernels on your own pages, which are uint8 [num_pages, page_bytes].

A negative slot is padding: a store skips it, and a read gives zeros. An index past the end raises
ValueError on the CPU. A GPU skips that row, and counts it in `faults`.
"""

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
    """Quantizes rows of [*slots.shape, heads, dim] into pages. One head needs no axis."""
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
    """Stores keys and values to the same slots: in one launch if format and search are equal."""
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
    """Copies rows that are already quantized, such as those of `gather`, into pages."""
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
    """Copies rows out as they are stored: "codes", and each other plane that the format has.

    New planes of one-byte values are uint8. `skip_padding` leaves the padding's rows of `out` as
    they are, in place of zeros. `head_axis` is as in `dequantize`.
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
    """Decodes rows to [*slots.shape, heads, dim]: into `out`, as `dtype`, or as float32.

    With one head, a new result has that axis only with `head_axis`. `out` may have either shape.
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
    """to[to_ids] = source[source_ids]. Pages may have a leading axis of layers."""
    launch("copy_pages", layout, to, to_ids, source, source_ids, options)


def clear_pages(
    layout: PageLayout, pages: Array, page_ids: Array, **options: Unpack[LaunchOptions]
) -> None:
    """pages[page_ids] = 0. Pages may have a leading axis of layers."""
    launch("clear_pages", layout, pages, page_ids, options)
