"""The authors' files, such as those of `yuanty/fastwam`: NAME.pt, beside NAME_dataset_stats.json.

Their settings are in their code. A file that has the name of one of their tasks gets that task's settings.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.backbones.wan_tokens import PATCH, WanSize
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.files import read_json
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Layout, Origin, Published, Request
from paddle_embodied.core.sample import UNNAMED, Robot
from paddle_embodied.core.settings import build
from paddle_embodied.layouts.keys import Fields
from paddle_embodied.layouts.wan import encoder_settings
from paddle_embodied.models.fastwam.config import FastWamConfig
from paddle_embodied.robots.conventions import Conventions
from paddle_embodied.robots.scaling import Normalizer
from paddle_embodied.robots.statistics import NAMES, Summary

_STATISTICS = "dataset_stats.json"
_TASK = re.compile(r"(?:libero_(uncond|joint|idm)_2cam224|robotwin_(uncond|joint|idm)_3cam_384)(?:_.*)?\.pt")
# The authors only subtract the low end of a range that is nearly empty. A range of 1 on each side does the same.
_NORMALIZER = Normalizer(
    1e-8, is_empty=lambda low, high: high - low < 1e-4, ends_of_empty=lambda low, _: (low - 1, low + 1)
)


@dataclass(frozen=True)
class _Task:
    model: Mapping[str, Any]
    cameras: tuple[str, ...]
    conventions: Conventions = Conventions()


_TASKS = {
    "libero": _Task(
        {"view_size": (224, 224), "mosaic": "row", "scaling": "min_max", "delta_action_dims": tuple(range(6))},
        ("observation.images.image", "observation.images.wrist_image"),
        Conventions(gripper="openness", replan_steps=10),
    ),
    "robotwin": _Task(
        {"view_size": (256, 320), "mosaic": "robotwin", "scaling": "mean_std"},
        tuple(f"observation.images.cam_{name}" for name in ("high", "left_wrist", "right_wrist")),
        Conventions(replan_steps=24),
    ),
}
_IN_CODE = {
    "variant": "uncond, joint or idm",
    "scaling": "min_max, mean_std or q99, as the training config's `norm_default_mode`",
    "view_size": "the height and width of a camera's view",
    "mosaic": "row or robotwin, as `concat_multi_camera`",
}


class AuthorsLayout(Layout):
    name = "fastwam"

    def recognises(self, folder: Folder) -> bool:
        files = folder.glob("*.pt")
        return any(map(_TASK.fullmatch, files)) or bool(files and folder.glob(f"*{_STATISTICS}"))

    def read(self, folder: Folder, request: Request) -> Origin:
        file, given = _chosen_file(folder, request), request.robot
        task = _task_of(file)
        model = dict(task.model)
        missing = {f"model.{key}": text for key, text in _IN_CODE.items() if key not in {**model, **request.model}}
        cameras = given.cameras or task.cameras
        if not cameras:
            missing["robot.cameras"] = "the cameras' names, in the order that the policy was trained with"
        summaries = _read_statistics(folder, file, given.statistics)
        if not summaries:
            missing["robot.statistics"] = f"the {_STATISTICS} that the policy was trained with"
        state_dim, action_dim = (len(summaries[kind].mean) if summaries else 0 for kind in ("state", "action"))
        views = dict.fromkeys(cameras, (224, 224))
        robot = Robot(UNNAMED, views, state_dim, action_dim, given.fps, takes_any_size=True)
        for name in ("vae", "text"):
            model |= encoder_settings(name, folder, request, None)
        video = request.run.video if isinstance(request.run, FastWamConfig) else None
        if video:  # the run's own settings stand where the files are silent
            missing = {key: meaning for key, meaning in missing.items() if not key.startswith("model.")}
        if video or not missing:  # the sizes are in the large file, so they are read last
            video = video or build(WanSize, request.model.get("video", {}), "model.video")
            model |= _sizes(folder, file, request, video.head_size)
        robot = dataclasses.replace(robot, conventions=task.conventions, unknown=() if cameras else ("cameras",))
        return Published(
            model, file, robots=[robot], statistics={UNNAMED: summaries} if summaries else {}, missing=missing
        )


def _chosen_file(folder: Folder, request: Request) -> str:
    files = folder.glob("*.pt")
    if request.file in files or (len(files) == 1 and not request.file):
        return request.file or files[0]
    raise UserError(f"Name one of the policies in {folder}: {brief(map(folder.location, files))}.")


def _task_of(file: str) -> _Task:
    if not _TASK.fullmatch(file):
        return _Task({}, ())
    benchmark, variant, *_ = file.split("_")
    return dataclasses.replace(_TASKS[benchmark], model={**_TASKS[benchmark].model, "variant": variant})


def _read_statistics(folder: Folder, file: str, named: str | None) -> dict[str, Summary]:
    """Empty if there is no such file. The user may name a file on this machine, or one of the folder's."""
    if named and Path(named).expanduser().exists():
        path = Path(named).expanduser()
    elif named:
        path = folder.path(named)
    else:
        found = [name for name in (f"{file.removesuffix('.pt')}_{_STATISTICS}", _STATISTICS) if folder.has(name)]
        if not found:
            return {}
        path = folder.path(found[0])
    stored = Fields(read_json(path), str(path))
    return {kind: _summary(stored.take(kind), f"`{kind}` in {path}") for kind in ("state", "action")}


def _summary(groups: Any, where: str) -> Summary:
    """Joins the groups of dimensions in the file's order, as the authors' code does."""
    try:
        lists = {name: np.concatenate([group[f"global_{name}"] for group in groups.values()]) for name in NAMES}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"{where} must give each group the lists {brief(f'global_{name}' for name in NAMES)}."
        ) from None
    return Summary.published(lists, _NORMALIZER, where)


def _sizes(folder: Folder, file: str, request: Request, head_size: int) -> dict[str, Any]:
    """From the shapes of the tensors, which say all but how attention is split into heads."""
    shapes = request.weight_shapes(file)

    def shape(expert: str, layer: str) -> Sequence[int]:
        name = f"mot.mixtures.{expert}.{layer}.weight"
        require(name in shapes, f"{folder.location(file)} is not a FastWAM policy: it lacks {name}.")
        return shapes[name]

    attention = shape("video", "blocks.0.self_attn.q")[0]
    require(
        attention % head_size == 0,
        f"{folder.location(file)} has attention of width {attention}, and does not say how wide a head is. "
        "Add model.video.head_size=N.",
    )
    mlp, width = shape("video", "blocks.0.ffn.0")
    expert_mlp, expert_width = shape("action", "blocks.0.ffn.0")
    video = WanSize(
        layers=sum(bool(re.fullmatch(r"mot\.mixtures\.video\.blocks\.\d+\.modulation", name)) for name in shapes),
        width=width,
        heads=attention // head_size,
        head_size=head_size,
        mlp=mlp,
        in_channels=shape("video", "patch_embedding")[1],
        out_channels=shape("video", "head.head")[0] // PATCH**2,
        text_width=shape("video", "text_embedding.0")[1],
        time_width=shape("video", "time_embedding.0")[1],
    )
    return {"video": dataclasses.asdict(video), "expert_width": expert_width, "expert_mlp": expert_mlp}
