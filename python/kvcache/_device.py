"""Which device kvcache can run on."""

from typing import Any

from kvcache import _core


def device_name(device: Any) -> Any:
    """A `torch.device` as text. The extension checks anything else."""
    return str(device) if type(device).__name__ == "device" else device


def default_device() -> str:
    """Returns "cuda:0" if that GPU passes `check_device`, and otherwise "cpu"."""
    return _core.default_device()


def check_device(device: Any) -> None:
    """Checks that kvcache can run on `device`: "cpu", "cuda", "cuda:N" or a `torch.device`.

    Raises:
        RuntimeError: The GPU does not exist or is older than sm_80, the driver is too old for this
            build, or the build has no CUDA. The message says which.
    """
    _core.check_device(device_name(device))
