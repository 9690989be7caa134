"""The "kvcache" attention: pages read in place, exact rows, growing pools and copies."""

import copy
import gc
import random

import pytest
import torch
import transformers
from tiny_models import generate, left_padded, logits, random_ids, tiny_model

import kvcache
from kvcache.hf import PagedCache
from kvcache.hf._model import cache_argument

SLIDING = {"sliding_window": 24, "head_dim": 32, "tie_word_embeddings": False}
MODELS = [
    ("llama", {}),
    ("llama", {"num_key_value_heads": 1, "head_dim": 64}),
    ("gpt2", {}),
    ("mistral", SLIDING),
    ("gemma2", {**SLIDING, "attn_logit_softcapping": 2.0}),
    ("gpt_oss", {**SLIDING, "num_local_experts": 2, "num_experts_per_tok": 2}),
]


def in_place(device="cpu", kind="llama", **changes):
    model = tiny_model(device, kind, **changes)
    model.set_attn_implementation("kvcache")
    return model


def pages_in_use(cache):
    paged = cache.cache
    return [group.num_pages - paged.free_pages(i) for i, group in enumerate(paged.groups)]


def in_chunks(model, ids, cache, sizes):
    return torch.cat([logits(model, chunk, cache) for chunk in ids.split(sizes, 1)], 1)


@pytest.fixture
def reads(monkeypatch):
    """The calls that dequantize a cache's pages."""
    calls, dequantize = [], kvcache.Cache.dequantize
    monkeypatch.setattr(
        kvcache.Cache, "dequantize", lambda *a, **k: (calls.append(a), dequantize(*a, **k))[1]
    )
    return calls


@pytest.mark.parametrize(("kind", "changes"), MODELS)
@pytest.mark.parametrize("keeping", [{}, {"keep_first": 3, "keep_recent": 10}, {"keep_recent": 30}])
def test_a_padded_batch_decodes_in_place_to_the_stock_tokens(device, kind, changes, keeping, reads):
    model = tiny_model(device, kind, **changes)
    model.set_attn_implementation("eager")
    inputs = left_padded([random_ids(n, seed=n) for n in (67, 2, 16)], device)
    expected = generate(model, inputs, tokens=40)
    model.set_attn_implementation("kvcache")
    assert generate(model, inputs, tokens=40) == expected  # With the stock cache.

    cache = PagedCache(model.config, "fp32", None, keep_format="fp32", **keeping)
    generate(model, inputs, cache, tokens=1)
    in_prefill = len(reads)
    cache.reset()
    assert generate(model, inputs, cache, tokens=40) == expected
    assert len(reads) == 2 * in_prefill
    cache.cache.faults.check()
    cache.cache.audit()


def reference_attention(first, recent):
    """For the stock cache: one softmax for each query, over the rows that are its own."""

    def attention(module, query, key, value, mask, scaling, sliding_window=None, **_):
        ages = torch.arange(key.shape[2])[:, None] - torch.arange(key.shape[2])
        exact = ((ages < recent) | (torch.arange(key.shape[2]) < first))[:, :, None].to(key.device)

        def own(rows):
            coarse = kvcache.quantize(rows.contiguous(), "mxfp4").dequantize()
            return torch.where(exact, rows[:, :, None], coarse[:, :, None]).repeat_interleave(2, 1)

        hidden = (ages < 0) | (ages >= (sliding_window or key.shape[2]))
        scores = torch.einsum("bhqd,bhqkd->bhqk", query, own(key)) * scaling
        weights = scores.masked_fill(hidden.to(key.device), -torch.inf).softmax(-1)
        return torch.einsum("bhqk,bhqkd->bqhd", weights, own(value)), None

    return attention


# One layer, since four-bit codes would amplify the rounding of an earlier one.
@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("mistral", SLIDING)])
@pytest.mark.parametrize(("first", "recent"), [(4, 20), (20, 0), (0, 1), (1, 40)])
def test_which_rows_are_exact_depends_only_on_the_query(device, kind, changes, first, recent):
    model, ids = tiny_model(device, kind, num_hidden_layers=1, **changes), random_ids(2, 300)
    transformers.AttentionInterface.register("reference", reference_attention(first, recent))
    model.set_attn_implementation("reference")
    expected = logits(model, ids)
    model.set_attn_implementation("kvcache")
    options = {"keep_first": first, "keep_recent": recent, "keep_format": "fp32", "rotate": False}
    for sizes in [300], [1, 2, 8, 9, 130, *[1] * 40, 3, 107]:
        cache = PagedCache(model.config, "mxfp4", None, **options)
        torch.testing.assert_close(in_chunks(model, ids, cache, sizes), expected, atol=2e-3, rtol=0)
        cache.cache.faults.check()


