"""From a budget of memory to the sizes of a cache's pools."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvcache import _checks, _core
from kvcache._group import CacheGroup


@dataclass(frozen=True)
class Capacity:
    """Groups for a Cache, and what they hold.

    bytes_per_token: with its share of the checkpoints.
    fixed_bytes: for the running sequences and their batch.
    live_bytes_per_token: the rows that a token has as long as it is cached.
    checkpoint_bytes: the checkpoints of one conversation of `context_tokens`.
    conversations: how many of those can take turns and still hit.
    """

    groups: list[CacheGroup]
    tokens: int
    host_tokens: int
    bytes_per_token: float
    fixed_bytes: int
    live_bytes_per_token: float = 0.0
    checkpoint_bytes: int = 0
    conversations: int = 0


def fit(
    groups: Sequence[CacheGroup],
    memory: int | str,
    *,
    host_memory: int | str = 0,
    sequences: int = 64,
    batch_tokens: int = 8192,
    checkpoint_tokens: int = 8192,
    context_tokens: int = 2048,
    drafts: int = 0,
) -> Capacity:
    """Shares memory among groups: a count of bytes, or a size such as "60GiB".

    sequences, batch_tokens: windows, exact rows and state take room for each running sequence, and
        for each token of a step.
    context_tokens: a typical conversation's length. Each conversation needs checkpoints of its own,
        so shorter ones lose hits before the cache holds its stated tokens.
    drafts: for each sequence in a step. Each takes a slot of recurrent state.
    """
    given = _checks.tuple_of("groups", groups, CacheGroup)
    budget = {
        "memory": _checks.byte_size("memory", memory),
        "host_memory": _checks.byte_size("host_memory", host_memory),
        "sequences": sequences,
        "batch_tokens": batch_tokens,
        "checkpoint_tokens": checkpoint_tokens,
        "context_tokens": context_tokens,
        "drafts": drafts,
    }
    fields = _core.fit(given, budget)
    sized = zip(given, fields.pop("pages"), strict=True)
    return Capacity([replace(group, **pages) for group, pages in sized], **fields)
