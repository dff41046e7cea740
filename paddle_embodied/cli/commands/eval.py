"""Evaluate a policy in a simulator, or open loop on recorded episodes."""

import argparse
import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paddle_embodied.cli import console, settings
from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import build
from paddle_embodied.serving.spawning import API_KEY_VARIABLE, Endpoint, own_server

_PROTOCOL = {
    "seed": "Picks the scenes and the policy's noise. `record` uses 0. [1]",
    "replan_steps": "Actions run from each chunk. Unset: the checkpoint's number, else the benchmark's.",
    "instructions": "Replaces the instruction, as task=text,task=text. The text may hold commas.",
    "cameras": "Pairs cameras, as policy's=benchmark's. Unset: by their names, else in order.",
    "embodiment": "Which of the policy's robots this is.",
    "delay_steps": "Steps that the simulator runs on while each chunk is computed. [0]",
    "chunking": "Meanwhile the robot holds still (blocking), or plays the old chunk on (async, or rtc, in which the "
    "new chunk continues it). [blocking]",
    "takeover": "The benchmark's expert takes over for 10 steps where an action is this far from its own.",
}
_EFFORT = {
    "tasks": "Comma-separated. Unset: the benchmark's usual ones.",
    "episodes": "For each task. Unset: the benchmark's usual number.",
    "videos": "Episodes of each task to film, failures first. [2]",
    "workers": "Simulators at once. [1]",
    "episode_timeout": "Seconds after which an episode counts as stuck. [1800]",
    "record": "A folder that gets each episode, as a LeRobot dataset.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s (RUN_OR_CHECKPOINT | --server URL) --benchmark NAME --output-dir DIR [flags] [key=value ...]"
    )
    parser.add_argument(
        "words",
        nargs="*",
        metavar="key=value",
        help="The benchmark's settings, such as max_steps; and the policy's, model.* and robot.*.",
    )
    text = "metaworld, pusht, libero, maniskill, calvin, simplerenv, robotwin, or open-loop."
    parser.add_argument("--benchmark", required=True, metavar="NAME", help=text)
    parser.add_argument("--output-dir", required=True, type=Path, metavar="DIR")
    parser.add_argument("--server", metavar="URL", help="A running `serve`, instead of a checkpoint.")
    parser.add_argument("--api-key", help=f"For --server; or set {API_KEY_VARIABLE}.")
    parser.add_argument("--server-python", metavar="PATH", help="Serve the checkpoint from this environment's Python.")
    for name, text in (_PROTOCOL | _EFFORT).items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="X", help=text)
    parser.add_argument("--dataset-path", metavar="PATH", help="open-loop: other data than the run's own.")
    parser.add_argument(
        "--episode-ids", type=int, nargs="+", default=[], metavar="N", help="open-loop: which episodes."
    )
    settings.add_device_flags(parser)
    settings.add_steps_flag(parser)
    settings.add_import_flag(parser)


def _given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}


def _sort_words(words: Iterable[str]) -> tuple[list[str], list[str], dict[str, str]]:
    """The policies that are named, the policy's settings, and the benchmark's options."""
    sources, policy_settings, options = [], [], {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or os.path.exists(word):
            sources.append(word)
        elif key.startswith(("model.", "robot.")):
            policy_settings.append(word)
        else:
            options[key] = value
    return sources, policy_settings, options


def run(arguments: argparse.Namespace) -> None:
    from paddle_embodied.evaluation.rollout import Protocol

    sources, arguments.settings, options = _sort_words(arguments.words)
    require(not (arguments.server and arguments.settings), "model.* and robot.* settings go to the `serve` command.")
    require(not (arguments.server and settings.given_device_flags(arguments)), "--device and --dtype go to `serve`.")
    require(not arguments.server or arguments.steps is None, "--steps goes to `serve`.")
    require(len(sources) + bool(arguments.server) == 1, "Give one run or checkpoint, or --server URL.")
    protocol = build(
        Protocol, {"benchmark": arguments.benchmark, "options": options, **_given(arguments, _PROTOCOL)}, "eval"
    )
    folder = arguments.output_dir.expanduser()
    evaluate = _open_loop if arguments.benchmark.replace("_", "-") == "open-loop" else _closed_loop
    print(*evaluate(arguments, sources, protocol, folder), f"Report: {folder / 'report.html'}", sep="\n")


def _open_loop(arguments: argparse.Namespace, sources: list[str], protocol: Any, folder: Path) -> list[str]:
    require(sources, "Open-loop evaluation takes a run or checkpoint, which knows how its data is read.")
    unused = [*_given(arguments, _EFFORT), *protocol.options, *(["instructions"] if protocol.instructions else [])]
    unused += _given(arguments, ("api_key", "server_python", "delay_steps", "chunking", "takeover"))
    require(not unused, f"Open-loop evaluation has no use for {', '.join(unused)}. Choose episodes with --episode-ids.")
    console.import_paddle_if_installed()
    from paddle_embodied.api.open_loop import open_loop

    settings.apply_imports(arguments)
    return open_loop(
        sources[0],
        protocol,
        folder,
        arguments.dataset_path,
        arguments.episode_ids,
        arguments.settings,
        arguments.device,
        arguments.dtype,
        arguments.steps,
    )


def _closed_loop(arguments: argparse.Namespace, sources: list[str], protocol: Any, folder: Path) -> list[str]:
    from paddle_embodied.evaluation.catalog import choose_tasks, make_benchmark
    from paddle_embodied.evaluation.closed_loop import Effort, evaluate
    from paddle_embodied.evaluation.report import write_report

    require(
        not arguments.dataset_path and not arguments.episode_ids, "--dataset-path and --episode-ids are for open-loop."
    )
    require(not (arguments.server and arguments.server_python), "--server-python starts a server. Leave --server out.")
    require(arguments.server or not arguments.api_key, "--api-key goes with --server.")
    settings.apply_imports(arguments)
    effort = build(Effort, _given(arguments, _EFFORT), "eval")
    # A missing simulator or a wrong task should fail before the slow start of a server.
    choose_tasks(make_benchmark(protocol.benchmark, protocol.options), effort.tasks)
    server: contextlib.AbstractContextManager[Endpoint]
    if arguments.server:
        server = contextlib.nullcontext(
            Endpoint(arguments.server, arguments.api_key or os.environ.get(API_KEY_VARIABLE))
        )
    else:
        flags = [f"--import={name}" for name in arguments.imports] + settings.given_device_flags(arguments)
        if arguments.steps is not None:
            flags.append(f"--steps={arguments.steps}")
        # A batch rounds differently, and a simulator magnifies that. The same seed must give the same episodes.
        server = own_server(sources[0], arguments.server_python, [*flags, "--max-batch=1"], arguments.settings)
    with server as endpoint:
        return write_report(evaluate(endpoint, protocol, effort, folder))
