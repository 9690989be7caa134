"""Each function against the arithmetic and layout of its upstream, written out in PyTorch."""

import inspect

import pytest
import torch

from kvcache import compat

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def _on_device(device):
    torch.manual_seed(0)
    with torch.device(device):
        yield


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def e4m3(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def unpack(codes):
    return E2M1.to(codes.device)[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]


def test_signatures():
    expected = {
        compat.fused_store_index_k_cache: "key index_k_with_scale out_cache_loc page_size",
        compat.indexer_k_quant_and_cache: "k kv_cache slot_mapping quant_block_size kv_cache_dtype",
        compat.cp_gather_indexer_k_quant_cache: "kv_cache dst_k dst_scale block_table cu_seq_lens",
        compat.reshape_and_cache_flash: (
            "key value key_cache value_cache slot_mapping kv_cache_dtype k_scale v_scale"
        ),
        compat.KVFP4QuantizeUtil.batched_dequantize: "quant_tensor scale_factors dtype",
        compat.MXFP4QuantizeUtil.quantize: "input block_size",
        compat.MXFP4QuantizeUtil.dequantize: "quantized_data dtype scale block_sizes",
        compat.fusedQuantizeNv: "a b global_scale",
        compat.to_blocked: "input_matrix backend",
        compat.cutlass_scaled_fp4_mm: "a b block_scale_a block_scale_b alpha out_dtype",
    }
    for function, names in expected.items():
        assert list(inspect.signature(function).parameters) == names.split()


@pytest.mark.parametrize("scale_format", ["ue8m0", "fp8_e4m3"])
def test_indexer_store_and_gather(scale_format):
    keys = torch.randn(72, 128).bfloat16()
    slots = torch.cat([torch.arange(128, 192), torch.arange(3), torch.arange(64, 67)])
    cache = torch.zeros(3, 64, 132, dtype=torch.uint8)
    compat.indexer_k_quant_and_cache(keys, cache, slots, 128, scale_format)
    scales = (keys[:70].double().abs().amax(1, keepdim=True) / 448).float()
    if scale_format == "ue8m0":
        scales = scales.log2().ceil().exp2()
    else:
        pages = torch.zeros(3, 8448, dtype=torch.uint8)
        compat.fused_store_index_k_cache(keys[:70, None], pages, slots)
        same(pages, cache.view(3, -1))
    codes = e4m3(keys[:70] * scales.reciprocal())
    same(
        cache.view(3, -1)[2],
        torch.cat([codes[:64].flatten(), scales[:64].view(torch.uint8).flatten()]),
    )

    got_codes = torch.empty(70, 128, dtype=torch.float8_e4m3fn)
    got_scales = torch.empty(70, 4, dtype=torch.uint8)
    table, offsets = torch.tensor([[2, 0], [1, 0]]).int(), torch.tensor([0, 67, 70]).int()
    compat.cp_gather_indexer_k_quant_cache(cache, got_codes, got_scales, table, offsets)
    same(got_codes.view(torch.uint8), codes)
    same(got_scales.view(torch.float32), scales)


@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_reshape_and_cache_flash(head_major, cache_dtype):
    _, keys, values = torch.randn(5, 3, 2, 64).bfloat16().unbind(1)
    dtype = torch.bfloat16 if cache_dtype == "auto" else torch.uint8
    memory = torch.zeros((3, 2, 2, 16, 64) if head_major else (3, 2, 16, 2, 64), dtype=dtype)
    caches = (memory.transpose(2, 3) if head_major else memory).unbind(1)
    scales = torch.tensor(0.5), torch.tensor([0.25, 2.0])
    compat.reshape_and_cache_flash(
        keys, values, *caches, torch.tensor([17, -1, 40]), cache_dtype, *scales
    )
    for rows, cache, scale in zip((keys, values), caches, scales, strict=True):
        expected = torch.zeros(48, 2, 64, dtype=dtype)
        expected[[17, 40]] = (rows if cache_dtype == "auto" else e4m3(rows / scale.view(-1, 1)))[
            [0, 2]
        ]
        same(cache.reshape(48, 2, 64), expected)
    with pytest.raises(ValueError, match="fp8_e5m2"):
        compat.reshape_and_cache_flash(
            keys, values, *caches, torch.tensor([0]), "fp8_e5m2", *scales
        )


def microscaled(rows, block, ties_up):
    blocks = rows.float().view(-1, block)
    exponents = (blocks.double().abs().amax(1, keepdim=True) / 6).log2().ceil().float()
    grid = E2M1[:8].to(rows.device)
    nearest = torch.bucketize(
        blocks.abs() / exponents.exp2(), (grid[1:] + grid[:-1]) / 2, right=ties_up
    )
    return (exponents + 127).byte(), (blocks.sign() * grid[nearest] * exponents.exp2()).view(
        rows.shape
    )


@pytest.mark.parametrize("shape", [(3, 2, 64), (2, 8, 8)])
def test_sglang_fp4_utilities(shape):
    rows = torch.randn(shape).bfloat16()
    codes, scales = compat.KVFP4QuantizeUtil.batched_quantize(rows)
    exponents, expected = microscaled(rows, 16, True)
    same(scales, exponents.view(shape[0], -1))
    same(compat.KVFP4QuantizeUtil.batched_dequantize(codes, scales), expected.bfloat16())

    packed, scales = compat.MXFP4QuantizeUtil.quantize(rows, None)
    exponents, expected = microscaled(rows, 32, False)
    same(scales, exponents)
    same(
        compat.MXFP4QuantizeUtil.dequantize(packed.quantized_data, torch.float32, scales, [32]),
        expected,
    )


def test_rotate_quantize_and_multiply():
    hadamard = torch.ones(1, 1)
    for _ in range(4):
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    matrix = (hadamard / 4).bfloat16()
    operands, decoded = [], []
    for count in (16, 200):
        rows = (25 * torch.randn(count, 256)).bfloat16()
        codes, scales = compat.fusedQuantizeNv(rows, matrix, torch.tensor([6.0]))
        assert (scales.shape, scales.dtype) == ((-(-count // 128) * 128, 16), torch.float8_e4m3fn)
        decoded.append(unpack(codes) * scales[:count].float().repeat_interleave(16, 1))
        rotated = (rows.float().view(-1, 16) @ matrix.float()).view(count, 256)
        assert (decoded[-1] / 6 - rotated).norm() < 0.11 * rotated.norm()
        operands.append((codes, compat.to_blocked(scales).view(-1, 16)))
    (a, a_scales), (b, b_scales) = operands
    product = compat.cutlass_scaled_fp4_mm(a, b, a_scales, b_scales, torch.ones(1), torch.bfloat16)
    same(product, (decoded[0].double() @ decoded[1].double().T).bfloat16())
