"""The flags that choose and change a config, for every command that takes one."""

import argparse
import dataclasses
import logging
import os
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paddle_embodied.cli import foreign_flags
from paddle_embodied.cli.console import SUPERVISOR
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


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    """For commands that run a trained policy."""
    parser.add_argument("--device", default="auto", help="cpu, gpu, gpu:1, xpu or a plug-in's name. [auto]")
    text = "The type of the weights. int8 is for a CPU. [bfloat16 on an accelerator, float32 on a CPU]"
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "int8"), help=text)


def add_steps_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, metavar="N", help="Denoising steps. Fewer are faster. [the checkpoint's]")


def given_device_flags(arguments: argparse.Namespace) -> list[str]:
    """Those that the user set, as words for another command."""
    values = {"device": None if arguments.device == "auto" else arguments.device, "dtype": arguments.dtype}
    return [f"--{name}={value}" for name, value in values.items() if value]


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (--model-name NAME | -c FILE) [flags] [section.key=value ...]"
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
    from paddle_embodied.api.configs import load_config

    require(
        not (arguments.model_name and arguments.config_file),
        f"Give --model-name or -c, not both. To build on that config, put `base: {arguments.model_name}` in the file.",
    )
    apply_imports(arguments)
    given = vars(arguments)
    flags = {field.name: given[field.name] for field in dataclasses.fields(TrainingConfig) if field.name in given}
    tokenizer = [f"model.tokenizer={arguments.tokenizer_path}"] if arguments.tokenizer_path else []
    source = arguments.config_file or arguments.model_name or _model_of(flags.get("pretrained_checkpoint"))
    config = load_config(source, *tokenizer, *arguments.dotlist, **foreign_flags.translated(arguments, flags))
    if SUPERVISOR not in os.environ and os.environ.get("PADDLE_TRAINER_ID", "0") == "0":  # so it is said once
        _warn_of_idle_flags(flags, config)
    return config


def _model_of(pretrained: str | None) -> str:
    from paddle_embodied.api.origin import model_type_of

    name = model_type_of(pretrained) if pretrained else None
    require(name, "Choose a model with --model-name pi05_tiny, or -c FILE.")
    return str(name)


def _warn_of_idle_flags(given: Iterable[str], config: RunConfig) -> None:
    training = config.training
    validates = training.validation_episodes or getattr(config.data, "validation_path", None)
    needs = {  # the start of a flag's name: what it needs, and whether that is set
        "lora_": ("--use-lora", training.use_lora),
        "profile_": ("--profile", training.profile),
        "eval_": ("--validation-episodes", validates),
        "num_samples": ("--dataset-format dummy", training.dataset_format.startswith("dummy")),
        "manual_gc_interval": ("--manual-gc", training.manual_gc),
        "wandb_project": ("--wandb-mode", training.wandb_mode != "disabled"),
        "lambda_": ("--lr-decay-style lambda_linear", training.lr_decay_style == "lambda_linear"),
    }
    for start, (needed, is_set) in needs.items():
        idle = [f"--{name.replace('_', '-')}" for name in given if name.startswith(start) and not is_set]
        if idle:
            logging.getLogger(__name__).warning(f"Without {needed} there is no use for {', '.join(idle)}.")
