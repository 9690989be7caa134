"""A real model, which the first run downloads (270 MB)."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import generate
from transformers import AutoModelForCausalLM, AutoTokenizer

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


def test_the_quality_script_ranks_settings_and_resumes(tmp_path):
    best = "nvfp4_static+rotate+search+calibrate"
    results = tmp_path / "results.json"
    options = ["--tokens=128", "--window=128", f"--results={results}", "--json"]
    command = [sys.executable, ROOT / "tools/quality", ROOT / "LICENSE", *options]

    def run(*arguments):
        output = subprocess.check_output([*command, *arguments])
        return {row["setting"]: row for row in json.loads(output)}

    rows = run("fp32", "fp8", "nvfp4_static", best)
    assert (rows["fp32"]["kl"], rows["fp32"]["top1"], rows["fp32"]["change"]) == (0, 1, 0)
    assert 0 < rows["fp8"]["kl"] < rows[best]["kl"] < rows["nvfp4_static"]["kl"] / 2
    assert (rows[best]["bytes_per_token"], rows[best]["bits"]) == (30 * 2 * 3 * 36, 4.5)

    saved = json.loads(results.read_text())
    results.write_text(json.dumps({key: {**score, "kl": 7} for key, score in saved.items()}))
    assert run("fp8", f"--plot={tmp_path / 'plot.svg'}")["fp8"]["kl"] == 7
    assert ">fp8<" in (tmp_path / "plot.svg").read_text()
