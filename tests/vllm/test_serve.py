"""`vllm serve` as a user starts it, with real weights, against Transformers."""

import json

import pytest
from oracle import DEFAULTS, Oracle
from servers import served
from store_servers import ROOT
from tiny_models import generate
from transformers import AutoModelForCausalLM, AutoTokenizer

NVFP4 = DEFAULTS["kvcache_nvfp4"]
# With 27 blocks, one long request and three short ones start together, and cannot all finish.
SIZES = {"num_gpu_blocks_override": 27, "max_model_len": 320, "max_num_batched_tokens": 32}


@pytest.fixture(scope="module")
def client(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    with served(smollm, folder, kv_cache_dtype="kvcache_nvfp4", **SIZES) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return AutoTokenizer.from_pretrained(smollm)


@pytest.fixture(scope="module")
def text(tokenizer):
    return tokenizer((ROOT / "LICENSE").read_text()).input_ids


def test_a_chat_gets_the_stock_answer(client, smollm, tokenizer):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 7}
    (choice,) = json.loads(client.ask("/v1/chat/completions", body))["choices"]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    (stock,) = generate(
        AutoModelForCausalLM.from_pretrained(smollm, dtype="float32"), inputs, tokens=7
    )
    assert choice["message"]["content"] == tokenizer.decode(stock[-7:])
    assert "Paris" in choice["message"]["content"]


def test_a_prefix_hit_gives_what_a_cold_prompt_does(client, smollm, text):
    answers = [client.complete([text[400:700]], 8)[0] for _ in range(2)]
    assert [answer.cached_tokens for answer in answers] == [0, 256]
    Oracle(smollm).check(answers, NVFP4)


def test_a_preempted_request_goes_on_as_it_would_have(client, smollm, text):
    before = client.counter("num_preemptions")
    answers = client.complete([text[:3], text[10:14], text[20:25], text[1000:1250]], 48)
    assert client.counter("num_preemptions") > before
    Oracle(smollm).check(answers, NVFP4)
