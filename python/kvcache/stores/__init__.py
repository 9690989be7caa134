"""Prefixes that outlive a process or are shared between machines. See docs/tiers.md."""

from kvcache._core import RECORD_HEADER_BYTES, has_valkey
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
