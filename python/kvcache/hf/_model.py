"""What cache a model needs, and how to run it with one."""

from __future__ import annotations

import inspect

from torch import Tensor
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from kvcache._arrays import expect

_PLAIN_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
ATTENTION_LAYERS = (*_PLAIN_LAYERS, "hybrid", "hybrid_sliding")
RECURRENT_LAYERS = ("linear_attention", "conv", "hybrid", "hybrid_sliding")
_EMPTY_LAYERS = ("mlp", "moe", "dummy")


def cached_layers(config: PreTrainedConfig) -> int:
    """How many layers write keys and values. Refuses a model that keeps any other state."""
    return len(_kinds_among(config, _PLAIN_LAYERS))


def layer_kinds(config: PreTrainedConfig) -> list[str]:
    """Transformers' name for each layer. Refuses a model that a PagedCache cannot serve."""
    kinds = _kinds_among(config, (*_PLAIN_LAYERS, *RECURRENT_LAYERS, *_EMPTY_LAYERS))
    if not any(kind in ATTENTION_LAYERS for kind in kinds):
        raise ValueError(f"config: got {config.model_type}, needs a model with attention layers")
    return kinds


def sliding_windows(config: PreTrainedConfig) -> list[int | None]:
    """For each layer that writes keys and values."""
    text = config.get_text_config(decoder=True)
    kinds = [kind for kind in layer_kinds(config) if kind in ATTENTION_LAYERS]
    return [text.sliding_window if "sliding" in kind else None for kind in kinds]


def _kinds_among(config: PreTrainedConfig, served: tuple[str, ...]) -> list[str]:
    expect("config", config, (PreTrainedConfig,), "a model's config")
    if config.is_encoder_decoder:
        raise ValueError(f"config: got {config.model_type}, needs a decoder-only model")
    kinds = list(get_layer_types_and_kwargs(config.get_text_config(decoder=True))[0])
    # Last layers that read an earlier layer's keys write none.
    while len(kinds) > 1 and kinds[-1] == "dummy":
        kinds.pop()
    for kind in kinds:
        if kind not in served:
            raise ValueError(
                f"config: got {config.model_type} with {kind} layers, "
                f"needs only {', '.join(served)}"
            )
    return kinds


def cache_argument(model: PreTrainedModel, cache: Cache | None) -> dict[str, Cache | None]:
    """The keyword that gives a model its cache. Transformers 5.24 renamed it."""
    takes = inspect.signature(model.forward).parameters
    return {"cache" if "cache" in takes else "past_key_values": cache}


def forward(
    model: PreTrainedModel,
    ids: Tensor,
    cache: Cache,
    *,
    all_logits: bool,
    positions: Tensor | None = None,
) -> Tensor:
    """The logits for `ids` of [1, tokens], or perhaps only those of the last."""
    takes = inspect.signature(model.forward).parameters
    options = {**cache_argument(model, cache), "use_cache": True}
    if not all_logits and "logits_to_keep" in takes:
        options["logits_to_keep"] = 1
    if positions is not None and "position_ids" in takes:
        options["position_ids"] = positions
    logits: Tensor = model(input_ids=ids, **options)[0]
    return logits
