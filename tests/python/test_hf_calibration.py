"""The fit that needs no backward pass."""

import copy

import pytest
import torch
import transformers
from tiny_models import logits, random_ids, tiny_model

from kvcache.hf import PagedCache, calibrate


def error_of(model, format, **options):
    ids = random_ids(1, 64)
    cache = PagedCache(model.config, format, **options)
    return (logits(model, ids, cache) - logits(model, ids)).norm()


def test_the_forward_fit_mends_outlier_channels_as_the_backward_one_does(device):
    model = tiny_model(device)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.k_proj.weight[3::16] *= 30
            layer.self_attn.q_proj.weight[3::16] /= 30
    sample = random_ids(2, 128, seed=1)
    forward, backward = (
        error_of(model, "nvfp4_static", calibration=calibrate(model, sample, backward=backward))
        for backward in (False, True)
    )
    assert forward < error_of(model, "nvfp4_static") / 3
    assert forward < 1.2 * backward


def test_a_key_channel_that_queries_lean_on_gets_finer_steps():
    model = tiny_model()
    with torch.no_grad():
        model.model.layers[0].self_attn.q_proj.weight[3::16] *= 16
    scale = calibrate(model, random_ids(1, 128), backward=False)["key_scale"][0]
    assert scale[:, 3::16].max() < scale.median() / 2


def test_the_forward_fit_takes_no_gradient():
    model = tiny_model()
    tracked = []
    model.lm_head.register_forward_hook(lambda _, __, out: tracked.append(out.requires_grad))
    calibrate(model, random_ids(2, 16), backward=False)
    assert tracked == [False, False]


def never_called(*args, **kwargs):
    raise AssertionError("The fit has an attention of its own")


@pytest.mark.parametrize("implementation", ["sdpa", "flex_attention", "kvcache", "never_called"])
def test_any_attention_gives_the_same_fit_and_is_put_back(implementation):
    transformers.AttentionInterface.register("never_called", never_called)
    model, ids = tiny_model(), random_ids(1, 32)
    model.set_attn_implementation("eager")
    expected = calibrate(model, ids, backward=False)
    model.set_attn_implementation(implementation)
    before = copy.deepcopy(vars(model.config))
    with torch.inference_mode():
        torch.testing.assert_close(calibrate(model, ids, backward=False), expected, rtol=0, atol=0)
    with pytest.raises(IndexError):
        calibrate(model, ids + 1000, backward=False)
    assert vars(model.config) == before


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt2", {}),
        ("gemma2", {"head_dim": 32, "sliding_window": 8}),
        ("gpt_oss", {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_the_forward_fit_suits_other_architectures(kind, changes):
    model = tiny_model(kind=kind, **changes)
    calibration = calibrate(model, random_ids(2, 128, seed=1), backward=False)
    calibrated = error_of(model, "nvfp4_static", calibration=calibration)
    assert 0 < calibrated < 1.2 * error_of(model, "nvfp4_static")


@pytest.mark.parametrize(
    ("samples", "options", "error", "words"),
    [
        (2, {"backward": "no"}, TypeError, "backward: got str"),
        (2, {"max_sequence_tokens": 64.0}, TypeError, "max_sequence_tokens: got float"),
        (2, {"max_sequence_tokens": 15}, ValueError, "got 15, needs a sample's 16"),
        (2, {"max_sequence_tokens": 129}, ValueError, "got 129, .* the model's 128"),
        (1, {"max_sequence_tokens": 64}, ValueError, "got one sample"),
    ],
)
def test_bad_options_are_refused(samples, options, error, words):
    with pytest.raises(error, match=words):
        calibrate(tiny_model(max_position_embeddings=128), random_ids(samples, 16), **options)


def test_a_model_whose_attention_cannot_be_watched_is_sent_to_the_backward_fit():
    model, ids = tiny_model(kind="xglm"), random_ids(1, 16)
    with pytest.raises(ValueError, match=r"got xglm, .* needs the backward fit"):
        calibrate(model, ids, backward=False)
    assert calibrate(model, ids)["key_scale"].shape == (2, 4, 32)
