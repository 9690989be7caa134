"""Makes kvcache's kernel calls traceable by `torch.compile`, `torch.export` and `make_fx`.

Importing the module is all that is needed. It registers each kernel call as an operator in
`torch.ops.kvcache`, whose schema says which tensors the call writes. Keep calling kvcache's own
functions, since the schemas are not API. When nothing is tracing, calls still go straight to the
kernels.

Bookkeeping, such as `Cache.reserve` and `Cache.commit`, stays outside the graph, and so does
`measure_error`. A graph names its `FaultRecord` by a number that holds only in this process, so
pass none in a program that you export to a file.
"""

from __future__ import annotations

import itertools
import zlib
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from kvcache import _core, _launch, _layout
from kvcache._operands import (
    DECODING,
    ENCODING,
    LAUNCH,
    WRITTEN,
    Alpha,
    Layout,
    ListOf,
    Operand,
    Options,
    Plain,
    Planes,
    Quantized,
    Selection,
)

__all__: list[str] = []

_PAGES, _OUT, _SLOTS = Plain("pages", WRITTEN), Plain("out", WRITTEN), Plain("slots")
_LAUNCH = Options("", LAUNCH)
_DECODING, _ENCODING = Options("", DECODING | LAUNCH), Options("", ENCODING | LAUNCH)
_COMPRESSOR = (
    Plain("kv"),
    Plain("gate"),
    Plain("ratio", "int"),
    Plain("overlap", "bool"),
    Plain("bias", "Tensor?"),
)


def _part(name: str, rows: str) -> tuple[Operand, ...]:
    pages = Plain(f"{name}_pages", WRITTEN)
    return Layout(f"{name}_"), pages, Plain(rows), Options(f"{name}_", ENCODING)


def _paged(prefix: str) -> tuple[Operand, ...]:
    return Layout(prefix), Plain(f"{prefix}pages", WRITTEN), Plain(f"{prefix}page_table")


def _stored(name: str, type: str) -> tuple[Operand, ...]:
    return Layout(f"{name}_"), Plain(f"{name}_pages", type), Options(f"{name}_", DECODING)


_SOURCES = ListOf(
    *_stored("key", "Tensor"),
    *_stored("value", "Tensor?"),
    Plain("page_table", "Tensor?"),
    Plain("lengths", "Tensor?"),
    Plain("window", "int?"),
    Plain("causal", "bool"),
    Plain("keep_first", "int"),
    *(Plain(f"{side}_{end}", "int") for side in ("only", "skip") for end in ("first", "recent")),
    Plain("value_channels", "int?"),  # The values' layout has the name value_dim.
    Plain("ratio", "int"),
    Plain("slots", "Tensor?"),
)
_READ = Layout(), Plain("pages"), Plain("page_table")
_INDEXER_BATCH = Operand("", {"lengths": "Tensor", "ratio": "int", "offsets": "Tensor?"})
_ATTENTION = {
    **dict.fromkeys(("offsets", "sink_logits", "tree_mask"), "Tensor?"),
    **dict.fromkeys(("softmax_scale", "softcap"), "float?"),
    **dict.fromkeys(("lse", "workspace"), f"{WRITTEN}?"),
    "max_splits": "int",
}

