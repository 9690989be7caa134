"""What a decode step's bookkeeping costs a Python scheduler, beside vLLM's KVCacheManager.

Every sequence gets the id of one more token, and the step is reserved and committed. The pools are
full of cached prefixes, so each new page is an eviction. It needs vLLM, and starts no server.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.request import Request

import kvcache

ROWS, STEPS = 64, 64
Step = Callable[[int], None]


def prompts_of(sequences: int, context: int) -> tuple[int, list[list[int]], list[list[int]]]:
    """A pool's pages, the prompts that fill it, and those that then run, of staggered lengths."""
    running = [[i] * (context + i) for i in range(sequences)]
    pages = sum(len(prompt) // ROWS + 64 for prompt in running)
    return pages, [[sequences + i] * context for i in range(pages * ROWS // context)], running


def our_step(sequences: int, context: int, device: str, arrays: bool) -> Step:
    pages, cached, running = prompts_of(sequences, context)
    layout = kvcache.PageLayout("fp8", 16, rows_per_page=ROWS)
    cache = kvcache.Cache(layout, num_pages=pages, device=device, max_batch_sequences=sequences)

    def prefill(prompt: list[int]) -> int:
        sequence = cache.add_sequence(prompt)
        cache.commit(cache.reserve({sequence: len(prompt)}))
        return sequence

    for prompt in cached:
        cache.release(prefill(prompt))
    handles = [prefill(prompt) for prompt in running]
    ids, lengths = np.array(handles, np.uint64), np.array([len(prompt) for prompt in running])

    def with_arrays(token: int) -> None:
        cache.append_batch(ids, lengths, np.full(sequences, token, np.int32))
        lengths[:] += 1
        cache.commit(cache.reserve(ids, tokens=1))

    def one_by_one(token: int) -> None:
        for sequence, length in zip(handles, lengths.tolist(), strict=True):
            cache.append_tokens(sequence, length, [token])
        lengths[:] += 1
        cache.commit(cache.reserve(dict.fromkeys(handles, 1)))

    return with_arrays if arrays else one_by_one


def vllm_step(sequences: int, context: int) -> Step:
    pages, cached, running = prompts_of(sequences, context)
    spec = AttentionSpec(block_size=ROWS, num_kv_heads=1, head_size=16, dtype=torch.uint8)
    group = KVCacheGroup({"layer": spec}, FullAttentionManager.config(), ROWS)
    config = KVCacheConfig(pages + 1, [], [group])
    manager = KVCacheManager(config, 131072, scheduler_block_size=ROWS, hash_block_size=ROWS)
    init_none_hash(sha256)
    hasher, names = get_request_block_hasher(ROWS, sha256), map(str, itertools.count())

    def grow(request: Request, tokens: int) -> None:
        if manager.allocate_slots(request, tokens) is None:
            raise RuntimeError("vLLM ran out of blocks")
        request.num_computed_tokens += tokens

    def prefill(prompt: list[int]) -> Request:
        request = Request(
            next(names), prompt, SamplingParams(max_tokens=4096), None, block_hasher=hasher
        )
        grow(request, len(prompt))
        return request

    for prompt in cached:
        manager.free(prefill(prompt))
    requests = [prefill(prompt) for prompt in running]

    def step(token: int) -> None:
        for request in requests:
            request.append_output_token_ids(token)
            grow(request, 1)

    return step


def mean_microseconds(step: Step, device: str) -> float:
    total = 0.0
    for token in range(STEPS):
        start = time.perf_counter()
        step(token)
        total += time.perf_counter() - start
        if device != "cpu":
            torch.cuda.synchronize()
    return total / STEPS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--context", type=int, default=8192)
    options = parser.parse_args()
    work = options.sequences, options.context
    steps = {
        "`append_batch`, and `reserve` on arrays": our_step(*work, options.device, arrays=True),
        "`append_tokens` for each, and `reserve` on a dict": our_step(
            *work, options.device, arrays=False
        ),
        "vLLM's `KVCacheManager`": vllm_step(*work),
    }
    # They take turns, so that a busy machine slows them alike.
    rounds = [
        [mean_microseconds(step, options.device) for step in steps.values()] for _ in range(15)
    ]
    print("| Step | µs |\n|---|---|")
    for name, samples in zip(steps, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {statistics.median(samples):.0f} |")


if __name__ == "__main__":
    main()
