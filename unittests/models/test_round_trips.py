"""For every writable layout, each model setting survives an export and a read, or is refused by name, or is listed."""

import dataclasses
import functools
import itertools
import shutil
import typing

import numpy as np
import pytest

from paddle_embodied import UserError
from paddle_embodied.api.encoders import Encoders
from paddle_embodied.api.policies import build_lazily, open_stored
from paddle_embodied.checkpoint.exporting import own_tensors, save_tensors, upstream_tensors
from paddle_embodied.core.layouts import Export, WritableLayout
from paddle_embodied.core.settings import build
from paddle_embodied.robots.statistics import Summary
from unittests.models import groot_folders
from unittests.models.shipped import FAMILIES
from unittests.models.starts import FOLDERS, published  # noqa: F401
from unittests.named_values import normal

STARTS = {  # a family and a layout -> a folder that it can write, and the settings to open that with
    ("pi05", "lerobot"): ("pi05/lerobot", []),
    ("pi05", "openpi"): ("pi05/openpi", ["robot.embodiment=pi05_aloha"]),
    ("pi0", "lerobot"): ("pi0/lerobot", []),
    ("pi0", "openpi"): ("pi0/openpi", ["robot.embodiment=pi0_aloha"]),
    ("smolvla", "lerobot"): ("smolvla/lerobot", []),
    ("groot_n1_6", "groot"): ("groot_n1_6/groot", ["robot.embodiment=new_embodiment"]),
    ("groot_n1_7", "groot"): ("groot_n1_7/groot", ["robot.embodiment=new_embodiment"]),
    ("groot_n1_7", "lerobot"): ("groot_n1_7/lerobot_relative", []),
    ("xvla", "lerobot"): ("xvla/finetuned", []),
    ("cosmos3", "lerobot"): ("cosmos3/lerobot", []),
    ("fastwam", "lerobot"): ("fastwam/lerobot_relative", []),
    ("lingbot_va", "lerobot"): ("lingbot_va/lerobot", []),
    ("act", "lerobot"): ("act/cameras", []),
    ("diffusion", "lerobot"): ("diffusion/shared", []),
    ("vlm", "transformers"): ("vlm/qwen3_vl", []),
}
# Besides those that are declared with `inherit=False`, which concern only training.
LISTED = {  # (where, why no action changes) -> settings
    (
        "all",
        "they say where things are, and an export holds the things",
    ): "model_type tokenizer vae_weights text_weights",
    ("all", "written as statistics that compute the same"): "scaling flipped_dims",
    ("all", "the same set in another order"): "relative_action_dims embodiment.relative",
    ("all", "they concern training, or later robots"): (
        "text fast subtasks.share subtasks.max_tokens state_token_dropout delta_action_dims action_offset domain_id "
        "first_free_domain"
    ),
    ("pi05", "refused unless the prompt comes out the same"): "prompt_format prompt_state_dim",
    ("pi05", "they count only with `memory.images` or `.states`"): (
        "memory.steps memory.stride memory.mix_every memory.state_width"
    ),
    ("pi0_lerobot", "the same for a plain instruction, and the export warns of others"): "prompt_format",
    ("pi05_lerobot pi0_lerobot", "rounding only, and the export warns of the resizing"): "float32_times resize_method",
    ("groot_n1_6", "it has no such blocks"): "head.context_heads",
    ("groot", "the slot is kept, and the robot becomes its chosen groups"): "embodiment.tag embodiment.action_groups",
    ("groot", "refused unless it enlarges no view"): "min_image_pixels",
    (
        "groot fastwam cosmos3",
        "only for a request with an old chunk",
    ): "rtc.overlap rtc.schedule rtc.max_guidance rtc.method",
    ("xvla", "only for a camera that a client leaves out, which LeRobot's do not"): "absent_camera",
    ("fastwam", "two names of one variant"): "variant",
    ("fastwam", "only for broken text, and for states outside the training range"): "clean_prompt scaled_limit",
    ("fastwam lingbot_va cosmos3", "the frozen encoders' own files fix their sizes"): "vae",
    ("cosmos3", "a limit, and a grey level of which the export warns"): "max_text_tokens pixel_rounding",
    ("vlm", "they go into the processor's files"): "images qwen_vision.patch qwen_vision.merge",
}


def settings_of(value, path=()):
    for item in dataclasses.fields(value):
        own = getattr(value, item.name)
        if item.metadata.get("inherit", True) and dataclasses.is_dataclass(own):
            yield from settings_of(own, (*path, item.name))
        elif item.metadata.get("inherit", True):
            yield (*path, item.name), own, typing.get_type_hints(type(value))[item.name]


