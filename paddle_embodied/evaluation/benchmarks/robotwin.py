"""RoboTwin 2. Its own evaluator picks the seeds and builds the scenes, and calls this module as a policy plug-in."""

import dataclasses
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy.spatial.transform import Rotation

from paddle_embodied.core.errors import require
from paddle_embodied.core.files import write_json
from paddle_embodied.core.settings import build, setting
from paddle_embodied.evaluation import ee6d
from paddle_embodied.evaluation.benchmark import (
    ArmOptions,
    Benchmark,
    Observation,
    Status,
    TrainedRobot,
    finished,
    gripper_command,
    mirrored,
)
from paddle_embodied.evaluation.catalog import make_benchmark
from paddle_embodied.evaluation.closed_loop import Effort
from paddle_embodied.evaluation.results import Results
from paddle_embodied.evaluation.rollout import PolicyAdapter, Protocol, play
from paddle_embodied.robots.conventions import FROM_START_HELP, POSE_HELP, Pose
from paddle_embodied.serving.client import PolicyClient
from paddle_embodied.serving.spawning import API_KEY_VARIABLE, Endpoint

_VIEWS = ("head_camera", "left_camera", "right_camera")
_SIDES = ("left", "right")
_COMMIT = "2eeec322"  # since August 2026 the main branch has another evaluator, which cannot call this plug-in


@dataclass(frozen=True)
class RoboTwinOptions(ArmOptions):
    repository: str = setting("RoboTwin", "A clone of RoboTwin with its assets.")
    task_config: str = setting("demo_clean", "Or demo_randomized.")
    instruction_type: Literal["seen", "unseen"] = setting("unseen", "Which wordings to use.")
    action_type: Literal["qpos", "ee"] = setting("qpos", "14 joint targets, or 16 numbers of pose and gripper.")
    pose: Pose = setting("native", POSE_HELP)
    poses_from_start: bool = setting(False, FROM_START_HELP)


class Adapter(Benchmark[RoboTwinOptions]):
    options_class = RoboTwinOptions
    install = (
        f"git clone https://github.com/RoboTwin-Platform/RoboTwin && cd RoboTwin && git checkout {_COMMIT} && "
        "bash script/_install.sh && bash script/_download_assets.sh"
    )
    fps, replan_steps = 50.0, 32
    move_columns = 0
    rule_version = 2  # in the first, the default seed did not pick the official scenes
    env: Any

    def __init__(self, options: RoboTwinOptions) -> None:
        super().__init__(options)
        self.action_dim = 14 if options.action_type == "qpos" else 16
        self._root = Path(options.repository).expanduser().resolve()

    def options_for(self, robot: TrainedRobot) -> dict[str, Any]:
        options = super().options_for(robot)
        if robot.action_dim in (16, ee6d.WIDTH):
            options["action_type"] = "ee"
        return options

    def tasks(self) -> list[str]:
        has_evaluator = (self._root / "script" / "eval_policy.py").exists()
        require(
            has_evaluator or not (self._root / "scripts").is_dir(),
            f"{self._root} is a newer RoboTwin, whose evaluator is not supported. In it, run: git checkout {_COMMIT}",
        )
        require(
            has_evaluator,
            f"{self._root} is not a clone of RoboTwin. Set repository=PATH, or run:\n  {self.install}",
        )
        return sorted(path.stem for path in (self._root / "envs").glob("[!_]*.py"))

    def step_limit(self, task: str) -> int:
        return self.env.step_lim

    def start(self, task: str, episode: int, seed: int) -> None:
        """RoboTwin has built the scene by the time that it calls `eval`."""
        self._first_state: np.ndarray | None = None

    def observe(self) -> Observation:
        raw = self.env.get_obs()
        if self.options.action_type == "qpos":
            state = raw["joint_action"]["vector"]
        else:
            parts = (raw["endpose"][f"{side}_{part}"] for side in _SIDES for part in ("endpose", "gripper"))
            state = np.concatenate([np.ravel(part) for part in parts])
        if self._first_state is None:
            self._first_state = np.array(state)
        images = {view: mirrored(raw["observation"][view]["rgb"], self.options.flip) for view in _VIEWS}
        return Observation(images, np.asarray(state, np.float32), self.env.get_instruction())

    def step(self, action: np.ndarray) -> Status:
        arms = action.reshape(2, -1).copy()
        if self.options.gripper == "closedness":  # RoboTwin's own grippers are an openness
            arms[:, -1] = 1 - arms[:, -1]
        if self.options.poses_from_start:  # as LingBot-VA's client does, which also reads w as if it came last
            first = np.reshape(self._first_state, (2, 8))  # type: ignore[arg-type]
            arms[:, :3] += first[:, :3]
            arms[:, 3:7] = (Rotation.from_quat(first[:, 3:7]) * Rotation.from_quat(arms[:, 3:7])).as_quat()
        self.env.take_action(arms.ravel(), action_type=self.options.action_type)
        return finished(self.env.eval_success)

    def run_own_evaluator(self, tasks: Sequence[str], effort: Effort, endpoint: Endpoint, results: Results) -> bool:
        require(
            effort == Effort(effort.tasks),
            "RoboTwin's own evaluator runs the episodes. Drop --episodes, --videos, --workers, --episode-timeout "
            "and --record.",
        )
        require(
            self.action_dim == 16 or not self.options.poses_from_start,
            "poses_from_start is for policies that give 16 numbers of hand poses, with action_type=ee.",
        )
        for task in tasks:
            config = results.folder.resolve() / "robotwin_policy.yml"  # JSON is YAML too
            theirs = {
                "policy_name": __name__,
                "task_name": task,
                "ckpt_setting": "paddle_embodied",
                "seed": results.protocol.seed - 1,  # its official scenes are those of seed 0, and our default is 1
                "task_config": self.options.task_config,
                "instruction_type": self.options.instruction_type,
            }
            ours = {
                "server": endpoint.url,
                "output_dir": str(config.parent),
                "protocol": dataclasses.asdict(results.protocol),
            }
            write_json(config, theirs | ours)
            command = [sys.executable, "script/eval_policy.py", "--config", str(config)]
            status = subprocess.call(
                command, cwd=self._root, env={**os.environ, API_KEY_VARIABLE: endpoint.api_key or ""}
            )
            if status:
                episode = sum(row["task"] == task for row in results.read())
                error = f"RoboTwin's evaluator ended with status {status}"
                results.add(task, episode, {"success": False, "steps": 0, "failure": "episode_crash", "error": error})
        return True


