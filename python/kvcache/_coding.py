"""What a store applies to a layer's rows, and a read must undo."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from kvcache import _arrays
from kvcache._arrays import Array

_FIELDS = ("scale", "rotation", "channel_offset", "channel_scale")


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerCoding:
    """The static scale, rotation and channel tables with which a layer's rows are stored.

    Pages do not record these, and every read needs them. Give a coding to a `CacheGroup`, and the
    cache applies it in each store, read and attention. On your own pages, give it to an
    `AttentionSource`. `DecodeOptions` has the full rules for each field.
    """

    scale: float | Array | None = None
    """The static formats' scale, as a number or as float32 with one value or one for each head."""
    rotation: int | Array | None = None
    """The size of a Hadamard rotation (16, 32, 64 or 128), or your own orthogonal matrix."""
    channel_offset: Array | None = None
    """The float32 `[dim]` or `[heads, dim]` offsets that a store subtracts."""
    channel_scale: Array | None = None
    """The float32 `[dim]` or `[heads, dim]` scales that a store divides by."""


Codings: TypeAlias = "LayerCoding | Sequence[LayerCoding | None] | None"
"""No coding, one coding for all of a group's layers, or a list with one for each layer."""


def options_of(name: str, coding: LayerCoding | None) -> dict[str, Any]:
    if coding is None:
        return {}
    _arrays.expect(name, coding, (LayerCoding,), "a LayerCoding")
    return {field: getattr(coding, field) for field in _FIELDS}


def options_of_each(name: str, codings: Codings) -> list[dict[str, Any]]:
    if codings is None or isinstance(codings, LayerCoding):
        return [] if codings is None else [options_of(name, codings)]
    _arrays.expect(name, codings, (list, tuple), "a LayerCoding, or a list with one for each layer")
    return [options_of(name, coding) for coding in codings]


def with_coding(coding: LayerCoding | None, options: Any) -> Any:
    """The caller's options, with the layer's coding if it has one."""
    if coding is None:
        return options
    given = {} if options is None else _arrays.expect("options", options, (dict,), "a dict")
    for field in _FIELDS:
        if given.get(field) is not None:
            raise ValueError(f"{field}: got one, but the layer has a coding of its own")
    return {**given, **options_of("coding", coding)}
