"""The layers of a PagedCache, as Transformers sees them."""

from __future__ import annotations

from typing import Any

import transformers
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from kvcache.hf._attention import NAME
from kvcache.hf._rows import Rows
from kvcache.hf._unread import LayerPass, UnreadRows

_NEEDS_OWN_ATTENTION = (
    f'keep_first, keep_recent: got one, but they need model.set_attn_implementation("{NAME}"), '
    "and that model's own config"
)


def reads_in_place(config: transformers.PreTrainedConfig) -> bool:
    return bool(config._attn_implementation == NAME)


class PagedLayer(CacheLayerMixin):
    """An attention layer, the `index`-th of them. All its state is in the rows."""

    is_croppable = True

    def __init__(
        self, rows: Rows, index: int, config: transformers.PreTrainedConfig, keeps_rows: bool
    ) -> None:
        CacheLayerMixin.__init__(self)
        self._rows, self._index, self._config, self._keeps_rows = rows, index, config, keeps_rows

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._rows.make_pages(key_states, value_states)
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        rows = self._rows
        if self._index == 0:
            rows.begin_pass()
            rows.in_place = reads_in_place(self._config)
            if self._keeps_rows and not rows.in_place:
                raise ValueError(_NEEDS_OWN_ATTENTION)
        step = rows.update(self._index, key_states, value_states)
        self.is_initialized = True
        source = LayerPass(rows, self._index, step, (key_states, value_states))
        if rows.in_place:
            return UnreadRows(source, 0), UnreadRows(source, 1)
        return source.dense(0), source.dense(1)

    def get_seq_length(self) -> int:
        return self._rows.length(self._index)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        """No length is fixed, since rows share one pool."""
        return -1


class HybridLayer(PagedLayer, LinearAttentionLayer):
    """An attention layer that also has recurrent state."""

    def __init__(self, *arguments: Any, number_of_states: int) -> None:
        PagedLayer.__init__(self, *arguments)
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)

    def lazy_initialization(self, *rows: Tensor, **states: Any) -> None:
        """Transformers gives keys and values by position, and states by name."""
        if rows:
            PagedLayer.lazy_initialization(self, *rows)
        else:
            LinearAttentionLayer.lazy_initialization(self, **states)
