"""Continuous batching in small: admission, prefix hits, chunked prefill, decode and preemption.

The stand-in model's rows depend on every token so far, so a read of a wrong page shows.
"""

import argparse
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

import kvcache

LAYERS, HEADS, DIM = 2, 2, 64
MAX_RUNNING, STEP_TOKENS = 4, 96


@dataclass
class Request:
    tokens: list[int]  # The prompt, and then what is sampled.
    final_length: int


def keys_of(tokens: list[int], layer: int) -> Any:
    """[tokens, HEADS, DIM]. The queries are these too, and the values their negatives."""
    phase = np.cumsum(tokens) % 1009 + layer
    rows = np.sin(np.outer(phase, np.arange(1, HEADS * DIM + 1)), dtype=np.float32)
    return rows.reshape(-1, HEADS, DIM)


def attention_of(keys: Any, start: int) -> Any:
    """For a sequence's tokens from `start`."""
    scores = np.einsum("qhd,khd->hqk", keys[start:], keys) / DIM**0.5
    weights = np.exp(scores) * np.tri(len(keys))[start:]
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), -keys)


class Server:
    def __init__(self, device: str) -> None:
        layout = kvcache.PageLayout("fp8", dim=DIM, heads=HEADS, rows_per_page=16)
        self.cache = kvcache.Cache(
            layout, values=layout, layers=LAYERS, num_pages=32, device=device
        )
        self.device = device
        self.waiting: deque[Request] = deque()
        self.running: dict[int, Request] = {}  # By sequence, oldest first.
        self.seats = MAX_RUNNING  # Fewer after a preemption, until a request ends.
        self.steps = self.hit_tokens = self.preemptions = 0

    def admit(self) -> None:
        while self.waiting and len(self.running) < self.seats:
            request = self.waiting.popleft()
            sequence = self.cache.add_sequence(request.tokens)
            self.hit_tokens += self.cache.length(sequence)
            self.running[sequence] = request

    def reserve(self) -> kvcache.Batch:
        """Shares out a step's tokens, and preempts the newest sequences until the rest fit."""
        while True:
            growths: dict[int, int] = {}
            for sequence, request in self.running.items():
                left = len(request.tokens) - self.cache.length(sequence)  # 1 while it decodes.
                growths[sequence] = min(left, STEP_TOKENS - sum(growths.values()))
            try:
                return self.cache.reserve(growths)
            except kvcache.OutOfPagesError:
                if len(self.running) == 1:
                    raise
                sequence, request = self.running.popitem()
                self.cache.release(sequence)  # Its whole blocks stay cached while there is room.
                self.waiting.appendleft(request)
                self.seats = len(self.running)
                self.preemptions += 1

    def forward(self, batch: kvcache.Batch) -> None:
        """Stores each layer's new rows, attends, and checks the result against plain NumPy."""
        starts = [self.cache.length(sequence) for sequence in self.running]
        seen = [r.tokens[: self.cache.reserved_length(s)] for s, r in self.running.items()]
        for layer in range(LAYERS):
            keys = [(keys_of(ids, layer), start) for ids, start in zip(seen, starts, strict=True)]
            new = np.concatenate([rows[start:] for rows, start in keys])
            if self.device != "cpu":
                import torch

                new = torch.from_numpy(new).to(self.device)
            self.cache.store_kv(layer, batch.slots, new, -new)
            out = self.cache.attend(layer, batch, new)
            expected = np.concatenate([attention_of(rows, start) for rows, start in keys])
            got = out if self.device == "cpu" else out.cpu().numpy()
            np.testing.assert_allclose(got, expected, atol=0.06)

    def sample(self, sequence: int) -> None:
        request = self.running[sequence]
        if self.cache.length(sequence) < len(request.tokens):
            return  # More of the prompt is to come.
        token = sum(request.tokens) % 50000
        self.cache.append_tokens(sequence, len(request.tokens), [token])
        request.tokens.append(token)
        if len(request.tokens) == request.final_length:
            self.cache.release(sequence)
            del self.running[sequence]
            self.seats = MAX_RUNNING

    def step(self) -> None:
        self.admit()
        batch = self.reserve()
        self.forward(batch)
        self.cache.commit(batch)
        for sequence in list(self.running):
            self.sample(sequence)
        self.steps += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu with NumPy, or cuda with PyTorch")
    server = Server(parser.parse_args().device)
    for user in range(12):  # All have one system prompt.
        prompt = [
            *range(64),
            *range(1000 * user, 1000 * user + 40 + 9 * user),
        ]
        server.waiting.append(Request(prompt, len(prompt) + 40))
    while server.waiting or server.running:
        server.step()
    server.cache.faults.check()
    server.cache.audit()
    print(f"{server.steps} steps, {server.hit_tokens} tokens hit, {server.preemptions} preemptions")


if __name__ == "__main__":
    main()
