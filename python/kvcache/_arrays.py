"""What differs between PyTorch, CuPy and NumPy. Each is imported only when it is needed."""

from __future__ import annotations

import importlib
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

Array: TypeAlias = Any
"""A PyTorch, CuPy or NumPy array. Any other DLPack array also works as an argument."""

LIBRARIES = ("torch", "cupy", "numpy")

# ml_dtypes' types, which NumPy and CuPy export only as integers of the same size.
_STAND_INS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e8m0fnu": "uint8"}
_NO_SYNC = -1
_T = TypeVar("_T")


def library_of(array: Array) -> str | None:
    for name in LIBRARIES:
        module = sys.modules.get(name)
        if module and isinstance(array, module.Tensor if name == "torch" else module.ndarray):
            return name
    return None


def shape_of(name: str, array: Array) -> tuple[int, ...]:
    if not hasattr(array, "shape"):
        raise TypeError(f"{name}: got {type(array).__name__}, needs an array")
    return tuple(array.shape)


def expect(name: str, value: _T, kinds: tuple[type, ...], needed: str) -> _T:
    """Returns `value`, or raises TypeError unless it is an instance of one of `kinds`.

    Use it on an argument that Python code would otherwise compare or iterate without a check.
    """
    if not isinstance(value, kinds):
        raise TypeError(f"{name}: got {type(value).__name__}, needs {needed}")
    return value


def integer(name: str, value: int) -> int:
    return expect(name, value, (int, numbers.Integral), "an int")


def planes_of(name: str, planes: Mapping[str, Array]) -> dict[str, Array]:
    return dict(expect(name, planes, (dict, Mapping), "a dict of arrays"))


def dtype_name(dtype: Any) -> str:
    """Returns a dtype's name, given the name or any library's dtype or scalar type."""
    if isinstance(dtype, type):
        return dtype.__name__
    if isinstance(dtype, str) or any("dtype" in c.__name__.lower() for c in type(dtype).__mro__):
        return str(dtype).removeprefix("torch.")
    return f"a {type(dtype).__name__}"


def _dtype_in(library: str, name: str) -> Any:
    if library != "torch" and name in _STAND_INS:
        return getattr(importlib.import_module("ml_dtypes"), name)
    return getattr(sys.modules[library], name)


def size(name: str, value: int) -> int:
    """Checks the length of a result's axis, which may be a symbol while PyTorch traces."""
    if type(value).__name__ != "SymInt" and not 0 <= integer(name, value) < 2**31:
        raise ValueError(f"{name}: got {value}, needs 0 to {2**31 - 1}")
    return value


def empty(name: str, like: Array, shape: Sequence[int], dtype: str) -> Array:
    """A new array in the library and on the device of `like`, which is the argument `name`."""
    library = library_of(like)
    if library is None:
        raise TypeError(f"{name}: got {type(like).__name__}, needs a PyTorch, CuPy or NumPy array")
    module = sys.modules[library]
    kind = _dtype_in(library, dtype)
    if library == "torch":
        return module.empty(shape, dtype=kind, device=like.device)
    if library == "numpy":
        return module.empty(shape, kind)
    with like.device:
        return module.empty(shape, kind)


def is_on_gpu(array: Array) -> bool:
    library = library_of(array)
    return library == "cupy" or (library == "torch" and bool(array.is_cuda))


def scratch(name: str, like: Array, size: int) -> Array:
    """Borrows `size` bytes for one call from the allocator of `like`'s library.

    The library reuses them in stream order. PyTorch also does so safely inside a captured graph.
    """
    if library_of(like) == "cupy":
        stream = sys.modules["cupy"].cuda.get_current_stream(like.device.id)
        if stream.ptr and stream.is_capturing():
            raise ValueError(
                f"{name}: got none while CuPy captures, needs one that outlives the graph"
            )
    return empty(name, like, (size,), "uint8")


