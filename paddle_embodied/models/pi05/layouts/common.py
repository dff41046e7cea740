"""What neither LeRobot's nor openpi's folder can say.

Sizes are constants in their code, so they are read from the shapes of the tensors. An export that needs other constants
is refused, or comes with a warning. A file of our own keeps the settings that a layout has no place for.
"""

import dataclasses
import logging
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from paddle_embodied.backbones.sizes import SiglipSize
from paddle_embodied.core.config_files import merge
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.files import write_json
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Request, RobotSettings, refuse_faults
from paddle_embodied.core.sample import Robot
from paddle_embodied.core.settings import build
from paddle_embodied.layouts.keys import Fields
from paddle_embodied.models.pi05.config import Pi05Config, PiConfig

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
SCALES = "jax_lora_scales"
_OWN_FILE = "paddle_embodied.json"
_PUBLISHED = PiConfig()

Shapes = Mapping[str, tuple[int, ...]]


def _count(request: Request, section: str, key: str) -> int | None:
    """A number of heads that the user gave, perhaps as text."""
    given = request.model.get(section)
    text = str(given.get(key)) if isinstance(given, Mapping) else ""
    return int(text) if text.isdecimal() and int(text) else None


def title_of(tensors: Iterable[str]) -> str:
    """Which network the tensors make. Only π0.5's expert has adaptive norms, and π0-FAST has no expert."""
    expert = [name for name in tensors if ".gemma_expert." in name]
    return "π0-FAST" if not expert else "π0.5" if any(".dense." in name for name in expert) else "π0"


