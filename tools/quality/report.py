"""The table and the plot."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from quality.results import Summary
from quality.settings import Setting

# Each mark adds to the one before it.
_MARKS = {
    "plain": ("o", "#999999"),
    "with rotation or search": ("s", "#0072b2"),
    "calibrated as well": ("D", "#d55e00"),
}


def table(summaries: list[Summary]) -> str:
    """In Markdown, with the largest setting first."""
    lines = [
        f"Unquantized perplexity: {summaries[0].reference_perplexity:.3f}",
        "",
        "| Setting | Bits a value | Bytes a token | Perplexity | Change, % | KL, nats | Top-1, % |",
        "|---|---|---|---|---|---|---|",
    ]
    for s in sorted(summaries, key=lambda s: (-s.bits, Setting.parse(s.setting).formats, -s.kl)):
        error = "" if s.change_error is None else f" ± {100 * s.change_error:.2f}"
        lines.append(
            f"| `{s.setting}` | {s.bits:.2f} | {s.bytes_per_token:,} | {s.perplexity:.3f} "
            f"| {100 * s.change:+.2f}{error} | {s.kl:.5f} | {100 * s.top1:.1f} |"
        )
    return "\n".join(lines)


def check_plot(path: Path) -> None:
    """Finds before the measuring what would stop the plot after it."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot: needs `pip install matplotlib`")
    if path.suffix not in (".svg", ".png", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"--plot: got {path}, needs an .svg, .png or .pdf in a folder that exists")


def _kind(setting: Setting) -> str:
    return list(_MARKS)[2 if "calibrate" in setting.steps else 1 if setting.steps else 0]


def plot(summaries: list[Summary], model: str, path: Path) -> None:
    """KL against bytes. A line joins the settings of one format."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    # A logarithmic axis has no place for an exact setting.
    points = [(Setting.parse(s.setting), s.bytes_per_token, s.kl) for s in summaries if s.kl > 0]
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for formats in dict.fromkeys(setting.formats for setting, _, _ in points):
        sizes, kls = zip(*[(x, y) for s, x, y in points if s.formats == formats], strict=True)
        axes.plot(sizes, kls, color="#cccccc", linewidth=1, zorder=1)
        axes.annotate(
            formats, (sizes[0], min(kls)), (7, -3), textcoords="offset points", fontsize=9
        )
    for kind, (marker, color) in _MARKS.items():
        if own := [(x, y) for setting, x, y in points if _kind(setting) == kind]:
            sizes, kls = zip(*own, strict=True)
            axes.scatter(sizes, kls, s=22, marker=marker, color=color, label=kind, zorder=2)
    axes.set(title=model, xlabel="Bytes a token", yscale="log")
    axes.set_ylabel("KL divergence from the unquantized cache, nats")
    axes.margins(x=0.12)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    axes.legend()
    # Text stays text, and the same scores give the same file.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvcache"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
