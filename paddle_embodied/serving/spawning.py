"""Runs a policy server in another process for as long as it is needed."""

import contextlib
import importlib.util
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paddle_embodied.core.errors import require
from paddle_embodied.core.processes import die_with_parent

API_KEY_VARIABLE = "PADDLE_EMBODIED_API_KEY"


class Endpoint(NamedTuple):
    url: str
    api_key: str | None


@contextlib.contextmanager
def own_server(
    source: str, python: str | None = None, arguments: Sequence[str] = (), settings: Sequence[str] = ()
) -> Iterator[Endpoint]:
    """On a free loopback port, behind a fresh key. `python` is that of an environment with Paddle."""
    require(
        python or any(map(importlib.util.find_spec, ("paddle", "onnxruntime"))),
        "This environment cannot run a policy. Give --server-python, or start `serve` and give --server.",
    )
    key = secrets.token_hex(16)
    command = [
        python or sys.executable,
        "-m",
        "paddle_embodied",
        "serve",
        "--port",
        "0",
        *arguments,
        "--",
        source,
        *settings,
    ]
    environment = {**os.environ, API_KEY_VARIABLE: key}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, text=True, preexec_fn=die_with_parent
    ) as server:
        try:
            assert server.stdout is not None
            url = next((line.split()[-1] for line in server.stdout if line.startswith("Serving ")), None)
            require(url, "The policy server did not start; its message is above.")
            yield Endpoint(str(url), key)
        finally:
            server.kill()
