"""What a scheduler calls beside a plain step, on a cache and on an allocator."""

import dataclasses
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

import kvcache
from kvcache import PageNeed, Prompt

LAYOUT = kvcache.PageLayout("fp32", 16, rows_per_page=4)


@pytest.fixture(params=["cache", "allocator"])
def pool(request):
    if request.param == "cache":
        return kvcache.Cache(LAYOUT, num_pages=16, max_events=64, detailed_events=True)
    pools = [kvcache.PoolSpec(16, rows_per_page=4)]
    return kvcache.PageAllocator(pools, max_events=64, detailed_events=True)


def serve(pool, prompt):
    sequence = pool.add_sequence(prompt)
    pool.commit(pool.reserve({sequence: len(prompt.tokens) - pool.length(sequence)}))
    pool.release(sequence)


def test_a_twin_waits_and_then_catches_up(pool):
    first, second = (pool.add_sequence(range(9)) for _ in range(2))
    assert pool.lookup(range(9)) == kvcache.Match(0, 0, 0)
    assert pool.catch_up(second).pending_tokens == 8
    pool.commit(pool.reserve({first: 9}))
    match = pool.catch_up(second)
    assert (match.tokens, match.pending_tokens) == (8, 0)
    assert pool.page_table(second) == pool.page_table(first)[:2]


def test_a_dry_run_and_the_error_give_the_shortfall(pool):
    sequence = pool.add_sequence()
    assert pool.dry_run({sequence: 70}) == pool.dry_run([sequence], tokens=70) == [PageNeed(18, 2)]
    with pytest.raises(kvcache.OutOfPagesError) as caught:
        pool.reserve({sequence: 70})
    assert pickle.loads(pickle.dumps(caught.value)).shortfall == (2,)


@pytest.mark.parametrize("form", [list, np.array])
def test_a_whole_step_takes_arrays(pool, form):
    both = form([pool.add_sequence(), pool.add_sequence()])
    pool.append_batch(both, form([0, 0]), form([[1, 2, 3], [5, 6, -1]]))
    pool.append_batch(both, form([3, 2]), form([4, 7]))
    pool.append_batch(both, [4, 3], [[], [8]])
    pool.commit(pool.reserve(both, tokens=form([4, 5]), drafts=1), form([4, 4]))
    assert [pool.lookup([*ids, 0]).tokens for ids in (range(1, 5), range(5, 9))] == [4, 4]
    pool.append_batch([], [], [])
    pool.commit(pool.reserve([], tokens=1), nodes=[])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda pool, s: pool.append_batch([s], [0], [1, 2]), ValueError, "tokens: got 2 rows"),
        (lambda pool, s: pool.append_batch([s], [0], [1.5]), TypeError, "tokens: got float64"),
        (lambda pool, s: pool.append_batch([s], [0], [2**31]), ValueError, "fit in int32"),
        (lambda pool, s: pool.append_batch([-1], [0], [1]), ValueError, "sequences: got"),
        (lambda pool, s: pool.append_batch([s], [], [1]), ValueError, "positions: got 0"),
        (lambda pool, s: pool.reserve([s], tokens=[1, 1]), ValueError, "tokens: got 2"),
        (lambda pool, s: pool.reserve({s: 1}, tokens=1), TypeError, "batch: got"),
        (lambda pool, s: pool.reserve({s: 1}, drafts=1), TypeError, "drafts: got"),
        (lambda pool, s: pool.reserve(bytes(24)), TypeError, "batch: got bytes"),
        (lambda pool, s: pool.reserve({s: (2, 1)}, parents=[1]), ValueError, "parents: got 1"),
        (lambda pool, s: pool.commit(1, [1], nodes=[[0]]), TypeError, "needs either"),
        (lambda pool, s: pool.set_time("now"), TypeError, "seconds: got str"),
        (lambda pool, s: pool.drop_prefixes(), ValueError, "got neither"),
        (lambda pool, s: pool.drop_prefixes(salt=1), TypeError, "salt: got int"),
        (lambda pool, s: pool.pin(Prompt(priority=0.5)), TypeError, "priority: got float"),
        (lambda pool, s: pool.prometheus({"a b": 1}), ValueError, "labels: got the name"),
        (lambda pool, s: pool.prometheus({"a": None}), TypeError, "labels: got NoneType"),
    ],
)
def test_bad_arguments_are_named(pool, call, error, words):
    sequence = pool.add_sequence()
    with pytest.raises(error, match=words):
        call(pool, sequence)
    assert pool.reserved_length(sequence) == 0


def test_prefixes_have_priorities_lifetimes_and_owners(pool):
    kept, brief = Prompt(range(9), priority=1), Prompt(range(9), salt="ann", lifetime_seconds=5)
    tuned = Prompt(range(9), adapter="lora")
    pool.set_time(100)
    for prompt in (kept, brief, tuned):
        serve(pool, prompt)
    pool.set_time(105)
    assert [pool.lookup(prompt).tokens for prompt in (kept, brief, tuned)] == [8, 0, 8]
    pool.drop_prefixes(adapter="lora")
    assert [pool.lookup(prompt).tokens for prompt in (kept, tuned)] == [8, 0]
    for other in range(1, 20):
        serve(pool, Prompt([other] * 9))
    assert pool.lookup(kept).tokens == 8


