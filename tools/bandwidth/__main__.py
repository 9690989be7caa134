"""Times bulk stores and dequantizes beside torch.compile and a plain copy, and draws the chart."""

from pathlib import Path

from . import chart, command


def measure(output: Path) -> None:
    # These import PyTorch, which takes seconds and which drawing does without.
    from . import jobs, pytorch, timing

    results, failures = timing.measure([jobs.KVCACHE, pytorch.compiled()])
    results.write(output)
    if failures:
        raise ValueError(f"{output} lacks what failed: {', '.join(failures)}")


if __name__ == "__main__":
    needs = "needs a GPU with FP8, and 16 GB of its memory"
    command.run("bandwidth", __doc__, needs, measure, chart.draw)
