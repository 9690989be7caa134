"""The description of a cache's groups of layers."""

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
    """One of the tensors of a layer's recurrent state, for `CacheGroup.recurrent`."""

    shape: tuple[int, ...]
    """The tensor's shape for one sequence."""
    dtype: Any = "float32"
    """The name of the tensor's dtype. A PyTorch or NumPy dtype is converted to its name."""

    def __post_init__(self) -> None:
        sizes = _arrays.expect("shape", self.shape, (list, tuple), "a tuple of ints")
        vars(self)["shape"] = tuple(_arrays.integer("shape", size) for size in sizes)
        vars(self)["dtype"] = _arrays.dtype_name(self.dtype)


@dataclass(frozen=True)
class CacheGroup:
    """Layers of a `Cache` that share a layout, a pool of pages and a page table.

    A page id names one page in each of the group's layers. `Model` makes the groups of a known
    architecture, and `fit` chooses their numbers of pages.

    With `keep_first` or `keep_recent`, the group keeps exact rows, which are a second copy of those
    tokens in `keep_format`. Attention reads those tokens from the copy. This needs `values` and a
    `ratio` of 1.
    """

    keys: PageLayout
    """The layout of the key pages, or of a layer's only rows if it has no `values`."""
    _: KW_ONLY
    values: PageLayout | None = None
    """The layout of the value pages. None if a layer has one kind of row, as in MLA."""
    layers: int = 1
    """The number of layers."""
    num_pages: int = 0
    """The number of pages that each layer has on the device."""
    ratio: int = 1
    """The number of tokens in a row, for a compressor's entries. A window needs a ratio of 1."""
    window: Window | int | None = None
    """A sliding window, as a `Window` or a number of tokens. By default every row is kept."""
    host_pages: int = 0
    """The number of pages in the host tier. Give some to every group or to none."""
    key_coding: Codings = None
    """The keys' `LayerCoding` for all layers, or a list with one for each layer.

    A `Cache` copies the coding's arrays from any device. Its stores, reads and attention then apply
    the coding, and refuse options that bring another.
    """
    value_coding: Codings = None
    """The values' `LayerCoding`, in the same forms as `key_coding`."""
    keep_first: int = 0
    """How many of a sequence's first rows every query reads from the exact copy."""
    keep_recent: int = 0
    """The query at position `p` reads the rows in `(p - keep_recent, p]` from the exact copy."""
    keep_format: str = "bf16"
    """The format of the exact copy, which may be any that has no static scale."""
    keep_pages: int = 0
    """The number of the exact copy's pages on the device.

    With 0, the pool is as `fit` sizes it for its default budget, but holds no more tokens than the
    group itself.
    """
    keep_host_pages: int = 0
    """The number of the exact copy's pages in the host tier, with 0 as for `keep_pages`."""
    state: tuple[StateTensor, ...] = ()
    """The tensors of each layer's recurrent state. Empty unless `recurrent` made the group."""
    recurrence: Recurrence | None = None
    """The options of the recurrent state. None unless `recurrent` made the group."""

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
        """Makes a group whose layers keep a recurrent state, such as Mamba's, in place of rows.

        A page of the group, also called a slot, holds one sequence's state, and `keys` is the
        layout of its bytes. The cache chooses the slots, and your kernels update them through
        `Cache.state`.

        Args:
            state: The 1 to 16 tensors of one layer, of up to 1 GiB together.
            layers: The number of layers.
            num_pages: The number of slots on the device, of which slot 0 is padding.
            host_pages: The number of slots in the host tier.
            snapshot_tokens: The number of tokens of which prefix hits are a multiple.
            in_place: Whether a step writes the slot that it reads. See `Recurrence.in_place`.
        """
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
        """The group's `PoolSpec`, for a scheduler that runs its own `PageAllocator`."""
        return PoolSpec(
            self.num_pages,
            rows_per_page=self.keys.rows_per_page,
            ratio=self.ratio,
            window=self.window,
            host_pages=self.host_pages,
            recurrence=(self.recurrence or Recurrence()) if self.state else None,
        )


def group_from(fields: Mapping[str, Any]) -> CacheGroup:
    """Builds a CacheGroup from the extension's fields."""
    nested = {
        "keys": PageLayout(**fields["keys"]),
        "values": fields["values"] and PageLayout(**fields["values"]),
        "window": fields["window"] and Window(**fields["window"]),
        "state": tuple(StateTensor(**tensor) for tensor in fields["state"]),
        "recurrence": fields["recurrence"] and Recurrence(**fields["recurrence"]),
    }
    return CacheGroup(**{**fields, **nested})


def with_exact_groups(groups: Sequence[CacheGroup]) -> tuple[CacheGroup, ...]:
    """Returns all the groups of a `Cache` made from `groups`, in the order that numbers them.

    The given groups come first. For each that keeps exact rows, a window group follows that holds
    them. A scheduler with its own `PageAllocator` needs the `pool` of every one.
    """
    given = _checks.tuple_of("groups", groups, CacheGroup)
    return *given, *map(group_from, _core.exact_groups(given))


def window_of(group: CacheGroup) -> Window | None:
    window = group.window
    return window if window is None or isinstance(window, Window) else Window(window)


def window_for(group: CacheGroup, index: int, wanted: int | None, longest: int) -> int | None:
    """Returns attention's window over a group, in a batch whose `max_length` is `longest`.

    `wanted` is the caller's window, and `index` is the group's number, for messages.
    """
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