def test_the_first_rows_are_those_after_the_padding(device):
    model, ids = in_place(device), random_ids(60)

    def last_logits(inputs, sizes):
        # Values alone are coarse, so that padding's effect on RoPE does not change the codes.
        cache = PagedCache(model.config, "fp32", value_format="mxfp4", keep_first=60)
        for end in sizes:
            new, mask = (
                inputs["input_ids"][:, cache.get_seq_length() : end],
                inputs["attention_mask"],
            )
            with torch.no_grad():
                out = model(new, attention_mask=mask[:, :end], **cache_argument(model, cache))
        return out.logits[0, -1], pages_in_use(cache)[0]

    alone, _ = last_logits(left_padded([ids], device), [60])
    for sizes in [100], [4, 30, 44, 99, 100]:
        padded, pages = last_logits(left_padded([ids, random_ids(100)], device), sizes)
        torch.testing.assert_close(padded, alone, atol=0.02, rtol=0)
        assert pages == 4 + 7


def test_a_mask_that_is_not_causal_is_obeyed(device):
    model, ids = in_place(device), random_ids(1, 30).to(device)
    mask = torch.ones_like(ids)
    mask[0, 10:15] = 0
    cache = PagedCache(model.config, "fp32", keep_recent=17, keep_format="fp32")
    with torch.no_grad():
        model(ids[:, :29], attention_mask=mask[:, :29], **cache_argument(model, cache))
        got = model(ids[:, 29:], attention_mask=mask, **cache_argument(model, cache)).logits
        expected = model(ids, attention_mask=mask).logits[:, 29:]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def test_a_model_that_changes_its_keys_gets_them_dequantized(device):
    model, inputs = in_place(device, "diffllama"), left_padded([random_ids(20)], device)
    assert generate(model, inputs, PagedCache(model.config, "fp32")) == generate(model, inputs)
    cache = PagedCache(model.config, keep_recent=8)
    with pytest.raises(ValueError, match="keep_recent: got one, but this model changes"):
        generate(model, inputs, cache)
    assert cache.get_seq_length() == 0


def test_layers_that_share_keys_read_them_in_place(device):
    sharing = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": 200,
        "hidden_size_per_layer_input": 16,
        "activation_sparsity_pattern": [0.0] * 4,
    }
    model = in_place(device, "gemma3n_text", **SLIDING, **sharing)
    inputs = left_padded([random_ids(45), random_ids(7)], device)
    cache = PagedCache(model.config, "fp32", keep_first=2, keep_recent=8, keep_format="fp32")
    with torch.inference_mode():
        assert generate(model, inputs, cache) == generate(model, inputs)


def test_keys_that_outlive_their_pass_are_refused():
    cache = PagedCache(in_place(num_hidden_layers=1).config, "fp32")
    rows = torch.randn(2, 1, 2, 3, 32)
    read, unread = cache.update(*rows, 0)
    assert torch.equal(read, rows[0])
    cache.update(*rows, 0)
    assert torch.equal(read, rows[0])
    with pytest.raises(RuntimeError, match="an earlier pass"):
        unread.clone()


def test_exact_rows_need_the_attention():
    model = tiny_model()
    cache = PagedCache(model.config, keep_recent=8)
    with pytest.raises(ValueError, match="set_attn_implementation"):
        logits(model, random_ids(1, 4), cache)
    model.set_attn_implementation("kvcache")
    logits(model, random_ids(1, 4), cache)
    assert cache.get_seq_length() == 4


@pytest.mark.parametrize("attention", ["sdpa", "kvcache"])
def test_a_growing_pool_is_smaller_than_the_stock_cache_and_never_full(device, attention):
    model, ids = tiny_model(device), random_ids(1, 700)
    model.set_attn_implementation(attention)
    growing, fixed = (PagedCache(model.config, "nvfp4", size) for size in (None, 1024))
    for chunk in ids.split([50, *[1] * 40, 300, *[5] * 62], 1):
        got, expected = (logits(model, chunk, cache) for cache in (growing, fixed))
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
        stock_bf16_bytes = growing.get_seq_length() * 2 * 2 * 2 * 32 * 2
        assert len(growing.cache.memory()) < 0.8 * stock_bf16_bytes
    growing.cache.audit()


