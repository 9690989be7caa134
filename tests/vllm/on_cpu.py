"""A vLLM plug-in for the tests alone, with which its CUDA wheel runs on a CPU."""

import itertools
import math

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


def register():
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d as convolution

    from kvcache.integrations.vllm import _attention

    def convolve(x, states, weight, bias, activation, conv_state_indices):
        own = states[conv_state_indices]
        out = convolution.causal_conv1d_update_torch(x[..., None], own, weight, bias, activation)
        states[conv_state_indices] = own
        return out[..., 0]

    convolution.causal_conv1d_update_cpu = convolve

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _attention.dense_kernel_for = lambda head_size, dtype: dense_attention
