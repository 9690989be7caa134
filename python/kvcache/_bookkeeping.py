"""The methods for sequences, steps and prefixes that PageAllocator and Cache share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, cast

from kvcache import _checks, _core, _integers
from kvcache._growths import Growths, growths_of
from kvcache._integers import Integers
from kvcache._prefix import (
    Entry,
    Match,
    Media,
    PrefixEvent,
    Prompt,
    Tier,
    Tokens,
    fields_of,
    media_of,
)
from kvcache._step import PageNeed, RowMoves

Eviction: TypeAlias = Literal["adaptive", "lru"]
"""The policies for evicting cached blocks. `PageAllocator` describes them."""


@dataclass(frozen=True)
class SequenceInfo:
    """A live sequence or pin, as `Cache.sequences` lists it."""

    sequence: int
    """The id of the sequence or pin."""
    length: int
    """The number of committed tokens."""
    reserved_length: int
    """The number of tokens, including those of open steps."""
    pages: int
    """The number of pages in all its page tables, including shared pages."""
    seconds: float
    """The time since it was added or forked, by the clock of `Cache.set_time`."""
    pinned: bool
    """Whether `Cache.pin` made it."""
    suspended: bool
    """Whether `Cache.suspend` has moved it to the host tier."""


class _Step(Protocol):
    @property
    def step(self) -> int: ...


def _number_of(step: _Step | int) -> int:
    return cast(int, getattr(step, "step", step))


class Bookkeeping:
    """The base of PageAllocator and Cache. A call that raises has changed nothing."""

    _native: _core.PageAllocator | _core.Cache

    @property
    def block_tokens(self) -> int:
        """The number of tokens in a block. The length of a prefix hit is a multiple of it.

        A block is the shortest run of tokens that fills whole pages in every group.
        """
        return self._native.block_tokens()

    def add_sequence(self, prompt: Prompt | Tokens = ()) -> int:
        """Adds a sequence that starts with the longest cached prefix of `prompt`.

        `length` then gives the size of the hit, and you reserve and compute the rest of the prompt.
        If the part of the hit in the host tier does not fit on the device, it is left out.

        Args:
            prompt: A `Prompt`, or token ids as a list or a CPU array. Tokens with no known ids are
                never shared through the prefix cache.

        Returns:
            The sequence's id, which is valid until `release`.
        """
        return self._native.add_sequence(fields_of(prompt))

    def catch_up(self, sequence: int) -> Match:
        """Extends a waiting sequence's prefix hit with the blocks published since it was added.

        Requests that arrive together with one prefix all miss, so call this before you first
        schedule each. A sequence that has computed any token stays as it is.

        Returns:
            A `Match` whose `tokens` is the sequence's new length. While its `pending_tokens` is not
            0, you can leave the sequence out of the step and call again later. Those tokens are due
            from a sequence that has started or was added earlier, so no two wait for each other.

        Raises:
            ValueError: If the sequence is suspended.
        """
        return Match(**self._native.catch_up(sequence))

    def append_tokens(
        self, sequence: int, position: int, tokens: Tokens, *, media: Media = ()
    ) -> None:
        """Gives the ids of the tokens that follow a sequence's prompt, such as sampled ones.

        A block is shared through the prefix cache only once its ids are known. You may give them
        before or after their step. This call reserves no page.

        Args:
            sequence: The sequence's id.
            position: The position of the first of `tokens`.
            tokens: Token ids, as a list or a CPU array.
            media: A `(position, digest)` pair for each media item among them, as in `Prompt`.

        Raises:
            ValueError: Unless `position` is the number of ids that the sequence has so far.
        """
        ids = _integers.bytes_of("tokens", tokens, "int32")
        self._native.append_tokens(sequence, position, ids, media_of(media))

    def append_batch(self, sequences: Integers, positions: Integers, tokens: Integers) -> None:
        """Does `append_tokens` for many sequences, or for none if any is refused.

        Args:
            sequences: The sequences' ids, as a list or a CPU array.
            positions: The position of each sequence's first new id.
            tokens: One id for each sequence, or a list or row of ids for each. A negative id ends a
                row early.
        """
        handles = _integers.array_of("sequences", sequences, "uint64")
        rows = _integers.rows_of("tokens", tokens)
        if len(rows) != len(handles):
            raise ValueError(f"tokens: got {len(rows)} rows, needs {len(handles)}, as sequences")
        starts = _integers.bytes_of("positions", positions, "int64")
        self._native.append_batch(handles.tobytes(), starts, rows.tobytes())

    def fork(self, sequence: int, length: int | None = None) -> int:
        """Adds a sequence that shares another's pages, with copy on write.

        Args:
            sequence: The sequence to fork.
            length: How many first tokens to share. The default is all of them.

        Returns:
            The new sequence's id.

        Raises:
            ValueError: If the sequence is suspended or in an open step, if a window has dropped
                rows that `length` needs, or if a recurrent state has no snapshot there.
        """
        return self._native.fork(sequence, length)

    def truncate(self, sequence: int, length: int) -> None:
        """Shortens a sequence to `length` tokens, and forgets the token ids past them.

        Raises:
            ValueError: If the sequence is suspended or in an open step, if a window has dropped
                rows that `length` needs, or if a recurrent state has no snapshot there.
        """
        self._native.truncate(sequence, length)

    def release(self, sequence: int) -> None:
        """Ends a sequence or a pin, whose id is then never valid again.

        Its pages are given up once its open steps have ended. The blocks that it published stay in
        the prefix cache until they are evicted.
        """
        self._native.release(sequence)

    def dry_run(
        self,
        batch: Growths | Integers,
        *,
        tokens: Integers | None = None,
        drafts: Integers | None = None,
    ) -> list[PageNeed]:
        """Returns, for each group, the pages that `reserve` would take and how many are lacking.

        It takes the arguments of `reserve`, and evicts and changes nothing. A batch that does not
        fit raises no error, but an invalid one raises `ValueError`.
        """
        return [
            PageNeed(**need) for need in self._native.dry_run(growths_of(batch, tokens, drafts))
        ]

    def commit(
        self,
        step: _Step | int,
        accepted: Sequence[int] | None = None,
        *,
        nodes: Integers | None = None,
    ) -> RowMoves | None:
        """Ends the oldest open step, and publishes its whole blocks to the prefix cache.

        Call it once the step's work is enqueued. Each sequence keeps all its new tokens, unless
        `accepted` or `nodes` rejects some drafts.

        Args:
            step: What `reserve` returned, or its `step`.
            accepted: How many of its new tokens each sequence keeps, in the batch's order. The kept
                tokens must be a chain, and not branch.
            nodes: For trees of drafts, a list or row for each sequence of its accepted drafts, from
                the root down. Each is an index among the sequence's new tokens. Indices that are
                negative or are not drafts are ignored.

        Returns:
            None, except that a `PageAllocator` given `nodes` returns the `RowMoves` that bring the
            accepted rows together. A `Cache` moves the rows itself.

        Raises:
            ValueError: If `step` is not the oldest open step.
            TypeError: If both `accepted` and `nodes` are given.
        """
        if nodes is None:
            self._native.commit(_number_of(step), () if accepted is None else accepted)
            return None
        if accepted is not None:
            raise TypeError("nodes: got some beside accepted, needs either")
        rows = _integers.rows_of("nodes", nodes)
        moves = self._native.commit_nodes(_number_of(step), rows.tobytes(), rows.shape[1])
        return None if moves is None else RowMoves(**moves)

    def abort(self, step: _Step | int) -> None:
        """Undoes the newest open step. Prefixes that the step evicted stay evicted.

        Args:
            step: What `reserve` returned, or its `step`.

        Raises:
            ValueError: If `step` is not the newest open step, or overwrites a live sequence's
                recurrent state in place. In the second case, release its sequences first.
        """
        self._native.abort(_number_of(step))

    def cancel(self, step: _Step | int) -> None:
        """Undoes the newest open step, which must never have started its kernels.

        No state was overwritten, so unlike `abort` this also undoes a step of
        `Recurrence.in_place`.

        Raises:
            ValueError: If `step` is not the newest open step.
        """
        self._native.cancel(_number_of(step))

    def next_chunk(self, sequence: int, tokens: int) -> int:
        """Returns how many of a sequence's next `tokens` to reserve so as to skip no checkpoint.

        Recurrent state and `Window.tail_only` groups can leave a checkpoint only near the end of a
        step, so call this before each chunk of a prefill. With neither, it returns `tokens`.
        """
        return self._native.next_chunk(sequence, tokens)

    def suspend(self, sequence: int) -> None:
        """Swaps a sequence out to the host tier, and gives up its pages on the device.

        Until `resume`, the sequence can only be released or given token ids.

        Raises:
            OutOfPagesError: If the host tier has too few pages.
            ValueError: If there is no host tier, or the sequence is suspended or in an open step.
        """
        self._native.suspend(sequence)

    def resume(self, sequence: int) -> None:
        """Swaps a suspended sequence back in. Blocks that the device still has need no copy.

        Raises:
            OutOfPagesError: If the device has too few free pages.
            ValueError: If the sequence is not suspended.
        """
        self._native.resume(sequence)

    def lookup(self, prompt: Prompt | Tokens) -> Match:
        """Returns the hit that `add_sequence` would find for a prompt, and changes nothing."""
        return Match(**self._native.lookup(fields_of(prompt)))

    def pin(self, prompt: Prompt | Tokens) -> int:
        """Keeps the cached part of a prompt on the device, safe from eviction.

        Returns:
            An id to pass to `release` to end the pin. Its `length` is how many tokens are pinned,
            which may include the prompt's last.
        """
        return self._native.pin(fields_of(prompt))

    def drop_cached(self) -> None:
        """Forgets every cached prefix that no sequence or pin uses, on the device and the host.

        Prefixes in use can still be hit, so after a change of weights call `invalidate` instead.
        """
        self._native.drop_cached()

    def invalidate(self) -> None:
        """Makes sure that nothing computed so far is ever hit or saved again, as for new weights.

        Call it between the last step on the old weights and the first on the new. Running sequences
        can finish on their own rows, but publish no more blocks. A `StoreTier` stops using its
        origin's records, so make a new tier whose origin names the new weights.
        """
        self._native.invalidate()

    def drop_prefixes(
        self, *, salt: str | bytes | None = None, adapter: str | bytes | None = None
    ) -> None:
        """Does `invalidate` for only the prompts of one tenant, one adapter, or one such pair.

        Imported entries that no sequence has used are dropped too, since their owner is not known.
        Stores keep their records.

        Args:
            salt: The `Prompt.salt` to match. By default any matches.
            adapter: The `Prompt.adapter` to match. By default any matches.

        Raises:
            ValueError: If neither is given.
        """
        given = {"salt": salt, "adapter": adapter}
        self._native.drop_prefixes(
            {name: _checks.encoded(name, text) for name, text in given.items() if text is not None}
        )

    def set_time(self, seconds: float) -> None:
        """Advances the clock, and ends the priorities and lifetimes of prompts that have run out.

        No other clock is read, so ranks that give the same times make the same decisions. Time
        starts with the first call, and is kept in milliseconds.

        Raises:
            ValueError: If `seconds` is less than in the previous call.
        """
        self._native.set_time(seconds)

    def take_events(self) -> list[PrefixEvent]:
        """Returns the prefix cache's events since the previous call, and empties their queue.

        The queue holds `max_events`, which is 0 by default. A full queue drops new events, and
        leaves a gap in `PrefixEvent.number`.
        """
        return [
            PrefixEvent(entry=Entry(**event.pop("entry")), **event)
            for event in self._native.take_events()
        ]

    def keys_of(self, prompt: Prompt | Tokens) -> list[bytes]:
        """Returns the 32-byte prefix key of each whole block of a prompt, cached or not."""
        return self._native.keys_of(fields_of(prompt))

    def published_keys(self, sequence: int) -> list[bytes]:
        """Returns the prefix keys of a sequence's committed blocks.

        The list is empty if `invalidate` or `drop_prefixes` has outdated the sequence.
        """
        return self._native.published_keys(sequence)

    def find(self, entry: Entry) -> Tier | None:
        """Returns the tier that has an entry ("device" or "host"), or None if neither has."""
        return cast(Tier | None, self._native.find(entry))

    def length(self, sequence: int) -> int:
        """Returns the number of a sequence's committed tokens, including its prefix hit."""
        return self._native.length(sequence)

    def reserved_length(self, sequence: int) -> int:
        """Returns a sequence's length, including the tokens of open steps."""
        return self._native.reserved_length(sequence)

    def page_table(self, sequence: int, group: int = 0) -> list[int]:
        """Returns a sequence's page ids in a group, with -1 for the pages behind a window.

        In a recurrent group these are the slots of the sequence's snapshots, the latest last.
        """
        return self._native.page_table(sequence, group)

    def free_pages(self, group: int = 0) -> int:
        """Returns how many of a group's pages a step could take.

        Pages that only hold a cached prefix count as free, since a step can evict them.
        """
        return self._native.free_pages(group)

    def sequences(self) -> list[SequenceInfo]:
        """Returns every sequence and pin that has not been released, the oldest first."""
        return [SequenceInfo(**fields) for fields in self._native.sequences()]

    def metrics(self) -> dict[str, Any]:
        """Returns the counters and gauges by name. Those of pages and bytes are lists, by group."""
        return self._native.metrics()

    def prometheus(self, labels: Mapping[str, str | int] | None = None) -> str:
        """Returns the metrics in Prometheus' text format.

        Args:
            labels: Labels to put on every sample, such as `{"rank": 0}`.
        """
        return self._native.prometheus(_checks.labels_of(labels))

    def audit(self) -> None:
        """Recounts every page reference, and checks the allocator's invariants.

        Raises:
            RuntimeError: If an invariant is broken.
        """
        self._native.audit()