def read_sizes(folder: Folder, shapes: Shapes, request: Request, title: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The `model:` settings that the shapes show, and those that must be asked for. No shape shows a head count."""

    def matching(ending: str) -> list[tuple[int, ...]]:
        found = [shape for name, shape in shapes.items() if re.search(f"{ending}$", name)]
        if not found:
            raise UserError(f"{folder} does not hold a whole {title}: no tensor is named like `{ending}`.")
        return found

    vision_mlps = matching(r"vision_tower\..*\.mlp\.fc1\.weight")
    language_mlps = matching(r"language_model\..*\.mlp\.up_proj\.weight")
    vision_mlp, vision_width = vision_mlps[0]
    language_mlp, language_width = language_mlps[0]
    expert_mlp, expert_width = matching(r"gemma_expert\..*\.mlp\.up_proj\.weight")[0]
    require(
        title_of(shapes) == title, f"{folder} is said to hold a {title}, but has the tensors of a {title_of(shapes)}."
    )
    patch = matching(r"patch_embedding\.weight")[0][-1]
    key_heads = _count(request, "language", "key_heads") or _PUBLISHED.language.key_heads
    head_size = matching(r"language_model\..*\.k_proj\.weight")[0][0] // key_heads
    vision = {
        "layers": len(vision_mlps),
        "width": vision_width,
        "mlp": vision_mlp,
        "patch": patch,
        "image_size": patch * math.isqrt(matching(r"position_embedding\.weight")[0][0]),
    }
    language = {
        "layers": len(language_mlps),
        "width": language_width,
        "mlp": language_mlp,
        "heads": matching(r"language_model\..*\.q_proj\.weight")[0][0] // max(head_size, 1),
        "key_heads": key_heads,
        "head_size": head_size,
    }
    missing, usual_heads = {}, _PUBLISHED.vision.heads
    if heads := _count(request, "vision", "heads"):
        vision["heads"] = heads
    elif vision_width % usual_heads:
        missing["model.vision.heads"] = "the number of the vision tower's attention heads"
    elif vision_width != _PUBLISHED.vision.width:
        logger.warning(
            f"The vision tower of {folder} is not of the published size, and no file gives its number of heads. "
            f"Unless it has the usual {usual_heads}, set model.vision.heads."
        )
    sizes = {
        "vision": vision,
        "language": language,
        "expert_width": expert_width,
        "expert_mlp": expert_mlp,
        "vocab_size": matching(r"paligemma\..*(lm_head|embed_tokens)\.weight")[0][0],
        "max_action_dim": matching(r"action_out_proj\.weight")[0][0],
    }
    if title == "π0":
        sizes["max_state_dim"] = matching(r"state_proj\.weight")[0][1]
    return sizes, missing


def prompt_faults(layout: str, config: Pi05Config, robot: Robot) -> dict[str, bool]:
    """π0.5's prompts that the layout's project does not write."""
    return {
        "model.prompt_format=dialogue": config.prompt_format == "dialogue",
        f"model.prompt_state_dim={config.prompt_state_dim}, because it does not pad the state": (
            config.state_in_prompt and config.prompt_state_dim > robot.state_dim
        ),
        f"model.prompt_format={config.prompt_format} for a prompt without the state": (
            not config.state_in_prompt and config.prompt_format != layout
        ),
    }


def has_borders(robot: Robot) -> bool:
    return robot.takes_any_size or any(height != width for height, width in robot.active_cameras.values())


def check_expressible(layout: str, config: PiConfig, robot: Robot, faults: Mapping[str, bool]) -> None:
    """`faults` are the layout's own: each thing that it cannot express, and whether the policy has it."""
    shared = {
        "a robot without a state": not robot.state_dim,
        "model.subtasks.predict": config.subtasks.predict,
        f"model.image_border={config.image_border}, because it pads frames with black": (
            config.image_border != -1 and has_borders(robot)
        ),
    }
    refuse_faults(layout, {**shared, **faults})


def warn_of_other_resizing(config: PiConfig, project: str, method: str) -> None:
    if config.resize_method != method:
        logger.warning(
            f"This policy has model.resize_method={config.resize_method}, and {project} resizes by {method}. Its "
            f"actions there differ slightly, unless a frame's longer side is already {config.vision.image_size} pixels."
        )


def warn_of_other_sizes(config: PiConfig, project: str, consequence: str) -> None:
    """It is no error, because a small export is how a layout is tested, with that project's constants patched."""
    side = SiglipSize.patch * (config.vision.image_size // config.vision.patch)  # the image's size is no constant
    published = PiConfig(vision=SiglipSize(image_size=side))
    names = ("vision", "language", "expert_width", "expert_mlp", "vocab_size")
    if differing := [f"model.{name}" for name in names if getattr(config, name) != getattr(published, name)]:
        logger.warning(
            f"{project} builds {config.title} only at the published size, and this policy differs in "
            f"{brief(differing)}. Unless its size constants are changed to match, {consequence}."
        )


def write_own_file(
    folder: Path, config: PiConfig, robot: Robot, model_keys: tuple[str, ...] = (), **robot_settings: Any
) -> None:
    heads = {"vision": {"heads": config.vision.heads}, "language": {"key_heads": config.language.key_heads}}
    model = heads | {key: dataclasses.asdict(config)[key] for key in model_keys}
    robot_settings |= {
        "cameras": list(robot.active_cameras),
        "fps": robot.fps,
        "conventions": dataclasses.asdict(robot.conventions),
    }
    write_json(folder / _OWN_FILE, {"model": model, "robot": robot_settings})


def refuse_jax_scales(request: Request, folder: Folder) -> None:
    require(not request.model.get(SCALES), f"{folder} has no LoRA adapters of openpi's. Leave model.{SCALES} out.")


def with_own_file(request: Request, folder: Folder) -> Request:
    """The user's request, completed from the folder's file if it has one."""
    if not folder.has(_OWN_FILE):
        return request
    stored = Fields.of(folder, _OWN_FILE)
    model, robot = stored.take("model"), build(RobotSettings, stored.take("robot"), "robot")
    stored.finish()
    require(isinstance(model, Mapping), f"`model` in {stored.where} must hold `key: value` pairs.")
    return dataclasses.replace(request, model=merge(model, request.model), robot=request.robot.over(robot))
