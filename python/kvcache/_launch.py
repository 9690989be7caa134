"""The one way from the package's functions to the kernels."""

import importlib
import sys
from typing import Any

from kvcache import _core

# Set by kvcache.torch_ops. It returns True if it gave the call to one of its operators.
tracer: Any = None


def launch(name: str, *arguments: Any) -> None:
    # A tracer such as make_fx sees only operators, and would leave out a direct call unnoticed.
    if (
        tracer is None
        and (torch := sys.modules.get("torch"))
        and torch._C._len_torch_dispatch_stack()
    ):
        importlib.import_module("kvcache.torch_ops")
    if tracer is None or not tracer(name, arguments):
        getattr(_core, name)(*arguments)
