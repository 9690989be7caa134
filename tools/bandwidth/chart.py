"""The SVG: a column for each operation, a group of bars for each kind of rows."""

from collections.abc import Iterable
from html import escape

from .results import Results, Timing

_COLORS = {"kvcache": "#0b62a4", "torch.compile": "#b4bcc4"}
_OTHER_COLOR = "#e0a458"

# In pixels.
_MARGIN = 16
_COLUMN = 380
_LABELS = 92
_LONGEST_BAR = 250
_LINE = 18
_GAP = 8
_TOP = 68


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}'.rstrip() + f">{escape(words)}</text>"


def _bar(timing: Timing, x: float, y: float, length: float) -> list[str]:
    color = _COLORS.get(timing.library, _OTHER_COLOR)
    figure = f"{timing.bytes_per_second / 1e12:.2f}"
    # A long bar holds its figure, which would otherwise cross the copy's line.
    inside = 'text-anchor="end"' + (' fill="white"' if timing.library == "kvcache" else "")
    return [
        _text(x - 6, y, timing.library, 'text-anchor="end"'),
        f'<rect x="{x:.0f}" y="{y - 12:.0f}" width="{length:.1f}" height="15" fill="{color}"/>',
        _text(x + length - 6, y, figure, inside)
        if length > _LONGEST_BAR / 2
        else _text(x + length + 4, y, figure),
    ]


def draw(results: Results) -> str:
    timings, copy = results.timings, results.copy_bytes_per_second
    if not timings:
        raise ValueError("results: got no timings, needs one or more")
    operations = _distinct(t.operation for t in timings)
    starts = {name: _MARGIN + i * _COLUMN + _LABELS for i, name in enumerate(operations)}
    scale = _LONGEST_BAR / max(copy, *(t.bytes_per_second for t in timings))

    title = f"Bytes read and written, in TB/s, on one {results.device}"
    parts = [_text(_MARGIN, 24, title, 'font-size="14"')]
    y = _TOP
    for rows in _distinct(t.rows for t in timings):
        groups = [[t for t in timings if (t.operation, t.rows) == (o, rows)] for o in operations]
        for x, group in zip(starts.values(), groups, strict=True):
            parts.append(_text(x, y, rows, 'fill="#57606a"'))
            for line, timing in enumerate(group, 1):
                parts += _bar(timing, x, y + line * _LINE, timing.bytes_per_second * scale)
        y += (1 + max(map(len, groups))) * _LINE + _GAP
    bottom = y - _LINE
    for operation, x in starts.items():
        ceiling = x + copy * scale
        parts += [
            _text(x, _TOP - _LINE, operation.capitalize(), 'font-size="14" font-weight="bold"'),
            _text(ceiling, _TOP - _LINE, f"copy {copy / 1e12:.2f}", 'text-anchor="middle"'),
            f'<path d="M{ceiling:.1f} {_TOP - 12}V{bottom}" stroke="#222" stroke-dasharray="4 3"/>',
        ]

    width, height = _MARGIN + len(operations) * _COLUMN, bottom + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
            f'width="{width}" font-family="sans-serif" font-size="12" fill="#222">',
            f'<rect width="{width}" height="{height}" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )
