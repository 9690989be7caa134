"""The arrays of a step. Each is cut from the cache's own when it is asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kvcache._arrays import Array


class _Arrays:
    __slots__ = ("_sequences", "_tokens", "_whole")

    def __init__(self, whole: Mapping[str, Array], sequences: int, tokens: int, /) -> None:
        self._whole = whole
        self._sequences = sequences
        self._tokens = tokens


class BatchGroup(_Arrays):
    """One group's part of a Batch."""

    __slots__ = ()

    @property
    def slots(self) -> Array:
        """int64 [tokens]: the row that each new token completes, or -1 if it has none to write."""
        return self._whole["slots"][: self._tokens]

    @property
    def page_table(self) -> Array:
        """[sequences, pages], with -1 past the end and behind a window."""
        return self._whole["page_table"][: self._sequences]

    @property
    def rows(self) -> Array:
        """[sequences]: the length over the group's ratio."""
        return self._whole["rows"][: self._sequences]

    @property
    def csr_offsets(self) -> Array:
        """[sequences + 1]. With the next two, the page table as FlashInfer takes it."""
        return self._whole["csr_offsets"][: self._sequences + 1]

    @property
    def csr_pages(self) -> Array:
        """From the first page that a window retains. Defined up to the last offset."""
        return self._whole["csr_pages"][: self._sequences * self._whole["page_table"].shape[1]]

    @property
    def last_page_rows(self) -> Array:
        """[sequences]"""
        return self._whole["last_page_rows"][: self._sequences]


class Batch(_Arrays):
    """What kernels need for a step, as int32 unless stated.

    The next `reserve` overwrites these arrays, in stream order.

    max_length: the greatest of `lengths`, as an int. In a padded batch, the most that one can be.
    """

    __slots__ = ("groups", "max_length", "step")

    def __init__(
        self,
        whole: Mapping[str, Array],
        groups: Sequence[Mapping[str, Array]],
        step: int,
        sequences: int,
        tokens: int,
        max_length: int,
        /,
    ) -> None:
        super().__init__(whole, sequences, tokens)
        self.step = step
        self.max_length = max_length
        self.groups = tuple(BatchGroup(group, sequences, tokens) for group in groups)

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
        return self._whole["lengths"][: self._sequences]

    @property
    def offsets(self) -> Array:
        """[sequences + 1]: where each sequence's new tokens are in the batch."""
        return self._whole["offsets"][: self._sequences + 1]

    @property
    def starts(self) -> Array:
        """[sequences]: the position of the first new token."""
        return self._whole["starts"][: self._sequences]

    @property
    def unsettled(self) -> Array:
        """[sequences]: for compress_store."""
        return self._whole["unsettled"][: self._sequences]

    @property
    def positions(self) -> Array:
        """int64 [tokens]"""
        return self._whole["positions"][: self._tokens]

    def __repr__(self) -> str:
        return f"<Batch of step {self.step}: {self._sequences} sequences, {self._tokens} tokens>"
