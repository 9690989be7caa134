"""The cache that owns its pages, page tables and prefixes."""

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
    """A KV cache that owns many layers of pages, their page tables and a prefix cache.

    Add each request with `add_sequence`. For each step, call `reserve`, then `store_kv` and
    `attend` for every layer, and then `commit`. End a request with `release`.

    One thread at a time may change the cache, and any thread may launch kernels on its layers. A
    call that raises has changed nothing, and a sequence id that was released or never added raises
    `ValueError`. Each array that the cache returns keeps the cache's memory alive. Log messages go
    to the "kvcache" logger.

    A cache of one group takes a `PageLayout` and that group's fields as keywords. With a list of
    groups, those keywords raise `TypeError`.

    Args:
        layout: The layout of the keys, or a list of up to 16 `CacheGroup`.
        num_pages: The number of pages that each layer has on the device.
        values: The layout of the values. Leave it out if a layer has one kind of row, as in MLA.
        layers: The number of layers.
        host_pages: The number of pages in the host tier, which holds evicted prefixes and suspended
            sequences.
        key_coding: The keys' `LayerCoding` for all layers, or a list with one for each layer.
        value_coding: The values' `LayerCoding`, in the same forms.
        device: "cpu", "cuda", "cuda:N" or a `torch.device`. The default is the device of `memory`,
            or else the CPU.
        library: "torch", "cupy" or "numpy", whose arrays the cache returns and whose current stream
            it uses. The default is the library of `memory`. With no `memory` it is NumPy for "cpu",
            and otherwise PyTorch, unless the device is a GPU and only CuPy is imported.
        memory: Your own contiguous uint8 array for the pages, of at least `bytes_needed` and
            aligned to 16 bytes. By default the cache allocates its own.
        max_batch_sequences: The most sequences in a step.
        max_batch_tokens: The most new tokens in a step.
        max_sequence_tokens: The greatest length of a sequence.
        eviction: The policy for cached blocks, "adaptive" or "lru". See `PageAllocator`.
        checkpoint_tokens: A growing sequence with a window, exact rows or a recurrent state leaves
            one checkpoint in each run of this many tokens.
        max_events: How many events may wait for `take_events`. With 0, none is recorded.
        keep_first: How many of a sequence's first rows have an exact copy. See `CacheGroup`.
        keep_recent: How many of a sequence's latest rows have an exact copy.
        keep_format: The format of the exact copy.
        keep_pages: The number of the exact copy's pages. With 0, the cache chooses.
        calibration: A `Calibration` or the path of its file, in place of `key_coding` and
            `value_coding`. With several groups, call `Calibration.apply` on each instead.
        detailed_events: Whether events carry token ids and the adapter, and report when the whole
            cache was cleared. An `EventPublisher` needs this.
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
        """The tuple of `CacheGroup`, calibrated if asked, without the groups of exact rows."""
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
        """The `FaultRecord` to which the cache's kernel calls report by default."""
        whole = self._native.batch(max_batch_sequences, max_batch_tokens)
        self._shared, *self._by_group = (
            {name: self._adopt(array) for name, array in arrays.items()}
            for arrays in (whole["shared"], *whole["groups"])
        )
        self._adopt_layers()

    @staticmethod
    def bytes_needed(groups: Sequence[CacheGroup]) -> int:
        """Returns the device memory that the pages of these groups take, in bytes.

        It is exactly `layers * num_pages * page_bytes`, summed over keys, values and groups,
        including the groups of exact rows. The batch arrays and attention's workspace are extra.
        """
        return _core.bytes_needed(_checks.tuple_of("groups", groups, CacheGroup))

    def take_over(self, other: Cache) -> None:
        """Moves all the sequences, cached prefixes and pages of a smaller cache into this one.

        This is how a cache grows. Sequence ids and page ids carry over, and the call waits for the
        copy. `other` serves no step afterwards, so make its graphs and store tiers anew.

        Raises:
            ValueError: Unless this cache has never been used, and `other` has no open step, the
                same device and `fingerprint`, and no more pages.
        """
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
        """Opens a step, which lengthens every sequence of the batch in every group, or none.

        It enqueues, on the current stream, the batch's arrays, the clearing of new pages and the
        copying of shared ones. Do the step's work on that stream, and then `commit` or `abort`.
        Call all three outside graph capture. Up to 8 steps may be open. A sequence may be in
        several, but not in one that follows an open step with its drafts.

        Args:
            batch: The new tokens of each sequence, as `{sequence: tokens}` or
                `{sequence: (tokens, drafts)}`, or as a list of `(sequence, tokens)` or
                `(sequence, tokens, drafts)`. With `tokens`, it is just a list or CPU array of
                sequences.
            by_layer: Whether the step starts before its pages have arrived from the host tier. You
                must then call `await_layer` before each use of a layer.
            tokens: The number of new tokens, as one int for all or one for each sequence.
            drafts: How many of the last of `tokens` are drafts, in the same form.
            parents: For drafts that branch, each draft's parent, in the batch's order. A parent is
                an index among its sequence's new tokens, or -1 for the token before the step.

        Returns:
            The step's `Batch`, whose arrays overwrite those of the previous one.

        Raises:
            OutOfPagesError: If any group has too few free pages.
            ValueError: If the batch is past one of the cache's limits, if a sequence is unknown,
                suspended, repeated or has drafts in an open step, or if 8 steps are open.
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
        """Makes the current stream wait until a layer's pages have arrived from the host tier.

        Call it before each use of a layer in a step that was reserved with `by_layer`. A CUDA graph
        cannot capture the wait.
        """
        self._native.await_layer(*place_of(layer, group), self._stream())

    def padded_batch(self, sequences: int, tokens: int, *, trees: bool = False) -> Batch:
        """Returns the batch arrays at a fixed size, to capture in a CUDA graph.

        The arrays keep their addresses, and each `reserve` fills them, so one graph serves every
        step that fits. Whatever lies past the latest batch is padding.

        Args:
            sequences: The number of sequences, up to `max_batch_sequences`.
            tokens: The number of new tokens, up to `max_batch_tokens`.
            trees: Whether `attend` reads `Batch.tree_mask`. A graph needs this to serve trees of
                drafts, and then serves chains too.
        """
        extent = Extent(**self._native.padded_extent(sequences, tokens, trees))
        return Batch(self._shared, self._by_group, extent)

    @property
    def fingerprint(self) -> int:
        """A 64-bit hash of what gives the pages' bytes their meaning.

        It covers every group's layouts, layers, ratio, window, state, codings and exact rows. It is
        the same on every machine and in every release.
        """
        return self._native.fingerprint()

    def payload_bytes(self, kind: EntryKind = "block") -> int:
        """Returns the size of one entry's pages, or 0 if the cache has no entries of that kind.

        `kind` is "block" or "checkpoint".
        """
        return self._native.payload_bytes(is_second("kind", kind, KINDS))

    def export_payloads(self, entries: Sequence[Entry], out: Array) -> None:
        """Enqueues copying the entries' pages, as stored, on the current stream.

        A payload has no header or checksum. `kvcache.stores.export_records` adds both.

        Args:
            entries: The blocks and checkpoints to copy.
            out: uint8 `[entries, at least payload_bytes]`, on the cache's device or in pinned host
                memory. Its address and row stride are multiples of 16.

        Raises:
            ValueError: If an entry is not on the device.
        """
        self._native.export_payloads(entries, out, self._stream())

    def import_payloads(self, entries: Sequence[Entry], payloads: Array) -> None:
        """Adds exported entries to the prefix cache, and enqueues the copy on the current stream.

        Args:
            entries: The blocks and checkpoints, each after those of its prefix. Any that the device
                already has is skipped.
            payloads: A row for each entry, as `export_payloads` wrote it in a cache with the same
                `fingerprint`. The contents are not checked.

        Raises:
            OutOfPagesError: If the entries do not all fit. None is then added.
        """
        self._native.import_payloads(entries, payloads, self._stream())

    def memory(self, tier: Tier = "device") -> Array:
        """Returns all of a tier's pages as one uint8 array, to register with an RDMA transport.

        `tier` is "device" or "host". A CuPy cache returns its host tier as a NumPy array.
        """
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
