"""Train a model."""

import argparse
import dataclasses
import math
import os
from pathlib import Path

from paddle_embodied.cli import console, nodes, settings, supervisor
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.processes import SUPERVISOR


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, default=1, metavar="N", help="Start this many ranks on this machine.")
    parser.add_argument("--nnodes", type=int, default=1, metavar="N", help="Machines, each running this same command.")
    parser.add_argument(
        "--master", metavar="HOST:PORT", help="With --nnodes: the first machine, and a free port on it."
    )
    text = "After a lost rank, resume from the newest checkpoint, up to this many times."
    parser.add_argument("--max-restarts", type=int, default=0, metavar="N", help=text)
    text = "Print the parameters, and each stage's memory and traffic on all the ranks, without training."
    parser.add_argument("--dry-run", action="store_true", help=text)
    settings.add_config_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.dry_run:
        require(arguments.nproc > 0 and arguments.nnodes > 0, "--nproc and --nnodes must be at least 1.")
        console.import_paddle()
        from paddle_embodied.api.planning import dry_run

        print(*dry_run(settings.read_config(arguments), arguments.nproc * arguments.nnodes), sep="\n")
        return 0
    require(arguments.max_restarts >= 0, "--max-restarts must be at least 0.")
    is_job = arguments.nnodes != 1 or arguments.max_restarts > 0
    if supervisor.is_rank():
        require(
            not is_job or SUPERVISOR in os.environ,
            "--nnodes and --max-restarts start the ranks themselves. Run the command without Paddle's launcher.",
        )
    elif is_job or arguments.nproc != 1:
        training = settings.read_config(arguments).training
        require(
            not arguments.max_restarts or training.save_training_state,
            "--max-restarts resumes from checkpoints, which need the optimizer's state. Keep --save-training-state on.",
        )
        options = nodes.launcher_options(arguments.nnodes, arguments.master)
        cluster = supervisor.Cluster(options, arguments.max_restarts, training.rank_timeout if options else math.inf)
        logs = Path(training.output_dir).expanduser() / "logs"
        return supervisor.launch("train", arguments.arguments, arguments.nproc, logs, training.device, cluster)
    elif arguments.master:
        raise UserError("--master does nothing without --nnodes. Add that, or leave it out.")
    return supervisor.run_rank(lambda: _train(arguments))


def _train(arguments: argparse.Namespace) -> tuple[str, int]:
    from paddle_embodied import api

    config = settings.read_config(arguments)
    if supervisor.is_restarted() and (Path(config.training.output_dir).expanduser() / "run.json").exists():
        config = dataclasses.replace(config, training=dataclasses.replace(config.training, resume=True))
    outcome = api.train(config)
    ending = "Stopped" if outcome.stopped_by else "Finished"
    skipped = f" with {outcome.skipped:,} skipped" if outcome.skipped else ""
    return f"{ending} at step {outcome.step}{skipped}, in {outcome.folder}", outcome.stopped_by
