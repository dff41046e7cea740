"""The flags that choose and change a config, for every command that takes one."""

import argparse
import dataclasses
import os
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddle_embodied.cli import foreign_flags
from paddle_embodied.core.config import RunConfig, TrainingConfig
from paddle_embodied.core.errors import require


def add_import_flag(parser: argparse.ArgumentParser) -> None:
    text = "Import this module, file or folder first, for a family, trainer or reader of your own."
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=text)


def apply_imports(arguments: argparse.Namespace) -> None:
    if arguments.imports:
        from paddle_embodied.core.registry import import_extensions

        import_extensions(arguments.imports)


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    text = (
        "A run, checkpoint or export of ours, or another project's policy: a folder or owner/name[/folder][@revision]."
    )
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT", help=text)
    text = "model.* and robot.* settings, for what the folder does not say."
    parser.add_argument("settings", nargs="*", metavar="section.key=value", help=text)
    add_import_flag(parser)


def add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATASET... [flags] [data.key=value ...]"
    text = "Folders, files or hub names; and settings such as data.action_keys=a,b."
    parser.add_argument("words", nargs="*", metavar="DATASET", help=text)
    parser.add_argument("--dataset-format", default="auto", metavar="NAME")
    add_import_flag(parser)


def paths_and_settings(words: Sequence[str]) -> tuple[list[str], list[str]]:
    settings = [word for word in words if "=" in word and not os.path.exists(word)]
    return [word for word in words if word not in settings], settings


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    """For commands that run a trained policy."""
    text = "cpu, gpu, gpu:1, xpu or a plug-in's name. For an ONNX export, a provider such as tensorrt. [auto]"
    parser.add_argument("--device", default="auto", help=text)
    text = "The type of the weights. int8 is for a CPU. [bfloat16 on an accelerator, float32 on a CPU]"
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "int8"), help=text)


def add_steps_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, metavar="N", help="Denoising steps. Fewer are faster. [the checkpoint's]")


def given_device_flags(arguments: argparse.Namespace) -> list[str]:
    """Those that the user set, as words for another command."""
    values = {"device": None if arguments.device == "auto" else arguments.device, "dtype": arguments.dtype}
    return [f"--{name}={value}" for name, value in values.items() if value]


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--model-name NAME | -c FILE] [flags] [section.key=value ...]"
    parser.add_argument("dotlist", nargs="*", metavar="section.key=value", help="Sets any key of the YAML.")
    parser.add_argument("--model-name", metavar="NAME", help="A shipped config, such as pi05 or pi05_tiny.")
    parser.add_argument("-c", "--config-file", type=Path, metavar="FILE", help="A YAML file.")
    parser.add_argument("--tokenizer-path", metavar="PATH", help="The same as model.tokenizer.")
    add_import_flag(parser)
    group, hints = parser.add_argument_group("the training section"), typing.get_type_hints(TrainingConfig)
    for field in dataclasses.fields(TrainingConfig):
        hint, text = hints[field.name], field.metadata["help"]
        if field.default not in (None, (), dataclasses.MISSING):
            text += f" [{field.default}]"
        choices = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
        options: dict[str, Any] = {"metavar": "|".join(choices) if 0 < len(choices) < 5 else "X"}
        if hint is bool:
            options = {"action": argparse.BooleanOptionalAction}
        group.add_argument(f"--{field.name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **options)
    foreign_flags.add(parser)


def read_config(arguments: argparse.Namespace) -> RunConfig:
    from paddle_embodied.api.choices import load_config

    require(
        not (arguments.model_name and arguments.config_file),
        f"Give --model-name or -c, not both. To build on that config, put `base: {arguments.model_name}` in the file.",
    )
    apply_imports(arguments)
    given = vars(arguments)
    flags = {field.name: given[field.name] for field in dataclasses.fields(TrainingConfig) if field.name in given}
    tokenizer = [f"model.tokenizer={arguments.tokenizer_path}"] if arguments.tokenizer_path else []
    source = arguments.config_file or arguments.model_name
    return load_config(source, *tokenizer, *arguments.dotlist, **foreign_flags.translated(arguments, flags))
