"""The peers' calls on our pages, which they read in place. Their planning is not timed."""

from __future__ import annotations

import importlib
from collections.abc import Callable

import torch

from .pages import Pages

Run = Callable[[], torch.Tensor]


def _by_row(pages: Pages) -> torch.Tensor:
    """[pages, rows, 1, bytes], without a page's padding."""
    rows, size = pages.layout.rows_per_page, pages.layout.bytes_per_token
    return pages.data[:, : rows * size].view(-1, rows, 1, size)


def flash_mla(
    query: torch.Tensor,
    *sources: tuple[Pages, torch.Tensor],
    sink_logits: torch.Tensor | None = None,
) -> Run:
    """Sparse decode over the slots of one or two sources, with each token as a sequence."""
    interface = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")
    (pages, slots), *more = ((_by_row(pages), slots[:, None]) for pages, slots in sources)
    options = {"is_fp8_kvcache": True, "indices": slots, "attn_sink": sink_logits}
    if more:
        options["extra_k_cache"], options["extra_indices_in_kvcache"] = more[0]
    plan, _ = interface.get_mla_metadata()

    def run() -> torch.Tensor:
        arguments = query[:, None], pages, None, None, 512, plan
        out: torch.Tensor = interface.flash_mla_with_kvcache(*arguments, **options)[0]
        return out[:, 0]

    return run


def deep_gemm(keys: Pages, query: torch.Tensor, weights: torch.Tensor, seen: torch.Tensor) -> Run:
    """Paged logits. `seen` is [sequences, queries]. It takes the query as E4M3, converted here."""
    library = importlib.import_module("vllm.third_party.deep_gemm")
    blocks = torch.cuda.get_device_properties(query.device).multi_processor_count
    plan = library.get_paged_mqa_logits_metadata(seen, keys.layout.rows_per_page, blocks)
    codes = query.to(torch.float8_e4m3fn).unflatten(0, tuple(seen.shape))  # type: ignore[no-untyped-call]
    arguments = (codes, None), _by_row(keys), weights, seen, keys.table, plan, keys.reach

    def run() -> torch.Tensor:
        scores: torch.Tensor = library.fp8_fp4_paged_mqa_logits(*arguments)
        return scores

    return run
