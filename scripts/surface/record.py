"""Compares a surface with its record. Each is a set of lines of the form `name: detail`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from pathlib import Path
from typing import NamedTuple

Keeps = Callable[[str, str], bool]
"""Whether all that was written against an old detail works with a new, different one."""

_REQUIRES = "requires"


class Difference(NamedTuple):
    broken: list[str]  # Recorded lines that no longer hold.
    extended: list[str]  # Recorded lines that a new line covers.
    added: list[str]


def requirements(name: str, needed: Iterable[str]) -> str:
    """The line for what a user must supply, such as abstract methods. It may only shrink."""
    return f"{name}: {_REQUIRES} {' '.join(sorted(needed)) or 'nothing'}"


def _needed(detail: str) -> set[str] | None:
    first, *rest = detail.split(" ")
    return set(rest) - {"nothing"} if first == _REQUIRES else None


def compare(recorded: Set[str], found: Set[str], keeps: Keeps | None = None) -> Difference:
    details = defaultdict(list)
    for line in found:
        name, _, detail = line.partition(": ")
        details[name].append(detail)

    def covers(old: str, new: str) -> bool:
        before, after = _needed(old), _needed(new)
        if before is not None and after is not None:
            return after <= before
        return keeps is not None and keeps(old, new)

    difference = Difference([], [], sorted(found - recorded))
    for line in sorted(recorded - found):
        name, _, old = line.partition(": ")
        kept = any(covers(old, new) for new in details[name])
        (difference.extended if kept else difference.broken).append(line)
    return difference


def load(file: Path) -> set[str]:
    return set(file.read_text().splitlines())


def save(file: Path, lines: Set[str]) -> None:
    file.write_text("".join(f"{line}\n" for line in sorted(lines)))
