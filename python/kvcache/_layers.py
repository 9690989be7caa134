"""The part of a Cache that launches kernels on one layer's pages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kvcache import _arrays, _attention, _checks, _core, _launch, _paged
from kvcache._arrays import Array
from kvcache._batch import Batch
from kvcache._coding import LayerCoding, with_coding
from kvcache._faults import FaultRecord
from kvcache._group import CacheGroup, window_for, window_of, with_exact_groups
from kvcache._layout import PageLayout
from kvcache._options import DecodeOptions, EncodeOptions, LaunchOptions
from kvcache._selection import Selection

if TYPE_CHECKING:
    from typing_extensions import Unpack

Part = Literal["keys", "values"]
"""Which of a layer's two sets of pages a call works on."""

_QUANTIZING = (
    *("scale", "rotation", "channel_offset", "channel_scale"),
    *("ties", "search", "clip_mask", "check_duplicates"),
)


@dataclass(frozen=True)
class Site:
    """A layer's place in a `Cache`, as `Model.site_of` returns it.

    Every method of a cache that takes `layer` and `group` takes a site in place of both.
    """

    layer: int
    """The layer's index within its group, which need not be its index in the model."""
    _: KW_ONLY
    group: int = 0
    """The group's index in the cache."""


@dataclass(frozen=True, eq=False)
class CacheSource:
    """One layer of a cache, as a source for `Cache.attend_sources`."""

    site: int | Site
    """The layer, as a `Site` or as an index in group 0."""
    _: KW_ONLY
    slots: Array | None = None
    """For sparse attention, the `[tokens, k]` slots that each query sees, as from `top_slots`.

    A negative slot is padding.
    """
    window: int | None = None
    """The size of a sliding window. The group's own is the default, and the most allowed."""
    value_dim: int | None = None
    """If the keys are also the values, how many of a key's first channels are its value.

    The default is all of them.
    """


class _Layer(NamedTuple):
    layout: PageLayout
    pages: Array
    coding: LayerCoding | None


def place_of(layer: int | Site, group: int) -> tuple[int, int]:
    _arrays.integer("group", group)
    if not isinstance(layer, Site):
        return _arrays.expect("layer", layer, (int, Integral), "an int or a Site"), group
    if group not in (0, layer.group):
        raise ValueError(f"group: got {group}, needs none or the site's, {layer.group}")
    return _arrays.integer("layer", layer.layer), _arrays.integer("group", layer.group)


def is_second(name: str, value: str, choices: Sequence[str]) -> bool:
    if _arrays.expect(name, value, (str,), "a str") not in choices:
        raise ValueError(f"{name}: got {value!r}, needs {' or '.join(choices)}")
    return value == choices[1]


def _for_exact_rows(options: Mapping[str, Any]) -> Any:
    """Keeps the options that exact rows also need, such as RMSNorm and RoPE.

    The options that only serve quantization are dropped.
    """
    return {name: value for name, value in options.items() if name not in _QUANTIZING}


