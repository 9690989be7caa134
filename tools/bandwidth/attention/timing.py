"""Times every library on every step in one run, by the method of `kvcache bench`."""

from __future__ import annotations

import importlib
import itertools
import traceback

from ..results import Results, Timing
from ..timing import LAUNCH_BYTES, empty_results, launch_seconds
from .libraries import FORMATS, LIBRARIES
from .steps import SHAPES, Step

# An FP8 query costs under 5%, so more than this is a wrong result.
_MOST_ERROR = 0.1


def time(name: str, shape: str, steps: list[Step]) -> Timing:
    library = LIBRARIES[name]
    for step in steps:
        step.out.zero_()
    seconds = launch_seconds([library.prepare(step) for step in steps])
    error = max(step.error() for step in steps[:2])
    if not error < _MOST_ERROR:
        raise ValueError(f"its output has an error of {error:.1%}")
    version = importlib.import_module(library.package).__version__
    return Timing(shape, steps[0].layout.format, name, version, steps[0].bytes, seconds, error)


def measure() -> tuple[Results, list[str]]:
    """Prints as it goes. Also returns the names of the jobs that failed, which stop no others."""
    results, failures = empty_results(), []
    for (title, shape), format in itertools.product(SHAPES.items(), FORMATS):
        steps = [Step(format, shape, "cuda")]
        steps += [Step(format, shape, "cuda") for _ in range(LAUNCH_BYTES // steps[0].bytes or 1)]
        for name in (name for name, library in LIBRARIES.items() if format in library.formats):
            job = f"{title}, {format} by {name}"
            try:
                timing = time(name, title, steps)
            except Exception:
                traceback.print_exc()
                failures.append(job)
                continue
            results.timings.append(timing)
            print(
                f"{job:70} {timing.seconds * 1e6:7.1f} us, error {timing.different:.2%}", flush=True
            )
    return results, failures
