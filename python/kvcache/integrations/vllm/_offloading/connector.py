"""The class that `--kv-transfer-config` names."""

from __future__ import annotations

import copy
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_offload.base import OffloadingSpec
from vllm.v1.kv_offload.factory import OffloadingSpecFactory

from kvcache.integrations.vllm._offloading import metrics
from kvcache.integrations.vllm._offloading.manager import Manager
from kvcache.integrations.vllm._offloading.messages import Orders, PoolShape
from kvcache.integrations.vllm._offloading.options import options_from
from kvcache.integrations.vllm._offloading.worker import Worker


class KvcacheSpec(OffloadingSpec):
    @classmethod
    def build_metric_definitions(cls, extra_config: dict[str, Any]) -> dict[str, Any]:
        return metrics.definitions()

    def get_manager(self) -> Manager:
        given = {name: value for name, value in self.extra_config.items() if name != "spec_name"}
        return Manager(options_from(given), self)

    def get_worker(self, kv_caches: Any) -> Any:
        raise TypeError("KvcacheSpec serves only KvcacheConnector, which has a worker of its own")


OffloadingSpecFactory.register_spec(KvcacheSpec.__name__, __name__, KvcacheSpec.__name__)


def _with_our_spec(config: Any) -> Any:
    config = copy.copy(config)
    transfer = config.kv_transfer_config = copy.copy(config.kv_transfer_config)
    given = transfer.kv_connector_extra_config
    transfer.kv_connector_extra_config = given | {"spec_name": KvcacheSpec.__name__}
    return config


class KvcacheConnector(OffloadingConnector):
    """vLLM's OffloadingConnector, with our own worker.

    vLLM's worker hands a tier only addresses, and a kernel that compresses needs layouts.
    """

    connector_worker: Any

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        options = options_from(vllm_config.kv_transfer_config.kv_connector_extra_config)
        super().__init__(_with_our_spec(vllm_config), role, kv_cache_config)
        if self.connector_worker is not None:
            self.connector_worker = Worker(
                options, vllm_config, kv_cache_config, lambda: get_kv_transfer_group() is self
            )

    @classmethod
    def build_prom_metrics(cls, vllm_config: Any, *arguments: Any, **keywords: Any) -> Any:
        return super().build_prom_metrics(_with_our_spec(vllm_config), *arguments, **keywords)

    def get_handshake_metadata(self) -> PoolShape:
        shape: PoolShape = self.connector_worker.shape
        return shape

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Any]) -> None:
        self.scheduler.manager.connect(list(metadata.values()))

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        tokens, later = super().get_num_new_matched_tokens(request, num_computed_tokens)
        self.scheduler.manager.end_lookup(waits=tokens is None)
        return tokens, later

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        copies = vars(super().build_connector_meta(scheduler_output))
        return Orders(**copies, store_calls=self.scheduler.manager.take_store_calls())

    def update_connector_output(self, connector_output: Any) -> None:
        super().update_connector_output(connector_output)
        if (report := connector_output.kv_connector_worker_meta) is not None:
            self.scheduler.manager.take_report(report)
