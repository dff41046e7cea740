"""Write a checkpoint's whole weights, with all that serving needs."""

import argparse

from paddle_embodied.cli import console, settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT")
    parser.add_argument("--out", required=True, metavar="DIR", help="A new folder.")
    text = "`upstream` uses the names and shapes of the model's reference."
    parser.add_argument("--layout", choices=("native", "upstream"), default="native", help=text)
    settings.add_import_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    console.import_paddle()
    from paddle_embodied import api

    settings.apply_imports(arguments)
    print(f"Exported to {api.export(arguments.source, arguments.out, arguments.layout)}")
