"""Times a prefill and a decode step, and then admits requests until the cache is full."""

import argparse
import functools
import random
import time
from collections.abc import Iterator
from typing import Any

from .engine import on_new_engine, random_llama

_TIMED_STEPS = 32
_STEPS_IN_FLIGHT = 2  # vLLM schedules a step while the one before it runs.
_ROOM_TO_GENERATE = 2048


class _Traffic:
    """Requests with random prompts, which share no prefix and go on until they are aborted."""

    def __init__(self, llm: Any, length: int) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        self._engine, self._length = llm.llm_engine, length
        self._sampling = SamplingParams(
            temperature=0, max_tokens=None, ignore_eos=True, output_kind=RequestOutputKind.DELTA
        )
        config = self._engine.vllm_config
        self._vocabulary = range(config.model_config.get_vocab_size())
        self._chunks = -(-length // (config.scheduler_config.max_num_batched_tokens // 2))
        self.most_requests = config.scheduler_config.max_num_seqs
        self._random = random.Random(0)
        self._added = 0
        self.generated: dict[str, int] = {}

    def add(self, count: int) -> None:
        for _ in range(count):
            name, self._added = str(self._added), self._added + 1
            prompt = self._random.choices(self._vocabulary, k=self._length)
            self._engine.add_request(name, {"prompt_token_ids": prompt}, self._sampling)
            self.generated[name] = 0

    def abort(self, names: list[str]) -> None:
        self._engine.abort_request(names)
        for name in names:
            del self.generated[name]

    def step(self) -> list[str]:
        """Returns the requests that got a token."""
        outputs = self._engine.step()
        for output in outputs:
            if output.finished:
                raise ValueError("a request ended, so max_model_len is too short for this work")
            self.generated[output.request_id] += len(output.outputs[0].token_ids)
        return [output.request_id for output in outputs]

    def unstarted(self) -> list[str]:
        return [name for name, count in self.generated.items() if count == 0]

    def prefill(self) -> bool:
        """Steps until all have a first token. Returns False if the rest do not fit."""
        idle = 0
        while waiting := len(self.unstarted()):
            if idle > self._chunks + _STEPS_IN_FLIGHT:
                return False
            self.step()
            idle = idle + 1 if len(self.unstarted()) == waiting else 0
        return True

    def decode(self) -> tuple[float, float]:
        """Returns the seconds and the new tokens of a mean step."""
        for _ in range(_STEPS_IN_FLIGHT):
            self.step()
        before, start = sum(self.generated.values()), time.perf_counter()
        for _ in range(_TIMED_STEPS):
            self.step()
        seconds, tokens = time.perf_counter() - start, sum(self.generated.values()) - before
        return seconds / _TIMED_STEPS, tokens / _TIMED_STEPS


def _measure(sequences: int, length: int, llm: Any) -> list[str]:
    traffic = _Traffic(llm, length)
    traffic.add(2)  # These only warm up.
    traffic.prefill()
    traffic.abort(list(traffic.generated))

    traffic.add(sequences)
    start = time.perf_counter()
    fits = traffic.prefill()
    prefill_seconds = time.perf_counter() - start
    step_seconds, tokens = traffic.decode()
    if not fits or tokens < sequences:
        raise ValueError(f"--sequences: got {sequences}, needs as few as fit in the cache")

    # vLLM's own figure of capacity assumes that all requests prefill at once, so this counts.
    while traffic.prefill():
        traffic.add(4)
    traffic.abort(traffic.unstarted())
    running = traffic.step()
    if len(running) == traffic.most_requests:
        raise ValueError(f"max_num_seqs: got {len(running)}, needs more to fill the cache")
    held = sum(length + traffic.generated[name] for name in running)
    seconds, tokens = traffic.decode()
    figures = f"{prefill_seconds:.2f}", f"{step_seconds * 1e3:.2f}", f"{held:,}"
    return [*figures, str(len(running)), f"{tokens / seconds:,.0f}"]


def compare(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """The rows of a table."""
    work = functools.partial(_measure, arguments.sequences, arguments.length)
    columns = ["dtype", "Prefill, s", "Step, ms", "Tokens held", "Sequences", "Tokens/s when full"]
    yield from (columns, ["---"] * len(columns))
    with random_llama(arguments.model) as model:
        sizes = {"max_model_len": arguments.length + _ROOM_TO_GENERATE, "max_num_seqs": 256}
        options = model | sizes | arguments.engine
        for dtype in arguments.dtypes:
            yield [dtype, *on_new_engine(work, **options, kv_cache_dtype=dtype)]
