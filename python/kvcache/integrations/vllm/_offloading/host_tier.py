"""The scheduler's account of the host pool: which request holds which blocks, and until when."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.kv_offload.base import get_offload_group_idx

from kvcache.integrations.vllm._offloading.messages import PoolShape, Run
from kvcache.offload import OffloadIndex

_ERA_BYTES = 16


@dataclass(eq=False)
class Lease:
    """A request's hold on host blocks, which lasts until the request and all its jobs have ended.

    `era` is the prefix of each of its keys in the index and the store, and changes with the
    weights. `copies` and `calls` count its jobs in flight, on the device and on the store.
    """

    context: Any
    era: bytes
    held: set[bytes] = field(default_factory=set)
    copies: int = 0
    calls: int = 0
    ended: bool = False

    def position(self, key: bytes) -> int:
        """Returns the number of tokens up to the end of the block that `key` names."""
        return int(self.context.get_offload_key_position(key))

    def named(self, keys: Iterable[bytes]) -> list[bytes]:
        return [self.era + key for key in keys]


class HostTier:
    """The OffloadIndex, addressed by vLLM's keys.

    Such a key covers a block's tokens, adapter, salt, media and group. `tokens_per_block` is
    indexed by vLLM's group.
    """

    def __init__(
        self, shapes: list[PoolShape], tokens_per_block: Mapping[int, int], eviction: str
    ) -> None:
        first = shapes[0]
        if any(
            (shape.pages_per_block, shape.groups) != (first.pages_per_block, first.groups)
            for shape in shapes
        ):
            raise ValueError(
                "KvcacheConnector needs each pipeline stage to have the same mix of layers"
            )
        pages = min(shape.num_pages for shape in shapes)
        self.index = OffloadIndex(pages, first.pages_per_block, eviction=eviction)
        self.era = b""
        self._groups = first.groups
        self._tokens_per_block = tokens_per_block

    def begin_era(self) -> None:
        """Changes the keys' prefix for new weights, so no old block hits here or in the store."""
        self.era = os.urandom(_ERA_BYTES)
        self.index.drop_cached()

    def split(self, lease: Lease, keys: Iterable[bytes]) -> list[tuple[int, list[bytes]]]:
        """Splits keys into consecutive runs that are each in one of the pool's groups."""

        def group_of(key: bytes) -> int:
            group = get_offload_group_idx(key)
            return self._groups[group][lease.position(key) > self._tokens_per_block[group]]

        return [(group, list(run)) for group, run in itertools.groupby(keys, group_of)]

    @staticmethod
    def in_order(lease: Lease, keys: Iterable[bytes]) -> list[bytes]:
        """Sorts keys by group, and within a group from the first block to the last."""
        return sorted(keys, key=lambda key: (get_offload_group_idx(key), lease.position(key)))

    def runs(self, lease: Lease, keys: Iterable[bytes]) -> list[Run]:
        """Returns the runs, with their host pages, of keys that the lease holds."""
        named = ((group, lease.named(run)) for group, run in self.split(lease, keys))
        return [Run(group, run, self.index.pages_of(run)) for group, run in named]

    def ready(self, lease: Lease, keys: Iterable[bytes]) -> list[bytes]:
        return [key for key in keys if self.index.find(lease.era + key) == "ready"]

    def hold(self, lease: Lease, keys: Iterable[bytes]) -> None:
        """Makes the lease hold those of the keys that are ready."""
        new = self.ready(lease, (key for key in dict.fromkeys(keys) if key not in lease.held))
        self.index.hold(lease.named(new))
        lease.held.update(new)

    def reserve(self, lease: Lease, keys: Iterable[bytes]) -> tuple[list[bytes], int]:
        """Holds as many keys as fit. Returns the keys to write, and how many did not fit."""
        keys = list(keys)
        # Or one group's new blocks could evict what the request has in another.
        self.hold(lease, keys)
        fresh: list[bytes] = []
        refused = 0
        for group, run in self.split(lease, keys):
            parent = self._parent(lease, run[0])
            made = self.index.reserve(lease.named(run), group=group, parent=parent)
            taken = run[: made.held]
            self.index.release(lease.named(key for key in taken if key in lease.held))
            lease.held.update(taken)
            fresh += (run[index] for index in made.fresh)
            refused += len(run) - made.held
        return fresh, refused

    def commit(self, lease: Lease, keys: Collection[bytes]) -> None:
        self.index.commit(lease.named(keys))

    def abort(self, lease: Lease, keys: Collection[bytes]) -> None:
        """Aborts and releases the keys, so they count as new when the request computes them."""
        self.index.abort(lease.named(keys))
        self.index.release(lease.named(keys))
        lease.held.difference_update(keys)

    def release(self, lease: Lease) -> None:
        """Releases all the lease's keys in token order, so that a prefix's end is evicted first."""
        self.index.release(lease.named(sorted(lease.held, key=lease.position)))
        lease.held.clear()
        lease.context = None  # The two refer to each other, and the context knows every key.

    @staticmethod
    def _parent(lease: Lease, key: bytes) -> bytes | None:
        group, position = get_offload_group_idx(key), lease.position(key)
        earlier = (
            other
            for other in lease.held
            if get_offload_group_idx(other) == group and lease.position(other) < position
        )
        parent = max(earlier, key=lease.position, default=None)
        return None if parent is None else lease.era + parent
