"""FlashMLA and DeepGEMM, from vLLM's wheel, read the same pages and give the same results."""

import pytest
import torch
from tools.bandwidth.deepseek import layer, peers
from tools.bandwidth.deepseek.pages import Pages, difference, index_query

import kvcache

on_gpu = pytest.mark.skipif(kvcache.cuda_device_count() == 0, reason="the peers need a GPU")
LENGTHS = [2048, 1501, 70, 9]
DRAFTS = 2


def lengths():
    return torch.tensor(LENGTHS, dtype=torch.int32, device="cuda")


@on_gpu
def test_scores_agree_with_deep_gemm():
    torch.manual_seed(0)
    query, weights = index_query(len(LENGTHS) * DRAFTS, "cuda")
    seen = lengths()[:, None] - torch.arange(DRAFTS, dtype=torch.int32, device="cuda").flip(0)
    for format in "fp8", "fp8_pow2":
        keys = Pages(format, 128, len(LENGTHS), 2048, "cuda")
        ours = kvcache.index_scores(*keys.rows, query, weights, lengths=lengths())
        theirs = peers.deep_gemm(keys, query, weights, seen)()
        assert ours.isfinite().sum(1).tolist() == seen.flatten().tolist()
        assert difference(ours[ours.isfinite()], theirs[ours.isfinite()]) < 1e-3


@on_gpu
@pytest.mark.parametrize(
    ("format", "heads"), [("dsv4_fp8", 64), ("dsv4_fp8", 128), ("mla_fp8", 128)]
)
def test_sparse_attention_agrees_with_flash_mla(format, heads):
    torch.manual_seed(0)
    tokens, dim = len(LENGTHS) * DRAFTS, kvcache.PageLayout(format).dim
    entries, window = (Pages(format, dim, len(LENGTHS), 2048, "cuda") for _ in range(2))
    query = 2 * torch.randn(tokens, heads, dim, dtype=torch.bfloat16, device="cuda")
    scores = torch.randn(tokens, 2048, device="cuda")
    slots = kvcache.top_slots(*entries.rows, scores, 512, lengths=lengths())
    ours = [kvcache.AttentionSource(entries.layout, entries.data, slots=slots, value_dim=512)]
    theirs, sinks = [(entries, slots)], None
    if format == "dsv4_fp8":
        ours.append(
            kvcache.AttentionSource(
                window.layout, window.data, None, window.table, lengths(), window=128
            )
        )
        newest = (lengths()[:, None] - DRAFTS + torch.arange(DRAFTS, device="cuda")).view(-1, 1)
        recent = kvcache.slots_of(*window.rows, newest - torch.arange(128, device="cuda"))
        theirs, sinks = [(window, recent), *theirs], 3 * torch.randn(heads, device="cuda")
    out = kvcache.attend(ours, query, sink_logits=sinks)
    for own, other in zip(out, peers.flash_mla(query, *theirs, sink_logits=sinks)(), strict=True):
        assert difference(own, other) < 0.006


def test_the_benchmarks_layer_attends():
    device = "cuda" if kvcache.cuda_device_count() else "cpu"
    small = layer.Layer("nvfp4", "mxfp4", 4, 640, device)
    out = small.step()()
    assert out.shape == (4, 64, 512)
    assert 0.02 < out.float().std() < 0.2  # A mean of 640 rows, unevenly weighted.
    assert small.bytes_a_token == 90
