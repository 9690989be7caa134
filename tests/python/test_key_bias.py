"""The advice of docs/calibration.md, on keys with four channels 16 to 64 times the rest.

With `-s`, it prints that page's table.
"""

import pytest
import torch
from tiny_models import logits, random_ids, tiny_model

from kvcache.hf import PagedCache, calibrate

TOKENS, DIM, SAMPLES = 1024, 128, 8
# The first biased channel. Over TOKENS, RoPE turns it by 0.002, 9 and 1,023 radians.
TURNS = {"still": 60, "slow": 22, "fast": 0}


def biased_model(device, turn, queries):
    model = tiny_model(
        head_dim=DIM,
        num_attention_heads=2,
        num_key_value_heads=1,
        attention_bias=True,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        max_position_embeddings=TOKENS,
    )
    channels = slice(TURNS[turn], TURNS[turn] + 4)
    with torch.no_grad():
        for layer in model.model.layers:
            keys = layer.self_attn.k_proj
            deviation = keys.weight.norm(dim=1).mean()
            keys.bias[channels] = deviation * torch.tensor([16, -32, 48, -64])
            if queries == "small":
                # In both halves of each head, since RoPE mixes them.
                layer.self_attn.q_proj.weight.unflatten(0, (-1, DIM // 2))[:, channels] /= 16
    return model.to(device)


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("queries", ["small", "ordinary"])
def test_a_calibration_does_no_harm_where_rotation_alone_can(device, queries, turn):
    model, ids = biased_model(device, turn, queries), random_ids(1, TOKENS)
    exact = logits(model, ids).log_softmax(-1)
    samples = random_ids(SAMPLES, 64, seed=1)
    settings = {
        "plain": {"rotate": False},
        "rotated": {},
        "forward": {
            "calibration": calibrate(model, samples, backward=False, max_sequence_tokens=TOKENS)
        },
        "backward": {"calibration": calibrate(model, samples, max_sequence_tokens=TOKENS)},
        "not spread": {"calibration": calibrate(model, samples, backward=False)},
    }

    def divergence(format, options):
        cache = PagedCache(model.config, format, value_format="fp32", search="none", **options)
        got = logits(model, ids, cache).log_softmax(-1)
        return (exact.exp() * (exact - got)).sum(-1).mean().item()

    for format in ("fp8", "nvfp4_static"):
        kl = {name: divergence(format, options) for name, options in settings.items()}
        print(f"\n| `{format}` | {queries} | {turn} |", *(f"{x:.4f} |" for x in kl.values()))
        # Plain fp8 loses nothing to a bias that queries ignore, so a tie is the best there is.
        margin = 1.1 if (format, queries) == ("fp8", "small") else 0.5
        assert max(kl["forward"], kl["backward"]) < margin * kl["plain"]
        if queries == "small":
            assert kl["rotated"] > 2 * kl["plain"]
        elif turn == "slow":
            assert kl["not spread"] > 2 * kl["forward"]
