"""Finds each channel's offset and scale from a sample of text."""

from __future__ import annotations

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvcache._arrays import expect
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


def calibrate(
    model: PreTrainedModel, input_ids: Tensor, *, backward: bool = True
) -> dict[str, Tensor]:
    """A calibration's tables, from unpadded text of [samples, tokens].

    A few thousand tokens are enough, and the model is left as it was. The result is key_offset,
    key_scale, value_offset and value_scale, each float32 [layers, heads, dim]. PagedCache and
    kvcache.Calibration take it, and Calibration.load reads it back from a safetensors file.

    backward: whether each sample takes a backward pass as well as a forward one. Without it, the
        fit goes by attention's weights and queries. It then runs the model with eager attention,
        so no other thread may use the model meanwhile.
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
    samples = []
    with torch.inference_mode(False):
        generator = torch.Generator(model.device).manual_seed(0)
        for ids in input_ids.to(model.device).clone():
            found = (
                from_gradients(model, ids, generator) if backward else from_attention(model, ids)
            )
            samples.append([_moments(rows, sensitivity) for rows, sensitivity in found])
    fits = [_fit(torch.stack(moments).mean(0)) for moments in zip(*samples, strict=True)]
    return {
        f"{part}_{name}": torch.stack([fit[which] for fit in fits[first::2]])
        for first, part in enumerate(("key", "value"))
        for which, name in enumerate(("offset", "scale"))
    }