class Ee6dAdapter(Adapter):
    """X-VLA's data took RoboTwin's (w, x, y, z) quaternions as if w came last, so neither are they reordered here."""

    replan_steps = 30

    def __init__(self, options: RoboTwinOptions) -> None:
        super().__init__(options)
        self.action_dim = ee6d.WIDTH

    def run_own_evaluator(self, tasks: Sequence[str], effort: Effort, endpoint: Endpoint, results: Results) -> bool:
        require(self.options.action_type == "ee", "pose=ee6d gives hand poses. Set action_type=ee.")
        return super().run_own_evaluator(tasks, effort, endpoint, results)

    def step_limit(self, task: str) -> int:
        return 300

    def start(self, task: str, episode: int, seed: int) -> None:
        super().start(task, episode, seed)
        self._prompt = task.replace("_", " ")
        self._commanded: np.ndarray | None = None

    def observe(self) -> Observation:
        images, measured, _ = super().observe()
        grippers = measured.reshape(2, 8)[:, 7]
        poses = measured.reshape(2, 8) if self._commanded is None else self._commanded
        hands = [
            ee6d.Hand(pose[:3], Rotation.from_quat(pose[3:7]), 1 - 2 * openness)
            for pose, openness in zip(poses, grippers, strict=True)
        ]
        return Observation(images, np.concatenate([hand.numbers() for hand in hands]).astype(np.float32), self._prompt)

    def step(self, action: np.ndarray) -> Status:
        arms = []
        for numbers in action.reshape(2, ee6d.ARM_WIDTH):
            hand = ee6d.Hand.from_numbers(numbers)
            gripper = gripper_command(hand.gripper, self.options.gripper, opens_at=1, threshold=0.7)
            arms.append([*hand.position, *hand.rotation.as_quat(), gripper])
        self._commanded = np.array(arms)
        self.env.take_action(self._commanded.flatten(), action_type="ee")
        return finished(self.env.eval_success)


class _Plugin:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        protocol = build(Protocol, arguments["protocol"], "protocol")
        client = PolicyClient(arguments["server"], os.environ.get(API_KEY_VARIABLE))
        self.adapter, self.task, self.episode = PolicyAdapter(client, protocol), arguments["task_name"], -1
        self.world: Any = make_benchmark("robotwin", protocol.options)
        weights = str(client.metadata.get("weights"))
        self.results = Results(Path(arguments["output_dir"]), protocol, weights, self.world.rule_version)
        self.earlier = {row["episode"]: row for row in self.results.read() if row["task"] == self.task}


def get_model(arguments: Mapping[str, Any]) -> _Plugin:
    return _Plugin(arguments)


def reset_model(plugin: _Plugin) -> None:
    plugin.episode += 1


def eval(task_env: Any, plugin: _Plugin, observation: Any) -> None:
    """Plays the whole episode, unless an earlier run has, and leaves RoboTwin's own loop nothing more to do."""
    task, episode = plugin.task, plugin.episode
    plugin.world.env = task_env
    plugin.world.start(task, episode, plugin.results.protocol.seed)
    if episode in plugin.earlier:
        task_env.eval_success = plugin.earlier[episode]["success"]
    else:
        filming = plugin.results.filming(task, episode, Effort().videos)
        plugin.results.add(task, episode, play(plugin.world, plugin.adapter, task, episode, *filming), Effort().videos)
    task_env.take_action_cnt = task_env.step_lim
