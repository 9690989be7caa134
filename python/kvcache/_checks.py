"""Arguments that are not arrays."""

import numbers
from collections.abc import Sequence
from typing import TypeVar

from kvcache import _arrays, _core

_T = TypeVar("_T")


def tuple_of(name: str, items: Sequence[_T], kind: type[_T]) -> tuple[_T, ...]:
    needed = f"a list of {kind.__name__}"
    _arrays.expect(name, items, (list, tuple), needed)
    return tuple(_arrays.expect(name, item, (kind,), needed) for item in items)


def byte_size(name: str, size: int | str) -> int:
    if isinstance(size, str):
        return _core.parse_byte_size(size, name)
    return _arrays.expect(name, size, (int, numbers.Integral), 'an int, or a size such as "60GiB"')
