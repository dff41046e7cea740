"""`config.json` and safetensors for the network and its three encoders, and `experiment_cfg/` for the robots."""

from collections.abc import Mapping
from typing import Any

from paddle_embodied.core.errors import UserError, brief, unknown
from paddle_embodied.core.hub import Folder
from paddle_embodied.core.layouts import Layout, Origin, Published, Request
from paddle_embodied.layouts.keys import says
from paddle_embodied.models.dreamzero.layouts.network import model_settings
from paddle_embodied.models.dreamzero.layouts.robots import Experiment, RobotSetup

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
