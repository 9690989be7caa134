"""From a model's architecture to its cache groups."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from kvcache import _arrays, _checks, _core
from kvcache._capacity import Capacity, fit
from kvcache._group import CacheGroup, group_from
from kvcache._layers import Site

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ModelOptions(TypedDict, total=False):
    """format: by default what FlashMLA reads for DeepSeek's models, and else fp8.
    value_format, window_format: for values, and for a sliding window's keys; `format` by default.
    indexer_format: fp8_pow2 by default.
    state_dtype: that of the compressors' inputs, and of recurrent matrices; float32 by default.
    tensor_parallel: each rank has its share of the heads, and at least one.
    keep_first, keep_recent, keep_format: exact rows, as in CacheGroup.
    rows_per_page: of the groups with a row for each token; 64 by default. Recurrent state has
        snapshots as far apart.
    draft_layers: also the layers that predict drafts (MTP), numbered on from the model's last.
    state_in_place: as in Recurrence.
    """

    format: str | None
    value_format: str | None
    window_format: str | None
    indexer_format: str | None
    state_dtype: Any
    tensor_parallel: int
    keep_first: int
    keep_recent: int
    keep_format: str
    rows_per_page: int
    draft_layers: bool
    state_in_place: bool


@dataclass(frozen=True)
class ModelGroup:
    """name: "kv", "window", "recurrent", "indexer", "csa", "hca", or one of the last three with
        "_state". V4.1 has "entries_2", "entries_2_state", "indexer_2", "entries_1" and "indexer_1".
        Where layers of one kind differ in shape, several groups have the same name.
    group: with no pages.
    layers: the model's layer for each of the group's.
    """

    name: str
    group: CacheGroup
    layers: tuple[int, ...]


class Model:
    """A model's cache groups. Make one with `preset` or `from_config`.

    assumptions: what the reader had to guess, and which keys it did not understand, as sentences.
        It is empty for an architecture that the reader knows.
    """

    def __init__(self, native: _core.Model, /) -> None:
        self._native = _arrays.expect("Model", native, (_core.Model,), "preset or from_config")
        self.groups = tuple(
            ModelGroup(named["name"], group_from(named["group"]), tuple(named["layers"]))
            for named in native.groups()
        )
        self.assumptions = tuple(native.assumptions())

    @classmethod
    def preset(cls, name: str, **options: Unpack[ModelOptions]) -> Model:
        """llama-3-8b, deepseek-v3.2, deepseek-v4-flash, deepseek-v4-pro or deepseek-v4.1-flash."""
        _arrays.expect("name", name, (str,), "a str")
        return cls(_make(True, _checks.encoded("name", name), options))

    @classmethod
    def from_config(cls, config: Any, **options: Unpack[ModelOptions]) -> Model:
        """From a Transformers config, its dict, or the path of a config.json or its folder."""
        if isinstance(config, str | os.PathLike):
            return cls(_from_file(Path(config), options))
        values = config.to_dict() if hasattr(config, "to_dict") else config
        _arrays.expect("config", values, (Mapping,), "a config, a dict or a path")
        return cls(
            _make(False, json.dumps(dict(values), default=str, skipkeys=True).encode(), options)
        )

    def site_of(self, layer: int, name: str) -> Site:
        """Where a layer of the model is in the group of that name.

        V4.1's layers share sites: the first layer that has one writes it, and later ones only read
        it. A layer with entries and no indexer takes the latest choice.
        """
        return Site(**self._native.site_of(layer, name))

    def fit(
        self,
        memory: int | str,
        *,
        host_memory: int | str = 0,
        sequences: int = 64,
        batch_tokens: int = 8192,
        checkpoint_tokens: int = 8192,
        context_tokens: int = 2048,
        drafts: int = 0,
    ) -> Capacity:
        """kvcache.fit on the model's groups."""
        return fit(
            [named.group for named in self.groups],
            memory,
            host_memory=host_memory,
            sequences=sequences,
            batch_tokens=batch_tokens,
            checkpoint_tokens=checkpoint_tokens,
            context_tokens=context_tokens,
            drafts=drafts,
        )

    def __repr__(self) -> str:
        groups = (
            f"{g.name} ({len(g.layers)} x {'state' if g.group.state else g.group.keys.format})"
            for g in self.groups
        )
        return f"<Model: {', '.join(groups)}>"


def _make(preset: bool, text: bytes, options: ModelOptions) -> _core.Model:
    for name in options.keys() - ModelOptions.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    state_dtype = _arrays.float_name(options.get("state_dtype"), "state_dtype")
    defaults = {"tensor_parallel": 1, "keep_first": 0, "keep_recent": 0, "rows_per_page": 64}
    defaults |= {"draft_layers": False, "state_in_place": False}
    return _core.Model(preset, text, {**defaults, **options, "state_dtype": state_dtype})


def _from_file(path: Path, options: ModelOptions) -> _core.Model:
    with (path / "config.json" if path.is_dir() else path).open("rb") as file:
        data = file.read(_core.MAX_CONFIG_BYTES + 1)
    shown = repr(str(path))[1:-1]  # With control characters escaped.
    if len(data) > _core.MAX_CONFIG_BYTES:
        raise ValueError(f"config: {shown}: got a file of over {_core.MAX_CONFIG_BYTES} bytes")
    try:
        return _make(False, data, options)
    except ValueError as error:
        raise ValueError(f"{shown}: {error}") from None
