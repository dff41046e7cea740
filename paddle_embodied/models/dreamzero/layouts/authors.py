"""Reads the folder. A robot's transforms are in `experiment_cfg/conf.yaml`, and its statistics in `metadata.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_embodied.core.config_files import parse_yaml
from paddle_embodied.core.errors import UserError, brief, require, unknown
from paddle_embodied.core.files import read_text
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Layout, Origin, Published, Request
from paddle_embodied.core.sample import Robot
from paddle_embodied.layouts.keys import Fields, says
from paddle_embodied.models.dreamzero.layouts.network import model_settings
from paddle_embodied.robots.embodiment import JointGroups, side_by_side
from paddle_embodied.robots.scaling import Normalizer
from paddle_embodied.robots.statistics import NAMES, Summary

CONF, METADATA = "experiment_cfg/conf.yaml", "experiment_cfg/metadata.json"
# The authors' code picks the mosaic and the prompt by the robot's tag.
_MOSAICS = {"oxe_droid": "droid", "agibot": "agibot", "yam": "yam", "gr1_unified": "gr1", "mecka_hands": "gr1"}
# When serving, these only change the type of an array, or do nothing.
_NEUTRAL_STEPS = (
    "VideoToTensor",
    "VideoToNumpy",
    "StateActionToTensor",
    "VideoColorJitter",
    "VideoRandomGrayscale",
    "VideoRandomPosterize",
)
_ORDER = [
    "VideoCrop",
    "VideoResize",
    "StateActionTransform",
    "StateActionTransform",
    "ConcatTransform",
    "DreamTransform",
]
# Where the two quantiles are equal, the authors leave a state unscaled, and give that one value as the action.
_NORMALIZERS = {
    "state": Normalizer(ends_of_empty=lambda low, _: (np.full_like(low, -1), np.ones_like(low))),
    "action": Normalizer(ends_of_empty=lambda low, _: (low, low + 2.0**-27)),
}


@dataclass(frozen=True)
class RobotSetup:
    robot: Robot
    summaries: Mapping[str, Summary]
    settings: Mapping[str, Any]
    preparation: dict[str, Any]  # the model settings for cropping, resizing and scaling
    tokenizer: str


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]


class Experiment:
    """The rest of `conf.yaml` is about training, and the authors' policy does not read it either."""

    def __init__(self, folder: Folder, network: Mapping[str, Any]) -> None:
        self.network, self.where, self.metadata_where = network, folder.location(CONF), folder.location(METADATA)
        conf = Fields(parse_yaml(read_text(folder.path(CONF)), self.where), self.where)
        self.transforms = conf.take("transforms")
        self.per_step_statistics = conf.take("relative_action_per_horizon", False)
        self.relative_keys = (
            (conf.take("relative_action_keys", None) or []) if conf.take("relative_action", False) else []
        )
        self.metadata = folder.read_json(METADATA)
        require(isinstance(self.metadata, dict) and self.metadata, f"{self.metadata_where} describes no robot.")
        self.tags = list(self.metadata)

    @staticmethod
    def is_in(folder: Folder) -> bool:
        return folder.has(CONF) and folder.has(METADATA)

    def setup(self, tag: str) -> RobotSetup:
        require(tag in _MOSAICS, f"The robot '{tag}' has no known mosaic and prompt. These have: {brief(_MOSAICS)}.")
        require(
            not self.per_step_statistics,
            f"{self.where} sets `relative_action_per_horizon`, which is not supported.",
        )
        try:
            return self._setup(tag)
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise UserError(f"{self.where} and {METADATA} do not describe '{tag}' in full ({error!r}).") from None

    def _setup(self, tag: str) -> RobotSetup:
        crop, resize, scale_state, scale_action, concat, final = steps = self._steps(tag)
        cameras, state_keys, action_keys = (
            concat.take(f"{kind}_concat_order") for kind in ("video", "state", "action")
        )
        concat.ignore("apply_to")
        for step in (crop, resize):
            _expect_keys(step, cameras)
            step.expect("backend", "torchvision")
        crop.ignore("mode")  # the authors' class does not read it
        resize.expect("interpolation", "linear")
        resize.expect("antialias", True)
        preparation = {
            "crop": crop.take("scale"),
            "view_size": (resize.take("height"), resize.take("width")),
            "crop_first": True,
            "scaling": "q99",
            "clip_predictions": False,
        }
        for step, keys in ((scale_state, state_keys), (scale_action, action_keys)):
            _expect_keys(step, keys)
            step.expect("target_rotations", {})
            modes = step.take("normalization_modes", {})
            if modes != dict.fromkeys(keys, "q99"):
                raise step.refusal("normalization_modes", modes, "every group must be scaled by q99")
        tokenizer = self._read_final_step(final)
        for step in steps:
            step.finish()

        described = self.metadata[tag]
        state, state_groups = self._summary(described["statistics"], "state", state_keys)
        action, action_groups = self._summary(described["statistics"], "action", action_keys)
        videos = {_last_part(key): described["modalities"]["video"][_last_part(key)] for key in cameras}
        robot = Robot(
            tag,
            {name: (int(video["resolution"][1]), int(video["resolution"][0])) for name, video in videos.items()},
            state.width,
            action.width,
            float(next(iter(videos.values()))["fps"]),
            state_groups,
            action_groups,
            takes_any_size=True,
            unknown=("name",),
        )
        settings = {"mosaic": _MOSAICS[tag], "relative_action_dims": self._relative_dims(state_groups, action_groups)}
        return RobotSetup(robot, {"state": state, "action": action}, settings, preparation, tokenizer)

    def _steps(self, tag: str) -> list[Fields]:
        """The steps that compute something, which must be those of the authors' recipes."""
        names, steps = [], []
        for stored in self.transforms[tag]["transforms"]:
            name = _last_part(stored["_target_"])
            if name not in _NEUTRAL_STEPS:
                step = Fields(stored, f"The step {name} of '{tag}' in {self.where}")
                step.ignore("_target_")
                names.append(name)
                steps.append(step)
        require(
            names == _ORDER,
            f"{self.where} gives '{tag}' the steps {brief(names, 12)}. Only these are supported: {brief(_ORDER)}.",
        )
        return steps

    def _read_final_step(self, step: Fields) -> str:
        """Returns the tokenizer's path."""
        step.ignore("default_instruction", "language_dropout_prob", "embodiment_tag_mapping", "action_horizon")
        step.ignore("max_action_dim")  # it pads only the actions of training
        step.expect("always_use_default_instruction", False)
        step.expect("formalize_language", False)
        step.expect("state_horizon", 1)
        step.expect("num_views", 3)
        step.expect("max_state_dim", self.network["max_state_dim"])
        step.expect("max_length", self.network["max_text_tokens"])
        return str(step.take("tokenizer_path", "google/umt5-xxl"))

    def _summary(self, stored: Mapping[str, Any], kind: str, keys: Sequence[str]) -> tuple[Summary, JointGroups]:
        """Of the groups end to end, and where each group lies."""
        groups = {group: stored[kind][group] for group in map(_last_part, keys)}
        lists = {name: np.concatenate([own[name] for own in groups.values()]) for name in NAMES}
        summary = Summary.published(lists, _NORMALIZERS[kind], f"The {kind} statistics in {self.metadata_where}")
        return summary, side_by_side({group: len(own["mean"]) for group, own in groups.items()})

    def _relative_dims(self, state_groups: JointGroups, action_groups: JointGroups) -> tuple[int, ...]:
        dims: list[int] = []
        for group, columns in action_groups.items():
            if group in self.relative_keys:
                require(
                    state_groups.get(group) == columns,
                    f"{self.where} has {group} in `relative_action_keys`. That is supported only for a group that has "
                    "the same columns in the state and in the action.",
                )
                dims += range(*columns)
        return tuple(dims)