def test_reports_tell_requests_pins_and_events_apart(pool):
    serve(pool, Prompt(range(5), adapter="lora"))
    back = pool.add_sequence(Prompt(range(6), adapter="lora", preempted=True))
    pin = pool.pin(range(4))
    assert [(one.sequence, one.length, one.pinned) for one in pool.sequences()] == [
        (back, 4, False),
        (pin, 0, True),
    ]
    text = pool.prometheus({"model": "módel", "rank": 1})
    assert 'kvcache_hit_tokens_total{model="módel",rank="1"} 0\n' in text
    assert 'kvcache_preempted_hit_tokens_total{model="módel",rank="1"} 4\n' in text
    pool.invalidate()
    stored, cleared = pool.take_events()
    assert (stored.tokens, stored.adapter, cleared.cleared) == ([0, 1, 2, 3], b"lora", True)


def test_a_cache_counts_bytes():
    cache = kvcache.Cache(LAYOUT, values=LAYOUT, layers=3, num_pages=8, host_pages=4)
    sequence = cache.add_sequence(range(5))
    cache.commit(cache.reserve({sequence: 5}))
    cache.suspend(sequence)
    metrics, page = cache.metrics(), 6 * LAYOUT.page_bytes
    assert metrics["bytes"] == [cache.memory().nbytes]
    assert (metrics["cached_bytes"], metrics["free_host_bytes"]) == ([page], [2 * page])
    assert (metrics["offloaded_bytes_total"], metrics["onloaded_bytes_total"]) == (2 * page, 0)


def test_an_allocator_plans_a_tree_and_its_moves():
    allocator = kvcache.PageAllocator([kvcache.PoolSpec(4, rows_per_page=4)])
    plan = allocator.reserve({allocator.add_sequence(): (4, 3)}, parents=[0, 0, 2])
    assert plan.tree_mask == [0b1, 0b11, 0b101, 0b1101]
    assert allocator.commit(plan, nodes=[[2, 3]]) == kvcache.RowMoves([0, 2], [[2, 3]], [[1, 2]])


def test_random_trees_leave_their_branches_to_be_read_packed(lib):
    cache = kvcache.Cache(LAYOUT, layers=2, num_pages=64, device=lib.device, library=lib.name)
    rng, kept = random.Random(0), {cache.add_sequence(): [] for _ in range(3)}
    for step in range(12):
        trees = [[-1] + [rng.randrange(n) for n in range(1, rng.randint(1, 9))] for _ in kept]
        sizes = np.array([len(tree) for tree in trees])
        parents = [parent for tree in trees for parent in tree[1:]]
        batch = cache.reserve(list(kept), tokens=sizes, drafts=sizes - 1, parents=parents)
        values = 100 * step + np.arange(sizes.sum(), dtype=np.float32)
        cache.store(1, batch, lib.array(values[:, None].repeat(16, 1)))
        positions, nodes = lib.numpy(batch.positions), []
        for tree, offset, rows in zip(trees, sizes.cumsum() - sizes, kept.values(), strict=True):
            path = [rng.randrange(len(tree))]
            while path[0] > 0:
                path.insert(0, tree[path[0]])
            assert positions[offset + path].tolist() == list(
                range(len(rows), len(rows) + len(path))
            )
            rows.extend(values[offset + path])
            nodes.append(path)
        assert cache.commit(batch, nodes=nodes) is None
    batch = cache.reserve(dict.fromkeys(kept, 0))
    read = lib.numpy(cache.dequantize(1, batch.packed()))
    assert read[:, 15].tolist() == [value for rows in kept.values() for value in rows]


@pytest.mark.parametrize("heads", [1, 2])
def test_reads_keep_the_head_axis_on_request(lib, heads):
    layout = kvcache.PageLayout("fp8", 16, heads=heads)
    cache = kvcache.Cache(layout, num_pages=1, device=lib.device, library=lib.name)
    batch = cache.reserve({cache.add_sequence(): 3})
    cache.store(0, batch, lib.array(np.full((3, heads, 16), 448, np.float32)))
    read = lib.numpy(cache.dequantize(0, batch.slots, head_axis=True))
    assert np.array_equal(read, np.full((3, heads, 16), 448))
    planes = cache.gather(0, batch.slots, head_axis=True)
    assert [tuple(plane.shape) for plane in planes.values()] == [(3, heads, 16), (3, heads)]
    assert cache.dequantize(0, batch.slots).ndim == 1 + heads


def test_a_forked_child_cannot_publish_and_still_exits():
    program = """
import os, sys, kvcache
allocator = kvcache.PageAllocator([kvcache.PoolSpec(1)], max_events=1, detailed_events=True)
allocator.invalidate()
publisher = kvcache.EventPublisher("tcp://127.0.0.1:*")
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
try:
    publisher.publish(allocator.take_events())
except RuntimeError as error:
    print(error)
publisher.close()
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert "a forked child needs one of its own" in output


def test_an_event_of_an_unknown_tier_is_refused():
    allocator = kvcache.PageAllocator([kvcache.PoolSpec(1)], max_events=1, detailed_events=True)
    allocator.invalidate()
    event = dataclasses.replace(allocator.take_events()[0], tier="disk")
    with (
        kvcache.EventPublisher("tcp://127.0.0.1:*") as publisher,
        pytest.raises(ValueError, match='tier: got "disk", needs "device" or "host"'),
    ):
        publisher.publish([event])
