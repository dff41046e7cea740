"""How processes end: children with their parent, and without a crash."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with_parent(how: int = signal.SIGKILL) -> None:
    """On Linux, has the kernel signal this process when the one that started it ends, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))


def skip_native_exit_handlers() -> None:
    """Once Python has shut down, the process flushes C's streams and ends with its status. It needs glibc.

    Only handlers that are already registered are skipped, since the newest runs first.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
        libc.__cxa_atexit(libc.fflush, None, None)
