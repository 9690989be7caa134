from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from kvcache import _arrays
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


def window_for(group: CacheGroup, index: int, wanted: int | None) -> int | None:
    """The window that attention has over a group."""
    kept = group.window
    if kept is not None and not isinstance(kept, Window):
        kept = Window(kept)
    if group.ratio != 1 or (kept is not None and (kept.stride != 1 or kept.tail_only)):
        raise ValueError(
            f"group: got {index}, which holds a compressor's entries or state, needs one of tokens"
        )
    if kept is None or wanted is None:
        return wanted if kept is None else kept.tokens
    if _arrays.integer("window", wanted) > kept.tokens:
        raise ValueError(
            f"window: got {wanted}, needs at most the {kept.tokens} tokens that the group keeps"
        )
    return wanted
