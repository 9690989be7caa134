"""One engine at a time, each in a new process, so that each has the whole card."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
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
_LLAMA_3_8B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
OFFLOADINGS = "none", "vllm", "exact", "fp8", "nvfp4_refined", "nvfp4"


@contextlib.contextmanager
def random_llama(model: str | None) -> Iterator[dict[str, Any]]:
    """Options for Llama-3-8B's shape, or `model`'s. No time depends on the weights."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaConfig(**_LLAMA_3_8B).save_pretrained(folder)
        yield {"model": model or folder, "load_format": "dummy"}


def offloading(kind: str, host_memory: int) -> dict[str, Any]:
    """Options for one of OFFLOADINGS. All but the first two are ours."""
    if kind == "none":
        return {}
    name, options = "OffloadingConnector", {"cpu_bytes_to_use": host_memory}
    if kind != "vllm":
        compress: dict[str, Any] = {} if kind == "exact" else {"compress": kind}
        name, options = "KvcacheConnector", {"host_memory": host_memory} | compress
    config = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": options}
    return {"kv_transfer_config": config}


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
