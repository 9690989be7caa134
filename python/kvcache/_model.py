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
    """The keyword options of `Model.preset` and `Model.from_config`.

    The keys are:

    - `format`, `value_format`, `window_format`, `indexer_format`: the formats of the rows.
    - `state_dtype`: the dtype of recurrent matrices, and of the compressors' inputs.
    - `tensor_parallel`: the number of ranks, of which the groups are one rank's.
    - `keep_first`, `keep_recent`, `keep_format`: exact rows, as in `CacheGroup`.
    - `rows_per_page`: the tokens in a page, and between snapshots of recurrent state.
    - `draft_layers`: adds the layers that predict drafts.
    - `state_in_place`: makes a step write the slot of recurrent state that it reads.
    """

    format: str | None
    """The format of the rows.

    The default is the format that FlashMLA reads for DeepSeek's models, and otherwise `fp8`.
    """
    value_format: str | None
    """The format of the values. The default is `format`."""
    window_format: str | None
    """The format of a sliding window's keys. The default is `format`."""
    indexer_format: str | None
    """The format of the keys of a sparse-attention indexer. The default is `fp8_pow2`."""
    state_dtype: Any
    """The dtype of recurrent matrices and of the compressors' inputs, float32 by default."""
    tensor_parallel: int
    """The number of ranks, 1 by default. Each has its share of the heads, and at least one."""
    keep_first: int
    """How many of a sequence's first rows have an exact copy, as in `CacheGroup`."""
    keep_recent: int
    """How many of a sequence's latest rows have an exact copy, as in `CacheGroup`."""
    keep_format: str
    """The format of the exact copy. The default is `bf16`."""
    rows_per_page: int
    """The tokens in a page, in the groups that have a row for each token. The default is 64.

    Snapshots of recurrent state are the same distance apart.
    """
    draft_layers: bool
    """Whether to add the multi-token prediction (MTP) layers, numbered after the model's last."""
    state_in_place: bool
    """Whether a step writes the slot of state that it reads, as `Recurrence.in_place` does."""


@dataclass(frozen=True)
class ModelGroup:
    """One of a model's cache groups, with its role and the model's layers that are in it."""

    name: str
    """What the group holds, as `Model.site_of` takes it.

    - "kv" has every token's keys and values, or MLA's latent row.
    - "window" has the same for a sliding window, or for chunked attention.
    - "recurrent" has recurrent state.
    - "indexer" has the keys by which sparse attention chooses its rows.
    - "csa" and "hca" have DeepSeek-V4's compressed entries. "csa_state", "hca_state" and
      "indexer_state" have the state pages of its compressors.
    - DeepSeek-V4.1 has "entries_2", "entries_2_state", "indexer_2", "entries_1" and "indexer_1",
      which are named by their ratio.

    Where layers of one kind differ in shape, several groups have the same name.
    """
    group: CacheGroup
    """The group itself, with no pages yet. `Model.fit` gives it some."""
    layers: tuple[int, ...]
    """The model's index of each of the group's layers."""


class Model:
    """The cache groups that a model's architecture needs.

    Make one with `preset` or `from_config`, and not with the constructor. `fit` then sizes the
    groups for a `Cache`, and `site_of` finds each of the model's layers in them.
    """

    def __init__(self, native: _core.Model, /) -> None:
        self._native = _arrays.expect("Model", native, (_core.Model,), "preset or from_config")
        self.groups = tuple(
            ModelGroup(named["name"], group_from(named["group"]), tuple(named["layers"]))
            for named in native.groups()
        )
        """The model's groups, as a tuple of `ModelGroup` in the order that a cache numbers them."""
        self.assumptions = tuple(native.assumptions())
        """Sentences that say what was guessed from the config, and which keys were unknown.

        The tuple is empty for a known architecture with its usual keys. Otherwise read it before
        you trust the groups.
        """

    @classmethod
    def preset(cls, name: str, **options: Unpack[ModelOptions]) -> Model:
        """Returns a built-in model.

        Args:
            name: "llama-3-8b" (or "gqa"), "deepseek-v3.2", "deepseek-v4-flash", "deepseek-v4-pro"
                or "deepseek-v4.1-flash".
            **options: The keys of `ModelOptions`.

        Raises:
            ValueError: If there is no such preset.
        """
        _arrays.expect("name", name, (str,), "a str")
        return cls(_make(True, _checks.encoded("name", name), options))

    @classmethod
    def from_config(cls, config: Any, **options: Unpack[ModelOptions]) -> Model:
        """Reads a model's groups from its Hugging Face config.

        An unknown architecture is read by general rules, and `assumptions` says what was guessed.

        Args:
            config: A Transformers config, its dict, or the path of a `config.json` or its folder.
            **options: The keys of `ModelOptions`.

        Raises:
            ValueError: If the config is invalid, or shows state that the groups would leave out,
                such as cross attention or an unknown recurrent layer.
            OSError: If the file cannot be read.
        """
        if isinstance(config, str | os.PathLike):
            return cls(_from_file(Path(config), options))
        values = config.to_dict() if hasattr(config, "to_dict") else config
        _arrays.expect("config", values, (Mapping,), "a config, a dict or a path")
        return cls(
            _make(False, json.dumps(dict(values), default=str, skipkeys=True).encode(), options)
        )

    def site_of(self, layer: int, name: str) -> Site:
        """Returns the place in the cache of one of the model's layers.

        Layers may share a site, as DeepSeek-V4.1's do. The first layer that has the site writes it,
        and later layers only read it. A layer with compressed entries and no indexer attends to the
        slots that the latest indexer chose.

        Args:
            layer: The layer's index in the model.
            name: The `ModelGroup.name` of the group to look in.

        Raises:
            ValueError: If the layer has no site in a group of that name.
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
        """Divides a budget of memory among the model's groups.

        This is `kvcache.fit` on those groups, with the same arguments and errors. Pass the result's
        `groups` to `Cache`.
        """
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
