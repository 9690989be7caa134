"""Prefixes that outlive a process or are shared between machines. See docs/stores.md."""

from kvcache.stores._mooncake import MooncakeStore
from kvcache.stores._native import has_valkey
from kvcache.stores._store import (
    Answer,
    KeyStatus,
    RecordStore,
    StoreQueue,
    StoreRequest,
    open_store,
)

__all__ = [
    "Answer",
    "KeyStatus",
    "MooncakeStore",
    "RecordStore",
    "StoreQueue",
    "StoreRequest",
    "has_valkey",
    "open_store",
]
