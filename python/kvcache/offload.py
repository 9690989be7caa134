"""A host tier, and a store behind it, for an engine that owns its pages.

Here a **block** is one of the engine's own, as in vLLM, and a **page** is a unit of host memory.
The scheduler has one `OffloadIndex`, which says which host pages hold each block. Each rank has an
`OffloadPool`, which owns the host memory and copies the bytes. docs/offloading.md is the guide.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from kvcache import _arrays, _checks, _core
from kvcache._arrays import Array
from kvcache._integers import Integers, bytes_of
from kvcache._layout import PageLayout
from kvcache.stores._records import RecordOrigin
from kvcache.stores._store import RecordStore, native_store

__all__ = ["EngineLayer", "OffloadIndex", "OffloadJob", "OffloadPool", "Reservation"]

_BlockState = Literal["absent", "pending", "ready"]
"""Whether an `OffloadIndex` lacks a block, has it yet to be written, or can serve it."""
_STATES: tuple[_BlockState, ...] = ("absent", "pending", "ready")


@dataclass(frozen=True)
class Reservation:
    """The result of `OffloadIndex.reserve`."""

    held: int
    """How many of the keys, counted from the first, the call has held."""
    fresh: list[int]
    """The indices of the keys that got new pages. Write each, and then commit or abort it."""


class OffloadIndex:
    """Records which host pages hold an engine's blocks, and chooses which blocks to evict.

    It knows page ids and no bytes, so a scheduler's one index serves the `OffloadPool` of every
    rank. A block's key is any 1 to 1,024 bytes. It must cover all that the block's contents depend
    on: the tokens up to its end, the adapter, the salt, the media and the group. Give keys in the
    order of their prefix.

    A hold is a reference that keeps a block's pages from eviction. Hold a request's blocks until
    the request and its copies have ended, and then release them in one call, so that the eviction
    policy sees whole prefixes. One thread at a time may use the index, and a call that raises has
    changed nothing.

    Args:
        num_pages: The pool's `OffloadPool.num_pages`.
        pages_per_block: The pool's `OffloadPool.pages_per_block`.
        eviction: "adaptive" or "lru", as in `kvcache.PageAllocator`.
    """

    def __init__(
        self, num_pages: int, pages_per_block: Sequence[int] = (1,), *, eviction: str = "adaptive"
    ) -> None:
        self._native = _core.OffloadIndex(num_pages, pages_per_block, eviction)

    def find(self, key: bytes) -> _BlockState:
        """Returns whether a block is "absent", "pending" or "ready". It does not count as a use.

        A pending block has pages, but its writer has yet to `commit` or `abort`.
        """
        return _STATES[self._native.find(key)]

    def hold(self, keys: Sequence[bytes]) -> int:
        """Holds each key up to the first that is not ready, and returns how many it held."""
        return self._native.hold(keys)

    def reserve(
        self, keys: Sequence[bytes], *, group: int = 0, parent: bytes | None = None
    ) -> Reservation:
        """Holds each key up to the first for which there is no room, and gives new blocks pages.

        An absent block becomes pending. If no page is free, blocks that nothing holds are evicted.

        Args:
            keys: The blocks' keys, each once.
            group: The index of the blocks' group in the pool.
            parent: The key of the block before the first of `keys`, if there is one.
        """
        return Reservation(**self._native.reserve(group, keys, b"" if parent is None else parent))

    def pages_of(self, keys: Sequence[bytes]) -> list[int]:
        """Returns the host pages of each key in turn, as the calls of an `OffloadPool` take them.

        Raises:
            ValueError: If a key is not held.
        """
        return self._native.pages_of(keys)

    def commit(self, keys: Sequence[bytes]) -> None:
        """Marks pending blocks as ready, once their bytes are written. They stay held.

        Raises:
            ValueError: If a block is not pending.
        """
        self._native.commit(keys)

    def abort(self, keys: Sequence[bytes]) -> None:
        """Marks pending blocks as absent, since their bytes never came. They stay held.

        Raises:
            ValueError: If a block is not pending.
        """
        self._native.abort(keys)

    def release(self, keys: Sequence[bytes]) -> None:
        """Ends one hold of each key.

        Of the blocks that nothing then holds, later ones are evicted first, and any that is not
        ready is forgotten.

        Raises:
            ValueError: If a key is not held.
        """
        self._native.release(keys)

    def drop_cached(self) -> None:
        """Forgets every block that nothing holds."""
        self._native.drop_cached()

    def metrics(self) -> dict[str, int]:
        """Returns the index's counters and gauges by name, such as "offload_cached_pages"."""
        return self._native.metrics()

    def prometheus(self, labels: Mapping[str, str | int] | None = None) -> str:
        """Returns the metrics in Prometheus' text format, with `labels` on every sample."""
        return self._native.prometheus(_checks.labels_of(labels))


