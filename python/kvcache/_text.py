"""From a text file to windows of tokens. Importing it does not load PyTorch, which is slow."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path}: needs UTF-8 text ({error})") from None


def windows_of(tokenizer: Any, path: Path, text: str, window: int, needed: int) -> Tensor:
    """Tokenizes a text into whole windows of `window` tokens, of which there must be `needed`.

    Each window starts as a prompt would, with the BOS token if the tokenizer adds one.
    """
    import torch

    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    start = [id for id in tokenizer("a").input_ids[:1] if id == tokenizer.bos_token_id]
    step = window - len(start)
    if len(ids) < needed * step:
        raise ValueError(
            f"{path}: got {len(ids)} tokens, needs {needed * step}, or less --tokens or --window"
        )
    return torch.tensor([start + ids[i : i + step] for i in range(0, len(ids) - step + 1, step)])
