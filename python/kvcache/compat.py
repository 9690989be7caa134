"""Drop-in replacements for SGLang's and vLLM's cache functions, on kvcache's kernels.

Each has the name and signature of its original, so a trial is one changed import. The module needs
PyTorch, and its calls can be traced by `torch.compile`. docs/compat.md lists where the results
differ from the originals'.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Literal

import torch

import kvcache
import kvcache.torch_ops
from kvcache._layout import layout_from, tiled_shape

__all__ = [
    "FP4MXBlock16KVQuantizeUtil",
    "KVFP4QuantizeUtil",
    "MXFP4QuantizeUtil",
    "cp_gather_indexer_k_quant_cache",
    "cutlass_scaled_fp4_mm",
    "fusedQuantizeNv",
    "fused_store_index_k_cache",
    "indexer_k_quant_and_cache",
    "reshape_and_cache_flash",
    "to_blocked",
]

_cached_layout = functools.lru_cache(maxsize=256)(layout_from)
_PLAIN_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_layout(format: str, dim: int, heads: int, rows: int) -> kvcache.PageLayout:
    return _cached_layout(format, dim, heads, rows, "NHD")


def _layout(format: str, dim: int, heads: int, rows: int) -> kvcache.PageLayout:
    """Returns a cached layout. `operator.index` fixes sizes that a tracer would make symbolic."""
    layout: kvcache.PageLayout = _constant_layout(
        format, operator.index(dim), operator.index(heads), operator.index(rows)
    )
    return layout


def _indexer_pages(
    kv_cache: torch.Tensor, format: str, dim: int
) -> tuple[kvcache.PageLayout, torch.Tensor]:
    """Views vLLM's indexer cache as our pages.

    Its shape is [blocks, block_size, dim + 4], but its bytes are in planes, as ours are.
    """
    if kv_cache.dim() != 3:
        raise ValueError(f"kv_cache: got shape {list(kv_cache.shape)}, needs three axes")
    blocks, rows, width = kv_cache.shape
    pages = kv_cache.view(torch.uint8).view(blocks, rows * width)
    layout = _layout(format, dim, 1, rows)
    return layout, pages[:, : layout.page_bytes]


def fused_store_index_k_cache(
    key: torch.Tensor,
    index_k_with_scale: torch.Tensor,
    out_cache_loc: torch.Tensor,
    page_size: int = 64,
    dcp_size: int = 1,
    dcp_rank: int = 0,
) -> None:
    """Quantizes DeepSeek's indexer keys into `fp8` pages, as SGLang's function does.

    Args:
        key: Floats of `[..., 128]`, with a row for each token.
        index_k_with_scale: The pages, as uint8 `[num_pages, page_bytes]`, written in place.
        out_cache_loc: Each token's slot. A negative slot is skipped.
        page_size: The number of tokens in a page.
        dcp_size: The number of ranks in decode context parallelism. Slot `s` is slot
            `s // dcp_size` of rank `s % dcp_size`.
        dcp_rank: This rank, which stores only its own slots.

    Raises:
        ValueError: Unless `dcp_rank` is from 0 to `dcp_size - 1`.
    """
    if not 0 <= dcp_rank < dcp_size:
        raise ValueError(f"dcp_rank: got {dcp_rank}, needs 0 or more and under dcp_size {dcp_size}")
    slots = out_cache_loc
    if dcp_size > 1:
        slots = torch.where(slots % dcp_size == dcp_rank, slots // dcp_size, -1)
    rows = key if key.dim() == 2 else key.view(-1, key.shape[-1])
    layout = _layout("fp8", rows.shape[1], 1, page_size)
    kvcache.store(layout, index_k_with_scale, slots, rows)


def indexer_k_quant_and_cache(
    k: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    quant_block_size: int,
    kv_cache_dtype: str,
) -> None:
    """Quantizes DeepSeek's indexer keys into FP8 pages, as vLLM's function does.

    Args:
        k: Floats of `[tokens, dim]`. Rows past the length of `slot_mapping` are ignored.
        kv_cache: The pages, as bytes of `[blocks, block_size, dim + 4]`, written in place.
        slot_mapping: Each token's slot. A negative slot is skipped.
        quant_block_size: The number of values that share a scale, which must be `dim`.
        kv_cache_dtype: "ue8m0" or "mxfp8" for scales that are powers of two, and anything else for
            free float32 scales. With "mxfp8", which vLLM uses on sm_100, a scale is stored as four
            equal E8M0 bytes.

    Raises:
        ValueError: If `quant_block_size` is not `dim`, or `kv_cache` does not have three axes.
    """
    dim = k.shape[-1]
    if quant_block_size != dim:
        raise ValueError(f"quant_block_size: got {quant_block_size}, needs the head size {dim}")
    format = "fp8_pow2" if kv_cache_dtype in ("ue8m0", "mxfp8") else "fp8"
    layout, pages = _indexer_pages(kv_cache, format, dim)
    rows = k[: slot_mapping.shape[0]]
    if kv_cache_dtype != "mxfp8":
        kvcache.store(layout, pages, slot_mapping, rows)
        return
    planes = kvcache.quantize(rows, format).planes
    exponents = planes["row_scales"].view(torch.int32).bitwise_right_shift_(23)
    exponents.mul_(0x01010101)
    kvcache.store_quantized(layout, pages, slot_mapping, planes)


def cp_gather_indexer_k_quant_cache(
    kv_cache: torch.Tensor,
    dst_k: torch.Tensor,
    dst_scale: torch.Tensor,
    block_table: torch.Tensor,
    cu_seq_lens: torch.Tensor,
) -> None:
    """Gathers whole sequences' indexer keys, still quantized, as vLLM's function does.

    Rows of the outputs that no sequence fills stay as they are.

    Args:
        kv_cache: The pages, as bytes of `[blocks, block_size, width + 4]`.
        dst_k: The output for the FP8 or FP4 codes, as bytes of `[tokens, width]`.
        dst_scale: The output for the scales, as bytes of `[tokens, 4]`.
        block_table: Each sequence's page ids, as `[sequences, pages]`.
        cu_seq_lens: The sequences' cumulative lengths, as `[sequences + 1]`.
    """
    tokens, dim = dst_k.shape
    kvcache.gather(
        *_indexer_pages(kv_cache, "fp8", dim),
        kvcache.PackedSequences(block_table, cu_seq_lens, tokens),
        out={"codes": dst_k, "row_scales": dst_scale.view(torch.float32)},
        skip_padding=True,
    )


def reshape_and_cache_flash(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
) -> None:
    """Stores keys and values in FlashAttention's paged caches, as vLLM's function does.

    Args:
        key: Floats of `[tokens, heads, dim]`. Rows past the length of `slot_mapping` are ignored.
        value: The values, in the same form as `key`.
        key_cache: `[blocks, block_size, heads, dim]` with NHD or HND strides, written in place.
        value_cache: The values' cache, in the same form as `key_cache`.
        slot_mapping: Each token's slot. A negative slot is skipped.
        kv_cache_dtype: "fp8" or "fp8_e4m3" to quantize. "auto", "bfloat16" or "float16" stores
            floats of the cache's own dtype.
        k_scale: The keys' FP8 scale, as float32 with one value or one for each head.
        v_scale: The values' FP8 scale, in the same form. A cache of floats uses neither scale.

    Raises:
        ValueError: For any other `kv_cache_dtype`, such as E5M2 or NVFP4.
    """
    quantized = kv_cache_dtype in ("fp8", "fp8_e4m3")
    if quantized:
        format = "fp8_static"
    elif kv_cache_dtype in ("auto", "bfloat16", "float16") and key_cache.dtype in _PLAIN_FORMATS:
        format = _PLAIN_FORMATS[key_cache.dtype]
    else:
        raise ValueError(
            f"kv_cache_dtype: got {kv_cache_dtype!r} for a {key_cache.dtype} cache, "
            "needs fp8 or fp8_e4m3, or auto for a cache of floats"
        )
    _, rows, heads, key_dim = key_cache.shape
    # vLLM pads the keys and values for its graphs, but not the slots.
    tokens = slot_mapping.shape[0]
    kvcache.store_kv(
        _layout(format, key_dim, heads, rows),
        key_cache,
        value_cache,
        slot_mapping,
        key if key.shape[0] == tokens else key[:tokens],
        value if value.shape[0] == tokens else value[:tokens],
        value_layout=_layout(format, value_cache.shape[-1], heads, rows),
        key_options={"scale": k_scale if quantized else None},
        value_options={"scale": v_scale if quantized else None},
    )


class KVFP4QuantizeUtil:
    """SGLang's FP4 KV quantizer, with E2M1 codes and an E8M0 scale for each 16 values.

    This is the format `kvfp4`.
    """

    @staticmethod
    def batched_quantize(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Quantizes floats of `[B, M, N]`.

        Returns:
            The uint8 codes of `[B, M, N / 2]`, and the uint8 scales of `[B, M * N / 16]`.
        """
        b, m, n = tensor.shape
        planes = kvcache.quantize(tensor if n % 16 == 0 else tensor.view(b, m * n), "kvfp4").planes
        return planes["codes"].view(b, m, n // 2), planes["block_scales"].view(b, m * n // 16)

    @staticmethod
    def batched_dequantize(
        quant_tensor: torch.Tensor, scale_factors: torch.Tensor, dtype: torch.dtype = torch.bfloat16
    ) -> torch.Tensor:
        """Decodes the codes and scales of `batched_quantize` to `[B, M, N]` floats of `dtype`."""
        b, m, half = quant_tensor.shape
        planes = {"codes": quant_tensor.reshape(b, m * half), "block_scales": scale_factors}
        rows: torch.Tensor = kvcache.Quantized("kvfp4", planes).dequantize(dtype=dtype)
        return rows.view(b, m, 2 * half)


FP4MXBlock16KVQuantizeUtil = KVFP4QuantizeUtil
"""The name of `KVFP4QuantizeUtil` in later releases of SGLang."""


def _as_blocks(tensor: torch.Tensor, block: int) -> torch.Tensor:
    """Reshapes to rows of one block if `block` does not divide the width.

    SGLang's blocks run on from one row to the next.
    """
    return tensor if tensor.shape[-1] % block == 0 else tensor.reshape(-1, block)


class MXFP4QuantizeUtil:
    """SGLang's MXFP4 quantizer, with E2M1 codes and an E8M0 scale for each block of values.

    An instance holds the codes of one tensor, as `quantize` returns them.

    Args:
        original_shape: The tensor's shape before it was quantized.
        original_dtype: The tensor's dtype before it was quantized.
        quantized_data: The tensor's codes.
    """

    def __init__(
        self, original_shape: torch.Size, original_dtype: torch.dtype, quantized_data: torch.Tensor
    ) -> None:
        self.original_shape = original_shape
        """The tensor's shape before it was quantized."""
        self.original_dtype = original_dtype
        """The tensor's dtype before it was quantized."""
        self.quantized_data = quantized_data
        """The uint8 codes, two to a byte, so the last axis is half as long as the tensor's."""

    @classmethod
    def quantize(
        cls, input: torch.Tensor, block_size: int | None
    ) -> tuple[MXFP4QuantizeUtil, torch.Tensor]:
        """Quantizes a tensor of floats to MXFP4.

        Args:
            input: The tensor, in any shape.
            block_size: How many values share a scale: 16, 32, 64 or 128. None means 32.

        Returns:
            An instance with the codes in `quantized_data`, and the uint8 scales of `[blocks, 1]`.
        """
        block = 32 if block_size is None else block_size
        planes = kvcache.quantize(_as_blocks(input, block), "mxfp4", block_size=block).planes
        codes = planes["codes"].view(*input.shape[:-1], input.shape[-1] // 2)
        return cls(input.shape, input.dtype, codes), planes["block_scales"].view(-1, 1)

    @classmethod
    def dequantize(
        cls,
        quantized_data: torch.Tensor | MXFP4QuantizeUtil,
        dtype: torch.dtype,
        scale: torch.Tensor,
        block_sizes: Mapping[int, int] | list[int] | tuple[int, ...],
    ) -> torch.Tensor:
        """Decodes the result of `quantize` to floats of the original shape.

        Args:
            quantized_data: The codes, or the instance that holds them.
            dtype: The result's dtype.
            scale: The scales that `quantize` returned.
            block_sizes: A list, tuple or dict in which `block_sizes[-1]` is the block size.
        """
        if isinstance(quantized_data, MXFP4QuantizeUtil):
            quantized_data = quantized_data.quantized_data
        block = block_sizes[-1]
        codes = _as_blocks(quantized_data, block // 2)
        scales = scale.reshape(*codes.shape[:-1], 2 * codes.shape[-1] // block)
        quantized = kvcache.Quantized(
            "mxfp4", {"codes": codes, "block_scales": scales}, block_size=block
        )
        rows: torch.Tensor = quantized.dequantize(dtype=dtype)
        return rows.view(*quantized_data.shape[:-1], 2 * quantized_data.shape[-1])


def fusedQuantizeNv(  # noqa: N802
    a: torch.Tensor, b: torch.Tensor, global_scale: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotates rows and quantizes them to NVFP4 in one kernel, as vLLM's function does.

    Args:
        a: Floats of `[..., dim]`.
        b: The square rotation matrix, such as Hadamard's, of size 16, 32, 64 or 128.
        global_scale: A float32 tensor of one value, which is the reciprocal of the static scale.

    Returns:
        The uint8 codes of `[..., dim / 2]`, and the E4M3 block scales of `[rows, dim / 16]`. The
        scales are not tiled, but are padded with zeros to multiples of 128 rows and 4 columns.
    """
    *leading, dim = a.shape
    rows = a.reshape(-1, dim)
    codes = a.new_empty((rows.shape[0], dim // 2), dtype=torch.uint8)
    scales = a.new_zeros(tiled_shape(rows.shape[0], dim // 16), dtype=torch.uint8)
    kvcache.quantize(
        rows,
        "nvfp4_static",
        out={"codes": codes, "block_scales": scales[: rows.shape[0], : dim // 16]},
        scale=global_scale.reciprocal(),
        rotation=b,
    )
    return codes.view(*leading, dim // 2), scales.view(torch.float8_e4m3fn)


def to_blocked(
    input_matrix: torch.Tensor, backend: Literal["torch", "triton"] = "triton"
) -> torch.Tensor:
    """Rearranges block scales into Blackwell's tiled layout, as vLLM's function does.

    Args:
        input_matrix: One-byte scales of `[rows, columns]`.
        backend: "torch" or "triton". Both run the kernel of `kvcache.tile_scales`.

    Returns:
        The padded tiles as a flat tensor, in the dtype of `input_matrix`.
    """
    if backend not in ("torch", "triton"):
        raise ValueError(f"backend: got {backend!r}, needs torch or triton")
    tiled: torch.Tensor = kvcache.tile_scales(input_matrix)
    return tiled.view(input_matrix.dtype).flatten()


def cutlass_scaled_fp4_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    block_scale_a: torch.Tensor,
    block_scale_b: torch.Tensor,
    alpha: torch.Tensor,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes `alpha * a @ b.T + bias` from NVFP4 matrices, as vLLM's function does.

    Args:
        a: The uint8 codes of an `[m, k]` matrix, as `[m, k / 2]`.
        b: The uint8 codes of an `[n, k]` matrix, as `[n, k / 2]`.
        block_scale_a: The block scales of `a`, in the tiled layout.
        block_scale_b: The block scales of `b`, in the tiled layout.
        alpha: A float32 tensor of one value, into which the global scales are folded.
        out_dtype: The dtype of the `[m, n]` result.
        bias: A tensor to add, after the product has been rounded to `out_dtype`.
    """
    left, right = (
        kvcache.Quantized("nvfp4_static", {"codes": codes, "block_scales": scales}, tiled=True)
        for codes, scales in ((a, block_scale_a), (b, block_scale_b))
    )
    product: torch.Tensor = kvcache.matmul(left, right, alpha=alpha, dtype=out_dtype)
    return product if bias is None else product.add_(bias)
