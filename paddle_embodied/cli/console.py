"""What the commands print, and what they keep Paddle from printing."""

import contextlib
import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paddle_embodied.core.processes import as_text


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + as_text(record.getMessage())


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


def printable(line: str) -> str:
    """A dataset's text must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)


def table_lines(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in (*rows[:1], *(row.values() for row in rows))]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def import_paddle_if_installed() -> bool:
    """For a command that may be given an ONNX export."""
    if is_installed := bool(importlib.util.find_spec("paddle")):
        import_paddle()
    return is_installed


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
