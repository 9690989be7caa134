"""Loading a calibration, and applying it to groups."""

import dataclasses
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import save, save_file

import kvcache
from kvcache import CacheGroup, Calibration, PageLayout

LAYERS, HEADS, KEY_DIM, VALUE_DIM = 3, 4, 96, 32


@pytest.fixture
def tables(rng):
    made = {}
    for part, dim in (("key", KEY_DIM), ("value", VALUE_DIM)):
        made[f"{part}_offset"] = rng.normal(0, 20, (LAYERS, HEADS, dim)).astype(np.float32)
        made[f"{part}_scale"] = rng.uniform(0.1, 4, (LAYERS, HEADS, dim)).astype(np.float32)
    return made


@pytest.fixture
def path(tmp_path, tables):
    save_file(tables, tmp_path / "calibration.safetensors")
    return tmp_path / "calibration.safetensors"


def group_of(format="nvfp4_static", value_format=None, *, layers=LAYERS, heads=HEADS):
    return CacheGroup(
        PageLayout(format, KEY_DIM, heads=heads),
        values=PageLayout(value_format or format, VALUE_DIM, heads=heads),
        layers=layers,
        num_pages=2,
    )


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, table in expected.items():
        np.testing.assert_array_equal(got[name], table.astype(np.float32), strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_file_saved_from_pytorch_loads(tmp_path, tables, dtype):
    saved = {name: torch.from_numpy(table).to(dtype) for name, table in tables.items()}
    safetensors.torch.save_file({**saved, "ids": torch.arange(3)}, tmp_path / "é", {"by": "me"})
    expected = {name: table.float().numpy() for name, table in saved.items()}
    assert_same(Calibration.load(tmp_path / "é").tables, expected)


def test_tables_are_copied_from_any_library_and_never_shared(lib, tables):
    tables["key_scale"] = tables["key_scale"].astype(ml_dtypes.bfloat16)
    given = {name: lib.array(table) for name, table in tables.items()}
    calibration = Calibration(given)
    given["key_offset"][:] = 0
    calibration.tables["value_scale"][:] = 0
    calibration.apply(group_of()).key_coding[0].channel_scale[:] = 0
    assert_same(calibration.tables, tables)
    assert_same(pickle.loads(pickle.dumps(calibration)).tables, tables)


def test_loading_needs_no_pytorch(path):
    program = "import sys, kvcache; print(kvcache.Calibration.load(sys.argv[1]), *sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program, path], text=True)
    assert printed.startswith("<Calibration: keys of [3, 4, 96], values of [3, 4, 32]>")
    assert not {"torch", "transformers", "safetensors"} & set(printed.split())


def test_a_rank_gets_its_heads_of_its_layers(path, tables):
    plain = dataclasses.replace(group_of("nvfp4_static", "fp8", layers=2, heads=2), window=128)
    group = Calibration.load(str(path)).apply(plain, layers=(2, 0), first_head=1)
    assert dataclasses.replace(group, key_coding=None, value_coding=None) == plain
    for part, codings, scale, rotation in (
        ("key", group.key_coding, 1.0, 32),
        ("value", group.value_coding, None, None),
    ):
        for layer, coding in zip((2, 0), codings, strict=True):
            assert (coding.scale, coding.rotation) == (scale, rotation)
            assert np.array_equal(coding.channel_offset, tables[f"{part}_offset"][layer, 1:3])
            assert np.array_equal(coding.channel_scale, tables[f"{part}_scale"][layer, 1:3])


def test_unquantized_pages_get_no_coding(tables):
    group = Calibration(tables).apply(group_of("bf16", "fp8"))
    assert group.key_coding is None
    assert len(group.value_coding) == LAYERS


@pytest.mark.parametrize("heads", [1, HEADS])
def test_a_cache_stores_better_with_it(lib, rng, tables, heads):
    offset, scale = (tables[name][1, HEADS - heads :] for name in ("key_offset", "key_scale"))
    keys = (offset + scale * rng.normal(size=(64, heads, KEY_DIM))).astype(np.float32)

    def error(group):
        cache = kvcache.Cache([group], device=lib.device, library=lib.name)
        slots = cache.reserve({cache.add_sequence(): 64}).slots
        cache.store(1, slots, lib.array(keys))
        return np.linalg.norm(lib.numpy(cache.dequantize(1, slots)).reshape(keys.shape) - keys)

    plain = group_of("nvfp4", heads=heads)
    assert error(Calibration(tables).apply(plain, first_head=HEADS - heads)) < error(plain) / 4


@pytest.mark.parametrize(
    ("group", "options", "error", "words"),
    [
        (group_of(layers=2), {}, ValueError, "group: got 2 layers, needs the calibration's 3"),
        (group_of(), {"layers": [0, 1]}, ValueError, "layers: got 2, needs one for each"),
        (group_of(), {"layers": []}, ValueError, "layers: got none"),
        (group_of(), {"layers": [0, 1, 3]}, ValueError, "layers: got 3, needs 0 to 2"),
        (group_of(), {"layers": [0, 1, -1]}, ValueError, "layers: got -1"),
        (group_of(), {"layers": 3}, TypeError, "layers: got int"),
        (group_of(), {"layers": [0, 1, 2.0]}, TypeError, "layers: got float"),
        (group_of(heads=2), {"first_head": 3}, ValueError, "first_head: got 3, needs 0 to 2"),
        (group_of(heads=2), {"first_head": -1}, ValueError, "first_head: got -1"),
        (group_of(heads=8), {}, ValueError, r"got keys of \[8 heads, 96\]"),
        (CacheGroup(PageLayout("fp8", 64), layers=3), {}, ValueError, r"\[4 heads, 96\]"),
        (PageLayout("fp8", 96), {}, TypeError, "group: got PageLayout"),
    ],
)
def test_a_group_that_does_not_fit_is_refused(tables, group, options, error, words):
    with pytest.raises(error, match=words):
        Calibration(tables).apply(group, **options)


def with_value(table, value):
    table = table.copy()
    table[1, 2, 3] = value
    return table


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("key_scale", lambda t: with_value(t, 0), r"key_scale: got 0 at \[1, 2, 3\]"),
        ("value_scale", lambda t: with_value(t, -1), r"value_scale: got -1 at \[1, 2, 3\]"),
        ("key_scale", lambda t: with_value(t, np.nan), "key_scale: got nan"),
        ("value_offset", lambda t: with_value(t, np.inf), "value_offset: got inf"),
        ("key_offset", lambda t: t[0], r"key_offset: got 2 axes, needs \[layers, heads, dim\]"),
        ("key_offset", lambda t: t[:0], r"key_offset: got shape \[0, 4, 96\]"),
        ("key_scale", lambda t: t[:2], r"needs the \[3, 4, 96\] of key_offset"),
        ("value_offset", lambda t: t[:2], "value_offset: got 2 layers, needs the 3"),
        ("value_scale", lambda t: t.astype(np.int32), "value_scale"),
        ("value_scale", None, r"no (tensor .)?value_scale"),
    ],
)
def test_a_bad_table_is_named_in_a_file_and_in_memory(path, tables, name, change, words):
    table = tables.pop(name)
    if change:
        tables[name] = change(table)
    save_file(tables, path)
    with pytest.raises(ValueError, match=f"calibration.safetensors: .*{words}"):
        Calibration.load(path)
    with pytest.raises(ValueError, match=words):
        Calibration(tables)


def test_other_files_are_refused_by_kind(path, tables):
    whole = save(tables)
    torch.save({name: torch.from_numpy(table) for name, table in tables.items()}, path)
    for contents, words in [
        (path.read_bytes(), r"got a zip archive \(as .npz and .pt files are\)"),
        (b"version https://git-lfs.github.com/spec/v1\n", "got a Git LFS pointer"),
        (b'{"key_offset": []}', "not a .safetensors file"),
        (save({"lm_head.weight": tables["key_scale"]}), "no tensor .* it has lm_head.weight"),
        (b"", "the file is empty"),
        (whole[:50], "cut short.* header"),
        (whole[:-1], "cut short.* data"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=words):
            Calibration.load(path)
    with pytest.raises(ValueError, match="got a folder"):
        Calibration.load(path.parent)
    with pytest.raises(FileNotFoundError, match="missing"):
        Calibration.load(path.parent / "missing")
    with pytest.raises(TypeError, match="path: got dict"):
        Calibration.load(tables)
