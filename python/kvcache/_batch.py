"""The arrays of a step. Each is cut from the cache's own when it is asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kvcache._arrays import Array
from kvcache._selection import PackedSequences


class Extent:
    """How much of the cache's arrays is one batch's, until the next `reserve` outdates it."""

    __slots__ = ("has_trees", "max_length", "outdated", "sequences", "step", "tokens", "total_rows")

    def __init__(
        self,
        *,
        step: int,
        sequences: int,
        tokens: int,
        max_length: int,
        total_rows: list[int],
        has_trees: bool,
    ) -> None:
        self.total_rows = total_rows
        self.has_trees = has_trees
        self.step = step
        self.sequences = sequences
        self.tokens = tokens
        self.max_length = max_length
        self.outdated = False


class _Arrays:
    __slots__ = ("_extent", "_whole")

    def __init__(self, whole: Mapping[str, Array], extent: Extent, /) -> None:
        self._whole = whole
        self._extent = extent

    def _first(self, name: str, count: int) -> Array:
        if self._extent.outdated:
            raise ValueError(
                f"batch: got that of step {self._extent.step}, whose {name} a later reserve has "
                "overwritten; needs a step's work enqueued before the next reserve"
            )
        return self._whole[name][:count]


class BatchGroup(_Arrays):
    """One group's part of a Batch.

    total_rows: the sum of `rows`, as an int. In a padded batch, the most that it can be.
    """

    __slots__ = ("total_rows",)

    def __init__(self, whole: Mapping[str, Array], extent: Extent, total_rows: int, /) -> None:
        super().__init__(whole, extent)
        self.total_rows = total_rows

    @property
    def slots(self) -> Array:
        """int64 [tokens]: the row that each new token completes, or -1 if it has none to write."""
        return self._first("slots", self._extent.tokens)

    @property
    def page_table(self) -> Array:
        """[sequences, pages], with -1 past the end and behind a window."""
        return self._first("page_table", self._extent.sequences)

    @property
    def rows(self) -> Array:
        """[sequences]: the length over the group's ratio."""
        return self._first("rows", self._extent.sequences)

    @property
    def row_offsets(self) -> Array:
        """[sequences + 1]: the running sum of `rows`. In a recurrent group it is all 0."""
        return self._first("row_offsets", self._extent.sequences + 1)

    @property
    def csr_offsets(self) -> Array:
        """[sequences + 1]. With the next two, the page table as FlashInfer takes it."""
        return self._first("csr_offsets", self._extent.sequences + 1)

    @property
    def csr_pages(self) -> Array:
        """From the first page that a window retains. Defined up to the last offset."""
        return self._first("csr_pages", self._extent.sequences * self._whole["page_table"].shape[1])

    @property
    def last_page_rows(self) -> Array:
        """[sequences]"""
        return self._first("last_page_rows", self._extent.sequences)

    @property
    def read_slots(self) -> Array:
        """[sequences], in a recurrent group: the slot with the state before the step.

        A new sequence's is cleared, and padding is slot 0. In any other group it is empty.
        """
        return self._first("read_slots", self._extent.sequences)

    @property
    def write_slots(self) -> Array:
        """Likewise, the slot to get the state after the tokens that are not drafts.

        `page_table` has that slot and then each draft's, and `slots` has the same by token.
        """
        return self._first("write_slots", self._extent.sequences)


class Batch(_Arrays):
    """What kernels need for a step, as int32 unless stated.

    The next `reserve` overwrites these arrays, in stream order, and asking this batch for one is
    then a ValueError. It can still be committed or aborted. A padded batch is never outdated.

    max_length: the greatest of `lengths`, as an int. In a padded batch, the most that one can be.
    has_trees: whether some drafts branch. If so, `attend` applies `tree_mask`.
    """

    __slots__ = ("groups", "has_trees", "max_length", "step")

    def __init__(
        self, whole: Mapping[str, Array], groups: Sequence[Mapping[str, Array]], extent: Extent, /
    ) -> None:
        super().__init__(whole, extent)
        self.step = extent.step
        self.max_length = extent.max_length
        self.has_trees = extent.has_trees
        self.groups = tuple(
            BatchGroup(group, extent, extent.total_rows[i]) for i, group in enumerate(groups)
        )

    def packed(self, group: int = 0) -> PackedSequences:
        """All the rows of the batch's sequences, end to end, for `gather` and `dequantize`."""
        own = self.groups[group]
        return PackedSequences(own.page_table, own.row_offsets, own.total_rows)

    @property
    def slots(self) -> Array:
        """The first group's."""
        return self.groups[0].slots

    @property
    def page_table(self) -> Array:
        """The first group's."""
        return self.groups[0].page_table

    @property
    def lengths(self) -> Array:
        """[sequences], new tokens included."""
        return self._first("lengths", self._extent.sequences)

    @property
    def offsets(self) -> Array:
        """[sequences + 1]: where each sequence's new tokens are in the batch."""
        return self._first("offsets", self._extent.sequences + 1)

    @property
    def starts(self) -> Array:
        """[sequences]: the position of the first new token."""
        return self._first("starts", self._extent.sequences)

    @property
    def unsettled(self) -> Array:
        """[sequences]: for compress_store."""
        return self._first("unsettled", self._extent.sequences)

    @property
    def positions(self) -> Array:
        """int64 [tokens]. A draft's follows its parent's."""
        return self._first("positions", self._extent.tokens)

    @property
    def tree_mask(self) -> Array:
        """int64 [tokens], as `attend` takes it. It is -1 but in a sequence whose drafts branch."""
        return self._first("tree_mask", self._extent.tokens)

    def __repr__(self) -> str:
        sequences, tokens = self._extent.sequences, self._extent.tokens
        return f"<Batch of step {self.step}: {sequences} sequences, {tokens} tokens>"
