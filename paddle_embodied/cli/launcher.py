"""Paddle's launcher, for ranks on the kind of device that the user chose: `python -m THIS DEVICE RANKS ARGUMENTS`."""

import os
import sys
from pathlib import Path

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.processes import SUPERVISOR

# The launcher gives each rank one of the devices that these list, even if Paddle was built without such devices.
_DEVICE_LISTS = ("CUDA_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES", "XPULINK_VISIBLE_DEVICES")


def _prepare(choice: str, ranks: int) -> None:
    from paddle_embodied.ops import devices, internals

    require(
        ":" not in choice, f"With --nproc each rank gets a device of its own. Give --device {choice.split(':')[0]}."
    )
    device = devices.find(choice)
    if device.is_accelerator:
        count = device.count()
        require(
            ranks <= count,
            f"--nproc {ranks} needs {ranks} {device.kind} devices, and Paddle sees {count}. Give --nproc {count}, or "
            "--device cpu.",
        )
    else:
        internals.launch_without_devices()
    if device.kind not in ("gpu", "xpu"):
        for name in _DEVICE_LISTS:
            os.environ.pop(name, None)


def main() -> int:
    choice, ranks, *arguments = sys.argv[1:]
    from paddle.distributed.launch.main import launch

    try:
        _prepare(choice, int(ranks))
    except UserError as error:
        if folder := os.environ.get(SUPERVISOR):
            (Path(folder) / "error-0-launcher").write_text(f"Error: {error}")
        print(f"Error: {error}", file=sys.stderr)
        return 1
    if "--host" in arguments and "--master" in arguments:
        from paddle_embodied.ops import internals

        internals.bind_launcher_to(arguments[arguments.index("--master") + 1].rpartition(":")[0])
    sys.argv[1:] = ["--nproc_per_node", ranks, *arguments]
    launch()
    return 0


if __name__ == "__main__":
    sys.exit(main())
