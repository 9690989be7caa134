"""Finds each channel's offset and scale from a sample of text."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from kvcache._arrays import expect
from kvcache.hf._model import cached_layers, forward

# A channel counts as at least this share of its head's mean, so that one that is idle in the
# sample gets no extreme scale.
_FLOOR = 1e-3


class _Recorder(DynamicCache):
    """Keeps each layer's keys and then its values, as tensors that take a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[Tensor] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.rows += [rows.clone().requires_grad_() for rows in (key_states, value_states)]
        return self.rows[-2], self.rows[-1]


def _moments(rows: Tensor, gradient: Tensor) -> Tensor:
    """From [1, heads, tokens, dim], the six means of [heads, dim] that `_fit` takes."""
    x, sensitivity = rows[0].detach().double(), gradient[0].double().square()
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


def calibrate(model: PreTrainedModel, input_ids: Tensor) -> dict[str, Tensor]:
    """The `calibration` of a PagedCache, from unpadded text of [samples, tokens].

    A few thousand tokens are enough. Each sample takes a forward and a backward pass, and the model
    is left as it was. The result is key_offset, key_scale, value_offset and value_scale, each
    float32 [layers, heads, dim], which torch.save and safetensors can keep.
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
    samples = []
    with torch.inference_mode(False), torch.enable_grad():
        generator = torch.Generator(model.device).manual_seed(0)
        for ids in input_ids.to(model.device).clone():
            recorder = _Recorder()
            logits = forward(model, ids[None], recorder, all_logits=True)[0].float()
            # With labels drawn from the model, squared gradients estimate the KL divergence's
            # curvature.
            labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)
            loss = torch.nn.functional.cross_entropy(logits, labels[:, 0], reduction="sum")
            gradients = torch.autograd.grad(loss, recorder.rows)
            samples.append(list(map(_moments, recorder.rows, gradients)))
    fits = [_fit(torch.stack(moments).mean(0)) for moments in zip(*samples, strict=True)]
    return {
        f"{part}_{name}": torch.stack([fit[which] for fit in fits[first::2]])
        for first, part in enumerate(("key", "value"))
        for which, name in enumerate(("offset", "scale"))
    }
