"""KvcacheConnector with a host pool alone, on models with random weights."""

import json

import pytest
import safetensors.torch
import torch
from engines import DTYPE, answers, connector, counter, engine, prompts_of, saved_model, settle
from oracle import DEFAULTS, ON_GPU, UNQUANTIZED, Oracle
from test_features import MODELS

(PROMPT,) = prompts_of(650)
BLOCK_BYTES = 2 * 2 * 2 * 64 * 64 * (2 if ON_GPU else 4)  # Of `llama`.
LATENT = (
    "deepseek_v2",
    {"num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": 2},
)


def offloading(folder, cache_dtype="auto", engine_options=None, **options):
    config = {"kv_transfer_config": connector(**options), "block_size": 64}
    return engine(folder, cache_dtype, **config | (engine_options or {}))


def from_the_host(llm, prompt, **fields):
    """The answer once the device has forgotten everything."""
    settle(llm)
    assert llm.reset_prefix_cache()
    return answers(llm, [prompt], **fields)[0]


def test_an_exact_hit_gives_what_a_hit_on_the_device_does(llama):
    with offloading(llama) as llm:
        answers(llm, [PROMPT])
        (on_device,) = answers(llm, [PROMPT])
        assert from_the_host(llm, PROMPT) == on_device
        assert on_device.cached_tokens == 640
        assert counter(llm, "kvcache_offload_exact_onloaded_blocks") == 10

        assert from_the_host(llm, PROMPT, cache_salt="ours").cached_tokens == 0
        assert from_the_host(llm, PROMPT, cache_salt="theirs").cached_tokens == 0
        assert from_the_host(llm, PROMPT, cache_salt="ours").cached_tokens == 640
        assert from_the_host(llm, [*PROMPT[:200], *PROMPT]).cached_tokens == 192

        settle(llm)
        assert llm.reset_prefix_cache(reset_connector=True)
        assert answers(llm, [PROMPT])[0].cached_tokens == 0
        assert from_the_host(llm, PROMPT) == on_device
        settle(llm)
        assert counter(llm, "kvcache_offload_held_pages") == 0


def adapter_in(folder, number):
    from vllm.lora.request import LoRARequest

    folder.mkdir()
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    weights = {name.format("A"): torch.randn(8, 128), name.format("B"): torch.randn(128, 8) / 9}
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    return LoRARequest(folder.name, number, str(folder))


def test_adapters_and_embedded_media_have_blocks_of_their_own(llama, tmp_path):
    prompt = PROMPT[:140]
    with offloading(llama, "auto", {"enable_lora": True, "enable_prompt_embeds": True}) as llm:
        media = [torch.randn(140, 128, dtype=getattr(torch, DTYPE)) for _ in range(2)]
        kinds = [{}, *({"adapter": adapter_in(tmp_path / str(n), n)} for n in (1, 2))]
        kinds += [{"prompt_embeds": embeds} for embeds in media]
        cold, again = ([from_the_host(llm, prompt, **kind) for kind in kinds] for _ in range(2))
    assert [answer.cached_tokens for answer in cold + again] == [0] * 5 + [128] * 5
    assert [answer.tokens for answer in again] == [answer.tokens for answer in cold]
    assert len({tuple(answer.tokens) for answer in cold}) == 5


@pytest.mark.parametrize("dtype", ["auto", "kvcache_fp8", *["fp8"] * ON_GPU])
def test_a_compressed_hit_is_near_and_is_counted_apart(llama, dtype):
    needs = {"dtype": "bfloat16"} if dtype == "fp8" else {}  # For FlashAttention.
    with offloading(llama, dtype, needs, compress="nvfp4") as llm:
        answers(llm, [PROMPT])
        hit = from_the_host(llm, PROMPT)
        assert hit.cached_tokens == 640
        assert counter(llm, "kvcache_offload_exact_onloaded_blocks") == 1
        assert counter(llm, "kvcache_offload_lossy_onloaded_blocks") == 9
    oracle = Oracle(llama)
    all_in_nvfp4 = oracle.distance(hit, UNQUANTIZED.but(format="nvfp4", rotate=True))
    assert all_in_nvfp4 / 10 < oracle.distance(hit, UNQUANTIZED) < all_in_nvfp4 * 1.5


def test_a_full_pool_keeps_a_prefix_s_start_while_the_device_churns(llama):
    """The device has room for one prompt, so each step overwrites blocks that are on their way."""
    prompts = prompts_of(600, 601, 602, 603)
    small = {"num_gpu_blocks_override": 12, "max_model_len": 700}
    with offloading(llama, "auto", small, host_memory=31 * BLOCK_BYTES, eviction="lru") as llm:
        cold = answers(llm, prompts)
        hits = [from_the_host(llm, prompt) for prompt in reversed(prompts)]
    assert [hit.cached_tokens for hit in hits] == [576, 576, 576, 256]
    assert [hit.tokens for hit in reversed(hits)] == [answer.tokens for answer in cold]


@pytest.mark.parametrize(
    ("name", "compress"),
    [("recurrent layers", None), ("recurrent layers", "fp8"), ("only windows", None)]
    + [("latent attention", None), ("latent attention", "nvfp4")] * ON_GPU,
)
def test_states_windows_and_latents_come_back(name, compress, tmp_path):
    kind, changes = (MODELS | {"latent attention": LATENT})[name]
    with offloading(saved_model(tmp_path, kind, **changes), compress=compress) as llm:
        answers(llm, [PROMPT])
        (on_device,) = answers(llm, [PROMPT])
        hit = from_the_host(llm, PROMPT)
        assert hit.cached_tokens == on_device.cached_tokens == 640
        assert (hit == on_device) == (compress is None)
        if compress:  # The first block, and any state.
            assert counter(llm, "kvcache_offload_exact_onloaded_blocks") == 1 + (kind == "lfm2")


def test_four_bit_pages_come_back_with_their_recent_rows(llama):
    with offloading(llama, "kvcache_nvfp4") as llm:
        answers(llm, [PROMPT])
        hit = from_the_host(llm, PROMPT)
    assert hit.cached_tokens == 640
    Oracle(llama).check([hit], DEFAULTS["kvcache_nvfp4"].but(keep_first=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu_bytes_to_use": 1}, "got the option 'cpu_bytes_to_use', needs one of host_memory"),
        ({"host_memory": "much"}, "host_memory: "),
        ({"host_memory": 1.5}, "host_memory: got 1.5, needs a size"),
        ({"compress": True}, "compress: got True, needs one of nvfp4, nvfp4_refined, fp8"),
        ({"timeout": "2s"}, "timeout: got '2s'"),
        ({"store": "valkey://a", "store_env": "B"}, "got both"),
        ({"store_env": "KVCACHE_NO_SUCH_VARIABLE"}, "that variable is not set"),
        ({"cache_dtype": "kvcache_nvfp4_refined", "compress": "nvfp4"}, "this model has none"),
        (
            {"cache_dtype": "kvcache_nvfp4", "engine_options": {"kvcache": {"keep_first": 4}}},
            "cannot bring the first rows back",
        ),
    ],
    ids=str,
)
def test_what_cannot_work_stops_the_start_up(llama, options, message):
    with pytest.raises(ValueError, match=message), offloading(llama, **options):
        pass
