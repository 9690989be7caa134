"""The work that a PageAllocator leaves to its caller."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class PlannedSequence:
    """Its new tokens are [start, length). `unsettled` is for compress_store.

    index: small, and no other live sequence's: for arrays of your own.
    """

    sequence: int
    index: int
    start: int
    length: int
    unsettled: int


@dataclass(slots=True)
class PlannedTable:
    """It is -1 before `first`, as in the last plan up to `changed`, and then `changed_pages`.

    first_pages: what it starts with in place of -1, for a window's `keep_first` rows.
    """

    first: int
    changed: int
    changed_pages: list[int]
    rows: int
    written_from: int
    first_pages: list[int] = field(default_factory=list)


@dataclass(slots=True)
class PlannedGroup:
    """A table for each sequence, and the pages to clear and to copy first, in every layer.

    reads: in a recurrent group, each sequence's state before the step. A table there has only the
        pages to write: page j gets the state after the token at `written_from` + j.
    """

    tables: list[PlannedTable]
    clears: list[int]
    copy_from: list[int]
    copy_to: list[int]
    reads: list[int] = field(default_factory=list)


@dataclass(slots=True)
class StepPlan:
    """Transfers up to ticket `after` must end before it starts, and up to `loads` before a read.

    tree_mask: empty unless some drafts branch. For each new token it has -1, or a bit for itself
        and each ancestor. Those bits, less one, are its position past `start`.
    """

    step: int
    sequences: list[PlannedSequence]
    groups: list[PlannedGroup]
    after: int
    loads: int
    tree_mask: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class PageNeed:
    """What a step would take of one group's pool, and how many of those pages are not free."""

    pages: int
    shortfall: int


@dataclass(slots=True)
class RowMoves:
    """The rows that a commit moves, in every layer, as the last of the step's work.

    from_slots, to_slots: a list for each group. A recurrent group's is empty.
    offsets: the moves in [offsets[i], offsets[i + 1]) are one sequence's, to be done in order.
    """

    offsets: list[int]
    from_slots: list[list[int]]
    to_slots: list[list[int]]


@dataclass(slots=True)
class TransferGroup:
    """One group's (device page, far place) pairs, to copy in the order of these lists.

    A far place is a page of the host pool. For exports and imports it is a place among the entries'
    pages of this group: the entry's index times `pages_in_entry`, plus the page's.
    """

    offloads: list[tuple[int, int]]
    exports: list[tuple[int, int]]
    onloads: list[tuple[int, int]]
    imports: list[tuple[int, int]]


@dataclass(slots=True)
class Transfers:
    """Run them in order of ticket, after the steps that have ended. Ticket 0 has none."""

    ticket: int
    groups: list[TransferGroup]


def _from_columns(kind: Any, columns: dict[str, list[Any]]) -> list[Any]:
    return list(map(kind, *[columns[name] for name in kind.__match_args__]))


def plan_from(fields: dict[str, Any]) -> StepPlan:
    """From the extension's fields, which has those of sequences and tables as columns."""
    for group in fields["groups"]:
        group["tables"] = _from_columns(PlannedTable, group["tables"])
    fields["groups"] = [PlannedGroup(**group) for group in fields["groups"]]
    fields["sequences"] = _from_columns(PlannedSequence, fields["sequences"])
    return StepPlan(**fields)
