from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from kvcache import _arrays, _checks, _core
from kvcache._arrays import Array
from kvcache._batch import Batch, Extent
from kvcache._bookkeeping import Bookkeeping, Eviction
from kvcache._calibration import Calibration, calibration_from
from kvcache._coding import Codings, options_of_each
from kvcache._faults import FaultRecord
from kvcache._group import CacheGroup
from kvcache._growths import Growths, growths_of, parents_of
from kvcache._integers import Integers
from kvcache._layers import Layers, Site, is_second, place_of
from kvcache._layout import PageLayout
from kvcache._prefix import KINDS, TIERS, Entry, EntryKind, Tier


def _calibrated(
    groups: tuple[CacheGroup, ...], calibration: Calibration | str | os.PathLike[str]
) -> tuple[CacheGroup, ...]:
    if len(groups) != 1:
        raise ValueError(
            f"calibration: got one for {len(groups)} groups, needs Calibration.apply on each, "
            "with its layers"
        )
    if groups[0].key_coding is not None or groups[0].value_coding is not None:
        raise ValueError("calibration: got one beside a key_coding or value_coding, needs either")
    return (calibration_from(calibration).apply(groups[0]),)


class Cache(Bookkeeping, Layers):
    """Owns many layers of pages, and the page tables of the sequences in them.

    Give a layout with `num_pages` and any other fields of a CacheGroup, or a list of
    CacheGroup. `memory` is your own uint8 array of `bytes_needed`, and sets the device. `eviction`,
    `checkpoint_tokens`, `max_events` and `detailed_events` are PageAllocator's. `calibration`, or
    its file, gives the codings of a cache of one group.

    Its arrays are those of `library`: "torch", "cupy" or "numpy". The default is that of `memory`;
    else NumPy for "cpu", and PyTorch for a torch.device or a GPU, unless only CuPy is imported.
    Each array keeps the cache's memory alive. Messages go to the "kvcache" logger.
    """

    _native: _core.Cache

    def __init__(
        self,
        layout: PageLayout | Sequence[CacheGroup],
        /,
        *,
        num_pages: int = 0,
        values: PageLayout | None = None,
        layers: int = 1,
        host_pages: int = 0,
        key_coding: Codings = None,
        value_coding: Codings = None,
        device: Any = None,
        library: str | None = None,
        memory: Array | None = None,
        max_batch_sequences: int = 256,
        max_batch_tokens: int = 65536,
        max_sequence_tokens: int = 131072,
        eviction: Eviction = "adaptive",
        checkpoint_tokens: int = 8192,
        max_events: int = 0,
        keep_first: int = 0,
        keep_recent: int = 0,
        keep_format: str = "bf16",
        keep_pages: int = 0,
        calibration: Calibration | str | os.PathLike[str] | None = None,
        detailed_events: bool = False,
    ) -> None:
        if isinstance(layout, PageLayout):
            layout = [
                CacheGroup(
                    layout,
                    values=values,
                    layers=layers,
                    num_pages=num_pages,
                    host_pages=host_pages,
                    key_coding=key_coding,
                    value_coding=value_coding,
                    keep_first=keep_first,
                    keep_recent=keep_recent,
                    keep_format=keep_format,
                    keep_pages=keep_pages,
                )
            ]
        elif (keep_first, keep_recent, keep_format, keep_pages) != (0, 0, "bf16", 0):
            raise TypeError(
                "keep_first, keep_recent, keep_format, keep_pages: got one beside a list of "
                "groups, needs them in each CacheGroup"
            )
        elif (
            values is not None
            or _arrays.integer("layers", layers) != 1
            or _arrays.integer("num_pages", num_pages) != 0
            or _arrays.integer("host_pages", host_pages) != 0
        ):
            raise TypeError(
                "values, layers, num_pages, host_pages: got one beside a list of groups, "
                "needs them in each CacheGroup"
            )
        elif key_coding is not None or value_coding is not None:
            raise TypeError(
                "key_coding, value_coding: got one beside a list of groups, "
                "needs them in each CacheGroup"
            )
        _arrays.expect("layout", layout, (list, tuple), "a PageLayout or a list of CacheGroup")
        self.groups = _checks.tuple_of("groups", layout, CacheGroup)
        if calibration is not None:
            self.groups = _calibrated(self.groups, calibration)
        if device is None:
            device = "cpu" if memory is None else _core.device_of(memory)
        self.device, self.library = _arrays.place(
            device, _arrays.library_of(memory) if library is None else library
        )
        options = {
            "max_batch_sequences": max_batch_sequences,
            "max_batch_tokens": max_batch_tokens,
            "max_sequence_tokens": max_sequence_tokens,
            "eviction": eviction,
            "checkpoint_tokens": checkpoint_tokens,
            "max_events": max_events,
            "detailed_events": detailed_events,
        }
        codings = [
            (
                options_of_each("key_coding", group.key_coding),
                options_of_each("value_coding", group.value_coding),
            )
            for group in self.groups
        ]
        self._native = _core.Cache(self.groups, codings, self.device, memory, options)
        self._latest: Extent | None = None
        self.faults = FaultRecord._of(self._native.faults(), self.device, self.library)
        whole = self._native.batch(max_batch_sequences, max_batch_tokens)
        self._shared, *self._by_group = (
            {name: self._adopt(array) for name, array in arrays.items()}
            for arrays in (whole["shared"], *whole["groups"])
        )
        self._adopt_layers()

    @staticmethod
    def bytes_needed(groups: Sequence[CacheGroup]) -> int:
        """For the pages: exactly layers x num_pages x page_bytes, over parts and groups."""
        return _core.bytes_needed(_checks.tuple_of("groups", groups, CacheGroup))

    def take_over(self, other: Cache) -> None:
        """Takes all the sequences, prefixes and pages of a cache with no more pages, under the same
        ids, and waits for the copy. This one must be unused. `other` needs the same device and
        fingerprint and no open step, and serves no step afterwards."""
        self._native.take_over(_arrays.expect("other", other, (Cache,), "a Cache")._native)
        if other._latest is not None:
            other._latest.outdated = True

    def reserve(
        self,
        batch: Growths | Integers,
        *,
        by_layer: bool = False,
        tokens: Integers | None = None,
        drafts: Integers | None = None,
        parents: Integers | None = None,
    ) -> Batch:
        """Opens a step that lengthens every sequence, or raises OutOfPagesError.

        Do the step's work on the current stream, and then `commit` or `abort`, all three outside
        graph capture. With `by_layer` you promise `await_layer` before each use of a layer.

        batch: {sequence: tokens} or {sequence: (tokens, drafts)}, or a list of such tuples.
        tokens, drafts: an int, or one for each sequence. `batch` is then just the sequences.
        parents: for drafts that branch. For each draft of the batch in order, the index among its
            sequence's new tokens of the one that it follows, or -1 for the token before the step.
        """
        growths = growths_of(batch, tokens, drafts)
        extent = Extent(
            **self._native.reserve(growths, parents_of(parents), self._stream(), by_layer)
        )
        if self._latest is not None:
            self._latest.outdated = True
        self._latest = extent
        return Batch(self._shared, self._by_group, extent)

    def await_layer(self, layer: int | Site, *, group: int = 0) -> None:
        """Makes the current stream wait until a layer has what the step needs from the host."""
        self._native.await_layer(*place_of(layer, group), self._stream())

    def padded_batch(self, sequences: int, tokens: int, *, trees: bool = False) -> Batch:
        """The batch arrays at a fixed size, for a graph. Past the latest batch they are padding.

        A graph that is to serve trees of drafts, and chains too, needs `trees`.
        """
        extent = Extent(**self._native.padded_extent(sequences, tokens, trees))
        return Batch(self._shared, self._by_group, extent)

    @property
    def fingerprint(self) -> int:
        """Of every group's layouts, layers, ratio, window, state, codings and exact rows.

        It is equal in every release.
        """
        return self._native.fingerprint()

    def payload_bytes(self, kind: EntryKind = "block") -> int:
        """The size of an entry's pages, or 0 if the model has no entries of the kind."""
        return self._native.payload_bytes(is_second("kind", kind, KINDS))

    def export_payloads(self, entries: Sequence[Entry], out: Array) -> None:
        """Copies entries' pages, as stored, on the current stream.

        out: uint8 [entries, at least payload_bytes], on the cache's device or pinned.
        """
        self._native.export_payloads(entries, out, self._stream())

    def import_payloads(self, entries: Sequence[Entry], payloads: Array) -> None:
        """Adds exported entries to the prefix cache, or raises OutOfPagesError. Prefixes first."""
        self._native.import_payloads(entries, payloads, self._stream())

    def memory(self, tier: Tier = "device") -> Array:
        """All of a tier's pages as one uint8 array, to register with a transport."""
        host = is_second("tier", tier, TIERS)
        library = "numpy" if host and self.library == "cupy" else self.library
        return _arrays.adopt(library, self._native.memory(host))

    def _stream(self) -> int:
        return _arrays.current_stream(self.library, self.device)

    def __repr__(self) -> str:
        groups = "; ".join(
            f"{group.layers} layers of {'state' if group.state else group.keys.format}"
            f"{'' if group.values is None else ' and ' + group.values.format}, "
            f"{self.free_pages(index)} of {group.num_pages} pages free"
            for index, group in enumerate(self.groups)
        )
        return f"<Cache on {self.device}: {groups}>"