def _expect_keys(step: Fields, keys: Sequence[str]) -> None:
    applied = step.take("apply_to")
    if set(applied) != set(keys):
        raise step.refusal("apply_to", applied, f"it must list {brief(keys)}")


_UMT5 = "google/umt5-xxl"


class AuthorsLayout(Layout):
    name = "dreamzero"

    def recognises(self, folder: Folder) -> bool:
        head = says(folder, "action_head_cfg")
        return isinstance(head, dict) and str(head.get("_target_")).endswith(".WANPolicyHead")

    def read(self, folder: Folder, request: Request) -> Origin:
        shared = model_settings(folder)
        setups, obstacles = _read_robots(folder, request.robot.embodiment, shared)
        if not setups:  # it can still start a run, which takes its robots from the data
            return Published(shared, missing={"robot.embodiment": f"none can be served. {' '.join(obstacles)}"})
        first, by_name, missing = setups[0], {setup.robot.embodiment: setup for setup in setups}, {}
        if len(setups) > 1:
            missing["robot.embodiment"] = f"one of: {brief(by_name)}"
        # The authors save no tokenizer, only its path on their machine.
        is_umt5 = first.tokenizer.rstrip("/").endswith("umt5-xxl")
        if not is_umt5 and "tokenizer" not in request.model:
            missing["model.tokenizer"] = f"the tokenizer that the policy was trained with, which was {first.tokenizer}"
        return Published(
            shared | first.preparation,
            tokenizer=_UMT5 if is_umt5 else None,
            robots=[setup.robot for setup in setups],
            statistics={name: setup.summaries for name, setup in by_name.items()},
            missing=missing,
            robot_settings={name: setup.settings for name, setup in by_name.items()},
            caveats={
                name: f"It was trained with the model settings {setup.preparation}. Set them to go on as it was."
                for name, setup in by_name.items()
                if setup.preparation != first.preparation
            },
        )


def _read_robots(folder: Folder, chosen: str | None, shared: Mapping[str, Any]) -> tuple[list[RobotSetup], list[str]]:
    """The robots that we can drive as the authors do, and what stands in the way of the others."""
    if not Experiment.is_in(folder):
        return [], ["Copy experiment_cfg/conf.yaml and experiment_cfg/metadata.json from the policy's training run."]
    experiment = Experiment(folder, shared)
    if chosen:
        if chosen not in experiment.tags:
            raise unknown("robot.embodiment", chosen, experiment.tags)
        return [experiment.setup(chosen)], []
    setups, obstacles = [], []
    for tag in experiment.tags:
        try:
            setups.append(experiment.setup(tag))
        except UserError as error:
            obstacles.append(str(error))
    return setups, obstacles
