"""A decode step of one CSA layer of V4-Flash: all that touches its caches, with no projection."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

import kvcache

from .kernels import microseconds
from .pages import ENTRIES, SEQUENCES, TURNS, Pages, index_query
from .peers import Run, deep_gemm, flash_mla

_RATIO = 4
_WINDOW = 128
_TOP = 512
# Of the window and the entries, and of the indexer.
_FORMATS = {"nvfp4": "mxfp4", "nvfp4_refined": "mxfp4", "dsv4_fp8": "fp8_pow2"}


class Layer:
    """Its sequences end at each of a window's four places in turn, so a quarter close an entry."""

    def __init__(
        self, format: str, indexer_format: str, sequences: int, entries: int, device: str
    ) -> None:
        self.entries = Pages(format, 512, sequences, entries, device)
        self.keys = Pages(indexer_format, 128, sequences, entries, device)
        self.window = Pages(format, 512, sequences, 2 * _WINDOW, device)
        self.window.table = self.window.table.repeat(1, entries * _RATIO // (2 * _WINDOW))
        self.offsets = torch.arange(sequences + 1, dtype=torch.int32, device=device)
        self.lengths = entries * _RATIO - self.offsets[1:] % _RATIO
        self.positions = self.lengths - 1
        behind = torch.arange(_WINDOW, dtype=torch.int32, device=device)
        self.recent = kvcache.slots_of(*self.window.rows, self.positions[:, None] - behind)
        angles = torch.randn(entries * _RATIO, 32, device=device)
        self.rope = angles.cos(), angles.sin()
        self.device = device

    @property
    def bytes_a_token(self) -> float:
        return (self.entries.layout.bytes_per_token + self.keys.layout.bytes_per_token) / _RATIO

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device)

    def _compressor(self, pages: Pages) -> dict[str, Any]:
        sequences, dim = len(self.lengths), pages.layout.dim
        layout = kvcache.state_layout_of(dim, torch.float32, overlap=True, rows_per_page=16)
        state = self._random(sequences, layout.page_bytes // 4).view(torch.uint8)
        table = self.offsets[:-1, None].expand(-1, len(self.rope[0]) // 16)
        return {
            "kv": self._random(sequences, 2 * dim),
            "gate": self._random(sequences, 2 * dim),
            "state": (layout, state, table),
            "offsets": self.offsets,
            "starts": self.positions,
            "ratio": _RATIO,
            "overlap": True,
            "bias": self._random(_RATIO, 2 * dim),
            "norm_weight": torch.ones(dim, device=self.device),
            "rope": self.rope,
        }

    def step(self, by_peers: bool = False) -> Run:
        """With inputs of its own. The peers take the scores and the attention."""
        sequences = len(self.lengths)
        compressors = [(pages, self._compressor(pages)) for pages in (self.entries, self.keys)]
        row, norm = self._random(sequences, 512).bfloat16(), torch.ones(512, device=self.device)
        query, sinks = self._random(sequences, 64, 512).bfloat16(), self._random(64)
        heads, weights = index_query(sequences, self.device)
        scores = self._random(sequences, self.keys.reach)
        slots = torch.zeros(sequences, _TOP, dtype=torch.int32, device=self.device)
        seen: dict[str, Any] = {"lengths": self.lengths, "offsets": self.offsets, "ratio": _RATIO}
        window = self.window
        sources = [
            kvcache.AttentionSource(
                window.layout, window.data, None, window.table, self.lengths, window=_WINDOW
            ),
            kvcache.AttentionSource(self.entries.layout, self.entries.data, slots=slots),
        ]
        score, attend = (
            (
                deep_gemm(self.keys, heads, weights, self.lengths[:, None] // _RATIO),
                flash_mla(query, (window, self.recent), (self.entries, slots), sink_logits=sinks),
            )
            if by_peers
            else (
                lambda: kvcache.index_scores(*self.keys.rows, heads, weights, out=scores, **seen),
                lambda: kvcache.attend(sources, query, offsets=self.offsets, sink_logits=sinks),
            )
        )

        def run() -> torch.Tensor:
            kvcache.store(
                window.layout,
                window.data,
                self.recent[:, 0],
                row,
                norm_weight=norm,
                rope=self.rope,
                positions=self.positions,
            )
            for pages, arguments in compressors:
                kvcache.compress_store(*pages.rows, **arguments)
            kvcache.top_slots(*self.entries.rows, score(), _TOP, out=slots, **seen)
            return attend()

        return run


def measure() -> Iterator[str]:
    for formats in _FORMATS.items():
        layer = Layer(*formats, SEQUENCES, ENTRIES, "cuda")
        line = f"layer in {' and '.join(formats)}: {layer.bytes_a_token:.0f} bytes a token, "
        line += microseconds([layer.step() for _ in range(TURNS)])
        if formats[0] == "dsv4_fp8":
            line += f", by the peers {microseconds([layer.step(True) for _ in range(TURNS)])}"
        yield line
