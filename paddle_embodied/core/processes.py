"""How processes end: children with their parent, with their error, and without a crash."""

import ctypes
import os
import re
import signal
import sys
from pathlib import Path

from paddle_embodied.core.errors import RankError

SUPERVISOR = "PADDLE_EMBODIED_SUPERVISOR"  # the private folder of `train --nproc`, for the ranks that it started
_PR_SET_PDEATHSIG = 1


def as_text(message: str) -> str:
    """A message may quote a dataset, whose control characters must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], message)


def report_failure(error: Exception, text: str) -> None:
    """Under `train --nproc` the supervisor prints one rank's error, and prefers a cause to its consequences."""
    folder, rank = os.environ.get(SUPERVISOR), os.environ.get("PADDLE_TRAINER_ID")
    if folder and rank:
        (Path(folder) / f"error-{int(isinstance(error, RankError))}-{int(rank):05d}").write_text(as_text(text))
    else:
        print(as_text(text), file=sys.stderr, flush=True)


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
