"""A model's pages, which take and give tensors as Transformers shapes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcache import _paged
from kvcache._attention import AttentionSource, attention_workspace_bytes, fields_of
from kvcache._cache import Cache
from kvcache._coding import LayerCoding
from kvcache._group import CacheGroup
from kvcache._launch import launch
from kvcache._layers import Part
from kvcache._options import DecodeOptions, EncodeOptions
from kvcache._selection import Positions
from kvcache.hf._coding import ROWS_PER_PAGE
from kvcache.hf._plan import GroupPlan, Keeping, LayerPlan
from kvcache.hf._pool import Pool
from kvcache.hf._step import Step

_PARTS: tuple[Part, Part] = ("keys", "values")


class _Options(NamedTuple):
    """Those of one layer's keys or values in one group."""

    store: EncodeOptions
    read: DecodeOptions
    coding: LayerCoding


class _Calls(NamedTuple):
    """The arguments of a layer's stores and attention that no step changes, as the extension takes
    them. A decode step is bound by the host, where making them anew would add a third to it."""

    stores: list[tuple[Any, ...]]
    sources: list[tuple[Any, ...]]


def _shapes(keys: Tensor, values: Tensor) -> tuple[Any, ...]:
    return keys.shape[1], keys.shape[3], values.shape[1], values.shape[3], keys.device


def _describe(shapes: tuple[Any, ...]) -> str:
    return "keys in {} heads of {} and values in {} heads of {} on {}".format(*shapes)


