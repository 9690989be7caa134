"""How much a model's output depends on each channel of each key and value, by two methods.

Each yields, for every layer, its keys and then its values as [heads, tokens, dim], with a
sensitivity of the same shape: the square of the output's derivative.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel
from transformers.masking_utils import eager_mask

from kvcache.hf._model import forward

_OBSERVED_ATTENTION = "kvcache_calibration"


class _Recorder(DynamicCache):
    """Keeps each layer's keys and then its values, as tensors that take a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[Tensor] = []
        # By index into `rows`: sensitivities summed to [heads, tokens] and to [heads, dim].
        self.sums: dict[int, tuple[Tensor, Tensor]] = {}

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.rows += [rows.clone().requires_grad_() for rows in (key_states, value_states)]
        return self.rows[-2], self.rows[-1]

    def index_of(self, rows: Tensor) -> int | None:
        return next((index for index, kept in enumerate(self.rows) if kept is rows), None)

    def add(self, index: int, by_token: Tensor, by_channel: Tensor) -> None:
        """Several layers may read one layer's rows."""
        tokens, channels = self.sums.get(index, (0, 0))
        self.sums[index] = tokens + by_token, channels + by_channel


def from_gradients(
    model: PreTrainedModel, ids: Tensor, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Of the next token's distribution, by a forward and a backward pass on `ids` of [tokens]."""
    recorder = _Recorder()
    with torch.enable_grad():
        logits = forward(model, ids[None], recorder, all_logits=True)[0].float()
        # With labels drawn from the model, squared gradients estimate the KL divergence's
        # curvature.
        labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)
        loss = torch.nn.functional.cross_entropy(logits, labels[:, 0], reduction="sum")
        gradients = torch.autograd.grad(loss, recorder.rows)
    for rows, gradient in zip(recorder.rows, gradients, strict=True):
        yield rows[0].detach(), gradient[0].double().square()


def from_attention(model: PreTrainedModel, ids: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Of each layer's attention output, by a forward pass on `ids` of [tokens]."""
    recorder = _Recorder()
    with torch.no_grad(), _observing(model, recorder):
        forward(model, ids[None], recorder, all_logits=False)
    if len(recorder.sums) != len(recorder.rows):
        raise ValueError(
            f"model: got {model.config.model_type}, whose cached rows do not go straight to "
            "Transformers' attention interface, needs the backward fit"
        )
    for index, rows in enumerate(recorder.rows):
        by_token, by_channel = (part.double() for part in recorder.sums[index])
        shares = by_channel / by_channel.sum(-1, keepdim=True).clamp(min=1e-30)
        yield rows[0].detach(), by_token[:, :, None] * shares[:, None, :]


_recorder: contextvars.ContextVar[_Recorder] = contextvars.ContextVar("recorder")


@contextlib.contextmanager
def _observing(model: PreTrainedModel, recorder: _Recorder) -> Iterator[None]:
    AttentionInterface.register(_OBSERVED_ATTENTION, _observed_attention)
    AttentionMaskInterface.register(_OBSERVED_ATTENTION, eager_mask)
    config = model.config
    parts = {"": config, **{name: getattr(config, name) for name in config.sub_configs}}
    before = {name: part._attn_implementation for name, part in parts.items() if part is not None}
    token = _recorder.set(recorder)
    try:
        model.set_attn_implementation(_OBSERVED_ATTENTION)
        yield
    finally:
        # Not by set_attn_implementation, which would check and load the kernels again.
        config._attn_implementation = before
        _recorder.reset(token)


def _observed_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """The model's own eager attention, which knows its soft caps and sinks, and gives weights."""
    eager = getattr(inspect.getmodule(type(module).forward), "eager_attention_forward", None)
    if eager is None:
        raise ValueError(
            f"model: got {type(module).__name__} with no eager attention, needs the backward fit"
        )
    output, weights = eager(module, query, key, value, *args, **kwargs)
    recorder = _recorder.get()
    key_index, value_index = recorder.index_of(key), recorder.index_of(value)
    if key_index is None or value_index is None:
        return output, weights
    heads = key.shape[1]
    grouped = (x[0].unflatten(0, (heads, -1)) for x in (query, weights, output.transpose(1, 2)))
    each_head = map(_head_sums, value[0], *grouped)
    key_tokens, key_channels, value_tokens = map(torch.stack, zip(*each_head, strict=True))
    recorder.add(key_index, key_tokens, key_channels)
    recorder.add(value_index, value_tokens, value_tokens.new_ones(heads, value.shape[-1]))
    return output, weights


def _head_sums(
    values: Tensor, queries: Tensor, weights: Tensor, outputs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One KV head's sensitivities: of its keys by token and by channel, and of its values by token.

    The last three arguments are [query heads, tokens, ...]. With weight p, a query's output moves
    by p for a value, and by p * (value - output) * query[c] for channel c of a key.
    """
    energy = queries.flatten(0, 1).float().square()
    of_values = weights.flatten(0, 1).float().square()
    of_logits = torch.cdist(outputs.flatten(0, 1).float(), values.float()).square_().mul_(of_values)
    return energy.sum(-1) @ of_logits, of_logits.sum(-1) @ energy, of_values.sum(0)
