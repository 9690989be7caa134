"""A real model, which the first run downloads (270 MB)."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import generate
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import kvcache
from kvcache.hf import PagedCache

pytestmark = pytest.mark.download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("format", "dtype"), [("fp32", "float32"), ("bf16", "bfloat16")])
def test_it_generates_the_same_tokens_as_with_the_stock_cache(format, dtype):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    prompts = ["The capital of France is", "To bake a loaf of bread at home, you first need to"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    got = generate(model, inputs, PagedCache(model.config, format), 24)
    assert got == generate(model, inputs, tokens=24)
    assert "Paris" in tokenizer.decode(got[0])


@torch.no_grad()
def test_it_generates_the_stock_tokens_through_attend():
    """Two prompts share each step with no padding, and the longer one is cut into chunks."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer, config = AutoTokenizer.from_pretrained(MODEL), model.config
    prompts = ["The capital of France is", "To bake a loaf of bread at home, you first need to"]
    stock = [generate(model, tokenizer(x, return_tensors="pt"), tokens=24)[0] for x in prompts]

    layout = kvcache.PageLayout(
        "fp32", config.head_dim, heads=config.num_key_value_heads, rows_per_page=16
    )
    cache = kvcache.Cache(
        layout, values=layout, layers=config.num_hidden_layers, num_pages=8, library="torch"
    )

    def attention(module, query, keys, values, _mask, *, scaling, batch, **_):
        query, keys, values = (rows[0].transpose(0, 1) for rows in (query, keys, values))
        cache.store_kv(module.layer_idx, batch.slots, keys, values)
        return cache.attend(module.layer_idx, batch, query, scaling)[None], None

    AttentionInterface.register("through_attend", attention)
    model.set_attn_implementation("through_attend")
    tokens = {cache.add_sequence(): tokenizer(prompt).input_ids for prompt in prompts}
    for _ in range(25):
        fresh = {sequence: ids[cache.length(sequence) :][:8] for sequence, ids in tokens.items()}
        batch = cache.reserve({sequence: len(ids) for sequence, ids in fresh.items()})
        packed = torch.tensor([[token for ids in fresh.values() for token in ids]])
        logits = model(
            packed, position_ids=batch.positions[None], use_cache=False, batch=batch
        ).logits
        cache.commit(batch)
        for (sequence, ids), end in zip(tokens.items(), batch.offsets[1:], strict=True):
            if cache.length(sequence) == len(ids):
                ids.append(int(logits[0, end - 1].argmax()))
    for got, expected in zip(tokens.values(), stock, strict=True):
        assert got[: len(expected)] == expected


@pytest.mark.slow
def test_the_quality_script_ranks_settings_and_resumes(tmp_path):
    best = "nvfp4_static+rotate+search+calibrate"
    results = tmp_path / "results.json"
    options = ["--tokens=128", "--window=128", f"--results={results}", "--json"]
    command = [sys.executable, ROOT / "tools/quality", ROOT / "LICENSE", *options]

    def run(*arguments):
        output = subprocess.check_output([*command, *arguments])
        return {row["setting"]: row for row in json.loads(output)}

    exact = best + "+first4+recent32"
    rows = run("fp32", "fp8", "nvfp4_static", best, exact)
    assert (rows["fp32"]["kl"], rows["fp32"]["top1"], rows["fp32"]["change"]) == (0, 1, 0)
    assert 0 < rows["fp8"]["kl"] < rows[best]["kl"] < rows["nvfp4_static"]["kl"] / 2
    assert (rows[best]["bytes_per_token"], rows[best]["bits"]) == (30 * 2 * 3 * 36, 4.5)
    assert rows[exact]["kl"] < rows[best]["kl"] / 2
    assert rows[exact]["bits"] == 4.5 + 16 * (16 + 32) / 128

    saved = json.loads(results.read_text())
    results.write_text(json.dumps({key: {**score, "kl": 7} for key, score in saved.items()}))
    assert run("fp8", f"--plot={tmp_path / 'plot.svg'}")["fp8"]["kl"] == 7
    assert ">fp8<" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_the_quality_script_finds_facts_from_far_back():
    text = ROOT / "LICENSE"
    options = ["--tokens=1024", "--window=1024", "--recall", "--json"]
    command = [sys.executable, ROOT / "tools/quality", text, "bf16+recent16", *options]
    (row,) = json.loads(subprocess.check_output(command))
    assert row["recalled"] == row["reference_recalled"] > 0.25
    assert 0 < row["kl"] < 0.001
