"""A worker's RecordOrigin. Servers share records only if every fact in it is equal."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import vllm
from torch import Tensor

from kvcache.integrations.vllm._settings import options_from
from kvcache.stores import RecordOrigin

# Of a Transformers config, these say only where it was read, and by what.
_INCIDENTAL = ("_name_or_path", "transformers_version")


def origin_of(
    config: Any, cache_config: Any, caches: Mapping[str, Tensor], weights: str | None
) -> RecordOrigin:
    parallel, speculation = config.parallel_config, config.speculative_config
    modules = config.compilation_config.static_forward_context
    coding = vars(options_from(config.additional_config))
    if (calibration := coding["calibration"]) is not None:
        coding = coding | {"calibration": _digest(Path(calibration).read_bytes())}
    models = [config.model_config, speculation and speculation.draft_model_config]
    facts = {
        "vllm": vllm.__version__,
        "weights": weights or [_source_of(model) for model in models if model],
        "random weights": config.load_config.load_format == "dummy",
        "models": [_settings_of(model) for model in models if model],
        "cache": [config.cache_config.cache_dtype, coding],
        "parallel": [
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.decode_context_parallel_size,
            parallel.prefill_context_parallel_size,
            parallel.cp_kv_cache_interleave_size,
        ],
        "layers": [
            [name, spec, type(getattr(modules.get(name), "impl", None)), _order_of(caches[name])]
            for group in cache_config.kv_cache_groups
            for name, spec in group.kv_cache_specs.items()
        ],
    }
    name = _digest(json.dumps(facts, default=str).encode())
    return RecordOrigin(f"vllm/{name}", rank=parallel.rank, ranks=parallel.world_size)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _source_of(model: Any) -> list[Any]:
    """Identifies the weights. Files' sizes and times tell apart new weights under an old name."""
    folder = Path(model.model)
    files = sorted(filter(Path.is_file, folder.iterdir())) if folder.is_dir() else [folder]
    stamps = [[f.name, f.stat().st_size, f.stat().st_mtime_ns] for f in files if f.exists()]
    return [model.model, model.revision, getattr(model.hf_config, "_commit_hash", None), stamps]


def _settings_of(model: Any) -> list[Any]:
    """Lists the settings that change keys. The longest context is one, for some kinds of RoPE."""
    config = {k: v for k, v in model.hf_config.to_dict().items() if k not in _INCIDENTAL}
    media = model.multimodal_config and model.multimodal_config.mm_processor_kwargs
    return [config, model.dtype, model.quantization, model.max_model_len, media]


def _order_of(cache: Tensor) -> list[Any]:
    """Describes the order of the bytes within a block."""
    return [cache.dtype, cache.shape[1:], cache.stride()[1:]]
