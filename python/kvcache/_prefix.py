"""The prompts that the prefix cache is asked about, and the entries that it holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from kvcache import _arrays, _checks, _integers

Tokens: TypeAlias = Any
"""Token ids: a list of ints, or an integer array on the CPU with one axis."""
Media: TypeAlias = Sequence[tuple[int, bytes]]
"""The `(position, digest)` of each image or other media item, in order of position."""
Tier: TypeAlias = Literal["device", "host"]
"""Where an entry is kept, in the device's pages or in the host pool."""
EntryKind: TypeAlias = Literal["block", "checkpoint"]
"""The two kinds of `Entry` in the prefix cache."""

TIERS: tuple[Tier, ...] = ("device", "host")
KINDS: tuple[EntryKind, ...] = ("block", "checkpoint")


@dataclass(frozen=True, eq=False)
class Prompt:
    """A request's token ids, with what keeps its cached prefix apart from other requests'.

    Two prompts share pages only as far as their `tokens`, `model`, `adapter`, `salt` and `media`
    are equal. Any call that takes a prompt also takes bare token ids.

    `priority`, `priority_seconds` and `lifetime_seconds` apply to every cache entry that the
    sequence hits or publishes. An entry gets the greatest value that any of its sequences asked
    for. Its seconds count from its last use, by the clock of `Cache.set_time`, and are at most 30
    days.
    """

    tokens: Tokens = field(default=(), repr=False)
    """The token ids, as a list of ints or a one-dimensional integer array on the CPU."""
    _: KW_ONLY
    model: str | bytes = ""
    """The model's name."""
    adapter: str | bytes = ""
    """The name of the request's adapter, such as a LoRA."""
    salt: str | bytes = field(default="", repr=False)
    """A value that keeps tenants apart. Prompts with different salts share no page."""
    media: Media = ()
    """A `(position, digest)` pair for each image or other media item, in order of position.

    The position is that of the item's first placeholder token, and the digest is bytes.
    """
    max_hit: int | None = None
    """The most tokens that a prefix hit may cover.

    The default is all but the last token, whose logits the server needs.
    """
    preempted: bool = False
    """Whether the request has run before. If so, its hit is counted apart from the hit rate."""
    priority: int = 0
    """From -7 to 7. No entry is evicted while an entry of a lower priority is idle."""
    priority_seconds: float | None = None
    """The seconds after which a priority above 0 becomes 0. By default it lasts."""
    lifetime_seconds: float | None = None
    """The seconds after which the entries are forgotten, on the device and the host.

    By default they stay until they are evicted.
    """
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
    """How much of a prompt the prefix cache can serve, from `Cache.lookup` or `Cache.catch_up`."""

    tokens: int
    """The length of the hit, which is the prefix that every group can serve."""
    host_tokens: int
    """How many of `tokens` would be lost without the host tier."""
    shared_tokens: int
    """How far the cached blocks alone reach, whether or not a checkpoint is there.

    If this is more than `tokens`, end a prefill chunk at this length. The step then leaves the
    checkpoint that was missing.
    """
    # So that a match still equals one that is made of the first three.
    pending_tokens: int = field(default=0, compare=False)
    """How many tokens past `tokens` another live sequence shares and has yet to compute.

    See `Cache.catch_up`. This field is left out when matches are compared.
    """


class Entry(NamedTuple):
    """The name of one item in the prefix cache, which is a block or a checkpoint.

    A block is the pages of `block_tokens` tokens, in the groups that keep every row. A checkpoint
    is what the groups with a window or a recurrent state need in order to continue from the end of
    a block.
    """

    kind: EntryKind
    """Either "block" or "checkpoint"."""
    key: bytes
    """The block's 32-byte prefix key, as from `Cache.keys_of`. A checkpoint has its block's."""


@dataclass(slots=True)
class PrefixEvent:
    """A notice, for cache-aware routers, that an entry was stored in a tier or evicted from it.

    A move between tiers is an eviction from one and a store in the other. `Cache.take_events`
    returns these. `cleared`, `tokens` and `adapter` are set only with `detailed_events`.
    """

    number: int
    """The event's serial number, from 0. A gap means that events were dropped."""
    stored: bool
    """True if the entry was stored, and False if it was evicted."""
    tier: Tier
    """The tier that changed, which is "device" or "host"."""
    entry: Entry
    """The block or checkpoint that was stored or evicted."""
    parent: bytes | None
    """The previous block's key, for a block that a sequence stored and that is not its first."""
    cleared: bool = False
    """Whether the event says that both tiers are empty.

    Such an event stands for all the evictions, and its `entry` means nothing.
    """
    tokens: list[int] = field(default_factory=list, repr=False)
    """The token ids of a block that was stored on the device.

    An imported block has none at first. It is reported again, with its ids and its adapter, when a
    sequence first uses it.
    """
    adapter: bytes = b""
    """The `Prompt.adapter` of a block that was stored on the device, given with `tokens`."""


def media_of(media: Media) -> Media:
    return tuple(_arrays.expect("media", media, (list, tuple), "(position, bytes) pairs"))


def fields_of(prompt: Prompt | Tokens) -> dict[str, Any]:
    """Returns a prompt's fields for the extension."""
    return (prompt if isinstance(prompt, Prompt) else Prompt(prompt))._fields
