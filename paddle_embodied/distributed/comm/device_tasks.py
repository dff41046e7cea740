"""Collectives on a device's own stream. The host goes on at once, so it has to look after them."""

import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar


class DeviceTask:
    """One such collective, with its buffers.

    A wait for one of Paddle's NCCL tasks makes its allocator forget that any other task's buffers are in use. So they
    are held here until the computing stream has been told to wait, even if nobody wants the result.
    """

    # The scheduler's thread launches them, and the main thread waits for some. Paddle's NCCL group has no lock.
    _lock = threading.RLock()
    launched = 0  # by this rank
    _latest: ClassVar[tuple[Any, float] | None] = None

    def __init__(self, launch: Callable[..., Any], arguments: tuple) -> None:
        self._task, self._buffers = None, arguments
        with self._lock:
            DeviceTask.launched += 1
            self._task = launch(*arguments, False)
            DeviceTask._latest = self._task, time.monotonic()

    def wait(self) -> None:
        with self._lock:
            if self._task is not None:
                self._task.wait()
            self._task, self._buffers = None, ()

    __del__ = wait

    @classmethod
    def stalled_for(cls) -> float:
        """Seconds since the latest was launched, or 0 if it has finished. A host that a device holds up stops there."""
        latest = cls._latest
        return 0.0 if latest is None or latest[0].is_completed() else time.monotonic() - latest[1]
