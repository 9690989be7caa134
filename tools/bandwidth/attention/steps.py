"""The decode steps that are timed, on random pages, and the error of anyone's output."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import kvcache

HEADS, QUERY_HEADS, DIM, PAGE_ROWS = 8, 32, 128, 64
STATIC_SCALE = 0.0125


class Shape(NamedTuple):
    lengths: list[int]
    queries: int = 1  # For each sequence.


def _log_uniform(count: int, least: int, most: int) -> list[int]:
    shares = torch.rand(count, generator=torch.Generator().manual_seed(1))
    return [int(least * (most / least) ** share) for share in shares.tolist()]


SHAPES = {
    "64 sequences of 8,192": Shape([8192] * 64),
    "The same, with 4 query tokens each": Shape([8192] * 64, 4),
    "256 sequences of 1,024": Shape([1024] * 256),
    "128 sequences of 64 to 65,536": Shape(_log_uniform(128, 64, 65536)),
    "1 sequence of 131,072": Shape([131072]),
    "8 sequences of 2,048": Shape([2048] * 8),
}


class Step:
    """One layer's keys and values for a batch, in shuffled pages, and the batch's queries."""

    def __init__(self, format: str, shape: Shape, device: str) -> None:
        self.layout = kvcache.PageLayout(format, DIM, heads=HEADS, rows_per_page=PAGE_ROWS)
        self.shape = shape
        self.scale = STATIC_SCALE if format.endswith("_static") else None
        self.bytes = 2 * sum(shape.lengths) * self.layout.bytes_per_token
        counts = [-(-length // PAGE_ROWS) for length in shape.lengths]
        self.page_ids = torch.randperm(sum(counts), dtype=torch.int32, device=device)
        self.page_table = torch.nn.utils.rnn.pad_sequence(
            list(torch.split(self.page_ids, counts)), batch_first=True
        )
        self.page_offsets = torch.tensor([0, *counts], device=device).cumsum(0).int()
        self.lengths = torch.tensor(shape.lengths, dtype=torch.int32, device=device)
        self.offsets = shape.queries * torch.arange(len(counts) + 1, device=device).int()
        size = len(counts) * shape.queries, QUERY_HEADS, DIM
        self.query = torch.randn(size, dtype=torch.bfloat16, device=device)
        self.out = torch.zeros_like(self.query)
        self.keys, self.values = self._random_pages(), self._random_pages()

    def _random_pages(self) -> Tensor:
        slots = torch.arange(len(self.page_ids) * PAGE_ROWS, device=self.query.device)
        pages = slots.new_empty(len(self.page_ids), self.layout.page_bytes, dtype=torch.uint8)
        rows = self.query.new_empty(len(slots), HEADS, DIM).normal_()
        kvcache.store(self.layout, pages, slots, rows, scale=self.scale)
        return pages

    def plane(self, index: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Of the keys and of the values, in place, as [pages, rows, heads, width]."""
        plane = self.layout.planes[index]
        size = torch.Size(plane.shape).numel()
        keys, values = (
            pages[:, plane.offset :].view(dtype)[:, :size].view(-1, *plane.shape)
            for pages in (self.keys, self.values)
        )
        return keys, values

    def error(self) -> float:
        """Of the last sequence's output, against fp32 attention over `dequantize`."""
        length, queries = self.shape.lengths[-1], self.shape.queries
        last = kvcache.PaddedSequences(self.page_table[-1:], self.lengths[-1:], length)
        keys, values = (
            kvcache.dequantize(self.layout, pages, last, scale=self.scale)[0]
            for pages in (self.keys, self.values)
        )
        query = self.query[-queries:].float().view(queries, HEADS, -1, DIM)
        scores = torch.einsum("qhgd,khd->hgqk", query, keys) / DIM**0.5
        hidden = scores.new_ones(queries, length, dtype=torch.bool).triu(length - queries + 1)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        right = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
        return float((self.out[-queries:] - right).norm() / right.norm())


Launch = Callable[[], object]
"""Writes a step's `out`."""
