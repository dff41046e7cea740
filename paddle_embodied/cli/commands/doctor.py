"""Report the install, and try each fast path and collective on this machine."""

import argparse

from paddle_embodied.cli import console, supervisor
from paddle_embodied.core.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, default=2, metavar="N", help="Ranks. 1 leaves the collectives out. [2]")


def run(arguments: argparse.Namespace) -> int:
    if arguments.nproc != 1 and not supervisor.is_rank():
        return supervisor.launch("doctor", arguments.arguments, arguments.nproc)
    console.import_paddle()
    from paddle_embodied.api.diagnosing import diagnose

    failed = []
    for finding in diagnose():
        print(f"{finding.name:<32}{finding.text}", flush=True)
        failed += [] if finding.is_fine else [finding.name]
    require(not failed, f"These checks failed: {', '.join(failed)}. Please put the table above in a bug report.")
    return 0
