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
"""The names of the formats."""


@dataclass(frozen=True)
class Plane:
    """One part of every row of a page. The offset is in bytes, and the strides in elements."""

    name: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class PageLayout:
    """Where every byte of a page is. A slot is `page * rows_per_page + row`.

    A row is one head of one token, `dim` values wide. DeepSeek's formats know their own width.
    """

    format: str = "fp8"
    dim: int = 0
    _: KW_ONLY
    heads: int = 1
    rows_per_page: int = 64
    head_order: Literal["NHD", "HND"] = "NHD"
    page_bytes: int = field(init=False, compare=False)
    bytes_per_token: int = field(init=False, repr=False, compare=False)
    fingerprint: int = field(init=False, repr=False, compare=False)
    planes: tuple[Plane, ...] = field(init=False, repr=False, compare=False)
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
        """Of a row's part of a plane, in bytes from the first of contiguous pages."""
        return self._native.offset_of(slot, head, plane)

    def to_json(self) -> str:
        """The layout, its sizes and its planes."""
        return self._native.to_json()

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_from, tuple(spec_of(self).values())


def spec_of(layout: PageLayout) -> dict[str, Any]:
    """The keywords that make it."""
    _arrays.expect("layout", layout, (PageLayout,), "a kvcache.PageLayout")
    names = ("format", "dim", "heads", "rows_per_page", "head_order")
    return {name: getattr(layout, name) for name in names}


def layout_from(format: str, dim: int, heads: int, rows_per_page: int, order: Any) -> PageLayout:
    """Pickles name this function."""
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
