"""What the commands print, and what they keep Paddle from printing."""

import contextlib
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from paddle_embodied.core.errors import RankError

SUPERVISOR = "PADDLE_EMBODIED_SUPERVISOR"  # the private folder of `train --nproc`, for the ranks that it started


def _as_text(message: str) -> str:
    """A message may quote a dataset, whose control characters must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], message)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + _as_text(record.getMessage())


@contextlib.contextmanager
def messages() -> Iterator[None]:
    logger, handler = logging.getLogger("paddle_embodied"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def report_failure(error: Exception, text: str) -> None:
    """Under `train --nproc` the supervisor prints one rank's error, and prefers a cause to its consequences."""
    folder, rank = os.environ.get(SUPERVISOR), os.environ.get("PADDLE_TRAINER_ID")
    if folder and rank:
        (Path(folder) / f"error-{int(isinstance(error, RankError))}-{int(rank):05d}").write_text(_as_text(text))
    else:
        print(_as_text(text), file=sys.stderr)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def import_paddle() -> None:
    """Imports Paddle without its notices, on all cores unless OMP_NUM_THREADS says otherwise."""
    os.environ.setdefault("OMP_NUM_THREADS", str(cores()))
    os.environ.setdefault("KMP_BLOCKTIME", "0")  # or MKL's idle threads spin while our kernels need the cores
    os.environ.setdefault("GLOG_minloglevel", "2")
    warnings.filterwarnings("ignore", module=r"paddle(\.|$)")
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        import paddle.distributed

        if paddle.distributed.get_world_size() > 1:
            from paddle_embodied.distributed.comm.collectives import start_backend

            start_backend()
