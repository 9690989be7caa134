"""What vLLM asks of an attention back end: what it can serve, and how large its blocks are."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheLayout, KVQuantMode

from kvcache.integrations.vllm import _settings
from kvcache.integrations.vllm._attention import PagedAttention
from kvcache.integrations.vllm._pages import bytes_per_head
from kvcache.integrations.vllm._step import ExactStepBuilder, StepBuilder

ROWS_PER_TILE = 16
"""The tuned attention kernel needs a page's rows to be a multiple of this."""
ROWS_PER_BLOCK = 64


class _Backend(AttentionBackend):
    """vLLM does not tell `customize_spec` the dtype's name, so each format has a subclass."""

    format: ClassVar[str]
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = list(_settings.DTYPES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        """Returns a name that vLLM knows. Its CUSTOM slot stays free for another plug-in."""
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(ROWS_PER_TILE)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return ROWS_PER_BLOCK

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Returns the layouts in which a layer's block is one contiguous run of bytes."""
        return KVCacheLayout.LBNHC, KVCacheLayout.LBHNC

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.kv_quant_mode != KVQuantMode.CUSTOM:  # It also sizes the layers that skip us.
            return spec
        return replace(spec, state_content_bytes=bytes_per_head(cls.format, spec.head_size))

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 16 == 0 and head_size <= 1024

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability is None or capability.major >= 8

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        """Accepts a checkpoint's scales, which are for vLLM's own FP8 and go unused."""
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        """Allows only our connector.

        Others may cut a block by head or by token, and our blocks are laid out in planes.
        """
        config = get_current_vllm_config_or_none()
        transfer = None if config is None else config.kv_transfer_config
        return transfer is not None and transfer.kv_connector == _settings.CONNECTOR


class Fp8Backend(_Backend):
    format = _settings.FP8.format


class Nvfp4Backend(_Backend):
    format = _settings.NVFP4.format


class Nvfp4RefinedBackend(_Backend):
    format = _settings.NVFP4_REFINED.format


class ExactRowsBackend(_Backend):
    format = _settings.EXACT_FORMAT

    @staticmethod
    def get_builder_cls() -> type:
        return ExactStepBuilder


def path_of_backend(needs: Any) -> str:
    """Returns the import path of our back end for `needs`, a layer's AttentionSelectorConfig.

    No back end of vLLM's can read our pages, so there is no fallback.
    """
    name = needs.kv_cache_dtype
    backends = Fp8Backend, Nvfp4Backend, Nvfp4RefinedBackend
    backend = next(one for one in backends if one.format == _settings.DTYPES[name].format)
    capability = current_platform.get_device_capability()
    if reasons := backend.validate_configuration(device_capability=capability, **needs._asdict()):
        raise ValueError(f"{name} cannot serve this configuration: {'; '.join(reasons)}")
    return ".".join(backend.full_cls_name())
