"""Cuts a step's long prefills into calls of a dense attention kernel, each on a bounded copy.

The kernel's mask is causal from the last query and the last key, with an optional window. Exact
rows need two such masks, whose results are merged:

    keys        0                          p - keep_recent           p
    quantized   ##############################                        the keys stop early
    exact                                     ########################   a window

The first rows need no third: the exact ones overwrite their dequantized copies.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    """Which rows a layer's queries see, and how its two copies are paged."""

    window: int | None
    keep_first: int
    keep_recent: int
    page_rows: int
    exact_page_rows: int


@dataclass(frozen=True)
class Pass:
    """One call of the dense kernel.

    `keys` has a range of positions for each sequence, and each range starts on a page boundary.
    """

    keys: list[range]
    exact: bool = False
    causal: bool = True
    window: int | None = None


@dataclass(frozen=True)
class Run:
    """Neighbouring sequences, and the passes that together give their result."""

    sequences: range
    passes: list[Pass]


def plan(queries: Sequence[int], lengths: Sequence[int], rule: Rule, most_keys: int) -> list[Run]:
    """Groups the sequences into runs, and plans each run's passes.

    A pass has up to `most_keys` keys. Only a pass of one sequence can have more, and then it has
    just the new tokens and their window, from a page boundary.
    """
    recent = min(rule.keep_recent, rule.window or rule.keep_recent)
    far_window = None if rule.window is None else rule.window - recent
    spans = list(zip(queries, lengths, strict=True))
    far = [_seen(count, length - recent, far_window, rule.page_rows) for count, length in spans]
    near = [_seen(count, length, recent, rule.exact_page_rows) for count, length in spans]

    runs = []
    for sequences in _packed(
        [max(map(len, pair)) for pair in zip(far, near, strict=True)], most_keys
    ):
        own = slice(sequences.start, sequences.stop)
        passes = [Pass(far[own], window=far_window)]
        if rule.window is None and len(far[own][0]) > most_keys:
            passes = _in_pieces(far[own][0], queries[own][0], rule.page_rows, most_keys)
        passes.append(Pass(near[own], exact=True, window=recent))
        runs.append(Run(sequences, [one for one in passes if any(one.keys)]))
    return [run for run in runs if run.passes]


def _seen(queries: int, end: int, window: int | None, page_rows: int) -> range:
    """The keys that any query sees, if the last one sees up to `end`."""
    if queries == 0 or end <= 0 or window == 0:
        return range(0)
    first = 0 if window is None else max(end - queries - window + 1, 0)
    return range(first - first % page_rows, end)


def _packed(sizes: Sequence[int], most: int) -> Iterator[range]:
    first = total = 0
    for index, size in enumerate(sizes):
        if index > first and total + size > most:
            yield range(first, index)
            first, total = index, 0
        total += size
    if sizes:
        yield range(first, len(sizes))


def _in_pieces(keys: range, queries: int, page_rows: int, most_keys: int) -> list[Pass]:
    """Splits one long sequence's keys into passes.

    Only the last pass needs a causal mask, since every query sees all the keys of the others.
    """
    shared = max(keys.stop - queries, 0) // page_rows * page_rows
    size = max(most_keys // page_rows, 1) * page_rows
    pieces = [range(first, min(first + size, shared)) for first in range(0, shared, size)]
    return [*(Pass([piece], causal=False) for piece in pieces), Pass([range(shared, keys.stop)])]
