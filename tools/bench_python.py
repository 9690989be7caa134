"""What a Python call costs the host, beside one of PyTorch's own."""

import statistics
import time
from collections.abc import Callable

import torch

import kvcache

LAYOUT = kvcache.PageLayout("fp8", 128)


def host_microseconds(calls: list[Callable[[], object]]) -> list[float]:
    """Bursts are short enough never to fill the launch queue, and the calls take turns."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(200):
        for call, own in zip(calls, samples, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(100):
                call()
            own.append((time.perf_counter() - start) / 100 * 1e6)
    return [statistics.median(own) for own in samples]


def main() -> None:
    pages = torch.zeros(1, LAYOUT.page_bytes, dtype=torch.uint8, device="cuda")
    slots = torch.arange(LAYOUT.rows_per_page, device="cuda")
    rows = torch.randn(len(slots), LAYOUT.dim, dtype=torch.bfloat16, device="cuda")
    out = torch.empty_like(rows)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)

    ours, add = host_microseconds(
        [lambda: kvcache.store(LAYOUT, pages, slots, rows), lambda: torch.add(rows, rows, out=out)]
    )
    print(f"host cost: store {ours:.2f} us, torch.add(out=) {add:.2f} us, {ours / add:.2f}x")


if __name__ == "__main__":
    main()
