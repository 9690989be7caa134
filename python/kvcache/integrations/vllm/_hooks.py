"""Where the plug-in joins vLLM. Every server runs this module, so it imports and assumes little.

vLLM lets a plug-in register a dtype, but never picks a plug-in's back end by itself, and has no
callback for a loaded model. So three methods of its platform are wrapped. Each passes on, as it
came, any call that does not concern our dtypes or our connector.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVQuantMode

from kvcache.integrations.vllm._settings import CONNECTOR, DTYPES


@dataclass(frozen=True)
class _DtypeHandler:
    name: str

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> Any:
        return KVQuantMode.CUSTOM


def install() -> None:
    """Hooks into vLLM. The dtypes come last, so none is offered unless every hook is in place."""
    if all(map(is_known_kv_cache_dtype, DTYPES)):
        return
    _wrap("get_attn_backend_cls", _choose_backend)
    _wrap("check_and_update_config", _check_config)
    _wrap("update_block_size_for_backend", _prepare_layers)
    module = f"{__package__}._offloading.connector"
    KVConnectorFactory.register_connector(CONNECTOR, module, CONNECTOR)
    for name in DTYPES:
        register_kv_cache_dtype(name)(functools.partial(_DtypeHandler, name))


_Hook = Callable[[Callable[[], Any], Iterable[Any]], Any]


def _wrap(name: str, hook: _Hook) -> None:
    """Wraps a method of vLLM's platform. `hook` gets the bound original call and its arguments."""
    method = getattr(current_platform, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return hook(lambda: method(*args, **kwargs), (*args, *kwargs.values()))

    setattr(current_platform, name, wrapped)


def _is_ours(dtype: Any) -> bool:
    return isinstance(dtype, str) and dtype in DTYPES


def _config_that_uses_us(arguments: Iterable[Any]) -> Any:
    for config in arguments:
        target = getattr(getattr(config, "cache_config", None), "cache_dtype", None)
        draft = getattr(getattr(config, "speculative_config", None), "kv_cache_dtype", None)
        if _is_ours(target) or _is_ours(draft):
            return config
    return None


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _choose_backend(vllms_own: Callable[[], Any], arguments: Iterable[Any]) -> Any:
    for needs in arguments:
        if _is_ours(getattr(needs, "kv_cache_dtype", None)):
            return _module("_backend").path_of_backend(needs)
    return vllms_own()


def _check_config(vllms_own: Callable[[], Any], arguments: Iterable[Any]) -> Any:
    for config in arguments:
        transfer = getattr(config, "kv_transfer_config", None)
        if transfer and transfer.kv_connector == CONNECTOR:  # Before any weights are loaded.
            _module("_offloading.options").options_from(transfer.kv_connector_extra_config)
    if (config := _config_that_uses_us(arguments)) is not None:
        _module("_startup").check_config(config)
    return vllms_own()


def _prepare_layers(vllms_own: Callable[[], Any], arguments: Iterable[Any]) -> Any:
    """Runs in each worker once its model is loaded, before it reports its layers' needs."""
    result = vllms_own()
    if (config := _config_that_uses_us(arguments)) is not None:
        _module("_startup").prepare_layers(config)
    return result
