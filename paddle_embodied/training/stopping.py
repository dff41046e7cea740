"""Turns SIGTERM and Ctrl-C into a request to stop at the end of the step."""

import os
import signal
import threading
from pathlib import Path
from typing import Any

from typing_extensions import Self


class StopRequest:
    """The launcher signals each rank three times, so a further signal must not mean "quit now"."""

    def __init__(self) -> None:
        self._signal = 0
        self._previous: dict[int, Any] = {}
        # `train --nproc` asks through a file: a signalled launcher would kill ranks that take 30 s to save.
        folder = os.environ.get("PADDLE_EMBODIED_SUPERVISOR")
        self._file = Path(folder) / "stop" if folder else None

    def __enter__(self) -> Self:
        self._signal = 0
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_IGN if self._signal and "PADDLE_TRAINER_ID" in os.environ else handler)

    def _note(self, number: int, _: object) -> None:
        self._signal = number

    def signal(self) -> int:
        """The signal that asked, or 0."""
        return self._signal or (int(signal.SIGTERM) if self._file and self._file.exists() else 0)
