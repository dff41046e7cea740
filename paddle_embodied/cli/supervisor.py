"""`--nproc`: runs a command on several ranks through Paddle's launcher, and shows rank 0 and the error that matters.

The launcher copies the whole environment, tokens too, into its log folder. So that is a private temporary one.
"""

import contextlib
import logging
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from paddle_embodied.cli import console
from paddle_embodied.cli.console import cores
from paddle_embodied.core.errors import LostRankError, UserError, require
from paddle_embodied.core.processes import SUPERVISOR, die_with_parent, report_failure

MAX_RANKS_A_CORE = 8
_RESTARTS = "PADDLE_EMBODIED_RESTARTS"  # in the ranks' environment: how often they have been started again
# Files that a rank makes in the private folder.
_STARTED = "started"
_NO_RESTART = "no-restart"  # its error is the user's to mend, and would only come again


def is_rank() -> bool:
    return "PADDLE_TRAINER_ID" in os.environ


def is_restarted() -> bool:
    return os.environ.get(_RESTARTS, "0") != "0"


def _tell_supervisor(name: str) -> None:
    if SUPERVISOR in os.environ:
        Path(os.environ[SUPERVISOR], name).touch()


def run_rank(work: Callable[[], tuple[str, int]]) -> int:
    """Runs this process's part of a command, which returns its last line and the signal that stopped it, or 0."""
    if is_rank():
        die_with_parent()
        _tell_supervisor(_STARTED)
    console.import_paddle()
    try:
        summary, stopped_by = work()
    except (UserError, OSError) as error:
        if isinstance(error, UserError) and not isinstance(error, LostRankError):
            _tell_supervisor(_NO_RESTART)
        raise
    except Exception as error:
        report_failure(error, traceback.format_exc())
        return 1
    logging.getLogger(__name__).info(summary)
    # The launcher kills the other ranks as soon as one fails, and has its own status for a signal.
    return 128 + stopped_by if stopped_by and not is_rank() else 0


def launcher(ranks: int, logs: Path, device: str = "auto") -> list[str]:
    """The start of a command line: what follows it runs on each rank."""
    return [sys.executable, "-m", "paddle_embodied.cli.launcher", device, str(ranks), "--log_dir", str(logs)]


@contextlib.contextmanager
def _private_folder() -> Iterator[Path]:
    """Even if this process is killed, the folder goes: a shell removes it when its input, which we hold, closes."""
    with tempfile.TemporaryDirectory(prefix="paddle-embodied-") as name:
        script = 'read finished || { rm -rf -- "$0"; sleep 1; rm -rf -- "$0"; }'  # twice, as dying ranks may write
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        remover = subprocess.Popen(
            ["/bin/sh", "-c", script, name], stdin=subprocess.PIPE, start_new_session=True, **quiet
        )  # type: ignore[call-overload]
        try:
            yield Path(name)
        finally:
            remover.communicate(b"\n")


@dataclass(frozen=True)
class Cluster:
    """What a job adds to ranks on one machine that run once."""

    options: Sequence[str] = ()  # with which the launcher finds the other nodes
    max_restarts: int = 0
    timeout: float = math.inf  # seconds to wait for the other nodes


