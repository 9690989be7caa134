"""vLLM's features on our pages, each against the oracle, on models with random weights."""

import pytest
import safetensors.torch
import torch
from engines import DTYPE, answers, counter, engine, prompts_of, saved_model
from oracle import DEFAULTS, Oracle

import kvcache

NVFP4 = DEFAULTS["kvcache_nvfp4"]


@pytest.mark.parametrize("dtype", DEFAULTS)
def test_short_prompts_and_chunked_ones_share_their_steps(llama, dtype):
    with engine(llama, dtype) as llm:
        Oracle(llama).check(answers(llm, prompts_of(1, 30, 126, 700, 333)), DEFAULTS[dtype])


@pytest.mark.parametrize(
    "options",
    [
        {"keep_first": 0, "keep_recent": 0, "rotate": False},
        {"keep_first": 40, "keep_recent": 0},
        {"keep_first": 0, "keep_recent": 7},
    ],
    ids=str,
)
def test_options_replace_the_defaults(llama, options):
    with engine(llama, kvcache=options) as llm:
        Oracle(llama).check(answers(llm, prompts_of(20, 450)), NVFP4.but(**options))


def test_a_prefix_hit_finds_the_first_and_the_recent_rows(llama):
    (prompt,) = prompts_of(600)
    with engine(llama) as llm:
        (first,) = answers(llm, [prompt])
        next_turn = [*prompt, *first.tokens, *prompts_of(50)[0]]
        outputs = answers(llm, [prompt, next_turn])
    assert [output.cached_tokens for output in outputs] == [576, 576]
    Oracle(llama).check(outputs, NVFP4)


def test_a_preempted_request_goes_on_as_it_would_have(llama):
    """The short ones grow until the long one, which came last, has to give way."""
    sizes = {"num_gpu_blocks_override": 27, "max_model_len": 320, "max_num_batched_tokens": 32}
    with engine(llama, **sizes) as llm:
        outputs = answers(llm, prompts_of(3, 4, 5, 250), tokens=48)
        assert counter(llm, "num_preemptions") > 0
    Oracle(llama).check(outputs, NVFP4)


def test_rejected_drafts_leave_nothing_behind(llama, tmp_path):
    drafter = saved_model(tmp_path, num_hidden_layers=1)
    speculation = {"method": "draft_model", "model": str(drafter), "num_speculative_tokens": 3}
    with engine(llama, speculative_config=speculation) as llm:
        outputs = answers(llm, prompts_of(120, 310), tokens=24)
        drafted = counter(llm, "spec_decode_num_draft_tokens")
        assert drafted > counter(llm, "spec_decode_num_accepted_tokens")
    Oracle(llama).check(outputs, NVFP4)


MODELS = {
    "windows and a soft cap": (
        "gemma2",
        {"sliding_window": 200, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    ),
    "only windows": ("mistral", {"sliding_window": 150}),
    "sinks": ("granite_swa", {"sliding_window": 48, "attention_multiplier": 0.1}),
    "shared layers and two head sizes": (
        "gemma4_text",
        {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "global_head_dim": 128,
            "sliding_window": 200,
            "vocab_size_per_layer_input": 200,
            "hidden_size_per_layer_input": 16,
        },
    ),
    "recurrent layers": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention"],
            "num_attention_heads": 2,
            "conv_dim": 128,
            "block_dim": 128,
        },
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_other_kinds_of_attention(name, tmp_path):
    kind, changes = MODELS[name]
    folder = saved_model(tmp_path, kind, **changes)
    setting = NVFP4.but(keep_first=0, keep_recent=0) if kind == "lfm2" else NVFP4
    # vLLM refuses Gemma 2 in float16. On a GPU, float32 makes its prefills attend in place.
    with engine(folder, dtype="float32" if kind == "gemma2" else DTYPE) as llm:
        prompts = prompts_of(10, 520)
        Oracle(folder).check(answers(llm, prompts) + answers(llm, prompts), setting)


def calibration_for(path, layers=2, heads=2):
    generator = torch.Generator().manual_seed(0)
    tables = {
        f"{part}_{kind}": torch.rand(layers, heads, 64, generator=generator) * 2 + shift
        for part in ("key", "value")
        for kind, shift in (("offset", -1), ("scale", 0.2))
    }
    safetensors.torch.save_file(tables, path)
    return tables


def test_each_rank_takes_its_own_heads_of_a_calibration(llama, tmp_path):
    ranks = min(kvcache.cuda_device_count(), 2) or 2
    path = tmp_path / "calibration.safetensors"
    setting = NVFP4.but(calibration=calibration_for(path))
    with engine(llama, kvcache={"calibration": str(path)}, tensor_parallel_size=ranks) as llm:
        Oracle(llama).check(answers(llm, prompts_of(20, 400)), setting)


def test_under_torch_compile(llama):
    compiled = {"enforce_eager": False, "compilation_config": {"custom_ops": ["none"], "mode": 3}}
    with engine(llama, **compiled) as llm:
        Oracle(llama).check(answers(llm, prompts_of(20, 400)), NVFP4)
