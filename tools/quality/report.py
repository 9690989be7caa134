"""The table and the plot."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from quality.results import Summary
from quality.settings import Setting

_MARKERS = {
    "plain": "o",
    "rotate": "^",
    "search": "v",
    "rotate+search": "s",
    "calibrated": "*",
    "exact rows": "D",
}


def table(summaries: list[Summary]) -> str:
    """In Markdown, with the largest setting first."""
    columns = ["Setting", "Bits a value", "Bytes a token", "Perplexity", "Change, %", "KL, nats"]
    columns.append("Top-1, %")
    lines = [f"Unquantized perplexity: {summaries[0].reference_perplexity:.3f}"]
    if summaries[0].reference_recalled is not None:
        lines.append(f"Unquantized recall: {100 * summaries[0].reference_recalled:.1f}%")
        columns.append("Recalled, %")
    lines += ["", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    for s in sorted(summaries, key=lambda s: (-s.bits, Setting.parse(s.setting).formats, -s.kl)):
        error = "" if s.change_error is None else f" ± {100 * s.change_error:.2f}"
        lines.append(
            f"| `{s.setting}` | {s.bits:.2f} | {s.bytes_per_token:,} | {s.perplexity:.3f} "
            f"| {100 * s.change:+.2f}{error} | {s.kl:.5f} | {100 * s.top1:.1f} |"
            + ("" if s.recalled is None else f" {100 * s.recalled:.1f} |")
        )
    return "\n".join(lines)


def check_plot(path: Path) -> None:
    """Finds before the measuring what would stop the plot after it."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot: needs `pip install matplotlib`")
    if path.suffix not in (".svg", ".png", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"--plot: got {path}, needs an .svg, .png or .pdf in a folder that exists")


def _kind(setting: Setting) -> str:
    if setting.first or setting.recent:
        return "exact rows"
    steps = "+".join(setting.steps).replace("quick", "search")
    return "calibrated" if setting.is_calibrated else steps or "plain"


def plot(summaries: list[Summary], model: str, path: Path) -> None:
    """KL against bytes, with a colour for each format and a marker for its steps."""
    import matplotlib as mpl
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    # Unquantized settings would squeeze the rest into a corner.
    shown = sorted((s for s in summaries if s.bits < 16), key=lambda s: -s.bits) or summaries
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    colors: dict[str, str] = {}
    for summary in shown:
        setting = Setting.parse(summary.setting)
        color = colors.setdefault(setting.formats, f"C{len(colors)}")
        marker = _MARKERS[_kind(setting)]
        size = 12 if marker == "*" else 7
        axes.plot(summary.bytes_per_token, summary.kl, marker, color=color, ms=size, alpha=0.8)
    axes.set(title=model, xlabel="Bytes a token", yscale="log")
    axes.set_ylabel("KL divergence from the unquantized cache, nats")
    axes.grid(which="both", color="#eeeeee")
    formats = [Patch(color=color, label=name) for name, color in colors.items()]
    steps = [Line2D([], [], c="k", ls="", marker=m, label=kind) for kind, m in _MARKERS.items()]
    figure.legend(handles=formats, loc="outside right upper", frameon=False)
    axes.legend(handles=steps, loc="upper right")
    # Text stays text, and the same scores give the same file.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvcache"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
