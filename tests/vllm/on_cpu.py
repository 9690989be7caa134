"""A vLLM plug-in for the tests alone, with which its CUDA wheel runs on a CPU."""

import gc
import itertools
import math
import time

import torch


def dense_attention(
    q, k, v, out, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **softmax
):
    """In place of FlashAttention, with its masks, and its LSE of +infinity for no keys."""
    out = torch.empty_like(q) if out is None else out
    lse = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    spans = (itertools.pairwise(offsets.tolist()) for offsets in (cu_seqlens_q, cu_seqlens_k))
    for queries, keys in zip(*spans, strict=True):
        queries, keys = slice(*queries), slice(*keys)
        assert len(q[queries]) <= max_seqlen_q
        assert len(k[keys]) <= max_seqlen_k
        out[queries], lse[:, queries] = _one_sequence(q[queries], k[keys], v[keys], **softmax)
    return out, lse


def _one_sequence(q, k, v, softmax_scale, softcap, causal, window_size, return_softmax_lse):
    assert return_softmax_lse
    k, v = (rows.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for rows in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * softmax_scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if causal:
        scores.masked_fill_(age < 0, -math.inf)
    if window_size is not None:
        scores.masked_fill_(age > window_size[0], -math.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), v)
    return out, scores.logsumexp(-1).nan_to_num(neginf=math.inf)


def store_in_blocks(keys, values, key_cache, value_cache, slots, *_, **__):
    """In place of vLLM's own, for caches of [blocks, heads, rows, dim]."""
    rows, kept = key_cache.shape[2], (slots >= 0).nonzero()[:, 0]
    for cache, new in (key_cache, keys), (value_cache, values):
        cache[slots[kept] // rows, :, slots[kept] % rows] = new[kept]


def paged_attention(query, key_cache, value_cache, output, scale, sliding_window, **batch):
    assert batch["causal"]
    assert batch["s_aux"] is None
    window = None if sliding_window < 0 else (sliding_window - 1, 0)
    spans = itertools.pairwise(batch["query_start_loc"].tolist())
    for span, length, table in zip(spans, batch["seq_lens"], batch["block_table"], strict=False):
        own = table[: math.ceil(length / key_cache.shape[2])]
        k, v = (x[own].transpose(1, 2).flatten(0, 1)[:length] for x in (key_cache, value_cache))
        output[slice(*span)], _ = _one_sequence(
            query[slice(*span)], k, v, scale, batch["softcap"], True, window, True
        )


def token_log_probabilities(logits, token_ids):
    return logits.float().log_softmax(-1).gather(-1, token_ids.long())


def sample_with_pytorch():
    """Triton's interpreter takes most of a second over each token's row of a real vocabulary."""
    from vllm.v1.worker.gpu.sample import gumbel, logprob, sampler

    def sample(logits, requests, temperatures, *others, **options):
        if temperatures[requests].any():
            return gumbel.gumbel_sample(logits, requests, temperatures, *others, **options)
        return logits.argmax(-1)

    sampler.gumbel_sample = sample
    logprob.compute_token_logprobs = token_log_probabilities


def register():
    from vllm import _cpu_ops as ops
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d as convolution

    from kvcache.integrations.vllm import _attention

    def convolve(x, states, weight, bias, activation, conv_state_indices):
        own = states[conv_state_indices]
        out = convolution.causal_conv1d_update_torch(x[..., None], own, weight, bias, activation)
        states[conv_state_indices] = own
        return out[..., 0]

    convolution.causal_conv1d_update_cpu = convolve

    sample_with_pytorch()
    # An engine that spins while its worker computes would take the other tests' core.
    shm_broadcast.sched_yield = lambda: time.sleep(0.002)
    # vLLM's full collections take most of an engine's start and stop. engines.py asks for one.
    collect = gc.collect
    gc.collect = lambda generation=0: collect(generation)

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _attention.dense_kernel_for = lambda head_size, dtype: dense_attention
    ops.cpu_attn_get_scheduler_metadata = lambda **batch: None
    ops.cpu_attn_reshape_and_cache = store_in_blocks
    ops.cpu_attention_with_kv_cache = paged_attention
