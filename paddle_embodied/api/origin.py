"""Opens a run, checkpoint, export, published folder or file of weights as an `Origin`. That reads small files only."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_embodied.api.configs import base_config_values, config_from, family_class, known_models, name_of
from paddle_embodied.checkpoint.native import FILE, NativeLayout
from paddle_embodied.checkpoint.reading import Checkpoint
from paddle_embodied.checkpoint.weights import weights_in
from paddle_embodied.core.config import RunConfig
from paddle_embodied.core.config_files import merge
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.hub import Folder, open_folder
from paddle_embodied.core.layouts import Layout, Origin, Request
from paddle_embodied.core.model import Model
from paddle_embodied.core.sample import UNNAMED
from paddle_embodied.layouts import peft
from paddle_embodied.layouts.keys import says

PathLike = str | os.PathLike[str]


def open_origin(source: PathLike, what: str, request: Request = Request(), averaged: bool = True) -> Origin:  # noqa: B008
    """By path or hub name. Of a checkpoint it takes the moving average, unless `averaged` is off."""
    folder, file = open_folder(source, what)
    request = dataclasses.replace(request, file=file, weight_shapes=lambda name: weights_in(folder, name).shapes)
    require(
        not request.model.get("adapter_base") or folder.has(peft.CONFIG),
        f"{folder} holds no LoRA adapter of LeRobot's. Leave model.adapter_base out.",
    )
    if not file and (ours := NativeLayout(family_class, averaged)).recognises(folder):
        return ours.read(folder, request).replace(request=request)
    family, layout = find_layout(folder)
    origin = layout.read(folder, request) if layout else Origin()
    robots = [
        dataclasses.replace(robot, unknown=("name", *robot.unknown)) if robot.embodiment == UNNAMED else robot
        for robot in origin.robots
    ]
    return origin.replace(
        model={**origin.model, **({"tokenizer": origin.tokenizer} if origin.tokenizer else {})},
        robots=robots,
        name=folder.location(file),
        family=family,
        foreign_type="" if family else str(says(folder, "type") or says(folder, "model_type") or ""),
        request=request,
        open_weights=origin.open_weights or (lambda: weights_in(folder, origin.weights or file)),
    )


def find_layout(folder: Folder) -> tuple[type[Model], Layout] | tuple[None, None]:
    """The model whose layout the folder has, and that layout."""
    found = (
        (family, layout) for family in known_models().values() for layout in family.layouts if layout.recognises(folder)
    )
    return next(found, (None, None))


def model_type_of(source: PathLike) -> str | None:
    """The family that a folder holds, if its files say."""
    folder, file = open_folder(source, "--pretrained-checkpoint")
    ours = NativeLayout(family_class)
    family = ours.read(folder, Request()).family if not file and ours.recognises(folder) else find_layout(folder)[0]
    return name_of(family) if family else None


def resumed_origin(checkpoint: Checkpoint) -> Origin:
    """Its adapters stay apart from their layers, and its weights are not averaged."""
    origin = NativeLayout(family_class).describe(checkpoint.path)
    return origin.replace(open_weights=lambda: checkpoint, resumed=checkpoint)


def config_of(origin: Origin, given: Mapping[str, Any] | None = None) -> RunConfig:
    """The settings of its run, or of its family's published size, with the `given` model settings over its own."""
    base = origin.sections or base_config_values(name_of(origin.family))
    return config_from(merge(merge(base, {"model": origin.network}), {"model": given or {}}))


def run_folder_of(origin: Origin) -> Path | None:
    """Of a checkpoint that still lies in it."""
    folder = origin.folder
    return folder.parents[1] if folder and folder.parent.name == "checkpoints" else None


def tokenizer_source(config: RunConfig, origin: Origin) -> Path | None:
    """A checkpoint's own copy of its tokenizer, unless the user has named another. None: `model.tokenizer`."""
    own = origin.folder and origin.folder / "tokenizer"
    return own if own and own.is_dir() and origin.model["tokenizer"] == config.model.tokenizer else None


def refusal_of_type(origin: Origin) -> str:
    """For an origin that has a `foreign_type`."""
    families = brief(known_models(), 20)
    return f"{origin.name} holds a model of the type {origin.foreign_type!r}, which is none of these: {families}."


def require_complete(origin: Origin, missing: Mapping[str, str]) -> None:
    lines = [f"  {setting}=...  {meaning}" for setting, meaning in missing.items()]
    require(not missing, "\n".join([f"{origin.name} does not say all that is needed. Add these settings:", *lines]))


def suggest_subfolders(source: PathLike) -> str:
    """For a repository that keeps its policies one level down, and for the folders of LeRobot's and openpi's runs."""
    folder, _ = open_folder(source, "policy")
    patterns: tuple[str, ...] = ("*/config.json", f"*/{FILE}", "checkpoints/last/pretrained_model/config.json")
    patterns += ("*/params/_METADATA", "*/*/params/_METADATA")
    configs = [name for pattern in patterns for name in folder.glob(pattern)]
    inner = [folder.location(name.rpartition("/")[0]) for name in configs]
    return f" Did you mean one of: {brief(inner, 4)}?" if inner else ""
