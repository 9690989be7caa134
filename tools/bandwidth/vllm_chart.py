"""Draws the README's chart from the table of `tools.bench_vllm speed` in docs/vllm.md.

Usage: python -m tools.bandwidth.vllm_chart <docs/vllm.md >docs/vllm.svg
"""

import re
import sys

from matplotlib.figure import Figure

from .chart import svg_of

_LABELS = {"auto": "vLLM, bf16", "fp8": "vLLM, fp8", "kvcache_nvfp4": "kvcache_nvfp4"}
_COLORS = ["#b4bcc4", "#b4bcc4", "#0b62a4"]
# The dtype, a prefill's seconds, a step's milliseconds and the tokens held.
_ROW = re.compile(r"^\| `?(\w+)[^|]*\| [\d.]+ \| ([\d.]+) \| ([\d,]+) \|", re.MULTILINE)


def plot(table: str) -> Figure:
    rows = {dtype: (step, held) for dtype, step, held in _ROW.findall(table)}
    if missing := [dtype for dtype in _LABELS if dtype not in rows]:
        raise ValueError(f"table: got no row for {missing[0]}, needs the table of `speed`")
    figure = Figure((9, 1.5), layout="constrained")
    titles = "Decode step, ms (less is better)", "Tokens that fit (more is better)"
    for column, (axes, title) in enumerate(zip(figure.subplots(1, 2), titles, strict=True)):
        figures = [rows[dtype][column] for dtype in _LABELS]
        values = [float(text.replace(",", "")) for text in figures]
        bars = axes.barh(list(_LABELS.values()), values, color=_COLORS)
        axes.bar_label(bars, figures, padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.set(xticks=[], frame_on=False)
        axes.tick_params(length=0)
    return figure


if __name__ == "__main__":
    try:
        sys.stdout.write(svg_of(lambda: plot(sys.stdin.read())))
    except ValueError as error:
        sys.exit(f"chart: {error}")
