"""What a model is asked to predict in a window of text."""

from __future__ import annotations

import copy
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from kvcache.hf._model import cache_argument

_NAMES = (
    *("Alice", "Bruno", "Carla", "David", "Elena", "Frank", "Grace", "Henry"),
    *("Irene", "James", "Karen", "Louis", "Maria", "Oscar", "Peter", "Susan"),
)
_QUESTION_ROOM = 32  # Tokens at the window's end.


class Prediction(NamedTuple):
    """Log probabilities of [targets, vocabulary]. `answers` has the length of each, if any."""

    logs: Tensor
    targets: Tensor
    answers: list[int]

    def recalled(self) -> float | None:
        """The share of answers whose every token is the likeliest."""
        if not self.answers:
            return None
        right = (self.logs.argmax(-1) == self.targets).split(self.answers)  # type: ignore[no-untyped-call]
        return sum(bool(answer.all()) for answer in right) / len(self.answers)


@torch.no_grad()
def _run(model: PreTrainedModel, ids: Tensor, cache: Cache, last: int) -> Tensor:
    """The log probabilities after each of the `last` tokens."""
    out = model(
        ids[None].to(model.device),
        **cache_argument(model, cache),
        use_cache=True,
        logits_to_keep=last,
    )
    logits: Tensor = out.logits[0, -last:]
    return logits.float().log_softmax(-1)


class NextTokens:
    """Every token of the window, in one pass."""

    name = ""

    def predict(self, model: PreTrainedModel, ids: Tensor, cache: Cache) -> Prediction:
        return Prediction(_run(model, ids, cache, len(ids))[:-1], ids[1:].to(model.device), [])


class Recall:
    """Five-digit codes that stand in the first three quarters of the window, asked for at its end.

    Each question is put to a copy of the cache, in passes as short as those of decoding.
    """

    name = " recall"

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def _encode(self, text: str) -> Tensor:
        return torch.tensor(self._tokenizer(text, add_special_tokens=False).input_ids)

    def predict(self, model: PreTrainedModel, ids: Tensor, cache: Cache) -> Prediction:
        chance = random.Random(int(ids.sum()))
        context = ids[:-_QUESTION_ROOM].clone()
        spacing = len(ids) * 3 // 4 // (len(_NAMES) + 1)
        facts = []
        for place, name in enumerate(chance.sample(_NAMES, len(_NAMES)), 1):
            question = self._encode(f"\nThe secret code of {name} is")
            answer = self._encode(f" {chance.randrange(10000, 100000)}")
            fact = torch.cat([question, answer, self._encode(".\n")])
            context[place * spacing :][: len(fact)] = fact
            facts.append((question, answer))
        _run(model, context, cache, 1)
        logs = []
        for question, answer in facts:
            own = copy.deepcopy(cache)
            passes = torch.split(torch.cat([question, answer[:-1]]), 8)
            logs.append(
                torch.cat([_run(model, one, own, len(one)) for one in passes])[-len(answer) :]
            )
        answers = [answer for _, answer in facts]
        return Prediction(
            torch.cat(logs), torch.cat(answers).to(model.device), list(map(len, answers))
        )
