from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass

from kvcache import _checks, _core
from kvcache._cache import Cache
from kvcache._prefix import Prompt, Tokens, fields_of
from kvcache.stores._records import RecordOrigin, checked_origin
from kvcache.stores._store import RecordStore, native_store


@dataclass(frozen=True)
class FetchProgress:
    """done: the fetch has ended, or its time is up.
    tokens: the hit that importing now would give, unless the cache has evicted since.
    more: others held so much memory that it got only a part. After the import, fetch again.
    """

    done: bool
    tokens: int
    more: bool


class StoreFetch:
    """A prompt's records on their way. It holds memory until imported, cancelled or dropped."""

    def __init__(self, native: _core.Fetch, /) -> None:
        self._native = native

    def progress(self) -> FetchProgress:
        return FetchProgress(**self._native.progress(False))

    def wait(self) -> FetchProgress:
        """Blocks until done."""
        return FetchProgress(**self._native.progress(True))

    def cancel(self) -> None:
        self._native.cancel()


class StoreTier:
    """Joins a cache to a store, or the URL of one. Use it on the thread that changes the cache.

    Only `flush` and `close` wait for the store. One that is slow, dead, full or corrupt makes no
    call fail: it shortens hits, is counted, and is reported once to the "kvcache" logger.

    After `cache.invalidate()` it drops its saves and fetches, and goes on under a random name that
    nothing else shares. To share again, make a tier whose origin names the new weights.

    fetch_bytes, save_bytes: pinned staging, in bytes or as "1GiB"; by default 256 MiB and 64 MiB.
    A fetch that does not fit overflows to pageable memory, and its import waits for the device.
    threads, max_waiting, timeout: as in StoreQueue, for fetches and again for saves.
    """

    def __init__(
        self,
        cache: Cache,
        store: RecordStore | str,
        origin: RecordOrigin,
        *,
        fetch_bytes: int | str = 0,
        save_bytes: int | str = 0,
        threads: int = 2,
        max_waiting: int = 256,
        timeout: float = 10.0,
    ) -> None:
        checked_origin(cache, origin)
        options = {
            "fetch_bytes": _checks.byte_size("fetch_bytes", fetch_bytes),
            "save_bytes": _checks.byte_size("save_bytes", save_bytes),
            "threads": threads,
            "max_waiting": max_waiting,
            "timeout": timeout,
        }
        opened = native_store(store)
        self.cache = cache
        self._name = opened.name()
        self._native = _core.Tier(cache, opened, origin, options)

    def save(self, sequence: int) -> None:
        """Starts saving what the store lacks of a sequence's published blocks and checkpoints.

        The sequence may be released at once. What has left both the device and the host tier before
        `poll` gets to it is not saved.
        """
        self._native.save(sequence)

    def poll(self) -> int:
        """Moves saves on, once a step and outside graph capture. Returns the records left."""
        return self._native.poll(self.cache._stream())

    def flush(self) -> None:
        """Polls until no record is left."""
        while self.poll():
            time.sleep(0.0001)

    def fetch(self, prompt: Prompt | Tokens) -> StoreFetch:
        """Starts fetching what the cache lacks of the longest prefix that the two can make."""
        return StoreFetch(self._native.fetch(fields_of(prompt)))

    def import_fetched(self, fetch: StoreFetch, max_tokens: int | None = None) -> int:
        """Ends a fetch, done or not, and returns the prompt's hit within `max_tokens`.

        What has arrived of those tokens goes in the prefix cache, as far as pages allow.
        """
        return self._native.import_fetched(fetch, max_tokens, self.cache._stream())

    def metrics(self) -> dict[str, int]:
        """Counters and gauges by name, such as "store_hit_tokens_total"."""
        return self._native.metrics()

    def prometheus(self, labels: Mapping[str, str | int] | None = None) -> str:
        """The metrics in Prometheus' text format, with these labels on each."""
        return self._native.prometheus(_checks.labels_of(labels))

    def close(self) -> None:
        """Abandons unfinished saves, but waits for the store's calls in progress.

        After Ctrl-C, or during a call of the tier or its store, the closing ends in the background.
        """
        self._native.close()

    def __enter__(self) -> StoreTier:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<StoreTier of {self._name}>"
