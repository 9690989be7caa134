"""Each call of examples/peers.py gives what our own kernel gives on the same pages."""

import pytest
import torch
from examples import peers
from tools.bandwidth.deepseek.pages import Pages, difference, index_query

import kvcache

DEVICE = kvcache.default_device()
on_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="the peer needs a GPU")
LENGTHS = [300, 129, 64, 9]


def decode_step(format, scale, dtype):
    """A cache with its second layer filled, and the batch of each sequence's last token."""
    layout = kvcache.PageLayout(format, 128, heads=2)
    coding = kvcache.LayerCoding(scale=scale)
    codings = {"key_coding": coding, "value_coding": coding}
    group = kvcache.CacheGroup(layout, values=layout, layers=2, num_pages=16, **codings)
    cache = kvcache.Cache([group], device=DEVICE, library="torch")
    sequences = [cache.add_sequence() for _ in LENGTHS]
    for counts in [length - 1 for length in LENGTHS], [1] * len(LENGTHS):
        batch = cache.reserve(dict(zip(sequences, counts, strict=True)))
        keys, values = torch.randn(2, sum(counts), 2, 128, dtype=dtype, device=DEVICE)
        cache.store_kv(1, batch.slots, keys, values)
        cache.commit(batch)
    return cache, batch


def case(peer, format, *marks, most=0.01):
    return pytest.param(peer, format, most, marks=marks, id=f"{peer.__name__}-{format}")


@pytest.mark.parametrize(
    ("peer", "format", "most"),
    [
        *(
            case(peers.flashinfer_decode, format, on_gpu)
            for format in ("bf16", "fp8_static", "fp8", "nvfp4_static")
        ),
        case(peers.flash_attention_3, "bf16", on_gpu),
        case(peers.flash_attention_3, "fp8_static", on_gpu, most=0.06),  # It rounds the query.
        case(peers.triton_attention, "bf16", on_gpu),
        case(peers.triton_attention, "fp8_static"),
        case(peers.triton_attention, "fp8"),
    ],
)
def test_decode_attention_agrees(peer, format, most):
    torch.manual_seed(0)
    # Triton's interpreter has no bf16.
    dtype = torch.float16 if DEVICE == "cpu" else torch.bfloat16
    scale = 0.0125 if format.endswith("_static") else None
    cache, batch = decode_step(format, scale, dtype)
    query = torch.randn(len(LENGTHS), 8, 128, dtype=dtype, device=DEVICE)
    assert difference(cache.attend(1, batch, query), peer(cache, 1, batch, query, scale)) < most


@on_gpu
@pytest.mark.parametrize("format", ["dsv4_fp8", "mla_fp8"])
def test_flash_mla_agrees(format):
    torch.manual_seed(0)
    entries = Pages(format, kvcache.PageLayout(format).dim, len(LENGTHS), 512, DEVICE)
    query = torch.randn(len(LENGTHS), 128, entries.layout.dim, dtype=torch.bfloat16, device=DEVICE)
    lengths = torch.tensor(LENGTHS, dtype=torch.int32, device=DEVICE)
    scores = torch.randn(len(LENGTHS), 512, device=DEVICE)
    slots = kvcache.top_slots(*entries.rows, scores, 512, lengths=lengths)
    source = kvcache.AttentionSource(entries.layout, entries.data, slots=slots, value_dim=512)
    theirs = peers.flash_mla_sparse(entries.layout, entries.data, query, slots)
    assert difference(kvcache.attend(source, query), theirs) < 0.006


@on_gpu
@pytest.mark.parametrize("format", ["fp8", "fp8_pow2"])
def test_deep_gemm_agrees(format):
    torch.manual_seed(0)
    keys = Pages(format, 128, len(LENGTHS), 2048, DEVICE)
    query, weights = index_query(len(LENGTHS), DEVICE)
    lengths = torch.tensor(LENGTHS, dtype=torch.int32, device=DEVICE)
    ours = kvcache.index_scores(*keys.rows, query, weights, lengths=lengths)
    theirs = peers.deep_gemm_scores(*keys.rows, query, weights, lengths)
    assert ours.isfinite().sum(1).tolist() == LENGTHS
    assert difference(ours[ours.isfinite()], theirs[ours.isfinite()]) < 1e-3
