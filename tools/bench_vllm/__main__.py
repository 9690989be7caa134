"""Runs vLLM with each KV cache dtype in turn, and compares their speed or their accuracy."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from . import accuracy, speed

_DTYPES = ["auto", "fp8", "kvcache_fp8", "kvcache_nvfp4", "kvcache_nvfp4_refined"]


def count(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError(f"got {text}, needs 2 or more")
    return int(text)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(given := json.loads(text), dict):
        raise argparse.ArgumentTypeError(f"got {text}, needs a JSON object")
    return given


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.bench_vllm", description=__doc__)
    kinds = parser.add_subparsers(required=True)
    timed = kinds.add_parser("speed", help="times prefill and decode, and fills the cache")
    timed.set_defaults(compare=speed.compare)
    timed.add_argument("--model", help="whose shape to use (default: Llama-3-8B's)")
    scored = kinds.add_parser("accuracy", help="scores a text with real weights")
    scored.set_defaults(compare=accuracy.compare)
    scored.add_argument("text", type=Path, help="a text file that the model has not memorised")
    scored.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for kind, sequences, length in (timed, 32, 8192), (scored, 10, 2048):
        add = kind.add_argument
        add("--sequences", type=count, default=sequences, help="default: %(default)s")
        add("--length", type=count, default=length, help="of each prompt (default: %(default)s)")
        add("--dtypes", nargs="+", default=_DTYPES, help="accuracy is against the first")
        add("--engine", type=json_object, default={}, metavar="JSON", help="arguments of vllm.LLM")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    try:
        for cells in arguments.compare(arguments):
            print(f"| {' | '.join(cells)} |", flush=True)
    except (OSError, ValueError) as error:
        sys.exit(f"bench_vllm: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
