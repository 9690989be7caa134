"""Attention that reads pages in place: one softmax over the rows of one or more sources."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from kvcache import _arrays, _checks, _core
from kvcache._arrays import Array
from kvcache._coding import LayerCoding, options_of
from kvcache._launch import launch
from kvcache._layout import PageLayout
from kvcache._options import LaunchOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A number, and not a call, so that a tracer can follow.
_WORKSPACE_BYTES_PER_SOURCE = _core.attention_workspace_bytes("cuda", 1)


@dataclass(frozen=True, eq=False)
class AttentionSource:
    """Keys and values in pages, and the rows of them that each query sees.

    value_pages: None if the keys are also the values, as in DeepSeek's models.
    page_table: [sequences, pages]. The rows of a negative page id take no part.
    lengths: [sequences]. Of a sequence's n queries, query j is at position length - n + j.
    value_layout: `layout` by default. It may have another format and width.
    key_coding, value_coding: what the pages were stored with.
    window: the query at position p sees the rows in (p - window, p].
    causal: if False every query sees all the rows, as of a shared prefix.
    keep_first: rows before this one are seen even behind the window.
    only_first, only_recent: of those rows it sees just the ends: the rows before `only_first`, and
        those in (p - only_recent, p].
    skip_first, skip_recent: it sees all but such ends, which another source has.
    value_dim: where the keys are the values, how many of a key's first channels. MLA has 512.
    ratio: tokens to a row, for a compressor's entries. `lengths` still counts tokens, and the
        query at position p sees the (p + 1) // ratio entries that are complete.
    slots: [tokens, k]. Each query sees just these rows, and a negative slot is padding. The source
        then needs no page table or lengths.
    """

    layout: PageLayout
    key_pages: Array
    value_pages: Array | None = None
    page_table: Array | None = None
    lengths: Array | None = None
    _: KW_ONLY
    value_layout: PageLayout | None = None
    key_coding: LayerCoding | None = None
    value_coding: LayerCoding | None = None
    window: int | None = None
    causal: bool = True
    keep_first: int = 0
    only_first: int = 0
    only_recent: int = 0
    skip_first: int = 0
    skip_recent: int = 0
    value_dim: int | None = None
    ratio: int = 1
    slots: Array | None = None


def _value_layout(source: AttentionSource) -> PageLayout:
    name = "layout" if source.value_layout is None else "value_layout"
    layout = source.layout if source.value_layout is None else source.value_layout
    return _arrays.expect(name, layout, (PageLayout,), "a kvcache.PageLayout")


def fields_of(source: AttentionSource) -> tuple[Any, ...]:
    """What the extension takes."""
    if source.value_pages is None and (source.value_layout or source.value_coding):
        raise ValueError("value_pages: got none, but the source has a value_layout or value_coding")
    keys = source.layout, source.key_pages, options_of("key_coding", source.key_coding)
    values = (
        _value_layout(source),
        source.value_pages,
        options_of("value_coding", source.value_coding),
    )
    seen = source.window, source.causal, source.keep_first
    ends = source.only_first, source.only_recent, source.skip_first, source.skip_recent
    latent = source.value_dim, source.ratio, source.slots
    return *keys, *values, source.page_table, source.lengths, *seen, *ends, *latent


def _value_dim(source: AttentionSource) -> int:
    whole = _value_layout(source).dim
    given = 0 if source.value_dim is None else _arrays.integer("value_dim", source.value_dim)
    return given if 0 < given < whole else whole  # The kernel refuses one out of range.


def _like(name: str, rows: Array, shape: Sequence[int]) -> Array:
    return _arrays.empty(name, rows, shape, _arrays.float_name(getattr(rows, "dtype", None), name))


def attention_workspace_bytes(device: Any, sources: int = 1) -> int:
    """Enough for any call with that many sources, whatever its shapes. The CPU needs none."""
    name = str(device) if type(device).__name__ == "device" else device  # PyTorch's.
    return _core.attention_workspace_bytes(name, sources)


def attend(
    sources: AttentionSource | Sequence[AttentionSource],
    query: Array,
    *,
    offsets: Array | None = None,
    softmax_scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Array | None = None,
    tree_mask: Array | None = None,
    out: Array | None = None,
    lse: Array | None = None,
    workspace: Array | None = None,
    max_splits: int = 0,
    **options: Unpack[LaunchOptions],
) -> Array:
    """Attends each sequence's newest tokens, which are already stored, to its rows in the sources.

    query: [tokens, query_heads, dim]. The result has its dtype, and the values' width.
    offsets: [sequences + 1], where each sequence's queries are. Any other query gives zeros. With
        none, the sequences share the queries equally.
    softmax_scale: dim ** -0.5 by default.
    softcap: a scaled score s becomes softcap * tanh(s / softcap).
    sink_logits: [query_heads], a score that joins each softmax with a value of zero.
    tree_mask: int64 [tokens]. A query sees its sequence's i-th new token only if it has bit i. It
        applies to sequences of at most 64 queries.
    lse: an output of float32 [tokens, query_heads], the log of each softmax's denominator.
    workspace: uint8 of `attention_workspace_bytes`. By default the query's library lends one.
    max_splits: the most thread blocks, or CPU threads, that share the work. 0 fills the device.
    """
    if isinstance(sources, AttentionSource):
        sources = [sources]
    sources = _checks.tuple_of("sources", sources, AttentionSource)
    if not sources:
        raise ValueError("sources: got none, needs at least one")
    if out is None:
        shape = _arrays.shape_of("query", query)
        out = _like("query", query, (*shape[:-1], _value_dim(sources[0])))
    if workspace is None and _arrays.is_on_gpu(query):
        workspace = _arrays.scratch("workspace", query, len(sources) * _WORKSPACE_BYTES_PER_SOURCE)
    settings = {
        "offsets": offsets,
        "softmax_scale": softmax_scale,
        "softcap": softcap,
        "sink_logits": sink_logits,
        "tree_mask": tree_mask,
        "lse": lse,
        "workspace": workspace,
        "max_splits": max_splits,
    }
    launch("attend", [fields_of(source) for source in sources], query, out, settings, options)
    return out


def merge_attention(
    parts: Sequence[tuple[Array, Array]],
    *,
    out: Array | None = None,
    lse: Array | None = None,
    **options: Unpack[LaunchOptions],
) -> Array:
    """Attention over the rows of all the parts, from each one's (out, lse). Any kernel's will do.

    The result has the first part's dtype. `lse` is an output, as in `attend`.
    """
    pairs = list(_checks.tuple_of("parts", parts, tuple))
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise ValueError("parts: got none, or one of another length, needs pairs of (out, lse)")
    if out is None:
        out = _like("parts", pairs[0][0], _arrays.shape_of("parts", pairs[0][0]))
    launch("merge_attention", pairs, out, lse, options)
    return out
