import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import kvcache


def fp8_reference(rows):
    rows = rows.astype(np.float32)
    scales = np.maximum(np.abs(rows).max(-1, keepdims=True), np.float32(1e-4)) / np.float32(448)
    codes = (rows * (1 / scales)).astype(ml_dtypes.float8_e4m3fn)
    return codes.view(np.uint8), scales[..., 0], codes.astype(np.float32) * scales


def test_layout_describes_itself():
    layout = kvcache.PageLayout("fp8", dim=128)
    assert (layout.page_bytes, layout.bytes_per_token) == (8448, 132)
    assert layout.planes[1] == kvcache.Plane("row_scales", "float32", 8192, (64, 1), (1, 1))
    assert layout.offset_of(65, plane="row_scales") == 8448 + 8196
    assert f"{layout.fingerprint:016x}" in layout.to_json()
    assert "format='fp8', dim=128, heads=1" in repr(layout)
    assert pickle.loads(pickle.dumps(layout)) == layout
    assert kvcache.PageLayout("mla_fp8").dim == 576


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_fp8_matches_ml_dtypes(lib, rng, dtype):
    layout = kvcache.PageLayout("fp8", dim=128)
    rows = rng.standard_normal((70, 128)).astype(dtype)
    slots = rng.permutation(128)[:70]
    pages = lib.pages(layout, 2)
    kvcache.store(layout, pages, lib.array(slots), lib.array(rows))

    codes, scales, decoded = (x.reshape(7, 10, *x.shape[1:]) for x in fp8_reference(rows))
    grid = lib.array(slots.reshape(7, 10).astype(np.int32))
    planes = kvcache.gather(layout, pages, grid)
    assert list(planes) == ["codes", "row_scales"]
    assert_array_equal(lib.numpy(planes["codes"]), codes)
    assert_array_equal(lib.numpy(planes["row_scales"]), scales)
    result = kvcache.dequantize(layout, pages, grid)
    assert isinstance(result, lib.type)
    assert_array_equal(lib.numpy(result), decoded, strict=True)
    narrow = kvcache.dequantize(layout, pages, grid, dtype=lib.dtype(dtype))
    assert_array_equal(lib.numpy(narrow), decoded.astype(dtype), strict=True)


@pytest.mark.parametrize("format", kvcache.FORMATS)
def test_every_format_goes_through_every_operation(lib, rng, format):
    layout = kvcache.PageLayout(
        format, 576 if format == "mla_fp8" else 512, heads=2, rows_per_page=4
    )
    scale = 0.01 if format.endswith("static") else None
    qkv = lib.array(rng.standard_normal((3, 6, layout.dim)).astype(np.float32))
    keys, values, slots = qkv[:, 2:4], qkv[:, 4:], lib.array([6, 0, 3])
    key_pages, value_pages, copy = (lib.pages(layout, 2) for _ in range(3))
    options = {"scale": scale}
    kvcache.store_kv(
        layout,
        key_pages,
        value_pages,
        slots,
        keys,
        values,
        key_options=options,
        value_options=options,
    )

    expected = lib.numpy(kvcache.quantize(values, format, scale=scale).dequantize(scale=scale))
    assert np.abs(expected - lib.numpy(values)).mean() < 0.1
    out = qkv[:, :2]
    assert kvcache.dequantize(layout, value_pages, slots, out=out, scale=scale) is out
    assert_array_equal(lib.numpy(qkv)[:, :2], expected)

    kvcache.store_quantized(layout, copy, slots, kvcache.gather(layout, key_pages, slots))
    assert_array_equal(lib.numpy(copy), lib.numpy(key_pages))
    kvcache.copy_pages(layout, copy, lib.array([0]), value_pages, lib.array([1]))
    kvcache.clear_pages(layout, copy, lib.array([1]))
    assert_array_equal(lib.numpy(copy)[0], lib.numpy(value_pages)[1])
    assert not lib.numpy(copy)[1].any()