# The arguments of each function of the extension, in its order.
_OPERATIONS: dict[str, tuple[Operand, ...]] = {
    "store": (Layout(), _PAGES, _SLOTS, Plain("rows"), _ENCODING),
    "store_kv": (*_part("key", "keys"), *_part("value", "values"), _SLOTS, _LAUNCH),
    "store_quantized": (Layout(), _PAGES, _SLOTS, Planes("Tensor"), _LAUNCH),
    "gather": (
        Layout(),
        Plain("pages"),
        Selection(),
        Planes(WRITTEN),
        Plain("skip_padding", "bool"),
        _LAUNCH,
    ),
    "dequantize": (Layout(), Plain("pages"), Selection(), _OUT, _DECODING),
    "copy_pages": (
        Layout(),
        Plain("to", WRITTEN),
        Plain("to_ids"),
        Plain("source"),
        Plain("source_ids"),
        _LAUNCH,
    ),
    "clear_pages": (Layout(), _PAGES, Plain("page_ids"), _LAUNCH),
    "attend": (_SOURCES, Plain("query"), _OUT, Operand("", _ATTENTION), _LAUNCH),
    "merge_attention": (
        ListOf(Plain("part_out"), Plain("part_lse")),
        _OUT,
        Plain("lse", f"{WRITTEN}?"),
        _LAUNCH,
    ),
    "index_scores": (*_READ, Plain("query"), Plain("weights"), _OUT, _INDEXER_BATCH, _LAUNCH),
    "top_positions": (Plain("scores"), _OUT, _INDEXER_BATCH, _LAUNCH),
    "top_slots": (*_READ, Plain("scores"), _OUT, _INDEXER_BATCH, _LAUNCH),
    "slots_of": (*_READ, Plain("positions"), _OUT, Plain("offsets", "Tensor?"), _LAUNCH),
    "quantize": (Plain("rows"), Quantized(WRITTEN), _ENCODING),
    "dequantize_dense": (Quantized("Tensor"), Plain("indices", "Tensor?"), _OUT, _DECODING),
    "tile_scales": (Plain("scales"), _OUT, _LAUNCH),
    "untile_scales": (Plain("tiled"), _OUT, _LAUNCH),
    "matmul": (Quantized("Tensor", "a_"), Quantized("Tensor", "b_"), _OUT, Alpha(), _LAUNCH),
    "compress": (*_COMPRESSOR, Plain("out", f"{WRITTEN}?"), Quantized(WRITTEN), _ENCODING),
    "compress_store": (
        *_paged(""),
        *_paged("state_"),
        *_COMPRESSOR,
        Plain("offsets"),
        Plain("starts"),
        Plain("unsettled", "Tensor?"),
        _ENCODING,
    ),
}

# Plain registration costs far less per call than torch.library.custom_op.
_LIBRARY = torch.library.Library("kvcache", "DEF")  # type: ignore[no-untyped-call]

# PyTorch's compile caches outlive an upgrade, and hold calls by position, but their keys leave out
# an operator's schema. So each traced call passes a checksum of it.
_CHECKSUMS: dict[str, int] = {}


def _register(name: str, operands: tuple[Operand, ...]) -> None:
    # Optional fields go last, and default to None.
    fields = sorted(
        (
            (index, field, type)
            for index, one in enumerate(operands)
            for field, type in one.types.items()
        ),
        key=lambda field: field[2].endswith("?"),
    )
    aliases = (f"Tensor(a{number}!)" for number in itertools.count())
    parameters = [
        f"{type.replace(WRITTEN, next(aliases)) if WRITTEN in type else type} "
        f"{operands[index].prefix}{field}{'=None' if type.endswith('?') else ''}"
        for index, field, type in fields
    ]

    def run(*values: Any) -> None:
        given: list[dict[str, Any]] = [{} for _ in operands]
        # The dispatcher leaves out trailing defaults, and the checksum has no field.
        for (index, field, _), value in zip(fields, values, strict=False):
            if value is not None:
                given[index][field] = value
        getattr(_core, name)(*[one.rebuild(own) for one, own in zip(operands, given, strict=True)])

    schema = f"{name}({', '.join(parameters)}, int? checksum=None) -> ()"
    _CHECKSUMS[name] = zlib.crc32(schema.encode())
    _LIBRARY.define(schema)  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"kvcache::{name}", lambda *_: None, lib=_LIBRARY)


def _detached(value: Any) -> Any:
    """Detaches a tensor, or a list of them, since no operator takes part in autograd."""
    if isinstance(value, list):
        return [_detached(item) for item in value]
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


class _Tracer:
    @staticmethod
    def is_tracing() -> bool:
        return bool(
            torch.compiler.is_dynamo_compiling()
            or torch._C._len_torch_dispatch_stack()
            or is_in_torch_dispatch_mode()
        )

    @staticmethod
    def trace(name: str, arguments: tuple[Any, ...]) -> bool:
        """Hands a call to its operator and returns True, unless it has no PyTorch tensor."""
        flat = {}
        for operand, argument in zip(_OPERATIONS[name], arguments, strict=True):
            for field, value in operand.flatten(argument).items():
                if field not in operand.types:
                    raise TypeError(f"got an unexpected keyword argument {field!r}")
                flat[operand.prefix + field] = _detached(value)
        has_tensor = any(isinstance(value, torch.Tensor) for value in flat.values())
        if has_tensor:
            getattr(torch.ops.kvcache, name)(**flat, checksum=_CHECKSUMS[name])
        return has_tensor


for _name, _operands in _OPERATIONS.items():
    _register(_name, _operands)
torch.compiler.assume_constant_result(_layout.plane_rows)  # type: ignore[no-untyped-call]
_launch.tracer = _Tracer
