"""`vllm serve MODEL --kv-cache-dtype kvcache_nvfp4`. docs/vllm.md has the dtypes and their options,
and docs/offloading.md the connector.

Those are the promise. The modules here follow vLLM's interfaces, and change when they do.
"""

from __future__ import annotations

import importlib
import logging
import multiprocessing

__all__ = ["register"]

_TESTED_VERSION = (0, 35)
_log = logging.getLogger("vllm.plugins.kvcache")  # Under vLLM's logger, which has the handlers.


def register() -> None:
    """Adds the dtypes and the connector. vLLM calls it in each process, and it never raises."""
    try:
        import vllm

        importlib.import_module(f"{__name__}._hooks").install()
    except Exception as error:  # vLLM calls this for servers that do not use it, too.
        _warn_once(f"kvcache's dtypes are not available with this vLLM: {error!r}")
        return
    if tuple(vllm.__version_tuple__[:2]) != _TESTED_VERSION:
        _warn_once(
            f"kvcache's dtypes are tested with vLLM {'.'.join(map(str, _TESTED_VERSION))}, "
            f"and this is {vllm.__version__}. Other dtypes are not affected."
        )


def _warn_once(message: str) -> None:
    """The engine and its workers are children of the process that the user started."""
    if multiprocessing.parent_process() is None:
        _log.warning("%s", message)
