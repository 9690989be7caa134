"""The scheduler's side of a store: what to find, fetch and save, and what came of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from vllm.v1.kv_offload.base import LookupResult

from kvcache.integrations.vllm._offloading.host_tier import HostTier, Lease
from kvcache.integrations.vllm._offloading.messages import Run, StoreCall

# A save names the whole prefix, so one that is still growing waits for this share to be new.
_SHARE_OF_NEW_BLOCKS = 1 / 8


@dataclass
class _Progress:
    """One request's dealings with the store. Each key is asked about once, so a lookup ends."""

    known: dict[bytes, Literal["asked", "stored", "tried"]] = field(default_factory=dict)
    fetched: set[bytes] = field(default_factory=set)
    offered: int = 0  # How many blocks its last save named.
    saved: int = 0  # How many of those the store then had.
    saving: bool = False


@dataclass
class _Wishes:
    """The keys that one request's lookup came across, by what is known of them."""

    lease: Lease | None = None
    ready: list[bytes] = field(default_factory=list)
    unknown: set[bytes] = field(default_factory=set)
    stored: set[bytes] = field(default_factory=set)


@dataclass
class _Pending:
    lease: Lease
    flags: list[bool]
    ranks_left: int
    finish: Callable[[list[bool]], None]


class StoreCalls:
    """A block counts as found, fetched or saved only if that holds on all the `ranks`."""

    def __init__(self, host: HostTier, ranks: int) -> None:
        self._host, self._ranks = host, ranks
        self._progress: dict[Lease, _Progress] = {}
        self._wishes = _Wishes()
        self._numbers = itertools.count()
        self._unsent: dict[int, StoreCall] = {}
        self._pending: dict[int, _Pending] = {}

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def note_ready(self, key: bytes) -> None:
        self._wishes.ready.append(key)

    def look_up(self, lease: Lease, key: bytes) -> LookupResult:
        """Looks up a block that the host lacks, and notes whether to find or to fetch it."""
        self._wishes.lease = lease
        known = self._of(lease).known.get(key)
        if known is None:
            self._wishes.unknown.add(key)
        elif known == "stored":
            self._wishes.stored.add(key)
            return LookupResult.HIT_PENDING
        return LookupResult.MISS if known == "tried" else LookupResult.RETRY

    def end_lookup(self, waits: bool) -> None:
        """Starts the lookup's finds and fetches, which are of use only if the request waits."""
        wishes, self._wishes = self._wishes, _Wishes()
        if not waits or (lease := wishes.lease) is None:
            return
        if wishes.unknown:
            self._find(lease, self._host.in_order(lease, wishes.unknown))
        if wishes.stored:
            # The fetch must not evict the rest of its own hit.
            self._host.hold(lease, wishes.ready)
            self._fetch(lease, self._host.in_order(lease, wishes.stored))

    def was_fetched(self, lease: Lease, key: bytes) -> bool:
        return key in self._of(lease).fetched

    def save_if_due(self, lease: Lease) -> None:
        progress = self._of(lease)
        if progress.saving or len(lease.held) <= progress.offered:
            return
        keys = self._host.in_order(lease, self._host.ready(lease, lease.held))
        least = 1 if lease.ended else max(1, len(keys) * _SHARE_OF_NEW_BLOCKS)
        if len(keys) - progress.offered < least:
            return

        def finish(flags: list[bool]) -> None:
            # One that ran out of time goes on, for as long as each save gets further.
            if progress.saved < sum(flags) < len(flags):
                progress.offered = 0
            progress.saving, progress.saved = False, sum(flags)

        progress.saving, progress.offered = True, len(keys)
        self._start(lease, StoreCall("save", self._host.runs(lease, keys)), finish)

    def forget(self, lease: Lease) -> None:
        self._progress.pop(lease, None)

    def take_unsent(self) -> dict[int, StoreCall]:
        calls, self._unsent = self._unsent, {}
        return calls

    def answer(self, number: int, flags: list[bool]) -> Lease | None:
        """Takes one rank's answer to a call. Returns the call's lease once all have answered."""
        call = self._pending[number]
        call.flags = [ours and theirs for ours, theirs in zip(call.flags, flags, strict=True)]
        call.ranks_left -= 1
        if call.ranks_left:
            return None
        del self._pending[number]
        call.lease.calls -= 1
        call.finish(call.flags)
        return call.lease

    def _of(self, lease: Lease) -> _Progress:
        if lease not in self._progress:
            self._progress[lease] = _Progress()
        return self._progress[lease]

    def _find(self, lease: Lease, keys: list[bytes]) -> None:
        known = self._of(lease).known
        known.update(dict.fromkeys(keys, "asked"))

        def finish(flags: list[bool]) -> None:
            for key, found in zip(keys, flags, strict=True):
                known[key] = "stored" if found else "tried"

        runs = [Run(group, lease.named(run), []) for group, run in self._host.split(lease, keys)]
        self._start(lease, StoreCall("find", runs), finish)

    def _fetch(self, lease: Lease, keys: list[bytes]) -> None:
        progress = self._of(lease)
        progress.known.update(dict.fromkeys(keys, "tried"))
        fresh, _ = self._host.reserve(lease, keys)

        def finish(flags: list[bool]) -> None:
            arrived = list(itertools.compress(fresh, flags))
            progress.fetched.update(arrived)
            lost = [key for key, flag in zip(fresh, flags, strict=True) if not flag]
            self._host.commit(lease, arrived)
            self._host.abort(lease, lost)

        if fresh:
            self._start(lease, StoreCall("fetch", self._host.runs(lease, fresh)), finish)

    def _start(self, lease: Lease, call: StoreCall, finish: Callable[[list[bool]], None]) -> None:
        number, keys = next(self._numbers), sum(len(run.keys) for run in call.runs)
        self._unsent[number] = call
        self._pending[number] = _Pending(lease, [True] * keys, self._ranks, finish)
        lease.calls += 1
