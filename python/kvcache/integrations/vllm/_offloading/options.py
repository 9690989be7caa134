"""The connector's `kv_connector_extra_config`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from kvcache import _checks

# vLLM's scheduler reads these itself.
_OF_VLLM = ("offload_prompt_only", "access_mode", "sync_load_budget_bytes")
_CHOICES = {
    "compress": (None, "nvfp4", "nvfp4_refined", "fp8"),
    "eviction": ("adaptive", "lru"),
}


@dataclass(frozen=True)
class Options:
    host_memory: int
    compress: str | None = None
    eviction: str = "adaptive"
    store: str | None = None
    store_env: str | None = None
    weights: str | None = None
    timeout: float = 2.0
    threads: int = 4

    @property
    def has_store(self) -> bool:
        return self.store is not None or self.store_env is not None

    def store_url(self) -> str | None:
        """Returns the store's URL. Only workers call this, so only they need `store_env` set."""
        if self.store_env is None:
            return self.store
        if not (url := os.environ.get(self.store_env)):
            raise ValueError(f"store_env: got {self.store_env!r}, but that variable is not set")
        return url


def options_from(given: Mapping[str, Any]) -> Options:
    """Reads the options, and refuses unknown ones, which would cost hits unnoticed."""
    names = [field.name for field in fields(Options)]
    for name in given:
        if name not in (*names, *_OF_VLLM):
            raise ValueError(
                f"KvcacheConnector: got the option {name!r}, "
                f"needs one of {', '.join((*names, *_OF_VLLM))}"
            )
    if "host_memory" not in given:
        raise ValueError('KvcacheConnector: needs the option host_memory, such as "64GiB"')
    size = given["host_memory"]
    if type(size) not in (int, str) or (size := _checks.byte_size("host_memory", size)) < 1:
        raise ValueError(f'host_memory: got {size!r}, needs a size such as "64GiB"')
    own = {name: value for name, value in given.items() if name in names}
    options = Options(**own | {"host_memory": size})

    for name, choices in _CHOICES.items():
        if (value := getattr(options, name)) not in choices:
            raise ValueError(
                f"{name}: got {value!r}, needs one of {', '.join(filter(None, choices))}"
            )
    for name in ("store", "store_env", "weights"):
        if not isinstance(value := getattr(options, name), str | None) or value == "":
            raise ValueError(f"{name}: needs a string that is not empty")
    if options.store is not None and options.store_env is not None:
        raise ValueError("store, store_env: got both, needs one at most")
    if type(options.timeout) not in (int, float) or not 0.001 <= options.timeout <= 86400:
        raise ValueError(f"timeout: got {options.timeout!r}, needs 0.001 to 86400 seconds")
    if type(options.threads) is not int or not 1 <= options.threads <= 64:
        raise ValueError(f"threads: got {options.threads!r}, needs an integer from 1 to 64")
    return options
