"""The extension's submodule, under a name that can have a stub file of its own."""

from kvcache._core.stores import *  # noqa: F403
