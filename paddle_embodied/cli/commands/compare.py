"""Compare runs, checkpoints or evaluations with the first: settings, curves, held-out error and success."""

import argparse
from pathlib import Path

from paddle_embodied.cli import console, settings
from paddle_embodied.core.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="RUN", help="Runs, checkpoints, or folders that `eval` wrote.")
    parser.add_argument("--output-dir", type=Path, default=Path("outputs/compare"), metavar="DIR", help="[%(default)s]")
    parser.add_argument("--dataset-path", metavar="PATH", help="For the errors. Unset: the first run's data.")
    parser.add_argument("--episodes", type=int, default=20, metavar="N", help="The most held-out episodes. [20]")
    settings.add_device_flags(parser)
    settings.add_import_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    require(arguments.episodes > 0, "--episodes must be at least 1.")
    console.import_paddle_if_installed()
    from paddle_embodied.api.comparing import compare

    settings.apply_imports(arguments)
    folder = arguments.output_dir.expanduser()
    placing = arguments.device, arguments.dtype
    for section in compare(arguments.sources, folder, arguments.dataset_path, arguments.episodes, *placing):
        if "plots" not in section:
            lines = [*filter(None, [section.get("heading")]), *section.get("lines", ())]
            print(*map(console.printable, lines), *console.table_lines(section.get("table", ())), "", sep="\n")
    print(f"Report: {folder / 'report.html'}")
