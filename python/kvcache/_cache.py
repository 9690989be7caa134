from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kvcache import _arrays, _attention, _checks, _core, _launch, _paged
from kvcache._arrays import Array
from kvcache._batch import Batch, Extent
from kvcache._bookkeeping import Bookkeeping, Eviction, Growths, growths_of
from kvcache._calibration import Calibration, calibration_from
from kvcache._coding import Codings, LayerCoding, options_of_each, with_coding
from kvcache._faults import FaultRecord
from kvcache._group import CacheGroup, window_for, window_of, with_exact_groups
from kvcache._layout import PageLayout
from kvcache._options import DecodeOptions, EncodeOptions, LaunchOptions
from kvcache._prefix import KINDS, TIERS, Entry, EntryKind, Tier
from kvcache._selection import Selection

if TYPE_CHECKING:
    from typing_extensions import Unpack

Part = Literal["keys", "values"]

_QUANTIZING = (
    *("scale", "rotation", "channel_offset", "channel_scale"),
    *("ties", "search", "clip_mask", "check_duplicates"),
)


@dataclass(frozen=True)
class Site:
    """A layer of a group, as Model.site_of gives it. A Cache takes one in place of a layer."""

    layer: int
    _: KW_ONLY
    group: int = 0


class _Layer(NamedTuple):
    layout: PageLayout
    pages: Array
    coding: LayerCoding | None


def _place(layer: int | Site, group: int) -> tuple[int, int]:
    _arrays.integer("group", group)
    if not isinstance(layer, Site):
        return _arrays.expect("layer", layer, (int, Integral), "an int or a Site"), group
    if group not in (0, layer.group):
        raise ValueError(f"group: got {group}, needs none or the site's, {layer.group}")
    return _arrays.integer("layer", layer.layer), _arrays.integer("group", layer.group)


def _is_second(name: str, value: str, choices: Sequence[str]) -> bool:
    if _arrays.expect(name, value, (str,), "a str") not in choices:
        raise ValueError(f"{name}: got {value!r}, needs {' or '.join(choices)}")
    return value == choices[1]


def _for_exact_rows(options: Mapping[str, Any]) -> Any:
    """Exact rows take the steps that make a key, and none of those that only quantizing needs."""
    return {name: value for name, value in options.items() if name not in _QUANTIZING}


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


