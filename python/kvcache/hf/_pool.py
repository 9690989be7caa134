"""A Cache whose pools grow when a step needs more than they have."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch

from kvcache._batch import Batch
from kvcache._cache import Cache
from kvcache._core import OutOfPagesError
from kvcache._faults import FaultRecord
from kvcache._group import CacheGroup, window_of
from kvcache.hf._coding import ROWS_PER_PAGE

MOST_TOKENS = 1 << 24
_MOST_ROWS = 256
# Growing copies every page, so it leaves this much room.
_GROWTH = 1.25
# What the other checkpoints of a prompt add to the pages of its last.
_MORE_CHECKPOINT_PAGES = 3


def _pages(tokens: int) -> int:
    return -(-tokens // ROWS_PER_PAGE)


def _window_pages(group: CacheGroup, drafts: int = 0) -> int | None:
    """The most that a sequence holds in a window or a recurrent group, or that a step adds."""
    if group.state:
        return 1
    window = window_of(group)
    if window is None:
        return None
    return _pages(window.keep_first) + _pages(window.tokens + drafts) + 2


class Pool:
    """With `max_tokens`, a group with no window has that many from the start, and no group more.

    Growing replaces `cache`, and keeps the ids of its sequences.
    """

    def __init__(
        self, groups: Sequence[CacheGroup], device: torch.device, max_tokens: int | None
    ) -> None:
        self._groups, self._device, self._grows = groups, device, max_tokens is None
        self._most_pages = _pages(max_tokens or MOST_TOKENS)
        self._faults = FaultRecord(device, library="torch")
        # The most rows, new tokens and tokens a row that the batch arrays hold.
        self._shape = (1, 1, 1) if self._grows else (_MOST_ROWS, *[self.capacity] * 2)
        self.cache = self._make([self._first_size(group) for group in groups], self._shape)

    def _first_size(self, group: CacheGroup) -> int:
        if group.state:
            return 2  # Slot 0 is padding.
        return self._most_pages if not self._grows and group.window is None else 1

    @property
    def capacity(self) -> int:
        """The most tokens that any group may come to hold."""
        return self._most_pages * ROWS_PER_PAGE

    def reserve(self, growths: Mapping[int, tuple[int, int]], longest: int) -> Batch:
        """For {sequence: (tokens, drafts)}, after which none is longer than `longest`."""
        shape = len(growths), sum(tokens for tokens, _ in growths.values()), longest
        fits = all(needed <= most for needed, most in zip(shape, self._shape, strict=True))
        if not self._grows:
            if max(shape[1:]) > self.capacity:
                raise OutOfPagesError("the step has more tokens than the pool")
            fits = True
        try:
            if fits:
                return self.cache.reserve(growths)
        except OutOfPagesError:
            pass
        self._grow([self._wanted(index, growths) for index in range(len(self._groups))], shape)
        return self.cache.reserve(growths)

    def make_room_for_checkpoints(self, count: int) -> None:
        """A prefix hit needs a checkpoint in the pools of windows and states, otherwise tight."""
        held = [_window_pages(group) for group in self._groups]
        self._grow(
            [count * (one + _MORE_CHECKPOINT_PAGES) if one else 0 for one in held], self._shape
        )

    def _wanted(self, index: int, growths: Mapping[int, tuple[int, int]]) -> int:
        """A size for one group's pool that serves the step."""
        group = self.cache.groups[index]
        free = self.cache.free_pages(index)
        # A sequence that writes may first copy a page that it shares, or fill one partly.
        added = sum(
            min(_pages(tokens) + 1, _window_pages(group, drafts) or MOST_TOKENS)
            for tokens, drafts in growths.values()
        )
        if added <= free:
            return group.num_pages
        needed = group.num_pages - free + added
        held = _window_pages(group)
        if held is None:
            return math.ceil(needed * _GROWTH)
        full = max(needed, held * len(growths))
        return min(math.ceil(needed * _GROWTH), full) if self._grows else full

    def _grow(self, wanted: list[int], shape: tuple[int, ...]) -> None:
        old = [group.num_pages for group in self.cache.groups]
        sizes = [
            max(size if group.state else min(size, self._most_pages), before)
            for group, size, before in zip(self._groups, wanted, old, strict=True)
        ]
        # Page tables are as wide as the longest row, so that too grows ahead of need.
        ahead = (shape[0], shape[1], math.ceil(shape[2] * _GROWTH) + ROWS_PER_PAGE)
        grown = tuple(
            most if needed <= most or not self._grows else more
            for needed, most, more in zip(shape, self._shape, ahead, strict=True)
        )
        if sizes != old or grown != self._shape:
            larger = self._make(sizes, grown)
            larger.take_over(self.cache)
            self.cache, self._shape = larger, grown

    def _make(self, sizes: list[int], shape: tuple[int, ...]) -> Cache:
        groups = [
            dataclasses.replace(group, num_pages=size)
            for group, size in zip(self._groups, sizes, strict=True)
        ]
        # From PyTorch, which then counts the pages and can reuse those of a smaller cache.
        memory = torch.empty(Cache.bytes_needed(groups), dtype=torch.uint8, device=self._device)
        if memory.is_cuda:
            # The block may still be in use on this stream, and the cache fills it on another.
            torch.cuda.current_stream(self._device).synchronize()
        cache = Cache(
            groups,
            memory=memory,
            max_batch_sequences=shape[0],
            max_batch_tokens=shape[1],
            max_sequence_tokens=shape[2],
        )
        cache.faults = self._faults
        return cache
