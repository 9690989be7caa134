"""What a layer's update returns when attention is to read the pages in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kvcache.hf._rows import Rows
from kvcache.hf._step import Step


class LayerPass:
    """One layer's part of a step, with its new keys and values."""

    def __init__(self, rows: Rows, layer: int, step: Step, new: tuple[Tensor, Tensor]) -> None:
        self.rows, self.layer, self.step, self.new = rows, layer, step, new
        self._dense: dict[int, Tensor] = {}

    def check_current(self) -> None:
        if self.step is not self.rows.pages.step:
            raise RuntimeError(
                "keys: got those of an earlier pass, which were never read from their pages; "
                "needs them used, or cloned, before the next"
            )

    def dense(self, part: int) -> Tensor:
        """All the keys (part 0) or values, for a model that works on them by itself."""
        if part not in self._dense:
            self.check_current()
            if self.rows.pages.keeping.recent:
                self.rows.abort()
                raise ValueError(
                    "keep_recent: got one, but this model changes its keys or values between the "
                    "cache and attention; needs 0"
                )
            self._dense[part] = self.rows.pages.read(self.layer, self.step, part, self.new[part])
        return self._dense[part]

    @property
    def was_read(self) -> bool:
        return bool(self._dense)


class UnreadRows(Tensor):
    """A layer's keys or values, still in pages. Any operation on it first dequantizes them."""

    source: LayerPass
    part: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[UnreadRows], source: LayerPass, part: int) -> UnreadRows:
        new = source.new[part]
        shape = new.shape[0], new.shape[1], source.step.length, new.shape[3]
        rows: UnreadRows = Tensor._make_wrapper_subclass(
            cls, shape, dtype=new.dtype, device=new.device
        )
        rows.source, rows.part = source, part
        return rows

    def to(self, *arguments: Any, **keywords: Any) -> Tensor:
        """Layers that share keys move them to the device that they are on, which needs no read."""
        new = self.source.new[self.part]
        return self if new.to(*arguments, **keywords) is new else super().to(*arguments, **keywords)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(
            cls, lambda rows: rows.source.dense(rows.part), (arguments, keywords or {})
        )
        return function(*arguments, **keywords)
