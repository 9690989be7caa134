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
from kvcache.hf._states import States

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


def _run(model: PreTrainedModel, cache: Cache, ids: list[int]) -> Tensor:
    start = cache.get_seq_length()
    expected = start + len(ids)
    # Not every hybrid asks the cache for its positions.
    positions = (
        None if cache.is_croppable else torch.arange(start, expected, device=model.device)[None]
    )
    with torch.no_grad():
        logits = forward(
            model,
            torch.tensor([ids], device=model.device),
            cache,
            all_logits=False,
            positions=positions,
        )
    # A prompt-tuned model, for one, adds tokens of its own.
    if (held := cache.get_seq_length(len(cache) - 1)) != expected:
        raise ValueError(f"model: it left {held} tokens in the last layer, needs {expected}")
    return logits


def _add_snapshots(model: PreTrainedModel, cache: Cache, rows: Rows, states: States) -> None:
    """Only a pass shows the shapes of the states. These run on a pool that is then dropped."""
    rows.remake_pages(())
    states.clear()
    _run(model, cache, [0])
    # Some of Transformers' Mamba layers start from zeros whenever a pass has several tokens.
    for matrix in states.matrices():
        matrix.fill_(torch.nan)
    logits = _run(model, cache, [0, 0])
    if logits.isfinite().all() and any(matrix.isfinite().all() for matrix in states.matrices()):
        raise ValueError(
            "model: got one that forgets its recurrent state in a pass of several tokens, "
            "needs one that can go on from a prefix"
        )
    rows.remake_pages(states.groups())


def _fill(model: PreTrainedModel, cache: Cache, rows: Rows, states: States, prompt: Prompt) -> int:
    """Leaves the prompt as the only row, and returns its hit."""
    rows.clear()
    sequence = rows.pages.cache.add_sequence(prompt)
    start = hit = rows.pages.cache.length(sequence)
    rows.replace([Row(sequence)], hit)
    states.load(rows.pages.cache, sequence)
    # Windows and states have checkpoints where passes end.
    while start < len(prompt.tokens):
        end = start + rows.pages.cache.next_chunk(sequence, len(prompt.tokens) - start)
        _run(model, cache, prompt.tokens[start:end])
        states.save(rows.pages.cache, sequence)
        start = end
    return hit


def prefill(
    cache: Cache,
    rows: Rows,
    states: States,
    model: PreTrainedModel,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    salt: str,
) -> list[int]:
    """See PagedCache.prefill. `rows` and `states` are those of `cache`."""
    _check_model(model)
    expect("salt", salt, (str,), "a str")
    # The last token is left for generate, which needs its logits.
    prompts = [ids[:-1] for ids in _prompts(input_ids, attention_mask)]
    identity, length = _identity(model), input_ids.shape[1] - 1
    done: list[Row] = []
    done_states: list[list[Tensor]] = []
    hits = []
    try:
        if rows.is_hybrid and not rows.recurrent:
            _add_snapshots(model, cache, rows, states)
        if not rows.has_pages or (rows.is_hybrid and not states.tensors()):
            cache.reset()
            _run(model, cache, [0])  # Only to make the pages, and the states' tensors.
        rows.pages.pool.make_room_for_checkpoints(len(prompts) + _SPARE_CHECKPOINTS)
        # Row by row and unpadded, so that a prefix is shared whatever comes before it.
        for ids in prompts:
            prompt = Prompt(ids, model=identity, salt=salt, max_hit=len(ids))
            hits.append(_fill(model, cache, rows, states, prompt))
            done.append(Row(rows.take()[0].sequence, length - len(ids)))
            done_states.append(states.tensors())
        states.replace([torch.cat(parts) for parts in zip(*done_states, strict=True)])
    except BaseException:
        rows.replace(done, 0)
        cache.reset()
        if rows.is_hybrid and rows.has_pages:
            rows.pages.cache.drop_cached()  # A pass publishes its checkpoint before it is saved.
        raise
    rows.replace(done, length)
    return hits
