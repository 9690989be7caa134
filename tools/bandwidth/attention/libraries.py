"""Each library's call on a step's pages, which all read in place. Planning is not timed."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import torch

import kvcache

from .steps import DIM, HEADS, PAGE_ROWS, QUERY_HEADS, Launch, Step

_CODES = {"bf16": torch.bfloat16, "fp8_static": torch.float8_e4m3fn, "nvfp4_static": torch.uint8}


@functools.cache
def _workspace(device: torch.device) -> torch.Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device=device)


def _kvcache(step: Step) -> Launch:
    coding = kvcache.LayerCoding(scale=step.scale)
    pages = step.layout, step.keys, step.values, step.page_table, step.lengths
    source = kvcache.AttentionSource(*pages, key_coding=coding, value_coding=coding)
    workspace = _workspace(step.query.device) if step.query.is_cuda else None
    return lambda: kvcache.attend(
        source, step.query, offsets=step.offsets, out=step.out, workspace=workspace
    )


def _flashinfer(step: Step) -> Launch:
    flashinfer = importlib.import_module("flashinfer")
    codes, workspace = _CODES[step.layout.format], _workspace(step.query.device)
    last_rows = (step.lengths - 1) % PAGE_ROWS + 1
    batch = step.page_offsets, step.page_ids, last_rows, QUERY_HEADS, HEADS, DIM, PAGE_ROWS
    types = {"q_data_type": torch.bfloat16, "kv_data_type": codes}
    if step.shape.queries == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True, backend="fa2"
        )
        wrapper.plan(*batch, **types)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
        wrapper.plan(step.offsets, *batch, causal=True, **types)
    options: dict[str, object] = {"k_scale": step.scale, "v_scale": step.scale}
    if codes == torch.uint8:
        options["kv_cache_sf"] = step.plane(1, torch.float8_e4m3fn)
    return functools.partial(wrapper.run, step.query, step.plane(0, codes), out=step.out, **options)


def _flash_attention(step: Step) -> Launch:
    """On FP8 pages it needs an FP8 query, whose conversion is not timed."""
    interface = importlib.import_module("vllm.vllm_flash_attn")
    codes, lengths = _CODES[step.layout.format], step.shape.lengths
    options = {"seqused_k": step.lengths, "block_table": step.page_table, "out": step.out}
    if step.scale is not None:
        ones = torch.ones(len(lengths), HEADS, device=step.query.device)
        options |= {
            "q_descale": ones,
            **dict.fromkeys(("k_descale", "v_descale"), step.scale * ones),
        }
    sizes = step.shape.queries, max(lengths)
    options["scheduler_metadata"] = interface.get_scheduler_metadata(
        *(len(lengths), *sizes, QUERY_HEADS, HEADS, DIM, step.lengths, codes),
        cu_seqlens_q=step.offsets,
        page_size=PAGE_ROWS,
        causal=True,
    )
    arrays = step.query.to(codes), *step.plane(0, codes), sizes[0], step.offsets, sizes[1]
    return functools.partial(
        interface.flash_attn_varlen_func, *arrays, causal=True, fa_version=3, **options
    )


class Library(NamedTuple):
    package: str
    formats: tuple[str, ...]
    prepare: Callable[[Step], Launch]


FORMATS = ("nvfp4_static", "fp8_static", "bf16")
LIBRARIES = {
    "kvcache": Library("kvcache", FORMATS, _kvcache),
    "FlashInfer": Library("flashinfer", FORMATS, _flashinfer),
    "FlashAttention 3": Library("vllm", FORMATS[1:], _flash_attention),
}
