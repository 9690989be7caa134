"""Each channel's offset and scale for a model's keys and values, and the codings that use them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kvcache import _arrays, _core
from kvcache._arrays import Array
from kvcache._coding import LayerCoding
from kvcache._group import CacheGroup

_TABLES = ("key_offset", "key_scale", "value_offset", "value_scale")


class Calibration:
    """An offset and a scale for each channel of a model's keys and values.

    The tables even out outlier channels before rows are quantized. Pass a calibration to `Cache`,
    or call `apply` on each group. It holds a checked copy of the tables, can be pickled, and needs
    neither PyTorch nor Transformers.

    Args:
        tables: "key_offset", "key_scale", "value_offset" and "value_scale", as
            `kvcache.hf.calibrate` returns them. Each is a contiguous float array of
            `[layers, heads, dim]`, on any device.

    Raises:
        ValueError: If a table is missing or has the wrong shape, an offset's magnitude is over
            1e30, or a scale is not from 1e-30 to 1e30.
    """

    def __init__(self, tables: Mapping[str, Array]) -> None:
        _arrays.expect("tables", tables, (Mapping,), "the result of calibrate")
        for name in _TABLES:
            if name not in tables:
                raise ValueError(f"tables: got no {name}, needs {', '.join(_TABLES)}")
        self._native = _core.Calibration(dict(tables))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Calibration:
        """Reads a safetensors file, as the command `kvcache calibrate` writes it.

        Raises:
            FileNotFoundError: If there is no such file.
            ValueError: If the file is not a valid calibration.
        """
        _arrays.expect("path", path, (str, os.PathLike), "a path")
        os.stat(path)
        calibration = cls.__new__(cls)
        calibration._native = _core.load_calibration(os.fsencode(path))
        return calibration

    @property
    def tables(self) -> dict[str, Array]:
        """New copies of the four tables by name, as float32 NumPy arrays."""
        return _with_copies(self._native.tables())

    def apply(
        self, group: CacheGroup, *, layers: Sequence[int] | None = None, first_head: int = 0
    ) -> CacheGroup:
        """Returns a copy of `group` whose `key_coding` and `value_coding` use this calibration.

        Each layer gets its channel tables, and a scale of 1 if its format has a static one. Keys
        also get a Hadamard rotation, over the largest power of two up to 128 that divides `dim`.
        Pages of `bf16`, `fp16` or `fp32` get no coding.

        Args:
            group: The group to calibrate.
            layers: The model's index of each of the group's layers, as in `ModelGroup.layers`. By
                default the group must have all the model's layers.
            first_head: The model's index of the group's first head, for a tensor-parallel rank.

        Raises:
            ValueError: If the group's layers, heads or widths do not fit the tables.
        """
        _arrays.expect("group", group, (CacheGroup,), "a CacheGroup")
        chosen = []
        if layers is not None:
            chosen = list(_arrays.expect("layers", layers, (list, tuple, range), "a list of int"))
            if not chosen:
                raise ValueError(
                    f"layers: got none, needs one for each of the group's {group.layers}"
                )
        codings: dict[str, Any] = {
            name: tuple(LayerCoding(**_with_copies(fields)) for fields in each) or None
            for name, each in self._native.apply(group, chosen, first_head).items()
        }
        return replace(group, **codings)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the calibration as its tables."""
        return type(self), (self.tables,)

    def __repr__(self) -> str:
        tables = self.tables
        keys, values = (list(tables[name].shape) for name in ("key_scale", "value_scale"))
        return f"<Calibration: keys of {keys}, values of {values}>"


def calibration_from(given: Calibration | str | os.PathLike[str]) -> Calibration:
    """Returns the Calibration for an argument `calibration`, which may be a path."""
    _arrays.expect("calibration", given, (Calibration, str, os.PathLike), "a Calibration or a path")
    return given if isinstance(given, Calibration) else Calibration.load(given)


def _with_copies(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The extension's tensors as NumPy copies, so that no caller can change the checked ones."""
    return {
        name: _arrays.adopt("numpy", field).copy() if isinstance(field, dict) else field
        for name, field in fields.items()
    }
