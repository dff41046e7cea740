"""A ZeroMQ server with the endpoints of Isaac-GR00T's."""

import asyncio
import collections
import concurrent.futures
import hmac
from dataclasses import dataclass, field
from typing import Any

import zmq
import zmq.asyncio

from paddle_embodied.core.errors import UserError, brief, require, unknown
from paddle_embodied.serving.batching import MAX_BATCH, Batcher, explain
from paddle_embodied.serving.groot import encodings
from paddle_embodied.serving.groot.modalities import Modalities
from paddle_embodied.serving.memory import MAX_MEMORY_MB, MemoryBudget
from paddle_embodied.serving.observations import checked_seed, default_prompt_for, with_prompt
from paddle_embodied.serving.seats import KEEPALIVE, MAX_CLIENTS
from paddle_embodied.serving.server import MAX_MESSAGE_MB, address, listen

ENDPOINTS = ("get_action", "get_modality_config", "ping", "reset")


@dataclass
class _Episode:
    seed: int
    sessions: list[Any] = field(default_factory=list)  # one for each row of the client's batch


class GrootServer:
    """Each row of each client's batch has noise of its own. The arguments are those of `PolicyServer`."""

    def __init__(
        self,
        runner: Any,
        host: str = "127.0.0.1",
        port: int = 5555,
        api_key: str | None = None,
        keys: str | None = None,
        max_message_mb: float = MAX_MESSAGE_MB,
        default_prompt: str | None = None,
        max_batch: int = MAX_BATCH,
        max_memory_mb: float = MAX_MEMORY_MB,
    ) -> None:
        """`keys` is a preset or a YAML file with the client's names."""
        family = runner.family
        require(
            not family.episodes.streams,
            f"{family.config.model_type} needs a frame after every action, which Isaac-GR00T's clients do not send. "
            "Leave --protocol out.",
        )
        require(
            runner.embodiment or len(family.robots) == 1,
            f"Isaac-GR00T's clients name no robot. Add robot.embodiment=NAME, one of: {brief(family.robots)}.",
        )
        self.modalities = Modalities(family, family.robots[runner.embodiment or next(iter(family.robots))], keys)
        self.runner, self.api_key = runner, api_key
        self.default_prompt = default_prompt_for(runner, default_prompt)
        self.memory = MemoryBudget(max_memory_mb)
        self.batcher = Batcher(runner, self.memory, max_batch)
        # ZeroMQ does not say when a client leaves. So only the latest clients' episodes are kept, oldest first.
        self._episodes: collections.OrderedDict[bytes, _Episode] = collections.OrderedDict()
        self._answering: dict[bytes, asyncio.Task[None]] = {}
        self._stopped: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._bind(host, port, max_message_mb)

    def _bind(self, host: str, port: int, max_message_mb: float) -> None:
        with listen(host, port) as trial:  # for its messages, and to resolve the name as the other server does
            numeric_host, port = trial.getsockname()[:2]
        options = {
            zmq.MAXMSGSIZE: int(max_message_mb * 2**20),
            zmq.RCVHWM: 1,
            zmq.IPV6: ":" in numeric_host,
            zmq.TCP_KEEPALIVE: 1,
            zmq.TCP_KEEPALIVE_IDLE: KEEPALIVE["TCP_KEEPIDLE"],
            zmq.TCP_KEEPALIVE_INTVL: KEEPALIVE["TCP_KEEPINTVL"],
            zmq.TCP_KEEPALIVE_CNT: KEEPALIVE["TCP_KEEPCNT"],
        }
        for option, value in options.items():
            self._socket.setsockopt(option, value)
        self.url = f"tcp://{address(host, port)}"
        try:
            self._socket.bind(f"tcp://{address(numeric_host, port)}")
        except zmq.ZMQError as error:
            raise UserError(f"Cannot listen on {host}:{port}: {error}. Choose another --port.") from None

    def serve_forever(self) -> None:
        try:
            asyncio.run(self._serve())
        finally:
            self.batcher.close()
            self._context.destroy(linger=0)

    def shutdown(self) -> None:
        """May be called from any thread."""
        if not self._stopped.done():
            self._stopped.set_result(None)

    async def _serve(self) -> None:
        receiving = asyncio.create_task(self._receive())
        await asyncio.wait([receiving, asyncio.wrap_future(self._stopped)], return_when=asyncio.FIRST_COMPLETED)
        if receiving.done():
            receiving.result()

    async def _receive(self) -> None:
        while True:
            *envelope, raw = await self._socket.recv_multipart()
            client = envelope[0]
            if len(envelope) > 3:  # a client's address, perhaps a request's number, and an empty frame
                continue
            if client in self._answering or len(self._answering) >= MAX_CLIENTS:
                text = f"The server takes one request at a time from each of {MAX_CLIENTS} clients. Try again."
                await self._socket.send_multipart([*envelope, encodings.pack({"error": text})])
            else:
                self._answering[client] = asyncio.create_task(self._reply(envelope, raw))
            await asyncio.sleep(0)  # or a steady stream of requests would keep the replies from their turn

    async def _reply(self, envelope: list[bytes], raw: bytes) -> None:
        try:
            with self.memory.holding(2 * len(raw)):  # as it came, and unpacked
                request, encoding = encodings.unpack(raw)
                reply = encodings.pack(await self._answer(envelope[0], request), encoding)
        except Exception as error:
            reply = encodings.pack({"error": explain(error)})
        del self._answering[envelope[0]]
        await self._socket.send_multipart([*envelope, reply])

    async def _answer(self, client: bytes, request: Any) -> Any:
        require(isinstance(request, dict), "A request is a map with `endpoint` and `data`.")
        offered = request.get("api_token")
        is_right = isinstance(offered, str) and hmac.compare_digest(offered.encode(), (self.api_key or "").encode())
        require(is_right or not self.api_key, "The API key is missing or wrong. Give it to the client as `api_token`.")
        endpoint, data = request.get("endpoint", "get_action"), request.get("data") or {}
        require(isinstance(endpoint, str), "`endpoint` must be text.")
        require(endpoint != "kill", "A client cannot stop this server. Stop it where it runs.")
        if endpoint not in ENDPOINTS:
            raise unknown("endpoint", endpoint[:80], ENDPOINTS)
        require(
            isinstance(data, dict) and isinstance(data.get("options") or {}, dict), "`data` and its `options` are maps."
        )
        options = data.get("options") or {}
        if endpoint == "ping":
            return {"status": "ok", "message": f"Serving {self.runner.family.config.model_type}"}
        if endpoint == "get_modality_config":
            return self.modalities.config()
        if endpoint == "reset":
            require(set(options) <= {"seed"}, "The only option of `reset` is `seed`.")
            seed, episode = checked_seed(options.get("seed")), self._episode(client)
            episode.seed, episode.sessions = episode.seed if seed is None else seed, []
            return {}
        require(not options, "`get_action` takes no options here. For real-time chunking, use our own client.")
        return await self._get_action(client, data.get("observation"))

    def _episode(self, client: bytes) -> _Episode:
        self._episodes.setdefault(client, _Episode(self.runner.seed))
        self._episodes.move_to_end(client)
        if len(self._episodes) > MAX_CLIENTS:
            self._episodes.popitem(last=False)
        return self._episodes[client]

    async def _get_action(self, client: bytes, message: Any) -> list[dict[str, Any]]:
        rows = [with_prompt(row, self.default_prompt) for row in self.modalities.observations(message)]
        episode = self._episode(client)
        for row in range(len(episode.sessions), len(rows)):
            episode.sessions.append(self.runner.session())
            episode.sessions[row].reset(episode.seed + row)
        calls = map(self.batcher.infer, episode.sessions, rows)
        results = []
        for outcome in await asyncio.gather(*calls, return_exceptions=True):  # every row ends before memory is freed
            if isinstance(outcome, BaseException):
                raise outcome
            results.append(outcome)
        warnings = [warning for result in results for warning in result.get("warnings", ())]
        info = {"server_timing": results[-1]["server_timing"], "warnings": warnings}
        return [self.modalities.actions([result["actions"] for result in results], message), info]