class Pages:
    """Shaped after the first keys and values, which are [batch, heads, tokens, dim] throughout.

    Copies of a PagedCache share one, and `step` is the latest pass of any of them.
    """

    def __init__(
        self,
        plan: tuple[list[GroupPlan], list[LayerPlan]],
        keeping: Keeping,
        max_tokens: int | None,
        keys: Tensor,
        values: Tensor,
        recurrent: Sequence[CacheGroup],
    ) -> None:
        plans, self.layers = plan
        self.keeping = keeping
        self.step: Step | None = None
        self._shapes = _shapes(keys, values)
        groups = [
            CacheGroup(
                one.codings[0].layout(keys),
                values=one.codings[1].layout(values),
                layers=len(one.layers),
                window=one.window,
            )
            for one in plans
        ]
        self._layouts = [(group.keys, group.values or group.keys) for group in groups]
        self.pool = Pool([*groups, *recurrent], keys.device, max_tokens)
        self._launch_options = {"faults": self.cache.faults}
        self._workspace_bytes = attention_workspace_bytes(keys.device)
        self._bound: list[_Calls] = []
        self._bound_to: tuple[Cache, int] | None = None
        self._options: dict[tuple[int, int, int], _Options] = {}
        for group, one in enumerate(plans):
            for part, rows in enumerate((keys, values)):
                for index, layer in enumerate(one.layers):
                    store, read = one.codings[part].options(layer, rows.shape[3], keys.device)
                    given: dict[str, Any] = dict(read)
                    self._options[group, index, part] = _Options(store, read, LayerCoding(**given))

    @property
    def cache(self) -> Cache:
        return self.pool.cache

    def store(self, layer: int, step: Step, keys: Tensor, values: Tensor) -> None:
        if (got := _shapes(keys, values)) != self._shapes:
            raise ValueError(
                f"layer {layer}: got {_describe(got)}, needs {_describe(self._shapes)}"
            )
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        stores = self._calls(step)[layer].stores
        for group, key_pages, key_options, value_pages, value_options in stores:
            parts = *key_pages, keys, key_options, *value_pages, values, value_options
            launch("store_kv", *parts, step.slots[group], self._launch_options)

    def attend(self, layer: int, step: Step, query: Tensor, settings: dict[str, Any]) -> Tensor:
        """Causal attention in place, as [batch, tokens, heads, dim]. The step is not ragged, and
        has written all its rows. `settings` are those of kvcache.attend."""
        rows, heads, tokens, _ = query.shape
        sources = self._calls(step)[layer].sources
        out = query.new_empty((rows, tokens, heads, self._shapes[3]))
        if self._workspace_bytes:
            size = len(sources) * self._workspace_bytes
            settings["workspace"] = query.new_empty(size, dtype=torch.uint8)
        by_token = query.select(2, 0) if tokens == 1 else query.transpose(1, 2).flatten(0, 1)
        settings["max_splits"] = 0
        launch("attend", sources, by_token, out.flatten(0, 1), settings, self._launch_options)
        return out

    def read(self, layer: int, step: Step, part: int, new: Tensor) -> Tensor:
        """All of a layer's keys (part 0) or values, given the step's. Its first rows are exact, and
        any that a window has left may be zeros."""
        place = self.layers[layer]
        out = self._read(place, place.group, step, part, new, 0)
        if place.exact_group is None or not self.keeping.first:
            return out
        first = torch.arange(min(self.keeping.first, step.length))
        columns = torch.tensor(step.padding)[:, None] + first
        exists = columns < step.length
        exact = new.new_empty((*new.shape[:2], len(first), new.shape[3]))
        positions = torch.where(exists, first, -1).to(new.device)
        self._dequantize(place, place.exact_group, step, part, positions, exact)
        rows, kept = exists.nonzero(as_tuple=True)
        out[rows, :, columns[exists]] = exact[rows, :, kept]
        return out

    def read_recent(self, layer: int, step: Step, part: int, new: Tensor) -> Tensor | None:
        """The exact rows that are recent to some query of the step: its last columns."""
        place = self.layers[layer]
        if place.exact_group is None or not self.keeping.recent:
            return None
        first = max(step.past - self.keeping.recent + 1, 0)
        return self._read(place, place.exact_group, step, part, new, first)

    def _calls(self, step: Step) -> list[_Calls]:
        """For each layer. A batch's tables keep their addresses, so these serve until the cache or
        the number of rows changes."""
        if self._bound_to != (self.pool.cache, len(step.padding)):
            self._bound = [self._bind(place, step) for place in self.layers]
            self._bound_to = self.pool.cache, len(step.padding)
        return self._bound

    def _bind(self, place: LayerPlan, step: Step) -> _Calls:
        first, recent = self.keeping.first, self.keeping.recent
        ends: dict[int, dict[str, Any]] = {place.group: {}}
        if place.exact_group is not None:
            ends = {
                place.exact_group: {"only_first": first, "only_recent": recent},
                place.group: {"skip_first": first, "skip_recent": recent},
            }
        calls = _Calls([], [])
        for group, own in ends.items():
            layouts = self._layouts[group]
            pages = [self.cache.pages(place.index, group=group, part=part) for part in _PARTS]
            keys, values = (self._options[group, place.index, part] for part in (0, 1))
            calls.stores.append(
                (group, (layouts[0], pages[0]), keys.store, (layouts[1], pages[1]), values.store)
            )
            source = AttentionSource(
                layouts[0],
                pages[0],
                pages[1],
                step.page_tables[group],
                step.lengths,
                value_layout=layouts[1],
                key_coding=keys.coding,
                value_coding=values.coding,
                window=place.window,
                **own,
            )
            calls.sources.append(fields_of(source))
        return calls

    def _read(
        self, place: LayerPlan, group: int, step: Step, part: int, new: Tensor, first: int
    ) -> Tensor:
        """The columns from `first` on."""
        out = new.new_empty((*new.shape[:2], step.length - first, new.shape[3]))
        if self.cache.groups[group].window is None:
            self._dequantize(place, group, step, part, step.positions[:, first:], out)
            return out
        # A window has only the tail of a long step, so the new rows take pages of their own.
        past = step.past - first
        positions = step.positions[:, first : step.past]
        self._dequantize(place, group, step, part, positions, out[:, :, :past])
        layout, options = self._layouts[group][part], self._options[group, place.index, part]
        slots = torch.arange(len(new) * step.tokens, device=new.device).view(len(new), -1)
        count = -(-slots.numel() // ROWS_PER_PAGE)
        pages = new.new_empty((count, layout.page_bytes), dtype=torch.uint8)
        _paged.store(layout, pages, slots, new.detach().transpose(1, 2), **options.store)
        _paged.dequantize(
            layout, pages, slots, out=out[:, :, past:].transpose(1, 2), **options.read
        )
        return out

    def _dequantize(
        self, place: LayerPlan, group: int, step: Step, part: int, positions: Tensor, out: Tensor
    ) -> None:
        self.cache.dequantize(
            place.index,
            Positions(step.page_tables[group], positions),
            part=_PARTS[part],
            group=group,
            out=out.transpose(1, 2),
            **self._options[group, place.index, part].read,
        )
