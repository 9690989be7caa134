"""The rows of a Transformers batch, each a sequence of a Cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from kvcache._core import OutOfPagesError
from kvcache._group import CacheGroup
from kvcache.hf._coding import ROWS_PER_PAGE
from kvcache.hf._pages import Pages
from kvcache.hf._step import Step

# A pass of at most this many tokens writes all its rows to every group, and can be cropped.
SHORT_PASS = 8


class Row(NamedTuple):
    """`padding` counts the positions before the sequence, which have no pages and read as zeros."""

    sequence: int
    padding: int = 0


class Rows:
    """All rows have one length, padding included. The first keys decide the pages' shape.

    records_past: whether a pass of any length can be cropped, whatever the windows.
    in_place: whether the latest pass was under the attention that reads pages.
    recurrent: the groups for a hybrid's snapshots, which the next pages that are made will have.
    """

    def __init__(
        self,
        layers: int,
        make_pages: Callable[[Tensor, Tensor, Sequence[CacheGroup]], Pages],
        is_hybrid: bool,
    ) -> None:
        self.is_hybrid = is_hybrid
        self.recurrent: Sequence[CacheGroup] = ()
        self._in_pass = False
        self._layers = layers
        self._make_pages = make_pages
        self._pages: Pages | None = None
        self._identity = object()
        self._length = 0
        self.rows: list[Row] = []
        self.records_past = False
        self.in_place = False

    def __del__(self) -> None:
        # A copy may go on using the pool.
        self._release(self.rows)

    @property
    def has_pages(self) -> bool:
        return self._pages is not None

    @property
    def pages(self) -> Pages:
        if self._pages is None:
            raise RuntimeError("cache: it is made by the model's first forward pass")
        return self._pages

    def make_pages(self, keys: Tensor, values: Tensor) -> None:
        if self._pages is None:
            self._pages = self._make_pages(keys, values, self.recurrent)

    def remake_pages(self, recurrent: Sequence[CacheGroup]) -> None:
        """Drops the rows, and leaves the pool to any copies. The next pass makes another."""
        self.clear()
        self._pages, self.recurrent = None, recurrent

    def clear(self) -> None:
        self.replace([], 0)
        self._in_pass = False

    def writes_all_rows(self, tokens: int) -> bool:
        """Whether windows too get all the rows of a pass of that many tokens."""
        return tokens <= (1 if self.is_hybrid else SHORT_PASS)

    def begin_pass(self) -> None:
        """A hybrid's recurrent layers cannot undo their part of a pass that fails."""
        if self.is_hybrid and self._in_pass:
            raise ValueError(
                "cache: got one whose last pass failed after its recurrent state had moved on, "
                "and that cannot go back; call reset() first"
            )
        self._in_pass = True

    def length(self, layer: int) -> int:
        step = self._own_step()
        return self._length + (step.tokens if step and layer < step.layers_done else 0)

    def update(self, layer: int, keys: Tensor, values: Tensor) -> Step:
        """The first layer reserves, and the last commits. An error undoes the whole pass."""
        try:
            step = self._own_step()
            expected = step.layers_done if step else 0
            if layer != expected:
                raise ValueError(
                    f"layer: got {layer}, needs {expected}, as every pass must write all "
                    f"{self._layers} layers in order; the unfinished pass is now undone"
                )
            self.make_pages(keys, values)
            step = step or self._begin(keys)
            for name, rows in (("keys", keys), ("values", values)):
                if (rows.shape[0], rows.shape[2]) != (len(step.padding), step.tokens):
                    raise ValueError(
                        f"layer {layer}: got {name} of {list(rows.shape)}, needs the first "
                        f"layer's {len(step.padding)} rows of {step.tokens} tokens"
                    )
            self.pages.store(layer, step, keys, values)
        except BaseException:
            self.abort()
            raise
        step.layers_done += 1
        if step.layers_done == self._layers:
            self.pages.cache.commit(step.batch)
            self.rows = [
                Row(row.sequence, padding)
                for row, padding in zip(self.rows, step.padding, strict=True)
            ]
            self._length = step.length
            self._in_pass = False
        return step

    def leave_out_padding(self, step: Step, mask: Tensor, keys: Tensor, values: Tensor) -> Step:
        """Begins a pass again if its first layer's mask shows padding before a row's first token.

        Only a mask tells of padding, and the first layer has stored its rows before it gets one.
        """
        empty = [padding == step.past for padding in step.padding]
        if step is not self._own_step() or step.layers_done != 1 or not any(empty):
            return step
        # Any other token sees itself.
        real = mask[:, 0, :, step.past : step.length].diagonal(dim1=1, dim2=2)
        leading = (real.cumsum(1) == 0).sum(1).expand(len(empty)).tolist()
        padding = [
            before + (more if is_empty else 0)
            for before, more, is_empty in zip(step.padding, leading, empty, strict=True)
        ]
        if padding == step.padding:
            return step
        self._reserve(step.tokens, padding)
        return self.update(0, keys, values)

    def copy(self) -> Rows:
        """Rows that share these pages until either writes."""
        twin = Rows(self._layers, self._make_pages, self.is_hybrid)
        twin.recurrent, twin._in_pass = self.recurrent, self._in_pass
        self.abort()
        twin._pages = self._pages
        twin.rows, twin._length = self._forks(self.rows, self._length), self._length
        return twin

    def replace(self, rows: list[Row], length: int) -> None:
        """Takes over `rows`, and releases the sequences that are not among them."""
        self.abort()
        kept = {row.sequence for row in rows}
        self._release(row for row in self.rows if row.sequence not in kept)
        self.rows, self._length = rows, length

    def take(self) -> list[Row]:
        """Hands the rows to the caller, who must release them."""
        self.abort()
        rows, self.rows, self._length = self.rows, [], 0
        return rows

    def select(self, indices: list[int]) -> None:
        """A row that is chosen again is forked."""
        self.abort()
        chosen = [self.rows[index] for index in indices]
        places = {row: place for place, row in enumerate(chosen)}
        repeats = [place for place, row in enumerate(chosen) if places[row] != place]
        forks = self._forks([chosen[place] for place in repeats], self._length)
        for place, fork in zip(repeats, forks, strict=True):
            chosen[place] = fork
        self.replace(chosen, self._length if chosen else 0)

    def drop_last(self, tokens: int) -> None:
        self.abort()
        length = max(self._length - tokens, 0)
        if length == self._length:
            return
        # Through forks, so that no row is cut unless the windows of all allow it.
        try:
            rows = self._forks(self.rows, length)
        except ValueError:
            raise ValueError(
                f"tokens_to_remove: got {-tokens}, but windows or exact rows have given those "
                "pages back; needs at most the last pass, and activate_past_recording() before "
                f"one of over {SHORT_PASS} tokens"
            ) from None
        self.replace(rows, length)

    def abort(self) -> None:
        """Undoes an unfinished pass, even a copy's."""
        if (step := self._open_step()) is not None:
            self.pages.cache.cancel(step.batch)  # No pass writes a slot of recurrent state.
            self.pages.step = None

    def _open_step(self) -> Step | None:
        step = self._pages.step if self._pages else None
        return step if step and step.layers_done < self._layers else None

    def _own_step(self) -> Step | None:
        step = self._open_step()
        return step if step and step.owner is self._identity else None

    def _release(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.pages.cache.release(row.sequence)

    def _forks(self, rows: list[Row], length: int) -> list[Row]:
        """Of all the rows, or of none."""
        forks: list[Row] = []
        try:
            for row in rows:
                padding = min(row.padding, length)
                forks.append(Row(self.pages.cache.fork(row.sequence, length - padding), padding))
        except BaseException:
            self._release(forks)
            raise
        return forks

    def _begin(self, keys: Tensor) -> Step:
        count = keys.shape[0]
        if self._length == 0 and count != len(self.rows):
            self.replace([Row(self.pages.cache.add_sequence()) for _ in range(count)], 0)
        if count != len(self.rows):
            raise ValueError(
                f"keys: got a batch of {count}, needs the cache's {len(self.rows)}; call reset() "
                "before a new prompt, or batch_repeat_interleave(n) before n beams or samples"
            )
        return self._reserve(keys.shape[2], [row.padding for row in self.rows])

    def _reserve(self, tokens: int, padding: list[int]) -> Step:
        self.abort()
        pages, length = self.pages, self._length + tokens
        # Windows write, and go on covering, a step's drafts.
        drafts = not self.is_hybrid and (tokens <= SHORT_PASS or self.records_past)
        growths = {}
        for row, before in zip(self.rows, padding, strict=True):
            own = min(tokens, length - before)
            growths[row.sequence] = own, own if drafts else 0
        pages.step = None
        try:
            batch = pages.pool.reserve(growths, length - min(padding))
        except OutOfPagesError:
            raise OutOfPagesError(
                f"max_tokens: got {pages.pool.capacity}, too few for {len(padding)} rows of "
                f"{length} tokens, in pages of {ROWS_PER_PAGE}; with None the pool grows"
            ) from None
        pages.step = Step(batch, self._length, tokens, padding, self._identity)
        return pages.step
