import importlib
import os

import ml_dtypes
import numpy as np
import pytest

import kvcache

_STAND_INS = {"bfloat16": "int16", "float8_e4m3fn": "uint8"}


class Library:
    """Moves NumPy arrays to and from one array library on one device."""

    def __init__(self, name, device):
        self.name = name
        self.device = device
        self.module = importlib.import_module(name)
        self.type = self.module.Tensor if name == "torch" else self.module.ndarray

    def dtype(self, name):
        owner = ml_dtypes if self.name != "torch" and name in _STAND_INS else self.module
        return getattr(owner, name)

    def array(self, values):
        values = np.array(values)
        name = values.dtype.name
        plain = values.view(_STAND_INS.get(name, name))
        if self.name == "torch":
            return self.module.from_numpy(plain).to(self.device).view(self.dtype(name))
        return self.module.asarray(plain).view(self.dtype(name))

    def numpy(self, array):
        name = str(array.dtype).removeprefix("torch.")
        plain = array.view(self.dtype(_STAND_INS.get(name, name)))
        if self.name != "numpy":
            plain = plain.cpu().numpy() if self.name == "torch" else plain.get()
        return plain.view(np.dtype(name))

    def pages(self, layout, count):
        return self.array(np.zeros((count, layout.page_bytes), np.uint8))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and kvcache.default_device() == "cpu":
        if os.environ.get("KVCACHE_REQUIRE_GPU"):
            pytest.fail("KVCACHE_REQUIRE_GPU is set, and there is no GPU")
        pytest.skip("no GPU")


@pytest.fixture(
    params=[
        "numpy-cpu",
        "torch-cpu",
        pytest.param("torch-cuda", marks=pytest.mark.gpu),
        pytest.param("cupy-cuda", marks=pytest.mark.gpu),
    ]
)
def lib(request):
    return Library(*request.param.split("-"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
