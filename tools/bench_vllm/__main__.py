"""Runs vLLM with each KV cache dtype or kind of offloading in turn, and compares them."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from kvcache._checks import byte_size

from . import accuracy, conversations, hit_accuracy, speed
from .engine import OFFLOADINGS

_DTYPES = ["auto", "fp8", "kvcache_fp8", "kvcache_nvfp4", "kvcache_nvfp4_refined"]


def count(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError(f"got {text}, needs 2 or more")
    return int(text)


def size(text: str) -> int:
    return byte_size("size", text)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(given := json.loads(text), dict):
        raise argparse.ArgumentTypeError(f"got {text}, needs a JSON object")
    return given


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.bench_vllm", description=__doc__)
    kinds = parser.add_subparsers(required=True)

    def add_kind(name: str, module: Any, length: int) -> argparse.ArgumentParser:
        kind: argparse.ArgumentParser = kinds.add_parser(name, help=module.__doc__)
        kind.set_defaults(compare=module.compare)
        add = kind.add_argument
        add("--length", type=count, default=length, help="of each prompt (default: %(default)s)")
        add("--engine", type=json_object, default={}, metavar="JSON", help="arguments of vllm.LLM")
        return kind

    timed, scored = add_kind("speed", speed, 8192), add_kind("accuracy", accuracy, 2048)
    served = add_kind("conversations", conversations, 4096)
    resumed = add_kind("hit-accuracy", hit_accuracy, 2048)
    for kind in timed, served:
        kind.add_argument("--model", help="whose shape to use (default: Llama-3-8B's)")
    for kind in scored, resumed:
        kind.add_argument("text", type=Path, help="a text file that the model has not memorised")
        kind.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for kind, default in (timed, 32), (scored, 10), (resumed, 16):
        kind.add_argument("--sequences", type=count, default=default, help="default: %(default)s")
    for kind in timed, scored:
        kind.add_argument(
            "--dtypes", nargs="+", default=_DTYPES, help="accuracy is against the first"
        )
    for kind, names, memory in (
        (served, ["vllm", "exact", "nvfp4"], "8GiB"),
        (resumed, OFFLOADINGS[2:], "1GiB"),
    ):
        add = kind.add_argument
        add(
            "--kinds", nargs="+", choices=OFFLOADINGS, default=names, help="KL is against the first"
        )
        add("--host-memory", type=size, default=memory, help="default: %(default)s")
    served.add_argument("--device-memory", type=size, default="4GiB", help="for the KV cache")
    served.add_argument("--conversations", type=count, nargs="+", default=[8, 24])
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
