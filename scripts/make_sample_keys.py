"""Takes the demo's sample from a small public model. Needs torch, transformers and numpy."""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=ROOT / "LICENSE")
    parser.add_argument("--layer", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--out", type=Path, default=ROOT / "tools/data/sample_keys.npy")
    args = parser.parse_args()

    text = " ".join(args.text.read_text(encoding="utf-8").split())
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with torch.no_grad():
        cache = model(ids[:, : args.tokens], use_cache=True).cache
    keys = cache.layers[args.layer].keys[0].transpose(0, 1)  # [tokens, heads, dim], after RoPE.
    np.save(args.out, np.ascontiguousarray(keys.numpy(), dtype=np.float16))
    print(f"{args.out}: float16{list(keys.shape)}")


if __name__ == "__main__":
    main()
