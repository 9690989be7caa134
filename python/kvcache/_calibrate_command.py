"""`kvcache calibrate`. PyTorch and Transformers load only once the arguments have been checked."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from kvcache._calibration import Calibration
from kvcache._text import read_text, windows_of

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULT_WINDOW = 2048
# Far above any tokenizer's mean. It spares tokenizing the whole of a large text.
_MOST_CHARACTERS_A_TOKEN = 64


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message}; see --help")


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        "kvcache calibrate",
        description="Fit each channel's offset and scale for a model's keys and values.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face model's name or folder")
    add("text", metavar="TEXT", type=Path, help="UTF-8 text like that which you will serve")
    add("output", metavar="OUTPUT", type=Path, help="the .safetensors file to write")
    add("--tokens", type=int, default=4096, help="from the text's start (default: %(default)s)")
    add("--window", type=int, help=f"tokens a pass (default: {_DEFAULT_WINDOW}, if the model can)")
    add(
        "--max-sequence-tokens",
        type=int,
        metavar="N",
        help="the longest sequence that you will serve, over which the windows are then spread",
    )
    add(
        "--fit",
        default="forward",
        choices=["forward", "backward"],
        help="forward needs no backward pass (default: %(default)s)",
    )
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: %(default)s)")
    add(
        "--dtype",
        default="auto",
        choices=["auto", "float32", "bfloat16", "float16"],
        help="to run the model in (default: its own)",
    )
    add("--json", action="store_true", help="print one JSON object, on failure too")
    return parser.parse_args(words)


def _check_output(path: Path) -> None:
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"OUTPUT: got {path}, needs a path in a folder that can be written")
    if not path.exists():
        return
    if not path.is_file():
        raise ValueError(f"OUTPUT: got {path}, needs the path of a file")
    # A model's weights have the same suffix, and must not be lost to a slip.
    if path.stat().st_size > 0:
        try:
            Calibration.load(path)
        except ValueError:
            raise ValueError(
                f"OUTPUT: got {path}, which exists and is no calibration, needs another path"
            ) from None


def _device_of(name: str) -> str:
    import torch

    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=name)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"--device: got {name}, needs one that PyTorch has ({error})") from None
    return name


def _fit(arguments: argparse.Namespace, text: str) -> tuple[dict[str, Tensor], Tensor]:
    """The tables, and the windows that they were fitted on."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from kvcache.hf._calibration import calibrate, longest_context
    from kvcache.hf._model import cached_layers

    device = _device_of(arguments.device)
    config = AutoConfig.from_pretrained(arguments.model)
    cached_layers(config)
    longest = longest_context(config)
    window = arguments.window or min(_DEFAULT_WINDOW, longest, arguments.tokens)
    if window > longest:
        raise ValueError(f"--window: got {window}, needs at most the model's {longest}")
    count = -(-arguments.tokens // window)
    start = text[: count * window * _MOST_CHARACTERS_A_TOKEN]
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    windows = windows_of(tokenizer, arguments.text, start, window, count)[:count]
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    model.requires_grad_(False).to(device)
    tables = calibrate(
        model,
        windows,
        backward=arguments.fit == "backward",
        max_sequence_tokens=arguments.max_sequence_tokens,
    )
    return tables, windows


def _replace(path: Path, contents: bytes) -> None:
    """Writes a file atomically, so a reader finds the old or the new one, even after a crash."""
    path = path.resolve()
    draft = path.with_name(f".kvcache-{os.getpid()}.partial")
    try:
        with draft.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _run(arguments: argparse.Namespace) -> dict[str, Any]:
    for flag, count in (("--tokens", arguments.tokens), ("--window", arguments.window)):
        if count is not None and count < 2:
            raise ValueError(f"{flag}: got {count}, needs 2 or more")
    text = read_text(arguments.text)
    _check_output(arguments.output)
    from safetensors.numpy import save

    fitted, windows = _fit(arguments, text)
    try:
        tables = Calibration(fitted).tables
    except ValueError as error:
        raise ValueError(f"the fit failed ({error}); try --dtype float32") from None
    facts = {
        "model": arguments.model,
        "fit": arguments.fit,
        "tokens": windows.numel(),
        "window": windows.shape[1],
        "max_sequence_tokens": arguments.max_sequence_tokens or windows.shape[1],
    }
    _replace(arguments.output, save(tables, {name: str(fact) for name, fact in facts.items()}))
    shapes = {f"{part}_shape": list(tables[f"{part}_scale"].shape) for part in ("key", "value")}
    return {"output": str(arguments.output), **facts, **shapes}


def _escaped(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _fail(status: int, message: str, as_json: bool) -> int:
    print(f"kvcache: {_escaped(message)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}, indent=2))
    return status


def main(words: Sequence[str]) -> int:
    """Runs the subcommand, and returns an exit status with the native subcommands' meaning."""
    as_json = "--json" in words
    try:
        report = _run(_parse(words))
    except _UsageError as error:
        return _fail(2, str(error), as_json)
    except ImportError as error:
        return _fail(1, f"calibrate needs `pip install 'kvcache[hf]'` ({error})", as_json)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # The Hub, Transformers and safetensors each have their own kinds.
        return _fail(1, " ".join(str(error).splitlines()) or repr(error), as_json)
    summary = (
        "Wrote {output}: keys of {key_shape} and values of {value_shape}, "
        "by the {fit} fit on {tokens} tokens."
    )
    print(json.dumps(report, indent=2) if as_json else _escaped(summary.format(**report)))
    return 0
