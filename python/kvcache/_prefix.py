"""What the prefix cache is asked, and what it holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from kvcache import _arrays

Tokens: TypeAlias = Any
"""Token ids: a list of ints, or an integer array on the CPU with one axis."""
Media: TypeAlias = Sequence[tuple[int, bytes]]
Tier: TypeAlias = Literal["device", "host"]
EntryKind: TypeAlias = Literal["block", "checkpoint"]

TIERS: tuple[Tier, ...] = ("device", "host")
KINDS: tuple[EntryKind, ...] = ("block", "checkpoint")


@dataclass(frozen=True, eq=False)
class Prompt:
    """A request. Two share pages only as far as all of this but `max_hit` is equal.

    salt: keeps tenants apart.
    media: the position and digest of each image or the like, in order.
    max_hit: by default all but the last token, whose logits the server needs.
    """

    tokens: Tokens = field(default=(), repr=False)
    _: KW_ONLY
    model: str | bytes = ""
    adapter: str | bytes = ""
    salt: str | bytes = field(default="", repr=False)
    media: Media = ()
    max_hit: int | None = None
    _packed: tuple[Any, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        names = (_encode(name, getattr(self, name)) for name in ("model", "adapter", "salt"))
        media = tuple(_arrays.expect("media", self.media, (list, tuple), "(position, bytes) pairs"))
        vars(self)["_packed"] = (_token_bytes(self.tokens), *names, media, self.max_hit)


@dataclass(frozen=True)
class Match:
    """tokens: what every group can serve.
    host_tokens: how much of that would be lost without the host tier.
    shared_tokens: what the groups with no window could serve. If that is more than `tokens`, end a
    prefill chunk there: it leaves the checkpoint that was missing.
    """

    tokens: int
    host_tokens: int
    shared_tokens: int


class Entry(NamedTuple):
    """A block of the groups with no window, or what those with one need at that block's end."""

    kind: EntryKind
    key: bytes


@dataclass(slots=True)
class PrefixEvent:
    """An entry was stored in a tier, or evicted from it. A gap in `number` means lost events."""

    number: int
    stored: bool
    tier: Tier
    entry: Entry
    parent: bytes | None


def pack(prompt: Prompt | Tokens) -> tuple[Any, ...]:
    """What the extension takes."""
    return (prompt if isinstance(prompt, Prompt) else Prompt(prompt))._packed


def _encode(name: str, value: str | bytes) -> bytes:
    _arrays.expect(name, value, (str, bytes), "a str or bytes")
    return value.encode() if isinstance(value, str) else value


def _token_bytes(tokens: Tokens) -> bytes:
    import numpy as np  # Not at the top, so that importing kvcache stays quick.

    ids = np.asarray(tokens)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"tokens: got {ids.dtype}{list(ids.shape)}, needs integers with one axis")
    narrow = ids.astype(np.int32)
    if not np.array_equal(narrow, ids):
        raise ValueError("tokens: got an id that does not fit in int32")
    return narrow.tobytes()