class Cache(Bookkeeping):
    """Owns many layers of pages, and the page tables of the sequences in them.

    Give a layout with `num_pages` and any other fields of a CacheGroup, or a list of
    CacheGroup. `memory` is your own uint8 array of `bytes_needed`, and sets the device. `eviction`,
    `checkpoint_tokens` and `max_events` are PageAllocator's. `calibration`, or its file, gives the
    codings of a cache of one group.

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
        }
        codings = [
            (
                options_of_each("key_coding", group.key_coding),
                options_of_each("value_coding", group.value_coding),
            )
            for group in self.groups
        ]
        self._native = _core.Cache(self.groups, codings, self.device, memory, options)
        self._workspace: Array | None = None
        self._latest: Extent | None = None
        self.faults = FaultRecord._of(self._native.faults(), self.device, self.library)
        whole = self._native.batch(max_batch_sequences, max_batch_tokens)
        self._shared, *self._by_group = (
            {name: self._adopt(array) for name, array in arrays.items()}
            for arrays in (whole["shared"], *whole["groups"])
        )
        keeping = [i for i, one in enumerate(self.groups) if one.keep_first or one.keep_recent]
        self._exact_groups = {index: len(self.groups) + i for i, index in enumerate(keeping)}
        self._all_groups = with_exact_groups(self.groups)
        self._layers = {
            (layer, part, index): self._adopt_layer(own, layer, part == "values", index)
            for index, group in enumerate(self._all_groups)
            for part, own in (("keys", group.keys), ("values", group.values))
            if own is not None
            for layer in range(group.layers)
        }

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

    def exact_group_of(self, group: int = 0) -> int | None:
        """The group that holds this one's exact rows. Such groups are numbered after `groups`."""
        return self._exact_groups.get(_arrays.integer("group", group))

    def reserve(self, batch: Growths, *, by_layer: bool = False) -> Batch:
        """Opens a step that lengthens every sequence, or raises OutOfPagesError.

        Do the step's work on the current stream, and then `commit` or `abort`, all three outside
        graph capture. With `by_layer` you promise `await_layer` before each use of a layer.
        """
        extent = Extent(**self._native.reserve(growths_of(batch), self._stream(), by_layer))
        if self._latest is not None:
            self._latest.outdated = True
        self._latest = extent
        return Batch(self._shared, self._by_group, extent)

    def await_layer(self, layer: int | Site, *, group: int = 0) -> None:
        """Makes the current stream wait until a layer has what the step needs from the host."""
        self._native.await_layer(*_place(layer, group), self._stream())

    def padded_batch(self, sequences: int, tokens: int) -> Batch:
        """The batch arrays at a fixed size, for a graph. Past the latest batch they are padding."""
        max_length = self._native.batch(sequences, tokens)["max_length"]
        extent = Extent(step=0, sequences=sequences, tokens=tokens, max_length=max_length)
        return Batch(self._shared, self._by_group, extent)

    @property
    def fingerprint(self) -> int:
        """Of every group's layouts, layers, ratio, window, codings and exact rows.

        It is equal in every release.
        """
        return self._native.fingerprint()

    def payload_bytes(self, kind: EntryKind = "block") -> int:
        """The size of an entry's pages, or 0 if the model has no entries of the kind."""
        return self._native.payload_bytes(_is_second("kind", kind, KINDS))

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
        host = _is_second("tier", tier, TIERS)
        library = "numpy" if host and self.library == "cupy" else self.library
        return _arrays.adopt(library, self._native.memory(host))

    def pages(self, layer: int | Site, *, part: Part = "keys", group: int = 0) -> Array:
        """A layer's uint8 [num_pages, page_bytes]."""
        return self._layer(layer, part, group).pages

    def planes(self, layer: int | Site, *, part: Part = "keys", group: int = 0) -> dict[str, Array]:
        """A view of each plane of a layer's pages. Planes of one-byte values are uint8."""
        layer, group = _place(layer, group)
        return {
            plane.name: self._adopt(self._native.plane(layer, part == "values", group, plane.name))
            for plane in self._layer(layer, part, group).layout.planes
        }

    def store(
        self,
        layer: int | Site,
        slots: Array | Batch,
        rows: Array,
        *,
        part: Part = "keys",
        group: int = 0,
        **options: Unpack[EncodeOptions],
    ) -> None:
        """kvcache.store on a layer.

        Here and below, faults go to `self.faults` by default. A layer that has a coding uses it,
        and refuses a scale, a rotation or channels.

        slots: a Batch stands for its slots in this group. Where the group keeps exact rows, a store
            writes those too, and takes only a Batch or, unless traced, a view of its slots.
        """
        options.setdefault("faults", self.faults)
        layer, group = _place(layer, group)
        self._layer(layer, part, group)
        for target, own_slots in self._targets(group, slots):
            layout, pages, coding = self._layer(layer, part, target)
            own = with_coding(coding, options) if target == group else _for_exact_rows(options)
            _paged.store(layout, pages, own_slots, rows, **own)

    def store_kv(
        self,
        layer: int | Site,
        slots: Array | Batch,
        keys: Array,
        values: Array,
        *,
        group: int = 0,
        key_options: EncodeOptions | None = None,
        value_options: EncodeOptions | None = None,
        **options: Unpack[LaunchOptions],
    ) -> None:
        """kvcache.store_kv on a layer. `slots` are as in `store`."""
        options.setdefault("faults", self.faults)
        layer, group = _place(layer, group)
        self._layer(layer, "values", group)
        for target, own_slots in self._targets(group, slots):
            if target != group:
                key_options = _for_exact_rows(key_options or {})
                value_options = _for_exact_rows(value_options or {})
                options = _for_exact_rows(options)
            value_layout, value_pages, value_coding = self._layers[layer, "values", target]
            key_layout, key_pages, key_coding = self._layers[layer, "keys", target]
            _paged.store_kv(
                key_layout,
                key_pages,
                value_pages,
                own_slots,
                keys,
                values,
                value_layout=value_layout,
                key_options=with_coding(key_coding, key_options),
                value_options=with_coding(value_coding, value_options),
                **options,
            )

    def gather(
        self,
        layer: int | Site,
        slots: Selection,
        *,
        part: Part = "keys",
        group: int = 0,
        out: Mapping[str, Array] | None = None,
        **options: Unpack[LaunchOptions],
    ) -> dict[str, Array]:
        """kvcache.gather on a layer."""
        options.setdefault("faults", self.faults)
        layout, pages, _ = self._layer(layer, part, group)
        return _paged.gather(layout, pages, slots, out=out, **options)

    def dequantize(
        self,
        layer: int | Site,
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
        layout, pages, coding = self._layer(layer, part, group)
        coded = with_coding(coding, options)
        return _paged.dequantize(layout, pages, slots, out=out, dtype=dtype, **coded)

    def attend(
        self,
        layer: int | Site,
        batch: Batch,
        query: Array,
        softmax_scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sink_logits: Array | None = None,
        out: Array | None = None,
        lse: Array | None = None,
        *,
        group: int = 0,
        tree_mask: Array | None = None,
        workspace: Array | None = None,
        max_splits: int = 0,
        **options: Unpack[LaunchOptions],
    ) -> Array:
        """kvcache.attend for the batch's new tokens, which the layer has already stored.

        query: [tokens, query_heads, dim]. The result has its dtype.
        window: the query at position p sees the keys in (p - window, p]. It is the group's by
            default, and at most that.
        workspace: `attention_workspace()` by default. A traced graph has its own.
        """
        options.setdefault("faults", self.faults)
        sources = self._sources(*_place(layer, group), batch, window)
        if workspace is None and self.device != "cpu" and not _launch.is_tracing():
            workspace = self.attention_workspace()
        return _attention.attend(
            sources,
            query,
            offsets=batch.offsets,
            softmax_scale=softmax_scale,
            softcap=softcap,
            sink_logits=sink_logits,
            tree_mask=tree_mask,
            out=out,
            lse=lse,
            workspace=workspace,
            max_splits=max_splits,
            **options,
        )

    def attention_workspace(self) -> Array:
        """What `attend` uses by default, so such calls must be ordered, as on one stream.

        It is allocated at its first use, even during a capture, and never moves.
        """
        if self._workspace is None:
            self._workspace = self._adopt(self._native.attention_workspace())
        return self._workspace

    def _own(self, batch: Batch) -> Batch:
        if _arrays.expect("batch", batch, (Batch,), "a Batch")._whole is not self._shared:
            raise ValueError("batch: got another cache's, needs one of this cache")
        return batch

    def _targets(self, group: int, slots: Array | Batch) -> list[tuple[int, Array]]:
        """The groups that a store writes, each with its slots."""
        exact = self._exact_groups.get(group)
        if isinstance(slots, Batch):
            groups = [group] if exact is None else [group, exact]
            return [(one, self._own(slots).groups[one].slots) for one in groups]
        if exact is None:
            return [(group, slots)]
        if _launch.is_tracing():
            raise ValueError(
                f"slots: got an array while tracing, but group {group} keeps exact rows; "
                "needs the Batch"
            )
        return [(group, slots), (exact, self._adopt(self._native.exact_slots(group, slots)))]

    def _sources(
        self, layer: int, group: int, batch: Batch, window: int | None
    ) -> list[_attention.AttentionSource]:
        """Those of Cache::Attend, made here so that a tracer can follow."""
        for name, part in ("key_coding", "keys"), ("value_coding", "values"):
            layout, _, coding = self._layer(layer, part, group)
            if coding is None and layout.format.endswith("_static"):
                raise ValueError(
                    f"{name}: got none for layer {layer}, "
                    f"but {layout.format} needs one with a scale"
                )
        self._own(batch)
        spec = self._all_groups[group]
        kept = window_of(spec)
        window = window_for(spec, group, window)

        def source(index: int, **ends: Any) -> _attention.AttentionSource:
            keys, values = self._layers[layer, "keys", index], self._layers[layer, "values", index]
            return _attention.AttentionSource(
                keys.layout,
                keys.pages,
                values.pages,
                batch.groups[index].page_table,
                batch.lengths,
                value_layout=values.layout,
                key_coding=keys.coding,
                value_coding=values.coding,
                window=window,
                keep_first=0 if kept is None else kept.keep_first,
                **ends,
            )

        exact = self._exact_groups.get(group)
        if exact is None:
            return [source(group)]
        return [
            source(exact, only_first=spec.keep_first, only_recent=spec.keep_recent),
            source(group, skip_first=spec.keep_first, skip_recent=spec.keep_recent),
        ]

    def _adopt_layer(self, layout: PageLayout, layer: int, values: bool, group: int) -> _Layer:
        coding = {
            name: self._adopt(field) if isinstance(field, dict) else field
            for name, field in self._native.coding(layer, values, group).items()
        }
        pages = self._adopt(self._native.pages(layer, values, group))
        return _Layer(layout, pages, LayerCoding(**coding) if coding else None)

    def _layer(self, layer: int | Site, part: str, group: int) -> _Layer:
        layer, group = _place(layer, group)
        _is_second("part", part, ("keys", "values"))
        if (layer, part, group) not in self._layers:
            raise ValueError(
                f"layer: got {part} of layer {layer} in group {group}, which {self} lacks"
            )
        return self._layers[layer, part, group]

    def _stream(self) -> int:
        return _arrays.current_stream(self.library, self.device)

    def _adopt(self, exported: Mapping[str, Any]) -> Array:
        return _arrays.adopt(self.library, exported)

    def __repr__(self) -> str:
        groups = "; ".join(
            f"{group.layers} layers of {group.keys.format}"
            f"{'' if group.values is None else ' and ' + group.values.format}, "
            f"{self.free_pages(index)} of {group.num_pages} pages free"
            for index, group in enumerate(self.groups)
        )
        return f"<Cache on {self.device}: {groups}>"
