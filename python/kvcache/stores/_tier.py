"""The tier that saves a cache's prefixes to a store, and fetches them back."""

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
    """How far a `StoreFetch` has got."""

    done: bool
    """Whether the fetch has ended or timed out."""
    tokens: int
    """The prefix hit that an import would give at once, unless the cache has evicted since."""
    more: bool
    """Whether other fetches held so much memory that this one got only a part of the prefix.

    If so, import it, and fetch again to continue from there.
    """


class StoreFetch:
    """A prompt's records on their way from a store, as `StoreTier.fetch` returns them.

    It holds host memory until it is imported, cancelled or dropped. Any thread may query it.
    """

    def __init__(self, native: _core.Fetch, /) -> None:
        self._native = native

    def progress(self) -> FetchProgress:
        """Returns how far the fetch has got, without blocking."""
        return FetchProgress(**self._native.progress(False))

    def wait(self) -> FetchProgress:
        """Blocks until the fetch has ended or timed out, and returns its progress."""
        return FetchProgress(**self._native.progress(True))

    def cancel(self) -> None:
        """Stops the fetch, and gives up its memory and what has arrived. It cannot be imported."""
        self._native.cancel()


class StoreTier:
    """Saves a cache's prefixes to a store, and fetches them back, on background threads.

    When a request arrives, call `fetch`. Call `import_fetched` when the fetch is done, and then add
    the sequence. Call `save` after its prefill and again before its release, and `poll` once a
    step. Use the tier on the thread that changes the cache, outside graph capture. As a context
    manager, it closes on exit.

    Only `flush` and `close` wait for the store. A store that is slow, dead, full or corrupt makes
    no call fail. It shortens hits, is counted in `metrics`, and each kind of trouble is reported
    once to the "kvcache" logger.

    After `Cache.invalidate`, the tier drops its saves and fetches, and continues under a random
    name that nothing else shares. To share again, make a tier whose origin names the new weights.

    Args:
        cache: The cache whose prefixes are saved and fetched.
        store: A `RecordStore`, or a URL for `open_store`.
        origin: The model and rank that the records belong to.
        fetch_bytes: The pinned staging memory for fetches, in bytes or as a size such as "1GiB".
            With 0 it is 256 MiB, or more if the records need it. A fetch that does not fit
            overflows to pageable memory, and its import then waits for the device.
        save_bytes: The pinned staging memory for saves, in the same forms. With 0 it is 64 MiB, or
            more if the records need it.
        threads: The number of threads for fetches, and again for saves.
        max_waiting: How many fetches, and how many saves, may wait for a thread. Further ones are
            dropped.
        timeout: The seconds allowed for a whole fetch, and for each of a save's calls to the store.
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
        """The `Cache` that the tier serves."""
        self._name = opened.name()
        self._native = _core.Tier(cache, opened, origin, options)

    def save(self, sequence: int) -> None:
        """Starts saving a sequence's published blocks and checkpoints that the store lacks.

        `poll` carries the save out, and the sequence may be released at once. An entry that has
        left both the device and the host tier before `poll` gets to it is not saved.
        """
        self._native.save(sequence)

    def poll(self) -> int:
        """Advances the saves without blocking. Call it once a step, outside graph capture.

        It enqueues copies of pages on the current stream, hands the finished copies to the store,
        and logs any trouble.

        Returns:
            The number of records that are still to be saved.
        """
        return self._native.poll(self.cache._stream())

    def flush(self) -> None:
        """Blocks, and calls `poll`, until no record is left to save."""
        while self.poll():
            time.sleep(0.0001)

    def fetch(self, prompt: Prompt | Tokens) -> StoreFetch:
        """Starts fetching a prompt's longest prefix that the cache and the store have together.

        Only the records that the cache lacks are fetched. Pass the result to `import_fetched`.

        Args:
            prompt: A `Prompt`, or token ids as a list or a CPU array.
        """
        return StoreFetch(self._native.fetch(fields_of(prompt)))

    def import_fetched(self, fetch: StoreFetch, max_tokens: int | None = None) -> int:
        """Ends a fetch, done or not, and puts what has arrived in the prefix cache.

        As much is imported as free pages allow, by copies on the current stream. The prefix can be
        evicted like any other, so add its sequence next.

        Args:
            fetch: The result of this tier's `fetch`.
            max_tokens: The most tokens to import, such as the least that any tensor-parallel rank
                has fetched. By default there is no limit.

        Returns:
            The length of the prompt's prefix hit, within `max_tokens`.

        Raises:
            ValueError: If the fetch is another tier's, or was already imported or cancelled.
        """
        return self._native.import_fetched(fetch, max_tokens, self.cache._stream())

    def metrics(self) -> dict[str, int]:
        """Returns the tier's counters and gauges by name, such as "store_hit_tokens_total"."""
        return self._native.metrics()

    def prometheus(self, labels: Mapping[str, str | int] | None = None) -> str:
        """Returns the metrics in Prometheus' text format, with `labels` on every sample."""
        return self._native.prometheus(_checks.labels_of(labels))

    def close(self) -> None:
        """Abandons unfinished saves, and waits for the store's calls that are in progress.

        Call `flush` first to finish the saves. After Ctrl-C, or during a call of the tier or its
        store, the closing finishes in the background. Later calls raise `ValueError`.
        """
        self._native.close()

    def __enter__(self) -> StoreTier:
        """Returns the tier."""
        return self

    def __exit__(self, *exception: object) -> None:
        """Calls `close`."""
        self.close()

    def __repr__(self) -> str:
        return f"<StoreTier of {self._name}>"
