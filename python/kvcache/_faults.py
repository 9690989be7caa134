from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

from kvcache import _arrays, _core

# A compiled graph cannot hold a record, so it holds the record's number.
RECORDS: weakref.WeakValueDictionary[int, FaultRecord] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


@dataclass(frozen=True)
class FaultCounts:
    """What operations met in data that only the device could see.

    clipped_values: those too large for a static scale. That is no fault, so `check` ignores it.
    """

    bad_indices: int
    last_bad_index: int
    non_finite_values: int
    bad_scales: int
    duplicate_slots: int
    clipped_values: int = 0


class FaultRecord:
    """Counters on a device, for the `faults` option. It must outlive any graph that reports to it.

    Its methods use the current stream of `library`, which is chosen as for a Cache.
    """

    def __init__(self, device: Any = "cpu", *, library: str | None = None) -> None:
        name, library = _arrays.place(device, library)
        self._attach(_core.Faults(name), name, library)

    @classmethod
    def _of(cls, native: _core.Faults, device: str, library: str) -> FaultRecord:
        record = cls.__new__(cls)
        record._attach(native, device, library)
        return record

    def _attach(self, native: _core.Faults, device: str, library: str) -> None:
        self._native = native
        self._library = library
        self._device = device
        self._number = next(_NUMBERS)
        RECORDS[self._number] = self

    def _stream(self) -> int:
        return _arrays.current_stream(self._library, self._device)

    def read(self) -> FaultCounts:
        """Waits for the stream, and returns the counts since the last reset."""
        return FaultCounts(**self._native.read(self._stream()))

    def check(self) -> None:
        """Waits for the stream, and raises FaultError if there is any fault."""
        self._native.check(self._stream())

    def reset(self) -> None:
        """Enqueues zeroing the counts."""
        self._native.reset(self._stream())

    def __repr__(self) -> str:
        return f"FaultRecord({self._device!r})"
