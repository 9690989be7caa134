"""A host tier, and a store behind it, for pages that an engine owns. See docs/offloading.md."""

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
_STATES: tuple[_BlockState, ...] = ("absent", "pending", "ready")


@dataclass(frozen=True)
class Reservation:
    """held: how many of the keys, from the first.
    fresh: the indices of those that the caller must write, and then commit or abort.
    """

    held: int
    fresh: list[int]


class OffloadIndex:
    """Says which host pages hold an engine's blocks, and chooses which to evict.

    It knows ids and no bytes, so a scheduler's one index serves the pool of every rank. A key is 1
    to 1,024 bytes that cover all that a block's contents depend on, its group too.

    A block that is held keeps its pages. Hold a request's blocks until it has ended and its copies
    have too, and release them in one call. A call that fails changes nothing.

    num_pages, pages_per_block: an OffloadPool's.
    eviction: "adaptive" or "lru".
    """

    def __init__(
        self, num_pages: int, pages_per_block: Sequence[int] = (1,), *, eviction: str = "adaptive"
    ) -> None:
        self._native = _core.OffloadIndex(num_pages, pages_per_block, eviction)

    def find(self, key: bytes) -> _BlockState:
        """A pending block's writer has yet to commit or abort. It does not count as a use."""
        return _STATES[self._native.find(key)]

    def hold(self, keys: Sequence[bytes]) -> int:
        """Holds each key up to the first that is not ready, and returns how many that is."""
        return self._native.hold(keys)

    def reserve(
        self, keys: Sequence[bytes], *, group: int = 0, parent: bytes | None = None
    ) -> Reservation:
        """Holds each key up to the first for which there is no room.

        Those that are absent get pages, from blocks that nothing holds if need be, and become
        pending. `parent` is the key before the first, if there is one.
        """
        return Reservation(**self._native.reserve(group, keys, b"" if parent is None else parent))

    def pages_of(self, keys: Sequence[bytes]) -> list[int]:
        """Each key's pages in turn. The keys must be held."""
        return self._native.pages_of(keys)

    def commit(self, keys: Sequence[bytes]) -> None:
        """Pending blocks become ready, and stay held."""
        self._native.commit(keys)

    def abort(self, keys: Sequence[bytes]) -> None:
        """Pending blocks become absent, and stay held."""
        self._native.abort(keys)

    def release(self, keys: Sequence[bytes]) -> None:
        """Ends one hold of each key. Of those that nothing then holds, the last go first."""
        self._native.release(keys)

    def drop_cached(self) -> None:
        """Forgets every block that nothing holds."""
        self._native.drop_cached()

    def metrics(self) -> dict[str, int]:
        """Counters and gauges by name, such as "offload_cached_pages"."""
        return self._native.metrics()

    def prometheus(self, labels: Mapping[str, str | int] | None = None) -> str:
        """The metrics in Prometheus' text format, with these labels on each."""
        return self._native.prometheus(_checks.labels_of(labels))


@dataclass(frozen=True, eq=False)
class EngineLayer:
    """One of the engine's tensors: a layer, or its keys or its values alone.

    pages: uint8 [blocks, bytes]. Its address, its stride and `bytes` are multiples of 16.
    layout: what those bytes are, if they may be compressed. With none they are kept exact.
    """

    pages: Array
    layout: PageLayout | None = None


class OffloadJob:
    """A pool's call of its store, in the background. Dropping it cancels the rest."""

    def __init__(self, native: _core.OffloadJob, /) -> None:
        self._native = native

    def done(self) -> bool:
        """True once it has ended or its time is up. It then touches no page."""
        return self._native.done()

    def wait(self) -> list[bool]:
        """Blocks until done. For each key, whether it was found, fetched or saved in time."""
        return list(map(bool, self._native.wait()))


class OffloadPool:
    """The bytes of one rank's host tier. It moves blocks between the engine, the host and a store.

    In each call, `pages` has `pages_per_block[group]` host pages for each block or key in turn. A
    store that is slow, dead, full or corrupt makes no call fail: it clears a job's flags, is
    counted, and is reported once to the "kvcache" logger.

    groups: for each block table, the layers that share it.
    size: of host memory, in bytes or as "64GiB". It is pinned if the layers are on a GPU.
    compress: "nvfp4", "nvfp4_refined" or "fp8", for each layer with a layout. Hits are then lossy.
    store, origin: a store or its URL, and whose records these are.
    threads, max_waiting, timeout: as in StoreQueue, for each of finds, fetches and saves.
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
        self.page_bytes: int = shape["page_bytes"]
        self.pages_per_block: tuple[int, ...] = tuple(shape["pages_per_block"])
        self.block_bytes: tuple[int, ...] = tuple(shape["block_bytes"])

    def offload(self, blocks: Integers, pages: Integers, *, group: int = 0) -> None:
        """Copies the engine's blocks to host pages, on the current stream."""
        self._native.offload(group, _ids("blocks", blocks), _ids("pages", pages), self._stream())

    def onload(self, blocks: Integers, pages: Integers, *, group: int = 0) -> None:
        """Copies host pages to the engine's blocks, on the current stream."""
        self._native.onload(group, _ids("blocks", blocks), _ids("pages", pages), self._stream())

    def find(self, keys: Sequence[bytes], *, group: int = 0) -> OffloadJob:
        """Asks which of these the store has. While it does not answer, none is found, at once."""
        return OffloadJob(self._native.find(group, keys))

    def fetch(self, keys: Sequence[bytes], pages: Integers, *, group: int = 0) -> OffloadJob:
        """Gets and checks the blocks into host pages, up to the first that is missing or bad."""
        return OffloadJob(self._native.fetch(group, keys, _ids("pages", pages)))

    def save(self, keys: Sequence[bytes], pages: Integers, *, group: int = 0) -> OffloadJob:
        """Puts those that the store lacks, from host pages whose offload has finished.

        Give it a whole prefix: its start is then the last that a full store forgets.
        """
        return OffloadJob(self._native.save(group, keys, _ids("pages", pages)))

    def metrics(self) -> dict[str, int]:
        """Counters by name, such as "offload_lossy_onloaded_blocks_total"."""
        return self._native.metrics()

    def prometheus(self, labels: Mapping[str, str | int] | None = None) -> str:
        """The metrics in Prometheus' text format, with these labels on each."""
        return self._native.prometheus(_checks.labels_of(labels))

    def close(self) -> None:
        """Cancels its jobs, but waits for the store's calls in progress and for the device."""
        self._native.close()

    def __enter__(self) -> OffloadPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<OffloadPool of {self.num_pages} pages of {self.page_bytes} bytes>"

    def _stream(self) -> int:
        return _arrays.current_stream(self._library, self._device)


def _ids(name: str, values: Integers) -> bytes:
    return bytes_of(name, values, "int32")
