"""The page allocator on its own, and the descriptions of its pools."""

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
    """Which rows a sliding-window group keeps. Earlier pages return to the pool at each commit.

    A sequence of length `n` needs only its rows from position `n // stride * stride - tokens`.
    """

    tokens: int
    """The size of the window, or with `chunked` the size of a chunk."""
    _: KW_ONLY
    stride: int = 1
    """The window advances this many tokens at a time, as a compressor's state does."""
    tail_only: bool = False
    """Whether a step writes only the rows that are needed after it, as `compress_store` does.

    The step then gets pages for those rows alone.
    """
    keep_first: int = 0
    """How many first rows are also kept, as attention sinks. It needs `tokens` above 0."""
    chunked: bool = False
    """Whether the group is for chunked attention, in chunks of `tokens`.

    A sequence then needs only the chunk that has its last token. It cannot be combined with
    `stride`, `tail_only` or `keep_first`.
    """


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """The options of a group that keeps recurrent state, such as Mamba's, in place of rows.

    A page of such a group is also called a slot. It holds a snapshot, which is one sequence's whole
    state at one length. Slot 0 is padding, and is never given out.
    """

    snapshot_tokens: int = 64
    """The number of tokens of which blocks, and so prefix hits, are a multiple."""
    in_place: bool = False
    """Whether a step writes the slot that it reads, for kernels that take one index.

    A state that must outlive the step is then copied first, and a step that overwrites a live
    sequence's state cannot be aborted. Set it in every recurrent group or in none.
    """


@dataclass(frozen=True)
class PoolSpec:
    """One group's pool of pages, as a `PageAllocator` sees it. `CacheGroup.pool` makes one."""

    num_pages: int
    """The number of pages on the device."""
    _: KW_ONLY
    rows_per_page: int = 64
    """The number of rows in a page. A recurrent group ignores it."""
    ratio: int = 1
    """The number of tokens in a row, for a compressor's entries.

    A row exists once its last token does. A window or a recurrence needs a ratio of 1.
    """
    window: Window | int | None = None
    """A sliding window, as a `Window` or a number of tokens. By default every row is kept."""
    host_pages: int = 0
    """The number of pages in the host tier. Give some to every group or to none."""
    recurrence: Recurrence | None = None
    """The options of a pool of recurrent state, which has no window. None for a pool of rows."""


class PageAllocator(Bookkeeping):
    """Page tables and a prefix cache with no page memory and no GPU, for a scheduler's process.

    It does the bookkeeping of a `Cache`, and leaves the clears and copies to you, in a `StepPlan`
    and in `transfers`. The same calls give the same page ids on any machine, so tensor-parallel
    ranks agree without communicating.

    One thread at a time may use it, and a call that raises has changed nothing. A sequence id that
    was released or never added raises `ValueError`.

    Args:
        groups: A `PoolSpec` for each of 1 to 16 groups.
        eviction: The policy for cached blocks on the device. "lru" evicts the block that has been
            idle longest. "adaptive" does too, unless it has learned that another is clearly less
            likely to be reused.
        checkpoint_tokens: A growing sequence with a window or a recurrent state leaves one
            checkpoint in each run of this many tokens.
        max_events: How many events may wait for `take_events`. With 0, none is recorded.
        detailed_events: Whether events carry token ids and the adapter, and report when the whole
            cache was cleared. An `EventPublisher` needs this.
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
        """The `PoolSpec` of each group, as a tuple."""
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
        """Opens a step, which lengthens every sequence of the batch in every group, or none.

        Carry out the plan and `transfers`, run the step, and then `commit` or `abort` it. Up to 8
        steps may be open. A sequence may be in several, but not in one that follows an open step
        with its drafts.

        Args:
            batch: The new tokens of each sequence, as `{sequence: tokens}` or
                `{sequence: (tokens, drafts)}`, or as a list of `(sequence, tokens)` or
                `(sequence, tokens, drafts)`. With `tokens`, it is just a list or CPU array of
                sequences.
            tokens: The number of new tokens, as one int for all or one for each sequence.
            drafts: How many of the last of `tokens` are drafts, in the same form.
            parents: For drafts that branch, each draft's parent, in the batch's order. A parent is
                an index among its sequence's new tokens, or -1 for the token before the step.

        Raises:
            OutOfPagesError: If any group has too few free pages.
            ValueError: If a sequence is unknown, suspended, repeated or has drafts in an open step,
                or if 8 steps are open.
        """
        return plan_from(
            self._native.reserve(growths_of(batch, tokens, drafts), parents_of(parents))
        )

    def take_over(self, other: PageAllocator) -> None:
        """Moves all the sequences and cached prefixes of a smaller allocator into this one.

        Sequence ids, page ids, counters and events carry over, and `other` is left empty. Its
        transfers must have finished.

        Raises:
            ValueError: Unless this allocator has never been used, and `other` has no open step and
                the same groups with no more pages.
        """
        _arrays.expect("other", other, (PageAllocator,), "a PageAllocator")
        self._native.take_over(other._native)

    def export_entries(self, entries: Sequence[Entry]) -> None:
        """Plans copying the entries' pages off the device. `transfers` then lists the copies.

        Raises:
            ValueError: If an entry is not on the device.
        """
        self._native.export_entries(entries)

    def import_entries(self, entries: Sequence[Entry]) -> None:
        """Adds the entries that the device lacks to the prefix cache, and plans filling them.

        List each entry after those of its prefix. `transfers` then lists the copies.

        Raises:
            OutOfPagesError: If the entries do not all fit. None is then added.
        """
        self._native.import_entries(entries)

    def pages_in_entry(self, group: int = 0) -> int:
        """Returns how many of a group's pages are in one entry.

        The entry is a block if the group keeps every row, and otherwise a checkpoint.
        """
        return self._native.pages_in_entry(group)

    def transfers(self) -> Transfers:
        """Returns the page copies that the latest call needs you to run.

        Read it after each successful `add_sequence`, `catch_up`, `pin`, `reserve`, `suspend`,
        `resume`, `export_entries` and `import_entries`.
        """
        fields = self._native.transfers()
        return Transfers(fields["ticket"], [TransferGroup(**group) for group in fields["groups"]])

    def __repr__(self) -> str:
        pools = (f"{self.free_pages(i)} of {pool.num_pages}" for i, pool in enumerate(self.groups))
        return f"<PageAllocator: {', '.join(pools)} pages free>"
