"""Cached prefixes that outlive a process, or are shared between machines.

A **store** keeps bytes by key, in a directory, Valkey, Redis, Mooncake Store or your own
`RecordStore`. A **record** is one block or checkpoint of the prefix cache, after a header of
`RECORD_HEADER_BYTES` (96) bytes that identifies it and holds its checksum. Start from `StoreTier`,
which saves a cache's records to a store and fetches them back. docs/tiers.md is the guide.
"""

from kvcache import _core
from kvcache._core import has_valkey
from kvcache.stores._mooncake import MooncakeStore
from kvcache.stores._records import (
    RecordHeader,
    RecordOrigin,
    export_records,
    import_records,
    parse_record,
)
from kvcache.stores._store import (
    Answer,
    KeyStatus,
    RecordStore,
    StoreQueue,
    StoreRequest,
    open_store,
)
from kvcache.stores._tier import FetchProgress, StoreFetch, StoreTier

RECORD_HEADER_BYTES = _core.RECORD_HEADER_BYTES
"""The size of the header that comes before a record's payload."""

__all__ = [
    "RECORD_HEADER_BYTES",
    "Answer",
    "FetchProgress",
    "KeyStatus",
    "MooncakeStore",
    "RecordHeader",
    "RecordOrigin",
    "RecordStore",
    "StoreFetch",
    "StoreQueue",
    "StoreRequest",
    "StoreTier",
    "export_records",
    "has_valkey",
    "import_records",
    "open_store",
    "parse_record",
]
