"""One layer's stores and attention, which vLLM calls from inside its own custom operators."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import kvcache
from kvcache.integrations.vllm._pages import Coding, Pages
from kvcache.integrations.vllm._prefill import DenseKernel, Prefill, Softmax
from kvcache.integrations.vllm._prefill_plan import Rule
from kvcache.integrations.vllm._settings import DTYPES, EXACT_FORMAT
from kvcache.integrations.vllm._step import Step

PREFILL_BYTES = 128 << 20
"""The budget for the dequantized keys and values that one call of the dense kernel reads."""


def dense_kernel_for(head_size: int, dtype: torch.dtype) -> DenseKernel | None:
    """Returns vLLM's FlashAttention for such heads, or None if it has none.

    With None, long prefills also attend straight from the pages.
    """
    if not current_platform.is_cuda():
        return None
    from vllm.v1.attention.backends import fa_utils
    from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend as Flash

    version = fa_utils.get_flash_attn_version(head_size=head_size)
    if version is None or (head_size > 256 and version != 4):
        return None
    if not (Flash.supports_head_size(head_size) and Flash.supports_dtype(dtype)):
        return None
    return functools.partial(fa_utils.flash_attn_varlen_func, fa_version=version)


@dataclass(frozen=True)
class ExactRows:
    """A layer's exact rows. `layer_name` names the ExactRowsLayer whose blocks hold them."""

    layer_name: str
    keep_first: int
    keep_recent: int


class PagedAttention(AttentionImpl):
    """One layer's attention. `prepare_layers` sets `coding` and `exact_rows` after loading."""

    coding: Coding
    exact_rows: ExactRows | None = None

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        others["ALiBi"] = alibi_slopes
        if asked := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"{kv_cache_dtype} cannot serve attention with {', '.join(asked)}")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.dtype = DTYPES[kv_cache_dtype]
        self.window = sliding_window
        self.softcap = logits_soft_cap or None
        self.sinks = sinks
        # While vLLM builds a model, the default dtype is the model's.
        self.dense_kernel = dense_kernel_for(head_size, torch.get_default_dtype())
        self._config = get_current_vllm_config()
        # vLLM clears an attribute of this name when it drops the blocks, which frees their memory.
        self._kv_view_cache: dict[bool, Pages] | None = None

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if kv_cache.numel() == 0:
            return
        if self.exact_rows is not None:
            _, _, blocks, slots = get_attention_context(self.exact_rows.layer_name)
            self._pages(blocks, exact=True).store(slots, key, value, release_early=True)
        self._pages(kv_cache, exact=False).store(slot_mapping, key, value)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError(f"{self.kv_cache_dtype} cannot quantize attention's output")
        step = attn_metadata
        if step is None:  # vLLM is measuring the peak of memory, or capturing around this layer.
            torch.empty(self._scratch_bytes(query), dtype=torch.uint8, device=query.device)
            return output.zero_()

        pages, exact, exact_table = self._pages(kv_cache, exact=False), None, None
        if self.exact_rows is not None:
            exact_step, _, blocks, _ = get_attention_context(self.exact_rows.layer_name)
            exact, exact_table = self._pages(blocks, exact=True), exact_step.table
        if step.short_tokens:
            self._attend_in_place(step, pages, exact, exact_table, query, output)
        if step.long_lengths and self.dense_kernel is not None:
            softmax = Softmax(self.scale, self.softcap, self.sinks)
            prefill = self._prefill(step, pages, exact, exact_table, query)
            prefill.attend(self.dense_kernel, pages, exact, softmax, query, output)
        return output

    def _pages(self, blocks: Tensor, exact: bool) -> Pages:
        """Returns cached views of `blocks`, remade when vLLM binds others after profiling."""
        views = self._kv_view_cache = self._kv_view_cache or {}
        if exact not in views or views[exact].blocks is not blocks:
            views[exact] = Pages(
                blocks, Coding(EXACT_FORMAT, self.head_size) if exact else self.coding
            )
        return views[exact]

    def _kept(self) -> tuple[int, int]:
        rows = self.exact_rows
        return (0, 0) if rows is None else (rows.keep_first, rows.keep_recent)

    def _attend_in_place(
        self,
        step: Step,
        pages: Pages,
        exact: Pages | None,
        exact_table: Tensor | None,
        query: Tensor,
        output: Tensor,
    ) -> None:
        first, recent = self._kept()
        count, tokens = step.short_sequences, step.short_tokens
        sources = []
        if exact is not None and exact_table is not None:
            seen = {"window": self.window, "only_first": first, "only_recent": recent}
            sources.append(exact.source(exact_table[:count], step.lengths, **seen))
        seen = {"window": self.window, "skip_first": first, "skip_recent": recent}
        sources.append(pages.source(step.table[:count], step.lengths, **seen))
        kvcache.attend(
            sources,
            query[:tokens],
            offsets=step.offsets,
            softmax_scale=self.scale,
            softcap=self.softcap,
            sink_logits=self.sinks,
            out=output[:tokens],
        )

    def _prefill(
        self,
        step: Step,
        pages: Pages,
        exact: Pages | None,
        exact_table: Tensor | None,
        query: Tensor,
    ) -> Prefill:
        page_rows = (one.layout.rows_per_page for one in (pages, exact or pages))
        rule = Rule(self.window, *self._kept(), *page_rows)
        key = rule, id(exact_table)  # The layers of one group may have exact rows in several.
        if key not in step.prefills:
            long = slice(step.short_sequences, None)
            step.prefills[key] = Prefill(
                step.long_offsets,
                step.long_lengths,
                step.table[long],
                None if exact_table is None else exact_table[long],
                rule,
                PREFILL_BYTES // self._bytes_per_key(query),
            )
        return step.prefills[key]

    def _bytes_per_key(self, query: Tensor) -> int:
        return 2 * self.num_kv_heads * self.head_size * query.element_size()

    def _scratch_bytes(self, query: Tensor) -> int:
        """The most that a step of this many tokens borrows from PyTorch's allocator."""
        in_place = kvcache.attention_workspace_bytes(query.device, 2 if self.exact_rows else 1)
        if self.dense_kernel is None:
            return in_place
        behind = min(
            max(self.window or 0, self._kept()[1]), self._config.model_config.max_model_len
        )
        one_sequence = len(query) + behind + self._config.cache_config.block_size
        keys = max(PREFILL_BYTES, one_sequence * self._bytes_per_key(query))
        # Two partial results and their merge, each with a float32 LSE.
        partials = 3 * len(query) * self.num_heads * (self.head_size * query.element_size() + 4)
        return in_place + keys + partials
