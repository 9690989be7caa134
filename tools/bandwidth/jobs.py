"""The jobs, their inputs, kvcache's way to do them, and the check of anyone's output."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import kvcache

LAYOUTS = {
    "fp8, 128 wide": kvcache.PageLayout("fp8", 128),
    "nvfp4_static, 8 heads of 128": kvcache.PageLayout("nvfp4_static", 128, heads=8),
    "dsv4_fp8, 512 wide": kvcache.PageLayout("dsv4_fp8"),
}
STATIC_SCALE = 0.01

_CHECKED_TOKENS = 4096
# An approximate division, which other libraries use, rounds some ties the other way.
_MOST_DIFFERENT = 0.01


class Inputs:
    """One launch's random rows, and slots that fill whole pages in shuffled order."""

    def __init__(self, layout: kvcache.PageLayout, least_bytes: int, device: str) -> None:
        page_rows = layout.rows_per_page
        token_bytes = 2 * layout.heads * layout.dim + layout.bytes_per_token + 8
        self.layout = layout
        self.scale = STATIC_SCALE if layout.format == "nvfp4_static" else None
        # An even count, for libraries that take half as keys and half as values.
        self.num_pages = 2 * -(-least_bytes // (2 * page_rows * token_bytes))
        first_slots = torch.randperm(self.num_pages, device=device)[:, None] * page_rows
        self.slots = (first_slots + torch.arange(page_rows, device=device)).flatten()
        shape = (len(self.slots), layout.heads, layout.dim)
        self.rows = torch.randn(shape, dtype=torch.bfloat16, device=device).squeeze(1)
        self.bytes = len(self.slots) * token_bytes

    def empty_pages(self) -> Tensor:
        return self.rows.new_zeros(self.num_pages, self.layout.page_bytes, dtype=torch.uint8)

    def full_pages(self) -> Tensor:
        pages = self.empty_pages()
        kvcache.store(self.layout, pages, self.slots, self.rows, scale=self.scale)
        return pages

    def planes_in(self, pages: Tensor, tokens: Tensor) -> dict[str, Tensor]:
        return kvcache.gather(self.layout, pages, self.slots[tokens])


class Run(NamedTuple):
    """`output` gives some tokens' planes after a store, and their "rows" after a dequantize."""

    launch: Callable[[], object]
    output: Callable[[Tensor], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Library:
    """`jobs` sets up a run for each operation and format that the library has."""

    name: str
    version: str
    jobs: Mapping[tuple[str, str], Callable[[Inputs], Run]]


def check(operation: str, inputs: Inputs, run: Run) -> float:
    """The share of bytes, in the worst plane, that differ from those of the CPU back end."""
    layout, last = inputs.layout, len(inputs.slots) - 1
    tokens = torch.linspace(0, last, min(_CHECKED_TOKENS, last + 1), dtype=torch.float64).long()
    slots, tokens = torch.arange(len(tokens)), tokens.to(inputs.slots.device)
    pages = torch.zeros(len(slots) // layout.rows_per_page, layout.page_bytes, dtype=torch.uint8)
    kvcache.store(layout, pages, slots, inputs.rows[tokens].cpu(), scale=inputs.scale)
    if operation == "store":
        expected = kvcache.gather(layout, pages, slots)
    else:
        rows = kvcache.dequantize(layout, pages, slots, dtype=torch.bfloat16, scale=inputs.scale)
        expected = {"rows": rows}
    output = run.output(tokens)
    worst = 0.0
    for name, plane in expected.items():
        got, right = (t.cpu().flatten().view(torch.uint8) for t in (output[name], plane))
        # A float32 scale counts by its high bytes, since the low one holds the division's error.
        if plane.dtype == torch.float32:
            got, right = got.view(-1, 4)[:, 1:], right.view(-1, 4)[:, 1:]
        different = (got != right).double().mean().item()
        if different > _MOST_DIFFERENT:
            raise ValueError(f"{different:.1%} of the bytes of {name} are wrong")
        worst = max(worst, different)
    return worst


def _store(inputs: Inputs) -> Run:
    pages = inputs.empty_pages()
    return Run(
        lambda: kvcache.store(inputs.layout, pages, inputs.slots, inputs.rows, scale=inputs.scale),
        lambda tokens: inputs.planes_in(pages, tokens),
    )


def _dequantize(inputs: Inputs) -> Run:
    pages, out = inputs.full_pages(), torch.zeros_like(inputs.rows)
    return Run(
        lambda: kvcache.dequantize(inputs.layout, pages, inputs.slots, out=out, scale=inputs.scale),
        lambda tokens: {"rows": out[tokens]},
    )


OPERATIONS = {"store": _store, "dequantize": _dequantize}
KVCACHE = Library(
    "kvcache",
    kvcache.__version__,
    {(name, x.format): job for name, job in OPERATIONS.items() for x in LAYOUTS.values()},
)
