from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from kvcache._arrays import integer
from kvcache._cache import Cache
from kvcache._calibration import Calibration, calibration_from
from kvcache._layout import FORMATS
from kvcache.hf import _prefix
from kvcache.hf._attention import NAME
from kvcache.hf._coding import Search, coding_of
from kvcache.hf._model import cached_layers, sliding_windows
from kvcache.hf._pages import Pages
from kvcache.hf._plan import Keeping, plan_groups
from kvcache.hf._pool import MOST_TOKENS
from kvcache.hf._rows import Rows
from kvcache.hf._unread import LayerPass, UnreadRows

_NEEDS_OWN_ATTENTION = (
    f'keep_first, keep_recent: got one, but they need model.set_attn_implementation("{NAME}"), '
    "and that model's own config"
)


def _reads_in_place(config: transformers.PreTrainedConfig) -> bool:
    return bool(config._attn_implementation == NAME)


def _keeping(first: int, recent: int, format: str) -> Keeping:
    for name, count in ("keep_first", first), ("keep_recent", recent):
        if not 0 <= integer(name, count) <= MOST_TOKENS:
            raise ValueError(f"{name}: got {count}, needs 0 to {MOST_TOKENS}")
    if format not in (formats := [one for one in FORMATS if not one.endswith("_static")]):
        raise ValueError(f"keep_format: got {format!r}, needs one of {', '.join(formats)}")
    return Keeping(first, recent, format)


class _Layer(CacheLayerMixin):
    """What Transformers asks of each layer. All state is in the rows."""

    is_croppable = True

    def __init__(
        self, rows: Rows, index: int, config: transformers.PreTrainedConfig, keeps_rows: bool
    ) -> None:
        super().__init__()
        self._rows, self._index, self._config, self._keeps_rows = rows, index, config, keeps_rows

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._rows.make_pages(key_states, value_states)
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        rows = self._rows
        if self._index == 0:
            rows.in_place = _reads_in_place(self._config)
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