def launch(
    command: str,
    arguments: Sequence[str],
    ranks: int,
    logs: Path | None = None,
    device: str = "auto",
    cluster: Cluster | None = None,
) -> int:
    """If the ranks fail, their own logs, which hold no environment, are kept in `logs`."""
    limit, cluster = MAX_RANKS_A_CORE * cores(), cluster or Cluster()
    require(0 < ranks <= limit, f"--nproc must be from 1 to {limit} on this machine's {cores()} cores, not {ranks}.")
    environment = {"OMP_NUM_THREADS": str(max(1, cores() // ranks)), **os.environ}
    environment["PADDLE_EMBODIED_TERMINAL"] = str(int(sys.stderr.isatty()))
    for restarts in range(cluster.max_restarts + 1):
        if restarts:
            print(f"Starting the ranks again: restart {restarts} of {cluster.max_restarts}.", file=sys.stderr)
        with _private_folder() as folder:
            line = [
                *launcher(ranks, folder, device),
                *cluster.options,
                sys.executable,
                "-m",
                "paddle_embodied",
                command,
            ]
            with (folder / "launcher").open("wb") as output:
                process = subprocess.Popen(
                    [*line, *arguments],
                    env=environment | {SUPERVISOR: str(folder), _RESTARTS: str(restarts)},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # Ctrl-C reaches only this process, which asks the ranks to stop
                    preexec_fn=die_with_parent,
                )
            stopped_by = _follow(process, folder, cluster)
            if process.returncode == 0 or (stopped_by and not any(folder.glob("error-*"))):
                return 128 + stopped_by if stopped_by else 0
            print(_cause(folder), file=sys.stderr)
            if logs is not None:
                _keep_logs(folder, logs, f"{socket.gethostname()}." if cluster.options else "")
            if stopped_by or (folder / _NO_RESTART).exists() or not (folder / _STARTED).exists():
                break
    return 1


def _keep_logs(folder: Path, logs: Path, prefix: str) -> None:
    with contextlib.suppress(OSError):  # such as a run that failed before it had a folder
        logs.mkdir(exist_ok=True)
        for log in folder.glob("workerlog.*"):
            shutil.copy(log, logs / f"{prefix}{log.name}")


def _follow(process: subprocess.Popen, folder: Path, cluster: Cluster) -> int:
    """Copies rank 0's output until the launcher ends. Returns the signal that asked for a stop, or 0."""
    deadline = time.monotonic() + cluster.timeout
    signals: list[int] = []

    def ask_to_stop(number: int, _: object) -> None:
        signals.append(number)
        (folder / "stop").touch()
        if len(signals) == 1:
            os.write(2, b"\nSaving and stopping at the end of this step. Twice more to quit without saving.\n")
        elif len(signals) == 3:
            process.kill()

    previous = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM)}
    log = folder / "workerlog.0"
    log.touch()
    with log.open(errors="replace", newline="") as shown:
        has_ended = False
        while not has_ended:
            has_ended = process.poll() is not None
            print(shown.read(), end="", file=sys.stderr, flush=True)
            if cluster.options and not (folder / _STARTED).exists() and (signals or time.monotonic() > deadline):
                process.kill()  # it would wait for the other nodes for ever
            time.sleep(0.1)
    for number, handler in previous.items():
        signal.signal(number, handler)
    require(
        signals or (folder / _STARTED).exists() or time.monotonic() <= deadline,
        f"The other nodes did not join within {cluster.timeout:g} s. Run the same command on each, with a --master "
        "that all can reach. If they are only slow, raise --rank-timeout.",
    )
    return signals[0] if signals else 0


def _cause(folder: Path) -> str:
    if reported := sorted(folder.glob("error-*")):
        return reported[0].read_text()
    # The launcher ends the other ranks once one has died, at times before they have noticed.
    deaths = re.findall(r"code -(\d+) log \S*workerlog\.(\d+)", (folder / "launcher").read_text(errors="replace"))
    for number, rank in deaths:
        if int(number) == signal.SIGKILL:
            return f"Error: Rank {rank} of this machine was killed. If nobody did that, it ran out of memory."
    # A crash: rank 0's words are on the screen already.
    logs = [log for log in sorted(folder.glob("workerlog.*"))[1:] if log.stat().st_size]
    if not logs and (folder / "workerlog.0").stat().st_size:
        return "Error: this machine's first rank crashed or was killed."
    log = logs[0] if logs else folder / "launcher"
    return f"Error: the ranks stopped. The end of {log.name}:\n" + "\n".join(
        log.read_text(errors="replace").splitlines()[-25:]
    )
