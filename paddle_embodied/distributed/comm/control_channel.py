"""Carries the ranks' short control messages over a Gloo group, which runs on the host and so never stalls a GPU.

In a round, rank 0 gathers one message from each rank and broadcasts one answer, which it makes from them. The work on
rank 0 grows in proportion to the ranks, and the work on any other rank does not grow.
"""

import ctypes
import json
import struct
from collections.abc import Callable
from typing import Any, Protocol

from paddle import Tensor

from paddle_embodied.ops import internals

_HEADER = struct.Struct("<q")  # the length of the text that follows
SLOT_BYTES = 1024  # Gloo moves buffers of an agreed size. A longer text takes a second transfer


class Transport(Protocol):
    rank: int

    def gather(self, data: bytes) -> list[bytes]:
        """On rank 0, each rank's data. All are of one length."""

    def broadcast(self, data: bytes) -> bytes:
        """Rank 0's data. All are of one length."""


class GlooTransport:
    def __init__(self, group: Any, rank: int, size: int) -> None:
        self.group, self.rank, self.size = group, rank, size
        self._slots = self._buffers(SLOT_BYTES)

    def _buffers(self, length: int) -> list[Tensor]:
        """The first is for sending. Rank 0 receives into the others."""
        count = 1 + (self.size if self.rank == 0 else 1)
        return [internals.bytes_on_cpu(length) for _ in range(count)]

    def _filled(self, data: bytes) -> list[Tensor]:
        buffers = self._slots if len(data) == SLOT_BYTES else self._buffers(len(data))
        ctypes.memmove(buffers[0].data_ptr(), data, len(data))
        return buffers

    def gather(self, data: bytes) -> list[bytes]:
        own, *received = self._filled(data)
        self.group.gather(own, received, 0, True, False).wait()
        return [_bytes_of(buffer) for buffer in received] if self.rank == 0 else []

    def broadcast(self, data: bytes) -> bytes:
        own = self._filled(data)[0]
        self.group.broadcast(own, 0, True).wait()
        return _bytes_of(own)


def _bytes_of(buffer: Tensor) -> bytes:
    return ctypes.string_at(buffer.data_ptr(), buffer.shape[0])


def _slot(length: int, text: bytes = b"") -> bytes:
    return (_HEADER.pack(length) + text).ljust(SLOT_BYTES)[:SLOT_BYTES]


def _length(slot: bytes) -> int:
    return _HEADER.unpack_from(slot)[0]


def _fits(length: int) -> bool:
    return _HEADER.size + length <= SLOT_BYTES


class ControlChannel:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.rounds = 0

    def exchange(self, message: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Gives every rank `decide(all messages in rank order)`. Messages and the answer are JSON values."""
        self.rounds += 1
        text, answer = json.dumps(message).encode(), b""
        slots = self.transport.gather(_slot(len(text), text))
        longest = max(map(_length, slots), default=0)
        if self.transport.rank == 0 and _fits(longest):
            answer = _decided(decide, [slot[_HEADER.size : _HEADER.size + _length(slot)] for slot in slots])
        # A negative length asks for the messages again, padded to that size.
        reply = self.transport.broadcast(_slot(len(answer) if _fits(longest) else -longest, answer))
        if _length(reply) < 0:
            texts = self.transport.gather(text.ljust(-_length(reply)))
            answer = _decided(decide, texts) if self.transport.rank == 0 else b""
            reply = self.transport.broadcast(_slot(len(answer), answer))
        if _fits(_length(reply)):
            return json.loads(reply[_HEADER.size : _HEADER.size + _length(reply)])
        return json.loads(self.transport.broadcast(answer.ljust(_length(reply))))


def _decided(decide: Callable[[list[Any]], Any], texts: list[bytes]) -> bytes:
    return json.dumps(decide(json.loads(b"[" + b",".join(texts) + b"]"))).encode()
