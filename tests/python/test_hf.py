import copy
import random
import subprocess
import sys

import pytest
import torch
import transformers
from tiny_models import generate, left_padded, logits, random_ids, tiny_config, tiny_model

import kvcache
from kvcache.hf import PagedCache, calibrate


def padded_batch(device):
    return left_padded([random_ids(n, seed=n) for n in (37, 5, 16)], device)


def test_kvcache_imports_transformers_only_for_hf():
    code = (
        "import sys, kvcache; assert not {'torch', 'transformers'} & set(sys.modules);"
        "assert not hasattr(kvcache, 'hg'); kvcache.hf.PagedCache"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"num_key_value_heads": 1}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 8}),
        ("gemma2", {"sliding_window": 8, "head_dim": 32, "tie_word_embeddings": False}),
    ],
)
def test_a_padded_batch_generates_the_stock_tokens(device, kind, changes):
    model, inputs = tiny_model(device, kind, **changes), padded_batch(device)
    cache = PagedCache(model.config, "fp32")
    assert generate(model, inputs, cache) == generate(model, inputs)
    assert cache.get_seq_length() == 37 + 19
    assert cache.cache.device.startswith(device)
    cache.cache.faults.check()


def test_beams_share_pages(device):
    model, inputs = tiny_model(device), left_padded([random_ids(160), random_ids(150)], device)
    cache = PagedCache(model.config, "fp32", 2048)
    options = {"num_beams": 4, "num_return_sequences": 4}
    assert generate(model, inputs, cache, **options) == generate(model, inputs, **options)
    # Each prompt once, and at most two more pages for each beam.
    assert 2048 // 16 - cache.cache.free_pages() <= 2 * (10 + 4 * 2)
    cache.cache.audit()
    cache.reset()
    assert cache.cache.free_pages() == 2048 // 16


def test_assisted_decoding_drops_rejected_tokens(device, monkeypatch):
    model, inputs = tiny_model(device), left_padded([random_ids(30)], device)
    assistant = tiny_model(device, seed=1)
    assistant.generation_config.assistant_confidence_threshold = 0
    assistant.generation_config.num_assistant_tokens = 5
    cache = PagedCache(model.config, "fp32")
    crops, crop = [], cache.crop
    monkeypatch.setattr(cache, "crop", lambda count: (crops.append(int(count)), crop(count)))
    assert generate(model, inputs, cache, assistant_model=assistant) == generate(model, inputs)
    assert min(crops) < 0
    cache.cache.audit()


@pytest.mark.parametrize("has_drafts", [False, True])
def test_assisted_decoding_refuses_a_cache_in_use(has_drafts):
    ids = torch.arange(3, 13).repeat(2 if has_drafts else 1)
    model, inputs = tiny_model(), left_padded([ids])
    cache = PagedCache(model.config, "fp32")
    for _ in range(2):
        cache.reset()
        assert generate(model, inputs, cache, prompt_lookup_num_tokens=3) == generate(model, inputs)
        held = cache.get_seq_length()
        with pytest.raises(ValueError, match=f"holds {held} tokens"):
            generate(model, left_padded([random_ids(held + 5)]), cache, prompt_lookup_num_tokens=3)
        assert cache.get_seq_length() == held