class PagedCache(transformers.Cache):
    """Keeps a model's keys and values in quantized pages. Pass it as `past_key_values`.

    After `model.set_attn_implementation("kvcache")`, decoding reads the pages in place, and sliding
    layers give theirs back. `copy.deepcopy` gives a cache that shares the pool and the pages.

    max_tokens: the pool's size, over all rows and beams, in pages of 16 tokens. It is allocated by
        the first forward pass, on the device of the keys. With None it grows as needed.
    value_format: that of the values, if it differs from `format`.
    rotate: whether quantized keys take a Hadamard rotation. It can harm fp8 keys that have a large
        bias, unless they are calibrated.
    search: how hard the nvfp4 formats look for block scales.
    calibration: from `calibrate`, or a Calibration or its file. Four-bit keys need it.
    keep_first, keep_recent: each query reads this many of its row's first and latest tokens from a
        second copy, in `keep_format`. They need the "kvcache" attention.
    """

    def __init__(
        self,
        config: transformers.PreTrainedConfig,
        format: str = "fp8",
        max_tokens: int | None = 4096,
        *,
        value_format: str | None = None,
        rotate: bool = True,
        search: Search = "thorough",
        calibration: Mapping[str, Tensor] | Calibration | str | os.PathLike[str] | None = None,
        keep_first: int = 0,
        keep_recent: int = 0,
        keep_format: str = "bf16",
    ) -> None:
        layers = cached_layers(config)
        if max_tokens is not None and not 0 < integer("max_tokens", max_tokens) <= MOST_TOKENS:
            raise ValueError(f"max_tokens: got {max_tokens}, needs 1 to {MOST_TOKENS}, or None")
        keeping = _keeping(keep_first, keep_recent, keep_format)
        value_format = format if value_format is None else value_format
        if calibration is not None and not isinstance(calibration, Mapping):
            tables = calibration_from(calibration).tables
            calibration = {name: torch.from_numpy(table) for name, table in tables.items()}
        codings = (
            coding_of("key", format, rotate, search, calibration, layers),
            coding_of("value", value_format, False, search, calibration, layers),
        )
        text_config = config.get_text_config(decoder=True)

        def make_pages(keys: Tensor, values: Tensor) -> Pages:
            # With any other attention a sliding layer keeps all its tokens, so any crop works.
            slides = _reads_in_place(text_config)
            windows = [window if slides else None for window in sliding_windows(config)]
            return Pages(plan_groups(windows, codings, keeping), keeping, max_tokens, keys, values)

        self._formats, self._config = (format, value_format), text_config
        self._keeps_rows = bool(keep_first or keep_recent)
        self._just_prefilled = False
        self._recording_paused = False
        self._rows = Rows(layers, make_pages)
        super().__init__(layers=self._make_layers(layers))

    def _make_layers(self, count: int) -> list[_Layer]:
        return [_Layer(self._rows, index, self._config, self._keeps_rows) for index in range(count)]

    @property
    def cache(self) -> Cache:
        """The kvcache.Cache underneath, with its statistics and faults. Growing replaces it."""
        return self._rows.pages.cache

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Stores a layer's new rows, and returns all of its rows as read back from pages.

        With the "kvcache" attention they are read only if something else uses them.
        """
        if not 0 <= layer_idx < len(self.layers):
            raise ValueError(
                f"layer: got {layer_idx}, needs one of the config's {len(self.layers)}"
            )
        self._just_prefilled = False
        layer: _Layer = self.layers[layer_idx]
        return layer.update(key_states, value_states)

    def prefill(
        self,
        model: transformers.PreTrainedModel,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        salt: str = "",
    ) -> list[int]:
        """Starts over with these prompts, and returns how many tokens of each were already cached.

        It runs the model on the rest but for the last token, so follow it with `model.generate` on
        the same inputs. Pages are shared only under the same model, weights and `salt`: name an
        adapter or a tenant there. If a pass fails, the cache is left with no rows.
        """
        hits = _prefix.prefill(self, self._rows, model, input_ids, attention_mask, salt)
        self._just_prefilled = True
        return hits

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Assisted decoding calls this, and then runs the whole prompt whatever the cache holds."""
        # Later releases pause around a first pass that has no drafts, and call again after it.
        resumes = self._recording_paused
        self._recording_paused = kwargs.get("recurrent_states_to_keep") == 0
        if self._just_prefilled:
            self.reset()
        elif (held := self.get_seq_length()) and not resumes:
            raise ValueError(
                f"cache: got one that holds {held} tokens, but assisted decoding would run them "
                "again; call reset() first"
            )
        self._rows.records_past = not self._recording_paused

    def reset(self) -> None:
        """Drops all rows. Prefixes stay cached until their pages are needed."""
        self._rows.replace([], 0)
        self._rows.records_past = False

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last -tokens_to_remove tokens of every row.

        Sliding layers that give pages back, and exact rows, limit that to about the last pass.
        """
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove: got {tokens_to_remove}, needs 0 or less")
        self._rows.drop_last(-int(tokens_to_remove))

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keeps these rows. Rows that repeat share their pages."""
        if self._rows.rows:
            rows = torch.arange(len(self._rows.rows))
            self._rows.select(rows[torch.as_tensor(indices).cpu()].tolist())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if integer("repeats", repeats) < 1:
            raise ValueError(f"repeats: got {repeats}, needs 1 or more")
        self.batch_select_indices(torch.arange(len(self._rows.rows)).repeat_interleave(repeats))

    @property
    def batch_size(self) -> int:
        return len(self._rows.rows) or -1

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedCache:
        twin = object.__new__(type(self))
        twin.__dict__ = dict(vars(self))
        twin._rows = self._rows.copy()
        twin.layers = twin._make_layers(len(self.layers))
        for layer, own in zip(twin.layers, self.layers, strict=True):
            layer.is_initialized = own.is_initialized
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a PagedCache cannot be pickled or shallowly copied; copy.deepcopy forks it"
        )

    def __repr__(self) -> str:
        return (
            f"<PagedCache of {self._formats[0]} keys and {self._formats[1]} values: "
            f"{len(self._rows.rows)} rows of {self.get_seq_length()} tokens>"
        )
