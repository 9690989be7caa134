"""Continues a text after a hit from the host, and compares each next token's distribution."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .accuracy import windows_for
from .engine import offloading, on_new_engine

_PLACES = 32


def _distributions(windows: list[list[int]], llm: Any) -> Any:
    """Log-probabilities at some places of each window's last eighth. The rest is the hit."""
    from vllm import SamplingParams

    config = llm.llm_engine.vllm_config
    block, length = config.cache_config.block_size, len(windows[0])
    hit = length * 7 // 8 // block * block
    ends = sorted(set(np.linspace(hit + 1, length, _PLACES, dtype=int)))
    whole = SamplingParams(max_tokens=1, logprobs=-1, flat_logprobs=True, detokenize=False)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    rows = []
    for window in windows:
        llm.generate(
            {"prompt_token_ids": window[: hit + 1]}, SamplingParams(max_tokens=1), use_tqdm=False
        )
        while scheduler.has_requests():  # Until the offload has ended.
            llm.llm_engine.step()
        if not llm.reset_prefix_cache():
            raise ValueError("vLLM would not forget the device's prefixes")
        prompts = [{"prompt_token_ids": window[:end]} for end in ends]
        for output in llm.generate(prompts, whole, use_tqdm=False):
            if output.num_cached_tokens < hit:
                raise ValueError("--host-memory: needs room for a window")
            scores = output.outputs[0].logprobs
            row = np.empty(config.model_config.get_vocab_size(), np.float32)
            row[scores.token_ids] = scores.logprobs
            rows.append(row)
    return np.stack(rows)


def compare(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """The rows of a table."""
    work = functools.partial(_distributions, windows_for(arguments))
    options = {"model": arguments.model, "max_model_len": arguments.length, "max_logprobs": -1}
    columns = ["Offloading", "KL, nats", "Its standard error", "Top-1, %"]
    yield from (columns, ["---"] * len(columns))
    first = None
    for kind in arguments.kinds:
        chosen = options | offloading(kind, arguments.host_memory) | arguments.engine
        scores = on_new_engine(work, **chosen)
        first = scores if first is None else first
        divergence = (np.exp(first) * (first - scores)).sum(1, dtype=np.float64)
        by_window = divergence.reshape(arguments.sequences, -1).mean(1)
        yield [
            kind,
            f"{by_window.mean():.4f}",
            f"{by_window.std(ddof=1) / len(by_window) ** 0.5:.4f}",
            f"{100 * (scores.argmax(1) == first.argmax(1)).mean():.1f}",
        ]
