"""The arrangement of a page's bytes, and the shapes of quantized planes."""

from __future__ import annotations

import json
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from kvcache import _arrays, _core
from kvcache._arrays import Array

# For each format, its bits a code and the values at a row's end that stay bf16.
FORMAT_ROWS = {row["name"]: (row["code_bits"], row["tail"]) for row in _core.formats()}
FORMATS = tuple(FORMAT_ROWS)
"""The names of all formats, as `PageLayout` and `quantize` take them."""


@dataclass(frozen=True)
class Plane:
    """One part of every row of a page, described as a strided array."""

    name: str
    """One of "codes", "block_scales", "row_scales", "refinement" and "tail"."""
    dtype: str
    """The name of the elements' dtype, such as "float8_e4m3fn". FP4 codes are two to a uint8."""
    offset: int
    """The plane's distance from the start of its page, in bytes."""
    shape: tuple[int, ...]
    """Rows and heads in the layout's `head_order`, then the width unless it is "row_scales"."""
    strides: tuple[int, ...]
    """The stride of each axis, in elements."""


@dataclass(frozen=True)
class PageLayout:
    """The position of every byte in a page.

    A row is one head of one token, `dim` values wide. A page holds the rows of `rows_per_page`
    tokens, and a token's slot is `page * rows_per_page + row`. The constructor takes `format`,
    `dim`, `heads`, `rows_per_page` and `head_order`, and computes the other fields. A layout is
    immutable, hashable and picklable.

    Kernels take pages as uint8 `[num_pages, page_bytes]`, with an address and a page stride that
    are multiples of 16. If a format's only plane is its codes, kernels that work on rows also take
    that plane itself, as a typed `[num_pages, *plane.shape]` array with your own strides.

    Raises:
        ValueError: If the format is unknown or does not take that width, or a page would be over 1
            GiB.
    """

    format: str = "fp8"
    """How rows are quantized, as one of the names in `FORMATS`."""
    dim: int = 0
    """The number of values in a row. With 0, each of DeepSeek's formats takes its only width."""
    _: KW_ONLY
    heads: int = 1
    """The number of KV heads, and so of rows, that each token has."""
    rows_per_page: int = 64
    """The number of tokens in a page, which vLLM calls the block size."""
    head_order: Literal["NHD", "HND"] = "NHD"
    """The order of a plane's axes. "NHD" is `[rows, heads, ...]`, and "HND" has heads first."""
    page_bytes: int = field(init=False, compare=False)
    """The size of one page, with the padding at its end."""
    bytes_per_token: int = field(init=False, repr=False, compare=False)
    """The bytes of one token over all its heads, without the page's padding."""
    fingerprint: int = field(init=False, repr=False, compare=False)
    """A 64-bit hash that is equal for equal layouts, on every machine and in every release."""
    planes: tuple[Plane, ...] = field(init=False, repr=False, compare=False)
    """The parts of a page, such as its codes and its scales."""
    _native: _core.Layout = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        native = _core.Layout(self)
        facts = json.loads(native.to_json())
        vars(self).update(
            {name: facts[name] for name in ("dim", "heads", "rows_per_page", "page_bytes")},
            bytes_per_token=facts["bytes_per_token"],
            fingerprint=int(facts["fingerprint"], 16),
            planes=tuple(
                Plane(p["name"], p["dtype"], p["offset"], tuple(p["shape"]), tuple(p["strides"]))
                for p in facts["planes"]
            ),
            _native=native,
        )

    def offset_of(self, slot: int, head: int = 0, plane: str = "codes") -> int:
        """Returns where one row's part of a plane starts, in bytes from the start of page 0.

        The pages are taken to be contiguous, and `plane` is the name of one of `planes`.
        """
        return self._native.offset_of(slot, head, plane)

    def to_json(self) -> str:
        """Returns the layout, its sizes, its fingerprint and its planes as a JSON object."""
        return self._native.to_json()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the layout as its constructor's arguments."""
        return layout_from, tuple(spec_of(self).values())


def spec_of(layout: PageLayout) -> dict[str, Any]:
    """Returns the keyword arguments that construct `layout`."""
    _arrays.expect("layout", layout, (PageLayout,), "a kvcache.PageLayout")
    names = ("format", "dim", "heads", "rows_per_page", "head_order")
    return {name: getattr(layout, name) for name in names}


def layout_from(format: str, dim: int, heads: int, rows_per_page: int, order: Any) -> PageLayout:
    """Constructs a layout from positional arguments. Pickles refer to this function by name."""
    return PageLayout(format, dim, heads=heads, rows_per_page=rows_per_page, head_order=order)


def head_axes(layout: PageLayout, even_one: bool) -> tuple[int, ...]:
    _arrays.expect("layout", layout, (PageLayout,), "a kvcache.PageLayout")
    _arrays.expect("head_axis", even_one, (bool,), "a bool")
    return (layout.heads,) if even_one or layout.heads > 1 else ()


def plane_rows(format: str, dim: int, block_size: int) -> tuple[tuple[str, str, int], ...]:
    """Each plane's name, dtype and width. One-byte dtypes are uint8, which every library has."""
    return tuple(
        (row["name"], "uint8" if row["dtype"].startswith("float8") else row["dtype"], row["width"])
        for row in _core.plane_rows(format, dim, block_size)
    )


def tiled_shape(rows: int, columns: int) -> tuple[int, int]:
    return (rows + 127) // 128 * 128, (columns + 3) // 4 * 4


def empty_planes(
    like_name: str,
    like: Array,
    leading: Sequence[int],
    format: str,
    dim: int,
    block_size: int = 0,
    tiled: bool = False,
) -> dict[str, Array]:
    rows = 1
    for size in leading:
        rows *= size
    planes = {}
    for name, dtype, width in plane_rows(format, operator.index(dim), block_size):
        shape = tuple(leading) if name == "row_scales" else (*leading, width)
        if tiled and name == "block_scales":
            shape = tiled_shape(rows, width)
        planes[name] = _arrays.empty(like_name, like, shape, dtype)
    return planes
