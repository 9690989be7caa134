"""The config reader, judged by Transformers' own models and by publishers' files."""

import collections
import math
import os
import pathlib

import pytest
import stock_caches
from stock_caches import Layer

import kvcache

REFUSED = {
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp"),
    *("pegasus", "plbart", "prophetnet", "trocr", "whisper", "musicgen", "musicgen_melody"),
    *("blt", "reformer", "xlnet", "gemma4_assistant", "gemma4_unified_assistant"),
}
READ = [kind for kind in stock_caches.CAUSAL_TYPES if kind not in REFUSED]
WITHOUT_A_CACHE = {"openai-gpt", "xlm"}


def layers_of(config):
    """Each layer that has a cache, in the terms of `stock_caches`."""
    model = kvcache.Model.from_config(config)
    assert model.assumptions == ()
    layers = collections.defaultdict(Layer)
    for entry in model.groups:
        group = entry.group
        for layer in (layers[index] for index in entry.layers):
            if entry.name in ("kv", "window"):
                layer.rows = (group.keys.heads, group.keys.dim, group.values and group.values.dim)
                layer.window = group.window.tokens if group.window else None
                layer.chunked = bool(group.window and group.window.chunked)
            elif entry.name == "recurrent":
                layer.state = tuple(math.prod(tensor.shape) for tensor in group.state)
            elif entry.name == "indexer" and group.ratio == 1:
                layer.indexer = group.keys.dim
    return dict(layers)


@pytest.mark.parametrize("kind", [kind for kind in READ if kind not in WITHOUT_A_CACHE])
def test_groups_are_the_cache_that_the_model_builds(kind):
    stock = dict(enumerate(stock_caches.stock_layers(kind)))
    stock = {index: layer for index, layer in stock.items() if layer != Layer()}
    assert layers_of(stock_caches.small_settings(kind)) == stock
    assert layers_of(stock_caches.small_config(kind)) == stock


@pytest.mark.parametrize("kind", READ)
def test_keys_that_are_left_out_have_the_defaults_of_transformers(kind):
    config = stock_caches.default_config(kind)
    bare = {"model_type": config.model_type}
    if kind == "mimo_v2_flash":  # Versions differ by one, and the reader has the longer.
        bare["sliding_window"] = config.sliding_window
    assert layers_of(bare) == layers_of(config)


@pytest.mark.parametrize("kind", sorted(REFUSED & set(stock_caches.CAUSAL_TYPES)))
def test_a_cache_that_no_group_describes_is_refused_by_name(kind):
    with pytest.raises(ValueError, match=f'model_type: got "{kind}"'):
        kvcache.Model.from_config({"model_type": kind})


SHARED = os.environ.get("KVCACHE_SHARED_DIR", pathlib.Path(__file__).parents[3] / "shared")
V4_NAMES = "window", "csa", "csa_state", "hca", "hca_state", "indexer", "indexer_state"
V41_NAMES = "window", "entries_2", "entries_2_state", "indexer_2", "entries_1", "indexer_1"

# The layers in each group, and the draft layers.
PUBLISHED = {
    "MiniMaxAI--MiniMax-M2.5": ({"kv": 62}, 3),
    "MiniMaxAI--MiniMax-M3": ({"kv": 60, "indexer": 57}, 7),
    "Qwen--Qwen3-235B-A22B": ({"kv": 94}, 0),
    "Qwen--Qwen3-32B": ({"kv": 64}, 0),
    "Qwen--Qwen3-Next-80B-A3B": ({"kv": 12, "recurrent": 36}, 1),
    "Qwen--Qwen3-VL-32B-Instruct": ({"kv": 64}, 0),
    "Qwen--Qwen3.5-27B": ({"kv": 16, "recurrent": 48}, 1),
    "XiaomiMiMo--MiMo-V2-Flash": ({"kv": 9, "window": 39}, 0),
    "deepseek-ai--DeepSeek-R1": ({"kv": 61}, 1),
    "deepseek-ai--DeepSeek-V3.2": ({"kv": 61, "indexer": 61}, 1),
    "deepseek-ai--DeepSeek-V4-Flash": (
        dict(zip(V4_NAMES, (43, 21, 21, 20, 20, 21, 21), strict=True)),
        1,
    ),
    "deepseek-ai--DeepSeek-V4-Pro": (
        dict(zip(V4_NAMES, (61, 30, 30, 31, 31, 30, 30), strict=True)),
        1,
    ),
    "deepseek-ai--DeepSeek-V4.1-Flash": (dict(zip(V41_NAMES, (40, 3, 3, 3, 1, 1), strict=True)), 3),
    "google--gemma-4-26B-A4B": ({"kv": 5, "window": 25}, 0),
    "meta-llama--Llama-4-Scout-17B-16E-Instruct": ({"kv": 12, "window": 36}, 0),
    "meta-llama--Meta-Llama-3.1-70B": ({"kv": 80}, 0),
    "mistralai--Mistral-Nemo": ({"kv": 40}, 0),
    "mistralai--Mixtral-8x22B-v0.1": ({"kv": 56}, 0),
    "moonshotai--Kimi-K2-Instruct": ({"kv": 61}, 0),
    "moonshotai--Kimi-K2.5": ({"kv": 61}, 0),
    "moonshotai--Kimi-K3": ({"kv": 24, "recurrent": 69}, 0),
    "nvidia--Llama-3_3-Nemotron-Super-49B-v1": ({"kv": 49}, 0),
    "nvidia--Nemotron-H-56B-Base-8K": ({"kv": 10, "recurrent": 54}, 0),
    "openai--gpt-oss-120b": ({"kv": 18, "window": 18}, 0),
    "stepfun-ai--Step-3.7-Flash": ({"kv": 12, "window": 33}, 3),
    "zai-org--GLM-5": ({"kv": 78, "indexer": 78}, 1),
    "zai-org--GLM-5.2": ({"kv": 78, "indexer": 21}, 1),
}


def published(name, **options):
    path = pathlib.Path(SHARED, "configs", f"{name}.json")
    if not path.exists():
        pytest.skip(f"no {path}")
    return kvcache.Model.from_config(path, **options)


def cached_layers(model):
    return {layer for entry in model.groups for layer in entry.layers}


@pytest.mark.parametrize("name", PUBLISHED)
def test_publishers_configs(name):
    counts, drafts = PUBLISHED[name]
    model = published(name)
    assert [(entry.name, len(entry.layers)) for entry in model.groups] == list(counts.items())
    assert model.assumptions == ()
    assert len(cached_layers(published(name, draft_layers=True)) - cached_layers(model)) == drafts


@pytest.mark.parametrize(
    ("name", "convolution", "matrix"),
    [
        ("Qwen--Qwen3.5-27B", (3, 2560), (12, 128, 128)),
        ("moonshotai--Kimi-K3", (3, 9216), (24, 128, 128)),
        ("nvidia--Nemotron-H-56B-Base-8K", (3, 5120), (64, 64, 256)),
    ],
)
def test_a_rank_has_its_share_of_the_state(name, convolution, matrix):
    state = published(name, tensor_parallel=4).groups[-1].group.state
    assert [(one.shape, one.dtype) for one in state] == [
        (convolution, "bfloat16"),
        (matrix, "float32"),
    ]
