"""Fill the cache of frozen features, so that training loads no VAE, text or image encoder."""

import argparse
import logging
import traceback

from paddle_embodied.cli import console, settings, supervisor
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.processes import die_with_parent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, default=1, metavar="N", help="Start this many ranks on this machine.")
    settings.add_config_flags(parser)
    parser.epilog = "Give it the arguments of the training run, with data.feature_cache=FOLDER."


def run(arguments: argparse.Namespace) -> int:
    if arguments.nproc != 1 and not supervisor.is_rank():
        settings.read_config(arguments)
        return supervisor.launch("precompute", arguments.arguments, arguments.nproc)
    if supervisor.is_rank():
        die_with_parent()
    console.import_paddle()
    from paddle_embodied.api.precomputing import precompute

    try:
        filled = precompute(settings.read_config(arguments))
    except (UserError, OSError):
        raise
    except Exception as error:
        console.report_failure(error, traceback.format_exc())
        return 1
    ending = "Stopped after" if filled.stopped_by else "Cached"
    summary = f"{ending} {filled.samples:,} samples, with {filled.written:,} new features, in {filled.folder}"
    logging.getLogger(__name__).info(summary)
    return 128 + filled.stopped_by if filled.stopped_by and not supervisor.is_rank() else 0
