"""Scores windows of a text with each dtype, and compares each token's log-probability."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from kvcache._text import read_text, windows_of

from .engine import on_new_engine


def _score(windows: list[list[int]], llm: Any) -> tuple[list[float], list[int]]:
    """For each token but a window's first: its log-probability, and the model's own choice."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": window} for window in windows]
    greedy = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1)
    scores, choices = [], []
    for output in llm.generate(prompts, greedy):
        places = zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)
        for token, entries in list(places)[1:]:
            scores.append(entries[token].logprob)
            choices.append(min((entry.rank, other) for other, entry in entries.items())[1])
    return scores, choices


def windows_for(arguments: argparse.Namespace) -> list[list[int]]:
    text = read_text(arguments.text)
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    # A prompt leaves room for the one token that vLLM must generate.
    windows = windows_of(tokenizer, arguments.text, text, arguments.length, arguments.sequences)
    prompts: list[list[int]] = windows[: arguments.sequences, :-1].tolist()
    return prompts


def compare(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """The rows of a table."""
    work = functools.partial(_score, windows_for(arguments))
    options = {"model": arguments.model, "max_model_len": arguments.length} | arguments.engine
    columns = ["dtype", "Perplexity", "Change, %", "Mean log-probability error", "Top-1, %"]
    yield from (columns, ["---"] * len(columns))
    first = None
    for dtype in arguments.dtypes:
        scores, choices = map(np.array, on_new_engine(work, **options, kv_cache_dtype=dtype))
        first_scores, first_choices = first = first or (scores, choices)
        yield [
            dtype,
            f"{np.exp(-scores.mean()):.3f}",
            f"{100 * np.expm1((first_scores - scores).mean()):+.2f}",
            f"{np.abs(scores - first_scores).mean():.4f}",
            f"{100 * (choices == first_choices).mean():.1f}",
        ]
