from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from kvcache import _arrays, _checks, _core
from kvcache._allocator import PoolSpec, Recurrence, Window
from kvcache._coding import Codings
from kvcache._layout import PageLayout


@dataclass(frozen=True)
class StateTensor:
    """One of the tensors of a layer's recurrent state, for one sequence.

    dtype: a name, or a dtype of PyTorch or NumPy, which then becomes its name.
    """

    shape: tuple[int, ...]
    dtype: Any = "float32"

    def __post_init__(self) -> None:
        sizes = _arrays.expect("shape", self.shape, (list, tuple), "a tuple of ints")
        vars(self)["shape"] = tuple(_arrays.integer("shape", size) for size in sizes)
        vars(self)["dtype"] = _arrays.dtype_name(self.dtype)


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a layout and a page table. Give `values` if a layer has K and V.

    ratio: tokens to a row. window: a Window, or a count of tokens.
    host_pages: for the host tier, in all groups or none.
    key_coding, value_coding: a LayerCoding for all layers, or a list with one for each. A Cache
        copies their arrays from any device. Its stores, reads and attention then use them.
    keep_first, keep_recent: exact rows. The query at position p reads the first `keep_first` rows,
        and those in (p - keep_recent, p], from a second copy in `keep_format`.
    keep_pages, keep_host_pages: that copy's pools. By default each is as `fit` makes it for its
        default budget, and holds no more tokens than this group's.
    state, recurrence: those of a group made by `recurrent`.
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
    state: tuple[StateTensor, ...] = ()
    recurrence: Recurrence | None = None

    def __post_init__(self) -> None:
        vars(self)["state"] = _checks.tuple_of("state", self.state, StateTensor)
        if self.recurrence is not None and not self.state:
            raise ValueError("recurrence: got one with no state, needs CacheGroup.recurrent")

    @classmethod
    def recurrent(
        cls,
        state: Sequence[StateTensor],
        *,
        layers: int = 1,
        num_pages: int = 0,
        host_pages: int = 0,
        snapshot_tokens: int = 64,
        in_place: bool = False,
    ) -> CacheGroup:
        """Layers that each keep these tensors in place of rows. A page, or slot, is one sequence's
        state, and `keys` is the layout of its bytes. The last two options are Recurrence's."""
        tensors = _checks.tuple_of("state", state, StateTensor)
        return cls(
            PageLayout(**_core.state_page(tensors)),
            layers=layers,
            num_pages=num_pages,
            host_pages=host_pages,
            state=tensors,
            recurrence=Recurrence(snapshot_tokens=snapshot_tokens, in_place=in_place),
        )

    @property
    def pool(self) -> PoolSpec:
        """For a scheduler that runs a PageAllocator apart from the pages."""
        return PoolSpec(
            self.num_pages,
            rows_per_page=self.keys.rows_per_page,
            ratio=self.ratio,
            window=self.window,
            host_pages=self.host_pages,
            recurrence=(self.recurrence or Recurrence()) if self.state else None,
        )


def group_from(fields: Mapping[str, Any]) -> CacheGroup:
    """From the extension's fields."""
    nested = {
        "keys": PageLayout(**fields["keys"]),
        "values": fields["values"] and PageLayout(**fields["values"]),
        "window": fields["window"] and Window(**fields["window"]),
        "state": tuple(StateTensor(**tensor) for tensor in fields["state"]),
        "recurrence": fields["recurrence"] and Recurrence(**fields["recurrence"]),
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


def window_for(group: CacheGroup, index: int, wanted: int | None, longest: int) -> int | None:
    """The window that attention has over a group, in a batch with that `max_length`."""
    kept = window_of(group)
    if kept is not None and (group.ratio != 1 or kept.stride != 1 or kept.tail_only):
        raise ValueError(
            f"group: got {index}, which holds a compressor's state, needs one of tokens or entries"
        )
    if kept is not None and kept.chunked and longest > kept.tokens:
        raise ValueError(
            f"batch: got a max_length of {longest}, but group {index} is chunked; "
            f"needs at most one chunk of {kept.tokens}"
        )
    if kept is None or wanted is None:
        return wanted if kept is None else kept.tokens
    if _arrays.integer("window", wanted) > kept.tokens:
        raise ValueError(
            f"window: got {wanted}, needs at most the {kept.tokens} tokens that the group keeps"
        )
    return wanted
