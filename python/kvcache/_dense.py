"""Quantized tensors outside pages. A row is the last axis."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from kvcache import _arrays, _core
from kvcache._arrays import Array, shape_of
from kvcache._launch import launch
from kvcache._layout import FORMAT_ROWS, empty_planes, tiled_shape
from kvcache._options import DecodeOptions, EncodeOptions, LaunchOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """A quantized tensor: its planes by name, as `gather` gives them.

    `block_size` is for mxfp4 and kvfp4, with 0 for the format's own. `tiled` says that the block
    scales are in Blackwell's layout.
    """

    format: str
    planes: dict[str, Array]
    _: KW_ONLY
    block_size: int = 0
    tiled: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the tensor that it stands for."""
        if _arrays.expect("format", self.format, (str,), "a str") not in FORMAT_ROWS:
            raise ValueError(f"format: got {self.format!r}, needs one of {', '.join(FORMAT_ROWS)}")
        bits, tail = FORMAT_ROWS[self.format]
        shape = shape_of("codes", _arrays.planes_of("planes", self.planes).get("codes"))
        if not shape:
            raise ValueError("codes: got a scalar, needs at least one axis")
        *leading, width = shape
        return (*leading, (2 * width if bits == 4 else width) + tail)

    def dequantize(
        self,
        indices: Array | None = None,
        *,
        out: Array | None = None,
        dtype: Any = None,
        **options: Unpack[DecodeOptions],
    ) -> Array:
        """Decodes all of it, or only `indices` of its first axis. Negative ones give zeros."""
        shape = self.shape if indices is None else (*shape_of("indices", indices), *self.shape[1:])
        out = _arrays.output(out, "codes", self.planes["codes"], shape, dtype)
        launch("dequantize_dense", fields_of("self", self), indices, out, options)
        return out

    def __repr__(self) -> str:
        return f"Quantized({self.format!r}, shape={self.shape}, planes={list(self.planes)})"


def fields_of(name: str, quantized: Quantized) -> dict[str, Any]:
    """What the extension takes."""
    _arrays.expect(name, quantized, (Quantized,), "a kvcache.Quantized")
    names = ("format", "planes", "block_size", "tiled")
    return {field: getattr(quantized, field) for field in names}


def quantize(
    rows: Array,
    format: str = "fp8",
    *,
    block_size: int = 0,
    tiled: bool = False,
    out: dict[str, Array] | None = None,
    **options: Unpack[EncodeOptions],
) -> Quantized:
    """Quantizes a tensor of any leading shape, into new planes or those of `out`."""
    if out is None:
        shape = shape_of("rows", rows) or (0,)
        out = empty_planes("rows", rows, shape[:-1], format, shape[-1], block_size, tiled is True)
    result = Quantized(
        format,
        _arrays.expect("out", out, (dict,), "a dict of arrays"),
        block_size=block_size,
        tiled=tiled,
    )
    launch("quantize", rows, fields_of("out", result), options)
    return result


def tile_scales(scales: Array, **options: Unpack[LaunchOptions]) -> Array:
    """One-byte scales of [rows, columns] in Blackwell's layout, as uint8 padded to 128 x 4."""
    shape = shape_of("scales", scales)
    if len(shape) != 2:
        raise ValueError(f"scales: got shape {list(shape)}, needs [rows, columns]")
    tiled = _arrays.empty("scales", scales, tiled_shape(*shape), "uint8")
    launch("tile_scales", scales, tiled, options)
    return tiled


def untile_scales(tiled: Array, rows: int, columns: int, **options: Unpack[LaunchOptions]) -> Array:
    """The uint8 [rows, columns] that `tile_scales` was given."""
    shape = _arrays.size("rows", rows), _arrays.size("columns", columns)
    scales = _arrays.empty("tiled", tiled, shape, "uint8")
    launch("untile_scales", tiled, scales, options)
    return scales


def matmul(
    a: Quantized,
    b: Quantized,
    *,
    alpha: float | Array | None = None,
    out: Array | None = None,
    dtype: Any = None,
    **options: Unpack[LaunchOptions],
) -> Array:
    """alpha * a @ b.T for nvfp4 or nvfp4_static operands. Fold static scales into `alpha`."""
    operands = fields_of("a", a), fields_of("b", b)
    shape = a.shape[0], b.shape[0]
    out = _arrays.output(out, "a", a.planes["codes"], shape, dtype)
    launch("matmul", *operands, out, alpha, options)
    return out


@dataclass(frozen=True)
class ErrorMetrics:
    """PSNR is in dB, against the reference's largest magnitude."""

    mse: float
    mae: float
    psnr: float
    relative_error: float
    cosine: float


def measure_error(reference: Array, approximation: Array) -> ErrorMetrics:
    """Compares two contiguous arrays in float64. It copies GPU arrays to the host, and waits."""
    return ErrorMetrics(**_core.measure_error(reference, approximation))
