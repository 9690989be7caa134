"""Finds each channel's offset and scale from a sample of text."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from kvcache._arrays import expect, integer
from kvcache.hf._model import cached_layers
from kvcache.hf._sensitivity import from_attention, from_gradients

# A channel counts as at least this share of its head's mean, so that one that is idle in the
# sample gets no extreme scale.
_FLOOR = 1e-3


def _moments(rows: Tensor, sensitivity: Tensor) -> Tensor:
    """From two of [heads, tokens, dim], the six means of [heads, dim] that `_fit` takes."""
    x = rows.double()
    weight = sensitivity.sum(-1, keepdim=True).expand_as(x) + 1e-30
    terms = (x, x * x, weight, weight * x, weight * x * x, sensitivity)
    return torch.stack([term.mean(1) for term in terms]).cpu()


def _floored(power: Tensor) -> Tensor:
    return power.maximum(_FLOOR * power.mean(-1, keepdim=True)).clamp(min=1e-30)


def _fit(moments: Tensor) -> tuple[Tensor, Tensor]:
    mean, mean_square, weight, weighted, weighted_square, sensitivity = moments
    # Weighting pulls the offset toward the tokens that attention leans on, the first above all.
    offset = weighted / weight
    spread = weighted_square / weight - offset.square()
    # Rotated channels share one noise level, so the loss grows by
    # sum(spread / scale^2) * sum(sensitivity * scale^2). This scale makes that least.
    scale = (_floored(spread) / _floored(sensitivity)) ** 0.25
    # Unit power suits the static formats, whose scale is 1.
    power = (mean_square - 2 * mean * offset + offset.square()) / scale.square()
    scale *= power.mean(-1, keepdim=True).clamp(min=0).sqrt()
    return offset.float(), scale.clamp(min=1e-6).float()


def longest_context(config: PreTrainedConfig) -> int:
    """In tokens. A model with no table of positions may name no limit."""
    text_config = config.get_text_config(decoder=True)
    return getattr(text_config, "max_position_embeddings", None) or 1 << 24


def _starts(model: PreTrainedModel, samples: int, tokens: int, longest: int | None) -> list[int]:
    """Each sample's first position, evenly spaced so that the last sample ends at `longest`."""
    if longest is None:
        return [0] * samples
    most = longest_context(model.config)
    if not tokens <= integer("max_sequence_tokens", longest) <= most:
        raise ValueError(
            f"max_sequence_tokens: got {longest}, needs a sample's {tokens} to the model's {most}"
        )
    if samples == 1 and longest > tokens:
        raise ValueError("max_sequence_tokens: got one sample to spread over it, needs several")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise ValueError("max_sequence_tokens: got one, but the model takes no positions")
    return [(longest - tokens) * sample // max(samples - 1, 1) for sample in range(samples)]


@contextlib.contextmanager
def _starting_at(model: PreTrainedModel, start: int, tokens: int) -> Iterator[None]:
    positions = torch.arange(start, start + tokens, device=model.device)[None]
    extra = {"position_ids": positions} if start else {}
    with model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, **extra}), with_kwargs=True
    ):
        yield


def calibrate(
    model: PreTrainedModel,
    input_ids: Tensor,
    *,
    backward: bool = True,
    max_sequence_tokens: int | None = None,
) -> dict[str, Tensor]:
    """A calibration's tables, from unpadded text of [samples, tokens].

    A few thousand tokens are enough. The model is left as it was, but no other thread may use it
    meanwhile. The result is key_offset, key_scale, value_offset and value_scale, each float32
    [layers, heads, dim]. PagedCache and kvcache.Calibration take it, and Calibration.load reads it
    back from a safetensors file.

    Args:
        model: A decoder-only model with no recurrent layers.
        input_ids: The samples' token ids.
        backward: Whether each sample takes a backward pass as well as a forward one. Without it,
            the fit goes by attention's weights and queries, and so runs the eager attention.
        max_sequence_tokens: The longest sequence that you will serve. RoPE rotates a key's bias
            with its position, so the samples are spread over that many positions. By default each
            starts at 0.
    """
    expect("model", model, (torch.nn.Module,), "a Transformers model")
    if not model.can_generate() or model.training:
        raise ValueError("model: needs a causal language model in eval mode")
    cached_layers(model.config)
    expect("input_ids", input_ids, (Tensor,), "a tensor")
    if input_ids.ndim != 2 or input_ids.shape[0] < 1 or input_ids.shape[1] < 2:
        raise ValueError(
            f"input_ids: got shape {list(input_ids.shape)}, needs [samples, 2 or more tokens]"
        )
    expect("backward", backward, (bool,), "a bool")
    count, tokens = input_ids.shape
    starts = _starts(model, count, tokens, max_sequence_tokens)
    samples = []
    with torch.inference_mode(False):
        generator = torch.Generator(model.device).manual_seed(0)
        observe = (
            functools.partial(from_gradients, generator=generator) if backward else from_attention
        )
        for ids, start in zip(input_ids.to(model.device).clone(), starts, strict=True):
            with _starting_at(model, start, tokens):
                samples.append([_moments(*found) for found in observe(model, ids)])
    fits = [_fit(torch.stack(moments).mean(0)) for moments in zip(*samples, strict=True)]
    return {
        f"{part}_{name}": torch.stack([fit[which] for fit in fits[first::2]])
        for first, part in enumerate(("key", "value"))
        for which, name in enumerate(("offset", "scale"))
    }
