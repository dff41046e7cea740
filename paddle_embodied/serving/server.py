"""A WebSocket server that openpi's clients can use. Each connection has an episode of its own."""

import asyncio
import concurrent.futures
import contextlib
import errno
import functools
import hmac
import logging
import socket
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.serving import wire
from paddle_embodied.serving.batching import MAX_BATCH, Batcher, Runner, explain
from paddle_embodied.serving.memory import MAX_MEMORY_MB, MemoryBudget
from paddle_embodied.serving.observations import checked_seed, default_prompt_for, with_prompt
from paddle_embodied.serving.seats import Client, Seats

MAX_MESSAGE_MB = 64.0
PROTOCOL_VERSION = 1


def listen(host: str, port: int) -> socket.socket:
    require(0 <= port < 65_536, f"--port must be from 0 to 65535, not {port}.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        mend = "Choose another --port." if error.errno in (errno.EADDRINUSE, errno.EACCES) else "Check --host."
        reason = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise UserError(f"Cannot listen on {host}:{port}: {reason}. {mend}") from None


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class PolicyServer:
    """It warms the policy up before it listens."""

    def __init__(
        self,
        runner: Runner,
        host: str = "127.0.0.1",
        port: int = 8000,
        api_key: str | None = None,
        translate: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict,
        max_message_mb: float = MAX_MESSAGE_MB,
        default_prompt: str | None = None,
        max_batch: int = MAX_BATCH,
        max_memory_mb: float = MAX_MEMORY_MB,
    ) -> None:
        self.runner, self.api_key, self.translate = runner, api_key, translate
        self.default_prompt, self.max_message_mb = default_prompt_for(runner, default_prompt), max_message_mb
        self.seats, self.memory = Seats(), MemoryBudget(max_memory_mb)
        self.batcher = Batcher(runner, self.memory, max_batch)
        self._listener = listen(host, port)
        self._stopped: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.url = f"ws://{address(host, self._listener.getsockname()[1])}"

    def serve_forever(self) -> None:
        asyncio.run(self._serve())

    def shutdown(self) -> None:
        """May be called from any thread."""
        if not self._stopped.done():
            self._stopped.set_result(None)

    async def _serve(self) -> None:
        abilities = {"protocol_version": PROTOCOL_VERSION, "takes_jpeg": True, "max_batch": self.batcher.max_batch}
        greeting = wire.pack({**abilities, **self.runner.metadata, "default_prompt": self.default_prompt})
        quiet = logging.getLogger(f"{__name__}.sockets")
        quiet.setLevel(logging.CRITICAL)  # or each stray connection prints a traceback
        connection_class: Any = functools.partial(Client, memory=self.memory, seats=self.seats)
        async with serve(
            functools.partial(self._serve_client, greeting),
            sock=self._listener,
            create_connection=connection_class,
            process_request=self._check_request,
            origins=[None],  # a web page that the user has open must not reach the robot
            compression=None,
            max_size=int(self.max_message_mb * 2**20),
            max_queue=2,
            ping_interval=None,  # a client may be busy simulating for minutes. See `Seats`.
            logger=quiet,
        ):
            await asyncio.wrap_future(self._stopped)
        self.batcher.close()

    def _check_request(self, connection: ServerConnection, request: Any) -> Any:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        offered = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self.api_key and not hmac.compare_digest(offered, f"Api-Key {self.api_key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.\n")
        return None

    async def _serve_client(self, greeting: bytes, client: Any) -> None:
        if not await self.seats.take(client):
            await client.close(CloseCode.TRY_AGAIN_LATER, f"The server already has {self.seats.count} clients.")
            return
        try:
            with contextlib.suppress(ConnectionClosed):
                session = self.runner.session()
                await client.send(greeting)
                while True:
                    await client.send(await self._answer_next(client, session))
        finally:
            self.seats.leave(client)

    async def _answer_next(self, client: Client, session: Runner) -> bytes | str:
        """An error is a text frame, which openpi's client raises. The connection stays open."""
        raw = await client.recv()
        size, client.is_served = len(raw if isinstance(raw, bytes) else raw.encode()), True
        try:
            require(isinstance(raw, bytes), "Send observations as binary msgpack frames.")
            message = wire.unpack(raw)  # type: ignore[arg-type]
            del raw  # or a waiting request would hold its bytes twice
            return wire.pack(await self._answer(session, message))
        except Exception as error:
            return explain(error)
        finally:
            client.answered(size)

    async def _answer(self, session: Runner, message: Any) -> dict[str, Any]:
        require(isinstance(message, dict), "An observation is a map with `images`, `state` and `prompt`.")
        if message.get("reset") is True:
            session.reset(checked_seed(message.get("seed")))
            return {"reset": True}
        return await self.batcher.infer(session, with_prompt(self.translate(message), self.default_prompt))
