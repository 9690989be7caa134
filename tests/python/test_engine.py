"""examples/engine.py on real weights, against Transformers."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.download

SCRIPT = Path(__file__).parents[2] / "examples/engine.py"
example = runpy.run_path(str(SCRIPT))
Engine, Request, MODEL = example["Engine"], example["Request"], example["MODEL"]

STORY = (
    "The red fox runs to the river. The red hen runs to the barn. The old dog sleeps by the door. "
    "The red fox sleeps in the wood. The old cat runs to the door. "
) * 3
ENDINGS = [
    "The red fox runs",
    "The old dog",
    "Where does the red hen run? The",
    "Once more: The red",
]
NEW_TOKENS = 20


@torch.no_grad()
def assert_greedy(model, prompt, request):
    """One stock pass over the whole text judges every token of every reply."""
    for rank, reply in enumerate([request, *request.forks]):
        tokens = torch.tensor([reply.tokens], device=model.device)
        logits = model(tokens).logits[0, len(prompt) - 1 : -1]
        expected = logits.argmax(-1).tolist()
        expected[0] = logits[0].topk(rank + 1).indices[-1].item()
        assert reply.tokens == prompt + expected
        assert len(expected) == NEW_TOKENS


def serve(model, folder, prompts, num_pages):
    engine = Engine(model, folder, "fp32", num_pages)
    requests = [
        Request(list(ids), len(ids) + NEW_TOKENS, 3 - i % 3) for i, ids in enumerate(prompts)
    ]
    for request in requests:
        engine.submit(request)
    engine.run()
    engine.cache.audit()
    assert engine.cache.sequences() == []
    for i, (prompt, request) in enumerate(zip(prompts, requests, strict=True)):
        assert len(request.forks) == 2 - i % 3
        assert_greedy(model, prompt, request)
    return engine.cache.metrics() | engine.tier.metrics()


def test_it_gives_the_stock_tokens_when_crowded_and_after_a_restart(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompts = [tokenizer(STORY + ending).input_ids for ending in ENDINGS]
    shared = (len(tokenizer(STORY).input_ids) - 1) // 16 * 16
    assert shared > example["STEP_TOKENS"]  # So a prefill takes more than one chunk.

    cold = serve(model, tmp_path, prompts, num_pages=18)
    assert cold["hit_tokens_total"] >= 3 * shared
    for name in ("moved_tokens", "copied_pages", "preempted_hit_tokens"):
        assert cold[f"{name}_total"] > 0, name
    assert cold["out_of_pages_total"] == 0

    warm = serve(model, tmp_path, prompts[:2], num_pages=64)
    assert warm["hit_tokens_total"] >= 2 * shared
    assert warm["store_hit_tokens_total"] >= shared


def test_the_command_answers_from_fp8_pages(tmp_path):
    command = [sys.executable, SCRIPT, tmp_path, "What is the capital of France?", "--tokens=8"]
    output = subprocess.check_output(command, text=True)
    assert re.search(r"Paris.*\n0 of \d+ prompt tokens hit\n", output)
