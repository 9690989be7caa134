"""The indexer and sparse attention, on each array library."""

import ml_dtypes
import numpy as np
import pytest

import kvcache

KEYS, ROWS = kvcache.PageLayout("mxfp4", 128), kvcache.PageLayout("nvfp4", 576)
TABLE = np.array([[2, 0], [1, -1]], np.int32)


def stored(lib, layout, rng):
    """Three pages, and what they read as."""
    pages, slots = lib.pages(layout, 3), lib.array(np.arange(192))
    kvcache.store(layout, pages, slots, lib.array(rng.standard_normal((192, layout.dim), "f")))
    return pages, lib.numpy(kvcache.dequantize(layout, pages, slots))


def test_scores_choose_the_entries_that_attention_reads(lib, rng):
    (key_pages, keys), (pages, rows) = stored(lib, KEYS, rng), stored(lib, ROWS, rng)
    heads, query = (
        rng.standard_normal((3, 4, dim)).astype(ml_dtypes.bfloat16) for dim in (128, 576)
    )
    weights, table = rng.standard_normal((3, 4), "f"), lib.array(TABLE)
    batch = {"lengths": lib.array([400, 23]), "offsets": lib.array([0, 2, 3]), "ratio": 4}
    scores = kvcache.index_scores(
        KEYS, key_pages, table, lib.array(heads), lib.array(weights), **batch
    )
    positions = kvcache.top_positions(scores, 8, **batch)
    slots = kvcache.top_slots(ROWS, pages, table, scores, 8, **batch)
    translated = kvcache.slots_of(ROWS, pages, table, positions, offsets=batch["offsets"])
    source = kvcache.AttentionSource(ROWS, pages, slots=slots, value_dim=512)
    out = lib.numpy(kvcache.attend(source, lib.array(query)))
    assert (lib.numpy(translated) == lib.numpy(slots)).all()

    for token, (sequence, seen) in enumerate([(0, 99), (0, 100), (1, 5)]):
        own = TABLE[sequence, np.arange(seen) // 64] * 64 + np.arange(seen) % 64
        expected = np.maximum(keys[own] @ heads[token].astype("f").T, 0) @ weights[token]
        assert np.allclose(lib.numpy(scores)[token, :seen], expected, atol=1e-3)
        assert (lib.numpy(scores)[token, seen:] == -np.inf).all()
        best = np.sort(np.argsort(-expected, kind="stable")[:8])
        assert lib.numpy(positions)[token].tolist() == [*best, *[-1] * (8 - len(best))]
        odds = np.exp(query[token].astype("f") @ rows[own[best]].T / 24)
        mean = odds @ rows[own[best], :512] / odds.sum(1, keepdims=True)
        assert np.allclose(out[token].astype("f"), mean, atol=0.03)


def test_a_cache_attends_to_a_window_and_entries_whose_keys_are_their_values(lib, rng):
    layout = kvcache.PageLayout("fp32", 64, rows_per_page=4)
    groups = [
        kvcache.CacheGroup(layout, num_pages=8, window=3),
        kvcache.CacheGroup(layout, num_pages=8, ratio=2),
    ]
    cache = kvcache.Cache(groups, device=lib.device, library=lib.name)
    batch = cache.reserve({cache.add_sequence(): 7})
    query, lse = lib.array(np.zeros((7, 1, 64), "f")), lib.array(np.zeros((7, 1), "f"))

    def rows_seen(*sources):
        cache.attend_sources(sources, batch, query, lse=lse)
        return np.exp(lib.numpy(lse)[:, 0]).round().tolist()

    window, entries = kvcache.CacheSource(0), kvcache.Site(0, group=1)
    assert rows_seen(window) == [1, 2, 3, 3, 3, 3, 3]
    assert rows_seen(window, kvcache.CacheSource(entries)) == [1, 3, 4, 5, 5, 6, 6]
    slots = lib.array([[0, -1]] * 6 + [[0, 1]])
    assert rows_seen(window, kvcache.CacheSource(entries, slots=slots)) == [2, 3, 4, 4, 4, 4, 5]
    assert rows_seen(kvcache.CacheSource(0, slots=slots, value_dim=32)) == [1, 1, 1, 1, 1, 1, 2]
    assert cache.attend(0, batch, query).shape == (7, 1, 64)


def test_bad_arguments_are_refused_by_name():
    scores, lengths = np.zeros((2, 9), "f"), np.array([9, 9])
    pages, query = np.zeros((3, ROWS.page_bytes), np.uint8), np.zeros((2, 1, 576), "f")

    def attend(**fields):
        return kvcache.attend(kvcache.AttentionSource(ROWS, pages, **fields), query)

    for name, call in [
        ("k", lambda: kvcache.top_positions(scores, 0, lengths=lengths)),
        ("k", lambda: kvcache.top_positions(scores, 2**40, lengths=lengths)),
        ("k", lambda: kvcache.top_positions(scores, 1.5, lengths=lengths)),
        ("scores", lambda: kvcache.top_positions(scores[0], 2, lengths=lengths)),
        ("out", lambda: kvcache.top_positions(scores, 3, lengths=lengths, out=TABLE.copy())),
        ("ratio", lambda: kvcache.top_positions(scores, 2, lengths=lengths, ratio="4")),
        ("lengths", lambda: kvcache.top_positions(scores, 2, lengths=lengths + 1)),
        ("lengths", lambda: kvcache.top_positions(scores, 2, lengths=None)),
        (
            "layout",
            lambda: kvcache.index_scores(None, pages, TABLE, query, scores, lengths=lengths),
        ),
        ("positions", lambda: kvcache.slots_of(ROWS, pages, TABLE, [[0], [1]])),
        ("page_table", attend),
        ("value_dim", lambda: attend(slots=TABLE, value_dim=-16)),
        ("value_pages", lambda: attend(slots=TABLE, value_layout=KEYS)),
        ("slots", lambda: attend(slots=TABLE + 192)),
    ]:
        with pytest.raises((TypeError, ValueError, IndexError), match=f"^{name}: "):
            call()
