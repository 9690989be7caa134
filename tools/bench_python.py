"""What a Python call costs the host, and our kernels beside the same job under torch.compile."""

import statistics
import time
from collections.abc import Callable

import torch

import kvcache

DIM = 128
LAYOUT = kvcache.PageLayout("fp8", DIM)
ROWS = LAYOUT.rows_per_page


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


def device_microseconds(call: Callable[[], object]) -> float:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(4):
            call()
    samples = []
    for _ in range(15):
        start, stop = (torch.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        samples.append(start.elapsed_time(stop) / 4 * 1e3)
    return statistics.median(samples)


# PyTorch gets its planes as separate tensors, which is the easier job.
@torch.compile(fullgraph=True)
def torch_store(
    codes: torch.Tensor, scales: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor
) -> None:
    scale = rows.float().abs().amax(1).clamp(min=1e-4) / 448
    codes[slots] = (rows * (1 / scale[:, None])).to(torch.float8_e4m3fn).view(torch.uint8)
    scales[slots] = scale


@torch.compile(fullgraph=True)
def torch_dequantize(
    codes: torch.Tensor, scales: torch.Tensor, slots: torch.Tensor
) -> torch.Tensor:
    return (codes[slots].view(torch.float8_e4m3fn).float() * scales[slots, None]).bfloat16()


def main() -> None:
    torch.set_default_device("cuda")
    num_pages = 65536
    pages = torch.zeros(num_pages, LAYOUT.page_bytes, dtype=torch.uint8)
    slots = (torch.randperm(num_pages)[:, None] * ROWS + torch.arange(ROWS)).flatten()
    rows = torch.randn(len(slots), DIM, dtype=torch.bfloat16)
    codes, scales = torch.zeros(len(slots), DIM, dtype=torch.uint8), torch.zeros(len(slots))
    few_slots, few_rows, out = slots[:64], rows[:64], torch.empty_like(rows[:64])
    torch.set_default_device(None)  # While it is set, every torch call is slower.
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)

    ours, add = host_microseconds(
        [
            lambda: kvcache.store(LAYOUT, pages, few_slots, few_rows),
            lambda: torch.add(few_rows, few_rows, out=out),
        ]
    )
    print(f"host cost   store {ours:.2f} us, torch.add(out=) {add:.2f} us: {ours / add:.2f}x ")

    jobs: dict[str, list[Callable[[], object]]] = {
        "store": [
            lambda: kvcache.store(LAYOUT, pages, slots, rows),
            lambda: torch_store(codes, scales, slots, rows),
        ],
        "dequantize": [
            lambda: kvcache.dequantize(LAYOUT, pages, slots, dtype=torch.bfloat16),
            lambda: torch_dequantize(codes, scales, slots),
        ],
    }
    for name, calls in jobs.items():
        ours, compiled = map(device_microseconds, calls)
        print(f"{name:11} {len(slots)} rows: {ours:.0f} us, torch.compile {compiled:.0f} us")
    ours_decoded, theirs = (call() for call in jobs["dequantize"])
    torch.testing.assert_close(ours_decoded, theirs, rtol=0.13, atol=1e-4)


if __name__ == "__main__":
    main()
