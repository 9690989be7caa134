"""What the prefix cache is asked, and what it holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from kvcache import _arrays, _checks, _integers

Tokens: TypeAlias = Any
"""Token ids: a list of ints, or an integer array on the CPU with one axis."""
Media: TypeAlias = Sequence[tuple[int, bytes]]
Tier: TypeAlias = Literal["device", "host"]
EntryKind: TypeAlias = Literal["block", "checkpoint"]

TIERS: tuple[Tier, ...] = ("device", "host")
KINDS: tuple[EntryKind, ...] = ("block", "checkpoint")


@dataclass(frozen=True, eq=False)
class Prompt:
    """A request. Two share pages only as far as tokens, model, adapter, salt and media are equal.

    salt: keeps tenants apart.
    media: the position and digest of each image or the like, in order.
    max_hit: by default all but the last token, whose logits the server needs.
    preempted: it has run before, so its hit is counted apart from the hit rate.
    priority: -7 to 7. No entry is evicted while one of a lower priority is idle.
    priority_seconds: after these a priority above 0 becomes 0.
    lifetime_seconds: after these the entries are forgotten, in both tiers.

    An entry has the most that any of its sequences asked for. Its seconds count from its last use,
    by the clock of `set_time`, and are at most 30 days.
    """

    tokens: Tokens = field(default=(), repr=False)
    _: KW_ONLY
    model: str | bytes = ""
    adapter: str | bytes = ""
    salt: str | bytes = field(default="", repr=False)
    media: Media = ()
    max_hit: int | None = None
    preempted: bool = False
    priority: int = 0
    priority_seconds: float | None = None
    lifetime_seconds: float | None = None
    _fields: dict[str, Any] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        names = {
            name: _checks.encoded(name, getattr(self, name))
            for name in ("model", "adapter", "salt")
        }
        media = media_of(self.media)
        tokens = _integers.bytes_of("tokens", self.tokens, "int32")
        vars(self)["_fields"] = vars(self) | names | {"tokens": tokens, "media": media}


@dataclass(frozen=True)
class Match:
    """tokens: what every group can serve.
    host_tokens: how much of that would be lost without the host tier.
    shared_tokens: what the blocks alone could serve. If that is more than `tokens`, end a
    prefill chunk there: it leaves the checkpoint that was missing.
    pending_tokens: how many more than `tokens` a live sequence has yet to compute. See `catch_up`.
    """

    tokens: int
    host_tokens: int
    shared_tokens: int
    # So that a match still equals one that is made of the first three.
    pending_tokens: int = field(default=0, compare=False)


class Entry(NamedTuple):
    """A block of the groups that keep every row, or what the others need at that block's end."""

    kind: EntryKind
    key: bytes


@dataclass(slots=True)
class PrefixEvent:
    """An entry was stored in a tier, or evicted from it. A gap in `number` means lost events.

    The last three fields need `detailed_events`.

    cleared: both tiers are now empty. It stands for all those evictions, and names no entry.
    tokens, adapter: of a block that is stored on the device. An imported one has neither at first,
        and is reported again when a sequence first uses it.
    """

    number: int
    stored: bool
    tier: Tier
    entry: Entry
    parent: bytes | None
    cleared: bool = False
    tokens: list[int] = field(default_factory=list, repr=False)
    adapter: bytes = b""


def media_of(media: Media) -> Media:
    return tuple(_arrays.expect("media", media, (list, tuple), "(position, bytes) pairs"))


def fields_of(prompt: Prompt | Tokens) -> dict[str, Any]:
    """What the extension takes."""
    return (prompt if isinstance(prompt, Prompt) else Prompt(prompt))._fields
