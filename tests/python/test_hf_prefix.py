import pytest
import torch
from tiny_models import generate, left_padded, logits, random_ids, tiny_model

import kvcache
from kvcache.hf import PagedCache

SYSTEM = random_ids(50, seed=7)


def question(tokens):
    return torch.cat([SYSTEM, random_ids(tokens, seed=tokens)])


def test_a_prefix_is_reused_between_calls_and_rows(device):
    model = tiny_model(device)
    cache = PagedCache(model.config, "fp32")
    run = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: run.append(ids[0].numel()))
    for rows, hits in [
        ([question(20), question(3)], [0, 48]),
        ([question(9), SYSTEM[:1], SYSTEM[:33], question(20)], [48, 0, 32, 64]),
    ]:
        inputs = left_padded(rows, device)
        run.clear()
        assert cache.prefill(model, **inputs) == hits
        computed = sum(run)
        assert generate(model, inputs, cache) == generate(model, inputs)
        cache.cache.audit()
    assert computed == 10 + 5


def test_beams_start_from_a_reused_prefix(device):
    model, inputs = tiny_model(device), left_padded([question(4), question(11)], device)
    cache = PagedCache(model.config, "fp32")
    cache.prefill(model, **inputs)
    with pytest.raises(ValueError, match="batch_repeat_interleave"):
        generate(model, inputs, cache, num_beams=3)
    cache.batch_repeat_interleave(3)
    assert generate(model, inputs, cache, num_beams=3) == generate(model, inputs, num_beams=3)


def test_assisted_decoding_after_a_prefill_sees_the_prompt_once():
    model, inputs = tiny_model(), left_padded([question(4)])
    cache = PagedCache(model.config, "fp32")
    cache.prefill(model, **inputs)
    assert generate(model, inputs, cache, prompt_lookup_num_tokens=3) == generate(model, inputs)


def test_other_models_weights_and_salts_miss():
    model, ids = tiny_model(), SYSTEM[None]
    cache = PagedCache(model.config, "fp32")
    assert cache.prefill(model, ids) == [0]
    assert cache.prefill(model, ids, salt="tenant") == [0]
    assert cache.prefill(tiny_model(seed=1), ids) == [0]
    assert cache.prefill(model, ids) == [48]
    model.load_state_dict(tiny_model(seed=2).state_dict())
    assert cache.prefill(model, ids) == [0]


@pytest.mark.parametrize("dropped", [0, 1, 20, 47, 99])
def test_later_tokens_are_never_served_as_the_prompts(dropped):
    model, ids = tiny_model(), question(20)[None]
    cache = PagedCache(model.config, "fp32")
    cache.prefill(model, ids[:, :48])
    cache.crop(-dropped)
    logits(model, random_ids(1, 60, seed=9), cache)
    assert cache.prefill(model, ids) == [32]
    got, expected = logits(model, ids[:, -1:], cache), logits(model, ids)[:, -1:]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def test_old_prefixes_make_room_and_a_failed_prefill_leaks_nothing():
    model = tiny_model()
    cache = PagedCache(model.config, "fp32", 128)
    for seed in range(4):
        inputs = left_padded([random_ids(70, seed=seed)])
        cache.prefill(model, **inputs)
        assert generate(model, inputs, cache, 3) == generate(model, inputs, tokens=3)
    with pytest.raises(kvcache.OutOfPagesError):
        cache.prefill(model, random_ids(2, 100, seed=5))
    assert cache.get_seq_length() == 0
    assert cache.prefill(model, random_ids(1, 129, seed=6)) == [0]
    cache.cache.audit()


def test_prompts_whose_pages_could_be_wrong_are_refused():
    model, ids = tiny_model(), random_ids(1, 4)
    cache = PagedCache(model.config)
    cache.prefill(model, ids)
    for mask in ([1, 1, 1, 0], [1, 0, 1, 1], [0, 0, 0, 0], [1, 1]):
        with pytest.raises(ValueError, match="attention_mask: got"):
            cache.prefill(model, ids, torch.tensor([mask]))
    for bad in (ids[0], ids[:, :0], ids.float()):
        with pytest.raises(ValueError, match="input_ids: got"):
            cache.prefill(model, bad)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(ValueError, match="dynamic RoPE"):
        cache.prefill(tiny_model(rope_parameters=rope), ids)
    with pytest.raises(ValueError, match="training mode"):
        cache.prefill(model.train(), ids)
    assert cache.get_seq_length() == 3
