"""Write a checkpoint's whole weights, with all that serving needs."""

import argparse

from paddle_embodied.cli import console, settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    settings.add_policy_arguments(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="A new folder.")
    text = (
        "native; onnx, which runs without Paddle; or lerobot, openpi, groot or transformers for that project's loader. "
        "`upstream` is the native folder with the tensor names and shapes of the model's reference. [native]"
    )
    parser.add_argument("--layout", default="native", type=str.lower, metavar="NAME", help=text)
    parser.add_argument("--dtype", choices=("float32", "float16"), default="float32", help="For onnx. [float32]")
    parser.add_argument("--weights", choices=("ema", "raw"), help="Unset: the moving average, if the run kept one.")


def run(arguments: argparse.Namespace) -> None:
    console.import_paddle()
    from paddle_embodied import api

    settings.apply_imports(arguments)
    options = {name: vars(arguments)[name] for name in ("layout", "weights", "settings", "dtype")}
    out = api.export(arguments.source, arguments.out, **options)
    print(f"Exported to {out}")
