"""Random rows in shuffled pages, and the queries that read them."""

from __future__ import annotations

import torch

import kvcache

SEQUENCES = 64
ENTRIES = 32768
TURNS = 8  # Sets of queries and slots, so that no launch finds its rows in L2.


class Pages:
    def __init__(self, format: str, dim: int, sequences: int, rows: int, device: str) -> None:
        self.layout = kvcache.PageLayout(format, dim)
        count = sequences * rows // self.layout.rows_per_page
        self.data = torch.zeros(count, self.layout.page_bytes, dtype=torch.uint8, device=device)
        self.table = torch.randperm(count, dtype=torch.int32, device=device).view(sequences, -1)
        values = torch.randn(sequences * rows, dim, dtype=torch.bfloat16, device=device)
        kvcache.store(self.layout, self.data, torch.arange(len(values), device=device), values)

    @property
    def rows(self) -> tuple[kvcache.PageLayout, torch.Tensor, torch.Tensor]:
        return self.layout, self.data, self.table

    @property
    def reach(self) -> int:
        return self.table.shape[1] * self.layout.rows_per_page


def index_query(tokens: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """64 heads that E4M3 holds exactly, so that DeepGEMM gets the same, and their weights."""
    query = torch.randn(tokens, 64, 128, device=device).to(torch.float8_e4m3fn)
    return query.bfloat16(), torch.randn(tokens, 64, device=device)


def difference(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())
