"""vLLM's own kernels update a Cache's recurrent state at a batch's slots."""

import importlib.util
from unittest import mock

import torch
import triton.language as tl
from vllm.model_executor.layers.mamba.ops import causal_conv1d, mamba_ssm
from vllm.platforms import current_platform
from vllm.third_party.flash_linear_attention.ops import fused_recurrent

import kvcache
from kvcache import CacheGroup, StateTensor

DEVICE = "cuda" if kvcache.cuda_device_count() else "cpu"
HEADS, WIDTH, TOKENS = 2, 16, 12


def in_triton(module):
    """On a CPU vLLM swaps these kernels out, but Triton's interpreter can run them."""
    if DEVICE == "cuda":
        return module
    fresh = importlib.util.module_from_spec(module.__spec__)
    with mock.patch.object(type(current_platform), "is_cpu", return_value=False):
        module.__spec__.loader.exec_module(fresh)
    fresh.exp = lambda x: tl.exp(x)  # The interpreter replaces tl.exp, and misses an alias.
    return fresh


def cache_with(shape, in_place):
    """Another tensor comes first, so that the slots of this one are not contiguous."""
    state = [StateTensor((5,), "bfloat16"), StateTensor(shape)]
    group = CacheGroup.recurrent(state, num_pages=12, snapshot_tokens=4, in_place=in_place)
    cache = kvcache.Cache([group], device=DEVICE, library="torch")
    cache.memory().fill_(0xFF)
    return cache, cache.state(0)[1]


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def assert_decodes(cache, step, expected):
    """A prompt, and then the same from its hit. `step` takes a batch with one row of padding."""
    for hit in 0, 8:
        sequence = cache.add_sequence(range(TOKENS))
        assert cache.length(sequence) == hit
        for position in range(hit, TOKENS):
            batch = cache.reserve({sequence: 1})
            out = step(cache.padded_batch(2, 2).groups[0], [position, position])
            torch.testing.assert_close(out[0], expected[position], atol=1e-4, rtol=1e-4)
            cache.commit(batch)


def test_mamba_reads_one_slot_and_writes_another():
    cache, state = cache_with((HEADS, WIDTH, WIDTH), in_place=False)
    x, dt = noise(TOKENS, HEADS, WIDTH, seed=1), noise(TOKENS, HEADS, WIDTH, seed=2).abs()
    a = -noise(HEADS, WIDTH, WIDTH, seed=3).abs()
    b, c = noise(2, TOKENS, 1, WIDTH, seed=4)
    zeros, matrix, expected = torch.zeros_like(x[0]), torch.zeros_like(a), []
    for t in range(TOKENS):
        matrix = matrix * (dt[t, ..., None] * a).exp() + (dt[t] * x[t])[..., None] * b[t]
        expected.append(matrix @ c[t, 0])

    def step(group, at):
        out = torch.empty_like(x[at])
        slots = {
            "state_batch_indices": group.read_slots,
            "dst_state_batch_indices": group.write_slots,
        }
        in_triton(mamba_ssm).selective_state_update(
            state, x[at], dt[at], a, b[at], c[at], zeros, zeros, out=out, **slots
        )
        return out

    assert_decodes(cache, step, expected)


def test_a_convolution_runs_in_place():
    cache, state = cache_with((3, WIDTH), in_place=True)
    x, weight = noise(TOKENS, WIDTH, seed=1), noise(WIDTH, 4, seed=2)
    expected = (torch.nn.functional.pad(x, (0, 0, 3, 0)).unfold(0, 4, 1) * weight).sum(-1)

    def step(group, at):
        return in_triton(causal_conv1d).causal_conv1d_update(
            x[at], state.transpose(1, 2), weight, conv_state_indices=group.write_slots
        )

    assert_decodes(cache, step, expected)


def test_a_gated_delta_net_goes_on_from_its_accepted_drafts():
    cache, state = cache_with((HEADS, WIDTH, WIDTH), in_place=True)
    q, k, v = noise(3, TOKENS, HEADS, WIDTH, seed=1) / 4
    g, beta = -noise(TOKENS, HEADS, seed=2).abs() / 8, noise(TOKENS, HEADS, seed=3).sigmoid()
    matrix, expected = torch.zeros_like(state[0]), []
    for t in range(TOKENS):
        matrix = matrix * g[t, :, None, None].exp()
        change = beta[t, :, None] * (v[t] - torch.einsum("hvk,hk->hv", matrix, k[t]))
        matrix = matrix + change[..., None] * k[t, :, None]
        expected.append(torch.einsum("hvk,hk->hv", matrix, q[t]))

    sequence = cache.add_sequence(range(TOKENS))
    for accepted in 1, 3, 2, 2, 3:
        start = cache.length(sequence)
        batch = cache.reserve({sequence: (3, 2)})
        out, _ = in_triton(fused_recurrent).fused_recurrent_gated_delta_rule(
            *(tensor[None, start : start + 3] for tensor in (q, k, v, g, beta)),
            scale=1.0,
            initial_state=state,
            cu_seqlens=batch.offsets,
            ssm_state_indices=batch.page_table,
        )
        torch.testing.assert_close(out[0], torch.stack(expected[start : start + 3]))
        cache.commit(batch, [accepted])
