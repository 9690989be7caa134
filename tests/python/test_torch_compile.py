import pytest
import torch

import kvcache
import kvcache.torch_ops

LAYOUT = kvcache.PageLayout("nvfp4_static", 64, heads=2, rows_per_page=4)
ENTRIES = kvcache.PageLayout("fp8", 64, rows_per_page=4)
STATE = kvcache.state_layout_of(64, torch.float32, rows_per_page=4)


def check_compiled(function, make_arguments, sizes):
    """Results and mutated arguments are equal to eager ones, and there is no graph break."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True)
    for size in sizes:
        outcomes = []
        for run in (function, compiled):
            torch.manual_seed(size)
            arguments = make_arguments(size)
            outcomes.append((run(*arguments), arguments))
        torch.testing.assert_close(outcomes[1], outcomes[0], rtol=0, atol=0)


def test_paged_operations(device):
    def step(pages, slots, rows, table):
        keys, values = pages[0], pages[1]
        options = {"scale": 0.5}
        kvcache.store_kv(
            LAYOUT, keys, values, slots, rows, -rows, key_options=options, value_options=options
        )
        kvcache.store(LAYOUT, keys, slots, 2 * rows, scale=0.25, rotation=16)
        kvcache.copy_pages(LAYOUT, values, table[0, :1], keys, table[0, 1:])
        planes = kvcache.gather(LAYOUT, values, slots)
        kvcache.clear_pages(LAYOUT, keys, table[0])
        kvcache.store_quantized(LAYOUT, keys, slots, planes)
        top = kvcache.Positions(table, slots[None])
        return planes, kvcache.dequantize(LAYOUT, keys, top, dtype=torch.bfloat16, scale=0.5) * 2

    def arguments(tokens):
        with torch.device(device):
            pages = torch.zeros(2, 2, LAYOUT.page_bytes, dtype=torch.uint8)
            return (
                pages,
                torch.randperm(8)[:tokens],
                torch.randn(tokens, 2, 64),
                torch.tensor([[1, 0]]),
            )

    check_compiled(step, arguments, (5, 7))


def test_dense_operations_and_the_compressor(device):
    def step(rows, pages, state_pages, table, offsets):
        quantized = kvcache.quantize(rows, "nvfp4", search="quick")
        tiled = kvcache.tile_scales(quantized.planes["block_scales"])
        batch = {"state": (STATE, state_pages, table), "offsets": offsets, "starts": offsets[:1]}
        kvcache.compress_store(ENTRIES, pages, table, rows, rows, ratio=4, **batch)
        return (
            kvcache.matmul(quantized, quantized, alpha=0.5),
            quantized.dequantize(table[0]),
            kvcache.untile_scales(tiled, rows.shape[0], 4),
            kvcache.compress(rows, rows, ratio=4, norm_weight=rows[0]),
        )

    def arguments(tokens):
        with torch.device(device):
            pages = (torch.zeros(2, own.page_bytes, dtype=torch.uint8) for own in (ENTRIES, STATE))
            return (
                torch.randn(tokens, 64),
                *pages,
                torch.tensor([[1, 0]]),
                torch.tensor([0, tokens]),
            )

    check_compiled(step, arguments, (5, 7))


def test_a_cache_and_its_faults(device):
    cache = kvcache.Cache(ENTRIES, num_pages=1, device=device, library="torch")
    slots = cache.reserve({cache.add_sequence(): 2}).slots

    @torch.compile(fullgraph=True)
    def step(slots, rows):
        cache.store(0, slots, rows)
        return cache.dequantize(0, slots)

    rows = torch.tensor([[448.0], [torch.nan]], device=device).repeat(1, 64)
    assert step(slots, rows)[:, 0].tolist() == [448, 0]
    with pytest.raises(kvcache.FaultError, match="64"):
        cache.faults.check()
