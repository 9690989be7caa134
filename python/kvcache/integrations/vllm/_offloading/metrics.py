"""The index's and the pools' metrics, among vLLM's own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.v1.kv_offload.base import OffloadingCounterMetadata, OffloadingGaugeMetadata

_PREFIX = "vllm:kvcache_"
REFUSED = "offload_refused_blocks_total"
_GAUGES = {
    "offload_free_pages": "Host pages that hold nothing.",
    "offload_cached_pages": "Host pages that may be evicted.",
    "offload_held_pages": "Host pages that requests hold.",
}
_COUNTERS = {
    REFUSED: "Blocks not copied to the host, since requests held all its pages.",
    "offload_evicted_blocks_total": "Blocks evicted from the host.",
    "offload_offloaded_blocks_total": "Blocks copied to the host, summed over ranks.",
    "offload_exact_onloaded_blocks_total": "Blocks brought back byte for byte, summed over ranks.",
    "offload_lossy_onloaded_blocks_total": "Compressed blocks brought back, summed over ranks.",
    "store_saved_records_total": "Records put in the store.",
    "store_saved_bytes_total": "Bytes put in the store.",
    "store_fetched_records_total": "Good records got from the store.",
    "store_fetched_bytes_total": "Bytes of those records.",
    "store_timed_out_total": "Records lost to a slow store.",
    "store_failed_total": "Records lost to a dead store.",
    "store_full_total": "Records for which the store had no room.",
    "store_rejected_total": "Records that were corrupt.",
    "store_dropped_total": "Records skipped while the store was down, full or behind.",
}


def definitions() -> dict[str, Any]:
    return {_PREFIX + name: OffloadingGaugeMetadata(text) for name, text in _GAUGES.items()} | {
        _PREFIX + name: OffloadingCounterMetadata(text) for name, text in _COUNTERS.items()
    }


def rise(before: Mapping[str, int], now: Mapping[str, int]) -> Counter[str]:
    """Returns how far each counter has risen, leaving out those that have not."""
    return +Counter({name: now[name] - before.get(name, 0) for name in _COUNTERS if name in now})


def stats_of(counts: Counter[str], gauges: Mapping[str, int]) -> OffloadingConnectorStats:
    stats = OffloadingConnectorStats()
    for name, count in counts.items():
        stats.increase_counter(_PREFIX + name, count)
    for name in _GAUGES:
        stats.set_gauge(_PREFIX + name, gauges[name])
    return stats
