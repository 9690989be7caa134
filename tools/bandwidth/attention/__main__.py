"""Times decode attention beside FlashInfer and FlashAttention 3, and draws the chart."""

from pathlib import Path

from .. import command
from . import chart


def measure(output: Path) -> None:
    # It imports PyTorch, which takes seconds and which drawing does without.
    from . import timing

    results, failures = timing.measure()
    results.write(output)
    if failures:
        raise ValueError(f"{output} lacks what failed: {', '.join(failures)}")


if __name__ == "__main__":
    needs = "needs a Hopper GPU, and the packages flashinfer-python and vllm"
    command.run("bandwidth.attention", __doc__, needs, measure, chart.draw)
