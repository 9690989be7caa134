"""The arrays of a step. Each is a slice of one of the cache's, made when it is asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kvcache._arrays import Array
from kvcache._selection import PackedSequences


class Extent:
    """How much of the cache's arrays one batch uses, until the next `reserve` outdates it."""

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
    """One group's slots and page tables in a `Batch`.

    The arrays are on the cache's device, and are int32 unless stated. Asking for one after the next
    `Cache.reserve` raises `ValueError`, unless the batch is padded.
    """

    __slots__ = ("total_rows",)

    def __init__(self, whole: Mapping[str, Array], extent: Extent, total_rows: int, /) -> None:
        super().__init__(whole, extent)
        self.total_rows = total_rows
        """The sum of `rows`, as an int. In a padded batch, the most that the sum can be."""

    @property
    def slots(self) -> Array:
        """The slot of the row that each new token completes, as int64 `[tokens]`, for stores.

        It is -1 for a token that has no row to write. In a recurrent group it is the slot of the
        state after the token, or -1 where none is kept.
        """
        return self._first("slots", self._extent.tokens)

    @property
    def page_table(self) -> Array:
        """The page ids, as `[sequences, pages]`, with -1 past the end and behind a window.

        In a recurrent group, a sequence has its slot of `write_slots`, and then one for each later
        draft.
        """
        return self._first("page_table", self._extent.sequences)

    @property
    def rows(self) -> Array:
        """The number of rows in each sequence, as `[sequences]`. It is `length // ratio`.

        In a recurrent group, it is the number of state slots that the sequence has in this step.
        """
        return self._first("rows", self._extent.sequences)

    @property
    def row_offsets(self) -> Array:
        """The running sum of `rows`, as `[sequences + 1]`. In a recurrent group it is all 0."""
        return self._first("row_offsets", self._extent.sequences + 1)

    @property
    def csr_offsets(self) -> Array:
        """Where each sequence's pages start in `csr_pages`, as `[sequences + 1]`.

        With `csr_pages` and `last_page_rows`, this is the page table in FlashInfer's CSR form.
        """
        return self._first("csr_offsets", self._extent.sequences + 1)

    @property
    def csr_pages(self) -> Array:
        """The page ids of all the sequences, end to end, as FlashInfer's `indices`.

        A sequence's ids start at the first page that its window retains. The array is defined only
        up to the last of `csr_offsets`.
        """
        return self._first("csr_pages", self._extent.sequences * self._whole["page_table"].shape[1])

    @property
    def last_page_rows(self) -> Array:
        """The rows in each sequence's last page (`last_page_len`), as `[sequences]`."""
        return self._first("last_page_rows", self._extent.sequences)

    @property
    def read_slots(self) -> Array:
        """In a recurrent group, the slot of each sequence's state before the step.

        The shape is `[sequences]`. A new sequence's slot is cleared, and padding is slot 0. In any
        other group the array is empty.
        """
        return self._first("read_slots", self._extent.sequences)

    @property
    def write_slots(self) -> Array:
        """In a recurrent group, the slot for each sequence's state after the step's non-drafts.

        The shape is `[sequences]`, and padding is slot 0. If all of a sequence's new tokens are
        drafts, the slot is for the state after the first. `page_table` has the later drafts' slots.
        In any other group the array is empty.
        """
        return self._first("write_slots", self._extent.sequences)


class Batch(_Arrays):
    """The slots, page tables and lengths that kernels need for a step, from `Cache.reserve`.

    The arrays are views of the cache's own, on its device, and are int32 unless stated. The next
    `reserve` overwrites them in stream order, so enqueue a step's work before it. Asking the old
    batch for an array then raises `ValueError`, but it can still be committed or aborted. A batch
    from `Cache.padded_batch` is never outdated, and always shows the latest step.
    """

    __slots__ = ("groups", "has_trees", "max_length", "step")

    def __init__(
        self, whole: Mapping[str, Array], groups: Sequence[Mapping[str, Array]], extent: Extent, /
    ) -> None:
        super().__init__(whole, extent)
        self.step = extent.step
        """The step's id. `commit`, `abort` and `cancel` take either the id or the batch."""
        self.max_length = extent.max_length
        """The greatest of `lengths`, as an int. In a padded batch, the most that one can be."""
        self.has_trees = extent.has_trees
        """Whether some drafts branch. If so, `Cache.attend` applies `tree_mask`."""
        self.groups = tuple(
            BatchGroup(group, extent, extent.total_rows[i]) for i, group in enumerate(groups)
        )
        """A `BatchGroup` for each group, including the groups that hold exact rows."""

    def packed(self, group: int = 0) -> PackedSequences:
        """Selects all of a group's rows of the batch's sequences, for `gather` or `dequantize`."""
        own = self.groups[group]
        return PackedSequences(own.page_table, own.row_offsets, own.total_rows)

    @property
    def slots(self) -> Array:
        """The first group's `BatchGroup.slots`, as int64 `[tokens]`."""
        return self.groups[0].slots

    @property
    def page_table(self) -> Array:
        """The first group's `BatchGroup.page_table`, as `[sequences, pages]`."""
        return self.groups[0].page_table

    @property
    def lengths(self) -> Array:
        """Each sequence's length, including its new tokens, as `[sequences]`."""
        return self._first("lengths", self._extent.sequences)

    @property
    def offsets(self) -> Array:
        """Where each sequence's new tokens start (`cu_seqlens`), as `[sequences + 1]`."""
        return self._first("offsets", self._extent.sequences + 1)

    @property
    def starts(self) -> Array:
        """The position of each sequence's first new token, as `[sequences]`."""
        return self._first("starts", self._extent.sequences)

    @property
    def unsettled(self) -> Array:
        """How many last tokens `compress_store` must be able to go back over, as `[sequences]`.

        These are the sequence's drafts, or its tokens since the first block boundary that is to be
        a checkpoint.
        """
        return self._first("unsettled", self._extent.sequences)

    @property
    def positions(self) -> Array:
        """Each new token's position, as int64 `[tokens]`. A draft's is its parent's plus one."""
        return self._first("positions", self._extent.tokens)

    @property
    def tree_mask(self) -> Array:
        """Each new token's mask for `attend`, as int64 `[tokens]`.

        It is -1, which hides nothing, except in a sequence whose drafts branch.
        """
        return self._first("tree_mask", self._extent.tokens)

    def __repr__(self) -> str:
        sequences, tokens = self._extent.sequences, self._extent.tokens
        return f"<Batch of step {self.step}: {sequences} sequences, {tokens} tokens>"
