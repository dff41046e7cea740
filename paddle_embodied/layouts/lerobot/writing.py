"""Writes what every LeRobot policy folder has."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle_embodied.core.files import write_json
from paddle_embodied.core.layouts import Export, cannot_express, refuse_faults
from paddle_embodied.core.text import FileTokenizer, Tokenizer
from paddle_embodied.layouts.keys import Table, write_keys
from paddle_embodied.layouts.lerobot.normalizer import (
    ACTION,
    ENVIRONMENT,
    STATE,
    normalization_mapping,
    normalizer_steps,
)
from paddle_embodied.layouts.lerobot.reading import CHUNKING
from paddle_embodied.layouts.lerobot.relative_actions import written_settings, written_steps
from paddle_embodied.layouts.lerobot.steps import (
    LAYOUT,
    POSTPROCESSOR,
    PREPROCESSOR,
    RELATIVE,
    RENAME,
    TO_DEVICE,
    TOKENIZE,
    Step,
    write_pipeline,
)
from paddle_embodied.robots.scaling import Scale, Scaling


def camera_feature(camera: str) -> str:
    """LeRobot passes on only the observations whose names start with `observation.`."""
    return camera if camera.startswith("observation.") else f"observation.images.{camera}"


class NewPolicy:
    """A folder while it is being written. A family adds to its `keys` and `steps`, and may rename its `tensors`."""

    def __init__(self, export: Export, folder: Path, table: Table) -> None:
        self.export, self.folder, self.family = export, folder, export.model
        self.robot = robot = export.only_robot(LAYOUT)
        self.embodiment, self.config = self.family.embodiments[robot.embodiment], self.family.configs[robot.embodiment]
        self.summaries = export.statistics[robot.embodiment]
        self.cameras = {camera_feature(camera): size for camera, size in robot.active_cameras.items()}  # by feature
        self.has_state = robot.state_dim > 0
        self.environment_dims = 0  # the last columns of the state, which are a feature of their own there
        horizon = self.family.horizon(robot)
        settings = dataclasses.asdict(self.config) | {
            **{key: self.family.width(kind) for kind, key in self.family.width_settings.items()},
            "replan_steps": min(robot.conventions.replan_steps or horizon, horizon),
            "slot": self.embodiment.slot,
        }
        self.keys = write_keys(settings, table, LAYOUT)
        self.tensors = dict(export.tensors)
        # LeRobot's commands override the device. A step that is None is left out.
        self.steps: dict[str, Step | None] = {
            RENAME: Step({"rename_map": {}}),
            TO_DEVICE: Step({"device": "cpu", "float_dtype": None}),
        }

    def refuse(self, faults: Mapping[str, Any]) -> None:
        refuse_faults(LAYOUT, faults)

    def rename_cameras(self, features: Sequence[str]) -> None:
        """Clients go on sending the robot's own names."""
        renames = {sent: new for sent, new in zip(self.cameras, features, strict=True) if sent != new}
        self.steps[RENAME] = Step({"rename_map": renames})
        self.cameras = dict(zip(features, self.cameras.values(), strict=True))

    def _inputs(self) -> dict[str, Any]:
        views = {feature: {"type": "VISUAL", "shape": [3, *size]} for feature, size in self.cameras.items()}
        own = self.robot.state_dim - self.environment_dims
        vectors = (STATE, "STATE", own), (ENVIRONMENT, "ENV", self.environment_dims)
        return views | {feature: {"type": kind, "shape": [width]} for feature, kind, width in vectors if width}

    def _outputs(self) -> dict[str, Any]:
        return {ACTION: {"type": "ACTION", "shape": [self.robot.action_dim]}}

    def write_scaling(self, scaling: Scaling, pixels: Mapping[str, Scale] | None = None) -> None:
        """`pixels` gives, by feature, the scale of each camera's colours in 0 to 1."""
        features = self._inputs() | self._outputs()
        self.steps |= normalizer_steps(features, self.summaries, scaling, pixels or {})
        self.keys["normalization_mapping"] = normalization_mapping(scaling, features, bool(pixels))

    def write_relative_actions(self, has_keys: bool = True) -> None:
        """For a policy whose config has no such keys, the steps are written only if they do something."""
        dims = self.config.relative_action_dims
        steps = written_steps(dims, self.robot)
        self.steps |= steps if has_keys or dims else dict.fromkeys(steps)
        self.keys |= written_settings(steps[RELATIVE]) if has_keys else {}

    def write_prompt(self, length: int, padding: str = "max_length") -> None:
        settings = {"max_length": length, "task_key": "task", "padding_side": "right", "padding": padding}
        self.steps[TOKENIZE] = Step(settings | {"truncation": True}, artifacts={"tokenizer_name": "tokenizer"})

    def write_chunking(self) -> None:
        """It stays switched off there, since LeRobot's `select_action` refuses to run otherwise."""
        rtc, usual = self.config.rtc, type(self.config.rtc)()
        if any(getattr(rtc, key) != value for key, value in vars(usual).items() if key != "max_delay"):
            settings = {
                "schedule": rtc.schedule,
                "max_guidance": rtc.guidance_limit(self.config.inference_steps),
                "overlap": rtc.overlap or self.config.action_horizon,
                "method": rtc.describe()["method"],
            }
            self.keys["rtc_config"] = write_keys(settings, CHUNKING) | {"enabled": False}

    def finish(self, policy_type: str, before: Sequence[str], after: Sequence[str], sharded: bool) -> None:
        common = {"type": policy_type, "n_obs_steps": 1, "push_to_hub": False}
        features = {"input_features": self._inputs(), "output_features": self._outputs()}
        write_json(self.folder / "config.json", common | features | self.keys)
        for file, names in ((PREPROCESSOR, before), (POSTPROCESSOR, after)):
            write_pipeline(
                self.folder, file, [(name, step) for name in names if (step := self.steps.get(name, Step()))]
            )
        self.export.save_tensors(self.folder / "model.safetensors", self.tensors, sharded=sharded)


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer, more: Mapping[str, Any] | None = None, **special_ids: int
) -> None:
    """As transformers' `AutoTokenizer` takes it. `special_ids` are such as `pad_token=0`."""
    if not isinstance(tokenizer, FileTokenizer):
        raise cannot_express(LAYOUT, "a tokenizer that has no tokenizer.json, such as model.tokenizer=builtin")
    tokenizer.save(folder)
    special = {role: tokenizer.backend.id_to_token(token) for role, token in special_ids.items()}
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **special, **(more or {})}
    )