def test_growing_keeps_prefixes_and_faults(device):
    model, ids = in_place(device), random_ids(1, 100)
    cache = PagedCache(model.config, "fp8", None)
    cache.prefill(model, ids)
    small = cache.cache
    for layer in range(2):
        cache.update(*torch.full((2, 1, 2, 500, 32), torch.nan, device=device), layer)
    assert cache.cache is not small
    assert cache.prefill(model, random_ids(1, 900, seed=1)[:, :1]) == [0]
    assert cache.prefill(model, ids) == [96]
    cache.prefill(model, random_ids(1, 900, seed=1))
    assert cache.cache.faults.read().non_finite_values > 0


def test_sliding_layers_and_exact_rows_give_their_pages_back(device):
    model = in_place(device, "gemma2", **SLIDING)
    cache = PagedCache(model.config, "nvfp4", None, keep_first=4, keep_recent=16)
    generate(model, left_padded([random_ids(1000)], device), cache, tokens=57)
    full, *windows = cache.cache.groups
    assert pages_in_use(cache) == [66, 3, 2, 3]
    assert full.window is None
    assert all(group.num_pages <= 8 for group in windows)

    with pytest.raises(ValueError, match="tokens_to_remove: got -100, but windows"):
        cache.crop(-100)
    assert cache.get_seq_length() == 1056
    cache.crop(-1)
    cache.cache.audit()


@pytest.mark.parametrize("max_tokens", [None, 2048])
def test_beams_drafts_and_prefixes_work_with_windows_and_exact_rows(device, max_tokens):
    model = in_place(device, "gemma2", **SLIDING)
    options = {"keep_first": 2, "keep_recent": 9, "keep_format": "fp32"}
    cache = PagedCache(model.config, "fp32", max_tokens, **options)
    two = left_padded([random_ids(70), random_ids(50, seed=1)], device)
    assert generate(model, two, cache, num_beams=3) == generate(model, two, num_beams=3)
    cache.reset()
    repeating = left_padded([random_ids(20).repeat(4)], device)
    assert generate(model, repeating, cache, prompt_lookup_num_tokens=15) == generate(
        model, repeating
    )

    hits = []
    for seed in 1, 2, 3, 3:
        inputs = left_padded([torch.cat([random_ids(70), random_ids(30, seed=seed)])], device)
        hits += cache.prefill(model, **inputs)
        assert generate(model, inputs, cache) == generate(model, inputs)
    assert hits == [0, 0, 64, 96]
    cache.cache.audit()


def test_copies_share_pages_and_go_their_own_ways(device):
    model, rng = in_place(device), random.Random(0)
    options = {"keep_first": 2, "keep_recent": 9, "keep_format": "fp32"}
    first = PagedCache(model.config, "fp32", None, **options)
    unused = copy.deepcopy(first)
    prompt = random_ids(2, 64)
    logits(model, prompt, first)
    before = pages_in_use(first)
    copies = [(first, prompt), (copy.deepcopy(first), prompt)]
    assert pages_in_use(first) == before
    for step in range(30):
        cache, ids = copies.pop(rng.randrange(len(copies)))
        if step % 5 == 0:
            copies.append((copy.deepcopy(cache), ids))
        new = random_ids(2, rng.choice([1, 4, 40]), seed=step)
        ids = torch.cat([ids, new], 1)
        expected = logits(model, ids)[:, -new.shape[1] :]
        torch.testing.assert_close(logits(model, new, cache), expected, atol=1e-3, rtol=0)
        copies.append((cache, ids))

    copies.clear()
    del cache
    gc.collect()
    first.reset()
    assert pages_in_use(first) == [0, 0]
    assert unused.get_seq_length() == 0


def test_an_unfinished_pass_does_not_block_a_copy():
    model, ids = in_place(), random_ids(1, 30)
    cache = PagedCache(model.config, "fp32")
    logits(model, ids[:, :20], cache)
    twin = copy.deepcopy(cache)
    cache.update(*torch.ones(2, 1, 2, 3, 32), 0)
    for one in twin, cache:
        got = logits(model, ids[:, 20:], one)
        torch.testing.assert_close(got, logits(model, ids)[:, 20:], atol=1e-4, rtol=0)
