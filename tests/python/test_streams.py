import numpy as np
import pytest
import torch

import kvcache

pytestmark = pytest.mark.gpu
LAYOUT = kvcache.PageLayout("bf16", 64, rows_per_page=4)
SLOW_CYCLES = 50_000_000


def test_work_follows_a_torch_side_stream():
    cache = kvcache.Cache(LAYOUT, num_pages=4, device="cuda", library="torch")
    rows = torch.zeros(9, 64, device="cuda")
    cache.store(0, cache.padded_batch(1, 9).slots, rows)  # Loads the kernels, which may wait.
    cache.dequantize(0, cache.padded_batch(1, 9).slots)
    rows.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)  # Work on any other stream would run ahead, and see zeros.
        rows.fill_(3)
        batch = cache.reserve({cache.add_sequence(): 9})
        cache.store(0, batch.slots, rows)
        assert (cache.dequantize(0, batch.slots) == 3).all()


def test_work_follows_a_cupy_stream_into_a_graph():
    import cupy

    cache = kvcache.Cache(LAYOUT, num_pages=4, device="cuda", library="cupy")
    rows, out = cupy.zeros((2, 9, 64), np.float32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        batch = cache.reserve({cache.add_sequence(): 9})
        stream.begin_capture()
        cache.store(0, batch.slots, rows)
        cache.dequantize(0, batch.slots, out=out)
        graph = stream.end_capture()
        for value in (3, 5):
            rows.fill(value)
            graph.launch()
            assert (out == value).all()


def test_one_torch_graph_serves_every_decode_step():
    cache = kvcache.Cache(LAYOUT, num_pages=8, device="cuda", library="torch")
    batch = cache.padded_batch(2, 2)
    rows = torch.zeros(2, 64, device="cuda", dtype=torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache.store(0, batch.slots, rows)
        out = cache.dequantize(0, kvcache.PaddedSequences(batch.page_table, batch.lengths, 10))
    sequence = cache.add_sequence()
    for step in range(10):
        reserved = cache.reserve({sequence: 1})
        rows.fill_(step + 1)
        graph.replay()
        cache.commit(reserved)
    assert out[:, :, 0].tolist() == [list(range(1, 11)), [0] * 10]
    cache.faults.check()


def test_arrays_on_two_devices_are_refused():
    pages = torch.zeros(1, LAYOUT.page_bytes, dtype=torch.uint8, device="cuda")
    with pytest.raises(ValueError, match="slots: got a tensor on cpu, needs one on cuda:0"):
        kvcache.store(LAYOUT, pages, torch.tensor([0]), torch.ones(1, 64, device="cuda"))