def other_values(value, hint, robot):
    """Candidates, of which the first that makes a valid model is taken."""
    hint = typing.get_args(hint)[0] if type(None) in typing.get_args(hint) else hint
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is typing.Literal:
        return [choice for choice in arguments if choice != value]
    if kind is bool:
        return [not value]
    if kind in (int, float):
        return [kind(n) for n in (2 * (value or 1), (value or 0) + 1, (value or 0) + 4, (value or 1) / 2) if n != value]
    if kind is str:
        return [f"{value or ''} other"]
    if kind is dict:
        return []
    groups = [(name,) for name in (*robot.action_groups, *robot.state_groups)] if robot else []
    doubled = [tuple(2 * item for item in value)] if value and isinstance(value[0], int) else []
    return [item for item in (*doubled, (value or ())[::-1], (0,), (64, 64), ((64, 64),), *groups, ()) if item != value]


def changed_family(family, path, value):
    config = build(
        type(family.config),
        functools.reduce(lambda inner, key: {key: inner}, path[::-1], value),
        "model",
        family.config,
    )
    robots = []
    for own in family.embodiments.values():
        new = family.embodiment_of(own.robot, config)
        widths = {
            kind: len(new.config.groups(own.robot, kind).columns)
            if "groot" in config.model_type
            else own.robot.width(kind)
            for kind in ("state", "action")
        }
        statistics = {kind: Summary.of(normal(kind, 50, width) / 4) for kind, width in widths.items() if width}
        statistics["action_by_step"] = Summary.of(normal("steps", 50, 100, widths["action"]))
        robots.append(new.replace(slot=own.slot if new.slot is None else new.slot, statistics=statistics))
    return type(family)(config, robots, family.tokenizer_source)


def config_of(family):
    """With the settings of its only robot."""
    if "groot" not in family.config.model_type:
        return family.config
    (own,) = family.embodiments.values()
    return dataclasses.replace(family.config, embodiment=dataclasses.replace(own.config, slot=own.slot))


def read_back(family, layout, folder, settings):
    policy = build_lazily(family)
    shapes = {name: tuple(parameter.shape) for name, parameter in policy.named_parameters()}
    tensors = upstream_tensors(own_tensors(shapes, lambda name: np.zeros(shapes[name], "f")), family.weight_map(policy))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    encoders = functools.partial(Encoders(family).tensors, upstream=True)
    layout.write(Export(family, family.statistics, tensors, encoders, save_tensors, folder), folder)
    return config_of(open_stored(folder, settings)[1])


def outcome(family, layout, path, value, folder, settings):
    try:
        changed = changed_family(family, path, value)
    except UserError:
        return None
    try:
        found = functools.reduce(getattr, path, read_back(changed, layout, folder, settings))
    except UserError as error:
        is_named = "cannot express" in str(error) and any(part in str(error) for part in (path[-1], f"model.{path[0]}"))
        return "refused" if is_named else f"not refused by name: {error}"
    return "survives" if found == functools.reduce(getattr, path, changed.config) else f"{value} became {found}"


def test_every_writable_layout_is_tried():
    layouts = {
        (name, layout.name)
        for name, kind in FAMILIES.items()
        for layout in kind.layouts
        if isinstance(layout, WritableLayout)
    }
    assert layouts == set(STARTS)


@pytest.mark.parametrize(("name", "layout_name"), STARTS)
def test_each_setting_survives_or_is_refused_or_listed(name, layout_name, published, tmp_path):  # noqa: F811
    folder, more = STARTS[name, layout_name]
    family = open_stored(published(folder), [*FOLDERS[folder][1], *more])[1]
    family.config = config_of(family)
    layout = next(item for item in family.layouts if item.name == layout_name)
    eagle = [item for item in FOLDERS[folder][1] if name == "groot_n1_6" and "pad_to_square" not in item]
    faults = {}
    with groot_folders.tiny_eagle_as_published():
        for path, value, hint in settings_of(family.config):
            values = other_values(value, hint, next(iter(family.robots.values()), None))
            outcomes = (outcome(family, layout, path, other, tmp_path / "out", eagle) for other in values)
            found = list(
                itertools.islice(filter(None, outcomes), None if typing.get_origin(hint) is typing.Literal else 1)
            )
            if wrong := [item for item in found if item not in ("survives", "refused")]:
                faults[".".join(path)] = wrong[0]
    scopes = {"all", name, name.partition("_n1")[0], f"{name}_{layout_name}"}
    listed = " ".join(keys for (where, _), keys in LISTED.items() if scopes & set(where.split())).split()
    assert {key: fault for key, fault in faults.items() if key not in listed and key.split(".")[0] not in listed} == {}
