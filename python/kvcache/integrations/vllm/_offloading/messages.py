"""What the scheduler and the workers tell each other, beyond what vLLM's offloading does."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
)
from vllm.v1.kv_offload.base import LoadStoreSpec


@dataclass(frozen=True)
class PoolShape(KVConnectorHandshakeMetadata):
    """The sizes of a worker's OffloadPool.

    `groups` maps each of vLLM's groups to two of the pool's: the one for a prompt's first block,
    and the one for its other blocks.
    """

    num_pages: int
    pages_per_block: tuple[int, ...]
    groups: dict[int, tuple[int, int]]


@dataclass(frozen=True)
class Run:
    """Blocks of one of the pool's groups, in the order of their prefix."""

    group: int
    keys: list[bytes]
    pages: list[int]


@dataclass(frozen=True)
class HostPages(LoadStoreSpec):
    """The host's end of a copy: a group and its pages, for each run of the job's blocks."""

    runs: list[tuple[int, list[int]]]


@dataclass(frozen=True)
class StoreCall:
    """A find, fetch or save for every worker to run. The runs of a find have no pages."""

    kind: Literal["find", "fetch", "save"]
    runs: list[Run]


@dataclass
class Orders(OffloadingConnectorMetadata):
    store_calls: dict[int, StoreCall] = field(default_factory=dict)


@dataclass
class Report(OffloadingWorkerMetadata):
    """What the workers tell the scheduler after a step.

    `answers` has, once from each worker, a store call's number and a flag for each of its keys.
    `counts` has how far the pools' counters have risen.
    """

    answers: list[tuple[int, list[bool]]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    def aggregate(self, other: Any) -> Report:
        return Report(
            **vars(super().aggregate(other)),
            answers=self.answers + other.answers,
            counts=self.counts + other.counts,
        )
