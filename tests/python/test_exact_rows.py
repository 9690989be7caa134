"""Exact rows, sinks behind a window, and caches that take over from smaller ones."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from tiny_models import logits, random_ids, tiny_model

import kvcache
import kvcache.torch_ops
from kvcache import stores

LAYOUT = kvcache.PageLayout("mxfp4", 32, heads=2, rows_per_page=16)
KEEPING = {"keep_first": 3, "keep_recent": 20, "keep_format": "fp32"}


def make_cache(lib, num_pages=8, **options):
    where = {"device": lib.device, "library": lib.name}
    return kvcache.Cache(LAYOUT, values=LAYOUT, num_pages=num_pages, **where, **options)


def reference(query, keys, values, seen=True):
    """For a whole sequence, under KEEPING."""
    ages = np.arange(len(keys))[:, None] - np.arange(len(keys))
    exact = ((ages < 20) | (np.arange(len(keys)) < 3))[:, :, None, None]
    keys, values = (
        np.where(exact, rows, kvcache.quantize(rows, "mxfp4").dequantize())
        for rows in (keys, values)
    )
    weights = np.exp(np.einsum("qhd,qkhd->qkh", query, keys) / 32**0.5)
    weights *= ((ages >= 0) & seen)[:, :, None]
    return np.einsum("qkh,qkhd->qhd", weights, values) / weights.sum(1)[..., None]


def run(lib, cache, sequence, rows, sizes, by_batch=False):
    """Attends chunks of those sizes, from the sequence's length on."""
    results = []
    for size in sizes:
        query, keys, values = map(lib.array, rows[:, cache.length(sequence) :][:, :size])
        batch = cache.reserve({sequence: size})
        if by_batch:
            cache.store(0, batch, keys)
            cache.store(0, batch, values, part="values")
        else:
            cache.store_kv(0, batch.slots, keys, values, key_options={"ties": None})
        results.append(lib.numpy(cache.attend(0, batch, query)))
        cache.commit(batch)
    return np.concatenate(results)


def test_chunks_hits_and_a_larger_cache_read_the_same_rows(lib, rng):
    rows = rng.standard_normal((3, 100, 2, 32), np.float32)
    expected, prompt = reference(*rows), list(range(100))
    small = make_cache(lib, **KEEPING)
    sequence = small.add_sequence(prompt)
    np.testing.assert_allclose(
        run(lib, small, sequence, rows, [1, 2, 62]), expected[:65], atol=2e-5
    )

    cache = make_cache(lib, 16, **KEEPING)
    cache.take_over(small)
    with pytest.raises(ValueError, match="taken over"):
        small.add_sequence()
    twin = cache.add_sequence(prompt)
    assert cache.length(twin) == 64
    np.testing.assert_allclose(run(lib, cache, sequence, rows, [35]), expected[65:], atol=2e-5)
    got = run(lib, cache, twin, rows, [1] * 6 + [30], by_batch=True)
    np.testing.assert_allclose(got, expected[64:], atol=2e-5)
    cache.faults.check()
    cache.audit()


def test_a_store_carries_exact_rows_to_another_cache(lib, rng, tmp_path):
    rows = rng.standard_normal((3, 100, 2, 32), np.float32)
    prompt, origin = kvcache.Prompt(np.arange(81)), stores.RecordOrigin("model")
    store = stores.open_store(tmp_path.as_uri())
    with stores.StoreTier(make_cache(lib, **KEEPING), store, origin) as tier:
        sequence = tier.cache.add_sequence(prompt)
        run(lib, tier.cache, sequence, rows, [81])
        tier.save(sequence)
        tier.flush()
    for keeping, hit in ({**KEEPING, "keep_first": 4}, 0), (KEEPING, 80):
        with stores.StoreTier(make_cache(lib, **keeping), store, origin) as tier:
            fetch = tier.fetch(prompt)
            fetch.wait()
            tier.import_fetched(fetch)
        assert tier.cache.lookup(prompt).tokens == hit
    got = run(lib, tier.cache, tier.cache.add_sequence(prompt), rows, [20])
    np.testing.assert_allclose(got, reference(*rows)[80:], atol=2e-5)


def test_a_window_keeps_its_first_rows(lib, rng):
    rows = rng.standard_normal((3, 120, 2, 32), np.float32)
    window = kvcache.Window(30, keep_first=5)
    group = kvcache.CacheGroup(LAYOUT, values=LAYOUT, num_pages=5, window=window, **KEEPING)
    cache = kvcache.Cache([group], device=lib.device, library=lib.name)
    seen = (np.arange(120)[:, None] - np.arange(120) < 30) | (np.arange(120) < 5)
    got = run(lib, cache, cache.add_sequence(), rows, [10] * 12)
    np.testing.assert_allclose(got, reference(*rows, seen), atol=2e-5)


