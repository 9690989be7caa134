"""A worker's copies between the device and the host, beside the model's steps."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kvcache.integrations.vllm._offloading.messages import HostPages
from kvcache.offload import OffloadPool

_cuda: Any = torch.cuda  # Its streams and events have no annotations.


class _HostClock:
    """Stands in for a CUDA event on the CPU, where a copy has ended when its call returns."""

    def record(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: _HostClock) -> float:
        return (end._time - self._time) * 1e3


@dataclass(frozen=True)
class Copy:
    inward: bool
    size: int  # On the host, in bytes.
    start: Any
    end: Any

    @property
    def seconds(self) -> float:
        return float(self.start.elapsed_time(self.end)) / 1e3


class Copies:
    """Each direction has a stream, and each copy comes after the steps enqueued before it."""

    def __init__(self, pool: OffloadPool, device: torch.device) -> None:
        self._pool, self._on_gpu = pool, device.type == "cuda"
        self._running: dict[int, Copy] = {}
        if self._on_gpu:  # A request waits for an onload, so that goes first.
            self._streams = [_cuda.Stream(device, priority) for priority in (0, -1)]

    def start(self, job: int, blocks: Any, host: HostPages, inward: bool) -> None:
        pool, size, first = self._pool, 0, 0
        start, end = self._event(), self._event()
        with self._on_own_stream(inward):
            start.record()
            for group, pages in host.runs:
                count = len(pages) // pool.pages_per_block[group]
                copy = pool.onload if inward else pool.offload
                copy(blocks[first : first + count], pages, group=group)
                first, size = first + count, size + count * pool.block_bytes[group]
            end.record()
        if first != len(blocks):
            raise RuntimeError(f"vLLM gave {len(blocks)} blocks for {first} keys")
        self._running[job] = Copy(inward, size, start, end)

    def precede_steps(self, jobs: Iterable[int], block: bool) -> None:
        """Makes later steps wait for these copies. With `block`, this thread waits instead."""
        for copy in (self._running[job] for job in jobs if job in self._running):
            if self._on_gpu:
                (copy.end.synchronize if block else copy.end.wait)()

    def take_finished(self) -> dict[int, Copy]:
        finished = {job: copy for job, copy in self._running.items() if copy.end.query()}
        for job in finished:
            del self._running[job]
        return finished

    def _event(self) -> Any:
        return _cuda.Event(enable_timing=True) if self._on_gpu else _HostClock()

    @contextlib.contextmanager
    def _on_own_stream(self, inward: bool) -> Iterator[None]:
        if not self._on_gpu:
            yield
            return
        stream = self._streams[inward]
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            yield
