"""Which code multiplies matrices on a CPU: our own kernel, or oneDNN's in float32 or in bfloat16."""

import ctypes
import functools
import os
from pathlib import Path

import paddle

from paddle_embodied.core.errors import unknown
from paddle_embodied.ops import precision
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.cpu.machine import cpu_features

_SETTING = "PADDLE_EMBODIED_CPU_BFLOAT16"


def _onednn(name: str) -> int | None:
    """The address of a function, if Paddle ships oneDNN."""
    found = sorted((Path(paddle.__file__).parent / "libs").glob("libdnnl.so*"))
    function = getattr(ctypes.CDLL(str(found[0])), name, None) if found else None
    return function and ctypes.cast(function, ctypes.c_void_p).value


@functools.cache
def _table(in_bfloat16: bool) -> ctypes.Array:
    """`Library` of linear.cc. With AVX2, our own float32 product is the faster."""
    narrow = _onednn("dnnl_gemm_bf16bf16f32") if in_bfloat16 else None
    return (ctypes.c_void_p * 2)(narrow, None if native.instruction_set() == "avx2" else _onednn("dnnl_sgemm"))


def current() -> int:
    """For the kernels of a linear layer. A backward pass is given what its forward pass used."""
    return ctypes.addressof(_table(precision.is_cpu_bfloat16()))


def has_bfloat16() -> bool:
    """Whether the processor has instructions for it. The setting overrides that: without them, oneDNN is very slow."""
    choice = os.environ.get(_SETTING, "")
    if choice not in ("", "0", "1"):
        raise unknown(f"value of {_SETTING}", choice, ["0", "1"])
    is_wanted = choice == "1" if choice else bool(cpu_features() & {"amx_bf16", "avx512_bf16"})
    return is_wanted and native.library() is not None and _table(True)[0] is not None
