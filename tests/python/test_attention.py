import multiprocessing
import pickle

import numpy as np
import pytest
import torch

import kvcache

LAYOUT = kvcache.PageLayout("nvfp4", 64, heads=2, rows_per_page=16)
STATIC = kvcache.PageLayout("nvfp4_static", 64, heads=2, rows_per_page=16)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def reference(query, keys, values, window=10**9, softcap=None, sinks=None, scale=1 / 8):
    """For one sequence, in float64. Returns the output and the LSE."""
    group = query.shape[1] // keys.shape[1]
    keys, values = (np.repeat(rows.astype(np.float64), group, 1) for rows in (keys, values))
    scores = np.einsum("qhd,khd->qhk", query, keys) * scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    back = np.arange(len(keys))[-len(query) :, None, None] - np.arange(len(keys))
    weights = np.exp(scores) * ((back >= 0) & (back < window))
    total = weights.sum(-1) + (0 if sinks is None else np.exp(sinks))
    return np.einsum("qhk,khd->qhd", weights, values) / total[..., None], np.log(total)


def test_a_cache_attends_a_ragged_batch_with_every_option(lib, rng):
    values = kvcache.PageLayout("fp8", 32, heads=2, rows_per_page=16)
    cache = kvcache.Cache(LAYOUT, values=values, num_pages=9, device=lib.device, library=lib.name)
    first, second = cache.add_sequence(), cache.add_sequence()
    for growths in {first: 70, second: 9}, {second: 5, first: 1}:
        batch = cache.reserve(growths)
        rows = (lib.array(normal(rng, sum(growths.values()), 2, dim)) for dim in (64, 32))
        cache.store_kv(0, batch.slots, *rows)
        cache.commit(batch)
    query, sinks = normal(rng, 6, 6, 64), normal(rng, 6)
    lse = lib.array(np.zeros((6, 6), np.float32))
    out = cache.attend(0, batch, lib.array(query), 0.2, 30, 4.0, lib.array(sinks), lse=lse)
    assert isinstance(out, lib.type)
    everything = kvcache.PaddedSequences(batch.page_table, batch.lengths, 71)
    read = [lib.numpy(cache.dequantize(0, everything, part=part)) for part in ("keys", "values")]
    for index, tokens, length in (0, slice(0, 5), 14), (1, slice(5, 6), 71):
        own = (rows[index, :length] for rows in read)
        expected = reference(query[tokens], *own, 30, 4.0, sinks, 0.2)
        for got, right in zip((out, lse), expected, strict=True):
            np.testing.assert_allclose(lib.numpy(got)[tokens], right, atol=2e-5)
    cache.faults.check()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_sources_attend_together_or_apart_in_the_querys_dtype(lib, rng, dtype):
    coding = kvcache.LayerCoding(scale=0.01, rotation=64)
    exact = kvcache.PageLayout("fp32", 64, heads=2, rows_per_page=16)
    slots, table = lib.array(np.arange(40)), lib.array([[0, 1, 2]])
    sources, read = [], []
    for layout, options in (STATIC, vars(coding)), (exact, {}):
        pages = lib.pages(layout, 3)
        kvcache.store(layout, pages, slots, lib.array(normal(rng, 40, 2, 64)), **options)
        read.append(lib.numpy(kvcache.dequantize(layout, pages, slots, **options)))
        settings = (
            {"key_coding": coding, "value_coding": coding, "causal": False} if options else {}
        )
        sources.append(
            kvcache.AttentionSource(layout, pages, pages, table, lib.array([40]), **settings)
        )
    query = normal(rng, 3, 4, 64).astype(dtype)
    rows = np.concatenate(read)
    expected, _ = reference(query.astype(np.float32), rows, rows)

    lses = [lib.array(np.zeros((3, 4), np.float32)) for _ in sources]
    parts = [
        (kvcache.attend(s, lib.array(query), lse=x), x) for s, x in zip(sources, lses, strict=True)
    ]
    for out in kvcache.attend(sources, lib.array(query)), kvcache.merge_attention(parts):
        assert lib.numpy(out).dtype == query.dtype
        np.testing.assert_allclose(lib.numpy(out).astype(np.float32), expected, atol=8e-3)


def test_a_draft_sees_only_its_ancestors(lib):
    layout = kvcache.PageLayout("bf16", 64)
    cache = kvcache.Cache(layout, values=layout, num_pages=1, device=lib.device, library=lib.name)
    batch = cache.reserve({cache.add_sequence(): 4})
    zeros = lib.array(np.zeros((4, 1, 64), np.float32))
    cache.store_kv(0, batch.slots, zeros, lib.array(np.eye(4, 64, dtype=np.float32)[:, None]))
    out = cache.attend(0, batch, zeros, tree_mask=lib.array([0b1, 0b11, 0b101, 0b1101]))
    seen = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]
    assert (lib.numpy(out)[:, 0, :4] > 0).tolist() == seen


