"""The same jobs in PyTorch. Each plane is a tensor of its own, which is the easier job."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kvcache

from .jobs import STATIC_SCALE, Inputs, Library, Run

Planes = dict[str, Tensor]


def _to_e4m3(values: Tensor) -> Tensor:
    return values.to(torch.float8_e4m3fn).view(torch.uint8)


def _from_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def _store_fp8(planes: Planes, slots: Tensor, rows: Tensor) -> None:
    scale = rows.float().abs().amax(-1).clamp(min=1e-4) / 448
    planes["codes"][slots] = _to_e4m3(rows * (1 / scale[:, None]))
    planes["row_scales"][slots] = scale


def _dequantize_fp8(planes: Planes, slots: Tensor) -> Tensor:
    return (_from_e4m3(planes["codes"][slots]) * planes["row_scales"][slots, None]).bfloat16()


def _store_nvfp4(planes: Planes, slots: Tensor, rows: Tensor) -> None:
    blocks = torch.unflatten(rows.float(), -1, (-1, 16))
    scales = _to_e4m3((blocks.abs().amax(-1) / (6 * STATIC_SCALE)).clamp(max=448))
    step = _from_e4m3(scales)[..., None] * STATIC_SCALE
    size = blocks.abs() * torch.where(step > 0, 1 / step, 0)
    codes = (2 * size).minimum(size + 2).minimum(size / 2 + 4).clamp(max=7).round().int()
    codes |= (blocks.view(torch.int32) >> 28) & 8
    # Packing by a sum over the block lets the compiler fuse it with the block's maximum.
    shifts = 4 * torch.arange(16, device=rows.device)
    planes["codes"][slots] = (codes.long() << shifts).sum(-1)
    planes["block_scales"][slots] = scales


def _dequantize_nvfp4(planes: Planes, slots: Tensor) -> Tensor:
    shifts = 4 * torch.arange(16, device=slots.device)
    codes = (planes["codes"][slots][..., None] >> shifts).int()
    # E2M1's bits, in the places of fp16's, are its value over 2^14.
    values = ((codes & 7) << 9 | (codes & 8) << 12).short().view(torch.float16).float() * 2**14
    scales = _from_e4m3(planes["block_scales"][slots])[..., None]
    return (values * scales * STATIC_SCALE).flatten(-2).bfloat16()


def _store_dsv4(planes: Planes, slots: Tensor, rows: Tensor) -> None:
    blocks = torch.unflatten(rows[:, :448].float(), -1, (7, 64))
    exponents = (blocks.abs().amax(-1).clamp(min=1e-4) / 448).log2().ceil()
    planes["codes"][slots] = _to_e4m3(blocks * (-exponents[..., None]).exp2())
    planes["block_scales"][slots, :7] = (exponents + 127).to(torch.uint8)
    planes["tail"][slots] = rows[:, 448:]


def _dequantize_dsv4(planes: Planes, slots: Tensor) -> Tensor:
    scales = (planes["block_scales"][slots, :7].float() - 127).exp2()
    rows = planes["tail"].new_empty(len(slots), 512)
    rows[:, :448] = (_from_e4m3(planes["codes"][slots]) * scales[..., None]).flatten(-2)
    rows[:, 448:] = planes["tail"][slots]
    return rows


def _planes(inputs: Inputs, pages: Tensor) -> Planes:
    """By slot, with the codes in the shape that the format's functions take."""
    every_slot = torch.arange(len(inputs.slots), device=pages.device)
    planes: Planes = kvcache.gather(inputs.layout, pages, every_slot)
    if inputs.layout.format == "nvfp4_static":
        planes["codes"] = planes["codes"].view(torch.int64)
    if inputs.layout.format == "dsv4_fp8":
        planes["codes"] = planes["codes"].view(-1, 7, 64)
    return planes


def _store(function: Callable[..., None], inputs: Inputs) -> Run:
    planes = _planes(inputs, inputs.empty_pages())
    return Run(
        lambda: function(planes, inputs.slots, inputs.rows),
        lambda tokens: {name: plane[inputs.slots[tokens]] for name, plane in planes.items()},
    )


def _dequantize(function: Callable[..., Tensor], inputs: Inputs) -> Run:
    planes = _planes(inputs, inputs.full_pages())
    latest: Planes = {}
    return Run(
        lambda: latest.update(rows=function(planes, inputs.slots)),
        lambda tokens: {"rows": latest["rows"][tokens]},
    )


def compiled(backend: str = "inductor") -> Library:
    """Tunes each kernel, which takes seconds and makes some twice as fast."""
    mode = "max-autotune-no-cudagraphs" if backend == "inductor" else None
    build: Any = partial(torch.compile, fullgraph=True, dynamic=False, backend=backend, mode=mode)
    jobs: dict[tuple[str, str], Callable[[Inputs], Run]] = {}
    for format, store, dequantize in [
        ("fp8", _store_fp8, _dequantize_fp8),
        ("nvfp4_static", _store_nvfp4, _dequantize_nvfp4),
        ("dsv4_fp8", _store_dsv4, _dequantize_dsv4),
    ]:
        jobs["store", format] = partial(_store, build(store))
        jobs["dequantize", format] = partial(_dequantize, build(dequantize))
    return Library("torch.compile", str(torch.__version__), jobs)
