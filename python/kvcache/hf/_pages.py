"""A model's pages, which take and give tensors as Transformers shapes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcache import _paged
from kvcache._attention import AttentionSource, attend
from kvcache._cache import Cache, Part
from kvcache._coding import LayerCoding
from kvcache._group import CacheGroup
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
        self.pool = Pool(groups, keys.device, max_tokens)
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
        place = self.layers[layer]
        keys, values = keys.detach().transpose(1, 2), values.detach().transpose(1, 2)
        for group in (place.group, place.exact_group):
            if group is not None:
                self.cache.store_kv(
                    place.index,
                    step.slots[group],
                    keys,
                    values,
                    group=group,
                    key_options=self._options[group, place.index, 0].store,
                    value_options=self._options[group, place.index, 1].store,
                )

    def attend(self, layer: int, step: Step, query: Tensor, options: Mapping[str, Any]) -> Tensor:
        """Causal attention in place, as [batch, tokens, heads, dim]. The step is not ragged, and
        has written all its rows."""
        place = self.layers[layer]
        first, recent = self.keeping.first, self.keeping.recent
        if place.exact_group is None:
            sources = [self._source(place, place.group, step)]
        else:
            sources = [
                self._source(place, place.exact_group, step, only_first=first, only_recent=recent),
                self._source(place, place.group, step, skip_first=first, skip_recent=recent),
            ]
        by_token = query.detach().transpose(1, 2)
        out: Tensor = attend(sources, by_token.flatten(0, 1), faults=self.cache.faults, **options)
        return out.unflatten(0, by_token.shape[:2])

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

    def _source(self, place: LayerPlan, group: int, step: Step, **ends: Any) -> AttentionSource:
        return AttentionSource(
            self._layouts[group][0],
            self.cache.pages(place.index, group=group),
            self.cache.pages(place.index, group=group, part="values"),
            step.page_tables[group],
            step.lengths,
            value_layout=self._layouts[group][1],
            key_coding=self._options[group, place.index, 0].coding,
            value_coding=self._options[group, place.index, 1].coding,
            window=place.window,
            **ends,
        )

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
