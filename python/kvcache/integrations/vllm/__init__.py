"""The vLLM plug-in, which adds kvcache's KV cache dtypes and its offloading connector.

vLLM loads it by itself once both packages are installed, as in
`vllm serve MODEL --kv-cache-dtype kvcache_nvfp4`. docs/vllm.md describes the dtypes and their
options, and docs/offloading.md the connector.

The names of the dtypes and options are stable API. The modules behind them follow vLLM's
interfaces, and change when those do.
"""

from __future__ import annotations

import importlib
import logging
import multiprocessing

__all__ = ["register"]

_TESTED_VERSION = (0, 35)
_log = logging.getLogger("vllm.plugins.kvcache")  # Under vLLM's logger, which has the handlers.


def register() -> None:
    """Adds the dtypes and the connector to vLLM, which calls this in each of its processes.

    It never raises. It logs a warning if the plug-in cannot be installed, or if this release of
    vLLM is not the tested one.
    """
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
    """Warns only in the process that the user started, and not in its engine and workers."""
    if multiprocessing.parent_process() is None:
        _log.warning("%s", message)
