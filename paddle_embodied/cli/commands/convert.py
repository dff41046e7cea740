"""Write one or several datasets, as training would read them, to a new LeRobot v3.0 dataset."""

import argparse
from pathlib import Path

from paddle_embodied.cli import settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    settings.add_dataset_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="A new folder.")
    parser.add_argument("-c", "--config-file", type=Path, metavar="FILE", help="Read the data as this file's run does.")


def run(arguments: argparse.Namespace) -> None:
    from paddle_embodied.api.converting import convert

    settings.apply_imports(arguments)
    paths, dotlist = settings.paths_and_settings(arguments.words)
    print(convert(paths, arguments.out, dotlist, arguments.dataset_format, arguments.config_file))
