"""The attention that Transformers knows as "kvcache"."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from kvcache.hf._blocks import RecentRows, Scoring, attend_in_blocks
from kvcache.hf._unread import LayerPass, UnreadRows

NAME = "kvcache"
_WIDEST = 1024  # That `attend` takes.


def _pass_of(key: Tensor, value: Tensor) -> LayerPass | None:
    """If the model has passed a PagedCache's keys and values on untouched."""
    if not isinstance(key, UnreadRows) or not isinstance(value, UnreadRows):
        return None
    untouched = key.source is value.source and (key.part, value.part) == (0, 1)
    return key.source if untouched and not key.source.was_read else None


def _reads_in_place(source: LayerPass, mask: Tensor | None) -> bool:
    keys, values = source.new
    step = source.step
    return (
        source.rows.writes_all_rows(step.tokens)
        and not step.is_ragged
        and keys.shape[1] == values.shape[1]
        and max(keys.shape[3], values.shape[3]) <= _WIDEST
        and step.is_causal(mask, source.rows.pages.layers[source.layer].window)
    )


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """A short causal pass reads a PagedCache in place. Any other dequantizes, and any other cache
    gets PyTorch's attention."""
    mask, recent = attention_mask, None
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    source = _pass_of(key, value) if options.get("position_bias") is None else None
    if source is not None:
        source.check_current()
        pages = source.rows.pages
        if source.layer == 0 and mask is not None and mask.dtype == torch.bool:
            source.step = source.rows.leave_out_padding(source.step, mask, *source.new)
        if is_causal and not dropout and _reads_in_place(source, mask):
            scores = {"softmax_scale": scaling, "softcap": softcap, "sink_logits": s_aux}
            return pages.attend(source.layer, source.step, query, scores), None
        parts = [(source.layer, source.step, part, new) for part, new in enumerate(source.new)]
        key, value = (pages.read(*part) for part in parts)
        recent_keys, recent_values = (pages.read_recent(*part) for part in parts)
        if recent_keys is not None and recent_values is not None:
            recent = RecentRows(recent_keys, recent_values, pages.keeping.recent)
    scoring = Scoring(scaling, softcap, s_aux, dropout)
    if recent is None and scoring.is_plain:
        result: tuple[Tensor, None] = sdpa_attention_forward(
            module, query, key, value, mask, dropout, scaling, **options
        )
        return result
    if options.get("position_bias") is not None:
        raise ValueError(f"position_bias: got one beside a cap or sinks, which {NAME} cannot apply")
    if mask is None and is_causal and recent is None and source is None and query.shape[2] > 1:
        # With no mask, the queries of a cache of fixed size are its first columns.
        key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
    return attend_in_blocks(query, key, value, mask, is_causal, scoring, recent), None


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
