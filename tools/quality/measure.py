"""Runs a model over windows of text, with the stock cache and with each setting."""

from __future__ import annotations

import functools
import hashlib

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import Cache, DynamicCache, PreTrainedModel

from kvcache.hf import PagedCache, calibrate
from quality.results import Results, Score, Summary, summarize
from quality.settings import Setting


def _digest(ids: Tensor) -> str:
    return hashlib.sha256(ids.numpy().tobytes()).hexdigest()[:16]


class Experiment:
    """`windows` and the calibration `sample` are token ids of [windows, tokens]."""

    def __init__(self, model: PreTrainedModel, windows: Tensor, sample: Tensor) -> None:
        self._model, self._windows, self._sample = model, windows, sample

    def run(self, settings: list[Setting], results: Results) -> list[Summary]:
        """Measures what `results` lacks."""
        missing = [
            [setting for setting in settings if self._key(setting, ids) not in results.scores]
            for ids in self._windows
        ]
        with tqdm(total=sum(map(len, missing)), unit="window") as progress:
            for ids, wanted in zip(self._windows, missing, strict=True):
                if not wanted:
                    continue
                progress.set_description("unquantized")
                reference = self._predict(ids, DynamicCache())
                for setting in wanted:
                    progress.set_description(str(setting))
                    results.add(self._key(setting, ids), self._score(setting, ids, reference))
                    progress.update()
        return [
            summarize(str(s), [results.scores[self._key(s, ids)] for ids in self._windows])
            for s in settings
        ]

    def _key(self, setting: Setting, ids: Tensor) -> str:
        sample = _digest(self._sample) if "calibrate" in setting.steps else "-"
        return f"{self._model.name_or_path} {self._model.dtype} {_digest(ids)} {sample} {setting}"

    @functools.cached_property
    def _calibration(self) -> dict[str, Tensor]:
        return calibrate(self._model, self._sample)

    def _predict(self, ids: Tensor, cache: Cache) -> Tensor:
        """Log probabilities of [tokens - 1, vocabulary]."""
        with torch.no_grad():
            out = self._model(
                ids[None].to(self._model.device), past_key_values=cache, use_cache=True
            )
        logits: Tensor = out.logits[0, :-1]
        return logits.float().log_softmax(-1)

    def _score(self, setting: Setting, ids: Tensor, reference: Tensor) -> Score:
        paged = PagedCache(
            self._model.config,
            setting.keys,
            len(ids),
            value_format=setting.values,
            rotate="rotate" in setting.steps,
            search="thorough" if "search" in setting.steps else "none",
            calibration=self._calibration if "calibrate" in setting.steps else None,
        )
        predicted = self._predict(ids, paged)
        paged.cache.faults.check()
        group = paged.cache.groups[0]
        layouts = [layout for layout in (group.keys, group.values) if layout is not None]
        layer_bytes = sum(layout.bytes_per_token for layout in layouts)
        targets = ids[1:, None].to(reference.device)
        # In slices, since a whole window's terms are as large as its logits.
        slices = zip(torch.split(reference, 16), torch.split(predicted, 16), strict=True)
        kl = torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in slices])
        return Score(
            bytes_per_token=group.layers * layer_bytes,
            bits=8 * layer_bytes / sum(layout.heads * layout.dim for layout in layouts),
            reference_loss=-reference.gather(1, targets).mean().item(),
            loss=-predicted.gather(1, targets).mean().item(),
            kl=kl.mean().item(),
            top1=(reference.argmax(-1) == predicted.argmax(-1)).float().mean().item(),
        )
