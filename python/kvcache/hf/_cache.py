from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from kvcache._arrays import integer
from kvcache._cache import Cache
from kvcache._calibration import Calibration, calibration_from
from kvcache._group import CacheGroup
from kvcache._layout import FORMATS
from kvcache.hf import _prefix
from kvcache.hf._coding import Search, coding_of
from kvcache.hf._layer import HybridLayer, PagedLayer, reads_in_place
from kvcache.hf._model import ATTENTION_LAYERS, RECURRENT_LAYERS, layer_kinds, sliding_windows
from kvcache.hf._pages import Pages
from kvcache.hf._plan import Keeping, plan_groups
from kvcache.hf._pool import MOST_TOKENS
from kvcache.hf._rows import Rows
from kvcache.hf._states import States


def _keeping(first: int, recent: int, format: str) -> Keeping:
    for name, count in ("keep_first", first), ("keep_recent", recent):
        if not 0 <= integer(name, count) <= MOST_TOKENS:
            raise ValueError(f"{name}: got {count}, needs 0 to {MOST_TOKENS}")
    if format not in (formats := [one for one in FORMATS if not one.endswith("_static")]):
        raise ValueError(f"keep_format: got {format!r}, needs one of {', '.join(formats)}")
    return Keeping(first, recent, format)


