"""Converts an operation's arguments to the flat ones of a torch.library schema, and back."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from kvcache._faults import RECORDS, FaultRecord
from kvcache._layout import PageLayout, spec_of

# In a schema, each becomes Tensor(a!) with a letter of its own.
WRITTEN = "Tensor!"
_PLANES = ("codes", "block_scales", "row_scales", "refinement", "tail")


class Operand:
    """One argument of an operation. `types` has the schema's type for each of its flat fields."""

    def __init__(self, prefix: str, types: Mapping[str, str]) -> None:
        self.prefix = prefix
        self.types = types

    def flatten(self, value: Any) -> dict[str, Any]:
        return dict(value)

    def rebuild(self, fields: dict[str, Any]) -> Any:
        """Undoes `flatten`. `fields` has only the flat fields that are not None."""
        return fields


class Plain(Operand):
    def __init__(self, name: str, type: str = "Tensor") -> None:
        super().__init__("", {name: type})
        self.name = name

    def flatten(self, value: Any) -> dict[str, Any]:
        return {self.name: value}

    def rebuild(self, fields: dict[str, Any]) -> Any:
        return fields.get(self.name)


class Alpha(Operand):
    def __init__(self) -> None:
        super().__init__("", {"alpha": "float?", "alpha_tensor": "Tensor?"})

    def flatten(self, value: Any) -> dict[str, Any]:
        return {"alpha_tensor" if isinstance(value, torch.Tensor) else "alpha": value}

    def rebuild(self, fields: dict[str, Any]) -> Any:
        return fields.get("alpha_tensor", fields.get("alpha"))


class Layout(Operand):
    _made = staticmethod(functools.lru_cache(maxsize=1024)(PageLayout))

    def __init__(self, prefix: str = "") -> None:
        sizes = dict.fromkeys(("dim", "heads", "rows_per_page"), "int")
        super().__init__(prefix, {"format": "str", **sizes, "head_order": "str"})

    def flatten(self, value: Any) -> dict[str, Any]:
        return spec_of(value)

    def rebuild(self, fields: dict[str, Any]) -> Any:
        return self._made(**fields)


class Planes(Operand):
    def __init__(self, type: str) -> None:
        super().__init__("", dict.fromkeys(_PLANES, f"{type}?"))


class Quantized(Operand):
    def __init__(self, type: str, prefix: str = "") -> None:
        scalars = {"format": "str?", "block_size": "int?", "tiled": "bool?"}
        super().__init__(prefix, scalars | dict.fromkeys(_PLANES, f"{type}?"))

    def flatten(self, value: Any) -> dict[str, Any]:
        if value is None:
            return {}
        scalars = {name: value[name] for name in ("format", "block_size", "tiled")}
        return {**scalars, **value["planes"]}

    def rebuild(self, fields: dict[str, Any]) -> Any:
        planes = {name: fields.pop(name) for name in _PLANES if name in fields}
        return fields | {"planes": planes} if fields else None


class Selection(Operand):
    def __init__(self) -> None:
        arrays = ("slots", "page_table", "lengths", "offsets", "positions")
        sizes = {"max_length": "SymInt?", "total": "SymInt?"}
        super().__init__("", dict.fromkeys(arrays, "Tensor?") | sizes)


class ListOf(Operand):
    """A list of tuples of these operands. Each of their fields becomes a list."""

    def __init__(self, *operands: Operand) -> None:
        fields = {one.prefix + name: type for one in operands for name, type in one.types.items()}
        super().__init__("", {name: f"{type}[]" for name, type in fields.items()})
        self.operands = operands

    def flatten(self, value: Any) -> dict[str, Any]:
        lists: dict[str, list[Any]] = {name: [] for name in self.types}
        for item in value:
            for operand, argument in zip(self.operands, item, strict=True):
                fields = operand.flatten(argument)
                for name in operand.types:
                    lists[operand.prefix + name].append(fields.get(name))
        return lists

    def rebuild(self, fields: dict[str, Any]) -> Any:
        def one_of(operand: Operand, item: dict[str, Any]) -> Any:
            own = {name: item[operand.prefix + name] for name in operand.types}
            return operand.rebuild({name: x for name, x in own.items() if x is not None})

        items = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
        return [tuple(one_of(operand, item) for operand in self.operands) for item in items]


LAUNCH = {"faults": "int?", "check_duplicates": "bool?", "release_early": "bool?"}
DECODING = {
    "scale": "float?",
    "scale_tensor": "Tensor?",
    "rotation": "int?",
    "rotation_tensor": "Tensor?",
    "channel_offset": "Tensor?",
    "channel_scale": "Tensor?",
}
ENCODING = DECODING | {
    "ties": "str?",
    "search": "str?",
    "clip_mask": f"{WRITTEN}?",
    "norm_weight": "Tensor?",
    "norm_epsilon": "float?",
    "rope_cos": "Tensor?",
    "rope_sin": "Tensor?",
    "positions": "Tensor?",
    "rope_pairing": "str?",
}


class Options(Operand):
    """A graph cannot hold a FaultRecord, so `faults` is the record's number in this process."""

    def flatten(self, value: Any) -> dict[str, Any]:
        fields = {}
        for name, option in value.items():
            if name == "rope" and option is not None:
                fields["rope_cos"], fields["rope_sin"] = option
            elif isinstance(option, FaultRecord):
                fields[name] = option._number
            elif name in ("scale", "rotation") and isinstance(option, torch.Tensor):
                fields[f"{name}_tensor"] = option
            elif option is not None:
                fields[name] = option
        return fields

    def rebuild(self, fields: dict[str, Any]) -> Any:
        options = {name.removesuffix("_tensor"): option for name, option in fields.items()}
        if "rope_cos" in options:
            options["rope"] = options.pop("rope_cos"), options.pop("rope_sin", None)
        if "faults" in options:
            options["faults"] = RECORDS.get(options["faults"])
            if options["faults"] is None:
                raise ValueError(
                    "faults: got a graph whose FaultRecord is gone, needs it kept alive"
                )
        return options
