import gc
import logging
import os
import weakref

import ml_dtypes
import numpy as np
import pytest
from store_checks import DictStore
from store_servers import MooncakeMaster, Valkey, with_mooncake

import kvcache
from kvcache.offload import EngineLayer, OffloadIndex, OffloadPool, Reservation
from kvcache.stores import RecordOrigin

LAYOUT = kvcache.PageLayout("bf16", 64, heads=4, rows_per_page=16)
KEYS = [b"first", b"second", b"third"]
ORIGIN = RecordOrigin("m")


def layer_bytes(seed=0, blocks=6):
    rows = np.random.default_rng(seed).normal(size=(blocks, LAYOUT.page_bytes // 2))
    return rows.astype(ml_dtypes.bfloat16).view(np.uint8)


def pool_over(pages, **options):
    return OffloadPool([[EngineLayer(pages, LAYOUT)]], "1MiB", **options)


def test_the_index_evicts_what_nothing_holds_from_a_prefix_s_end():
    index = OffloadIndex(4, eviction="lru")
    assert index.reserve(KEYS) == Reservation(3, [0, 1, 2])
    assert (index.find(b"first"), index.hold(KEYS)) == ("pending", 0)
    assert len(set(index.pages_of(KEYS))) == 3
    index.commit(KEYS)
    assert index.reserve([b"a", b"b"]) == Reservation(1, [0])
    index.release(KEYS)
    assert index.reserve([b"b"], parent=b"a") == Reservation(1, [0])
    assert [index.find(key) for key in KEYS] == ["ready", "ready", "absent"]
    index.abort([b"b"])
    index.release([b"b"])
    index.drop_cached()
    assert index.metrics()["offload_free_pages"] == 3
    assert 'offload_held_pages{rank="0"} 1' in index.prometheus({"rank": 0})


def test_blocks_come_back_byte_for_byte(lib):
    data = [layer_bytes(seed) for seed in range(3)]
    layers = [lib.array(each) for each in data]
    with OffloadPool(
        [list(map(EngineLayer, layers[:2])), [EngineLayer(layers[2])]], 1 << 20
    ) as pool:
        assert pool.pages_per_block == (2, 1)
        pool.offload([1, 4], [9, 0, 3, 5])
        pool.offload(np.array([2]), [7], group=1)
        pool.onload([5, 0], [9, 0, 3, 5])
        pool.onload([3], [7], group=1)
        for layer, before in zip(layers[:2], data, strict=False):
            assert (lib.numpy(layer) == before[[4, 1, 2, 3, 4, 1]]).all()
        assert (lib.numpy(layers[2]) == data[2][[0, 1, 2, 2, 4, 5]]).all()
        assert pool.metrics()["offload_exact_onloaded_blocks_total"] == 3
    with pytest.raises(ValueError, match="closed"):
        pool.offload([0], [0, 1])


@pytest.mark.parametrize(
    ("compress", "error", "times"),
    [("nvfp4", 0.1, 3.2), ("nvfp4_refined", 0.05, 2.2), ("fp8", 0.03, 1.8)],
)
def test_compressed_blocks_come_back_near_and_are_counted_apart(lib, compress, error, times):
    data = layer_bytes()
    pages = lib.array(data)
    pool = pool_over(pages, compress=compress)
    assert pool.block_bytes[0] * times <= LAYOUT.page_bytes
    pool.offload([0], [2])
    pool.onload([1], [2])
    before, after = lib.numpy(pages)[:2].view(ml_dtypes.bfloat16).astype(np.float32)
    assert error / 4 < np.linalg.norm(after - before) / np.linalg.norm(before) < error
    assert "offload_lossy_onloaded_blocks_total 1" in pool.prometheus()
    assert pool.metrics()["offload_exact_onloaded_blocks_total"] == 0


def check_sharing(store):
    data, blank = layer_bytes(), np.zeros_like(layer_bytes())
    with pool_over(data, store=store, origin=ORIGIN) as first:
        first.offload([0, 1], [0, 1])
        assert first.save(KEYS[:2], [0, 1]).wait() == [True, True]
    with pool_over(blank, store=store, origin=ORIGIN) as second:
        assert second.find(KEYS).wait() == [True, True, False]
        assert second.fetch(KEYS, [5, 4, 3]).wait() == [True, True, False]
        second.onload([2, 3], [5, 4])
    assert (blank[2:4] == data[:2]).all()
    strangers = {"origin": ORIGIN, "compress": "nvfp4"}, {"origin": RecordOrigin("m", ranks=2)}
    for options in strangers:
        with pool_over(blank, store=store, **options) as stranger:
            assert not any(stranger.find(KEYS).wait())


def sharing_through_mooncake(folder):
    with MooncakeMaster(folder) as master:
        check_sharing(master.lend("64MB"))


def test_pools_share_blocks_through_each_kind_of_store(tmp_path):
    check_sharing(DictStore())
    check_sharing(f"file://{tmp_path}/records?capacity=1MiB")
    with Valkey(tmp_path) as server:
        check_sharing(f"valkey://{server.address}")
    with_mooncake(sharing_through_mooncake, tmp_path)


def test_a_stuck_store_costs_one_time_out_and_one_warning(caplog):
    store = DictStore()
    store.running.clear()
    with pool_over(layer_bytes(), store=store, origin=ORIGIN, timeout=0.05) as pool:
        assert pool.find(KEYS).wait() == [False] * 3
        with caplog.at_level(logging.WARNING, "kvcache"):
            assert pool.find(KEYS).done()
        assert "time-out" in caplog.text
        store.running.set()


def test_a_pool_keeps_its_layers_alive_and_no_longer():
    pages = layer_bytes()
    pool, seen = pool_over(pages), weakref.ref(pages)
    del pages
    assert seen() is not None
    del pool
    gc.collect()
    assert seen() is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_can_drop_the_pool():
    pool = pool_over(layer_bytes(), store=DictStore(), origin=ORIGIN)
    if (child := os.fork()) == 0:
        try:
            pool.find(KEYS)
        except RuntimeError:
            pool.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert pool.find(KEYS).wait() == [False] * 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: OffloadPool([EngineLayer(p)], 1 << 20), TypeError, "lists of EngineLayer"),
        (lambda p: OffloadPool([[p]], 1 << 20), TypeError, "lists of EngineLayer"),
        (lambda p: OffloadPool([], 1 << 20), ValueError, "groups: needs one or more"),
        (lambda p: OffloadPool([[EngineLayer(p)]], 100), ValueError, "size: got 100, needs at"),
        (lambda p: OffloadPool([[EngineLayer(p)]], "lots"), ValueError, "size: "),
        (lambda p: OffloadPool([[EngineLayer(p, "bf16")]], 1 << 20), TypeError, "layout: "),
        (lambda p: pool_over(p[:, :64]), ValueError, r"groups\[0\]\[0\].pages"),
        (lambda p: pool_over(p, compress="int4"), ValueError, "compress: "),
        (lambda p: pool_over(p, compress="mxfp4"), ValueError, "compress: needs nvfp4"),
        (lambda p: pool_over(p, store=DictStore()), TypeError, "origin: "),
        (lambda p: pool_over(p).find(KEYS), ValueError, "store: the pool was made with none"),
        (lambda p: pool_over(p).offload([6], [0]), ValueError, "blocks: got 6 at index 0"),
        (lambda p: pool_over(p).onload([0], [0, 1]), ValueError, "pages: got 2, needs 1 for each"),
        (lambda p: pool_over(p).onload([0.5], [0]), TypeError, "blocks: "),
        (lambda p: OffloadIndex(4).reserve(["text"]), TypeError, "keys: got str, needs bytes"),
        (lambda p: OffloadIndex(4).reserve([b""]), ValueError, "keys"),
        (lambda p: OffloadIndex(4).release(KEYS), ValueError, "keys"),
        (lambda p: OffloadIndex(4, eviction="arc"), ValueError, "eviction"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(layer_bytes())
