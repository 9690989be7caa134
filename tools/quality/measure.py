"""Runs a model over windows of text, with the stock cache and with each setting."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import DynamicCache, PreTrainedModel

import kvcache
from kvcache.hf import PagedCache, calibrate
from quality.results import Results, Score, Summary, summarize
from quality.settings import Setting
from quality.tasks import NextTokens, Prediction, Recall

# A longer window calibrates in pieces, since a backward pass keeps every activation.
_LONGEST_SAMPLE = 2048


def _digest(ids: Tensor) -> str:
    return hashlib.sha256(ids.numpy().tobytes()).hexdigest()[:16]


def _layouts(group: kvcache.CacheGroup) -> list[kvcache.PageLayout]:
    return [layout for layout in (group.keys, group.values) if layout is not None]


def _bytes_in_use(cache: kvcache.Cache) -> int:
    """Of all the pages that its sequences hold, those of exact rows included."""
    return sum(
        (group.num_pages - cache.free_pages(index)) * group.layers * layout.page_bytes
        for index, group in enumerate(cache.groups)
        for layout in _layouts(group)
    )


def _whole_pages(paged: PagedCache) -> int:
    """Its length, rounded up to whole pages."""
    rows = paged.cache.groups[0].keys.rows_per_page
    return -(-int(paged.get_seq_length()) // rows) * rows


class Experiment:
    """`windows` and the calibration `sample` are token ids of [windows, tokens]."""

    def __init__(
        self, model: PreTrainedModel, windows: Tensor, sample: Tensor, task: NextTokens | Recall
    ) -> None:
        model.set_attn_implementation("kvcache")
        self._model, self._windows, self._sample, self._task = model, windows, sample, task
        self._calibrations: dict[bool, dict[str, Tensor]] = {}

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
                reference = self._task.predict(self._model, ids, DynamicCache())
                for setting in wanted:
                    progress.set_description(str(setting))
                    results.add(self._key(setting, ids), self._score(setting, ids, reference))
                    progress.update()
        return [
            summarize(str(s), [results.scores[self._key(s, ids)] for ids in self._windows])
            for s in settings
        ]

    def _key(self, setting: Setting, ids: Tensor) -> str:
        sample = _digest(self._sample) if setting.is_calibrated else "-"
        model = f"{self._model.name_or_path} {self._model.dtype}"
        return f"{model} {_digest(ids)} {sample} {setting}{self._task.name}"

    def _calibration(self, backward: bool) -> dict[str, Tensor]:
        if backward not in self._calibrations:
            tokens = self._sample.shape[1]
            count = -(-tokens // _LONGEST_SAMPLE)
            samples = self._sample[0, : tokens // count * count].view(count, -1)
            self._calibrations[backward] = calibrate(
                self._model, samples, backward=backward, max_sequence_tokens=tokens
            )
        return self._calibrations[backward]

    def _score(self, setting: Setting, ids: Tensor, reference: Prediction) -> Score:
        backward = "calibrate" in setting.steps
        paged = PagedCache(
            self._model.config,
            setting.keys,
            None,
            value_format=setting.values,
            rotate="rotate" in setting.steps,
            search=setting.search,
            calibration=self._calibration(backward) if setting.is_calibrated else None,
            keep_first=setting.first,
            keep_recent=setting.recent,
        )
        predicted = self._task.predict(self._model, ids, paged)
        paged.cache.faults.check()
        bytes_per_token = _bytes_in_use(paged.cache) / _whole_pages(paged)
        first = paged.cache.groups[0]
        values = sum(layout.heads * layout.dim for layout in _layouts(first)) * len(paged.layers)
        targets = reference.targets[:, None]
        # In slices, since a whole window's terms are as large as its logits.
        slices = zip(torch.split(reference.logs, 16), torch.split(predicted.logs, 16), strict=True)
        kl = torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in slices])
        return Score(
            bytes_per_token=round(bytes_per_token),
            bits=8 * bytes_per_token / values,
            reference_loss=-reference.logs.gather(1, targets).mean().item(),
            loss=-predicted.logs.gather(1, targets).mean().item(),
            kl=kl.mean().item(),
            top1=(reference.logs.argmax(-1) == predicted.logs.argmax(-1)).float().mean().item(),
            reference_recalled=reference.recalled(),
            recalled=predicted.recalled(),
        )
