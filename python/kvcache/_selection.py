"""Ways to read through a page table of [sequences, pages], in place of slots."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from kvcache._arrays import Array, shape_of, size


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
_THROUGH_A_TABLE = (PaddedSequences, PackedSequences, Positions)


def fields_of(slots: Selection) -> tuple[dict[str, Any], tuple[int, ...]]:
    """What the extension takes, and the token axes of the result."""
    if not isinstance(slots, _THROUGH_A_TABLE):
        return {"slots": slots}, shape_of("slots", slots)
    table = {"page_table": slots.page_table}
    if isinstance(slots, PaddedSequences):
        shape = *shape_of("page_table", slots.page_table)[:1], size("max_length", slots.max_length)
        return table | {"lengths": slots.lengths, "max_length": slots.max_length}, shape
    if isinstance(slots, PackedSequences):
        return table | {"offsets": slots.offsets, "total": slots.total}, (
            size("total", slots.total),
        )
    fields = table | {"positions": slots.positions, "lengths": slots.lengths}
    return fields, shape_of("positions", slots.positions)