class PagedCache(transformers.Cache):
    """Keeps a model's keys and values in quantized pages. Pass it to the model as `cache`.

    After `model.set_attn_implementation("kvcache")`, decoding reads the pages in place, and sliding
    layers give theirs back. `copy.deepcopy` gives a cache that shares the pool and the pages. A
    hybrid model's recurrent state is kept too, and `prefill` reuses snapshots of it.

    Transformers before 5.24 calls the model's argument `past_key_values`.

    Args:
        config: The model's own `config` object, from which the cache learns its layers and which
            attention is in use.
        format: The format of the keys, and by default of the values.
        max_tokens: The pool's size, over all rows and beams, in pages of 16 tokens. The first
            forward pass allocates it, on the device of the keys. With None it grows as needed.
        value_format: The format of the values, if it differs from `format`.
        rotate: Whether quantized keys take a Hadamard rotation. It can harm `fp8` keys that have a
            large bias, unless they are calibrated.
        search: How hard the NVFP4 formats look for block scales: "none", "quick" or "thorough".
        calibration: The result of `calibrate`, a `kvcache.Calibration`, or the path of its file.
            Four-bit keys need it to be accurate.
        keep_first: Each query reads this many of its row's first tokens from a second copy, in
            `keep_format`. It needs the "kvcache" attention.
        keep_recent: Each query reads this many of its row's latest tokens from that copy too.
        keep_format: The format of the second copy.

    Raises:
        ValueError: An argument is out of range, or the model is not decoder-only, has no attention
            layers, or has layers of a kind that this cache cannot serve.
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
        self._kinds = layer_kinds(config)
        layers = sum(kind in ATTENTION_LAYERS for kind in self._kinds)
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

        def make_pages(keys: Tensor, values: Tensor, recurrent: Sequence[CacheGroup]) -> Pages:
            # With any other attention a sliding layer keeps all its tokens, so any crop works.
            slides = reads_in_place(text_config)
            windows = [window if slides else None for window in sliding_windows(config)]
            plan = plan_groups(windows, codings, keeping)
            return Pages(plan, keeping, max_tokens, keys, values, recurrent)

        self._formats, self._config = (format, value_format), text_config
        self._keeps_rows = bool(keep_first or keep_recent)
        self._just_prefilled = False
        self._recording_paused = False
        self._is_hybrid = any(kind in RECURRENT_LAYERS for kind in self._kinds)
        self._rows = Rows(layers, make_pages, self._is_hybrid)
        super().__init__(layers=[])
        self._make_layers()

    def _make_layers(self) -> None:
        """With no recurrent state. Layers that keep nothing get what the stock cache gives them."""
        states = {"number_of_states": getattr(self._config, "number_of_conv_states", 1)}
        self.layers: list[Any] = []
        paged = 0
        for kind in self._kinds:
            if kind not in ATTENTION_LAYERS:
                self.layers.append(LinearAttentionLayer(**states))
                continue
            place = self._rows, paged, self._config, self._keeps_rows
            both = kind in RECURRENT_LAYERS
            self.layers.append(HybridLayer(*place, **states) if both else PagedLayer(*place))
            paged += 1
        self._states = States(self.layers)

    def _attention_layer_for(self, layer_idx: int) -> int:
        """Only those count tokens: the nearest at or before this one, or else the first."""
        if layer_idx >= len(self.layers) or isinstance(self.layers[layer_idx], PagedLayer):
            return layer_idx
        paged = [index for index, kind in enumerate(self._kinds) if kind in ATTENTION_LAYERS]
        return max((index for index in paged if index < layer_idx), default=paged[0])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """How many tokens each row holds, padding included."""
        return int(super().get_seq_length(self._attention_layer_for(layer_idx)))

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """The length and the offset of the keys that a layer's attention mask must cover."""
        length, offset = super().get_mask_sizes(query_length, self._attention_layer_for(layer_idx))
        return length, offset

    @property
    def is_croppable(self) -> bool:
        """Whether `crop` works, which it does unless the model has recurrent layers."""
        return not self._is_hybrid

    def _refuse_going_back(self, what: str) -> None:
        if self._is_hybrid:
            raise ValueError(f"{what}: got a model with recurrent state, which cannot go back")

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
        if self._kinds[layer_idx] not in ATTENTION_LAYERS:
            raise ValueError(f"layer: got {layer_idx}, needs one that the config gives attention")
        self._just_prefilled = False
        layer: PagedLayer = self.layers[layer_idx]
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
        hits = _prefix.prefill(
            self, self._rows, self._states, model, input_ids, attention_mask, salt
        )
        self._just_prefilled = True
        return hits

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Keeps enough rows for `crop` to undo a pass of any length.

        Assisted decoding calls this, and then runs the whole prompt whatever the cache holds. So
        it raises ValueError if the cache holds tokens, unless `prefill` put them there.
        """
        self._refuse_going_back("assisted decoding")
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
        self._rows.clear()
        self._states.clear()
        self._rows.records_past = False

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last -tokens_to_remove tokens of every row.

        Sliding layers that give pages back, and exact rows, limit that to about the last pass.
        """
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove: got {tokens_to_remove}, needs 0 or less")
        if tokens_to_remove < 0:
            self._refuse_going_back("crop")
        self._rows.drop_last(-int(tokens_to_remove))

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keeps these rows. Rows that repeat share their pages."""
        if self._rows.rows:
            rows = torch.arange(len(self._rows.rows))[torch.as_tensor(indices).cpu()]
            self._rows.select(rows.tolist())
            self._states.select(rows)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Makes row i a fork of row `beam_idx[i]`, for beam search. No page is copied."""
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Replaces each row with `repeats` forks of it, which share its pages."""
        if integer("repeats", repeats) < 1:
            raise ValueError(f"repeats: got {repeats}, needs 1 or more")
        self.batch_select_indices(torch.arange(len(self._rows.rows)).repeat_interleave(repeats))

    @property
    def batch_size(self) -> int:
        """The number of rows, or -1 if there are none, as Transformers expects."""
        return len(self._rows.rows) or -1

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedCache:
        """Forks every row. The copy shares the pool, so use both from one thread."""
        twin = object.__new__(type(self))
        twin.__dict__ = dict(vars(self))
        twin._rows = self._rows.copy()
        twin._make_layers()
        twin._states.copy_from(self._states)
        for layer, own in zip(twin.layers, self.layers, strict=True):
            if isinstance(own, PagedLayer):
                layer.is_initialized = own.is_initialized
        return twin

    def __reduce__(self) -> NoReturn:
        """Raises TypeError, since the pool cannot be pickled or shallowly copied."""
        raise TypeError(
            "a PagedCache cannot be pickled or shallowly copied; copy.deepcopy forks it"
        )

    def __repr__(self) -> str:
        return (
            f"<PagedCache of {self._formats[0]} keys and {self._formats[1]} values: "
            f"{len(self._rows.rows)} rows of {self.get_seq_length()} tokens>"
        )
