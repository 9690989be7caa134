import gc
import logging
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvcache

FP8 = kvcache.PageLayout("fp8", 16, heads=2, rows_per_page=4)
BF16 = kvcache.PageLayout("bf16", 16, heads=2, rows_per_page=4)


def make(lib, **options):
    return kvcache.Cache(
        FP8, values=BF16, layers=2, num_pages=3, device=lib.device, library=lib.name, **options
    )


# With 3,000 pages, a block of the kernel clears several pieces of one.
@pytest.mark.parametrize(("rows_per_page", "pages"), [(67, 3), (1, 3000)])
def test_a_step_clears_all_of_its_new_pages_and_no_other(lib, rows_per_page, pages):
    keys, values = (
        kvcache.PageLayout(f, 256, rows_per_page=rows_per_page) for f in ("fp8", "bf16")
    )
    groups = [kvcache.CacheGroup(keys, values=values, layers=5, num_pages=pages + 2)]
    memory = lib.array(np.full(kvcache.Cache.bytes_needed(groups), 255, np.uint8))
    cache = kvcache.Cache(groups, memory=memory)
    sequence = cache.add_sequence()
    cache.commit(cache.reserve({sequence: pages * rows_per_page}))
    expected = np.full((pages + 2, 1), 255)
    expected[cache.page_table(sequence)] = 0
    for layer in range(5):
        for part in "keys", "values":
            assert (lib.numpy(cache.pages(layer, part=part)) == expected).all()


def test_a_step_through_a_cache(lib, rng):
    cache = make(lib)
    a, b = cache.add_sequence(), cache.add_sequence()
    batch = cache.reserve({a: 5, b: 1})
    assert isinstance(batch.slots, lib.type)
    assert lib.numpy(batch.slots).tolist() == [0, 1, 2, 3, 4, 8]
    assert lib.numpy(batch.page_table).tolist() == [[0, 1, -1], [2, -1, -1]]
    assert (cache.reserved_length(a), cache.page_table(b), cache.free_pages()) == (5, [2], 0)
    assert "2 layers of fp8 and bf16, 0 of 3 pages free" in repr(cache)

    values = rng.standard_normal((6, 2, 16)).astype("bfloat16")
    cache.store_kv(1, batch.slots, lib.array(values), lib.array(values))
    cache.store(0, batch.slots, lib.array(values))
    assert_array_equal(lib.numpy(cache.pages(0)), lib.numpy(cache.pages(1)))
    whole = kvcache.PaddedSequences(batch.page_table, batch.lengths, 5)
    assert_array_equal(lib.numpy(cache.dequantize(1, whole, part="values"))[0], values[:5])
    assert_array_equal(lib.numpy(cache.planes(1, part="values")["codes"])[2, 0], values[5])
    scales = lib.numpy(cache.gather(1, batch.slots)["row_scales"])
    assert_array_equal(lib.numpy(cache.planes(1)["row_scales"])[0], scales[:4])
    cache.faults.check()
    cache.commit(batch)

    with pytest.raises(kvcache.OutOfPagesError, match="needs 1 in group 0"):
        cache.reserve([(a, 1), (b, 4)])
    cache.release(a)
    with pytest.raises(ValueError, match="released"):
        cache.reserve({a: 1})
    with pytest.raises(ValueError, match="keys of layer 2"):
        cache.pages(2)
    assert lib.numpy(cache.reserve({}).slots).size == 0


def test_a_batch_that_a_later_reserve_has_overwritten_is_refused(lib):
    cache = make(lib)
    a, b = cache.add_sequence(), cache.add_sequence()
    padded = cache.padded_batch(2, 8)
    first = cache.reserve({a: 2})
    with pytest.raises(kvcache.OutOfPagesError):
        cache.reserve({b: 9})
    assert lib.numpy(first.slots).tolist() == [0, 1]

    second = cache.reserve({b: 1})
    for name in "slots", "page_table", "lengths", "offsets", "starts", "unsettled", "positions":
        with pytest.raises(ValueError, match=f"batch: got that of step {first.step}, whose {name}"):
            getattr(first, name)
    with pytest.raises(ValueError, match="csr_pages"):
        _ = first.groups[0].csr_pages
    assert lib.numpy(second.slots).tolist() == [4]
    assert lib.numpy(padded.slots)[:2].tolist() == [4, -1]
    cache.commit(first)
    cache.commit(second)
    assert (cache.length(a), cache.length(b)) == (2, 1)


