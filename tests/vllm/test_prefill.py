"""A long prefill, however it is cut into passes, against attention in place."""

import itertools
import random

import pytest
import torch
from on_cpu import dense_attention
from oracle import ON_GPU

import kvcache
from kvcache.integrations.vllm._pages import Coding, Pages, bytes_per_head
from kvcache.integrations.vllm._prefill import Prefill, Softmax
from kvcache.integrations.vllm._prefill_plan import Rule

DEVICE, DTYPE, CLOSE = ("cuda", torch.float16, 1e-2) if ON_GPU else ("cpu", torch.float32, 1e-4)


def filled(format, rows, contents):
    """Pages and their table. Every byte that no row takes is a NaN."""
    width = 640 // rows
    table = torch.randperm(len(contents) * width).view(-1, width).int().to(DEVICE)
    shape = table.numel(), 2, rows, bytes_per_head(format, 64)
    pages = Pages(torch.full(shape, 255, dtype=torch.uint8, device=DEVICE), Coding(format, 64))
    for own, (keys, values) in zip(table, contents, strict=True):
        positions = torch.arange(len(keys), device=DEVICE)
        pages.store(own[positions // rows] * rows + positions % rows, keys, values)
    return pages, table


def dense_kernel():
    if not ON_GPU:
        return dense_attention
    from kvcache.integrations.vllm._attention import dense_kernel_for

    return dense_kernel_for(64, DTYPE)


@pytest.mark.parametrize("seed", range(150))
def test_it_equals_attention_in_place(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    lengths = [choose.choice([1, 5, 64, 129, choose.randint(1, 640)]) for _ in range(3)]
    queries = [choose.choice([length, choose.randint(1, min(length, 80))]) for length in lengths]
    window = choose.choice([None, None, 1, 50, 200])
    first, recent = choose.choice([0, 4, 70]), choose.choice([0, 1, 50, 128])
    most_keys = choose.choice([1, 200, 10000])
    sinks = choose.choice([None, torch.randn(4, device=DEVICE)])
    softmax = Softmax(0.2, choose.choice([None, 3.0]), sinks)

    contents = [torch.randn(2, length, 2, 64).to(DEVICE, DTYPE) for length in lengths]
    pages, table = filled("nvfp4", 64, contents)
    exact, exact_table = filled("bf16", 16, contents) if first or recent else (None, None)
    query = torch.randn(sum(queries), 4, 64).to(DEVICE, DTYPE)
    offsets = [0, *itertools.accumulate(queries)]
    copied = []

    def kernel(**arguments):
        copied.append(len(arguments["k"]))
        return dense_kernel()(**arguments)

    got = torch.full_like(query, torch.nan)
    rule = Rule(window, first, recent, 64, 16)
    prefill = Prefill(offsets, lengths, table, exact_table, rule, most_keys)
    prefill.attend(kernel, pages, exact, softmax, query, got)
    assert max(copied) <= max(most_keys, max(queries) + max(window or 0, recent) + 64)

    ends = torch.tensor(lengths, device=DEVICE)
    sources = [pages.source(table, ends, window=window, skip_first=first, skip_recent=recent)]
    if exact is not None:
        sources += [
            exact.source(exact_table, ends, window=window, only_first=first, only_recent=recent)
        ]
    expected = kvcache.attend(
        sources,
        query,
        offsets=torch.tensor(offsets, device=DEVICE),
        softmax_scale=softmax.scale,
        softcap=softmax.softcap,
        sink_logits=sinks,
    )
    torch.testing.assert_close(got, expected, atol=CLOSE, rtol=CLOSE)
