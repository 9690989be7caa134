"""The rows of a Transformers batch, each a sequence of a Cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvcache._batch import Batch
from kvcache._core import OutOfPagesError
from kvcache._selection import Positions
from kvcache.hf._coding import ROWS_PER_PAGE
from kvcache.hf._pages import Pages


class Row(NamedTuple):
    """`padding` counts the positions before the sequence, which have no pages and read as zeros."""

    sequence: int
    padding: int = 0


@dataclass
class _Step:
    """One forward pass, from its first layer to its last."""

    batch: Batch
    everything: Positions
    shape: tuple[int, int]  # Rows and new tokens.
    layers_done: int = 0


class Rows:
    """All rows have one length, padding included. The first keys decide the pages' shape."""

    def __init__(self, layers: int, make_pages: Callable[[Tensor, Tensor], Pages]) -> None:
        self._layers = layers
        self._make_pages = make_pages
        self._pages: Pages | None = None
        self._step: _Step | None = None
        self._length = 0
        self.rows: list[Row] = []

    @property
    def has_pages(self) -> bool:
        return self._pages is not None

    @property
    def pages(self) -> Pages:
        if self._pages is None:
            raise RuntimeError("cache: it is made by the model's first forward pass")
        return self._pages

    def make_pages(self, keys: Tensor, values: Tensor) -> None:
        if self._pages is None:
            self._pages = self._make_pages(keys, values)

    def length(self, layer: int) -> int:
        step = self._step
        return self._length + (step.shape[1] if step and layer < step.layers_done else 0)

    def update(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer reserves, and the last commits. An error undoes the whole pass."""
        try:
            expected = self._step.layers_done if self._step else 0
            if layer != expected:
                raise ValueError(
                    f"layer: got {layer}, needs {expected}, as every pass must write all "
                    f"{self._layers} layers in order; the unfinished pass is now undone"
                )
            self.make_pages(keys, values)
            step = self._step = self._step or self._reserve(keys)
            for name, rows in (("keys", keys), ("values", values)):
                if (rows.shape[0], rows.shape[2]) != step.shape:
                    raise ValueError(
                        f"layer {layer}: got {name} of {list(rows.shape)}, needs the first "
                        f"layer's {step.shape[0]} rows of {step.shape[1]} tokens"
                    )
            result = self.pages.update(layer, step.batch, step.everything, keys, values)
        except BaseException:
            self._abort()
            raise
        step.layers_done += 1
        if step.layers_done == self._layers:
            self.pages.cache.commit(step.batch)
            self._length += step.shape[1]
            self._step = None
        return result

    def replace(self, rows: list[Row], length: int) -> None:
        """Takes over `rows`, and releases the sequences that are not among them."""
        self._abort()
        for sequence in {row.sequence for row in self.rows} - {row.sequence for row in rows}:
            self.pages.cache.release(sequence)
        self.rows, self._length = rows, length

    def take(self) -> list[Row]:
        """Hands the rows to the caller, who must release them."""
        self._abort()
        rows, self.rows, self._length = self.rows, [], 0
        return rows

    def select(self, indices: list[int]) -> None:
        """A row that is chosen again is forked."""
        self._abort()
        chosen: list[Row] = []
        try:
            for row in [self.rows[index] for index in indices]:
                sequence = self.pages.cache.fork(row.sequence) if row in chosen else row.sequence
                chosen.append(Row(sequence, row.padding))
        except BaseException:
            for fork in set(chosen) - set(self.rows):
                self.pages.cache.release(fork.sequence)
            raise
        self.replace(chosen, self._length if chosen else 0)

    def drop_last(self, tokens: int) -> None:
        self._abort()
        length = max(self._length - tokens, 0)
        rows = [Row(row.sequence, min(row.padding, length)) for row in self.rows]
        for row in rows:
            self.pages.cache.truncate(row.sequence, length - row.padding)
        self.replace(rows, length)

    def _reserve(self, keys: Tensor) -> _Step:
        cache, count, tokens = self.pages.cache, keys.shape[0], keys.shape[2]
        if self._length == 0 and count != len(self.rows):
            self.replace([Row(cache.add_sequence()) for _ in range(count)], 0)
        if count != len(self.rows):
            raise ValueError(
                f"keys: got a batch of {count}, needs the cache's {len(self.rows)}; call reset() "
                "before a new prompt, or batch_repeat_interleave(n) before n beams or samples"
            )
        padding = torch.tensor([[row.padding] for row in self.rows], device=keys.device)
        positions = torch.arange(self._length + tokens, device=keys.device) - padding
        capacity = cache.groups[0].num_pages * ROWS_PER_PAGE
        too_small = OutOfPagesError(
            f"max_tokens: got {capacity}, too few for {count} rows of {self._length + tokens} "
            f"tokens, in pages of {ROWS_PER_PAGE}"
        )
        if (
            max(count * tokens, self._length + tokens - min(r.padding for r in self.rows))
            > capacity
        ):
            raise too_small
        try:
            batch = cache.reserve({row.sequence: tokens for row in self.rows})
        except OutOfPagesError:
            raise too_small from None
        return _Step(batch, Positions(batch.page_table, positions), (count, tokens))

    def _abort(self) -> None:
        if self._step is not None:
            self.pages.cache.abort(self._step.batch)
            self._step = None
