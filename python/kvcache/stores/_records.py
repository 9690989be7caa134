"""Records, which are blocks and checkpoints in a form that can leave the process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from kvcache import _arrays, _core
from kvcache._arrays import Array
from kvcache._cache import Cache
from kvcache._prefix import Entry


@dataclass(frozen=True)
class RecordOrigin:
    """The model and the rank that a record's pages belong to. Only equal origins share records.

    The adapter and the tenant's salt are not here, since each prefix key covers them.
    """

    model: str
    """A name, not empty, for the weights.

    It must also cover all else that changes a page but is not in its layout, such as global scales,
    rotations and RoPE settings.
    """
    _: KW_ONLY
    rank: int = 0
    """This process's rank, from 0 to `ranks - 1`."""
    ranks: int = 1
    """The number of ranks that each hold a part of a token's rows, as in tensor parallelism."""


@dataclass(frozen=True)
class RecordHeader:
    """What a record says of itself, as `parse_record` returns it."""

    entry: Entry
    """The block or checkpoint that the record holds."""
    rank: int
    """The `RecordOrigin.rank` that wrote the record."""
    ranks: int
    """The `RecordOrigin.ranks` of the record's writer."""
    fingerprint: int
    """The `Cache.fingerprint` of the cache that wrote the record."""
    model: bytes
    """A 16-byte digest of `RecordOrigin.model`."""
    payload_bytes: int
    """The size of the pages that follow the header."""


def parse_record(record: bytes | bytearray | memoryview) -> RecordHeader:
    """Checks the record at the start of `record`, and returns its header.

    Raises:
        ValueError: If the bytes are not a record, are cut short, or do not match their checksum.
    """
    _arrays.expect("record", record, (bytes, bytearray, memoryview), "bytes")
    fields = _core.parse_record(bytes(record))
    return RecordHeader(entry=Entry(**fields.pop("entry")), **fields)


def export_records(
    cache: Cache, origin: RecordOrigin, entries: Sequence[Entry], out: Array
) -> None:
    """Writes the entries as records, for a transport of your own.

    It waits for the current stream, since the host computes the checksums.

    Args:
        cache: The cache that has the entries.
        origin: The model and rank to name in each header.
        entries: The blocks and checkpoints to write.
        out: uint8 `[entries, at least RECORD_HEADER_BYTES + cache.payload_bytes(kind)]` on the
            host, pinned if the cache is on a GPU. Each row gets one record at its start.

    Raises:
        ValueError: If an entry is not on the device.
    """
    _core.export_records(cache, checked_origin(cache, origin), entries, out, cache._stream())


def import_records(
    cache: Cache, origin: RecordOrigin, entries: Sequence[Entry], records: Array
) -> None:
    """Checks exported records, adds them to the prefix cache, and waits for the current stream.

    Args:
        cache: The cache to add to.
        origin: The model and rank that each record must name.
        entries: The blocks and checkpoints, each after those of its prefix.
        records: A row for each entry, as `export_records` wrote it.

    Raises:
        ValueError: Unless each record is whole, and is that entry of this origin and of this
            cache's `fingerprint`. None is then added.
        OutOfPagesError: If the entries do not all fit. None is then added.
    """
    _core.import_records(cache, checked_origin(cache, origin), entries, records, cache._stream())


def checked_origin(cache: Cache, origin: RecordOrigin) -> RecordOrigin:
    """Checks the types of `cache` and `origin`, and returns `origin`."""
    _arrays.expect("cache", cache, (Cache,), "a kvcache.Cache")
    return _arrays.expect("origin", origin, (RecordOrigin,), "a RecordOrigin")
