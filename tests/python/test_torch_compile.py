"""Every operation and paged drop-in under each of PyTorch's tracers, against eager results."""

import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import kvcache
import kvcache.torch_ops
from kvcache import compat

LAYOUT = kvcache.PageLayout("nvfp4_static", 64, heads=2, rows_per_page=4)
ENTRIES = kvcache.PageLayout("fp8", 64, rows_per_page=4)
STATE = kvcache.state_layout_of(64, torch.float32, rows_per_page=4)


def paged(pages, slots, rows, table):
    keys, values = pages[0], pages[1]
    options = {"scale": 0.5}
    kvcache.store_kv(
        LAYOUT, keys, values, slots, rows, -rows, key_options=options, value_options=options
    )
    kvcache.store(LAYOUT, keys, slots, 2 * rows, scale=0.25, rotation=16, release_early=True)
    kvcache.copy_pages(LAYOUT, values, table[0, :1], keys, table[0, 1:])
    planes = kvcache.gather(LAYOUT, values, slots)
    kvcache.clear_pages(LAYOUT, keys, table[0])
    kvcache.store_quantized(LAYOUT, keys, slots, planes)
    top = kvcache.Positions(table, slots[None])
    return planes, kvcache.dequantize(LAYOUT, keys, top, dtype=torch.bfloat16, scale=0.5) * 2


def paged_arguments(tokens):
    pages = torch.zeros(2, 2, LAYOUT.page_bytes, dtype=torch.uint8)
    return pages, torch.randperm(8)[:tokens], torch.randn(tokens, 2, 64), torch.tensor([[1, 0]])


def dense(rows, pages, state_pages, table, offsets):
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


def dense_arguments(tokens):
    pages = (torch.zeros(2, own.page_bytes, dtype=torch.uint8) for own in (ENTRIES, STATE))
    return torch.randn(tokens, 64), *pages, torch.tensor([[1, 0]]), torch.tensor([0, tokens])


def attention(pages, rows, table, lengths, offset):
    coding = kvcache.LayerCoding(scale=0.5, rotation=16, channel_offset=offset)
    kvcache.store(LAYOUT, pages, torch.arange(rows.shape[0], device=rows.device), rows, scale=0.5)
    given = LAYOUT, pages, pages, table, lengths
    sources = [
        kvcache.AttentionSource(*given, key_coding=coding, value_coding=coding, window=window)
        for window in (None, 3)
    ]
    lse = rows.new_empty(rows.shape[:2])
    out = kvcache.attend(sources, rows, softcap=5.0, sink_logits=offset[:2], lse=lse)
    return out, kvcache.merge_attention([(out, lse), (rows, lse)])


def attention_arguments(tokens):
    pages, rows = torch.zeros(2, LAYOUT.page_bytes, dtype=torch.uint8), torch.randn(tokens, 2, 64)
    return pages, rows, torch.tensor([[0, 1]]), torch.tensor([tokens]), torch.randn(64)


def read_path(pages, rows, table, lengths):
    kvcache.store(ENTRIES, pages, torch.arange(rows.shape[0], device=rows.device), rows[:, 0])
    entries, seen = (ENTRIES, pages, table), {"lengths": lengths, "ratio": 2}
    scores = kvcache.index_scores(*entries, rows, rows[:, :, 0], **seen)
    slots = kvcache.top_slots(*entries, scores, 2, **seen)
    sources = [
        kvcache.AttentionSource(ENTRIES, pages, None, table, value_dim=32, **seen),
        kvcache.AttentionSource(ENTRIES, pages, value_dim=32, slots=slots),
    ]
    positions = kvcache.top_positions(scores, 2, **seen)
    return kvcache.attend(sources, rows), kvcache.slots_of(*entries, positions)


def read_path_arguments(tokens):
    pages, rows = torch.zeros(2, ENTRIES.page_bytes, dtype=torch.uint8), torch.randn(tokens, 2, 64)
    return pages, rows, torch.tensor([[0, 1]]), torch.tensor([tokens])


def drop_ins(keys, slots, sglang, vllm, flash, scale, table, offsets):
    compat.fused_store_index_k_cache(keys, sglang, slots)
    compat.indexer_k_quant_and_cache(keys, vllm, slots, 128, "ue8m0")
    codes, scales = (keys.new_empty((keys.shape[0], n), dtype=torch.uint8) for n in (128, 4))
    compat.cp_gather_indexer_k_quant_cache(vllm, codes, scales, table, offsets)
    heads = keys.view(-1, 2, 64)
    compat.reshape_and_cache_flash(heads, -heads, flash[0], flash[1], slots, "fp8", scale, scale)
    fp4, exponents = compat.KVFP4QuantizeUtil.batched_quantize(heads)
    return codes, scales, compat.KVFP4QuantizeUtil.batched_dequantize(fp4, exponents)


