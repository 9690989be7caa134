"""What vLLM's offloading scheduler asks of a tier."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.logger import init_logger
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.base import LookupResult, Medium
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvcache.integrations.vllm._offloading import metrics
from kvcache.integrations.vllm._offloading.host_tier import HostTier, Lease
from kvcache.integrations.vllm._offloading.messages import HostPages, PoolShape, Report, StoreCall
from kvcache.integrations.vllm._offloading.options import Options
from kvcache.integrations.vllm._offloading.store_calls import StoreCalls

_log = init_logger("vllm.plugins.kvcache")


class Manager(base.OffloadingManager):
    """The scheduler's side of the connector. It starts work once `connect` has been called."""

    def __init__(self, options: Options, spec: Any) -> None:
        self._options, self._spec = options, spec
        self._connected = False
        self._leases: set[Lease] = set()  # Of this era.
        self._before_reset: list[Lease] = []
        self._changed: dict[Lease, None] = {}  # Those that the step's end must look at, in order.
        self._counts: Counter[str] = Counter()
        self._reported: Mapping[str, int] = {}

    def connect(self, shapes: list[PoolShape]) -> None:
        """Takes the workers' pool sizes. vLLM repeats this on waking, with the same pools."""
        if self._connected:
            return
        self._connected, config = True, self._spec.config
        tokens = {group.group_id: group.tokens_per_block for group in config.groups}
        self._host = HostTier(shapes, tokens, self._options.eviction)
        self._store = StoreCalls(self._host, config.parallel.world_size)

    def on_new_request(self, req_context: Any) -> Any:
        """Asks for the device's hits to be offered too, which keeps a whole prefix recent."""
        return base.RequestOffloadingContext(base.OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: bytes, req_context: Any) -> LookupResult:
        allows = req_context.load_tier_filter.allows
        state = self._host.index.find(self._host.era + key)
        if state == "absent":
            if self._options.has_store and allows(Medium.STORAGE, None):
                return self._store.look_up(self._lease(req_context), key)
            return LookupResult.MISS
        if not (allows(Medium.CPU, None) or allows(Medium.STORAGE, None)):
            return LookupResult.MISS
        if state == "pending":
            return LookupResult.HIT_PENDING
        self._store.note_ready(key)
        return LookupResult.HIT

    def end_lookup(self, waits: bool) -> None:
        """Ends a request's lookups.

        Only a request that waits can cause an eviction, so a hit stays until it is loaded.
        """
        self._store.end_lookup(waits)

    def get_load_source(self, key: bytes, req_context: Any) -> CacheHitSource:
        fetched = self._store.was_fetched(self._lease(req_context), key)
        return CacheHitSource.EXTERNAL_UNSPECIFIED if fetched else CacheHitSource.HOST

    def prepare_load(self, keys: Collection[bytes], req_context: Any) -> HostPages:
        lease = self._lease(req_context)
        self._host.hold(lease, keys)
        return self._start_copy(lease, keys)

    def complete_load(self, keys: Collection[bytes], req_context: Any) -> None:
        self._end_copy(self._lease(req_context))

    def prepare_store(self, keys: Collection[bytes], req_context: Any, *, trigger: Any) -> Any:
        """Reserves host pages for the blocks to offload.

        A block that does not fit is not offered again, since retrying would cost time in every
        step.
        """
        lease = self._lease(req_context)
        fresh, refused = self._host.reserve(lease, keys)
        self._counts[metrics.REFUSED] += refused
        self._changed[lease] = None
        pages = self._start_copy(lease, fresh) if fresh else HostPages([])
        return base.PrepareStoreOutput(fresh, pages, evicted_keys=[])

    def complete_store(
        self, keys: Collection[bytes], req_context: Any, *, trigger: Any, success: bool = True
    ) -> None:
        lease = self._lease(req_context)
        (self._host.commit if success else self._host.abort)(lease, keys)
        self._end_copy(lease)

    def on_request_finished(self, req_context: Any) -> None:
        lease = self._lease(req_context)
        lease.ended = True
        self._changed[lease] = None

    def on_schedule_end(self, context: Any) -> None:
        saves = self._options.has_store and self._spec.access_mode.can_write
        changed, self._changed = self._changed, {}
        for lease in changed:
            if saves and lease.era == self._host.era:
                self._store.save_if_due(lease)
            if lease.ended and not lease.copies and not lease.calls:
                self._host.release(lease)
                self._store.forget(lease)
                self._leases.discard(lease)

    def take_store_calls(self) -> dict[int, StoreCall]:
        return self._store.take_unsent()

    def take_report(self, report: Report) -> None:
        self._counts += report.counts
        for number, flags in report.answers:
            if (lease := self._store.answer(number, flags)) is not None:
                self._changed[lease] = None

    def has_pending_work(self) -> bool:
        return bool(self._changed) or self._store.busy

    def reset_cache(self) -> None:
        """Starts a new era of keys.

        vLLM forgets the copies in flight, so their pages stay held until it has flushed them.
        """
        for lease in self._leases:
            lease.ended = True
            self._before_reset.append(lease)
        self._leases.clear()
        self._host.begin_era()
        if self._options.has_store:
            _log.warning_once(
                "KvcacheConnector was reset, so it no longer shares its store's records. "
                "To share again, restart with a `weights` option that names the new weights."
            )

    def on_reset_flushed(self) -> None:
        for lease in self._before_reset:
            lease.copies = 0
            self._changed[lease] = None
        self._before_reset.clear()

    def get_stats(self) -> OffloadingConnectorStats | None:
        now = self._host.index.metrics()
        if now == self._reported and not self._counts:
            return None
        counts, self._counts = self._counts + metrics.rise(self._reported, now), Counter()
        self._reported = now
        return metrics.stats_of(counts, now)

    def _lease(self, context: Any) -> Lease:
        lease: Lease | None = context.get_state(Lease)
        if lease is None or lease.era != self._host.era:
            lease = Lease(context, self._host.era)
            context.set_state(lease)
            self._leases.add(lease)
        return lease

    def _start_copy(self, lease: Lease, keys: Collection[bytes]) -> HostPages:
        lease.copies += 1
        return HostPages([(run.group, run.pages) for run in self._host.runs(lease, keys)])

    def _end_copy(self, lease: Lease) -> None:
        lease.copies -= 1
        self._changed[lease] = None
