import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kvcache


def test_selective_dequantize_and_block_sizes(lib, rng):
    rows = lib.array(rng.standard_normal((9, 2, 128)).astype(np.float16))
    quantized = kvcache.quantize(rows, "mxfp4", block_size=64, ties="even")
    assert (
        repr(quantized) == "Quantized('mxfp4', shape=(9, 2, 128), planes=['codes', 'block_scales'])"
    )
    assert quantized.planes["block_scales"].shape == (9, 2, 2)
    some = quantized.dequantize(lib.array([[8, 1]]))
    assert_array_equal(lib.numpy(some), lib.numpy(quantized.dequantize())[[[8, 1]]])


def test_options_reach_the_kernels(lib, rng):
    values = rng.standard_normal((64, 128)).astype(np.float32)
    rows = lib.array(values)

    def error(rotation=None, **options):
        quantized = kvcache.quantize(rows, "nvfp4", rotation=rotation, **options)
        return kvcache.measure_error(rows, quantized.dequantize(rotation=rotation))

    assert error(search="thorough").mse < error(search="quick").mse < error().mse
    matrix = np.linalg.qr(rng.standard_normal((32, 32)))[0].astype(np.float32)
    assert error(rotation=lib.array(np.ascontiguousarray(matrix))).cosine > 0.995
    assert error(rotation=128).cosine > 0.995
    mask = lib.array(np.zeros((64, 16), np.uint8))
    kvcache.quantize(rows, "kvfp4", clip_mask=mask)
    assert lib.numpy(mask).all()


def test_tiled_scales_and_matmul(lib, rng):
    a, b = (lib.array(rng.standard_normal((rows, 96)).astype(np.float32)) for rows in (5, 130))
    left, linear = kvcache.quantize(a, "nvfp4"), kvcache.quantize(b, "nvfp4")
    right = kvcache.quantize(b, "nvfp4", tiled=True)
    scales, tiled = linear.planes["block_scales"], right.planes["block_scales"]
    assert_array_equal(lib.numpy(kvcache.tile_scales(scales)), lib.numpy(tiled))
    assert_array_equal(lib.numpy(kvcache.untile_scales(tiled, 130, 6)), lib.numpy(scales))
    expected = 2 * lib.numpy(left.dequantize()) @ lib.numpy(linear.dequantize()).T
    assert_allclose(lib.numpy(kvcache.matmul(left, right, alpha=2)), expected, atol=1e-4)


def pooled(kv, gate, ratio, overlap, bias, weight, cos, sin):
    kv, gate = (x[: len(x) // ratio * ratio].reshape(-1, ratio, x.shape[1]) for x in (kv, gate))
    weights = np.exp(gate.astype(np.float64) + bias)
    sums, totals = (weights * kv).sum(1), weights.sum(1)
    if overlap:
        dim = len(weight)
        sums, totals = (x[:, dim:] + np.pad(x[:-1, :dim], ((1, 0), (0, 0))) for x in (sums, totals))
    y = sums / totals
    y = y / np.sqrt((y * y).mean(1, keepdims=True) + 1e-6) * weight
    turn = (cos + 1j * sin)[: len(y) * ratio : ratio]
    y[:, -64:] = (np.ascontiguousarray(y[:, -64:]).view(complex) * turn).view(float)
    return y


@pytest.mark.parametrize(("ratio", "overlap"), [(4, True), (128, False)])
def test_compress_at_once_and_in_steps(lib, rng, ratio, overlap):
    tokens, dim = 2 * ratio + 1, 128
    width = 2 * dim if overlap else dim
    shapes = (tokens, width), (tokens, width), (ratio, width), (dim,), (tokens, 32), (tokens, 32)
    inputs = [rng.standard_normal(shape).astype(np.float32) for shape in shapes]
    kv, gate, bias, weight, cos, sin = map(lib.array, inputs)
    model = {
        "ratio": ratio,
        "overlap": overlap,
        "bias": bias,
        "norm_weight": weight,
        "rope": (cos, sin),
    }
    entries = kvcache.compress(kv, gate, **model)
    assert_allclose(lib.numpy(entries), pooled(*inputs[:2], ratio, overlap, *inputs[2:]), atol=1e-4)

    layout = kvcache.PageLayout("nvfp4", dim, rows_per_page=2)
    state_layout = kvcache.state_layout_of(dim, kv.dtype, overlap=overlap)
    pages = lib.pages(layout, 1)
    state = state_layout, lib.pages(state_layout, 5), lib.array([[4, 3, 2, 1, 0]])
    for start, end in (0, ratio + 1), (ratio + 1, tokens):
        batch = {"offsets": lib.array([0, end - start]), "starts": lib.array([start])}
        kvcache.compress_store(
            layout,
            pages,
            lib.array([[0]]),
            kv[start:end],
            gate[start:end],
            state=state,
            **batch,
            **model,
        )
    dense = kvcache.compress(kv, gate, format="nvfp4", **model)
    for name, plane in kvcache.gather(layout, pages, lib.array([0, 1])).items():
        assert_array_equal(lib.numpy(plane), lib.numpy(dense.planes[name]))
    assert kvcache.first_state_position(tokens, ratio=ratio, overlap=overlap) == (
        4 if overlap else 256
    )


def test_store_fuses_norm_and_rope(lib, rng):
    shapes = (3, 64), (64,), (3, 32), (3, 32)
    rows, weight, cos, sin = (rng.standard_normal(shape).astype(np.float32) for shape in shapes)
    layout = kvcache.PageLayout("fp32", 64)
    pages, slots = lib.pages(layout, 1), lib.array([0, 1, 2])
    rope = lib.array(cos), lib.array(sin)
    kvcache.store(
        layout,
        pages,
        slots,
        lib.array(rows),
        norm_weight=lib.array(weight),
        rope=rope,
        positions=slots,
    )
    expected = pooled(rows, rows, 1, False, 0, weight, cos, sin)
    assert_allclose(lib.numpy(kvcache.dequantize(layout, pages, slots)), expected, atol=1e-5)
