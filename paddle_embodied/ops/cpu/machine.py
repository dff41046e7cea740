"""Process-wide settings that make Paddle's CPU build faster."""

import ctypes
import functools
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


@functools.cache
def cpu_features() -> frozenset[str]:
    """The words of the first processor's entry in /proc/cpuinfo: its vendor and its flags."""
    info = Path("/proc/cpuinfo")
    return frozenset(info.read_text().split("\n\n")[0].split()) if info.exists() else frozenset()


def tune_matrix_library() -> None:
    """Paddle's MKL takes a path five times slower on AMD unless told otherwise before its first product."""
    if {"AuthenticAMD", "avx2", "fma"} <= cpu_features():
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")


def tune_allocator() -> None:
    """Lets glibc reuse freed tensors instead of mapping and clearing fresh pages for each.

    Any MALLOC_* variable in the environment is the user's own choice, and turns this off.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(_M_ARENA_MAX, 1)  # what the communication thread frees, the main thread can use
