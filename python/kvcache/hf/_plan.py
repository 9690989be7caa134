"""Which groups of pages a model's layers get."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kvcache._allocator import Window
from kvcache.hf._coding import Coding


@dataclass(frozen=True)
class Keeping:
    """The exact rows of a PagedCache."""

    first: int
    recent: int
    format: str


@dataclass(frozen=True)
class GroupPlan:
    """Layers of the model that share pages. `window` is what the group retains."""

    layers: tuple[int, ...]
    codings: tuple[Coding, Coding]
    window: Window | None


@dataclass(frozen=True)
class LayerPlan:
    """Where a layer is: at `index` in its own group, and in any group of its exact rows."""

    index: int
    group: int
    exact_group: int | None
    window: int | None


def plan_groups(
    windows: list[int | None], codings: tuple[Coding, Coding], keeping: Keeping
) -> tuple[list[GroupPlan], list[LayerPlan]]:
    """From each layer's sliding window. A group of full layers comes first.

    Windows are tail-only, or one long prompt would leave their pools as large as itself.
    """
    keys, values = (replace(coding, format=keeping.format, plain=True) for coding in codings)
    groups: list[GroupPlan] = []
    places: dict[int, LayerPlan] = {}
    for window in sorted(set(windows), key=lambda window: window or 0):
        layers = tuple(layer for layer, own in enumerate(windows) if own == window)
        all_exact = window is not None and keeping.recent >= window
        retained = None if window is None else Window(window, tail_only=True)
        group, exact_group = len(groups), None
        groups.append(GroupPlan(layers, (keys, values) if all_exact else codings, retained))
        if (keeping.first or keeping.recent) and not all_exact:
            exact_group = len(groups)
            ends = Window(max(keeping.recent, 1), tail_only=True, keep_first=keeping.first)
            groups.append(GroupPlan(layers, (keys, values), ends))
        for index, layer in enumerate(layers):
            places[layer] = LayerPlan(index, group, exact_group, window)
    return groups, [places[layer] for layer in range(len(windows))]
