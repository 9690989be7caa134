import numpy as np
import pytest
import torch

import kvcache
from kvcache import CacheGroup, StateTensor

STATE = [StateTensor((3, 8), torch.bfloat16), StateTensor((2, 4, 4))]


def test_kernels_update_the_state_at_a_batchs_slots(device):
    cache = kvcache.Cache(
        [CacheGroup.recurrent(STATE, layers=2, num_pages=8)], device=device, library="torch"
    )
    convolution, matrix = cache.state(1)
    assert (convolution.shape, convolution.dtype) == ((8, 3, 8), torch.bfloat16)
    cache.memory().fill_(0xFF)

    def count(sequence, tokens):
        batch = cache.reserve({sequence: tokens})
        own = batch.groups[0]
        matrix[own.write_slots] = matrix[own.read_slots] + tokens
        return batch

    prompt = list(range(100))
    sequence = cache.add_sequence(prompt)
    while left := 100 - cache.length(sequence):
        cache.commit(count(sequence, cache.next_chunk(sequence, left)))
    cache.abort(count(sequence, 7))
    for one, expected in (sequence, 101), (cache.add_sequence(prompt), 65):
        cache.commit(count(one, 1))
        assert (matrix[cache.page_table(one)[-1]] == expected).all()
    assert cache.padded_batch(3, 3).groups[0].read_slots[1:].tolist() == [0, 0]
    with pytest.raises(ValueError, match="cannot go back"):
        cache.truncate(sequence, 50)


def test_a_scheduler_gets_the_slots_in_its_plan():
    group = CacheGroup.recurrent(STATE, num_pages=8, in_place=True)
    allocator = kvcache.PageAllocator([group.pool])
    sequence = allocator.add_sequence()
    allocator.commit(allocator.reserve({sequence: 10}))
    plan = allocator.reserve({sequence: (3, 2)})
    table = plan.groups[0].tables[0]
    assert (plan.groups[0].reads, table.changed_pages, table.written_from) == ([1], [1, 2, 3], 10)
    with pytest.raises(ValueError, match="in place"):
        allocator.abort(plan)
    allocator.cancel(plan)
    assert allocator.page_table(sequence) == [1]


def test_fit_sizes_groups_made_by_hand_and_keeps_their_codings():
    layout, coding = kvcache.PageLayout("fp8", 128), kvcache.LayerCoding(rotation=128)
    groups = [CacheGroup(layout, values=layout, key_coding=coding), CacheGroup.recurrent(STATE)]
    capacity = kvcache.fit(groups, "8MiB", context_tokens=1000)
    assert capacity.groups[0].key_coding is coding
    assert (capacity.live_bytes_per_token, capacity.checkpoint_bytes) == (264, 5 * 256)
    assert capacity.conversations == capacity.tokens // 1000 > 0
    assert 0.99 < kvcache.Cache(capacity.groups).memory().size / 2**23 <= 1


def test_states_and_rows_are_not_taken_for_each_other():
    layout = kvcache.PageLayout("bf16", 16)
    chunks = kvcache.Window(64, chunked=True)
    rows = CacheGroup(layout, values=layout, num_pages=4, window=chunks)
    cache = kvcache.Cache([rows, CacheGroup.recurrent([StateTensor((4,))], num_pages=2)])
    batch = cache.reserve({cache.add_sequence(): 65})
    assert len(batch.groups[0].read_slots) == 0
    with pytest.raises(ValueError, match="needs a recurrent one"):
        cache.state(0)
    with pytest.raises(ValueError, match="which is recurrent"):
        cache.dequantize(0, batch.slots, group=1)
    with pytest.raises(ValueError, match="is chunked"):
        cache.attend(0, batch, np.ones((65, 1, 16), np.float16))
    with pytest.raises(ValueError, match='dtype: got "float64"'):
        CacheGroup.recurrent([StateTensor((4,), np.float64)])
    with pytest.raises(TypeError, match="shape"):
        StateTensor(4)
