"""One forward pass over a batch of rows."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from kvcache._batch import Batch


class Step:
    """Each row had `past` positions, and gains `tokens`. The first `padding` have no pages.

    owner: what tells whose pass it is, among copies that share their pages.
    """

    def __init__(
        self, batch: Batch, past: int, tokens: int, padding: list[int], owner: object
    ) -> None:
        self.batch, self.past, self.tokens, self.padding = batch, past, tokens, padding
        self.owner = owner
        self.layers_done = 0
        self.lengths = batch.lengths
        self.page_tables = [group.page_table for group in batch.groups]
        self.is_ragged = max(padding) > past
        self.slots = [self._by_row(group.slots) for group in batch.groups]
        self._causal_masks: dict[tuple[int, int | None], tuple[Tensor, bool]] = {}

    @property
    def length(self) -> int:
        return self.past + self.tokens

    @functools.cached_property
    def positions(self) -> Tensor:
        """[rows, length]: each column's position in its row's sequence, negative for padding."""
        padding = torch.tensor(self.padding, device=self.lengths.device)
        return torch.arange(self.length, device=padding.device) - padding[:, None]

    def is_causal(self, mask: Tensor | None, window: int | None) -> bool:
        """Whether a model's mask hides just the padding, the future and what a window has left."""
        if mask is None:
            return not any(self.padding)
        # Layers share their masks, and each answer waits for the device.
        if (id(mask), window) not in self._causal_masks:
            self._causal_masks[id(mask), window] = mask, self._matches(mask, window)
        return self._causal_masks[id(mask), window][1]

    def _matches(self, mask: Tensor, window: int | None) -> bool:
        keys, queries = self.positions[:, None, None], self.positions[:, None, self.past :, None]
        seen = (keys >= 0) & (keys <= queries)
        if window is not None:
            seen &= keys > queries - window
        return mask.dtype == torch.bool and torch.equal(mask, seen)

    def _by_row(self, slots: Tensor) -> Tensor:
        """[rows, tokens], with -1 for padding."""
        if not self.is_ragged:
            return slots.view(len(self.padding), self.tokens)
        real = self.positions[:, self.past :] >= 0
        return slots.new_full(real.shape, -1).masked_scatter_(real, slots)
