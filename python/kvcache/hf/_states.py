"""A hybrid model's recurrent state.

Transformers' kernels update one dense tensor for the whole batch, so the running rows' state is in
its own layers. The Cache has the snapshots, which make prefix hits possible.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from kvcache._cache import Cache
from kvcache._group import CacheGroup, StateTensor
from kvcache._layers import Site
from kvcache.hf._coding import ROWS_PER_PAGE


def _places(layer: LinearAttentionLayer) -> list[tuple[dict[int, Any], int]]:
    """Where the layer has each of its tensors, which are [rows, ...]."""
    kinds = layer.conv_states, layer.recurrent_states
    return [(kind, key) for kind in kinds for key in kind if kind[key] is not None]


class States:
    """Those of a cache's layers. Their tensors are known only once a pass has made them."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = [layer for layer in layers if isinstance(layer, LinearAttentionLayer)]

    def tensors(self) -> list[Tensor]:
        return [kind[key] for layer in self._layers for kind, key in _places(layer)]

    def matrices(self) -> list[Tensor]:
        """The tensors that are not a convolution's."""
        found = (one for layer in self._layers for one in layer.recurrent_states.values())
        return [one for one in found if one is not None and one.is_floating_point()]

    def replace(self, tensors: Sequence[Tensor]) -> None:
        places = [place for layer in self._layers for place in _places(layer)]
        for (kind, key), tensor in zip(places, tensors, strict=True):
            kind[key] = tensor

    def select(self, rows: Tensor) -> None:
        self.replace([tensor[rows.to(tensor.device)] for tensor in self.tensors()])

    def clear(self) -> None:
        """The next pass may have any number of rows."""
        for layer in self._layers:
            LinearAttentionLayer.__init__(layer, number_of_states=layer.number_of_states)

    def copy_from(self, other: States) -> None:
        for layer, source in zip(self._layers, other._layers, strict=True):
            fields = {name: getattr(source, name) for name in vars(LinearAttentionLayer())}
            vars(layer).update(copy.deepcopy(fields))

    def groups(self) -> list[CacheGroup]:
        """For their snapshots. They come last among a Cache's groups."""
        return [
            # No pass writes a slot, so a running row needs only one.
            CacheGroup.recurrent(
                state, layers=len(layers), snapshot_tokens=ROWS_PER_PAGE, in_place=True
            )
            for state, layers in self._by_shape().items()
        ]

    def save(self, cache: Cache, sequence: int) -> None:
        """Writes the state of a batch of one row to its sequence's latest snapshot."""
        for kind, key, slots, group in self._with_slots(cache):
            slots[cache.page_table(sequence, group)[-1]] = kind[key][0]

    def load(self, cache: Cache, sequence: int) -> None:
        """The inverse. A sequence with no tokens starts from zeros."""
        for kind, key, slots, group in self._with_slots(cache):
            snapshots = cache.page_table(sequence, group)
            kind[key] = slots[snapshots[-1:]] if snapshots else torch.zeros_like(slots[:1])

    def _by_shape(self) -> dict[tuple[StateTensor, ...], list[LinearAttentionLayer]]:
        by_shape: dict[tuple[StateTensor, ...], list[LinearAttentionLayer]] = {}
        for layer in self._layers:
            tensors = [kind[key] for kind, key in _places(layer)]
            if state := tuple(StateTensor(tensor.shape[1:], tensor.dtype) for tensor in tensors):
                by_shape.setdefault(state, []).append(layer)
        return by_shape

    def _with_slots(self, cache: Cache) -> list[tuple[dict[int, Any], int, Tensor, int]]:
        """Each tensor's place, its slots in the cache, and their group."""
        by_shape = self._by_shape()
        return [
            (*place, slots, group)
            for group, layers in enumerate(by_shape.values(), len(cache.groups) - len(by_shape))
            for index, layer in enumerate(layers)
            for place, slots in zip(
                _places(layer), cache.state(Site(index, group=group)), strict=True
            )
        ]
