"""From a model's architecture to its cache groups, and from a budget to their sizes."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from kvcache import _arrays, _checks, _core
from kvcache._group import CacheGroup, group_from
from kvcache._layers import Site

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ModelOptions(TypedDict, total=False):
    """format: by default what FlashMLA reads for DeepSeek's models, and else fp8.
    value_format, window_format: for values, and for a sliding window's keys; `format` by default.
    indexer_format: fp8_pow2 by default.
    state_dtype: that of the compressors' inputs; float32 by default.
    tensor_parallel: each rank has its share of the heads, and at least one.
    keep_first, keep_recent, keep_format: exact rows, as in CacheGroup.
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


@dataclass(frozen=True)
class ModelGroup:
    """name: "kv", "window", "indexer", "csa", "hca", or one of the last three with "_state".
        V4.1 has "entries_2", "entries_2_state", "indexer_2", "entries_1" and "indexer_1".
    group: with no pages.
    layers: the model's layer for each of the group's.
    """

    name: str
    group: CacheGroup
    layers: tuple[int, ...]


@dataclass(frozen=True)
class Capacity:
    """Groups for a Cache, and what they hold. A token's bytes include its share of checkpoints."""

    groups: list[CacheGroup]
    tokens: int
    host_tokens: int
    bytes_per_token: float
    fixed_bytes: int


class Model:
    """A model's cache groups. Make one with `preset` or `from_config`."""

    def __init__(self, native: _core.Model, /) -> None:
        self._native = _arrays.expect("Model", native, (_core.Model,), "preset or from_config")
        self.groups = tuple(
            ModelGroup(named["name"], group_from(named["group"]), tuple(named["layers"]))
            for named in native.groups()
        )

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
    ) -> Capacity:
        """Shares memory among the groups: a count of bytes, or a size such as "60GiB".

        Windows and exact rows take room for each sequence, and for each token of a step.
        """
        budget = {
            "memory": _checks.byte_size("memory", memory),
            "host_memory": _checks.byte_size("host_memory", host_memory),
            "sequences": sequences,
            "batch_tokens": batch_tokens,
            "checkpoint_tokens": checkpoint_tokens,
        }
        fields = self._native.fit(budget)
        fields["groups"] = list(map(group_from, fields["groups"]))
        return Capacity(**fields)

    def __repr__(self) -> str:
        groups = (f"{g.name} ({len(g.layers)} x {g.group.keys.format})" for g in self.groups)
        return f"<Model: {', '.join(groups)}>"


def _make(preset: bool, text: bytes, options: ModelOptions) -> _core.Model:
    for name in options.keys() - ModelOptions.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    state_dtype = _arrays.float_name(options.get("state_dtype"), "state_dtype")
    defaults = {"tensor_parallel": 1, "keep_first": 0, "keep_recent": 0}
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
