"""Measures what each format costs a model: bytes, perplexity, KL divergence and top-1 agreement.

Attention sees only keys and values that were read back from pages, the newest included.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

# Run as a folder, Python puts the folder on the path, where its parent is needed.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from kvcache._text import read_text, windows_of
from quality import report
from quality.results import Results, Summary
from quality.settings import DEFAULTS, SYNTAX, Setting

_LEAST_RECALL_WINDOW = 1024


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python tools/quality", description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a text file; one that the model has memorised flatters")
    add(
        "settings",
        nargs="*",
        metavar="setting",
        help=f"{SYNTAX}, such as fp8/nvfp4+search (default: those of docs/accuracy.md)",
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--tokens", type=int, default=20480, help="how many to score (default: %(default)s)")
    add("--window", type=int, default=2048, help="tokens a context (default: %(default)s)")
    add(
        "--calibration-text",
        type=Path,
        metavar="FILE",
        help="its last window calibrates (default: that of the text, which is never scored)",
    )
    add("--recall", action="store_true", help="scores facts recalled from far back, not the text")
    add("--device", default="cpu", help="cpu or cuda")
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    add("--results", type=Path, metavar="FILE", help="keeps scores, so that a rerun skips them")
    add("--plot", type=Path, metavar="FILE", help="draws KL against bytes; needs Matplotlib")
    add("--json", action="store_true", help="prints JSON in place of the table")
    arguments = parser.parse_intermixed_args()
    if arguments.window < 2:
        parser.error(f"--window: got {arguments.window}, needs 2 or more")
    if arguments.recall and arguments.window < _LEAST_RECALL_WINDOW:
        parser.error(
            f"--window: got {arguments.window}, needs {_LEAST_RECALL_WINDOW} with --recall"
        )
    if arguments.tokens < 1:
        parser.error(f"--tokens: got {arguments.tokens}, needs 1 or more")
    return arguments


def run(arguments: argparse.Namespace) -> list[Summary]:
    settings = list(dict.fromkeys(map(Setting.parse, arguments.settings or DEFAULTS)))
    path, other, window = arguments.text, arguments.calibration_text, arguments.window
    text, other_text = read_text(path), other and read_text(other)
    results = Results(arguments.results)
    if arguments.plot:
        report.check_plot(arguments.plot)

    # These take seconds to import, so mistakes above are reported first.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from quality.measure import Experiment
    from quality.tasks import NextTokens, Recall

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    count = -(-arguments.tokens // window)
    holds_sample = other is None and any(setting.is_calibrated for setting in settings)
    windows = windows_of(tokenizer, path, text, window, count + holds_sample)
    sample = windows if other is None else windows_of(tokenizer, other, other_text, window, 1)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    longest = getattr(model.config, "max_position_embeddings", window)
    if window > longest:
        raise ValueError(f"--window: got {window}, needs at most the model's {longest}")
    task = Recall(tokenizer) if arguments.recall else NextTokens()
    experiment = Experiment(model.to(arguments.device), windows[:count], sample[-1:], task)
    return experiment.run(settings, results)


def main() -> None:
    arguments = parse_arguments()
    try:
        summaries = run(arguments)
        if arguments.json:
            print(json.dumps([dataclasses.asdict(summary) for summary in summaries], indent=2))
        else:
            print(report.table(summaries))
        if arguments.plot:
            report.plot(summaries, arguments.model, arguments.plot)
    except (OSError, ValueError) as error:
        sys.exit(f"quality: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
