"""What happens before the first step: refusals, and then each layer's coding and exact rows."""

from __future__ import annotations

from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index

import kvcache
from kvcache._coding import LayerCoding
from kvcache.integrations.vllm._attention import ExactRows, PagedAttention
from kvcache.integrations.vllm._backend import ROWS_PER_BLOCK
from kvcache.integrations.vllm._exact_layer import ExactRowsLayer
from kvcache.integrations.vllm._pages import Coding
from kvcache.integrations.vllm._settings import CONNECTOR, DTYPES, Dtype, Options, options_from

_log = init_logger("vllm.plugins.kvcache")


def check_config(config: Any) -> None:
    """Refuses what the configuration alone rules out, before any weights are loaded."""
    options = options_from(config.additional_config)
    model, name = config.model_config, config.cache_config.cache_dtype
    if model is None or name not in DTYPES:
        return
    device, transfer = config.device_config.device_type, config.kv_transfer_config
    obstacles = {
        "multi-head latent attention": model.use_mla,
        "an encoder-decoder model": model.is_encoder_decoder,
        "a diffusion model": model.is_diffusion,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        f"a KV connector or KV offloading other than {CONNECTOR}": (
            transfer is not None and transfer.kv_connector != CONNECTOR
        )
        or config.cache_config.kv_offloading_size is not None,
        f"the device {device}": device not in ("cuda", "cpu") or torch.version.hip is not None,
    }
    if found := [what for what, present in obstacles.items() if present]:
        raise ValueError(f"{name} does not work with {', or with '.join(found)}")
    _calibration_for(options, model)


def prepare_layers(config: Any) -> None:
    options = options_from(config.additional_config)
    context = config.compilation_config.static_forward_context
    layers = {
        name: layer
        for name, layer in context.items()
        if getattr(layer, "kv_cache_dtype", None) in DTYPES
    }
    for name, layer in layers.items():
        if not isinstance(getattr(layer, "impl", None), PagedAttention):
            raise ValueError(
                f"{layer.kv_cache_dtype} cannot serve {name}, "
                "for which the model chooses an attention back end of its own"
            )
        if layer.head_size_v != layer.head_size:
            raise ValueError(
                f"{layer.kv_cache_dtype} cannot serve {name}, "
                f"which has keys of {layer.head_size} and values of {layer.head_size_v}"
            )

    # A drafter only proposes tokens. It gets no exact rows, and the calibration is not its own.
    dtype = DTYPES.get(config.cache_config.cache_dtype)
    calibration = _calibration_for(options, config.model_config)
    kept = (0, 0) if dtype is None else _rows_to_keep(config, dtype, options)
    for name, layer in layers.items():
        attention = layer.impl
        if layer.kv_sharing_target_layer_name is not None:  # The layer that it names came earlier.
            owner = context[layer.kv_sharing_target_layer_name]
            if owner.kv_cache_dtype != layer.kv_cache_dtype:
                raise ValueError(
                    f"{name} has {layer.kv_cache_dtype}, "
                    f"but reads the cache of a layer with {owner.kv_cache_dtype}"
                )
            attention.coding = owner.impl.coding
            attention.exact_rows = None if layer.is_draft_layer else owner.impl.exact_rows
            continue
        own_calibration = None if layer.is_draft_layer else calibration
        attention.coding = _coding_of(layer, config, options, own_calibration)
        if any(kept) and not layer.is_draft_layer:
            attention.exact_rows = ExactRows(f"{name}.exact_rows", *kept)
            context[attention.exact_rows.layer_name] = ExactRowsLayer(layer, attention.exact_rows)

    if dtype is not None:
        _log.info_once(
            "%s: %s pages with %s, and the first %d and last %d tokens exact.",
            dtype.name,
            dtype.format,
            "no calibration" if calibration is None else f"the calibration {options.calibration}",
            *kept,
        )
    if any(kept):
        _log.info_once(
            'The "KV cache size" below is too low: it counts exact rows for a whole prefill chunk '
            "in every request, and a request that decodes holds only %d of them.",
            sum(kept),
        )


