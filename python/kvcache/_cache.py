from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kvcache import _arrays, _core, _paged
from kvcache._arrays import Array
from kvcache._faults import FaultRecord
from kvcache._layout import PageLayout
from kvcache._options import DecodeOptions, EncodeOptions, LaunchOptions
from kvcache._selection import Selection

if TYPE_CHECKING:
    from typing_extensions import Unpack

Part = Literal["keys", "values"]


class CacheGroup(NamedTuple):
    """Layers that share a layout and a page table. Give `values` if a layer has K and V."""

    keys: PageLayout
    values: PageLayout | None = None
    layers: int = 1
    num_pages: int = 0


@dataclass(frozen=True, eq=False)
class Batch:
    """What kernels need for a step. The next `reserve` overwrites these arrays, in stream order.

    lengths: int32 [sequences], new tokens included.
    groups: for each group, its slots and its page table.
    """

    lengths: Array
    groups: tuple[tuple[Array, Array], ...]

    @property
    def slots(self) -> Array:
        """The first group's: int64 [tokens], sequence by sequence."""
        return self.groups[0][0]

    @property
    def page_table(self) -> Array:
        """The first group's: int32 [sequences, pages], padded with -1."""
        return self.groups[0][1]


class Cache:
    """Owns many layers of pages, and the page tables of the sequences in them.

    Give a layout with `num_pages` (and `values` and `layers`), or a list of CacheGroup. `memory` is
    your own uint8 array of `bytes_needed`, and sets the device.

    Its arrays are those of `library`: "torch", "cupy" or "numpy". The default is that of `memory`;
    else NumPy for "cpu", and PyTorch for a torch.device or a GPU, unless only CuPy is imported.
    Each array keeps the cache's memory alive. Messages go to the "kvcache" logger.
    """

    def __init__(
        self,
        layout: PageLayout | Sequence[CacheGroup],
        *,
        num_pages: int = 0,
        values: PageLayout | None = None,
        layers: int = 1,
        device: Any = None,
        library: str | None = None,
        memory: Array | None = None,
        max_batch_sequences: int = 256,
        max_batch_tokens: int = 65536,
        max_sequence_tokens: int = 131072,
    ) -> None:
        if isinstance(layout, PageLayout):
            layout = [CacheGroup(layout, values, layers, num_pages)]
        elif (
            values is not None
            or _arrays.integer("layers", layers) != 1
            or _arrays.integer("num_pages", num_pages) != 0
        ):
            raise TypeError(
                "values, layers and num_pages go with a PageLayout, or in each CacheGroup"
            )
        _arrays.expect("layout", layout, (list, tuple), "a PageLayout or a list of CacheGroup")
        if device is None:
            device = "cpu" if memory is None else _core.device_of(memory)
        self.device, self.library = _arrays.place(device, library or _arrays.library_of(memory))
        limits = (max_batch_sequences, max_batch_tokens, max_sequence_tokens)
        self._native = _core.Cache(list(layout), self.device, memory, *limits)
        self.groups = tuple(CacheGroup(*group) for group in layout)
        self.faults = FaultRecord._of(self._native.faults(), self.device, self.library)
        self._batch = self.padded_batch(max_batch_sequences, max_batch_tokens)
        self._layers = {
            (layer, part, index): (
                own,
                self._adopt(self._native.pages(layer, part == "values", index)),
            )
            for index, group in enumerate(self.groups)
            for part, own in (("keys", group.keys), ("values", group.values))
            if own is not None
            for layer in range(group.layers)
        }

    @staticmethod
    def bytes_needed(groups: Sequence[CacheGroup]) -> int:
        """For the pages: exactly layers x num_pages x page_bytes, over parts and groups."""
        return _core.bytes_needed(groups)

    def add_sequence(self) -> int:
        """A handle to an empty sequence. It is never valid again after `release`."""
        return self._native.add_sequence()

    def reserve(self, batch: Mapping[int, int] | Sequence[tuple[int, int]]) -> Batch:
        """Lengthens each sequence by its tokens, or raises OutOfPagesError and changes nothing.

        New pages are cleared on the current stream. Call it outside graph capture.
        """
        _arrays.expect("batch", batch, (Mapping, list, tuple), "a dict or a list of pairs")
        growths = list(batch.items() if isinstance(batch, Mapping) else batch)
        tokens = self._native.reserve(growths, _arrays.current_stream(self.library, self.device))
        count = len(growths)
        groups = tuple((slots[:tokens], table[:count]) for slots, table in self._batch.groups)
        return Batch(self._batch.lengths[:count], groups)

    def release(self, sequence: int) -> None:
        """Frees a sequence's pages."""
        self._native.release(sequence)

    def padded_batch(self, sequences: int, tokens: int) -> Batch:
        """The batch arrays at a fixed size, for a graph. Past the latest batch they are padding."""
        lengths, groups = self._native.batch(sequences, tokens)
        adopted = tuple((self._adopt(slots), self._adopt(table)) for slots, table in groups)
        return Batch(self._adopt(lengths), adopted)

    def length(self, sequence: int) -> int:
        """In tokens."""
        return self._native.length(sequence)

    def page_table(self, sequence: int, group: int = 0) -> list[int]:
        """A sequence's page ids."""
        return self._native.page_table(sequence, group)

    def free_pages(self, group: int = 0) -> int:
        """How many pages no sequence has."""
        return self._native.free_pages(group)

    def pages(self, layer: int, *, part: Part = "keys", group: int = 0) -> Array:
        """A layer's uint8 [num_pages, page_bytes]."""
        return self._layer(layer, part, group)[1]

    def planes(self, layer: int, *, part: Part = "keys", group: int = 0) -> dict[str, Array]:
        """A view of each plane of a layer's pages. Planes of one-byte values are uint8."""
        return {
            plane.name: self._adopt(self._native.plane(layer, part == "values", group, plane.name))
            for plane in self._layer(layer, part, group)[0].planes
        }

    def store(
        self,
        layer: int,
        slots: Array,
        rows: Array,
        *,
        part: Part = "keys",
        group: int = 0,
        **options: Unpack[EncodeOptions],
    ) -> None:
        """kvcache.store on a layer. Here and below, faults go to `self.faults` by default."""
        options.setdefault("faults", self.faults)
        _paged.store(*self._layer(layer, part, group), slots, rows, **options)

    def store_kv(
        self,
        layer: int,
        slots: Array,
        keys: Array,
        values: Array,
        *,
        group: int = 0,
        key_options: EncodeOptions | None = None,
        value_options: EncodeOptions | None = None,
        **options: Unpack[LaunchOptions],
    ) -> None:
        """kvcache.store_kv on a layer."""
        options.setdefault("faults", self.faults)
        value_layout, value_pages = self._layer(layer, "values", group)
        _paged.store_kv(
            *self._layer(layer, "keys", group),
            value_pages,
            slots,
            keys,
            values,
            value_layout=value_layout,
            key_options=key_options,
            value_options=value_options,
            **options,
        )

    def gather(
        self,
        layer: int,
        slots: Selection,
        *,
        part: Part = "keys",
        group: int = 0,
        out: Mapping[str, Array] | None = None,
        **options: Unpack[LaunchOptions],
    ) -> dict[str, Array]:
        """kvcache.gather on a layer."""
        options.setdefault("faults", self.faults)
        return _paged.gather(*self._layer(layer, part, group), slots, out=out, **options)

    def dequantize(
        self,
        layer: int,
        slots: Selection,
        *,
        part: Part = "keys",
        group: int = 0,
        out: Array | None = None,
        dtype: Any = None,
        **options: Unpack[DecodeOptions],
    ) -> Array:
        """kvcache.dequantize on a layer."""
        options.setdefault("faults", self.faults)
        layout, pages = self._layer(layer, part, group)
        return _paged.dequantize(layout, pages, slots, out=out, dtype=dtype, **options)

    def _layer(self, layer: int, part: str, group: int) -> tuple[PageLayout, Array]:
        if (layer, part, group) not in self._layers:
            raise ValueError(
                f"layer: got {part} of layer {layer} in group {group}, which {self} lacks"
            )
        return self._layers[layer, part, group]

    def _adopt(self, exported: tuple[Any, str]) -> Array:
        return _arrays.adopt(self.library, exported)

    def __repr__(self) -> str:
        groups = "; ".join(
            f"{group.layers} layers of {group.keys.format}"
            f"{'' if group.values is None else ' and ' + group.values.format}, "
            f"{self.free_pages(index)} of {group.num_pages} pages free"
            for index, group in enumerate(self.groups)
        )
        return f"<Cache on {self.device}: {groups}>"
