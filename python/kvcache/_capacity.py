"""From a budget of memory to the sizes of a cache's pools."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvcache import _checks, _core
from kvcache._group import CacheGroup


@dataclass(frozen=True)
class Capacity:
    """The groups that `fit` has sized, and how much they hold."""

    groups: list[CacheGroup]
    """The groups with their numbers of pages set, to pass to `Cache`."""
    tokens: int
    """How many tokens the device holds, in conversations of `context_tokens`."""
    host_tokens: int
    """How many tokens the host tier holds."""
    bytes_per_token: float
    """The device memory of one cached token, including its share of the checkpoints."""
    fixed_bytes: int
    """The device memory set aside for the windows and states of the running sequences."""
    live_bytes_per_token: float = 0.0
    """The bytes of the rows that a token has for as long as it is cached."""
    checkpoint_bytes: int = 0
    """The bytes of the checkpoints of one conversation of `context_tokens`."""
    conversations: int = 0
    """How many conversations of `context_tokens` can take turns and all still hit."""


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
    """Divides a budget of memory among groups, and so chooses each group's number of pages.

    Groups with a window, exact rows or a recurrent state need room for the running sequences, and
    for each cached conversation's checkpoints. The other groups need room for every token.

    Args:
        groups: The groups, whose own numbers of pages are ignored.
        memory: The device memory for pages, in bytes or as a size such as "60GiB".
        host_memory: The memory for the host tier, in the same forms. With 0 there is none.
        sequences: The most sequences that run at once.
        batch_tokens: The most new tokens in a step.
        checkpoint_tokens: The `checkpoint_tokens` that the cache will have.
        context_tokens: A typical conversation's length. Each conversation needs checkpoints of its
            own, so shorter ones lose hits before the cache holds `Capacity.tokens`.
        drafts: The most drafts of one sequence in a step. Each takes a slot of recurrent state.

    Raises:
        ValueError: If not even one block fits. The message says how much memory would do.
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