def test_reads_through_a_page_table(lib):
    layout = kvcache.PageLayout("fp32", 16, rows_per_page=2)
    pages = lib.pages(layout, 4)
    numbered = np.repeat(np.arange(1, 9, dtype=np.float32), 16).reshape(8, 16)
    kvcache.store(layout, pages, lib.array(np.arange(8)), lib.array(numbered))
    table = lib.array([[3, 1], [0, -1]])

    def read(selection):
        return lib.numpy(kvcache.dequantize(layout, pages, selection))[..., 0].tolist()

    assert read(kvcache.PaddedSequences(table, lib.array([3, 1]), 3)) == [[7, 8, 3], [1, 0, 0]]
    assert read(kvcache.PackedSequences(table, lib.array([0, 3, 4]), 4)) == [7, 8, 3, 1]
    assert read(kvcache.Positions(table, lib.array([[2, 0], [1, -1]]))) == [[3, 7], [2, 0]]


def test_faults_are_raised_or_recorded(lib):
    layout = kvcache.PageLayout("fp8", 16)
    pages, rows = lib.pages(layout, 1), lib.array(np.full((1, 16), np.nan, np.float32))
    faults = kvcache.FaultRecord(lib.device, library=lib.name)
    kvcache.store(layout, pages, lib.array([0]), rows, faults=faults, check_duplicates=True)
    assert faults.read() == kvcache.FaultCounts(0, 0, 16, 0, 0)
    faults.reset()

    def store_past_the_end():
        kvcache.store(layout, pages, lib.array([64]), rows, faults=faults)
        faults.check()

    with pytest.raises(ValueError if lib.device == "cpu" else kvcache.FaultError, match="64"):
        store_past_the_end()


def test_pytorch_before_its_exchange_table(monkeypatch, device):
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
    layout = kvcache.PageLayout("bf16", 16)
    with torch.device(device):
        pages = torch.zeros(1, layout.page_bytes, dtype=torch.uint8)
        rows, slots = torch.randn(2, 16, dtype=torch.bfloat16, requires_grad=True), torch.arange(2)
    kvcache.store(layout, pages, slots, rows)
    assert torch.equal(kvcache.dequantize(layout, pages, slots, dtype=rows.dtype), rows)


@pytest.mark.parametrize(("model", "rotary_dim"), [("llama", 128), ("gpt_neox", 32)])
def test_rope_in_halves_is_that_of_transformers(device, model, rotary_dim):
    modeling = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    torch.manual_seed(0)
    pairs = rotary_dim // 2
    angles = torch.outer(torch.arange(50.0), 1e4 ** (-torch.arange(pairs) / pairs)).repeat(1, 2)
    cos, sin = angles.cos().to(device), angles.sin().to(device)
    keys = torch.randn(2, 3, 5, 128).to(device)  # [batch, heads, tokens, dim]
    positions = torch.randint(50, (2, 5)).to(device)
    _, expected = modeling.apply_rotary_pos_emb(keys, keys, cos[positions], sin[positions])

    layout = kvcache.PageLayout("fp32", 128, heads=3)
    slots = torch.arange(10, device=device).view(2, 5)

    def store(pages):
        kvcache.store(
            layout,
            pages,
            slots,
            keys.transpose(1, 2),
            rope=(cos[:, :pairs], sin[:, :pairs]),
            rope_pairing="halves",
            positions=positions,
        )

    for run in (store, torch.compile(store, backend="eager", fullgraph=True)):
        pages = torch.zeros(1, layout.page_bytes, dtype=torch.uint8, device=device)
        run(pages)
        assert torch.equal(kvcache.dequantize(layout, pages, slots), expected.transpose(1, 2))


def test_a_rope_pairing_needs_a_known_name_and_tables():
    rows = np.ones((1, 16), np.float32)
    with pytest.raises(ValueError, match="rope_pairing: got one, but no rope"):
        kvcache.quantize(rows, rope_pairing="halves")
    with pytest.raises(ValueError, match="needs one of adjacent, halves"):
        kvcache.quantize(rows, rope_pairing="neox")
