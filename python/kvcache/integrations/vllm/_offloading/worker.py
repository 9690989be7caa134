"""A worker's side of the connector. Its public methods are those that vLLM's connector calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from vllm.logger import init_logger

from kvcache.integrations.vllm._offloading import metrics
from kvcache.integrations.vllm._offloading.copies import Copies
from kvcache.integrations.vllm._offloading.layers import groups_of
from kvcache.integrations.vllm._offloading.messages import Orders, PoolShape, Report, Run, StoreCall
from kvcache.integrations.vllm._offloading.options import Options
from kvcache.integrations.vllm._offloading.origin import origin_of
from kvcache.offload import OffloadJob, OffloadPool

_log = init_logger("vllm.plugins.kvcache")
_MOST_WAITING_CALLS = 4096


class Worker:
    """`is_alone` says whether no other connector writes to the device's blocks."""

    def __init__(
        self, options: Options, config: Any, cache_config: Any, is_alone: Callable[[], bool]
    ) -> None:
        self._options, self._config, self._cache_config = options, config, cache_config
        self._is_alone = is_alone
        self._pool: OffloadPool | None = None
        self._deferred: dict[int, Any] = {}  # Offloads of the last step's blocks.
        self._loading: dict[int, str] = {}  # The request that waits for each onload.
        self._calls: dict[int, tuple[StoreCall, list[OffloadJob]]] = {}
        self._renewals: list[OffloadJob] = []
        self._report = Report()
        self._reported: Mapping[str, int] = {}

    def register_kv_caches(self, caches: dict[str, Tensor]) -> None:
        options, config, cache_config = self._options, self._config, self._cache_config
        groups, places = groups_of(config, cache_config, caches, options.compress is not None)
        url = options.store_url()
        origin = origin_of(config, cache_config, caches, options.weights) if url else None
        self._pool = pool = OffloadPool(
            groups,
            options.host_memory // config.parallel_config.world_size,
            compress=options.compress,
            store=url,
            origin=origin,
            threads=options.threads,
            max_waiting=_MOST_WAITING_CALLS,
            timeout=options.timeout,
        )
        self._copies = Copies(pool, groups[0][0].pages.device)
        self.shape = PoolShape(pool.num_pages, pool.pages_per_block, places)
        self._first_groups = {first for first, rest in places.values() if first != rest}
        _log.info(
            "KvcacheConnector: room for %d %s blocks on the host%s.",
            pool.num_pages // pool.pages_per_block[-1],
            options.compress or "exact",
            f", and a store whose records have the origin {origin.model}" if origin else "",
        )

    def handle_preemptions(self, orders: Orders) -> None:
        """Starts offloads and store calls before the step, which may overwrite flushed blocks."""
        flushed = orders.jobs_to_flush or set()
        self._deferred |= {job: orders.store_jobs[job] for job in flushed & set(orders.store_jobs)}
        for job, entry in self._deferred.items():
            self._copies.start(job, entry.src_spec.block_ids, entry.dst_spec, inward=False)
        self._deferred.clear()
        self._copies.precede_steps(flushed, block=not self._is_alone())
        for number, call in orders.store_calls.items():
            self._calls[number] = call, [self._start(call, run) for run in call.runs]

    def start_kv_transfers(self, orders: Orders) -> None:
        for job, entry in orders.load_jobs.items():
            self._copies.start(job, entry.dst_spec.block_ids, entry.src_spec, inward=True)
            if entry.sync:
                self._copies.precede_steps([job], block=False)
            else:
                self._loading[job] = entry.req_id

    def prepare_store_kv(self, orders: Orders) -> None:
        """Defers offloads to the next step, when sampling has ended and a drafter has written."""
        flushed = orders.jobs_to_flush or set()
        self._deferred |= {job: x for job, x in orders.store_jobs.items() if job not in flushed}

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        """Returns an empty set, as no request waits for offloads, and the requests just loaded."""
        loaded, totals = set(), self._report.transfer_stats
        for job, copy in self._copies.take_finished().items():
            self._report.mark_completed(job)
            (totals.load if copy.inward else totals.store).record(copy.size, copy.seconds)
            if job in self._loading:
                loaded.add(self._loading.pop(job))
        return set(), loaded

    def take_failed_recving(self) -> set[str]:
        """Returns no request, since an onload reads only blocks that arrived and were checked."""
        return set()

    def build_connector_worker_meta(self) -> Report | None:
        self._renewals = [job for job in self._renewals if not job.done()]
        for number, (call, jobs) in list(self._calls.items()):
            if all(job.done() for job in jobs):
                del self._calls[number]
                self._report.answers.append((number, [flag for job in jobs for flag in job.wait()]))
                self._renew_first_blocks(call)
        if not self._report.completed_jobs and not self._report.answers:
            return None
        report, self._report, now = self._report, Report(), self._opened().metrics()
        report.counts, self._reported = metrics.rise(self._reported, now), now
        return report

    def shutdown(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def _opened(self) -> OffloadPool:
        assert self._pool is not None
        return self._pool

    def _start(self, call: StoreCall, run: Run) -> OffloadJob:
        pool = self._opened()
        if call.kind == "find":
            return pool.find(run.keys, group=run.group)
        start = pool.fetch if call.kind == "fetch" else pool.save
        return start(run.keys, run.pages, group=run.group)

    def _renew_first_blocks(self, call: StoreCall) -> None:
        """Marks each exact first block as used, so that a full store evicts it last.

        Such a block is in a job of its own, apart from the rest of its prefix.
        """
        for run in call.runs:
            if call.kind != "find" and run.group in self._first_groups:
                self._renewals.append(self._opened().find(run.keys, group=run.group))
