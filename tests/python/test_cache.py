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
