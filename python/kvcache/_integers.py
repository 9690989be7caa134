"""Lists and arrays of integers, as the bytes that the extension takes."""

from __future__ import annotations

from typing import Any, TypeAlias

Integers: TypeAlias = Any
"""A list of ints, or an integer array on the CPU."""


def array_of(name: str, values: Integers, dtype: str, axes: tuple[int, ...] = (1,)) -> Any:
    """Converts `values` to a NumPy array of `dtype`, whose number of axes must be in `axes`."""
    import numpy as np  # Not at the top, so that importing kvcache stays quick.

    shape = "one axis" if axes == (1,) else f"{' or '.join(map(str, axes))} axes"
    try:
        given = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name}: got {type(values).__name__}, needs integers on the CPU with {shape}"
        ) from error
    if given.ndim not in axes or (given.size and given.dtype.kind not in "iu"):
        raise TypeError(
            f"{name}: got {given.dtype}{list(given.shape)}, needs integers with {shape}"
        )
    if given.size >= 2**31:
        raise ValueError(f"{name}: got {given.size}, needs fewer than 2**31")
    converted = given.astype(dtype, copy=False)
    if converted is not given and not (converted == given).all():
        raise ValueError(f"{name}: got a number that does not fit in {dtype}")
    return converted


def bytes_of(name: str, values: Integers, dtype: str) -> bytes:
    result: bytes = array_of(name, values, dtype).tobytes()
    return result


def rows_of(name: str, values: Integers) -> Any:
    """Converts `values` to int32 [sequences, width].

    Uneven lists are padded with -1, and a single axis becomes a width of 1.
    """
    if isinstance(values, list | tuple) and all(isinstance(row, list | tuple) for row in values):
        width = max(map(len, values), default=0)
        values = [[*row, *[-1] * (width - len(row))] for row in values]
    rows = array_of(name, values, "int32", (1, 2))
    return rows if rows.ndim == 2 else rows[:, None]