def test_new_weights_while_a_request_runs(lib):
    cache = make(lib)
    prompt = list(range(9))
    running = cache.add_sequence(prompt)
    cache.commit(cache.reserve({running: 4}))
    assert cache.lookup(prompt).tokens == 4

    cache.invalidate()
    cache.commit(cache.reserve({running: 5}))
    assert (cache.length(running), cache.published_keys(running)) == (9, [])
    cache.release(running)
    assert cache.lookup(prompt).tokens == 0

    fresh = cache.add_sequence(prompt)
    cache.commit(cache.reserve({fresh: 9}))
    assert cache.lookup(prompt).tokens == 8
    assert cache.metrics()["invalidations_total"] == 1
    cache.audit()


@pytest.mark.parametrize("release_early", [False, True])
def test_clipping_under_a_static_scale_is_counted_and_is_no_fault(lib, release_early):
    layout = kvcache.PageLayout("fp8_static", 16)
    cache = kvcache.Cache(layout, num_pages=1, device=lib.device, library=lib.name)
    slots = cache.reserve({cache.add_sequence(): 1}).slots
    rows = np.zeros((1, 16), np.float32)
    rows[0, :4] = 224, 1000, -1000, 1e30
    cache.store(0, slots, lib.array(rows), scale=0.5, release_early=release_early)
    assert cache.faults.read().clipped_values == 3
    cache.faults.check()


def test_arrays_keep_the_memory_alive(lib):
    groups = [kvcache.CacheGroup(FP8, num_pages=2), kvcache.CacheGroup(BF16, num_pages=1)]
    memory = lib.array(np.full(kvcache.Cache.bytes_needed(groups), 7, np.uint8))
    cache = kvcache.Cache(groups, memory=memory)
    assert (cache.library, cache.device[:3]) == (lib.name, lib.device[:3])
    plane = cache.planes(0, group=1)["codes"]
    plane[0, 0, 0, 0] = 1
    assert lib.numpy(memory)[2 * FP8.page_bytes :][:3].tolist() == [0x80, 0x3F, 7]

    alive = weakref.ref(memory)
    del cache, memory
    gc.collect()
    assert alive() is not None
    assert lib.numpy(plane)[0, 0, 0, 0] == 1
    del plane
    gc.collect()
    assert alive() is None


def test_a_site_stands_for_a_layer_and_its_group(lib):
    groups = [kvcache.CacheGroup(FP8, num_pages=1), kvcache.CacheGroup(BF16, layers=2, num_pages=1)]
    cache = kvcache.Cache(groups, device=lib.device, library=lib.name)
    batch, site = cache.reserve({cache.add_sequence(): 1}), kvcache.Site(1, group=1)
    cache.await_layer(site)
    cache.store(site, batch.groups[1].slots, lib.array(np.full((1, 2, 16), 3, np.float32)))
    assert lib.numpy(cache.planes(1, group=1)["codes"])[0, 0, 0, 0] == 3
    assert lib.numpy(cache.planes(site)["codes"])[0, 0, 0, 0] == 3
    cache.commit(batch.step)
    with pytest.raises(ValueError, match="group: got 2, needs none or the site's"):
        cache.pages(site, group=2)


def test_messages_go_to_the_logging_module(caplog):
    with caplog.at_level(logging.INFO, logger="kvcache"):
        kvcache.Cache(FP8, num_pages=1)
    assert caplog.messages == ["cache on cpu: 160 bytes of pages in 1 group(s)"]


def test_a_gather_can_leave_the_rows_of_padding_alone():
    cache = kvcache.Cache(kvcache.PageLayout("fp32", 3), num_pages=1, device="cpu")
    cache.store(0, np.array([5]), np.ones((1, 3), np.float32))
    slots, codes = np.array([-1, 5]), np.full((2, 3), 7, np.float32)
    cache.gather(0, slots, out={"codes": codes}, skip_padding=True)
    assert codes.tolist() == [[7, 7, 7], [1, 1, 1]]
    with pytest.raises(ValueError, match="out: got none"):
        cache.gather(0, slots, skip_padding=True)
