"""A decode step of a Transformers model, on PagedCache and on DynamicCache.

Weights and the rows of the past are random, since no step's time depends on them.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from kvcache.hf import PagedCache
from kvcache.hf._model import cache_argument

# The shapes of Llama-3-8B and of SmolLM2-135M, each with its sequences and their length.
_CASES: dict[str, tuple[dict[str, Any], int, int]] = {
    "cuda": (
        {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
        | {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256},
        16,
        16384,
    ),
    "cpu": (
        {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        | {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152},
        1,
        1024,
    ),
}
_STEPS = 8
_ROUNDS = 3


def recommended(config: Any) -> PagedCache:
    shape = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
    calibration = {
        f"{part}_{kind}": torch.rand(shape) + 0.5
        for part in ("key", "value")
        for kind in ("offset", "scale")
    }
    options: dict[str, Any] = {"search": "quick", "keep_first": 4, "keep_recent": 128}
    return PagedCache(config, "nvfp4_static", None, calibration=calibration, **options)


def step_seconds(model: Any, cache: Any, rows: int, tokens: int) -> list[float]:
    """Fills an empty cache, and times steps on it."""
    config, device = model.config, model.device
    shape = 2, rows, config.num_key_value_heads, tokens, config.head_dim
    past = torch.randn(shape, dtype=model.dtype, device=device)
    for layer in range(config.num_hidden_layers):
        cache.update(*past, layer)
    ids = torch.zeros((rows, 1), dtype=torch.long, device=device)
    seconds = []
    for _ in range(_STEPS):
        given = cache_argument(model, cache)
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        logits = model(ids, **given).logits
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - start)
    if not logits.isfinite().all():
        raise RuntimeError("the logits are not finite")
    return seconds


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=list(_CASES))
    device = parser.parse_args().device
    shape, rows, tokens = _CASES[device]
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**shape), dtype="bfloat16" if device == "cuda" else "float32"
        ).eval()
    cases: dict[str, tuple[str, Callable[[Any], Any]]] = {
        "DynamicCache": ("sdpa", lambda config: transformers.DynamicCache(config=config)),
        "PagedCache, fp8": ("kvcache", lambda config: PagedCache(config, "fp8", None)),
        "PagedCache, recommended": ("kvcache", recommended),
    }
    samples: dict[str, list[float]] = {name: [] for name in cases}
    # The first round only warms up: PyTorch's attention plans anew for each length that it meets.
    for turn in range(1 + _ROUNDS):
        for name, (attention, make) in cases.items():
            model.set_attn_implementation(attention)
            seconds = step_seconds(model, make(model.config), rows, tokens)
            samples[name] += seconds if turn else []
    where = (
        torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} threads"
    )
    print(f"A step of {rows} x {tokens} tokens on {where}:")
    stock = statistics.median(samples["DynamicCache"])
    for name, seconds in samples.items():
        own = statistics.median(seconds)
        print(f"  {name}: {own * 1e3:.1f} ms, {stock / own:.2f}x as fast")


if __name__ == "__main__":
    main()
