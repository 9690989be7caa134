"""Models with recurrent layers on a PagedCache, judged by the stock cache."""

import copy

import pytest
import torch
import transformers
from tiny_models import generate, left_padded, logits, random_ids, tiny_model

import kvcache
from kvcache.hf import PagedCache
from kvcache.hf._model import cache_argument

MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
HYBRIDS = {
    "qwen3_next": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mlp_only_layers": [0, 1, 2],
    },
    "nemotron_h": {
        "num_hidden_layers": 6,
        "hybrid_override_pattern": "M*-*M-",
        "head_dim": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "falcon_h1": {**MAMBA, "mamba_d_ssm": 256},
    "bamba": {**MAMBA, "attn_layer_indices": [1]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
SYSTEM = random_ids(50, seed=7)


def hybrid(kind="qwen3_next", device="cpu"):
    return tiny_model(device, kind, **HYBRIDS[kind])


def question(tokens):
    return torch.cat([SYSTEM, random_ids(tokens, seed=tokens)])


def assert_stock_logits(model, inputs, cache, **options):
    ours, stock = (
        model.generate(
            **inputs,
            **given,
            **options,
            max_new_tokens=6,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for given in (cache_argument(model, cache), {})
    )
    assert ours.sequences.equal(stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, atol=1e-3, rtol=0)
    cache.cache.audit()


@pytest.mark.parametrize("attention", ["sdpa", "kvcache"])
@pytest.mark.parametrize("kind", HYBRIDS)
def test_hybrids_give_the_stock_logits_through_hits_and_beams(kind, attention, device):
    model = hybrid(kind, device)
    model.set_attn_implementation(attention)
    cache = PagedCache(model.config, "fp32")
    assert_stock_logits(model, left_padded([question(3), question(9)], device), cache, num_beams=3)
    for rows, hits, beams in [
        ([question(40)], [0], 1),
        ([question(3), question(40), SYSTEM[:1]], [0, 80, 0], 1),
        ([question(11), question(40)[:70]], [48, 64], 3),
    ]:
        inputs = left_padded(rows, device)
        assert cache.prefill(model, **inputs) == hits
        cache.batch_repeat_interleave(beams)
        assert_stock_logits(model, inputs, cache, num_beams=beams)


def test_exact_rows_and_a_growing_pool_work_beside_state():
    model, inputs = hybrid(), left_padded([question(20), question(3)])
    model.set_attn_implementation("kvcache")
    cache = PagedCache(model.config, "fp32", None, keep_first=2, keep_recent=3, keep_format="fp32")
    for _ in range(2):
        hits = cache.prefill(model, **inputs)
        assert_stock_logits(model, inputs, cache)
    assert hits == [64, 48]


def test_a_copy_goes_on_from_the_same_state():
    model, ids = hybrid("falcon_h1"), random_ids(1, 40)
    cache = PagedCache(model.config, "fp32")
    logits(model, ids[:, :30], cache)
    twin = copy.deepcopy(cache)
    logits(model, ids[:, :1], cache)
    assert generate(model, {"input_ids": ids}, twin) == generate(model, {"input_ids": ids})


def test_state_cannot_go_back():
    model, ids = hybrid(), random_ids(1, 40)
    cache = PagedCache(model.config, "fp32", 48)
    expected = logits(model, ids, cache)
    with pytest.raises(ValueError, match="crop: got a model with recurrent state"):
        cache.crop(-1)
    with pytest.raises(kvcache.OutOfPagesError):
        logits(model, ids, cache)
    with pytest.raises(ValueError, match="cannot go back; call reset"):
        logits(model, ids[:, :1], cache)
    cache.reset()
    assert logits(model, ids, cache).equal(expected)
    with pytest.raises(ValueError, match="needs a model with attention layers"):
        PagedCache(transformers.Mamba2Config())


def test_a_model_that_cannot_go_on_from_a_prefix_is_refused_one():
    model, inputs = hybrid(), left_padded([question(3)])
    cache = PagedCache(model.config, "fp32")

    def forget(module, arguments):
        if arguments[0].shape[1] > 1:
            for layer in 0, 2:
                cache.layers[layer].recurrent_states[0].zero_()

    with (
        model.model.layers[0].register_forward_pre_hook(forget),
        pytest.raises(ValueError, match="forgets its recurrent state"),
    ):
        cache.prefill(model, **inputs)
    assert_stock_logits(model, inputs, cache)


def test_a_prefill_that_fails_in_a_late_layer_leaves_no_checkpoint():
    model, inputs = hybrid(), left_padded([question(20)])
    cache = PagedCache(model.config, "fp32")

    def fail(module, arguments):
        if arguments[0].shape[1] > 2:
            raise KeyboardInterrupt

    with model.model.layers[2].register_forward_pre_hook(fail), pytest.raises(KeyboardInterrupt):
        cache.prefill(model, **inputs)
    assert cache.prefill(model, **inputs) == [0]
    assert_stock_logits(model, inputs, cache)
