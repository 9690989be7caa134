from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from kvcache import _arrays, _checks, _core
from kvcache._allocator import PoolSpec, Window
from kvcache._coding import Codings
from kvcache._layout import PageLayout


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a layout and a page table. Give `values` if a layer has K and V.

    ratio: tokens to a row. window: a Window, or a count of tokens.
    host_pages: for the host tier, in all groups or none.
    key_coding, value_coding: a LayerCoding for all layers, or a list with one for each. A Cache
        copies their arrays from any device. Its stores, reads and attention then use them.
    keep_first, keep_recent: exact rows. The query at position p reads the first `keep_first` rows,
        and those in (p - keep_recent, p], from a second copy in `keep_format`.
    keep_pages, keep_host_pages: that copy's pools. By default each is as Model.fit makes it for its
        default budget, and holds no more tokens than this group's.
    """

    keys: PageLayout
    _: KW_ONLY
    values: PageLayout | None = None
    layers: int = 1
    num_pages: int = 0
    ratio: int = 1
    window: Window | int | None = None
    host_pages: int = 0
    key_coding: Codings = None
    value_coding: Codings = None
    keep_first: int = 0
    keep_recent: int = 0
    keep_format: str = "bf16"
    keep_pages: int = 0
    keep_host_pages: int = 0

    @property
    def pool(self) -> PoolSpec:
        """For a scheduler that runs a PageAllocator apart from the pages."""
        return PoolSpec(
            self.num_pages,
            rows_per_page=self.keys.rows_per_page,
            ratio=self.ratio,
            window=self.window,
            host_pages=self.host_pages,
        )


def group_from(fields: Mapping[str, Any]) -> CacheGroup:
    """From the extension's fields."""
    nested = {
        "keys": PageLayout(**fields["keys"]),
        "values": fields["values"] and PageLayout(**fields["values"]),
        "window": fields["window"] and Window(**fields["window"]),
    }
    return CacheGroup(**{**fields, **nested})


def with_exact_groups(groups: Sequence[CacheGroup]) -> tuple[CacheGroup, ...]:
    """The groups as a Cache numbers them: those given, and then, in their order, the window group
    that holds the exact rows of each that keeps some."""
    given = _checks.tuple_of("groups", groups, CacheGroup)
    return *given, *map(group_from, _core.exact_groups(given))


def window_of(group: CacheGroup) -> Window | None:
    window = group.window
    return window if window is None or isinstance(window, Window) else Window(window)


def window_for(group: CacheGroup, index: int, wanted: int | None) -> int | None:
    """The window that attention has over a group."""
    kept = window_of(group)
    if kept is not None and (group.ratio != 1 or kept.stride != 1 or kept.tail_only):
        raise ValueError(
            f"group: got {index}, which holds a compressor's state, needs one of tokens or entries"
        )
    if kept is None or wanted is None:
        return wanted if kept is None else kept.tokens
    if _arrays.integer("window", wanted) > kept.tokens:
        raise ValueError(
            f"window: got {wanted}, needs at most the {kept.tokens} tokens that the group keeps"
        )
    return wanted
