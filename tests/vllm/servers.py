"""`vllm serve`, as a user starts it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import urllib.request

from engines import DTYPE, FOR_A_SERVER
from oracle import Answer
from store_servers import free_ports, listening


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

    def counter(self, name):
        lines = re.findall(rf"^vllm:{name}_total\S* (.+)", self.ask("/metrics"), re.M)
        return sum(map(float, lines))


@contextlib.contextmanager
def served(model, folder, **options):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += [f"--dtype={DTYPE}", "--gpu-memory-utilization=0.1", "--max-num-seqs=4"]
    command += ["--kv-cache-memory-bytes=64M", "--enable-prompt-tokens-details"]
    for name, value in (FOR_A_SERVER | options).items():
        text = value if isinstance(value, str) else json.dumps(value)
        command.append(f"--{name}" if value is True else f"--{name}={text}")
    log = folder / f"vllm-{port}.log"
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
