from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from kvcache import _arrays, _checks, _core
from kvcache._bookkeeping import Bookkeeping, Eviction
from kvcache._growths import Growths, growths_of, parents_of
from kvcache._integers import Integers
from kvcache._prefix import Entry
from kvcache._step import StepPlan, TransferGroup, Transfers, plan_from


@dataclass(frozen=True)
class Window:
    """A sequence of length n needs only its rows from `n // stride * stride - tokens`.

    tail_only: a step writes only the rows that are needed after it, as compress_store does.
    keep_first: it also needs this many first rows, as attention sinks.
    chunked: for chunked attention. `tokens` is the size of a chunk, and a sequence needs only the
        rows of the chunk that has its last token. It takes none of the other options.
    """

    tokens: int
    _: KW_ONLY
    stride: int = 1
    tail_only: bool = False
    keep_first: int = 0
    chunked: bool = False


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A group of recurrent state. Its page, or slot, is a sequence's whole state at one length.

    snapshot_tokens: blocks, and so hits, are multiples of this.
    in_place: a step writes the slot that it reads, for kernels that take one index. A state that
        must outlive the step is then copied first, and a step cannot be aborted.
    """

    snapshot_tokens: int = 64
    in_place: bool = False


@dataclass(frozen=True)
class PoolSpec:
    """One group's pages. `ratio` is tokens to a row, and `host_pages` is for all groups or none."""

    num_pages: int
    _: KW_ONLY
    rows_per_page: int = 64
    ratio: int = 1
    window: Window | int | None = None
    host_pages: int = 0
    recurrence: Recurrence | None = None


class PageAllocator(Bookkeeping):
    """Page tables and the prefix cache with no bytes and no GPU, for a scheduler's process.

    The same calls give the same page ids. `checkpoint_tokens` is how far apart the checkpoints of
    windows are, and `max_events` how many may wait for `take_events`. With `detailed_events` they
    carry token ids and the adapter, and say when all was cleared, as an EventPublisher needs.
    """

    _native: _core.PageAllocator

    def __init__(
        self,
        groups: Sequence[PoolSpec],
        *,
        eviction: Eviction = "adaptive",
        checkpoint_tokens: int = 8192,
        max_events: int = 0,
        detailed_events: bool = False,
    ) -> None:
        self.groups = _checks.tuple_of("groups", groups, PoolSpec)
        options = {
            "eviction": eviction,
            "checkpoint_tokens": checkpoint_tokens,
            "max_events": max_events,
            "detailed_events": detailed_events,
        }
        self._native = _core.PageAllocator(self.groups, options)

    def reserve(
        self,
        batch: Growths | Integers,
        *,
        tokens: Integers | None = None,
        drafts: Integers | None = None,
        parents: Integers | None = None,
    ) -> StepPlan:
        """Opens a step that lengthens every sequence, or raises OutOfPagesError.

        The arguments are those of Cache.reserve.
        """
        return plan_from(
            self._native.reserve(growths_of(batch, tokens, drafts), parents_of(parents))
        )

    def take_over(self, other: PageAllocator) -> None:
        """Takes all the sequences and prefixes of an allocator with the same groups and no more
        pages, under the same ids. This one must be unused. `other` has no open step, and is left
        empty."""
        _arrays.expect("other", other, (PageAllocator,), "a PageAllocator")
        self._native.take_over(other._native)

    def export_entries(self, entries: Sequence[Entry]) -> None:
        """Plans copying entries out. All must be on the device."""
        self._native.export_entries(entries)

    def import_entries(self, entries: Sequence[Entry]) -> None:
        """Adds the entries that the device lacks, and plans filling them. Prefixes go first."""
        self._native.import_entries(entries)

    def pages_in_entry(self, group: int = 0) -> int:
        """How many of a group's pages are in an entry of its kind."""
        return self._native.pages_in_entry(group)

    def transfers(self) -> Transfers:
        """What the latest add_sequence, catch_up, pin, reserve, suspend, resume, export or import
        needs."""
        fields = self._native.transfers()
        return Transfers(fields["ticket"], [TransferGroup(**group) for group in fields["groups"]])

    def __repr__(self) -> str:
        pools = (f"{self.free_pages(i)} of {pool.num_pages}" for i, pool in enumerate(self.groups))
        return f"<PageAllocator: {', '.join(pools)} pages free>"
