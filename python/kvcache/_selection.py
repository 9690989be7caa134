"""Ways to select rows through a page table, in place of an array of slots."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from kvcache._arrays import Array, shape_of, size


@dataclass(frozen=True, eq=False)
class PaddedSequences:
    """Selects the first `max_length` tokens of each sequence, for `gather` or `dequantize`.

    The result's token axes are `[sequences, max_length]`. Tokens past a sequence's length read as
    zeros.
    """

    page_table: Array
    """Each sequence's page ids, as `[sequences, pages]`. A negative id reads as zeros."""
    lengths: Array
    """The number of tokens in each sequence, as `[sequences]`."""
    max_length: int
    """The length to which each sequence is padded or cut."""


@dataclass(frozen=True, eq=False)
class PackedSequences:
    """Selects whole sequences, end to end, for `gather` or `dequantize`.

    The result's token axis is `[total]`. Tokens that no sequence fills read as zeros.
    `Batch.packed` makes this selection for a step.
    """

    page_table: Array
    """Each sequence's page ids, as `[sequences, pages]`. A negative id reads as zeros."""
    offsets: Array
    """The cumulative lengths (`cu_seqlens`), as `[sequences + 1]`.

    Sequence `i` fills the result from `offsets[i]` up to `offsets[i + 1]`.
    """
    total: int
    """The number of tokens in the result."""


@dataclass(frozen=True, eq=False)
class Positions:
    """Selects chosen positions of each sequence, such as a top k, for `gather` or `dequantize`.

    The result's token axes have the shape of `positions`.
    """

    page_table: Array
    """Each sequence's page ids, as `[sequences, pages]`. A negative id reads as zeros."""
    positions: Array
    """The positions to read, as `[sequences, ...]`. A negative one reads as zeros."""
    lengths: Array | None = None
    """Optional `[sequences]` lengths. With them, a position past its sequence's end is a fault."""


Selection: TypeAlias = "Array | PaddedSequences | PackedSequences | Positions"
"""The tokens that a read takes, as an array of slots or through a page table."""
_THROUGH_A_TABLE = (PaddedSequences, PackedSequences, Positions)


def fields_of(slots: Selection) -> tuple[dict[str, Any], tuple[int, ...]]:
    """Returns a selection's fields for the extension, and the token axes of the result."""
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
