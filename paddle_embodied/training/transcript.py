"""A run's console.log: for each start, the version, the command, and what it said."""

import contextlib
import logging
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from paddle_embodied import __version__
from paddle_embodied.core.processes import as_text


def note(folder: Path, text: str) -> None:
    # A full disk is reported where it costs something.
    with contextlib.suppress(OSError), (folder / "console.log").open("a", encoding="utf-8", errors="replace") as file:
        print(as_text(text), file=file)


class _Handler(logging.Handler):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def emit(self, record: logging.LogRecord) -> None:
        note(self.folder, "Warning: " * (record.levelno >= logging.WARNING) + record.getMessage())


@contextlib.contextmanager
def transcript(folder: Path, is_kept: bool) -> Iterator[None]:
    if not is_kept:
        yield
        return
    logger, handler = logging.getLogger("paddle_embodied"), _Handler(folder)
    # Python prints warnings only while a logger has no handler at all.
    handlers = [handler] if logger.hasHandlers() or not logging.lastResort else [handler, logging.lastResort]
    started = time.strftime("%Y-%m-%d %H:%M:%S %z")
    note(folder, f"== {started}, paddle_embodied {__version__}, in {Path.cwd()}\n$ {shlex.join(sys.orig_argv)}")
    for item in handlers:
        logger.addHandler(item)
    try:
        yield
    except Exception as error:
        note(folder, f"Error: {error}")
        raise
    finally:
        for item in handlers:
            logger.removeHandler(item)
