"""Checks and conversions of the arguments that are not arrays."""

import numbers
from collections.abc import Mapping, Sequence
from typing import TypeVar

from kvcache import _arrays, _core

_T = TypeVar("_T")


def tuple_of(name: str, items: Sequence[_T], kind: type[_T]) -> tuple[_T, ...]:
    needed = f"a list of {kind.__name__}"
    _arrays.expect(name, items, (list, tuple), needed)
    return tuple(_arrays.expect(name, item, (kind,), needed) for item in items)


def encoded(name: str, text: str | bytes) -> bytes:
    _arrays.expect(name, text, (str, bytes), "a str or bytes")
    try:
        return text.encode() if isinstance(text, str) else text
    except UnicodeEncodeError:
        raise ValueError(f"{name}: got a lone surrogate, needs valid text") from None


def byte_size(name: str, size: int | str) -> int:
    if isinstance(size, str):
        return _core.parse_byte_size(size, name)
    return _arrays.expect(name, size, (int, numbers.Integral), 'an int, or a size such as "60GiB"')


def labels_of(labels: Mapping[str, str | int] | None) -> list[tuple[str, str]]:
    given = {} if labels is None else _arrays.expect("labels", labels, (Mapping,), "a dict")
    return [
        (name, str(_arrays.expect("labels", value, (str, numbers.Integral), "a str or an int")))
        for name, value in given.items()
    ]
