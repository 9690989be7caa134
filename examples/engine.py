"""A small inference engine on kvcache, for Llama-shaped models such as SmolLM2.

It has chunked prefill, prefix hits, twins, forks, tree speculation, preemption and a warm restart.
Transformers lends the weights and the layers' arithmetic. Decoding is greedy.
"""

import argparse
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvcache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP_TOKENS, BRANCHES, DEPTH = 96, 3, 3


@dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, and then what is generated.
    final_length: int
    choices: int = 1  # Replies, which start with that many likeliest tokens.
    forks: list["Request"] = field(default_factory=list)
    preempted: bool = False


def propose(tokens):
    """A tree of what followed the last token before, as {path from the root: node}."""
    tree = {(): 0}
    earlier = [i for i in range(len(tokens) - 1) if tokens[i] == tokens[-1]]
    for start in earlier[-BRANCHES:]:
        for end in range(start + 2, start + 2 + DEPTH):
            tree.setdefault(tuple(tokens[start + 1 : end]), len(tree))
    return tree


class Engine:
    def __init__(self, model, folder, format="fp8", num_pages=256):
        config, self.model = model.config, model
        layout = kvcache.PageLayout(
            format, config.head_dim, heads=config.num_key_value_heads, rows_per_page=16
        )
        self.cache = kvcache.Cache(
            layout,
            values=layout,
            layers=config.num_hidden_layers,
            num_pages=num_pages,
            device=model.device,
        )
        origin = kvcache.stores.RecordOrigin(f"{config.name_or_path} {model.dtype}")
        self.tier = kvcache.stores.StoreTier(self.cache, Path(folder).resolve().as_uri(), origin)
        self.waiting = deque()  # Of (request, its fetch from the folder).
        self.running = {}  # By sequence, oldest first.
        self.crowded = False  # From a preemption until a request ends.

    def submit(self, request):
        self.waiting.append((request, self.tier.fetch(request.tokens)))

    def run(self):
        while self.waiting or self.running:
            self.cache.set_time(time.monotonic())
            self.admit()
            if self.running:
                self.step()
            self.tier.poll()
        self.tier.flush()
        self.cache.faults.check()

    def admit(self):
        while self.waiting and not self.crowded and self.waiting[0][1].progress().done:
            request, fetch = self.waiting.popleft()
            self.tier.import_fetched(fetch)
            prompt = kvcache.Prompt(request.tokens, preempted=request.preempted)
            self.running[self.cache.add_sequence(prompt)] = request

    def schedule(self):
        """Each sequence's new tokens, and the trees of those that decode."""
        fresh, trees, budget = {}, {}, STEP_TOKENS
        for sequence, request in self.running.items():
            match = self.cache.catch_up(sequence)
            if match.pending_tokens or budget <= 0:
                continue  # Another sequence is computing its prefix, or the step is full.
            left = request.tokens[match.tokens :]
            fresh[sequence] = left[: self.cache.next_chunk(sequence, min(len(left), budget))]
            if len(left) == 1 and request.choices == 1:
                trees[sequence] = propose(request.tokens)
                fresh[sequence] += [path[-1] for path in trees[sequence] if path]
            budget -= len(fresh[sequence])
        return fresh, trees

    def step(self):
        while True:
            fresh, trees = self.schedule()
            growths = {s: (len(ids), len(trees.get(s, [()])) - 1) for s, ids in fresh.items()}
            if len(self.running) == 1 or not any(n.shortfall for n in self.cache.dry_run(growths)):
                break
            self.preempt()
        parents = [tree[path[:-1]] for tree in trees.values() for path in tree if path]
        batch = self.cache.reserve(growths, parents=parents)
        hidden = self.forward(batch, [token for ids in fresh.values() for token in ids])

        nodes, sampled = [], {}
        for sequence, own in zip(
            fresh, hidden.split([len(ids) for ids in fresh.values()]), strict=True
        ):
            request, path = self.running[sequence], ()
            tree = trees.get(sequence, {(): len(own) - 1})
            nodes.append([])
            while path in tree and self.cache.reserved_length(sequence) >= len(request.tokens):
                nodes[-1].append(tree[path])
                logits = self.model.lm_head(own[tree[path]])
                best, *others = logits.topk(request.choices).indices.tolist()
                path += (best,)
                sampled[sequence] = list(path), others
        self.cache.commit(batch, nodes=nodes)
        self.extend(sampled)

    def extend(self, sampled):
        """Gives sequences their new tokens, after forking those that want more replies."""
        new = {sequence: path for sequence, (path, _) in sampled.items()}
        for sequence, (_, others) in sampled.items():
            request = self.running[sequence]
            request.choices = 1
            for token in others:
                request.forks.append(Request(list(request.tokens), request.final_length))
                child = self.cache.fork(sequence)
                self.running[child], new[child] = request.forks[-1], [token]
        known = [len(self.running[sequence].tokens) for sequence in new]
        self.cache.append_batch(list(new), known, list(new.values()))
        for sequence, tokens in new.items():
            request = self.running[sequence]
            request.tokens += tokens[: request.final_length - len(request.tokens)]
            if len(request.tokens) == request.final_length:
                self.tier.save(sequence)
                self.cache.release(sequence)
                del self.running[sequence]
                self.crowded = False

    def preempt(self):
        """The newest sequence gives way. Its whole blocks stay cached while there is room."""
        sequence, request = self.running.popitem()
        request.preempted = True
        self.cache.release(sequence)
        self.waiting.appendleft((request, self.tier.fetch(request.tokens)))
        self.crowded = True

    @torch.no_grad()
    def forward(self, batch, tokens):
        body = self.model.model
        hidden = body.embed_tokens(torch.tensor(tokens, device=self.model.device))
        cos, sin = (table[0, :, None] for table in body.rotary_emb(hidden, batch.positions[None]))

        def apply_rope(rows):
            low, high = rows.chunk(2, -1)
            return rows * cos + torch.cat([-high, low], -1) * sin

        for index, layer in enumerate(body.layers):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            query, keys, values = (
                project(normed).unflatten(-1, (-1, attention.head_dim))
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            self.cache.store_kv(index, batch, apply_rope(keys), values)
            hidden = hidden + attention.o_proj(
                self.cache.attend(index, batch, apply_rope(query)).flatten(1)
            )
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return body.norm(hidden)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="keeps prefixes between runs")
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--format", default="fp8")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=32, help="to generate for each reply")
    parser.add_argument("--choices", type=int, default=1, help="replies to each question")
    options = parser.parse_args()
    if min(options.tokens, options.choices) < 1:
        parser.error("--tokens and --choices need 1 or more")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").to(options.device)
    engine, asked = Engine(model, options.folder, options.format), []
    for question in options.questions:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        asked.append((len(prompt), Request(prompt, len(prompt) + options.tokens, options.choices)))
        engine.submit(asked[-1][1])
    engine.run()
    for start, request in asked:
        for reply in (request, *request.forks):
            print(tokenizer.decode(reply.tokens[start:]).partition(tokenizer.eos_token)[0])
    metrics = engine.cache.metrics()
    print(f"{metrics['hit_tokens_total']} of {metrics['prompt_tokens_total']} prompt tokens hit")


if __name__ == "__main__":
    main()
