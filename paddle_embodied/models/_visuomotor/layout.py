"""What LeRobot's folders of ACT and Diffusion Policy share: the ResNet, scaled images and an environment state."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.layouts.keys import Always, Conversion, Key
from paddle_embodied.layouts.lerobot.layout import LeRobotLayout
from paddle_embodied.layouts.lerobot.normalizer import ENVIRONMENT, StoredScaling
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.steps import NORMALIZE, RENAME, TO_BATCH, TO_DEVICE, UNNORMALIZE
from paddle_embodied.layouts.lerobot.writing import NewPolicy
from paddle_embodied.robots.statistics import Summary

_RESNETS = [f"resnet{depth}" for depth in (18, 34, 50, 101, 152)]
_DEPTH = Conversion(lambda name: int(_RESNETS[_RESNETS.index(name)][6:]), "resnet{}".format, ", ".join(_RESNETS))
SHARED_KEYS = (
    Key("vision_backbone", "resnet.depth", "resnet18", _DEPTH),
    Always("relative_action_dims", ()),
    Always("pushing", None),
    "pretrained_backbone_weights",  # the folder's own weights replace them
)


class VisuomotorLayout(LeRobotLayout):
    """Our state is LeRobot's `observation.state`, followed by its `observation.environment_state`."""

    before = (RENAME, TO_BATCH, TO_DEVICE, NORMALIZE)
    after = (UNNORMALIZE, TO_DEVICE)

    def complete(self, saved: SavedPolicy) -> None:
        hidden, cameras = saved.environment_dims, list(saved.cameras)
        require(
            cameras or hidden,
            f"{saved.config.where} gives {self.policy_type} no image and no {ENVIRONMENT} in `input_features`.",
        )
        scalings = saved.read_scaling(more=({ENVIRONMENT: "ENV"} if hidden else {}) | dict.fromkeys(cameras, "VISUAL"))
        saved.change_robot(state_dim=saved.robot.state_dim + hidden, takes_any_size=False)
        saved.model["environment_dims"] = hidden
        if hidden and saved.summaries:
            scaling, what = saved.model["scaling"], f"The statistics of {ENVIRONMENT} in {saved.folder}"
            parts = saved.summaries.get("state"), _as_applied(scalings[ENVIRONMENT]).summary(scaling, hidden, what)
            saved.summaries = {**saved.summaries, "state": Summary.joined([part for part in parts if part])}
        if cameras and NORMALIZE in saved.steps:
            used = cameras[: len(saved.robot.cameras)]
            saved.model |= _pixel_settings([scalings[name] for name in used], f"The image statistics of {saved.folder}")

    def write_extras(self, new: NewPolicy) -> None:
        hidden = new.config.environment_dims
        new.refuse(
            {
                "a size of model.resnet that torchvision lacks": new.cameras and not new.config.resnet.name,
                "a state with no columns of the robot's own, before those of model.environment_dims": (
                    new.robot.state_dim == hidden
                ),
                "a policy with no camera, unless model.environment_dims says which columns are not the robot's own": (
                    not new.cameras and not hidden
                ),
            }
        )
        scales = new.config.pixel_scales(new.robot)
        pixels = dict(zip(new.cameras, map(scales.get, new.robot.active_cameras), strict=True))
        new.environment_dims = hidden
        new.write_scaling(new.config.scaling, pixels)
        new.keys["pretrained_backbone_weights"] = None  # or LeRobot would download them, only to replace them


def _as_applied(scaling: StoredScaling) -> StoredScaling:
    """LeRobot leaves a feature as it is if it has no statistics of it."""
    return StoredScaling() if scaling.lacks_statistics else scaling


def _pixel_settings(scalings: Sequence[StoredScaling], what: str) -> dict[str, list[float]]:
    """Any of LeRobot's modes comes to a centre and a spread for each colour."""
    scales = []
    for own in map(_as_applied, scalings):
        flat = {name: np.ravel(values) for name, values in (own.statistics or {}).items()}
        scales.append(dataclasses.replace(own, statistics=flat).summary("mean_std", 3, what).scale("mean_std"))
    tables = {"pixel_mean": [own.centre for own in scales], "pixel_std": [own.spread for own in scales]}
    rounded = {key: np.round(rows, 7) for key, rows in tables.items()}  # float32's rounding is not worth showing
    return {key: (rows[0] if (rows == rows[0]).all() else rows.ravel()).tolist() for key, rows in rounded.items()}
