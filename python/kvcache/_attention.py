"""Attention that reads pages in place: one softmax over the rows of one or more sources."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from kvcache import _arrays, _checks, _core
from kvcache._arrays import Array
from kvcache._coding import LayerCoding, options_of
from kvcache._device import device_name
from kvcache._launch import launch
from kvcache._layout import PageLayout
from kvcache._options import LaunchOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A number, and not a call, so that a tracer can follow.
_WORKSPACE_BYTES_PER_SOURCE = _core.attention_workspace_bytes("cuda", 1)


@dataclass(frozen=True, eq=False)
class AttentionSource:
    """Paged keys and values for `attend`, and the rule for which rows each query sees.

    A sequence's queries are its newest tokens. Of its `n` queries, query `j` is at position
    `p = length - n + j`, and by default sees every row up to `p`.
    """

    layout: PageLayout
    """The layout of the key pages."""
    key_pages: Array
    """The keys, as uint8 `[num_pages, page_bytes]`."""
    value_pages: Array | None = None
    """The values' pages, or None if the keys are also the values, as in DeepSeek's models."""
    page_table: Array | None = None
    """Each sequence's page ids, as `[sequences, pages]`. Rows of a negative id take no part."""
    lengths: Array | None = None
    """Each sequence's length in tokens, including its queries, as `[sequences]`."""
    _: KW_ONLY
    value_layout: PageLayout | None = None
    """The layout of the value pages, which is `layout` by default.

    Its format and width may differ from the keys', but not its heads or its rows in a page.
    """
    key_coding: LayerCoding | None = None
    """The static scale, rotation and channel tables that the keys were stored with."""
    value_coding: LayerCoding | None = None
    """The static scale, rotation and channel tables that the values were stored with."""
    window: int | None = None
    """The size of a sliding window. The query at `p` sees the rows in `(p - window, p]`."""
    causal: bool = True
    """Whether a query sees only the rows up to its own position.

    If False, every query sees all `lengths` rows, as it would a shared prefix. The source then
    takes no window, and no other limit on its rows.
    """
    keep_first: int = 0
    """How many first rows stay visible behind the window, as attention sinks."""
    only_first: int = 0
    """Limits the source to this many first rows, and to the rows of `only_recent`.

    The `only_*` and `skip_*` fields split one sequence between two sources, such as exact rows and
    quantized rows. A source takes one of the two pairs, and neither shows a query a row that the
    window hides. If `keep_first` is not 0, `only_first` may not exceed it.
    """
    only_recent: int = 0
    """Limits the source to the rows in `(p - only_recent, p]`, and to those of `only_first`."""
    skip_first: int = 0
    """Hides this many first rows, which another source serves with `only_first`."""
    skip_recent: int = 0
    """Hides the rows in `(p - skip_recent, p]`, which another source serves with `only_recent`."""
    value_dim: int | None = None
    """If the keys are also the values, how many of a key's first channels are its value.

    The default is all of them. DeepSeek's multi-head latent attention (MLA) has 512.
    """
    ratio: int = 1
    """The number of tokens in a row, for the entries that `compress_store` writes.

    `lengths` still counts tokens, and the query at `p` sees the `(p + 1) // ratio` entries that are
    complete. Above 1, the source takes no window and no `only_*` or `skip_*` field.
    """
    slots: Array | None = None
    """For sparse attention, the `[tokens, k]` slots that each query sees, as from `top_slots`.

    A negative slot is padding. The source then needs no page table or lengths, and takes no window
    and no `only_*` or `skip_*` field.
    """


def _value_layout(source: AttentionSource) -> PageLayout:
    name = "layout" if source.value_layout is None else "value_layout"
    layout = source.layout if source.value_layout is None else source.value_layout
    return _arrays.expect(name, layout, (PageLayout,), "a kvcache.PageLayout")


def fields_of(source: AttentionSource) -> tuple[Any, ...]:
    """Returns a source's fields in the order that the extension takes them."""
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
    """Returns the size of a workspace for any `attend` with that many sources on `device`.

    The size does not depend on the call's shapes, and is 0 for the CPU. `device` is "cpu", "cuda",
    "cuda:N" or a `torch.device`.
    """
    return _core.attention_workspace_bytes(device_name(device), sources)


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
    """Computes attention straight from pages, with one softmax over all the sources' rows.

    The queries are each sequence's newest tokens, whose keys and values must already be stored.
    Query head `h` reads KV head `h // (query_heads // heads)`, and a query that sees no row gives
    zeros. The kernels are tuned for up to 8 queries a sequence. For a long prefill it is faster to
    `dequantize` once and call a dense kernel.

    Args:
        sources: One `AttentionSource`, or a list of up to four.
        query: bfloat16, float16 or float32 `[tokens, query_heads, dim]`.
        offsets: `[sequences + 1]`. Sequence `i` has the queries from `offsets[i]` up to
            `offsets[i + 1]`, and any other query gives zeros. By default the sequences share the
            queries equally.
        softmax_scale: What the scores are multiplied by. The default is `dim ** -0.5`.
        softcap: A soft cap, by which a scaled score `s` becomes `softcap * tanh(s / softcap)`.
        sink_logits: Floats of `[query_heads]`, a score that joins each softmax with a value of
            zero.
        tree_mask: int64 `[tokens]`, for a tree of drafts with parents first. A query sees its
            sequence's new token `i` only if its mask has bit `i`. A sequence of more than 64
            queries ignores the mask.
        out: The array to fill.
        lse: A float32 `[tokens, query_heads]` output for the log-sum-exp, which is the natural log
            of each softmax's denominator, sink included.
        workspace: Contiguous uint8 of at least `attention_workspace_bytes`. Calls that share one
            must be ordered, as on one stream. By default it is borrowed from the query's library.
        max_splits: The most thread blocks, or CPU threads, that share the work. 0 fills the device.
        **options: The keys of `LaunchOptions`.

    Returns:
        `out`, or a new `[tokens, query_heads, value width]` array of the query's dtype.

    Raises:
        ValueError: If a shape does not match, if CuPy is capturing a graph and there is no
            `workspace`, or if, on the CPU, an index or a length is past the end. A GPU leaves such
            rows out, and counts them in `faults`.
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
    """Merges attention over separate sets of rows into attention over all of them.

    The parts may come from `attend` or from any other kernel. Give sink logits to one part only.

    Args:
        parts: Up to eight `(out, lse)` pairs. Each has floats of `[tokens, query_heads, dim]`, and
            their natural log-sum-exp as float32 `[tokens, query_heads]`.
        out: The array to fill.
        lse: A float32 `[tokens, query_heads]` output for the merged log-sum-exp.
        **options: The keys of `LaunchOptions`.

    Returns:
        `out`, or a new array with the shape and dtype of the first part's.
    """
    pairs = list(_checks.tuple_of("parts", parts, tuple))
    if not pairs or any(len(pair) != 2 for pair in pairs):
        raise ValueError("parts: got none, or one of another length, needs pairs of (out, lse)")
    if out is None:
        out = _like("parts", pairs[0][0], _arrays.shape_of("parts", pairs[0][0]))
    launch("merge_attention", pairs, out, lse, options)
    return out
