"""One engine at a time, each in a new process, so that each has the whole card."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")

_ENVIRONMENT = {
    # These keep vLLM on loopback, and its usage statistics off.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that the caller takes each step.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # Its first use compiles for minutes.
}
_USUAL = {
    "skip_tokenizer_init": True,
    "gpu_memory_utilization": 0.85,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    "kernel_config": {"enable_jit_warmup": False},
}


def on_new_engine(work: Callable[[Any], _Result], **options: Any) -> _Result:
    """Returns work(vllm.LLM(**options))."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_run, work, _USUAL | options).result()


def _run(work: Callable[[Any], _Result], options: dict[str, Any]) -> _Result:
    os.environ.update(_ENVIRONMENT)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM's log stays out of the table.
    import vllm

    llm = vllm.LLM(**options)
    try:
        return work(llm)
    finally:
        llm.llm_engine.engine_core.shutdown()