def test_a_layer_never_forgets_its_coding(lib, rng):
    offset = 5 * normal(rng, 2, 64)
    matrix = lib.array(np.eye(16, dtype=np.float32)[::-1].copy())
    codings = [
        kvcache.LayerCoding(scale=0.01, rotation=64, channel_offset=offset),
        kvcache.LayerCoding(scale=lib.array(np.float32([0.1, 0.2])), rotation=matrix),
    ]
    place = {
        "values": STATIC,
        "layers": 2,
        "num_pages": 2,
        "device": lib.device,
        "library": lib.name,
    }
    cache = kvcache.Cache(STATIC, key_coding=codings, value_coding=codings[0], **place)
    plain = kvcache.Cache(STATIC, **place)
    assert cache.fingerprint != plain.fingerprint
    assert kvcache.Cache(STATIC, key_coding=[None, None], **place).fingerprint == plain.fingerprint

    rows = lib.array(normal(rng, 20, 2, 64) + offset)
    offset[:] = np.nan  # The cache has its own copy.
    batch = cache.reserve({cache.add_sequence(): 20})
    for layer in range(2):
        cache.store_kv(layer, batch.slots, rows, rows, key_options={"search": "quick"})
        read = [cache.dequantize(layer, batch.slots, part=part) for part in ("keys", "values")]
        assert all(kvcache.measure_error(rows, part).cosine > 0.99 for part in read)
        query = normal(rng, 20, 2, 64) / 4
        expected, _ = reference(query, *map(lib.numpy, read))
        out = cache.attend(layer, batch, lib.array(query))
        np.testing.assert_allclose(lib.numpy(out), expected, atol=5e-3)
    cache.faults.check()
    with pytest.raises(ValueError, match="rotation: got one, but the layer has a coding"):
        cache.dequantize(0, batch.slots, rotation=16)
    with pytest.raises(ValueError, match="scale: got one, but the layer has a coding"):
        cache.store_kv(0, batch.slots, rows, rows, value_options={"scale": 1})
    with pytest.raises(ValueError, match="key_coding: got none for layer 1"):
        plain.attend(1, plain.padded_batch(1, 20), rows)
    with pytest.raises(ValueError, match=r"key_coding\[0\]: channel_offset: got nan"):
        kvcache.Cache(STATIC, key_coding=codings, **place)


def test_a_cache_refuses_what_it_cannot_attend():
    groups = [
        kvcache.CacheGroup(LAYOUT, values=LAYOUT, num_pages=4, window=8),
        kvcache.CacheGroup(LAYOUT, values=LAYOUT, num_pages=4, ratio=2),
        kvcache.CacheGroup(LAYOUT, num_pages=4, window=kvcache.Window(0, stride=2)),
    ]
    assert pickle.loads(pickle.dumps(groups)) == groups
    cache, query = kvcache.Cache(groups), np.zeros((12, 2, 64), np.float32)
    batch, lse = cache.reserve({cache.add_sequence(): 12}), np.zeros((12, 2), np.float32)
    cache.attend(0, batch, query, lse=lse)
    assert np.exp(lse[:, 0]).round().tolist() == [*range(1, 9), 8, 8, 8, 8]
    for options, message in [
        ({"window": 9}, "at most the 8 tokens"),
        ({"group": 1, "window": 4}, "the source has a ratio"),
        ({"group": 2}, "a compressor's state"),
    ]:
        with pytest.raises(ValueError, match=message):
            cache.attend(0, batch, query, **options)
    with pytest.raises(ValueError, match="batch: got another cache's"):
        kvcache.Cache(groups).attend(0, batch, query)
    cache.commit(batch)
    cache.reserve({cache.add_sequence(): 1})
    with pytest.raises(ValueError, match="a later reserve has overwritten"):
        cache.attend(0, batch, query)


def attend_many(max_splits):
    cache = kvcache.Cache(LAYOUT, values=LAYOUT, num_pages=16)
    batch, rows = (
        cache.reserve({cache.add_sequence(): 256}),
        normal(np.random.default_rng(0), 256, 2, 64),
    )
    cache.store_kv(0, batch.slots, rows, rows)
    return cache.attend(0, batch, rows, max_splits=max_splits)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_cpus_threads_change_no_bit_and_survive_a_fork():
    threaded = attend_many(0)
    assert (threaded == attend_many(1)).all()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert (pool.apply_async(attend_many, (0,)).get(timeout=60) == threaded).all()


@pytest.mark.gpu
def test_one_torch_graph_attends_every_decode_step():
    cache = kvcache.Cache(LAYOUT, values=LAYOUT, num_pages=8, device="cuda", library="torch")
    batch, rows = cache.padded_batch(2, 2), torch.zeros(2, 2, 64, device="cuda")
    source = kvcache.AttentionSource(
        LAYOUT, cache.pages(0), cache.pages(0, part="values"), batch.page_table, batch.lengths
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache.store_kv(0, batch.slots, 0 * rows, rows)
        outs = cache.attend(0, batch, rows), kvcache.attend(source, rows, offsets=batch.offsets)
    sequence = cache.add_sequence()
    for step in range(1, 40):
        reserved = cache.reserve({sequence: 1})
        rows.fill_(step)
        graph.replay()
        cache.commit(reserved)
        for out in outs:
            assert out[:, 0, 0].tolist() == pytest.approx([(step + 1) / 2, 0], rel=1e-3)
    assert cache.attention_workspace().numel() == kvcache.attention_workspace_bytes("cuda")


@pytest.mark.gpu
def test_a_cupy_graph_needs_a_workspace_that_outlives_it():
    import cupy

    cache = kvcache.Cache(LAYOUT, values=LAYOUT, num_pages=1, device="cuda", library="cupy")
    batch = cache.reserve({cache.add_sequence(): 3})
    rows, out = cupy.ones((3, 2, 64), np.float32), cupy.zeros((3, 2, 64), np.float32)
    cache.store_kv(0, batch.slots, rows, rows)
    source = kvcache.AttentionSource(LAYOUT, *[cache.pages(0)] * 2, batch.page_table, batch.lengths)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(ValueError, match="workspace: got none while CuPy captures"):
            kvcache.attend(source, rows, out=out)
        cache.attend(0, batch, rows, out=out)
        stream.end_capture().launch()
        assert cupy.allclose(out, 1, atol=1e-3)
