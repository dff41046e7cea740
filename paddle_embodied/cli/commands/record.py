"""Record scripted demonstrations as a LeRobot dataset."""

import argparse
from pathlib import Path

from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--benchmark", choices=["metaworld"], default="metaworld")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="A new folder.")
    parser.add_argument("--tasks", default="", metavar="A,B", help="Unset: the quick start's four.")
    parser.add_argument("--episodes", type=int, default=45, metavar="N", help="For each task. [45]")
    parser.add_argument(
        "--refusals",
        type=int,
        metavar="N",
        help="Short episodes in each scene that ask for an absent object. [36 without --tasks, else 0]",
    )
    parser.add_argument("--seed", type=int, default=0, help="Picks the layouts. `eval` uses 1 unless told. [0]")
    parser.add_argument("--noise", type=float, default=0.2, help="Disturbs the executed actions. [0.2]")
    parser.add_argument("--image-size", type=int, default=96, metavar="PIXELS", help="[96]")


def run(arguments: argparse.Namespace) -> None:
    from paddle_embodied.api.recording import record
    from paddle_embodied.evaluation.benchmarks.metaworld import MetaWorldOptions

    require(arguments.episodes > 0, "--episodes must be at least 1.")
    refusals = (0 if arguments.tasks else 36) if arguments.refusals is None else arguments.refusals
    require(min(arguments.seed, arguments.noise, refusals) >= 0, "--seed, --noise and --refusals must not be negative.")
    options = build(MetaWorldOptions, {"image_size": arguments.image_size}, "metaworld")
    tasks = [task for task in arguments.tasks.split(",") if task]
    record(arguments.out.expanduser(), tasks, arguments.episodes, refusals, arguments.seed, arguments.noise, options)
    print(f"Recorded to {arguments.out}")
