"""Attention over dequantized rows, a block of queries at a time.

It serves what PyTorch's kernel alone cannot: rows that are exact for some queries, caps and sinks.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

_MOST_QUERIES = 256
_MOST_SCORES = 1 << 28  # That a block may hold at once.


@dataclass(frozen=True)
class Scoring:
    scale: float | None
    softcap: float | None
    sink_logits: Tensor | None
    dropout: float

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and self.sink_logits is None


@dataclass(frozen=True)
class RecentRows:
    """Another copy of the last columns, which each query takes for its latest `count`."""

    keys: Tensor
    values: Tensor
    count: int


def _softmax_attention(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scoring: Scoring
) -> Tensor:
    """`bias` is added to the scores. Its batch and head axes may be 1."""
    rows, heads = keys.shape[:2]
    grouped = torch.unflatten(query, 1, (heads, -1))
    bias = torch.unflatten(bias, 1, (heads, -1)) if bias.shape[1] > 1 else bias[:, :, None]
    if scoring.is_plain:
        # KV heads join the batch axis, so that their rows reach the query heads with no copy.
        if bias.shape[:2] != (1, 1):
            bias = bias.expand(rows, heads, -1, -1, -1)
        keys, values = (
            x.flatten(0, 1)[:, None].expand(-1, grouped.shape[2], -1, -1) for x in (keys, values)
        )
        out = torch.nn.functional.scaled_dot_product_attention(
            grouped.flatten(0, 1),
            keys,
            values,
            bias.flatten(0, 1),
            scoring.dropout,
            scale=scoring.scale,
        )
        return out.reshape(*query.shape[:3], -1)
    scale = query.shape[3] ** -0.5 if scoring.scale is None else scoring.scale
    scores = torch.einsum("bhgqd,bhkd->bhgqk", grouped, keys).float() * scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores + bias
    if scoring.sink_logits is not None:
        sinks = scoring.sink_logits.view(heads, -1, 1, 1).expand(*scores.shape[:4], 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype)
    weights = torch.nn.functional.dropout(weights, scoring.dropout)
    return torch.einsum("bhgqk,bhkd->bhgqd", weights, values).flatten(1, 2)


def _bias_of(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, int, int]:
    """A block's mask as a bias, over only the columns [first, end) that some query sees."""
    hidden = torch.finfo(dtype).min
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, hidden)
    seen = (mask > hidden).flatten(0, 2).any(0).nonzero()
    first, last = seen[[0, -1], 0].tolist() if len(seen) else (0, 0)
    return mask[..., first : last + 1].to(dtype), first, last + 1


def attend_in_blocks(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scoring: Scoring,
    recent: RecentRows | None = None,
) -> Tensor:
    """From [batch, heads, tokens, dim] to [batch, tokens, heads, dim].

    The queries are the last columns.
    mask: [batch, 1 or heads, tokens, columns], of bools or a bias. With one, `is_causal` is unused.
    """
    rows, heads, tokens, _ = query.shape
    length = keys.shape[2]
    columns = torch.arange(length, device=query.device)
    held = 1 if mask is None and scoring.is_plain else rows * heads
    size = min(max(_MOST_SCORES // (held * length), 1), _MOST_QUERIES)
    hidden = torch.finfo(query.dtype).min
    out = query.new_empty((rows, tokens, heads, values.shape[3]))
    for start in range(0, tokens, size):
        block = slice(start, start + size)
        ages = columns[length - tokens :][block, None] - columns
        if mask is None:
            own = (ages >= (0 if is_causal else -length))[None, None]
        else:
            own = mask[:, :, block, :length]
        bias, first, end = _bias_of(own, query.dtype)
        seen = [x[:, :, first:end] for x in (keys, values)]
        if recent is not None:
            # The block sees some rows twice, and each query hides the copy that is not its own.
            near = min(max(length - tokens + start - recent.count + 1, first), end)
            is_recent = ages[:, first:end] < recent.count
            copies = bias.masked_fill(is_recent, hidden), bias.masked_fill(~is_recent, hidden)
            bias = torch.cat([copies[0], copies[1][..., near - first :]], -1)
            offset = length - recent.keys.shape[2]
            exact = slice(near - offset, end - offset)
            seen = [
                torch.cat([far, close[:, :, exact]], 2)
                for far, close in zip(seen, (recent.keys, recent.values), strict=True)
            ]
        result = _softmax_attention(query[:, :, block], seen[0], seen[1], bias, scoring)
        out[:, block] = result.transpose(1, 2)
    return out
