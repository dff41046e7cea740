"""The device that a process computes on: one object, with a small file for each kind."""

import functools
from pathlib import Path

import paddle

from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.ops.devices.accelerators import Cuda, PlugIn, Xpu
from paddle_embodied.ops.devices.base import Device
from paddle_embodied.ops.devices.cpu import Cpu

__all__ = ["Device", "current", "find", "kind_of", "select", "unused_gpu"]

NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
_BUILT_IN: dict[str, type[Device]] = {"cpu": Cpu, "gpu": Cuda, "xpu": Xpu}


@functools.cache
def _named(name: str) -> Device:
    return _BUILT_IN.get(name.partition(":")[0], PlugIn)(name)


def current() -> Device:
    """Where Paddle puts new tensors."""
    return _named(paddle.get_device())


def kind_of(choice: str) -> str:
    """The kind of device that a value of `--device` means, whether or not this machine has one."""
    kind = choice.strip().lower().partition(":")[0]
    return {"auto": current().kind, "cuda": "gpu"}.get(kind, kind)


def find(choice: str = "auto") -> Device:
    """The device for a value of `--device`: `auto`, a kind such as `gpu`, or one device such as `gpu:1`."""
    kind, number = kind_of(choice), choice.strip().partition(":")[2]
    if kind == current().kind and not number:
        return current()
    accelerators = [name for name in paddle.device.get_available_device() if name != "cpu"]
    names = ["cpu", *(name if ":" in name else f"{name}:0" for name in accelerators)]  # a lone one has no number
    wanted = "cpu" if kind == "cpu" and not number else f"{kind}:{number or 0}"
    if wanted not in names:
        raise UserError(
            f"--device {choice} is not among the devices that Paddle sees: {brief(names)}. Choose one of those, or "
            "install Paddle's build or plug-in for your device, as docs/devices.md says."
        )
    return _named(wanted)


def unused_gpu() -> str:
    """What to do if this machine has NVIDIA's driver, and this build of Paddle cannot use it. Otherwise empty."""
    if current().is_accelerator or paddle.is_compiled_with_cuda() or not NVIDIA_DRIVER.exists():
        return ""
    return (
        "This machine has an NVIDIA driver, but this is Paddle's CPU build. Run `pip uninstall paddlepaddle`, and "
        "install paddlepaddle-gpu as docs/devices.md says."
    )


def select(choice: str = "auto") -> Device:
    """Finds a device, and makes it this process's own."""
    device = find(choice)
    require(
        paddle.distributed.get_world_size() == 1 or device == current(),
        f"--device {choice} does not fit this rank, which the launcher put on {current().name}. Start the ranks with "
        "--nproc, and give only the kind of device.",
    )
    device.activate()
    return device
