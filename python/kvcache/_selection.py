"""Ways to read through a page table of [sequences, pages], in place of slots."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from kvcache._arrays import Array, integer, shape_of


@dataclass(frozen=True, eq=False)
class PaddedSequences:
    """The first `max_length` tokens of each sequence. Those past its length read as zeros."""

    page_table: Array
    lengths: Array
    max_length: int


@dataclass(frozen=True, eq=False)
class PackedSequences:
    """Whole sequences end to end: sequence i fills [offsets[i], offsets[i + 1]) of `total`."""

    page_table: Array
    offsets: Array
    total: int


@dataclass(frozen=True, eq=False)
class Positions:
    """Chosen positions of [sequences, ...], such as the top k. Negative ones read as zeros."""

    page_table: Array
    positions: Array
    lengths: Array | None = None


Selection: TypeAlias = "Array | PaddedSequences | PackedSequences | Positions"


def unpack(slots: Selection) -> tuple[Any, tuple[int, ...]]:
    """What the extension takes, and the token axes of the result."""
    if isinstance(slots, PaddedSequences):
        shape = (
            *shape_of("page_table", slots.page_table)[:1],
            integer("max_length", slots.max_length),
        )
        return ("padded", slots.page_table, slots.lengths, slots.max_length), shape
    if isinstance(slots, PackedSequences):
        return ("packed", slots.page_table, slots.offsets, slots.total), (
            integer("total", slots.total),
        )
    if isinstance(slots, Positions):
        shape = shape_of("positions", slots.positions)
        return ("positions", slots.page_table, slots.positions, slots.lengths), shape
    return slots, shape_of("slots", slots)
