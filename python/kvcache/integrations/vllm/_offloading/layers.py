"""vLLM's KV cache tensors, as an OffloadPool's groups."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import get_offloading_group_ids
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, group_kernel_blocks

import kvcache
from kvcache.integrations.vllm._settings import FP8
from kvcache.offload import EngineLayer

_VECTOR_BYTES = 16
_WIDEST_ROW = 256
_PLAIN_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def groups_of(
    config: Any, cache_config: Any, caches: Mapping[str, Tensor], compress: bool
) -> tuple[list[list[EngineLayer]], dict[int, tuple[int, int]]]:
    """The pool's groups, and PoolShape.groups.

    A prompt's first tokens draw much of the attention, so their block is never compressed. It goes
    in a second group over the same tensors.
    """
    modules = config.compilation_config.static_forward_context
    groups: list[list[EngineLayer]] = []
    places = {}
    for number in get_offloading_group_ids(cache_config):
        layers = []
        for name, spec in cache_config.kv_cache_groups[number].kv_cache_specs.items():
            pages = _pages_of(name, caches[name], spec, cache_config.num_blocks)
            whole = len(caches[name]) == cache_config.num_blocks
            parts = _compressible(modules.get(name), spec, pages, whole) if compress else []
            layers += parts or [EngineLayer(pages)]
        if not layers:
            raise ValueError(
                "KvcacheConnector needs each pipeline stage to have every kind of layer"
            )
        first = len(groups)
        if any(layer.layout is not None for layer in layers):
            groups.append([EngineLayer(layer.pages) for layer in layers])
        groups.append(layers)
        places[number] = first, len(groups) - 1
    if compress and len(groups) == len(places):
        raise ValueError(
            f"compress: needs attention layers in bf16, fp16, fp8 or {FP8.name}, "
            f"and this model has none with --kv-cache-dtype {config.cache_config.cache_dtype}"
        )
    return groups, places


def _pages_of(name: str, cache: Tensor, spec: Any, blocks: int) -> Tensor:
    """uint8 [blocks, bytes], without the padding that gives all layers one size of page."""
    cache = group_kernel_blocks(cache, blocks)
    item = cache.element_size()
    stride = cache.stride(0) * item
    extent = item * (
        1 + sum((n - 1) * step for n, step in zip(cache.shape[1:], cache.stride()[1:], strict=True))
    )
    size = -(-max(extent, spec.real_page_size_bytes) // _VECTOR_BYTES) * _VECTOR_BYTES
    if size > min(stride, spec.page_size_bytes):
        raise ValueError(
            f"KvcacheConnector needs a block of {name} to be one run of a multiple of 16 bytes"
        )
    view = torch.empty(0, dtype=torch.uint8, device=cache.device)
    return view.set_(
        cache.untyped_storage(), cache.storage_offset() * item, (blocks, size), (stride, 1)
    )


def _compressible(module: Any, spec: Any, pages: Tensor, whole: bool) -> list[EngineLayer]:
    """Returns a layer's parts with their layouts, if its bytes are known to be keys and values.

    Otherwise the list is empty, so recurrent state and an indexer's keys stay exact.
    """
    if not isinstance(module, Attention | MLAAttention) or not isinstance(spec, AttentionSpec):
        return []
    if module.kv_cache_dtype == FP8.name:
        rows, heads = spec.block_size, spec.num_kv_heads
        layout = kvcache.PageLayout(FP8.format, spec.head_size, heads=heads, rows_per_page=rows)
        if not whole or spec.head_size > _WIDEST_ROW:
            return []
        return [EngineLayer(half, layout) for half in pages.chunk(2, dim=1)]

    if spec.kv_quant_mode == KVQuantMode.NONE:
        format, item = _PLAIN_FORMATS.get(spec.dtype), spec.dtype.itemsize
    else:
        format, item = "fp8_static" if module.kv_cache_dtype in ("fp8", "fp8_e4m3") else None, 1
    # Keys and values may lie side by side, and a latent vector is cut into narrower rows.
    width = math.gcd(spec.head_size, spec.head_size_v)
    dims = [dim for dim in range(16, _WIDEST_ROW + 1, 16) if width % dim == 0]
    values = spec.num_kv_heads * spec.block_size * (spec.head_size + spec.head_size_v)
    if format is None or not dims or pages.shape[1] != values * item:
        return []
    heads = values // spec.block_size // dims[-1]
    layout = kvcache.PageLayout(format, dims[-1], heads=heads, rows_per_page=spec.block_size)
    return [EngineLayer(pages, layout)]
