"""Times each library's jobs on a GPU, by the method of `kvcache bench`."""

from __future__ import annotations

import itertools
import statistics
import traceback
from collections.abc import Callable

import torch

import kvcache

from .jobs import LAYOUTS, OPERATIONS, Inputs, Library, check
from .results import Results, Timing

LAUNCH_BYTES = 1 << 30
_LAUNCHES = 4
_SAMPLES = 15


def _median_seconds(enqueue: Callable[[], object]) -> float:
    samples = []
    for _ in range(_SAMPLES):
        start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        enqueue()  # Keeps the device busy while the host enqueues the timed one.
        start.record()
        enqueue()
        stop.record()
        stop.synchronize()
        samples.append(start.elapsed_time(stop) / 1e3)
    return statistics.median(samples)


def _copy_bytes_per_second() -> float:
    """Plain copies on a stream: a graph's copy nodes can be slower, which would flatter all."""
    source = torch.randn(LAUNCH_BYTES // 4, device="cuda")
    to = torch.empty_like(source)
    seconds = _median_seconds(lambda: [to.copy_(source) for _ in range(_LAUNCHES)])
    return 2 * LAUNCH_BYTES * _LAUNCHES / seconds


def launch_seconds(launches: list[Callable[[], object]]) -> float:
    """The launches take turns, so that none finds its data in L2."""
    for launch in launches:
        launch()  # Compiles, which a capture must not.
    graph, count = torch.cuda.CUDAGraph(), 2 * len(launches)
    with torch.cuda.graph(graph):
        for launch in 2 * launches:
            launch()
    return _median_seconds(graph.replay) / count


def _time(library: Library, operation: str, rows: str, turns: list[Inputs]) -> Timing:
    runs = [library.jobs[operation, LAYOUTS[rows].format](inputs) for inputs in turns]
    seconds = launch_seconds([run.launch for run in runs])
    different = max(check(operation, *turn) for turn in zip(turns, runs, strict=True))
    return Timing(
        operation, rows, library.name, library.version, turns[0].bytes, seconds, different
    )


def empty_results() -> Results:
    """With the card and its copy's speed."""
    if not torch.cuda.is_available() or kvcache.cuda_device_count() == 0:
        raise ValueError("measure: needs a GPU, and both PyTorch and kvcache built with CUDA")
    torch.manual_seed(0)
    copy = _copy_bytes_per_second()
    results = Results(torch.cuda.get_device_name(), copy, [])
    print(f"{results.device}: a copy moves {copy / 1e12:.2f} TB/s")
    return results


def measure(libraries: list[Library]) -> tuple[Results, list[str]]:
    """Prints as it goes. Also returns the names of the jobs that failed, which stop no others."""
    results, failures = empty_results(), []
    copy = results.copy_bytes_per_second
    for rows, layout in LAYOUTS.items():
        turns = [Inputs(layout, LAUNCH_BYTES, "cuda") for _ in range(2)]
        for operation, library in itertools.product(OPERATIONS, libraries):
            if (operation, layout.format) not in library.jobs:
                continue
            name = f"{operation} {layout.format} by {library.name}"
            try:
                timing = _time(library, operation, rows, turns)
            except Exception:
                traceback.print_exc()
                failures.append(name)
                continue
            results.timings.append(timing)
            speed = timing.bytes_per_second
            print(f"{name:45} {speed / 1e12:.2f} TB/s, {speed / copy:.2f} of the copy", flush=True)
    return results, failures
