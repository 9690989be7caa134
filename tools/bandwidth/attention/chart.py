"""The SVG: a panel for each step, and a bar for each library on each format."""

from matplotlib.figure import Figure

from ..chart import svg_of
from ..results import Results

_COLORS = {"kvcache": "#0b62a4", "FlashInfer": "#e0a458"}
_OTHER_COLOR = "#b4bcc4"
_COLUMNS = 2


def plot(results: Results) -> Figure:
    titles = list(dict.fromkeys(timing.operation for timing in results.timings))
    if not titles:
        raise ValueError("results: got no timings, needs one or more")
    rows = -(-len(titles) // _COLUMNS)
    figure = Figure((9, 0.4 + 1.8 * rows), layout="constrained")
    figure.suptitle(f"One layer's decode attention, in µs, on one {results.device}")
    for index, title in enumerate(titles):
        timings = [timing for timing in results.timings if timing.operation == title]
        axes = figure.add_subplot(rows, _COLUMNS, index + 1)
        bars = axes.barh(
            [f"{t.library}, {t.rows.removesuffix('_static').upper()}" for t in timings],
            [timing.seconds * 1e6 for timing in timings],
            color=[_COLORS.get(timing.library, _OTHER_COLOR) for timing in timings],
        )
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set_title(title, loc="left", fontsize=9)
        axes.invert_yaxis()
        axes.margins(x=0.12, y=0.02)
        axes.set(xticks=[], frame_on=False)
        axes.tick_params(length=0)
    return figure


def draw(results: Results) -> str:
    return svg_of(lambda: plot(results))
