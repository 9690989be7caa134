"""Counters for the bad input that only a running kernel can see."""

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
    """What kernels have counted in a `FaultRecord` since it was made or reset."""

    bad_indices: int
    """How many slots, positions, page ids and row indices were past the end.

    None of them touched memory.
    """
    last_bad_index: int
    """The value of one of the bad indices."""
    non_finite_values: int
    """How many values were stored as zeros for sharing a scale with a NaN or an infinity."""
    bad_scales: int
    """How many rows, or runs of channels, were zeroed because their scale was unusable."""
    duplicate_slots: int
    """How many duplicate slots the stores with `check_duplicates` found."""
    clipped_values: int = 0
    """How many values were too large for a fixed scale, and were stored as the largest code.

    Clipping costs accuracy but is not a fault, so `FaultRecord.check` ignores it.
    """


class FaultRecord:
    """Counters on a device, in which kernels report bad input without making the host wait.

    Pass a record to a kernel call as `faults`, and read it when it suits you. It must outlive any
    graph that reports to it. Its methods use the current stream of `library`.

    Args:
        device: The device of the kernels' arrays, as "cpu", "cuda", "cuda:N" or a `torch.device`.
        library: "torch", "cupy" or "numpy". The default is chosen as for a `Cache`.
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
        """Waits for the current stream, and returns the counts since the last reset."""
        return FaultCounts(**self._native.read(self._stream()))

    def check(self) -> None:
        """Waits for the current stream, and raises if any fault is counted. The counts stay.

        Raises:
            FaultError: If any count but `clipped_values` is above 0. The message describes them
                all.
        """
        self._native.check(self._stream())

    def reset(self) -> None:
        """Enqueues zeroing the counts on the current stream, and does not wait."""
        self._native.reset(self._stream())

    def __repr__(self) -> str:
        return f"FaultRecord({self._device!r})"
