"""LeRobot's steps around the policy. None of them scales anything, since the server does that."""

import traceback
from typing import Any

from lerobot.processor import AddBatchDimensionProcessorStep, DeviceProcessorStep, RenameObservationsProcessorStep
from lerobot.processor.factory import make_policy_processor_pipelines

from lerobot_policy_paddle_embodied.configuration_paddle_embodied import PaddleEmbodiedConfig


def _driven_joints() -> list[str] | None:
    """A rollout tells its policy nothing of the robot. It asks for the processors while it holds the joints' names."""
    callers = (frame.f_locals for frame, _ in traceback.walk_stack(None))
    return next((list(names["ordered_action_keys"]) for names in callers if "ordered_action_keys" in names), None)


def _pipelines(config: PaddleEmbodiedConfig, rename_map: dict[str, str]) -> tuple[Any, Any]:
    if driven := _driven_joints():
        config.check_joints(driven)
    before = [RenameObservationsProcessorStep(rename_map=rename_map), AddBatchDimensionProcessorStep()]
    return make_policy_processor_pipelines(before, [DeviceProcessorStep(device="cpu")])


def make_paddle_embodied_pre_post_processors(config: PaddleEmbodiedConfig, **_: Any) -> tuple[Any, Any]:
    return _pipelines(config, {})


def make_paddle_embodied_pre_post_processors_from_pretrained(
    config: PaddleEmbodiedConfig, preprocessor_overrides: dict[str, Any] | None = None, **_: Any
) -> tuple[Any, Any]:
    renaming = (preprocessor_overrides or {}).get("rename_observations_processor", {})
    return _pipelines(config, renaming.get("rename_map") or {})