def _rows_to_keep(config: Any, dtype: Dtype, options: Options) -> tuple[int, int]:
    """Returns how many first and recent rows are exact.

    Where exact rows are impossible, a dtype's default is dropped with a warning, and a user's own
    option raises ValueError.
    """
    first = dtype.keep_first if options.keep_first is None else options.keep_first
    recent = dtype.keep_recent if options.keep_recent is None else options.keep_recent
    model, scheduler, cache = config.model_config, config.scheduler_config, config.cache_config
    obstacles = {
        "a recurrent layer's state sets the size of a block": model.is_hybrid,
        "the model's attention is chunked": model.attention_chunk_size is not None,
        "the hybrid KV cache manager is off": scheduler.disable_hybrid_kv_cache_manager,
        f"the block size is no multiple of {ROWS_PER_BLOCK}": cache.block_size % ROWS_PER_BLOCK,
    }
    why = next((what for what, present in obstacles.items() if present), None)
    if why is None and first and config.kv_transfer_config is not None:
        return _without_first_rows(dtype, options), recent
    if why is None or first == recent == 0:
        return first, recent
    if options.keep_first or options.keep_recent:
        raise ValueError(f"kvcache.keep_first, keep_recent: no rows can be exact, since {why}")
    _log.warning_once(
        "%s keeps no exact rows here, since %s. It is then much less accurate than fp8: "
        "consider kvcache_nvfp4_refined.",
        dtype.name,
        why,
    )
    return 0, 0


def _without_first_rows(dtype: Dtype, options: Options) -> int:
    """Drops the exact first rows, as vLLM's offloading restores no block behind a window."""
    if options.keep_first:
        raise ValueError(f"kvcache.keep_first: {CONNECTOR} cannot bring the first rows back")
    _log.warning_once(
        "%s keeps no first rows exact with %s. It may then be less accurate than fp8: "
        "consider kvcache_nvfp4_refined.",
        dtype.name,
        CONNECTOR,
    )
    return 0


def _calibration_for(options: Options, model: Any) -> kvcache.Calibration | None:
    if options.calibration is None:
        return None
    calibration = kvcache.Calibration.load(options.calibration)
    needed = (
        model.get_total_num_hidden_layers(),
        model.get_total_num_kv_heads(),
        model.get_head_size(),
    )
    for name, table in calibration.tables.items():
        if table.shape != needed:
            raise ValueError(
                f"kvcache.calibration: got {name} of {list(table.shape)}, "
                f"needs the model's {list(needed)}"
            )
    return calibration


def _coding_of(
    layer: Any, config: Any, options: Options, calibration: kvcache.Calibration | None
) -> Coding:
    dtype, dim = layer.impl.dtype, layer.head_size
    if calibration is None:
        rotate = dtype.rotate if options.rotate is None else options.rotate
        keys, values = dtype.plain_codings(dim, rotate)
        return Coding(dtype.format, dim, keys, values, dtype.store_options)

    # With more ranks than KV heads, neighbouring ranks hold the same head.
    heads = config.model_config.get_total_num_kv_heads()
    ranks = config.parallel_config.tensor_parallel_size
    layout = kvcache.PageLayout(dtype.format, dim, heads=layer.num_kv_heads)
    group = calibration.apply(
        kvcache.CacheGroup(layout, values=layout),
        layers=[extract_layer_index(layer.layer_name)],
        first_head=get_tensor_model_parallel_rank() * heads // ranks,
    )
    device = layer._k_scale.device
    keys, values = (_moved(each, device) for each in (group.key_coding, group.value_coding))
    return Coding(dtype.format, dim, keys, values, dtype.store_options)


def _moved(codings: Any, device: torch.device) -> LayerCoding:
    (coding,) = codings
    return LayerCoding(
        scale=coding.scale,
        rotation=coding.rotation,
        channel_offset=torch.as_tensor(coding.channel_offset, device=device),
        channel_scale=torch.as_tensor(coding.channel_scale, device=device),
    )
