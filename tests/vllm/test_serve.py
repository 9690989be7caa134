"""`vllm serve` as a user starts it, with real weights, against Transformers."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.request

import pytest
from engines import DTYPE, FOR_A_SERVER
from oracle import DEFAULTS, Answer, Oracle
from store_servers import ROOT, free_ports, listening
from tiny_models import generate
from transformers import AutoModelForCausalLM, AutoTokenizer

NVFP4 = DEFAULTS["kvcache_nvfp4"]
# With 27 blocks, one long request and three short ones start together, and cannot all finish.
SIZES = {"num_gpu_blocks_override": 27, "max_model_len": 320, "max_num_batched_tokens": 32}


class Client:
    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.address + path, data, headers)
        with self.opener.open(request, timeout=600) as response:
            return response.read().decode()

    def complete(self, prompts, tokens):
        """The reply counts the cached tokens of all its prompts together."""
        options = {"temperature": 0, "ignore_eos": True, "max_tokens": tokens, "logprobs": 10}
        options |= {"return_tokens_as_token_ids": True, "prompt": prompts}
        reply = json.loads(self.ask("/v1/completions", options))
        cached = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

        def id_of(name):
            return int(name.removeprefix("token_id:"))

        return [
            Answer(
                prompt,
                [id_of(name) for name in scores["tokens"]],
                [{id_of(name): x for name, x in top.items()} for top in scores["top_logprobs"]],
                cached,
            )
            for prompt, scores in zip(
                prompts, (x["logprobs"] for x in reply["choices"]), strict=True
            )
        ]

    def preemptions(self):
        return float(
            re.search(r"^vllm:num_preemptions_total\S* (.+)", self.ask("/metrics"), re.M)[1]
        )


@pytest.fixture(scope="module")
def client(smollm, tmp_path_factory):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", smollm]
    command += ["--kv-cache-dtype=kvcache_nvfp4", "--host=127.0.0.1", f"--port={port}"]
    command += [f"--dtype={DTYPE}", "--gpu-memory-utilization=0.1", "--max-num-seqs=4"]
    command += ["--kv-cache-memory-bytes=64M", "--enable-prompt-tokens-details"]
    for name, value in (SIZES | FOR_A_SERVER).items():
        command.append(f"--{name}" if value is True else f"--{name}={json.dumps(value)}")
    log = tmp_path_factory.mktemp("serve") / "log"
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with log.open("w") as out:
        server = subprocess.Popen(command, env=environment, stdout=out, stderr=out)
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text() or not listening(port):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield Client(port)
    finally:
        server.terminate()  # It stops its engine and workers first.
        server.wait()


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
    before = client.preemptions()
    answers = client.complete([text[:3], text[10:14], text[20:25], text[1000:1250]], 48)
    assert client.preemptions() > before
    Oracle(smollm).check(answers, NVFP4)
