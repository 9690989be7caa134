"""How keys, or values, go into pages and come back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, cast

import torch
from torch import Tensor

from kvcache._arrays import expect
from kvcache._layout import FORMATS, PageLayout
from kvcache._options import DecodeOptions, EncodeOptions

Search = Literal["none", "quick", "thorough"]

_UNQUANTIZED = ("bf16", "fp16", "fp32")
ROWS_PER_PAGE = 16


@dataclass(frozen=True)
class Coding:
    """`channels` is an offset and a scale of [layers, heads, dim]. `plain` leaves out all but the
    format, as for exact rows."""

    name: Literal["key", "value"]
    format: str
    rotate: bool
    search: Search
    channels: tuple[Tensor, Tensor] | None
    plain: bool = False

    def layout(self, rows: Tensor) -> PageLayout:
        """For a model's rows of [batch, heads, tokens, dim]."""
        _, heads, _, dim = rows.shape
        if self.channels is not None and self.channels[0].shape[1:] != (heads, dim):
            raise ValueError(
                f"calibration: got {self.name}s of {list(self.channels[0].shape[1:])}, "
                f"needs the model's [{heads}, {dim}]"
            )
        return PageLayout(self.format, dim, heads=heads, rows_per_page=ROWS_PER_PAGE)

    def options(
        self, layer: int, dim: int, device: torch.device
    ) -> tuple[EncodeOptions, DecodeOptions]:
        """For a store and for a read."""
        read: DecodeOptions = {}
        if self.plain or self.format in _UNQUANTIZED:
            return {}, read
        if self.format.endswith("_static"):
            read["scale"] = 1.0
        if self.rotate:
            read["rotation"] = min(dim & -dim, 128)
        if self.channels is not None:
            offset, scale = (table[layer].to(device, copy=True) for table in self.channels)
            read["channel_offset"], read["channel_scale"] = offset, scale
        store = cast("EncodeOptions", dict(read))
        if self.format.startswith("nvfp4"):
            store["search"] = self.search
        return store, read


def _table(calibration: Mapping[str, Tensor], name: str, layers: int) -> Tensor:
    table = calibration.get(name)
    if not isinstance(table, Tensor):
        raise ValueError(f"calibration: got no tensor {name}, needs the result of calibrate")
    if table.ndim != 3 or len(table) != layers:
        raise ValueError(
            f"calibration: got {name} of {list(table.shape)}, needs [{layers} layers, heads, dim]"
        )
    table = table.detach().float().contiguous().clone()
    lowest = 1e-30 if name.endswith("scale") else -1e30
    if not ((table >= lowest) & (table <= 1e30)).all():
        raise ValueError(f"calibration: got {name} out of range, needs {lowest} to 1e+30")
    return table


def coding_of(
    name: Literal["key", "value"],
    format: str,
    rotate: bool,
    search: Search,
    calibration: Mapping[str, Tensor] | None,
    layers: int,
) -> Coding:
    """Checks a PagedCache's arguments, so that a mistake shows before the model runs."""
    if format not in FORMATS:
        argument = "format" if name == "key" else "value_format"
        raise ValueError(f"{argument}: got {format!r}, needs one of {', '.join(FORMATS)}")
    expect("rotate", rotate, (bool,), "a bool")
    if search not in ("none", "quick", "thorough"):
        raise ValueError(f"search: got {search!r}, needs one of none, quick, thorough")
    if calibration is None:
        return Coding(name, format, rotate, search, None)
    offset, scale = (_table(calibration, f"{name}_{kind}", layers) for kind in ("offset", "scale"))
    if offset.shape != scale.shape:
        raise ValueError(
            f"calibration: got {name}_scale of {list(scale.shape)}, needs {list(offset.shape)}"
        )
    return Coding(name, format, rotate, search, (offset, scale))
