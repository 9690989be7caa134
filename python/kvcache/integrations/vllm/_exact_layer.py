"""The worker's side of exact rows: a layer that computes nothing, and only asks vLLM for blocks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

from kvcache.integrations.vllm._attention import ExactRows
from kvcache.integrations.vllm._backend import ROWS_PER_TILE, ExactRowsBackend
from kvcache.integrations.vllm._exact_blocks import ExactRowsManager


class ExactRowsLayer(torch.nn.Module, AttentionLayerBase):
    """Asks vLLM for the blocks of exact rows that `owner`, an attention layer, writes and reads."""

    def __init__(self, owner: Any, rows: ExactRows) -> None:
        super().__init__()
        self.kv_cache = torch.tensor([])
        self._rows = rows
        self._owners_backend = owner.get_attn_backend()
        self._heads, self._dim = owner.num_kv_heads, owner.head_size

    def get_attn_backend(self) -> type:
        return ExactRowsBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """Gives these blocks fewer rows than the owner's, since all blocks have one byte size."""
        spec = AttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=self._heads,
            head_size=self._dim,
            dtype=torch.uint8,
            kv_quant_mode=KVQuantMode.CUSTOM,
        )
        room = self._owners_backend.customize_spec(spec).page_size_bytes
        token = ExactRowsBackend.customize_spec(replace(spec, block_size=1)).page_size_bytes
        fitting = range(ROWS_PER_TILE, room // token + 1, ROWS_PER_TILE)
        rows = max(rows for rows in fitting if spec.block_size % rows == 0)
        return ExactRowsManager.layer_config(
            replace(spec, block_size=rows),
            # With a window of one token vLLM would cache no block at which a hit could end.
            sliding_window=max(self._rows.keep_recent, 2),
            keep_first=self._rows.keep_first,
        )
