"""Import this, and torch.compile traces kvcache's operations with no graph break.

They all become one custom operator. A call's tensors and numbers are its arguments, and a constant
string says where each goes. Outside torch.compile, calls still go straight to the kernels.
"""

from __future__ import annotations

import ast
import functools
from typing import Any

import torch

from kvcache import _core, _launch, _layout
from kvcache._faults import RECORDS, FaultRecord
from kvcache._layout import PageLayout

__all__: list[str] = []

# The arguments of each function of the extension that it writes, beyond any clip mask.
_OUTPUTS = {
    "store": (1,),
    "store_kv": (1, 5),
    "store_quantized": (1,),
    "gather": (3,),
    "dequantize": (3,),
    "copy_pages": (1,),
    "clear_pages": (1,),
    "quantize": (1,),
    "dequantize_dense": (2,),
    "tile_scales": (1,),
    "untile_scales": (1,),
    "matmul": (2,),
    "compress": (5,),
    "compress_store": (1, 4),
}


def _flatten(value: Any, written: bool, lists: dict[str, list[Any]]) -> str:
    """Moves a value's leaves to `lists`, and returns a Python literal of (kind, content)."""
    if isinstance(value, tuple | list):
        items = "".join([_flatten(item, written, lists) + "," for item in value])
        return f"('tuple',({items}))"
    if isinstance(value, dict):
        items = ""
        for key, item in value.items():
            items += f"{key!r}:{_flatten(item, written or key == 'clip_mask', lists)},"
        return "('dict',{" + items + "})"
    if isinstance(value, PageLayout):
        return f"('layout',{_layout.spec_of(value)!r})"
    if value is None or isinstance(value, bool | str):
        return f"('constant',{value!r})"
    if isinstance(value, FaultRecord):
        return f"('faults',{_flatten(value._number, False, lists)})"
    if isinstance(value, torch.Tensor):
        kind = "outputs" if written else "inputs"
    else:
        kind = "floats" if isinstance(value, float) else "ints"
    lists[kind].append(value)
    return f"('{kind}',{len(lists[kind]) - 1})"


_parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)
_layout_from = functools.lru_cache(maxsize=1024)(_layout.layout_from)


def _rebuild(node: tuple[str, Any], lists: dict[str, list[Any]]) -> Any:
    kind, content = node
    if kind in lists:
        return lists[kind][content]
    if kind == "tuple":
        return tuple(_rebuild(item, lists) for item in content)
    if kind == "dict":
        return {key: _rebuild(item, lists) for key, item in content.items()}
    if kind == "layout":
        return _layout_from(*content)
    return RECORDS[_rebuild(content, lists)] if kind == "faults" else content


def _run(
    name: str,
    plan: str,
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    ints: list[int],
    floats: list[float],
) -> None:
    lists: dict[str, list[Any]]
    lists = {"inputs": inputs, "outputs": outputs, "ints": ints, "floats": floats}
    getattr(_core, name)(*[_rebuild(node, lists) for node in _parse(plan)])


# Plain registration costs far less per call than torch.library.custom_op.
_LIBRARY = torch.library.Library("kvcache", "DEF")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "launch(str name, str plan, Tensor[] inputs, Tensor(a!)[] outputs, SymInt[] ints, "
    "float[] floats) -> ()"
)
_LIBRARY.impl("launch", _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("kvcache::launch", lambda *_: None, lib=_LIBRARY)


def _trace(name: str, arguments: tuple[Any, ...]) -> bool:
    if not torch.compiler.is_dynamo_compiling():
        return False
    lists: dict[str, list[Any]] = {"inputs": [], "outputs": [], "ints": [], "floats": []}
    plan = ""
    for index, argument in enumerate(arguments):
        plan += _flatten(argument, index in _OUTPUTS[name], lists) + ","
    inputs = [tensor.detach() for tensor in lists["inputs"]]
    torch.ops.kvcache.launch(name, plan, inputs, lists["outputs"], lists["ints"], lists["floats"])
    return True


torch.compiler.assume_constant_result(_layout.plane_rows)  # type: ignore[no-untyped-call]
_launch.tracer = _trace
