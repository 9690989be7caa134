"""Long prefills: dequantize a bounded number of rows at a time, and call a dense kernel on them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import kvcache
from kvcache.integrations.vllm._pages import Pages
from kvcache.integrations.vllm._prefill_plan import Pass, Rule, plan

DenseKernel = Callable[..., tuple[Tensor, Tensor]]
"""A dense attention kernel that takes the keywords of vLLM's flash_attn_varlen_func."""


@dataclass(frozen=True)
class Softmax:
    scale: float
    softcap: float | None
    sink_logits: Tensor | None


def _upload(values: Sequence[int], like: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """Copies ints to the device of `like`, from pinned memory so that the host does not wait."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=like.is_cuda)
    return on_host.to(like.device, non_blocking=True)


class _Keys:
    """Where one pass's keys are. The tables have a row for each of its sequences."""

    def __init__(
        self, planned: Pass, rule: Rule, table: Tensor, exact_table: Tensor | None
    ) -> None:
        self.planned = planned
        self.longest = max(map(len, planned.keys))
        offsets = [0, *itertools.accumulate(map(len, planned.keys))]

        page_rows = rule.page_rows
        if planned.exact and exact_table is not None:
            table, page_rows = exact_table, rule.exact_page_rows
        first_pages = _upload(
            [keys.start // page_rows for keys in planned.keys], table, torch.int64
        )
        pages = torch.arange(math.ceil(self.longest / page_rows), device=table.device)
        columns = (first_pages[:, None] + pages).clamp_(max=table.shape[1] - 1)
        self.rows = kvcache.PackedSequences(
            table.gather(1, columns), _upload(offsets, table), offsets[-1]
        )

        self.first_rows: tuple[Tensor, Tensor] | None = None  # Their exact slots, and their places.
        first = [
            (sequence, position, offsets[sequence] + position - keys.start)
            for sequence, keys in enumerate(planned.keys)
            for position in range(keys.start, min(keys.stop, rule.keep_first))
        ]
        if first and not planned.exact and exact_table is not None:
            sequences, positions, places = _upload(first, table, torch.int64).unbind(1)  # type: ignore[arg-type]
            page_rows = rule.exact_page_rows
            pages = exact_table[sequences, positions // page_rows].long()
            self.first_rows = pages * page_rows + positions % page_rows, places

    def read(self, pages: Pages, exact: Pages | None, dtype: torch.dtype) -> Tensor:
        own = exact if self.planned.exact and exact is not None else pages
        both = own.dequantize(self.rows, self.rows.total, dtype)
        if self.first_rows is not None and exact is not None:
            slots, places = self.first_rows
            both.index_copy_(1, places, exact.dequantize(slots, len(slots), dtype))
        return both


@dataclass(frozen=True)
class _Run:
    tokens: slice
    query_offsets: Tensor
    most_queries: int
    passes: list[_Keys]


class Prefill:
    """One step's long sequences, ready for all the layers that share these tables and this rule.

    offsets: [sequences + 1], where each one's queries are among the step's tokens.
    """

    def __init__(
        self,
        offsets: Sequence[int],
        lengths: Sequence[int],
        table: Tensor,
        exact_table: Tensor | None,
        rule: Rule,
        most_keys: int,
    ) -> None:
        queries = [end - start for start, end in itertools.pairwise(offsets)]
        self._runs = []
        for run in plan(queries, lengths, rule, most_keys):
            own = slice(run.sequences.start, run.sequences.stop)
            ends = offsets[own.start : own.stop + 1]
            tables = table[own], None if exact_table is None else exact_table[own]
            self._runs.append(
                _Run(
                    slice(ends[0], ends[-1]),
                    _upload([end - ends[0] for end in ends], table),
                    max(queries[own]),
                    [_Keys(planned, rule, *tables) for planned in run.passes],
                )
            )

    def attend(
        self,
        kernel: DenseKernel,
        pages: Pages,
        exact: Pages | None,
        softmax: Softmax,
        query: Tensor,
        out: Tensor,
    ) -> None:
        """Attends the long sequences' queries. `query` and `out` have all the step's tokens."""
        for run in self._runs:
            own_query, own_out = query[run.tokens], out[run.tokens]
            parts = []
            if softmax.sink_logits is not None:  # A part whose value is zero.
                zeros = out.new_zeros(out.shape[-1]).expand_as(own_out)
                parts.append((zeros, softmax.sink_logits.float().expand(own_out.shape[:2])))
            is_whole = len(parts) + len(run.passes) == 1
            for keys in run.passes:
                if len(parts) == 2:
                    lse = torch.empty(own_out.shape[:2], dtype=torch.float32, device=out.device)
                    merged = kvcache.merge_attention(parts, out=torch.empty_like(own_out), lse=lse)
                    parts = [(merged, lse)]
                both = keys.read(pages, exact, query.dtype)
                into = own_out if is_whole else None
                parts.append(_dense(kernel, run, keys, own_query, both, softmax, into))
                del both  # Before the next pass takes as much.
            if not is_whole:
                kvcache.merge_attention(parts, out=own_out)


def _dense(
    kernel: DenseKernel,
    run: _Run,
    keys: _Keys,
    query: Tensor,
    both: Tensor,
    softmax: Softmax,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    window = keys.planned.window
    result, lse = kernel(
        q=query,
        k=both[0],
        v=both[1],
        out=out,
        cu_seqlens_q=run.query_offsets,
        cu_seqlens_k=keys.rows.offsets,
        max_seqlen_q=run.most_queries,
        max_seqlen_k=keys.longest,
        softmax_scale=softmax.scale,
        softcap=softmax.softcap or 0.0,
        causal=keys.planned.causal,
        window_size=None if window is None else [window - 1, 0],
        return_softmax_lse=True,
    )
    if out is None:  # FlashAttention 2 gives +infinity for a query that sees no key.
        lse.nan_to_num_(nan=math.nan, posinf=-math.inf, neginf=-math.inf)
    return result, lse.T
