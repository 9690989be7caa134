"""The scheduler's side of exact rows: a window that also holds each request's first blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.kv_cache_utils import resolve_block_hashes
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager


def _first_blocks(config: Any, block_size: int) -> int:
    rows: int = config.params.keep_first
    return math.ceil(rows / block_size)


class ExactRowsManager(SlidingWindowManager):
    """vLLM's manager of a sliding window, extended to keep each request's first blocks.

    A prefix hit needs both the first blocks and the window, so it finds every exact row.
    """

    @dataclass(frozen=True, slots=True)
    class Params(SlidingWindowManager.Params):
        keep_first: int = 0

    def __init__(self, kv_cache_group: Any, **kwargs: Any) -> None:
        super().__init__(kv_cache_group, **kwargs)
        self.num_retained_tokens = SlidingWindowManager.sliding_window_reach(self.manager_config)
        self._first_blocks = _first_blocks(self.manager_config, self.block_size)

    @classmethod
    def sliding_window_reach(cls, config: Any) -> int:
        """Reports no limit, or a worker would blank the first blocks in its block table."""
        return 0

    @classmethod
    def max_admission_blocks(
        cls, config: Any, block_size: int, max_in_flight_tokens: int, max_model_len: int
    ) -> int:
        window = super().max_admission_blocks(
            config, block_size, max_in_flight_tokens, max_model_len
        )
        return int(window) + _first_blocks(config, block_size)

    @classmethod
    def reachable_block_mask(
        cls,
        start_block: int,
        end_block: int,
        alignment_tokens: int | None,
        block_size: int,
        manager_config: Any,
        **retention: Any,
    ) -> list[bool] | None:
        mask = super().reachable_block_mask(
            start_block, end_block, alignment_tokens, block_size, manager_config, **retention
        )
        if mask is None:
            return None
        first = _first_blocks(manager_config, block_size)
        return [kept or index < first for index, kept in enumerate(mask, start_block)]

    @classmethod
    def find_longest_cache_hit(
        cls,
        block_hashes: Any,
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: Any,
        block_size: int,
        manager_config: Any,
        alignment_tokens: int,
        **others: Any,
    ) -> tuple[tuple[list[Any], ...], int]:
        hashes = resolve_block_hashes(block_hashes, block_pool.hash_block_size, block_size)
        first = []  # For each position, a block of each group.
        for index in range(
            min(_first_blocks(manager_config, block_size), max_length // block_size)
        ):
            cached = block_pool.get_cached_block(hashes[index], kv_cache_group_ids)
            if not cached:
                max_length = index * block_size
                break
            first.append(cached)
        hits, length = super().find_longest_cache_hit(
            block_hashes,
            max_length,
            kv_cache_group_ids,
            block_pool,
            block_size,
            manager_config,
            alignment_tokens,
            **others,
        )
        for group, blocks in enumerate(hits):
            for index, cached in enumerate(first[: len(blocks)]):
                blocks[index] = cached[group]
        return hits, length

    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Sequence[Any],
        total_computed_tokens: int,
        *others: Any,
        **keywords: Any,
    ) -> int:
        """Also counts the hit's first blocks that vLLM takes for free, since nobody holds them."""
        window = super().get_num_blocks_to_allocate(
            request_id, num_tokens, new_computed_blocks, total_computed_tokens, *others, **keywords
        )
        behind = self._behind_window(new_computed_blocks, total_computed_tokens)
        return int(window + self._get_num_evictable_blocks(behind))

    def add_local_computed_blocks(
        self,
        request_id: str,
        new_computed_blocks: Sequence[Any],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        super().add_local_computed_blocks(
            request_id, new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens
        )
        behind = self._behind_window(new_computed_blocks, num_local_computed_tokens)
        self.block_pool.touch(behind)
        self.req_to_blocks[request_id][: len(behind)] = behind

    def _behind_window(self, hit: Sequence[Any], computed_tokens: int) -> Sequence[Any]:
        """The first blocks of a hit that a plain window would skip."""
        skipped = self.get_num_skipped_tokens(computed_tokens) // self.block_size
        return hit[: min(self._first_blocks, skipped)]

    def _remove_blocks_in_range(self, request_id: str, first_block: int, last_block: int) -> None:
        super()._remove_blocks_in_range(
            request_id, max(first_block, self._first_blocks), last_block
        )