def test_a_plan_has_the_first_pages_and_an_allocator_takes_over():
    def allocator(pages):
        window = kvcache.Window(4, keep_first=5)
        return kvcache.PageAllocator([kvcache.PoolSpec(pages, rows_per_page=4, window=window)])

    small, large = allocator(6), allocator(9)
    sequence = small.add_sequence()
    small.commit(small.reserve({sequence: 24}))
    large.take_over(small)
    table = large.reserve({sequence: 1}).groups[0].tables[0]
    assert (table.first, table.first_pages) == (5, [0, 1])
    assert large.page_table(sequence)[:6] == [0, 1, -1, -1, -1, 5]
    with pytest.raises(TypeError, match="other: got NoneType"):
        small.take_over(None)


def test_exact_rows_take_rope_and_refuse_foreign_slots(lib):
    cache = make_cache(lib, key_coding=kvcache.LayerCoding(rotation=32), **KEEPING)
    batch = cache.reserve({cache.add_sequence(): 4})
    keys = lib.array(np.full((2, 2, 2, 32), 1.1, np.float32))
    half_turn = lib.array(-np.ones((4, 16), np.float32)), lib.array(np.zeros((4, 16), np.float32))
    cache.store(
        0, batch.slots.reshape(2, 2), keys, rope=half_turn, positions=batch.positions.reshape(2, 2)
    )
    exact = cache.exact_group_of(0)
    read = cache.dequantize(0, batch.groups[exact].slots, group=exact)
    assert (lib.numpy(read) == np.float32(-1.1)).all()
    assert cache.exact_group_of(exact) is None
    with pytest.raises(ValueError, match="slots: got a tensor of your own"):
        cache.store(0, batch.slots.reshape(2, 2) + 0, keys)
    with pytest.raises(TypeError, match="keep_first"):
        kvcache.Cache(cache.groups, keep_first=4)


def test_a_compiled_step_stores_through_the_batch(device, rng):
    rows = rng.standard_normal((3, 60, 2, 32), np.float32)
    cache = kvcache.Cache(
        LAYOUT, values=LAYOUT, num_pages=4, device=torch.device(device), **KEEPING
    )

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(batch, query, keys, values):
        cache.store_kv(0, batch, keys, values)
        return cache.attend(0, batch, query)

    got = step(cache.reserve({cache.add_sequence(): 60}), *torch.from_numpy(rows).to(device))
    np.testing.assert_allclose(got.cpu(), reference(*rows), atol=2e-5)


def test_a_model_sizes_its_exact_rows():
    options = {"format": "nvfp4_static", "keep_first": 4, "keep_recent": 128}
    capacity = kvcache.Model.preset("llama-3-8b", **options).fit("8GiB", sequences=10)
    own, exact = kvcache.with_exact_groups(capacity.groups)
    assert (own.keep_first, own.keep_recent, own.keep_format) == (4, 128, "bf16")
    assert (exact.keys.format, exact.window) == ("bf16", kvcache.Window(128, keep_first=4))
    assert exact.num_pages == own.keep_pages == 10 * 11 + 8192 // 16 + 33 * capacity.tokens // 2048
    assert 0.99 < kvcache.Cache.bytes_needed(capacity.groups) / 2**33 <= 1
    with pytest.raises(ValueError, match="keep_format"):
        kvcache.Model.preset("llama-3-8b", keep_first=1, keep_format="fp9")


def test_both_caches_load_a_calibration_file(tmp_path):
    model, ids, path = tiny_model(), random_ids(1, 32), tmp_path / "calibration.safetensors"
    tables = kvcache.hf.calibrate(model, ids, backward=False)
    save_file({name: table.numpy() for name, table in tables.items()}, path)
    paged = [
        kvcache.hf.PagedCache(model.config, "nvfp4_static", calibration=c) for c in (path, tables)
    ]
    assert torch.equal(*(logits(model, ids, cache) for cache in paged))

    # A Cache with the same file reads the first layer's keys from PagedCache's bytes.
    layout = paged[0].cache.groups[0].keys
    cache = kvcache.Cache(layout, values=layout, layers=2, num_pages=2, calibration=str(path))
    cache.pages(0)[:] = paged[0].cache.pages(0)[:2]
    with torch.no_grad():
        keys = model(ids)[1].layers[0].keys[0].transpose(0, 1).contiguous()
    assert kvcache.measure_error(keys.numpy(), cache.dequantize(0, np.arange(32))).cosine > 0.99
    with pytest.raises(ValueError, match="beside a key_coding"):
        kvcache.Cache(cache.groups, calibration=path)
    with pytest.raises(ValueError, match="apply on each"):
        kvcache.Cache(cache.groups * 2, calibration=path)
