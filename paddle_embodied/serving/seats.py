"""Which WebSocket clients are let in, how much each holds, and how one that has vanished is noticed."""

import asyncio
import contextlib
import socket
import time
from typing import Any

from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from paddle_embodied.serving.memory import MemoryBudget

MAX_CLIENTS = 64
PING_SECONDS = 5.0
# The other machine's kernel answers these probes, however busy its program is. One that is gone is dropped in a minute.
KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_FRAMING_BYTES = 1024  # more than the headers and pings that come with one message


class Client(ServerConnection):
    """A connection whose bytes count against the budget from when they arrive until their message is answered."""

    def __init__(self, *arguments: Any, memory: MemoryBudget, seats: "Seats", **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.last_heard = time.monotonic()
        self.is_served = False  # one of its messages is with the policy
        self._memory, self._seats = memory, seats
        self._held_bytes, self._is_refused = 0, False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        link = transport.get_extra_info("socket")
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for name, value in KEEPALIVE.items():
            if hasattr(socket, name):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def data_received(self, data: bytes) -> None:
        self.last_heard = time.monotonic()
        if self._is_refused:
            return
        if self._memory.held + len(data) > self._memory.limit:
            self._seats.drop_stalled(self.last_heard)
        if self._memory.take(len(data)):
            self._held_bytes += len(data)
            super().data_received(data)
            return
        # The rest of the message is read and thrown away, so that the client gets as far as reading the reason.
        self._is_refused = True
        self.protocol.fail(CloseCode.TRY_AGAIN_LATER, self._memory.refusal)
        self.send_data()
        self.loop.call_later(PING_SECONDS, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if not self.is_served:
            self._give_back(self._held_bytes)

    @property
    def is_sending(self) -> bool:
        return self._held_bytes > _FRAMING_BYTES and not self.is_served

    def drop(self) -> None:
        self.transport.abort()
        self._give_back(self._held_bytes)

    def answered(self, message_bytes: int) -> None:
        self.is_served = False
        self._give_back(self._held_bytes if self.transport.is_closing() else message_bytes + _FRAMING_BYTES)

    def _give_back(self, size: int) -> None:
        size = min(size, self._held_bytes)
        self._held_bytes -= size
        self._memory.give_back(size)


class Seats:
    """While there is room, a client may be silent for as long as it likes."""

    def __init__(self, count: int = MAX_CLIENTS, ping_seconds: float = PING_SECONDS) -> None:
        self.count, self.ping_seconds = count, ping_seconds
        self._seated: set[Client] = set()

    async def take(self, newcomer: Client) -> bool:
        """If all are taken, the newcomer replaces the longest silent client of those that do not answer a ping."""
        if len(self._seated) >= self.count:
            asked = time.monotonic()
            await asyncio.gather(*map(self._ping, self._seated))
            silent = [client for client in self._seated if client.last_heard < asked and not client.is_served]
            if silent and len(self._seated) >= self.count:
                vanished = min(silent, key=lambda client: client.last_heard)
                vanished.drop()
                self.leave(vanished)
        if len(self._seated) >= self.count:
            return False
        self._seated.add(newcomer)
        return True

    def drop_stalled(self, now: float) -> None:
        """Frees the memory of clients that fell silent in the middle of a message."""
        for client in self._seated:
            if client.is_sending and now - client.last_heard > self.ping_seconds:
                client.drop()

    def leave(self, client: Client) -> None:
        self._seated.discard(client)

    async def _ping(self, client: Client) -> None:
        async def answered() -> None:
            await (await client.ping())

        with contextlib.suppress(asyncio.TimeoutError, ConnectionClosed):  # not the built-in one on Python 3.10
            await asyncio.wait_for(answered(), self.ping_seconds)
