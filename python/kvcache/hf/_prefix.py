"""Fills a cache with prompts, reusing the pages of earlier ones.

Transformers never tells a cache which tokens it holds. So only this module publishes pages, and
only those of tokens that it has itself run through the model.
"""

from __future__ import annotations

import hashlib
import uuid
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from kvcache._arrays import expect
from kvcache._prefix import Prompt
from kvcache.hf._model import forward
from kvcache.hf._rows import Row, Rows

_SPARE_CHECKPOINTS = 4

# Unlike an id(), a name is never used again.
_NAMES: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()


def _identity(model: PreTrainedModel) -> str:
    """Differs between models, and after a change to weights that PyTorch has counted."""
    state: list[Any] = [_NAMES.setdefault(model, uuid.uuid4().hex)]
    for weight in model.parameters():
        state += [weight.data_ptr(), weight.dtype, 0 if weight.is_inference() else weight._version]
    device = model.device.type
    state.append(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device))
    return hashlib.sha256(repr(state).encode()).hexdigest()


def _check_model(model: PreTrainedModel) -> None:
    """A key must depend on nothing but the tokens up to its own."""
    expect("model", model, (torch.nn.Module,), "a Transformers model")
    if model.training:
        raise ValueError("model: got one in training mode, needs model.eval()")
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "is_causal", True) is False:
        raise ValueError("model: got is_causal=False, needs causal attention")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        kind = parameters.get("rope_type", "") if isinstance(parameters, dict) else ""
        if "dynamic" in kind or kind == "longrope":
            raise ValueError(f"model: got {kind} RoPE, needs keys that no later token changes")


def _prompts(input_ids: Tensor, attention_mask: Tensor | None) -> list[list[int]]:
    """Each row's tokens, without its padding."""
    expect("input_ids", input_ids, (Tensor,), "a tensor")
    if input_ids.ndim != 2 or 0 in input_ids.shape or input_ids.is_floating_point():
        raise ValueError(
            f"input_ids: got {input_ids.dtype} of {list(input_ids.shape)}, "
            "needs integers of [batch, tokens]"
        )
    rows: list[list[int]] = input_ids.tolist()
    if attention_mask is None:
        return rows
    mask = expect("attention_mask", attention_mask, (Tensor,), "a tensor").bool()
    if mask.shape != input_ids.shape:
        raise ValueError(
            f"attention_mask: got shape {list(mask.shape)}, needs {list(input_ids.shape)}"
        )
    if not mask[:, -1].all() or (mask[:, :-1] > mask[:, 1:]).any():
        raise ValueError("attention_mask: got a 0 after a 1 or at the end, needs left padding")
    return [row[-count:] for row, count in zip(rows, mask.sum(1).tolist(), strict=True)]


def _run(model: PreTrainedModel, cache: Cache, ids: list[int]) -> None:
    expected = cache.get_seq_length() + len(ids)
    with torch.no_grad():
        forward(model, torch.tensor([ids], device=model.device), cache, all_logits=False)
    # A prompt-tuned model, for one, adds tokens of its own.
    if (held := cache.get_seq_length(len(cache) - 1)) != expected:
        raise ValueError(f"model: it left {held} tokens in the last layer, needs {expected}")


def prefill(
    cache: Cache,
    rows: Rows,
    model: PreTrainedModel,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    salt: str,
) -> list[int]:
    """See PagedCache.prefill. `rows` are those of `cache`."""
    _check_model(model)
    expect("salt", salt, (str,), "a str")
    # The last token is left for generate, which needs its logits.
    prompts = [ids[:-1] for ids in _prompts(input_ids, attention_mask)]
    identity, length = _identity(model), input_ids.shape[1] - 1
    done: list[Row] = []
    hits = []
    try:
        if not rows.has_pages:
            _run(model, cache, [0])  # Only to learn the pages' shape.
        rows.pages.pool.make_room_for_checkpoints(len(prompts) + _SPARE_CHECKPOINTS)
        # Row by row and unpadded, so that a prefix is shared whatever comes before it.
        for ids in prompts:
            rows.replace([], 0)
            prompt = Prompt(ids, model=identity, salt=salt, max_hit=len(ids))
            paged = rows.pages.cache
            shared = paged.lookup(prompt).shared_tokens
            sequence = paged.add_sequence(prompt)
            hits.append(paged.length(sequence))
            rows.replace([Row(sequence)], hits[-1])
            # A window has a checkpoint where a pass ends, so one ends where the prompts part.
            for start, end in (hits[-1], shared), (shared, len(ids)):
                if start < end:
                    _run(model, cache, ids[start:end])
            done.append(Row(rows.take()[0].sequence, length - len(ids)))
    except BaseException:
        rows.replace(done, 0)
        rows.replace([], 0)
        raise
    rows.replace(done, length)
    return hits
