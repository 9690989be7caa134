"""DeepSeek's lightning indexer: it scores the entries that each query may see, and chooses k.

`lengths` counts each sequence's tokens, and `ratio` the tokens to an entry. Of a sequence's n
queries, query j is at position p = length - n + j, and may see the first (p + 1) // ratio entries.
`offsets` is [sequences + 1], as in `attend`. With none, the sequences share the queries equally.
"""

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
    """For each entry that a query may see, the sum over heads of weight * relu(query . key).

    query: [tokens, heads, dim]. weights: [tokens, heads].
    out: float32 [tokens, entries], of which only those scores are written. Without it the result is
        as wide as the page table reaches, and the rest is -infinity, which costs a pass.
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
    """int32 [tokens, k]: each query's best entries in rising order, and -1 where it has fewer.

    k is at most 2,048. Of equal scores the lower position wins, and NaN counts as -infinity.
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
    """`top_positions` and then `slots_of`, in one kernel. The pages are those to be attended to."""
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
    """int32 [tokens, k]: the slots of those positions of each token's sequence.

    A slot is -1 for a negative position or page id, and for a token outside the offsets.
    """
    if out is None:
        out = _arrays.empty("positions", positions, _two_axes("positions", positions), "int32")
    launch("slots_of", layout, pages, page_table, positions, out, offsets, options)
    return out
