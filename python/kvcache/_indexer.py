"""DeepSeek's lightning indexer, which scores each query's visible entries and chooses the top k."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvcache import _arrays, _core
from kvcache._arrays import Array
from kvcache._launch import launch
from kvcache._layout import PageLayout
from kvcache._options import LaunchOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _two_axes(name: str, array: Array) -> tuple[int, int]:
    shape = _arrays.shape_of(name, array)
    if len(shape) != 2:
        raise ValueError(f"{name}: got shape {list(shape)}, needs two axes")
    return shape[0], shape[1]


def _chosen(scores: Array, k: int, out: Array | None) -> Array:
    if not 1 <= _arrays.integer("k", k) <= _core.MAX_TOP_K:
        raise ValueError(f"k: got {k}, needs 1 to {_core.MAX_TOP_K}")
    if out is None:
        return _arrays.empty("scores", scores, (_two_axes("scores", scores)[0], k), "int32")
    if _two_axes("out", out)[1] != k:
        raise ValueError(f"out: got shape {list(out.shape)}, needs [tokens, {k}]")
    return out


def index_scores(
    layout: PageLayout,
    pages: Array,
    page_table: Array,
    query: Array,
    weights: Array,
    *,
    lengths: Array,
    offsets: Array | None = None,
    ratio: int = 1,
    out: Array | None = None,
    **options: Unpack[LaunchOptions],
) -> Array:
    """Computes the scores of DeepSeek's lightning indexer, straight from quantized pages.

    An entry is the indexer's key for `ratio` tokens. Its score is the sum over query heads of
    `weight * relu(dot(query, key))`. Of a sequence's `n` queries, query `j` is at position
    `p = length - n + j`, and sees the first `(p + 1) // ratio` entries. An entry with a negative
    page id scores -infinity.

    Args:
        layout: The keys' layout, with one head and any format that has no static scale.
        pages: The keys' pages, as uint8 `[num_pages, page_bytes]`.
        page_table: `[sequences, pages]`.
        query: Floats of `[tokens, heads, dim]`.
        weights: Floats of `[tokens, heads]`.
        lengths: `[sequences]`, in tokens, including the queries' own.
        offsets: `[sequences + 1]`, where each sequence's queries start. By default the sequences
            share the queries equally.
        ratio: The number of tokens in an entry.
        out: float32 `[tokens, entries]`. Only the scores that a query sees are written.
        **options: The keys of `LaunchOptions`.

    Returns:
        `out`, or a new array as wide as the page table reaches. A new array is first filled with
        -infinity, which costs a pass over it.
    """
    if out is None:
        _arrays.expect("layout", layout, (PageLayout,), "a kvcache.PageLayout")
        width = _two_axes("page_table", page_table)[1] * layout.rows_per_page
        out = _arrays.empty(
            "query", query, (*_arrays.shape_of("query", query)[:1], width), "float32"
        )
        out[...] = float("-inf")
    batch = {"lengths": lengths, "offsets": offsets, "ratio": ratio}
    launch("index_scores", layout, pages, page_table, query, weights, out, batch, options)
    return out


def top_positions(
    scores: Array,
    k: int,
    *,
    lengths: Array,
    offsets: Array | None = None,
    ratio: int = 1,
    out: Array | None = None,
    **options: Unpack[LaunchOptions],
) -> Array:
    """Chooses each query's `k` best entries, from the scores of `index_scores`.

    Of a sequence's `n` queries, query `j` is at position `p = length - n + j`, and only its first
    `(p + 1) // ratio` scores are read. Of equal scores the lower position wins, and NaN counts as
    -infinity.

    Args:
        scores: float32 `[tokens, entries]`.
        k: How many entries to choose, from 1 to 2,048.
        lengths: `[sequences]`, in tokens, including the queries' own.
        offsets: `[sequences + 1]`, where each sequence's queries start. By default the sequences
            share the queries equally.
        ratio: The number of tokens in an entry.
        out: The int32 `[tokens, k]` array to fill.
        **options: The keys of `LaunchOptions`.

    Returns:
        `out` or a new int32 `[tokens, k]`. A row has the chosen positions in rising order, and then
        -1 if the query sees fewer than `k` entries.
    """
    out = _chosen(scores, k, out)
    batch = {"lengths": lengths, "offsets": offsets, "ratio": ratio}
    launch("top_positions", scores, out, batch, options)
    return out


def top_slots(
    layout: PageLayout,
    pages: Array,
    page_table: Array,
    scores: Array,
    k: int,
    *,
    lengths: Array,
    offsets: Array | None = None,
    ratio: int = 1,
    out: Array | None = None,
    **options: Unpack[LaunchOptions],
) -> Array:
    """Does `top_positions` and then `slots_of`, in one kernel.

    Args:
        layout: The layout of the pages that attention will read, and not of the indexer's own.
        pages: The pages that attention will read. This call does not read their contents.
        page_table: Their `[sequences, pages]` table.
        scores: float32 `[tokens, entries]`, from `index_scores`.
        k: How many entries to choose, from 1 to 2,048.
        lengths: `[sequences]`, in tokens, including the queries' own.
        offsets: `[sequences + 1]`, where each sequence's queries start. By default the sequences
            share the queries equally.
        ratio: The number of tokens in an entry.
        out: The int32 `[tokens, k]` array to fill.
        **options: The keys of `LaunchOptions`.

    Returns:
        `out` or a new int32 `[tokens, k]`, for `AttentionSource.slots`. A row ends in -1 if the
        query sees fewer than `k` entries.
    """
    out = _chosen(scores, k, out)
    batch = {"lengths": lengths, "offsets": offsets, "ratio": ratio}
    launch("top_slots", layout, pages, page_table, scores, out, batch, options)
    return out


def slots_of(
    layout: PageLayout,
    pages: Array,
    page_table: Array,
    positions: Array,
    *,
    offsets: Array | None = None,
    out: Array | None = None,
    **options: Unpack[LaunchOptions],
) -> Array:
    """Translates positions to slots, through the page table of each token's sequence.

    Args:
        layout: The pages' layout.
        pages: The pages that the slots will index. This call does not read their contents.
        page_table: `[sequences, pages]`.
        positions: `[tokens, k]`, as from `top_positions`.
        offsets: `[sequences + 1]`, where each sequence's tokens start. By default the sequences
            share the tokens equally.
        out: The int32 `[tokens, k]` array to fill.
        **options: The keys of `LaunchOptions`.

    Returns:
        `out` or a new int32 `[tokens, k]`. A slot is -1 for a negative position or page id, and for
        a token outside `offsets`.
    """
    if out is None:
        out = _arrays.empty("positions", positions, _two_axes("positions", positions), "int32")
    launch("slots_of", layout, pages, page_table, positions, out, offsets, options)
    return out