class Layers:
    """The base of Cache for kernel calls. Cache sets these attributes and calls `_adopt_layers`."""

    groups: tuple[CacheGroup, ...]
    device: str
    """The full name of the device that has the pages.

    It is "cpu" or "cuda:N".
    """
    library: str
    """The library whose arrays the cache returns, which is "torch", "cupy" or "numpy"."""
    faults: FaultRecord
    _native: _core.Cache
    _shared: dict[str, Array]

    def _adopt_layers(self) -> None:
        self._workspace: Array | None = None
        keeping = [i for i, one in enumerate(self.groups) if one.keep_first or one.keep_recent]
        self._exact_groups = {index: len(self.groups) + i for i, index in enumerate(keeping)}
        self._all_groups = with_exact_groups(self.groups)
        self._layers = {
            (layer, part, index): self._adopt_layer(own, layer, part == "values", index)
            for index, group in enumerate(self._all_groups)
            for part, own in (("keys", group.keys), ("values", group.values))
            if own is not None and not group.state
            for layer in range(group.layers)
        }
        self._states = {
            (layer, index): tuple(
                self._adopt({**self._native.state(layer, index, place), "dtype": tensor.dtype})
                for place, tensor in enumerate(group.state)
            )
            for index, group in enumerate(self.groups)
            if group.state
            for layer in range(group.layers)
        }

    def state(self, layer: int | Site, *, group: int = 0) -> tuple[Array, ...]:
        """Returns views of a recurrent layer's tensors, each `[num_pages, *shape]`.

        Your kernels read them at `BatchGroup.read_slots`, and write them at
        `BatchGroup.write_slots`.

        Raises:
            ValueError: If the layer is not in a recurrent group.
        """
        layer, group = place_of(layer, group)
        if (layer, group) not in self._states:
            raise ValueError(
                f"layer: got layer {layer} in group {group}, needs a recurrent one of {self}"
            )
        return self._states[layer, group]

    def exact_group_of(self, group: int = 0) -> int | None:
        """Returns the index of the group that holds `group`'s exact rows, or None if it has none.

        Such groups are numbered after those of `groups`.
        """
        return self._exact_groups.get(_arrays.integer("group", group))

    def pages(self, layer: int | Site, *, part: Part = "keys", group: int = 0) -> Array:
        """Returns a view of a layer's key or value pages, as uint8 `[num_pages, page_bytes]`."""
        return self._layer(layer, part, group).pages

    def planes(self, layer: int | Site, *, part: Part = "keys", group: int = 0) -> dict[str, Array]:
        """Returns a view of each plane of a layer's key or value pages, by the plane's name.

        A view is `[num_pages, *plane.shape]`. Planes of one-byte values are uint8.
        """
        layer, group = place_of(layer, group)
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
        """Quantizes rows into a layer's key or value pages, as `kvcache.store` does.

        If the group keeps exact rows, the store writes that copy too.

        Args:
            layer: The layer's index in `group`, or a `Site`.
            slots: Each token's slot, or a `Batch` to stand for its slots in this group. A group
                with exact rows takes only the batch or, when nothing is tracing, a view of its
                slots.
            rows: Floats of `[*slots.shape, heads, dim]`. With one head, that axis may be left out.
            part: "keys" or "values".
            group: The group's index.
            **options: The keys of `EncodeOptions`. `faults` is `Cache.faults` by default.

        Raises:
            ValueError: If the cache has no such layer, or the layer has a `LayerCoding` and the
                options bring a scale, a rotation or channel tables.
        """
        options.setdefault("faults", self.faults)
        layer, group = place_of(layer, group)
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
        """Quantizes keys and values into a layer's pages, as `kvcache.store_kv` does.

        If the group keeps exact rows, the store writes that copy too.

        Args:
            layer: The layer's index in `group`, or a `Site`.
            slots: Each token's slot, or a `Batch` to stand for its slots in this group. A group
                with exact rows takes only the batch or, when nothing is tracing, a view of its
                slots.
            keys: Floats of `[*slots.shape, heads, dim]`.
            values: Floats of `[*slots.shape, heads, dim]`, with the width of the values' layout.
            group: The group's index.
            key_options: A dict of `EncodeOptions` for the keys.
            value_options: A dict of `EncodeOptions` for the values.
            **options: The keys of `LaunchOptions`. `faults` is `Cache.faults` by default.

        Raises:
            ValueError: If the cache has no such layer with values, or the layer has a `LayerCoding`
                and the options bring a scale, a rotation or channel tables.
        """
        options.setdefault("faults", self.faults)
        layer, group = place_of(layer, group)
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
        skip_padding: bool = False,
        head_axis: bool = False,
        **options: Unpack[LaunchOptions],
    ) -> dict[str, Array]:
        """Copies a layer's rows out as they are stored, as `kvcache.gather` does.

        It reads only the given group, and not the copy that holds its exact rows.

        Args:
            layer: The layer's index in `group`, or a `Site`.
            slots: An array of slots, or a `PaddedSequences`, `PackedSequences` or `Positions`.
            part: "keys" or "values".
            group: The group's index.
            out: An array for each plane, by name. By default new ones are allocated.
            skip_padding: Whether to leave the padding's rows of `out` as they are.
            head_axis: Whether new planes have a head axis even when there is only one head.
            **options: The keys of `LaunchOptions`. `faults` is `Cache.faults` by default.

        Returns:
            A dict of "codes" and each other plane that the format has.
        """
        options.setdefault("faults", self.faults)
        layout, pages, _ = self._layer(layer, part, group)
        return _paged.gather(
            layout, pages, slots, out=out, skip_padding=skip_padding, head_axis=head_axis, **options
        )

    def dequantize(
        self,
        layer: int | Site,
        slots: Selection,
        *,
        part: Part = "keys",
        group: int = 0,
        out: Array | None = None,
        dtype: Any = None,
        head_axis: bool = False,
        **options: Unpack[DecodeOptions],
    ) -> Array:
        """Decodes a layer's rows to floats, as `kvcache.dequantize` does.

        The layer's `LayerCoding`, if it has one, is undone. The call reads only the given group,
        and not the copy that holds its exact rows.

        Args:
            layer: The layer's index in `group`, or a `Site`.
            slots: An array of slots, or a `PaddedSequences`, `PackedSequences` or `Positions`.
            part: "keys" or "values".
            group: The group's index.
            out: The array to fill.
            dtype: bfloat16, float16 or float32 (the default), for a new result.
            head_axis: Whether a new result has a head axis even when there is only one head.
            **options: The keys of `DecodeOptions`. `faults` is `Cache.faults` by default.

        Returns:
            `out` or a new array, of `[*tokens, heads, dim]`.

        Raises:
            ValueError: If the cache has no such layer, or the layer has a `LayerCoding` and the
                options bring a scale, a rotation or channel tables.
        """
        options.setdefault("faults", self.faults)
        layout, pages, coding = self._layer(layer, part, group)
        coded = with_coding(coding, options)
        return _paged.dequantize(
            layout, pages, slots, out=out, dtype=dtype, head_axis=head_axis, **coded
        )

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
        """Computes one layer's causal attention for a batch's new tokens, as `kvcache.attend` does.

        Store the tokens' keys and values first. The cache supplies the page tables, the layer's
        coding and any exact rows.

        Args:
            layer: The layer's index in `group`, or a `Site`.
            batch: This cache's latest batch, or a padded one.
            query: bfloat16, float16 or float32 `[tokens, query_heads, dim]`.
            softmax_scale: What the scores are multiplied by. The default is `dim ** -0.5`.
            window: The query at position `p` sees the keys in `(p - window, p]`. The group's own
                window is the default, and the most allowed.
            softcap: A soft cap, by which a scaled score `s` becomes `softcap * tanh(s / softcap)`.
            sink_logits: Floats of `[query_heads]`, a score that joins each softmax with a value of
                zero.
            out: The array to fill.
            lse: A float32 `[tokens, query_heads]` output for each softmax's log-sum-exp.
            group: The group's index.
            tree_mask: int64 `[tokens]`. The default is the batch's own, if it has trees of drafts.
            workspace: Scratch memory. The default is `attention_workspace()`, except that a traced
                graph has its own.
            max_splits: The most thread blocks, or CPU threads, that share the work. 0 fills the
                device.
            **options: The keys of `LaunchOptions`. `faults` is `Cache.faults` by default.

        Returns:
            `out`, or a new `[tokens, query_heads, value width]` array of the query's dtype.

        Raises:
            ValueError: If the batch is outdated or another cache's, if a static format's layer has
                no `LayerCoding`, or if the group is chunked and the batch reaches past one chunk.
        """
        layer, group = place_of(layer, group)
        return self.attend_sources(
            [CacheSource(Site(layer, group=group), window=window)],
            batch,
            query,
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

    def attend_sources(
        self,
        sources: Sequence[CacheSource],
        batch: Batch,
        query: Array,
        *,
        softmax_scale: float | None = None,
        softcap: float | None = None,
        sink_logits: Array | None = None,
        tree_mask: Array | None = None,
        out: Array | None = None,
        lse: Array | None = None,
        workspace: Array | None = None,
        max_splits: int = 0,
        **options: Unpack[LaunchOptions],
    ) -> Array:
        """Computes attention over several layers' rows in one softmax.

        A DeepSeek-V4 layer uses this for its sliding window and its compressed entries. Each source
        takes its group's `ratio`, and in a group with no values the keys are also the values. The
        arguments after `sources`, the result and the errors are those of `attend`.

        Args:
            sources: Up to four `CacheSource`. A group's exact rows count as one more. With more
                sources than `attention_workspace` serves, pass your own `workspace`.
        """
        options.setdefault("faults", self.faults)
        given = _checks.tuple_of("sources", sources, CacheSource)
        all_sources = [one for source in given for one in self._sources(source, batch)]
        if tree_mask is None and self._own(batch).has_trees:
            tree_mask = batch.tree_mask
        if workspace is None and self.device != "cpu" and not _launch.is_tracing():
            workspace = self.attention_workspace()
        return _attention.attend(
            all_sources,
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
        """Returns the scratch memory that `attend` and `attend_sources` use by default.

        Calls that share it must be ordered, as on one stream. It serves two sources if the cache
        has several groups, counting those of exact rows, and otherwise one. It is allocated at its
        first use, even during graph capture, and never moves.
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

    def _sources(self, given: CacheSource, batch: Batch) -> list[_attention.AttentionSource]:
        """Builds Cache::AttendSources' sources in Python, so that a tracer can follow."""
        layer, group = place_of(given.site, 0)
        parts = [("key_coding", "keys")]
        if (layer, "values", group) in self._layers:
            parts.append(("value_coding", "values"))
        for name, part in parts:
            layout, _, coding = self._layer(layer, part, group)
            if coding is None and layout.format.endswith("_static"):
                raise ValueError(
                    f"{name}: got none for layer {layer}, "
                    f"but {layout.format} needs one with a scale"
                )
        self._own(batch)
        spec = self._all_groups[group]
        # A tracer would compile anew for each max_length that it is asked for.
        chunked = getattr(spec.window, "chunked", False)
        window = window_for(spec, group, given.window, batch.max_length if chunked else 0)
        sparse = given.slots is not None
        kept = None if sparse else window_of(spec)

        def source(index: int, **ends: Any) -> _attention.AttentionSource:
            keys, values = (
                self._layers[layer, "keys", index],
                self._layers.get((layer, "values", index)),
            )
            return _attention.AttentionSource(
                keys.layout,
                keys.pages,
                None if values is None else values.pages,
                batch.groups[index].page_table,
                batch.lengths,
                value_layout=None if values is None else values.layout,
                key_coding=keys.coding,
                value_coding=None if values is None else values.coding,
                window=given.window if sparse else window,
                keep_first=0 if kept is None else kept.keep_first,
                value_dim=given.value_dim,
                ratio=spec.ratio,
                slots=given.slots,
                **ends,
            )

        exact = None if sparse else self._exact_groups.get(group)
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
        layer, group = place_of(layer, group)
        is_second("part", part, ("keys", "values"))
        if (layer, part, group) not in self._layers:
            if (layer, group) in self._states:
                raise ValueError(f"group: got {group}, which is recurrent, needs one of rows")
            raise ValueError(
                f"layer: got {part} of layer {layer} in group {group}, which {self} lacks"
            )
        return self._layers[layer, part, group]

    def _adopt(self, exported: Mapping[str, Any]) -> Array:
        return _arrays.adopt(self.library, exported)
