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
    """A quantized tensor outside pages, as `quantize` returns it. A row is its last axis.

    You can also construct one over planes of your own, such as those that `gather` returns.
    """

    format: str
    """How the rows are quantized, as one of the names in `FORMATS`."""
    planes: dict[str, Array]
    """The arrays by name, which are "codes" and each other plane that the format has.

    Each has the tensor's leading axes and then its own width. "row_scales" has only the leading
    axes.
    """
    _: KW_ONLY
    block_size: int = 0
    """For `mxfp4` and `kvfp4`, how many values share a scale.

    It is 16, 32, 64 or 128, or 0 for the format's own.
    """
    tiled: bool = False
    """Whether "block_scales" is in the tiled layout of Blackwell's GEMMs. See `tile_scales`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor once it is dequantized."""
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
        """Decodes the whole tensor, or chosen indices of its first axis, to floats.

        Args:
            indices: Indices into the first axis, in any shape. A negative one gives zeros.
            out: The array to fill.
            dtype: bfloat16, float16 or float32 (the default), for a new result.
            **options: The keys of `DecodeOptions`, as the tensor was quantized with.

        Returns:
            `out` or a new array, of `shape`. With `indices`, their axes replace the first.
        """
        shape = self.shape if indices is None else (*shape_of("indices", indices), *self.shape[1:])
        out = _arrays.output(out, "codes", self.planes["codes"], shape, dtype)
        launch("dequantize_dense", fields_of("self", self), indices, out, options)
        return out

    def __repr__(self) -> str:
        return f"Quantized({self.format!r}, shape={self.shape}, planes={list(self.planes)})"


def fields_of(name: str, quantized: Quantized) -> dict[str, Any]:
    """Returns the fields of the argument `name`, for the extension."""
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
    """Quantizes a dense tensor, with no pages. Each row along the last axis is coded alone.

    Args:
        rows: bfloat16, float16 or float32, with any leading axes. A static scale for each head
            needs `[tokens, heads, dim]`.
        format: One of the names in `FORMATS`.
        block_size: For `mxfp4` and `kvfp4`, how many values share a scale: 16, 32, 64 or 128, or 0
            for the format's own.
        tiled: Whether to write the block scales in the tiled layout of `tile_scales`.
        out: An array for each plane, by name. By default new ones are allocated, and those of
            one-byte values are uint8.
        **options: The keys of `EncodeOptions`.
    """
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
    """Rearranges block scales into the tiles of 128 by 4 that Blackwell's GEMMs read.

    Args:
        scales: One-byte scales of `[rows, columns]`.
        **options: The keys of `LaunchOptions`.

    Returns:
        A new uint8 array, padded with zeros to a multiple of 128 rows and of 4 columns.
    """
    shape = shape_of("scales", scales)
    if len(shape) != 2:
        raise ValueError(f"scales: got shape {list(shape)}, needs [rows, columns]")
    tiled = _arrays.empty("scales", scales, tiled_shape(*shape), "uint8")
    launch("tile_scales", scales, tiled, options)
    return tiled


def untile_scales(tiled: Array, rows: int, columns: int, **options: Unpack[LaunchOptions]) -> Array:
    """Undoes `tile_scales`.

    Args:
        tiled: The scales in their tiled layout.
        rows: The number of rows before tiling and padding.
        columns: The number of columns before tiling and padding.
        **options: The keys of `LaunchOptions`.

    Returns:
        A new uint8 array of `[rows, columns]`.
    """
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
    """Computes `alpha * a @ b.T` from two NVFP4 matrices.

    Products are exact, and are summed in float32.

    Args:
        a: `[m, k]` in `nvfp4` or `nvfp4_static`, with linear or tiled block scales. `k` is a
            multiple of 32.
        b: `[n, k]`, in either of the same formats.
        alpha: A number, or a float32 array of one value. The default is 1. Row scales are applied
            for you, but static scales must be folded into `alpha`.
        out: The array to fill.
        dtype: bfloat16, float16 or float32 (the default), for a new result.
        **options: The keys of `LaunchOptions`.

    Returns:
        `out` or a new array, of `[m, n]`.
    """
    operands = fields_of("a", a), fields_of("b", b)
    shape = a.shape[0], b.shape[0]
    out = _arrays.output(out, "a", a.planes["codes"], shape, dtype)
    launch("matmul", *operands, out, alpha, options)
    return out


@dataclass(frozen=True)
class ErrorMetrics:
    """How far an approximation is from its reference, as `measure_error` reports it."""

    mse: float
    """The mean squared error."""
    mae: float
    """The mean absolute error."""
    psnr: float
    """The peak signal-to-noise ratio in dB, whose peak is the reference's largest magnitude.

    It is infinite if the two arrays are equal.
    """
    relative_error: float
    """The norm of the difference, over the norm of the reference."""
    cosine: float
    """The cosine similarity. It is 1 if both arrays are all zeros, and 0 if only one is."""


def measure_error(reference: Array, approximation: Array) -> ErrorMetrics:
    """Compares two contiguous float arrays of one shape, summing in float64.

    It copies GPU arrays to the host and waits for them, so keep it off a hot path.
    """
    return ErrorMetrics(**_core.measure_error(reference, approximation))
