"""The work that a PageAllocator leaves to its caller."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class PlannedSequence:
    """One sequence of a `StepPlan`."""

    sequence: int
    """The sequence's id."""
    index: int
    """A small number that no other live sequence has, to index arrays of your own."""
    start: int
    """The position of the first new token."""
    length: int
    """The sequence's length, including the new tokens."""
    unsettled: int
    """How many last tokens `compress_store` must be able to go back over. See `Batch.unsettled`."""


@dataclass(slots=True)
class PlannedTable:
    """How a step changes one sequence's page table in one group.

    The table is -1 before index `first`, is as in the sequence's previous plan from there up to
    `changed`, and then has `changed_pages`. Position `p` is on the page at index
    `p // (rows_per_page * ratio)`. `PlannedGroup.reads` describes a recurrent group's tables.
    """

    first: int
    """The index of the first page that the sliding window still has, or 0 with no window."""
    changed: int
    """The index at which `changed_pages` starts."""
    changed_pages: list[int]
    """The page ids from index `changed` to the end of the table."""
    rows: int
    """The number of rows that the sequence has after the step, which is `length // ratio`."""
    written_from: int
    """The first position that the step may write, apart from a window's `keep_first` rows."""
    first_pages: list[int] = field(default_factory=list)
    """The pages of a window's `keep_first` rows, which start the table in place of -1."""


@dataclass(slots=True)
class PlannedGroup:
    """One group's part of a `StepPlan`.

    Do the clears and the copies in every layer, before the step. No page is in two of the lists.
    """

    tables: list[PlannedTable]
    """The page table of each sequence, in the batch's order."""
    clears: list[int]
    """The pages to zero."""
    copy_from: list[int]
    """The shared pages to copy, since a sequence is about to write to them."""
    copy_to: list[int]
    """The page that each of `copy_from` is copied to."""
    reads: list[int] = field(default_factory=list)
    """In a recurrent group, the page that has each sequence's state before the step.

    A table of such a group lists only the pages to write. Its page `j` gets the state after the
    token at position `written_from + j`.
    """


@dataclass(slots=True)
class StepPlan:
    """The step that `PageAllocator.reserve` opened, and the work that its pages need first."""

    step: int
    """The step's id. `commit`, `abort` and `cancel` take either the id or the plan."""
    sequences: list[PlannedSequence]
    """The step's sequences, in the batch's order."""
    groups: list[PlannedGroup]
    """The page tables, clears and copies of each group."""
    after: int
    """The last `Transfers.ticket` that must have finished before the step starts, or 0."""
    loads: int
    """The last `Transfers.ticket` that must have filled a layer before the step uses it, or 0."""
    tree_mask: list[int] = field(default_factory=list)
    """Each new token's mask for `attend`. The list is empty unless some drafts branch.

    A mask is -1 in a sequence with no branch. Otherwise it has a bit for the token and for each of
    its ancestors, and the token's position is `start` plus the number of bits, less one.
    """


@dataclass(frozen=True)
class PageNeed:
    """What a step would take from one group's pool, as `Cache.dry_run` reports it."""

    pages: int
    """The number of pages that the step would take."""
    shortfall: int
    """How many of those pages the pool lacks. The step fits if this is 0 in every group."""


@dataclass(slots=True)
class RowMoves:
    """The row copies that close the gaps in the accepted branches of trees of drafts.

    `PageAllocator.commit` returns these when it is given `nodes`. Do them in every layer, as the
    last of the step's work.
    """

    offsets: list[int]
    """The bounds of each sequence's moves, which must be done in order.

    One sequence has the moves from `offsets[i]` up to `offsets[i + 1]`.
    """
    from_slots: list[list[int]]
    """For each group, the slot that each move reads. A recurrent group's list is empty."""
    to_slots: list[list[int]]
    """For each group, the slot that each move writes. A recurrent group's list is empty."""


@dataclass(slots=True)
class TransferGroup:
    """One group's page copies in `Transfers`, as `(device page, other place)` pairs.

    Do the offloads first, and then the exports, the onloads and the imports.
    """

    offloads: list[tuple[int, int]]
    """Copies from a device page to a page of the host pool."""
    exports: list[tuple[int, int]]
    """Copies from a device page to a place among the exported entries' pages of this group.

    The place is the entry's index times `PageAllocator.pages_in_entry`, plus the page's index
    within the entry.
    """
    onloads: list[tuple[int, int]]
    """Copies to a device page from a page of the host pool."""
    imports: list[tuple[int, int]]
    """Copies to a device page from a place among the imported pages, numbered as in `exports`."""


@dataclass(slots=True)
class Transfers:
    """The page copies to and from the device that one call of a `PageAllocator` needs.

    Run them in order of `ticket`, after the work of the steps that have ended.
    """

    ticket: int
    """The serial number of these copies, from 1, or 0 if there is nothing to copy."""
    groups: list[TransferGroup]
    """The copies of each group."""


def _from_columns(kind: Any, columns: dict[str, list[Any]]) -> list[Any]:
    return list(map(kind, *[columns[name] for name in kind.__match_args__]))


def plan_from(fields: dict[str, Any]) -> StepPlan:
    """Builds a StepPlan from the extension's fields, where sequences and tables are columns."""
    for group in fields["groups"]:
        group["tables"] = _from_columns(PlannedTable, group["tables"])
    fields["groups"] = [PlannedGroup(**group) for group in fields["groups"]]
    fields["sequences"] = _from_columns(PlannedSequence, fields["sequences"])
    return StepPlan(**fields)
