"""Each kernel of the read path, ours and the peer's, on 64 sequences of 32,768 entries."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

import kvcache

from ..timing import launch_seconds
from .pages import ENTRIES, SEQUENCES, TURNS, Pages, difference, index_query
from .peers import Run, deep_gemm, flash_mla


def microseconds(runs: Sequence[Callable[[], object]]) -> str:
    return f"{launch_seconds(list(runs)) * 1e6:.1f} us"


def beside(peer: str, ours: Sequence[Run], theirs: Sequence[Run], most_difference: float) -> str:
    apart = difference(ours[0](), theirs[0]())
    if not apart <= most_difference:
        raise ValueError(f"{peer}'s result differs from ours by {apart:.2%}")
    return f"{microseconds(ours)}, {peer} {microseconds(theirs)} ({apart:.1e} apart)"


def _attention(lengths: torch.Tensor) -> Iterator[str]:
    four, eight = (Pages(name, 512, SEQUENCES, ENTRIES, "cuda") for name in ("nvfp4", "dsv4_fp8"))
    workspace = torch.empty(kvcache.attention_workspace_bytes("cuda"), dtype=torch.uint8).cuda()

    def ours(pages: Pages, query: torch.Tensor, slots: torch.Tensor) -> Run:
        source = kvcache.AttentionSource(pages.layout, pages.data, slots=slots)
        out = torch.empty_like(query)
        return functools.partial(kvcache.attend, source, query, out=out, workspace=workspace)

    for heads, k in itertools.product((64, 128), (512, 2048)):
        queries = torch.randn(TURNS, SEQUENCES, heads, 512, dtype=torch.bfloat16, device="cuda")
        scores = torch.randn(TURNS, SEQUENCES, ENTRIES, device="cuda")
        chosen = [kvcache.top_slots(*eight.rows, one, k, lengths=lengths) for one in scores]
        turns = list(zip(queries, chosen, strict=True))
        theirs = [flash_mla(query, (eight, slots)) for query, slots in turns]
        yield (
            f"attend h{heads} k{k}: nvfp4 {microseconds([ours(four, *turn) for turn in turns])}, "
            f"dsv4_fp8 {beside('FlashMLA', [ours(eight, *turn) for turn in turns], theirs, 0.006)}"
        )


def _indexer(lengths: torch.Tensor) -> Iterator[str]:
    query, weights = index_query(SEQUENCES, "cuda")
    scores = torch.randn(2 * TURNS, SEQUENCES, ENTRIES, device="cuda")
    four, eight = (
        [Pages(name, 128, SEQUENCES, ENTRIES, "cuda") for _ in range(2)]
        for name in ("mxfp4", "fp8")
    )

    def ours(turns: list[Pages]) -> list[Run]:
        score = functools.partial(kvcache.index_scores, lengths=lengths, out=scores[0])
        return [functools.partial(score, *keys.rows, query, weights) for keys in turns]

    theirs = [deep_gemm(keys, query, weights, lengths[:, None]) for keys in eight]
    yield (
        f"scores: mxfp4 {microseconds(ours(four))}, "
        f"fp8 {beside('DeepGEMM', ours(eight), theirs, 1e-3)}"
    )
    choose = functools.partial(kvcache.top_slots, *four[0].rows, k=512, lengths=lengths)
    positions = functools.partial(torch.topk, k=512, sorted=False)
    yield (
        f"top 512: to slots {microseconds([functools.partial(choose, one) for one in scores])}, "
        f"torch.topk {microseconds([functools.partial(positions, one) for one in scores])}"
    )


def measure() -> Iterator[str]:
    lengths = torch.full((SEQUENCES,), ENTRIES, dtype=torch.int32, device="cuda")
    yield from _attention(lengths)
    yield from _indexer(lengths)
