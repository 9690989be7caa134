"""Serves conversations that overflow the device's cache, with each kind of offloading."""

import argparse
import functools
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any

from .engine import offloading, on_new_engine, random_llama

_TURNS = 4
_AT_ONCE = 2
_ANSWER_TOKENS = 8


def _serve(llm: Any, conversations: int, length: int) -> list[str]:
    """Each turn adds a quarter of `length`, and goes to a conversation chosen at random."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    engine, chance = llm.llm_engine, random.Random(conversations)
    sampling = SamplingParams(
        max_tokens=_ANSWER_TOKENS, ignore_eos=True, output_kind=RequestOutputKind.DELTA
    )
    vocabulary = range(engine.vllm_config.model_config.get_vocab_size())
    # The last token makes no whole block, so a hit never ends on the whole prompt.
    lengths = [length + turn * length // 4 + 1 for turn in range(_TURNS)]
    texts = [chance.choices(vocabulary, k=lengths[-1]) for _ in range(conversations)]
    order = chance.sample(list(range(conversations)) * _TURNS, conversations * _TURNS)
    turns = [0] * conversations
    running: dict[str, tuple[int, float | None]] = {}  # Whose it is, and since when it has waited.
    waits, hits = [], 0
    start = time.perf_counter()
    while order or running:
        busy = {who for who, _ in running.values()}
        who = next((who for who in order if who not in busy), None)
        if who is not None and len(running) < _AT_ONCE:
            order.remove(who)
            name, prompt = f"{conversations}/{who}/{turns[who]}", texts[who][: lengths[turns[who]]]
            running[name] = who, time.perf_counter()
            engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
            turns[who] += 1
            continue
        for output in engine.step():
            who, since = running[output.request_id]
            running[output.request_id] = who, None
            if since is not None and turns[who] > 1:
                waits.append(1e3 * (time.perf_counter() - since))
                hits += output.num_cached_tokens
            if output.finished:
                del running[output.request_id]
    seconds = time.perf_counter() - start
    times = statistics.median(waits), statistics.mean(waits)
    rate = 100 * hits / (conversations * sum(length - 1 for length in lengths[:-1]))
    return [str(conversations), f"{rate:.0f}", *(f"{ms:.0f}" for ms in times), f"{seconds:.1f}"]


def _measure(loads: list[int], length: int, llm: Any) -> list[list[str]]:
    _serve(llm, 1, length)  # This only warms up.
    return [_serve(llm, conversations, length) for conversations in loads]


def compare(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """The rows of a table. Hits and waits are those of the turns after the first."""
    work = functools.partial(_measure, arguments.conversations, arguments.length)
    columns = [
        "Offloading",
        "Conversations",
        "Hit rate, %",
        "Median TTFT, ms",
        "Mean TTFT, ms",
        "All turns, s",
    ]
    yield from (columns, ["---"] * len(columns))
    with random_llama(arguments.model) as model:
        options = model | {
            "max_model_len": 2 * arguments.length,
            "max_num_seqs": 8,
            "kv_cache_memory_bytes": arguments.device_memory,
        }
        for kind in arguments.kinds:
            chosen = options | offloading(kind, arguments.host_memory) | arguments.engine
            for row in on_new_engine(work, **chosen):
                yield [kind, *row]
