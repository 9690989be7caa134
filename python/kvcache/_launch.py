"""The one way from the package's functions to the kernels."""

from typing import Any

from kvcache import _core

# Set by kvcache.torch_ops. It returns True if it recorded the call for torch.compile.
tracer: Any = None


def launch(name: str, *arguments: Any) -> None:
    if tracer is None or not tracer(name, arguments):
        getattr(_core, name)(*arguments)
