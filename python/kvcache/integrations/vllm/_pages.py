"""vLLM's blocks as our pages: a block is a page of keys, and then a page of values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import kvcache
from kvcache._coding import LayerCoding, options_of
from kvcache._options import EncodeOptions
from kvcache._selection import Selection


def bytes_per_head(format: str, dim: int) -> int:
    """Returns the bytes of one head's key and value for one token."""
    return 2 * kvcache.PageLayout(format, dim).bytes_per_token


@dataclass(frozen=True)
class Coding:
    """How one layer's rows go into its pages."""

    format: str
    dim: int
    keys: LayerCoding | None = None
    values: LayerCoding | None = None
    store_options: EncodeOptions | None = None


class Pages:
    """A layer's vLLM blocks, of [blocks, heads, rows, bytes], viewed as key and value pages.

    A block's bytes are in our own layout, and not in the order that this shape suggests.
    """

    def __init__(self, blocks: Tensor, coding: Coding) -> None:
        count, heads, rows, _ = blocks.shape
        self.blocks = blocks
        self.layout = kvcache.PageLayout(coding.format, coding.dim, heads=heads, rows_per_page=rows)
        size = self.layout.page_bytes
        pages = blocks.as_strided((count, 2, size), (blocks.stride(0), size, 1))
        self._pools = pages.unbind(1)
        self._coding = coding
        self._reads: list[Any] = [options_of("coding", one) for one in (coding.keys, coding.values)]
        self._stores: list[Any] = [read | (coding.store_options or {}) for read in self._reads]

    def store(
        self, slots: Tensor, keys: Tensor, values: Tensor, release_early: bool = False
    ) -> None:
        """Stores keys and values. vLLM pads those for its graphs, but not always the slots."""
        if len(keys) > len(slots):
            keys, values = keys[: len(slots)], values[: len(slots)]
        key_pool, value_pool = self._pools
        for_keys, for_values = self._stores
        kvcache.store_kv(
            self.layout,
            key_pool,
            value_pool,
            slots,
            keys,
            values,
            key_options=for_keys,
            value_options=for_values,
            release_early=release_early,
        )

    def dequantize(self, rows: Selection, count: int, dtype: torch.dtype) -> Tensor:
        """The keys and the values of `count` rows, as [2, count, heads, dim]."""
        shape = 2, count, self.layout.heads, self.layout.dim
        both = self.blocks.new_empty(shape, dtype=dtype)
        for pool, out, options in zip(self._pools, both, self._reads, strict=True):
            kvcache.dequantize(self.layout, pool, rows, out=out, **options)
        return both

    def source(self, table: Tensor, lengths: Tensor, **seen: Any) -> kvcache.AttentionSource:
        """Makes an AttentionSource. `seen` has its fields that say which rows a query sees."""
        keys, values = self._pools
        return kvcache.AttentionSource(
            self.layout,
            keys,
            values,
            table,
            lengths,
            key_coding=self._coding.keys,
            value_coding=self._coding.values,
            **seen,
        )