def float_name(dtype: Any, argument: str = "dtype") -> str:
    name = "float32" if dtype is None else dtype_name(dtype)
    if name not in ("bfloat16", "float16", "float32"):
        raise TypeError(f"{argument}: got {name!r}, needs bfloat16, float16 or float32")
    return name


def output(out: Array | None, name: str, like: Array, shape: Sequence[int], dtype: Any) -> Array:
    """`out`, or else a new array of floats like the argument `name`."""
    if out is None:
        return empty(name, like, shape, float_name(dtype))
    if dtype is not None and float_name(dtype) != dtype_name(getattr(out, "dtype", None)):
        raise ValueError(f"dtype: got {dtype_name(dtype)}, needs that of `out`")
    return out


def _export_torch(name: str, tensor: Array) -> tuple[Any, str]:
    """Exports a tensor without `__dlpack__`, which refuses any GPU but the current one."""
    torch = sys.modules["torch"]
    no_memory = f"{name}: got a tensor with no plain memory, needs a dense one"
    dtype = dtype_name(tensor.dtype)
    stands_for = dtype if dtype in _STAND_INS else ""  # Older releases export no float8.
    try:
        if tensor.numel() and not tensor.untyped_storage().data_ptr():
            raise TypeError(no_memory)
        tensor = tensor.detach()
        if stands_for:
            tensor = tensor.view(getattr(torch, _STAND_INS[dtype]))
        return torch.to_dlpack(tensor), stands_for
    except (BufferError, RuntimeError) as error:
        raise TypeError(no_memory) from error


def export(name: str, array: Array) -> tuple[Any, str]:
    """Returns an array's DLPack capsule, and its real dtype if it is exported as integers."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name}: got {type(array).__name__}, needs an array")
    library = library_of(array)
    if library == "torch":
        return _export_torch(name, array)
    stands_for = ""
    if library is not None and array.dtype.name in _STAND_INS:
        stands_for = array.dtype.name
        array = array.view(_STAND_INS[stands_for])
    # Work goes on CuPy's own stream. Any other library orders its array before the default one.
    stream = _NO_SYNC if library == "cupy" else None
    try:
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0)), stands_for
        except TypeError:
            return array.__dlpack__(stream=stream), stands_for
    except BufferError as error:
        raise TypeError(f"{name}: got an array that cannot be shared: {error}") from error


def adopt(library: str, exported: Mapping[str, Any]) -> Array:
    """One of the extension's own tensors, as an array of `library`."""
    producer, dtype = exported["producer"], exported["dtype"]
    array = importlib.import_module(library).from_dlpack(producer)
    return array.view(_dtype_in(library, dtype)) if dtype in _STAND_INS else array


def current_stream(library: str | None, device: str) -> int:
    if device == "cpu" or library not in ("torch", "cupy"):
        return 0
    cuda = importlib.import_module(library).cuda
    if library == "torch":
        return int(cuda.current_stream(device).cuda_stream)
    return int(cuda.get_current_stream(int(device.removeprefix("cuda:"))).ptr)


def stream_of(array: Array) -> int:
    """The current stream for an array on a GPU."""
    return current_stream(library_of(array), f"cuda:{array.__dlpack_device__()[1]}")


def place(device: Any, library: str | None) -> tuple[str, str]:
    """A device's full name, and the library to use there."""
    name = str(device)
    expect("library", library, (str, type(None)), "a str")
    if library is None:
        if name == "cpu":
            library = "numpy" if isinstance(device, str) else "torch"
        else:
            library = "torch" if "torch" in sys.modules or "cupy" not in sys.modules else "cupy"
    if library not in ("torch", "numpy" if name == "cpu" else "cupy"):
        raise ValueError(
            f"library: got {library!r} on {name!r}, needs torch, cupy or numpy to suit it"
        )
    if name == "cuda":
        cuda = importlib.import_module(library).cuda
        name = f"cuda:{cuda.current_device() if library == 'torch' else cuda.Device().id}"
    return name, library
