import os
import subprocess
from pathlib import Path

import pytest
import torch

import kvcache


def test_a_usable_device_passes(device):
    kvcache.check_device(device)
    kvcache.check_device(torch.device(device))
    if device == "cuda":
        assert kvcache.default_device() == "cuda:0"


def test_the_default_is_usable_and_any_other_says_why_not():
    kvcache.check_device(kvcache.default_device())
    with pytest.raises(RuntimeError, match=r"no GPU found|not found|without CUDA|driver"):
        kvcache.check_device("cuda:99")
    with pytest.raises(ValueError, match='device: got "tpu"'):
        kvcache.check_device("tpu")


@pytest.mark.parametrize(
    ("answer", "nvcc", "preset", "reason"),
    [
        ("echo 7.5", "true", "cpu", "the GPU is sm_75, and kvcache needs sm_80 or later"),
        ("echo No devices were found; exit 6", "true", "cpu", "no GPU found"),
        ("echo 8.0", "absent", "cpu", "nvcc was not found"),
        ("echo 8.0", "true", "native", ""),
        ("echo 12.1", "true", "native", ""),
    ],
)
def test_the_scripts_build_for_a_card_only_if_it_can_run(tmp_path, answer, nvcc, preset, reason):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    environment = {"PATH": path, "CUDACXX": nvcc, "CUDA_HOME": str(tmp_path)}
    script = Path(__file__).parents[2] / "scripts/preset"
    run = subprocess.run([script], env=environment, capture_output=True, text=True, check=True)
    assert run.stdout == f"{preset}\n"
    assert reason in run.stderr