@pytest.mark.parametrize(
    ("keys", "values", "bound"),
    [
        ("bf16", "fp16", 0.003),
        ("fp8", "fp8", 0.04),
        ("fp8_static", "nvfp4", 0.11),
        ("nvfp4_refined", "fp8_pow2", 0.04),
        ("mxfp4", "kvfp4", 0.14),
        ("nvfp4_static", "nvfp4_static", 0.11),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_keys_and_values_have_their_own_format_and_width(device, keys, values, bound, dtype):
    cache = PagedCache(tiny_config(num_hidden_layers=1), keys, value_format=values)
    torch.manual_seed(0)
    given = [torch.randn(2, 3, 21, dim).to(device, dtype) for dim in (96, 64)]
    cache.update(*(rows[:, :, :20] for rows in given), 0)
    read = cache.update(*(rows[:, :, 20:] for rows in given), 0)
    group = cache.cache.groups[0]
    assert (group.keys.format, group.values.format) == (keys, values)
    for got, rows in zip(read, given, strict=True):
        assert (got.dtype, got.device, got.shape) == (rows.dtype, rows.device, rows.shape)
        error = (got.float() - rows.float()).norm() / rows.float().norm()
        assert error < bound


def test_random_programs_match_the_stock_cache(device):
    config, rng = tiny_config(), random.Random(0)
    cache, stock = PagedCache(config, "fp32", 8192), transformers.DynamicCache(config=config)
    count = 2
    for step in range(150):
        action = rng.choice(["add", "add", "crop", "select"]) if step else "add"
        if action == "add":
            tokens = rng.choice([1, 3, 16, 21])
            for layer in range(2):
                rows = torch.randn(2, count, 2, tokens, 16, device=device)
                got, expected = cache.update(*rows, layer), stock.update(*rows, layer)
                assert torch.equal(torch.stack(got), torch.stack(expected))
        elif action == "crop":
            tokens = rng.randrange(min(stock.get_seq_length(), 30))
            cache.crop(-tokens)
            stock.crop(-tokens)
        else:
            chosen = torch.tensor(rng.choices(range(count), k=rng.randint(1, 5)), device=device)
            cache.reorder_cache(chosen)
            stock.reorder_cache(chosen)
            count = len(chosen)
        assert cache.get_seq_length() == stock.get_seq_length()
        cache.cache.audit()


def test_calibration_mends_outlier_channels(device):
    model = tiny_model(device, attention_bias=True)
    with torch.no_grad():
        for layer in model.model.layers:
            # The same attention, from keys with two large channels and values far from zero.
            attention = layer.self_attn
            attention.k_proj.weight[3::16] *= 30
            attention.q_proj.weight[3::16] /= 30
            attention.v_proj.bias += 10
            attention.o_proj.bias -= 10 * attention.o_proj.weight.sum(1)
    with torch.inference_mode():
        calibration = calibrate(model, random_ids(2, 128, seed=1))
    assert all(weight.grad is None for weight in model.parameters())
    ids = random_ids(1, 64)

    def error(**options):
        cache = PagedCache(model.config, "nvfp4_static", **options)
        return (logits(model, ids, cache) - logits(model, ids)).norm()

    assert error(calibration=calibration) < error() / 3


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"config": {}}, TypeError, "config: got dict"),
        ({"config": transformers.T5Config()}, ValueError, "decoder-only"),
        ({"config": transformers.DeepseekV4Config()}, ValueError, "heavily_compressed"),
        ({"config": transformers.MambaConfig()}, ValueError, "config: got mamba"),
        ({"format": "int4"}, ValueError, "format: got 'int4'"),
        ({"value_format": ""}, ValueError, "value_format: got ''"),
        ({"max_tokens": 0}, ValueError, "max_tokens: got 0"),
        ({"max_tokens": 1e3}, TypeError, "max_tokens: got float"),
        ({"keep_first": -1}, ValueError, "keep_first: got -1"),
        ({"keep_recent": "128"}, TypeError, "keep_recent: got str"),
        ({"keep_format": "fp8_static"}, ValueError, "keep_format: got 'fp8_static'"),
        ({"search": True}, ValueError, "search: got True"),
        ({"rotate": 64}, TypeError, "rotate: got int"),
        ({"calibration": {}}, ValueError, "no tensor key_offset"),
        ({"calibration": {"key_offset": torch.ones(3, 2, 32)}}, ValueError, "2 layers"),
        ({"calibration": {"key_offset": torch.ones(2, 2, 32) / 0}}, ValueError, "out of range"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_runs(options, error, words):
    with pytest.raises(error, match=words):
        PagedCache(**{"config": tiny_config(), **options})


def test_what_does_not_fit_the_model_is_refused_by_its_first_pass():
    model, ids = tiny_model(), random_ids(1, 8)
    with pytest.raises(ValueError, match="dim: got 32"):
        logits(model, ids, PagedCache(model.config, "mla_fp8"))
    other = calibrate(tiny_model(num_key_value_heads=1), ids)
    with pytest.raises(ValueError, match=r"calibration: got keys of \[1, 32\]"):
        logits(model, ids, PagedCache(model.config, calibration=other))
    with pytest.raises(ValueError, match="layer: got 1"):
        logits(model, ids, PagedCache(tiny_config(num_hidden_layers=1)))


def test_a_refused_pass_loses_nothing():
    model, ids = tiny_model(), random_ids(2, 40)
    cache = PagedCache(model.config, "fp32", 64)
    logits(model, ids[:, :20], cache)
    for too_many in (ids[:, 20:], ids):
        with pytest.raises(kvcache.OutOfPagesError, match="max_tokens: got 64, too few for 2 rows"):
            logits(model, too_many, cache)
    with pytest.raises(ValueError, match=r"got a batch of 1.*reset"):
        logits(model, ids[:1], cache)
    with pytest.raises(ValueError, match="layer 0: got keys in 1 heads"):
        logits(tiny_model(num_key_value_heads=1), ids[:, :1], cache)
    with pytest.raises(IndexError):
        cache.reorder_cache(torch.tensor([0, 2]))
    with pytest.raises(ValueError, match="tokens_to_remove: got 5"):
        cache.crop(5)
    with pytest.raises(TypeError, match="deepcopy forks"):
        copy.copy(cache)
    cache.update(*torch.ones(2, 2, 2, 3, 32), 0)
    with pytest.raises(ValueError, match="unfinished pass"):
        logits(model, ids[:, 20:30], cache)
    got, expected = logits(model, ids[:, 20:30], cache), logits(model, ids)[:, 20:30]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    cache.cache.audit()
