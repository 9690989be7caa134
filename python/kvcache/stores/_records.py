from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from kvcache import _arrays, _core
from kvcache._arrays import Array
from kvcache._cache import Cache
from kvcache._prefix import Entry


@dataclass(frozen=True)
class RecordOrigin:
    """Whose pages these are. The adapter and the tenant's salt are in each prefix key.

    model: names the weights, and all else that changes a page but is not in its layout: global
    scales, rotations, RoPE settings.
    rank: among the `ranks` that each hold a part of a token's rows.
    """

    model: str
    _: KW_ONLY
    rank: int = 0
    ranks: int = 1


@dataclass(frozen=True)
class RecordHeader:
    """`model` is a digest of the origin's."""

    entry: Entry
    rank: int
    ranks: int
    fingerprint: int
    model: bytes
    payload_bytes: int


def parse_record(record: bytes | bytearray | memoryview) -> RecordHeader:
    """The header of the record that starts these bytes. ValueError if it is cut or corrupt."""
    _arrays.expect("record", record, (bytes, bytearray, memoryview), "bytes")
    fields = _core.parse_record(bytes(record))
    return RecordHeader(entry=Entry(**fields.pop("entry")), **fields)


def export_records(
    cache: Cache, origin: RecordOrigin, entries: Sequence[Entry], out: Array
) -> None:
    """Starts each row of `out` with an entry's record, and waits for the current stream.

    out: uint8 [entries, at least RECORD_HEADER_BYTES + payload_bytes] on the host, pinned if the
    cache is on a GPU.
    """
    _core.export_records(cache, checked_origin(cache, origin), entries, out, cache._stream())


def import_records(
    cache: Cache, origin: RecordOrigin, entries: Sequence[Entry], records: Array
) -> None:
    """Adds exported records to the prefix cache, prefixes first, and waits for the current stream.

    It adds none unless each is whole, and is that entry of this origin and layout.
    """
    _core.import_records(cache, checked_origin(cache, origin), entries, records, cache._stream())


def checked_origin(cache: Cache, origin: RecordOrigin) -> RecordOrigin:
    """Returns `origin`, once both are of the right type."""
    _arrays.expect("cache", cache, (Cache,), "a kvcache.Cache")
    return _arrays.expect("origin", origin, (RecordOrigin,), "a RecordOrigin")
