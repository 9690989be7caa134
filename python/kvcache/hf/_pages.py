"""A Cache that takes and gives tensors as Transformers shapes them."""

from __future__ import annotations

from torch import Tensor

from kvcache._batch import Batch
from kvcache._cache import Cache, Part
from kvcache._options import DecodeOptions
from kvcache._selection import Positions
from kvcache.hf._coding import ROWS_PER_PAGE, Coding


def _describe(keys: Tensor, values: Tensor) -> str:
    shapes = [f"{rows.shape[1]} heads of {rows.shape[3]}" for rows in (keys, values)]
    return f"keys in {shapes[0]} and values in {shapes[1]} on {keys.device}"


class Pages:
    """Shaped after the first keys and values, which are [batch, heads, tokens, dim] throughout."""

    def __init__(
        self,
        codings: tuple[Coding, Coding],
        layers: int,
        max_tokens: int,
        keys: Tensor,
        values: Tensor,
    ) -> None:
        num_pages = -(-max_tokens // ROWS_PER_PAGE)
        self.cache = Cache(
            codings[0].layout(keys),
            values=codings[1].layout(values),
            layers=layers,
            num_pages=num_pages,
            device=keys.device,
            library="torch",
            max_batch_tokens=num_pages * ROWS_PER_PAGE,
            max_sequence_tokens=num_pages * ROWS_PER_PAGE,
        )
        self._holds = _describe(keys, values)
        self._options = [
            [
                coding.options(layer, rows.shape[3], keys.device)
                for coding, rows in zip(codings, (keys, values), strict=True)
            ]
            for layer in range(layers)
        ]

    def update(
        self, layer: int, batch: Batch, everything: Positions, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Stores a step's rows, and reads `everything` back."""
        if (got := _describe(keys, values)) != self._holds:
            raise ValueError(f"layer {layer}: got {got}, needs {self._holds}")
        (store_keys, read_keys), (store_values, read_values) = self._options[layer]
        self.cache.store_kv(
            layer,
            batch.slots.view(keys.shape[0], keys.shape[2]),
            keys.detach().transpose(1, 2),
            values.detach().transpose(1, 2),
            key_options=store_keys,
            value_options=store_values,
        )

        def read(part: Part, like: Tensor, options: DecodeOptions) -> Tensor:
            out = like.new_empty((*like.shape[:2], everything.positions.shape[1], like.shape[3]))
            self.cache.dequantize(layer, everything, part=part, out=out.transpose(1, 2), **options)
            return out

        return read("keys", keys, read_keys), read("values", values, read_values)