def drop_in_arguments(tokens):
    shapes = (1, 8448), (1, 16, 132), (2, 1, 16, 2, 64)
    return (
        torch.randn(tokens, 128).bfloat16(),
        torch.randperm(tokens),
        *(torch.zeros(shape, dtype=torch.uint8) for shape in shapes),
        torch.tensor(0.5),
        torch.tensor([[0]]).int(),
        torch.tensor([0, tokens]).int(),
    )


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def exported(function, example):
    return torch.export.export(Module(function), example).module()


# Each tracer, and the sizes at which its graph runs after it has seen 5 tokens.
TRACERS = {
    "compile": (lambda function, _: torch.compile(function, fullgraph=True), (5, 7)),
    "export": (exported, (5,)),
    "make_fx": (lambda function, example: make_fx(function)(*example), (5,)),
    "symbolic": (lambda f, example: make_fx(f, tracing_mode="symbolic")(*example), (5, 7)),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(
    ("function", "make_arguments"),
    [
        (paged, paged_arguments),
        (dense, dense_arguments),
        (attention, attention_arguments),
        (read_path, read_path_arguments),
        (drop_ins, drop_in_arguments),
    ],
)
def test_a_traced_graph_gives_and_writes_what_eager_does(device, tracer, function, make_arguments):
    def arguments(tokens, seed):
        torch.manual_seed(seed)
        with torch.device(device):
            return make_arguments(tokens)

    torch.compiler.reset()
    trace, sizes = TRACERS[tracer]
    traced = trace(function, arguments(5, seed=0))
    for size in sizes:
        outcomes = []
        for run in function, traced:
            given = arguments(size, seed=size)
            outcomes.append((run(*given), given))
        torch.testing.assert_close(outcomes[1], outcomes[0], rtol=0, atol=0)


def test_each_operation_is_an_operator_whose_schema_is_true():
    called = {}

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.namespace == "kvcache":
                called[operator] = arguments, keywords or {}
            return operator(*arguments, **keywords or {})

    with Recorder():
        paged(*paged_arguments(5))
        dense(*dense_arguments(5))
        attention(*attention_arguments(5))
    assert len(called) == 16
    for operator, call in called.items():
        torch.library.opcheck(operator, *call, test_utils=("test_schema", "test_faketensor"))


def test_a_graph_names_the_schema_that_it_was_traced_for():
    """Or a compile cache from another release would pass arguments in their old places."""
    graphs = []
    compiled = torch.compile(paged, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(*paged_arguments(5))
    checksums = {
        node.target.__name__: node.kwargs["checksum"]
        for node in graphs[0].graph.nodes
        if str(node.target).startswith("kvcache.")
    }
    assert len(set(checksums.values())) == len(checksums) == 7


def test_make_fx_never_leaves_out_a_call():
    program = """
import torch, kvcache
from torch.fx.experimental.proxy_tensor import make_fx
graph = make_fx(lambda rows: kvcache.quantize(rows, "fp8").dequantize())(torch.zeros(1, 16))
assert graph(torch.full((1, 16), 448.0)).eq(448).all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_cache_its_batches_and_its_faults(device):
    coding = kvcache.LayerCoding(channel_scale=torch.full((64,), 2.0))
    cache = kvcache.Cache(
        ENTRIES, values=ENTRIES, value_coding=coding, num_pages=2, device=device, library="torch"
    )

    @torch.compile(fullgraph=True)
    def step(batch, rows):
        cache.store(0, batch.slots, rows)
        cache.store(0, batch.slots, rows.nan_to_num(), part="values")
        out = cache.attend(0, batch, rows.new_zeros(2, 1, 64), window=1)
        return (cache.dequantize(0, batch.slots) + out[:, 0]).round() / 2

    sequence = cache.add_sequence()
    rows = torch.tensor([[448.0], [torch.nan]], device=device).repeat(1, 64)
    assert step(cache.reserve({sequence: 2}), rows)[:, 0].tolist() == [448, 0]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert step(cache.reserve({sequence: 2}), -rows)[:, 0].tolist() == [-448, 0]
    with pytest.raises(kvcache.FaultError, match="128"):
        cache.faults.check()
