"""The forms in which `reserve` and `dry_run` take a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from kvcache import _integers
from kvcache._integers import Integers

Growths: TypeAlias = Mapping[int, int | tuple[int, int]] | Sequence[tuple[int, ...]]
"""How many new tokens each sequence gets in a step.

It is `{sequence: tokens}` or `{sequence: (tokens, drafts)}`, or a list of `(sequence, tokens)` or
`(sequence, tokens, drafts)`. `drafts` is how many of the last tokens are drafts.
"""


def growths_of(batch: Growths | Integers, tokens: Integers | None, drafts: Integers | None) -> Any:
    """Converts a batch for the extension. With `tokens`, `batch` lists only the sequences."""
    if tokens is not None:
        return _columns(batch, tokens=tokens, drafts=0 if drafts is None else drafts)
    if drafts is not None:
        raise TypeError("drafts: got some with no tokens, needs both or the drafts in the batch")
    if isinstance(batch, bytes):
        raise TypeError("batch: got bytes, needs a dict or a list of pairs")
    return dict(batch) if isinstance(batch, Mapping) and not isinstance(batch, dict) else batch


def parents_of(parents: Integers | None) -> Any:
    return None if parents is None else _integers.bytes_of("parents", parents, "int32")


def _columns(batch: Integers, **counts: Integers) -> bytes:
    import numpy as np

    sequences = _integers.array_of("batch", batch, "uint64")
    rows = np.empty((len(sequences), 3), np.int64)
    rows[:, 0] = sequences
    for column, (name, given) in enumerate(counts.items(), 1):
        values = _integers.array_of(name, given, "int64", (0, 1))
        if values.ndim and len(values) != len(rows):
            raise ValueError(
                f"{name}: got {len(values)}, needs one for each of {len(rows)} sequences"
            )
        rows[:, column] = values
    return rows.tobytes()
