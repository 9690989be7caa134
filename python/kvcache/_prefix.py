"""What the prefix cache is asked, and what it holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from kvcache import _arrays, _checks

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
    _fields: dict[str, Any] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        names = {
            name: _checks.encoded(name, getattr(self, name))
            for name in ("model", "adapter", "salt")
        }
        media = tuple(_arrays.expect("media", self.media, (list, tuple), "(position, bytes) pairs"))
        vars(self)["_fields"] = dict(
            names, tokens=_token_bytes(self.tokens), media=media, max_hit=self.max_hit
        )


@dataclass(frozen=True)
class Match:
    """tokens: what every group can serve.
    host_tokens: how much of that would be lost without the host tier.
    shared_tokens: what the blocks alone could serve. If that is more than `tokens`, end a
    prefill chunk there: it leaves the checkpoint that was missing.
    """

    tokens: int
    host_tokens: int
    shared_tokens: int


class Entry(NamedTuple):
    """A block of the groups that keep every row, or what the others need at that block's end."""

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


def fields_of(prompt: Prompt | Tokens) -> dict[str, Any]:
    """What the extension takes."""
    return (prompt if isinstance(prompt, Prompt) else Prompt(prompt))._fields


def _token_bytes(tokens: Tokens) -> bytes:
    import numpy as np  # Not at the top, so that importing kvcache stays quick.

    try:
        ids = np.asarray(tokens)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"tokens: got {type(tokens).__name__}, needs integers on the CPU with one axis"
        ) from error
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"tokens: got {ids.dtype}{list(ids.shape)}, needs integers with one axis")
    if ids.size >= 2**31:
        raise ValueError(f"tokens: got {ids.size}, needs fewer than 2**31")
    narrow = ids.astype(np.int32)
    if not np.array_equal(narrow, ids):
        raise ValueError("tokens: got an id that does not fit in int32")
    return narrow.tobytes()
