"""The page bookkeeping that a PageAllocator is, and that a Cache has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, cast

from kvcache import _core
from kvcache._prefix import (
    Entry,
    Match,
    Media,
    PrefixEvent,
    Prompt,
    Tier,
    Tokens,
    fields_of,
)

Eviction: TypeAlias = Literal["adaptive", "lru"]
Growths: TypeAlias = Mapping[int, int | tuple[int, int]] | Sequence[tuple[int, ...]]
"""{sequence: tokens}, or a list of (sequence, tokens). After the tokens may come how many of the
last of them are drafts."""


class _Step(Protocol):
    @property
    def step(self) -> int: ...


def growths_of(batch: Growths) -> Any:
    return dict(batch) if isinstance(batch, Mapping) and not isinstance(batch, dict) else batch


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

    def append_tokens(
        self, sequence: int, position: int, tokens: Tokens, *, media: Media = ()
    ) -> None:
        """Gives the ids of later tokens, so that their pages are shared. They start at `position`,
        which must be the count of ids so far."""
        self._native.append_tokens(sequence, position, fields_of(Prompt(tokens, media=media)))

    def fork(self, sequence: int, length: int | None = None) -> int:
        """A new sequence that shares the first `length` tokens, or all, until either writes."""
        return self._native.fork(sequence, length)

    def truncate(self, sequence: int, length: int) -> None:
        """Goes back to a length that every window and state still has, and forgets later ids."""
        self._native.truncate(sequence, length)

    def release(self, sequence: int) -> None:
        """Ends a handle. Its pages are given up once its open steps have ended."""
        self._native.release(sequence)

    def commit(self, step: _Step | int, accepted: Sequence[int] | None = None) -> None:
        """Ends the oldest open step. `accepted` counts the tokens to keep, for each sequence."""
        self._native.commit(_number_of(step), () if accepted is None else accepted)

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

    def metrics(self) -> dict[str, Any]:
        """Counters and gauges by name. Those of pages are lists, by group."""
        return self._native.metrics()

    def prometheus(self) -> str:
        """The metrics in Prometheus' text format."""
        return self._native.prometheus()

    def audit(self) -> None:
        """Recounts everything, and raises RuntimeError if any invariant is broken."""
        self._native.audit()
