"""`doctor`: tries each fast path against its plain form, and each collective, on this machine."""

import importlib.metadata
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_embodied import __version__, ops
from paddle_embodied.distributed.comm.world import World, world
from paddle_embodied.ops import checklist, devices
from paddle_embodied.ops.arrays import to_array
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.self_check import DIFFERS

_PACKAGES = ("numpy", "av", "pyarrow", "safetensors", "tokenizers", "opencv-python-headless", "websockets")


class Finding(NamedTuple):
    name: str
    text: str
    is_fine: bool = True  # a fused operation that a device lacks costs only speed, so that is fine too


def _collective_error(ranks: World, kind: str) -> float:
    group, count = ranks.everyone, ranks.size
    flat = paddle.full([4 * count], ranks.rank + 1.0)
    ranks.barrier(kind)
    if kind == "broadcast":
        group.broadcast(flat)
    else:
        own = [group.part(flat, group.index)] * (kind == "all_gather")
        flat = getattr(group, f"start_{kind}")(flat, *own)()
    wanted = {"broadcast": 1, "all_gather": np.arange(1, count + 1).repeat(4)}.get(kind, count * (count + 1) / 2)
    return max(ranks.all_gather_object(kind, float(np.abs(to_array(flat) - wanted).max())))


def _tried(name: str, error_of: Callable[..., float], *arguments: Any) -> Finding:
    try:
        error = error_of(*arguments)
    except Exception as failure:  # any failure is a finding
        return Finding(name, f"FAILED: {type(failure).__name__}: {str(failure)[:200]}", False)
    return Finding(name, f"{'ok' if error < 1e-3 else 'WRONG'}, off by {error:.1e}", error < 1e-3)


def _matrix_rate() -> float:
    matrix, seconds = paddle.ones([1024, 1024]), []
    for _ in range(4):
        started = time.perf_counter()
        to_array(ops.linear(matrix, matrix)[0])
        seconds.append(time.perf_counter() - started)
    return 2 * 1024**3 / min(seconds) / 1e9


def _cpu_findings() -> Iterator[Finding]:
    library = native.library()
    if library is None:
        yield Finding("C++ kernels", "none, so none was tried: plain Paddle runs")
        return
    yield Finding("C++ kernels", Path(library._name).name.partition("-")[0])
    has_bfloat16 = devices.current().has_bfloat16()
    yield Finding("bfloat16", "linear layers multiply in it" if has_bfloat16 else "weights are only stored in it")
    for check in checklist.CPU_CHECKS:
        fault = check.fault()
        yield Finding(check.name, f"FAILED: {fault}" if fault else "ok", not fault)


def _accelerator_findings(device: devices.Device) -> Iterator[Finding]:
    has_bfloat16 = device.has_bfloat16()
    yield Finding("bfloat16", "products run in it" if has_bfloat16 else "no products: all computing is in float32")
    for check in checklist.FUSED_CHECKS:
        fault = check.fault_of_fused()
        dtype = "bfloat16" if has_bfloat16 and not check.float32_only else "float32"
        if not fault:
            yield Finding(check.name, f"ok: fused, and equal to plain Paddle in {dtype}")
        elif fault.startswith(DIFFERS):
            yield Finding(check.name, f"WRONG in {dtype}, {fault}: plain Paddle runs instead", False)
        else:
            yield Finding(check.name, f"not available, so plain Paddle runs ({fault})")


def diagnose(choice: str = "auto") -> Iterator[Finding]:
    """Call it on every rank. `choice` is a value of `--device`."""
    device = devices.select(choice)
    ranks = world()
    yield Finding("paddle-embodied", __version__)
    yield Finding("system", f"Python {platform.python_version()}, {platform.platform()}")
    yield Finding("paddle", f"{paddle.__version__} on {device.name}")
    if device.is_accelerator:
        yield Finding("devices", f"{device.count()} of the kind {device.kind}")
    elif advice := devices.unused_gpu():
        yield Finding("devices", advice)
    versions = {item.name: item.version for item in importlib.metadata.distributions()}
    yield Finding("packages", ", ".join(f"{name} {versions.get(name, 'absent')}" for name in _PACKAGES))
    yield Finding("matrix rate", f"{_matrix_rate():.0f} GFLOP/s in float32 on each rank")
    yield from _accelerator_findings(device) if device.is_accelerator else _cpu_findings()
    if ranks.size == 1:
        yield Finding("collectives", "not tried: they need --nproc 2 or more")
        return
    for kind in ("broadcast", "all_reduce", "all_gather", "reduce_scatter"):
        yield _tried(f"{kind}, {ranks.size} ranks", _collective_error, ranks, kind)
