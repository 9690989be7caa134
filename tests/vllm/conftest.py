"""scripts/test-vllm runs these tests: on a GPU if there is one, and otherwise on the CPU."""

import os
import sys
from pathlib import Path

import pytest

import kvcache

HERE = Path(__file__).parent
ON_GPU = kvcache.cuda_device_count() > 0
if os.environ.get("KVCACHE_REQUIRE_GPU") and not ON_GPU:
    raise pytest.UsageError("KVCACHE_REQUIRE_GPU is set, and there is no GPU")

# vLLM reads these when it is imported. The first four keep it on loopback, and silent.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_USE_FLASHINFER_SAMPLER="0",
)
if not ON_GPU:
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",  # Threads that spin would starve the server's other processes.
        VLLM_CPU_OMP_THREADS_BIND="nobind",
    )
sys.path.append(str(HERE.parent / "python"))  # For tiny_models and store_servers.
pytest.register_assert_rewrite("oracle", "on_cpu")


@pytest.fixture(scope="session", autouse=True)
def _plug_in_for_the_cpu(tmp_path_factory):
    """vLLM finds a plug-in by its package's metadata, here and in the processes that it starts."""
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            folder = tmp_path_factory.mktemp("site")
            metadata = folder / "on_cpu-0.dist-info"
            metadata.mkdir()
            (metadata / "METADATA").write_text("Name: on_cpu\nVersion: 0\n")
            entry = "[vllm.general_plugins]\non_cpu = on_cpu:register\n"
            (metadata / "entry_points.txt").write_text(entry)
            patch.syspath_prepend(folder)
            patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{HERE}", prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def smollm():
    """SmolLM2-135M-Instruct, as scripts/vllm-venv saves it."""
    return HERE.parents[1] / "build/smollm"


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from engines import saved_model

    return saved_model(tmp_path_factory.mktemp("llama"))
