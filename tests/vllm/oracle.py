"""What a dtype should compute, from docs/vllm.md: Transformers, with attention written out."""

import math
from dataclasses import dataclass, replace

import torch
import transformers

import kvcache

ON_GPU = kvcache.cuda_device_count() > 0


@dataclass(frozen=True)
class Setting:
    format: str
    rotate: bool = False
    keep_first: int = 0
    keep_recent: int = 0
    calibration: dict | None = None

    def rounded(self, rows, part, layer):
        """Rows of [tokens, heads, dim], as they come back from pages."""
        dim, read = rows.shape[-1], {}
        if self.format == "nvfp4_static":
            read["scale"] = 1.0 if part == "key" or self.calibration else 0.25
        if self.rotate and (part == "key" or not self.calibration):
            read["rotation"] = min(dim & -dim, 128)
        if self.calibration:
            for kind in ("offset", "scale"):
                read[f"channel_{kind}"] = self.calibration[f"{part}_{kind}"][layer]
        search = {"search": "thorough"} if self.format.startswith("nvfp4") else {}
        return kvcache.quantize(rows, self.format, **read, **search).dequantize(**read)

    def but(self, **changes):
        return replace(self, **changes)


UNQUANTIZED = Setting("fp32")
DEFAULTS = {
    "kvcache_fp8": Setting("fp8"),
    "kvcache_nvfp4": Setting("nvfp4_static", rotate=True, keep_first=16, keep_recent=128),
    "kvcache_nvfp4_refined": Setting("nvfp4_refined", rotate=True),
}


def _attention(module, query, keys, values, _mask, *, scaling, **given):
    setting = module.config.kvcache_setting
    query, keys, values = (rows[0].transpose(0, 1).contiguous() for rows in (query, keys, values))
    position = torch.arange(len(query))
    age = position[:, None] - position
    exact = (position < setting.keep_first) | (age < setting.keep_recent)
    seen = (age >= 0) & (age < (given.get("sliding_window") or math.inf))

    def both_copies(rows, part):
        copies = rows.bfloat16().float(), setting.rounded(rows, part, module.layer_idx)
        return torch.cat(copies).repeat_interleave(query.shape[1] // rows.shape[1], 1)

    scores = torch.einsum("qhd,khd->hqk", query, both_copies(keys, "key")) * scaling
    if cap := given.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    scores.masked_fill_(~torch.cat([seen & exact, seen & ~exact], 1), -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if (sinks := given.get("s_aux")) is not None:
        total = torch.logaddexp(total, sinks[:, None, None])
    out = torch.einsum("hqk,khd->qhd", (scores - total).exp(), both_copies(values, "value"))
    return out[None], None


transformers.AttentionInterface.register("kvcache_oracle", _attention)


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    likeliest: list[dict[int, float]]  # Log-probabilities, at each place of `tokens`.
    cached_tokens: int


class Oracle:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype="float32", attn_implementation="kvcache_oracle"
        )

    @torch.no_grad()
    def log_probabilities(self, setting, prompt, answer):
        """Of each token of the vocabulary, at each place of the answer."""
        self.model.config.kvcache_setting = setting
        ids = torch.tensor([[*prompt, *answer[:-1]]])
        return self.model(ids, use_cache=False).logits[0, -len(answer) :].log_softmax(-1)

    def distance(self, answer, setting):
        """The root mean square of the differences in log-probability."""
        expected = self.log_probabilities(setting, answer.prompt, answer.tokens)
        differences = [
            row[token] - got
            for row, likeliest in zip(expected, answer.likeliest, strict=True)
            for token, got in likeliest.items()
        ]
        return torch.stack(differences).square().mean().sqrt().item()

    def check(self, answers, setting):
        """Each answer misses the setting by a small share of what the setting itself changes."""
        # Float noise can move a code by a whole step, and each later layer then moves more.
        tolerance = 0.6 if ON_GPU or self.model.config.num_hidden_layers > 4 else 0.15
        effect = max(self.distance(answer, UNQUANTIZED) for answer in answers)
        for answer in answers:
            assert self.distance(answer, setting) < tolerance * effect
