"""Serve a policy to robots, in openpi's protocol or Isaac-GR00T's."""

import argparse
import logging
import math
import os
import signal
from typing import Any

from paddle_embodied.cli import console, settings
from paddle_embodied.core.errors import brief, require
from paddle_embodied.serving.spawning import API_KEY_VARIABLE

DEFAULT_PORTS = {"openpi": 8000, "groot": 5555}
logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    settings.add_policy_arguments(parser)
    settings.add_device_flags(parser)
    settings.add_steps_flag(parser)
    parser.add_argument("--cuda-graphs", action="store_true", help="Replay each chunk's kernels from a recording.")
    text = "openpi's WebSocket, which our client speaks too, or Isaac-GR00T's ZeroMQ. [openpi]"
    parser.add_argument("--protocol", choices=DEFAULT_PORTS, default="openpi", help=text)
    parser.add_argument("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in. [127.0.0.1]")
    parser.add_argument("--port", type=int, help="0 picks a free one. [8000, or 5555 for groot]")
    parser.add_argument(
        "--api-key", help=f"Clients must send it. Safer in {API_KEY_VARIABLE}, which `ps` does not show."
    )
    text = "Clients' keys: a YAML file, or libero, droid or aloha; or so100 with --protocol groot."
    parser.add_argument("--keys", metavar="NAME_OR_FILE", help=text)
    parser.add_argument("--default-prompt", metavar="TEXT", help="The instruction for observations that have none.")
    parser.add_argument("--seed", type=int, default=0, help="Of the sampling noise, until a client resets it. [0]")
    parser.add_argument("--max-batch", type=int, default=16, metavar="N", help="Waiting requests run at once. [16]")
    parser.add_argument("--max-message-mb", type=float, default=64.0, metavar="MB", help="For one request. [64]")
    parser.add_argument("--max-memory-mb", type=float, default=1024.0, metavar="MB", help="For all requests. [1024]")


def run(arguments: argparse.Namespace) -> None:
    require(arguments.seed >= 0, "--seed must not be negative.")
    require(arguments.max_message_mb > 0, "--max-message-mb must be above 0.")
    require(
        arguments.max_message_mb <= arguments.max_memory_mb < math.inf,
        "--max-memory-mb must be finite, and at least --max-message-mb.",
    )
    require(arguments.max_batch >= 1, "--max-batch must be 1 or more.")
    port = DEFAULT_PORTS[arguments.protocol] if arguments.port is None else arguments.port
    if console.import_paddle_if_installed():
        from paddle_embodied.ops.cpu.machine import tune_allocator

        tune_allocator()
    from paddle_embodied import api
    from paddle_embodied.serving.server import listen

    # A busy port should fail before the slow load. It is let go again, so that early clients are refused, not stuck.
    listen(arguments.host, port).close()
    settings.apply_imports(arguments)
    options = {name: vars(arguments)[name] for name in ("seed", "settings", "device", "dtype", "steps", "cuda_graphs")}
    runner = api.load_policy(arguments.source, **options)
    key = arguments.api_key or os.environ.get(API_KEY_VARIABLE)
    shared = ("host", "default_prompt", "max_batch", "max_message_mb", "max_memory_mb")
    make_server = _groot_server if arguments.protocol == "groot" else _openpi_server
    server = make_server(
        runner, arguments.keys, port=port, api_key=key, **{name: vars(arguments)[name] for name in shared}
    )
    if not key and arguments.host not in ("127.0.0.1", "localhost", "::1"):
        logger.warning("Anyone who can reach this port can use the policy. Set --api-key.")
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))  # there is nothing to save, and clients may hold threads open
    logger.info(f"The checkpoint is {runner.checkpoint}.")
    print(f"Serving {runner.family.config.model_type} at {server.url}", flush=True)
    server.serve_forever()


def _openpi_server(runner: Any, keys: str | None, **options: Any) -> Any:
    from paddle_embodied.serving.keys import load_key_map
    from paddle_embodied.serving.server import PolicyServer

    if keys is None:
        return PolicyServer(runner, **options)
    robots = runner.family.robots
    served = [robots[runner.embodiment]] if runner.embodiment else robots.values()
    require(
        not any(runner.lookback(robot).span for robot in served),
        "This policy looks at earlier steps, which openpi's clients do not send. Leave --keys out, and use our client.",
    )
    cameras = {tuple(robot.active_cameras) for robot in served}
    require(len(cameras) == 1, "--keys needs a policy whose robots all have the same cameras.")
    key_map = load_key_map(keys, cameras.pop())
    _log_cameras(key_map.images)
    return PolicyServer(runner, translate=key_map, **options)


def _groot_server(runner: Any, keys: str | None, **options: Any) -> Any:
    from paddle_embodied.serving.groot.server import GrootServer

    server = GrootServer(runner, keys=keys, **options)
    names = server.modalities.keys
    _log_cameras(names.video)
    logger.info(f"State groups: {brief(names.state)}. Action groups: {brief(names.action)}.")
    return server


def _log_cameras(views: dict[str, str | None]) -> None:
    logger.info("Cameras: " + ", ".join(f"{camera} from {view or 'nothing'}" for camera, view in views.items()))
