"""The single path from the package's functions to the kernels, or to a tracer's operators."""

import importlib
import sys
from typing import Any

from kvcache import _core

# Set by kvcache.torch_ops.
tracer: Any = None


def is_tracing() -> bool:
    # A tracer such as make_fx sees only operators, and would leave out a direct call unnoticed.
    if (
        tracer is None
        and (torch := sys.modules.get("torch"))
        and torch._C._len_torch_dispatch_stack()
    ):
        importlib.import_module("kvcache.torch_ops")
    return tracer is not None and bool(tracer.is_tracing())


def launch(name: str, *arguments: Any) -> None:
    if not (is_tracing() and tracer.trace(name, arguments)):
        getattr(_core, name)(*arguments)
