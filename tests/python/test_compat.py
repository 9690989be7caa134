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
        compat.fused_store_index_k_cache: (
            "key index_k_with_scale out_cache_loc page_size dcp_size dcp_rank"
        ),
        compat.indexer_k_quant_and_cache: "k kv_cache slot_mapping quant_block_size kv_cache_dtype",
        compat.cp_gather_indexer_k_quant_cache: "kv_cache dst_k dst_scale block_table cu_seq_lens",
        compat.reshape_and_cache_flash: (
            "key value key_cache value_cache slot_mapping kv_cache_dtype k_scale v_scale"
        ),
        compat.FP4MXBlock16KVQuantizeUtil.batched_dequantize: "quant_tensor scale_factors dtype",
        compat.MXFP4QuantizeUtil.quantize: "input block_size",
        compat.MXFP4QuantizeUtil.dequantize: "quantized_data dtype scale block_sizes",
        compat.fusedQuantizeNv: "a b global_scale",
        compat.to_blocked: "input_matrix backend",
        compat.cutlass_scaled_fp4_mm: "a b block_scale_a block_scale_b alpha out_dtype bias",
    }
    for function, names in expected.items():
        assert list(inspect.signature(function).parameters) == names.split()


@pytest.mark.parametrize("scale_format", ["ue8m0", "mxfp8", "fp8_e4m3"])
def test_indexer_store_and_gather(scale_format):
    keys = (torch.randn(72, 128) * torch.logspace(-3, 5, 72)[:, None]).bfloat16()
    slots = torch.cat([torch.arange(128, 192), torch.arange(3), torch.arange(64, 67)])
    cache = torch.zeros(3, 64, 132, dtype=torch.uint8)
    compat.indexer_k_quant_and_cache(keys, cache, slots, 128, scale_format)
    scales = (keys[:70].double().abs().amax(1, keepdim=True) / 448).float()
    if scale_format != "fp8_e4m3":
        scales = scales.log2().ceil().exp2()
    else:
        pages = torch.zeros(3, 8448, dtype=torch.uint8)
        compat.fused_store_index_k_cache(keys[:70, None], pages, slots)
        same(pages, cache.view(3, -1))
    codes = e4m3(keys[:70] * scales.reciprocal())
    scale_bytes = scales.view(torch.uint8)
    if scale_format == "mxfp8":
        scale_bytes = (scales.log2().round() + 127).byte().expand(-1, 4)
    same(cache.view(3, -1)[2], torch.cat([codes[:64].flatten(), scale_bytes[:64].flatten()]))

    # vLLM sizes the outputs by an upper bound, and the rows past the last sequence are not ours.
    got_codes = torch.full((73, 128), 123, dtype=torch.uint8).view(torch.float8_e4m3fn)
    got_scales = torch.full((73, 4), 123, dtype=torch.uint8)
    table, offsets = torch.tensor([[2, 0], [1, 0]]).int(), torch.tensor([0, 67, 70]).int()
    compat.cp_gather_indexer_k_quant_cache(cache, got_codes, got_scales, table, offsets)
    for got, expected in (got_codes.view(torch.uint8), codes), (got_scales, scale_bytes):
        same(got, torch.nn.functional.pad(expected, (0, 0, 0, 3), value=123))


def test_each_context_parallel_rank_stores_its_own_slots():
    keys, slots = torch.randn(6, 128).bfloat16(), torch.tensor([0, 1, -1, -2, 129, 200])
    for rank, own in enumerate([[0, -1, -1, -1, -1, 100], [-1, 0, -1, -1, 64, -1]]):
        got, expected = torch.zeros(2, 2, 8448, dtype=torch.uint8)
        compat.fused_store_index_k_cache(keys, got, slots, dcp_size=2, dcp_rank=rank)
        compat.fused_store_index_k_cache(keys, expected, torch.tensor(own))
        same(got, expected)
    with pytest.raises(ValueError, match="dcp_rank: got 2"):
        compat.fused_store_index_k_cache(keys, got, slots, dcp_size=2, dcp_rank=2)


def test_gather_of_fp4_indexer_pages_that_are_padded():
    memory = torch.randint(256, (2, 4608), dtype=torch.uint8)
    codes, scales = (torch.empty(64, width, dtype=torch.uint8) for width in (64, 4))
    table, offsets = torch.tensor([[1]]).int(), torch.tensor([0, 64]).int()
    cache = memory[:, :4352].view(2, 64, 68)
    compat.cp_gather_indexer_k_quant_cache(cache, codes, scales, table, offsets)
    same(torch.cat([codes.flatten(), scales.flatten()]), memory[1, :4352])


@pytest.mark.parametrize("order", ["NHD", "HND", "keys beside values"])
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("dim", [64, 72, 100, 46])
def test_reshape_and_cache_flash(order, cache_dtype, dim):
    _, keys, values = torch.randn(5, 3, 2, dim).bfloat16().unbind(1)
    dtype = torch.bfloat16 if cache_dtype == "auto" else torch.uint8
    caches = {
        "NHD": torch.zeros(3, 2, 16, 2, dim, dtype=dtype).unbind(1),
        "HND": torch.zeros(3, 2, 2, 16, dim, dtype=dtype).transpose(2, 3).unbind(1),
        "keys beside values": torch.zeros(3, 2, 16, 2 * dim, dtype=dtype)
        .transpose(1, 2)
        .split(dim, -1),
    }[order]
    scales = torch.tensor(0.5), torch.tensor([0.25, 2.0])
    compat.reshape_and_cache_flash(
        keys, values, *caches, torch.tensor([17, -1, 40]), cache_dtype, *scales
    )
    for rows, cache, scale in zip((keys, values), caches, scales, strict=True):
        expected = torch.zeros(48, 2, dim, dtype=dtype)
        expected[[17, 40]] = (rows if cache_dtype == "auto" else e4m3(rows / scale.view(-1, 1)))[
            [0, 2]
        ]
        same(cache.reshape(48, 2, dim), expected)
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
    bias = (1000 * torch.randn(200)).bfloat16()
    arguments = a, b, a_scales, b_scales, torch.ones(1), torch.bfloat16
    same(compat.cutlass_scaled_fp4_mm(*arguments, bias=bias), product + bias)
