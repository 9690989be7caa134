"""What was measured, and its JSON file."""

from __future__ import annotations

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path


def _require(names: list[object], figures: list[float]) -> None:
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"got {names}, needs strings")
    if not all(0 < figure < math.inf for figure in figures):
        raise ValueError(f"got {figures}, needs positive numbers")


@dataclass(frozen=True)
class Timing:
    """One launch. `different` says how far its output is from the right one: for stores and
    reads the share of bytes that differ, and for attention the relative error.
    """

    operation: str
    rows: str
    library: str
    version: str
    bytes: int
    seconds: float
    different: float

    def __post_init__(self) -> None:
        _require([self.operation, self.rows, self.library], [self.bytes, self.seconds])

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds


@dataclass(frozen=True)
class Results:
    device: str
    copy_bytes_per_second: float
    timings: list[Timing]

    def __post_init__(self) -> None:
        _require([self.device], [self.copy_bytes_per_second])

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @staticmethod
    def read(path: Path) -> Results:
        try:
            saved = json.loads(path.read_bytes())
            return Results(**saved | {"timings": [Timing(**t) for t in saved["timings"]]})
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path}: needs a file that `measure` wrote ({error})") from None

    @staticmethod
    def merge(parts: list[Results]) -> Results:
        """Keeps the fastest copy, which flatters nobody."""
        devices = sorted({part.device for part in parts})
        if len(devices) != 1:
            raise ValueError(f"results: got {' and '.join(devices)}, needs one card")
        timings = [timing for part in parts for timing in part.timings]
        for job, count in Counter((t.library, t.operation, t.rows) for t in timings).items():
            if count > 1:
                raise ValueError(f"results: got {count} timings of {' '.join(job)}, needs one")
        return Results(devices[0], max(part.copy_bytes_per_second for part in parts), timings)
