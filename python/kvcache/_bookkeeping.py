"""The page bookkeeping that a PageAllocator is, and that a Cache has."""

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


@dataclass(frozen=True)
class SequenceInfo:
    """A live sequence or pin.

    pages: in all its tables, the shared ones too.
    seconds: since it was added or forked, by the clock of `set_time`.
    """

    sequence: int
    length: int
    reserved_length: int
    pages: int
    seconds: float
    pinned: bool
    suspended: bool


class _Step(Protocol):
    @property
    def step(self) -> int: ...


def _number_of(step: _Step | int) -> int:
    return cast(int, getattr(step, "step", step))


class Bookkeeping:
    """Sequences, steps and prefixes. A call that raises has changed nothing."""

    _native: _core.PageAllocator | _core.Cache

    @property
    def block_tokens(self) -> int:
        """Tokens from one place where a hit can end to the next."""
        return self._native.block_tokens()

    def add_sequence(self, prompt: Prompt | Tokens = ()) -> int:
        """A handle to a sequence that starts with the longest cached prefix: see `length`."""
        return self._native.add_sequence(fields_of(prompt))

    def catch_up(self, sequence: int) -> Match:
        """A sequence that has computed nothing yet takes what was published since it was added.

        `tokens` is its length now. While `pending_tokens` is not 0 it can wait, and call this
        again: they are due from a sequence that has started or was added before it. Any other
        sequence on the device stays as it is.
        """
        return Match(**self._native.catch_up(sequence))

    def append_tokens(
        self, sequence: int, position: int, tokens: Tokens, *, media: Media = ()
    ) -> None:
        """Gives the ids of later tokens, so that their pages are shared. They start at `position`,
        which must be the count of ids so far."""
        ids = _integers.bytes_of("tokens", tokens, "int32")
        self._native.append_tokens(sequence, position, ids, media_of(media))

    def append_batch(self, sequences: Integers, positions: Integers, tokens: Integers) -> None:
        """`append_tokens` for every sequence, or for none.

        tokens: one id for each sequence, or a list or row of them, which a negative id ends.
        """
        handles = _integers.array_of("sequences", sequences, "uint64")
        rows = _integers.rows_of("tokens", tokens)
        if len(rows) != len(handles):
            raise ValueError(f"tokens: got {len(rows)} rows, needs {len(handles)}, as sequences")
        starts = _integers.bytes_of("positions", positions, "int64")
        self._native.append_batch(handles.tobytes(), starts, rows.tobytes())

    def fork(self, sequence: int, length: int | None = None) -> int:
        """A new sequence that shares the first `length` tokens, or all, until either writes."""
        return self._native.fork(sequence, length)

    def truncate(self, sequence: int, length: int) -> None:
        """Goes back to a length that every window and state still has, and forgets later ids."""
        self._native.truncate(sequence, length)

    def release(self, sequence: int) -> None:
        """Ends a handle. Its pages are given up once its open steps have ended."""
        self._native.release(sequence)

    def dry_run(
        self,
        batch: Growths | Integers,
        *,
        tokens: Integers | None = None,
        drafts: Integers | None = None,
    ) -> list[PageNeed]:
        """What `reserve` would take and lack now, by group. It changes nothing."""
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
        """Ends the oldest open step, and keeps all its tokens unless one of these says otherwise.

        accepted: how many to keep, for each sequence. They must not branch.
        nodes: for each sequence a list or row of its accepted drafts, from the root down. A node is
            a token's index among its sequence's new ones. Those that are negative or no drafts do
            not matter. A Cache moves the rows together, and a PageAllocator returns the moves.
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
        """Undoes the newest open step, unless it overwrites a live sequence's state in place."""
        self._native.abort(_number_of(step))

    def cancel(self, step: _Step | int) -> None:
        """`abort`, for a step whose kernels never started. It loses no state, so it undoes any."""
        self._native.cancel(_number_of(step))

    def next_chunk(self, sequence: int, tokens: int) -> int:
        """How many of a sequence's next `tokens` to reserve so that no checkpoint is skipped.

        Recurrent state has snapshots only where steps end, so ask before each chunk of a prefill.
        """
        return self._native.next_chunk(sequence, tokens)

    def suspend(self, sequence: int) -> None:
        """Moves a sequence to the host pool."""
        self._native.suspend(sequence)

    def resume(self, sequence: int) -> None:
        """Brings a suspended sequence back."""
        self._native.resume(sequence)

    def lookup(self, prompt: Prompt | Tokens) -> Match:
        """What `add_sequence` would find. It changes nothing."""
        return Match(**self._native.lookup(fields_of(prompt)))

    def pin(self, prompt: Prompt | Tokens) -> int:
        """Keeps the cached part of a prompt on the device, until the result is released."""
        return self._native.pin(fields_of(prompt))

    def drop_cached(self) -> None:
        """Forgets every prefix that nothing uses, in both tiers. For new weights, `invalidate`."""
        self._native.drop_cached()

    def invalidate(self) -> None:
        """For new weights: nothing computed so far is ever hit or saved again.

        Running sequences finish on their own rows, and publish nothing more. A StoreTier stops
        using its origin's records, so make a new one whose origin names the new weights.
        """
        self._native.invalidate()

    def drop_prefixes(
        self, *, salt: str | bytes | None = None, adapter: str | bytes | None = None
    ) -> None:
        """`invalidate` for the prompts of one tenant, one adapter, or both at once.

        Imported entries that no sequence has used go too, since their owner is not known. Stores
        keep their records.
        """
        given = {"salt": salt, "adapter": adapter}
        self._native.drop_prefixes(
            {name: _checks.encoded(name, text) for name, text in given.items() if text is not None}
        )

    def set_time(self, seconds: float) -> None:
        """Moves the clock, and ends the priorities and lifetimes that are over.

        There is no other clock, so ranks that give the same times agree. Time starts with the
        first call, and must not go back.
        """
        self._native.set_time(seconds)

    def take_events(self) -> list[PrefixEvent]:
        """Those since the last call, up to `max_events`."""
        return [
            PrefixEvent(entry=Entry(**event.pop("entry")), **event)
            for event in self._native.take_events()
        ]

    def keys_of(self, prompt: Prompt | Tokens) -> list[bytes]:
        """One for each whole block."""
        return self._native.keys_of(fields_of(prompt))

    def published_keys(self, sequence: int) -> list[bytes]:
        """Those of a sequence's committed blocks, or none if `invalidate` has outdated it."""
        return self._native.published_keys(sequence)

    def find(self, entry: Entry) -> Tier | None:
        """The tier that has an entry."""
        return cast(Tier | None, self._native.find(entry))

    def length(self, sequence: int) -> int:
        """In committed tokens."""
        return self._native.length(sequence)

    def reserved_length(self, sequence: int) -> int:
        """With the tokens of open steps."""
        return self._native.reserved_length(sequence)

    def page_table(self, sequence: int, group: int = 0) -> list[int]:
        """A sequence's page ids, with -1 behind a window. In a recurrent group, its snapshots'."""
        return self._native.page_table(sequence, group)

    def free_pages(self, group: int = 0) -> int:
        """What a step can have: it counts pages that only hold cached prefixes."""
        return self._native.free_pages(group)

    def sequences(self) -> list[SequenceInfo]:
        """Every sequence and pin that is not released, the oldest first."""
        return [SequenceInfo(**fields) for fields in self._native.sequences()]

    def metrics(self) -> dict[str, Any]:
        """Counters and gauges by name. Those of pages and bytes are lists, by group."""
        return self._native.metrics()

    def prometheus(self, labels: Mapping[str, str | int] | None = None) -> str:
        """The metrics in Prometheus' text format, with labels such as {"rank": 0}."""
        return self._native.prometheus(_checks.labels_of(labels))

    def audit(self) -> None:
        """Recounts everything, and raises RuntimeError if any invariant is broken."""
        self._native.audit()
