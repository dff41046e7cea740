"""A worker's batch reaches the trainer through shared memory, so that receiving it copies no array.

The trainer makes a nameless file in memory, and the worker opens it through /proc. Unlike a file in /dev/shm, it is
not limited to a container's 64 MB, and no process that is killed leaves it behind.
"""

import collections
import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_LEAST_SHARED = 1 << 16  # bytes. Smaller arrays go through the pipe
_ALIGNMENT = 64


class Packed(NamedTuple):
    pickled: bytes
    spans: list[tuple[int, int]]  # of the large arrays, in the shared file


class SharedFile:
    """It is used again once its last batch is gone, since new pages cost the trainer more than all the rest."""

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("batch")
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self._memory: Any = b""
        self._arrays: Callable[[], object] = lambda: None  # a weak reference to the base of that batch's arrays

    @property
    def is_free(self) -> bool:
        return self._arrays() is None

    def unpack(self, packed: Packed) -> Any:
        """Its arrays keep the memory alive, also after `close`."""
        if (size := os.fstat(self._descriptor).st_size) > len(self._memory):
            self._memory = mmap.mmap(self._descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        whole = np.frombuffer(self._memory, np.uint8)
        self._arrays = weakref.ref(whole)
        return pickle.loads(packed.pickled, buffers=[whole[start:end] for start, end in packed.spans])

    def close(self) -> None:
        self._memory = b""
        os.close(self._descriptor)


class SharedFiles:
    """Results are received in the order in which they were asked for."""

    def __init__(self) -> None:
        self._awaited, self._received = collections.deque[SharedFile](), list[SharedFile]()

    def next_path(self) -> str | None:
        """For `pack`. None on a system that has no such files."""
        if sys.platform != "linux":
            return None
        free = [file for file in self._received if file.is_free]
        if free:
            self._received.remove(free[0])
        self._awaited.append(free[0] if free else SharedFile())
        return self._awaited[-1].path

    def receive(self, result: Any) -> Any:
        if not isinstance(result, Packed):
            return result
        self._received.append(self._awaited.popleft())
        return self._received[-1].unpack(result)

    def close(self) -> None:
        for file in (*self._awaited, *self._received):
            file.close()


def pack(batch: Any, path: str | None) -> Any:
    if path is None:
        return batch
    spans: list[tuple[int, int]] = []
    with open(path, "r+b") as file:

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            values = buffer.raw()
            if values.nbytes >= _LEAST_SHARED:
                start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                spans.append((start, start + file.write(values)))
            return values.nbytes < _LEAST_SHARED

        return Packed(pickle.dumps(batch, protocol=5, buffer_callback=stays_in_pickle), spans)