@dataclass(frozen=True, eq=False)
class EngineLayer:
    """One of the engine's cache tensors, which is a layer, or its keys or its values alone."""

    pages: Array
    """The tensor as uint8 `[blocks, bytes]`. Its address, stride and width are multiples of 16."""
    layout: PageLayout | None = None
    """The layout of a block's bytes, if the pool may compress them. With None they stay exact.

    The format is `bf16`, `fp16`, `fp32`, `fp8`, `fp8_pow2` or `fp8_static`. `dim` is a multiple of
    16 up to 256, and `heads * rows_per_page` is a multiple of 16. Each row is compressed alone, so
    keys and values that lie side by side can count as twice the heads.
    """


class OffloadJob:
    """A find, fetch or save that an `OffloadPool` runs on its store, in the background.

    Keep the job until it is done, since dropping it cancels the rest. Any thread may query it.
    """

    def __init__(self, native: _core.OffloadJob, /) -> None:
        self._native = native

    def done(self) -> bool:
        """Returns whether the job has ended or timed out. A job that is done touches no page."""
        return self._native.done()

    def wait(self) -> list[bool]:
        """Blocks until `done`. Returns whether each key was found, fetched or saved in time."""
        return list(map(bool, self._native.wait()))


class OffloadPool:
    """One rank's host memory, which moves blocks to and from the engine's pages and a store.

    In each call, `pages` lists `pages_per_block[group]` host pages for each block or key in turn,
    as `OffloadIndex.pages_of` returns them. Ids are lists of ints or integer arrays on the CPU. One
    thread at a time may use the pool. As a context manager, it closes on exit.

    A store that is slow, dead, full or corrupt makes no call fail. It makes a job's results False,
    is counted in `metrics`, and each kind of trouble is reported once to the "kvcache" logger.

    Args:
        groups: For each of the engine's block tables, the layers that share it. All are on one
            device.
        size: The host memory, in bytes or as a size such as "64GiB". It is pinned if the layers are
            on a GPU.
        compress: "nvfp4", "nvfp4_refined" or "fp8", the host's format for each layer that has a
            layout. Hits are then lossy. By default all bytes are kept exact.
        store: A `kvcache.stores.RecordStore` or its URL. Without one, `find`, `fetch` and `save`
            raise `ValueError`.
        origin: The model and rank that the records belong to. A store needs it.
        threads: The number of threads for each of finds, fetches and saves.
        max_waiting: How many jobs of each of those kinds may wait for a thread.
        timeout: The seconds from a job's start after which it times out.
    """

    def __init__(
        self,
        groups: Sequence[Sequence[EngineLayer]],
        size: int | str,
        *,
        compress: str | None = None,
        store: RecordStore | str | None = None,
        origin: RecordOrigin | None = None,
        threads: int = 2,
        max_waiting: int = 256,
        timeout: float = 10.0,
    ) -> None:
        needed = "a list of lists of EngineLayer"
        layers = [
            [
                _arrays.expect("groups", layer, (EngineLayer,), needed)
                for layer in _arrays.expect("groups", group, (list, tuple), needed)
            ]
            for group in _arrays.expect("groups", groups, (list, tuple), needed)
        ]
        if store is not None:
            _arrays.expect("origin", origin, (RecordOrigin,), "a RecordOrigin with a store")
        options = {
            "bytes": _checks.byte_size("size", size),
            "compress": compress,
            "store": None if store is None else native_store(store),
            "origin": origin,
            "threads": threads,
            "max_waiting": max_waiting,
            "timeout": timeout,
        }
        self._native = _core.OffloadPool(layers, options)
        self._library = _arrays.library_of(layers[0][0].pages)
        self._device = _core.device_of(layers[0][0].pages)
        shape = self._native.shape()
        self.num_pages: int = shape["num_pages"]
        """The number of host pages."""
        self.page_bytes: int = shape["page_bytes"]
        """The size of one host page."""
        self.pages_per_block: tuple[int, ...] = tuple(shape["pages_per_block"])
        """For each group, how many host pages one block takes."""
        self.block_bytes: tuple[int, ...] = tuple(shape["block_bytes"])
        """For each group, the size of one block on the host, after any compression."""

    def offload(self, blocks: Integers, pages: Integers, *, group: int = 0) -> None:
        """Enqueues copying the engine's blocks to host pages, on the current stream.

        Layers are compressed on the way if the pool has `compress`. No page may appear twice.
        """
        self._native.offload(group, _ids("blocks", blocks), _ids("pages", pages), self._stream())

    def onload(self, blocks: Integers, pages: Integers, *, group: int = 0) -> None:
        """Enqueues copying host pages to the engine's blocks, on the current stream.

        Compressed layers are restored to the engine's format. No block may appear twice.
        """
        self._native.onload(group, _ids("blocks", blocks), _ids("pages", pages), self._stream())

    def find(self, keys: Sequence[bytes], *, group: int = 0) -> OffloadJob:
        """Starts asking the store which of these blocks it has.

        While the store does not answer, the job is done at once and finds none.
        """
        return OffloadJob(self._native.find(group, keys))

    def fetch(self, keys: Sequence[bytes], pages: Integers, *, group: int = 0) -> OffloadJob:
        """Starts getting blocks from the store into host pages, and checks each.

        The job stops at the first block that is missing or bad. The pages of that block and of
        later ones stay as they were.
        """
        return OffloadJob(self._native.fetch(group, keys, _ids("pages", pages)))

    def save(self, keys: Sequence[bytes], pages: Integers, *, group: int = 0) -> OffloadJob:
        """Starts putting the blocks that the store lacks, from pages whose `offload` has finished.

        Pass a whole prefix, so that its start is the last part that a full store evicts.
        """
        return OffloadJob(self._native.save(group, keys, _ids("pages", pages)))

    def metrics(self) -> dict[str, int]:
        """Returns the pool's counters by name, such as "offload_lossy_onloaded_blocks_total"."""
        return self._native.metrics()

    def prometheus(self, labels: Mapping[str, str | int] | None = None) -> str:
        """Returns the metrics in Prometheus' text format, with `labels` on every sample."""
        return self._native.prometheus(_checks.labels_of(labels))

    def close(self) -> None:
        """Cancels the jobs, and waits for the store's calls in progress and for the device."""
        self._native.close()

    def __enter__(self) -> OffloadPool:
        """Returns the pool."""
        return self

    def __exit__(self, *exception: object) -> None:
        """Calls `close`."""
        self.close()

    def __repr__(self) -> str:
        return f"<OffloadPool of {self.num_pages} pages of {self.page_bytes} bytes>"

    def _stream(self) -> int:
        return _arrays.current_stream(self._library, self._device)


def _ids(name: str, values: Integers) -> bytes:
    return bytes_of(name, values, "int32")
