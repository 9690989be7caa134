"""The two ways that a PyTorch tensor comes in: the exchange table, and a capsule."""

import pytest
import torch

import kvcache


class WithoutTable(torch.Tensor):
    """As every tensor is before PyTorch 2.10."""

    __dlpack_c_exchange_api__ = None


class Wrapper(torch.Tensor):
    """Like a slice of a DTensor, it has an offset and no memory of its own."""

    @classmethod
    def __torch_dispatch__(cls, *arguments, **keywords):
        raise NotImplementedError


@pytest.mark.parametrize("kind", [torch.Tensor, WithoutTable])
def test_typed_strided_tensors_are_read_and_written_in_place(device, kind):
    memory = torch.arange(-96, 96, device=device).view(3, 64).bfloat16()
    rows = memory[1:, 32:]
    codes = torch.empty(2, 16, dtype=torch.uint8, device=device)
    scales = torch.empty(2, 1, dtype=torch.float8_e8m0fnu, device=device)
    planes = {"codes": codes.as_subclass(kind), "block_scales": scales.as_subclass(kind)}
    kvcache.quantize(rows.as_subclass(kind), "mxfp4", out=planes)
    assert scales.float().flatten().tolist() == [8, 16]  # For maxima of 31 and 95.

    codes = torch.empty(2, 32, dtype=torch.float8_e4m3fn, device=device)
    planes = {"codes": codes.as_subclass(kind)}
    kvcache.quantize(rows.as_subclass(kind), "fp8_static", out=planes, scale=1.0)
    assert torch.equal(codes.float(), rows.to(codes.dtype).float())


@pytest.mark.parametrize("offset", [0, 16])
def test_a_tensor_with_no_memory_of_its_own_is_refused(offset):
    rows = torch.Tensor._make_wrapper_subclass(Wrapper, (1, 16), (16, 1), offset)
    with pytest.raises(TypeError, match="rows: got a tensor with no plain memory"):
        kvcache.quantize(rows, "fp8")
