"""The SVG: a column for each operation, a group of bars for each kind of rows."""

import io
from collections.abc import Callable, Iterable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Results, Timing

_COLORS = {"kvcache": "#0b62a4", "torch.compile": "#b4bcc4"}
_OTHER_COLOR = "#e0a458"
_TERABYTE = 1e12
# Labels stay text, and equal results give equal files.
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kvcache",
    "font.size": 9,
    "text.parse_math": False,
}


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _panel(axes: Axes, timings: list[Timing], lines: int, copy: float) -> None:
    rates = [timing.bytes_per_second / _TERABYTE for timing in timings]
    colors = [_COLORS.get(timing.library, _OTHER_COLOR) for timing in timings]
    axes.barh(range(len(timings)), rates, color=colors)
    for line, (timing, rate) in enumerate(zip(timings, rates, strict=True)):
        # A long bar holds its figure, which would otherwise cross the copy's line.
        inside = rate > copy / 2
        axes.annotate(
            f"{rate:.2f}",
            (rate, line),
            (-4 if inside else 4, 0),
            textcoords="offset points",
            ha="right" if inside else "left",
            va="center",
            color="white" if inside and timing.library == "kvcache" else "black",
        )
    axes.axvline(copy, color="#222", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(timings)), [timing.library for timing in timings])
    axes.set(xticks=[], ylim=(lines - 0.5, -0.5), frame_on=False)
    axes.tick_params(length=0)


def plot(results: Results) -> Figure:
    timings, copy = results.timings, results.copy_bytes_per_second / _TERABYTE
    if not timings:
        raise ValueError("results: got no timings, needs one or more")
    operations = _distinct(t.operation for t in timings)
    groups = {
        rows: [[t for t in timings if (t.operation, t.rows) == (o, rows)] for o in operations]
        for rows in _distinct(t.rows for t in timings)
    }
    lines = [max(map(len, panels)) for panels in groups.values()]
    figure = Figure(
        (4 * len(operations), 0.9 + 0.22 * (sum(lines) + 1.3 * len(lines))), layout="constrained"
    )
    figure.suptitle(f"Bytes read and written, in TB/s, on one {results.device}")
    grid = figure.subplots(
        len(groups), len(operations), sharex=True, squeeze=False, height_ratios=lines
    )
    for row, (rows, panels), count in zip(grid, groups.items(), lines, strict=True):
        for axes, operation, panel in zip(row, operations, panels, strict=True):
            _panel(axes, panel, count, copy)
            axes.set_title(f"{operation.capitalize()} {rows}", loc="left", fontsize=9)
    for axes in grid[-1]:
        axes.set_xticks([copy], [f"copy {copy:.2f}"])
    return figure


def svg_of(make_figure: Callable[[], Figure]) -> str:
    svg = io.StringIO()
    with matplotlib.rc_context(_STYLE):
        make_figure().savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def draw(results: Results) -> str:
    return svg_of(lambda: plot(results))
