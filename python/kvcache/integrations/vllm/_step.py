"""What the layers of a group need to know of a step, which vLLM calls attention metadata."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    max_decode_query_len,
)

from kvcache.integrations.vllm._prefill import Prefill

# Our kernel reads the pages once for every 16 pairs of token and query head of a KV head. Up to
# four such reads move fewer bytes than a dequantize and a dense kernel do.
_MOST_PAIRS_IN_PLACE = 64


@dataclass
class Step:
    """One step's sequences, split into short ones and long prefills.

    vLLM puts the short sequences first, and they attend straight from the pages. The tensors are
    views of vLLM's persistent buffers, so a captured graph sees each later step.
    """

    table: Tensor
    lengths: Tensor
    offsets: Tensor
    short_sequences: int
    short_tokens: int
    long_offsets: list[int]
    long_lengths: list[int]
    prefills: dict[Any, Prefill] = field(
        default_factory=dict
    )  # The first layer to need one adds it.


class _Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self, spec: Any, layer_names: list[str], config: Any, device: torch.device
    ) -> None:
        super().__init__(spec, layer_names, config, device)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> int:
        return int(max_decode_query_len(vllm_config))

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """There is nothing to update: the kernel plans on the device, from vLLM's buffers."""


class StepBuilder(_Builder):
    def __init__(
        self, spec: Any, layer_names: list[str], config: Any, device: torch.device
    ) -> None:
        super().__init__(spec, layer_names, config, device)
        layer = config.compilation_config.static_forward_context[layer_names[0]]
        self._all_in_place = layer.impl.dense_kernel is None
        # Drafts must stay in place: they run in graphs, and the host does not know their lengths.
        self.reorder_batch_threshold = max(
            max_decode_query_len(config),
            _MOST_PAIRS_IN_PLACE * layer.num_kv_heads // layer.num_heads,
        )

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        if common.causal is not True:
            raise NotImplementedError("kvcache's dtypes take only causal attention")
        short, tokens = common.num_reqs, common.num_actual_tokens
        long_offsets, long_lengths = [], []
        if common.max_query_len > self.reorder_batch_threshold and not self._all_in_place:
            offsets = common.query_start_loc_cpu[: common.num_reqs + 1].tolist()
            is_long = (
                index
                for index in range(common.num_reqs)
                if offsets[index + 1] - offsets[index] > self.reorder_batch_threshold
            )
            short = next(is_long, common.num_reqs)
            tokens, long_offsets = offsets[short], offsets[short:]
            # This bound is exact for a prefill.
            long_lengths = common.seq_lens_cpu_upper_bound[short : common.num_reqs].tolist()
        return Step(
            common.block_table_tensor,
            common.seq_lens[:short],
            common.query_start_loc[: short + 1],
            short,
            tokens,
            long_offsets,
            long_lengths,
        )


@dataclass
class ExactStep:
    table: Tensor


class ExactStepBuilder(_Builder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> ExactStep:
        return ExactStep(common_attn_metadata.block_table_tensor)
