"""SimplerEnv's packaged scenes, for policies trained on Bridge (WidowX) or Fractal (the Google robot)."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.spatial.transform import Rotation

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.settings import setting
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
from paddle_embodied.robots.conventions import GRIPPER_HELP, POSE_HELP, Gripper, Pose

_DOWNWARD = Rotation.from_euler("y", np.pi / 2)  # Bridge measures the hand's angles from pointing down
_WIDOWX_FINGER = (0.015, 0.037)  # closed and open, in metres
_GOOGLE_FINGER = 1.3  # closed, in radians
_WIDOWX_LAYOUTS = 24
# The limits of SimplerEnv's own scripts, by a word of the task's name. The first that matches holds.
_STEP_LIMITS = {"eggplant": 120, "widowx": 60, "place": 200, "drawer": 113, "google": 80}
# X-VLA's authors close the gripper above these probabilities, likewise by a word of the name.
_EE6D_THRESHOLDS = {
    "spoon": 0.7,
    "eggplant": 0.8,
    "cube": 0.91,
    "carrot": 0.95,
    "place": 0.28,
    "drawer": 0.35,
    "google": 0.25,
}


@dataclass(frozen=True)
class SimplerOptions(ArmOptions):
    rotation: Literal["euler", "axis_angle"] = setting("euler", "How the policy gives its change of rotation.")
    gripper: Gripper = setting("openness", GRIPPER_HELP)
    pose: Pose = setting("native", POSE_HELP)
    success: Literal["last_step", "any_step"] = setting(
        "last_step", "When the task must be done. SimplerEnv's own scripts judge the last step."
    )


def _rotation(pose: np.ndarray) -> Rotation:
    return Rotation.from_quat(np.roll(pose[3:], -1))  # SAPIEN puts w first


def _for_task(table: dict[str, Any], task: str) -> Any:
    for word, value in table.items():
        if word in task:
            return value
    raise UserError(f"{task} is not one of SimplerEnv's own tasks, so its rules are not known.")


def _install(repository: str) -> str:
    return (
        f"git clone --recurse-submodules https://github.com/{repository} && "
        "pip install -e SimplerEnv/ManiSkill2_real2sim -e SimplerEnv"
    )


class Adapter(Benchmark[SimplerOptions]):
    options_class = SimplerOptions
    install = _install("simpler-env/SimplerEnv")
    fps, action_dim, replan_steps, episodes = 5.0, 7, 4, _WIDOWX_LAYOUTS
    move_columns = 6
    rule_version = 2  # the first gave 120 steps, and counted a success at any of them
    _task: str | None = None

    def __init__(self, options: SimplerOptions) -> None:
        super().__init__(options)
        self.stops_at_success = options.success == "any_step"

    def tasks(self) -> list[str]:
        return list(self.module("simpler_env").ENVIRONMENTS)

    def default_tasks(self) -> list[str]:
        return [task for task in self.tasks() if task.startswith("widowx")]

    def step_limit(self, task: str) -> int:
        return _for_task(_STEP_LIMITS, task)

    def start(self, task: str, episode: int, seed: int) -> None:
        if self._task != task:
            self.close()
            self.env, self._task = self.module("simpler_env").make(task), task
        is_absolute = "base_pose" in getattr(self.env.unwrapped, "control_mode", "")
        require(
            is_absolute == (self.options.pose == "ee6d"),
            f"This SimplerEnv takes {'absolute poses' if is_absolute else 'moves'}, which the policy does not give. "
            f"In another environment, run:\n  {self.install}",
        )
        self._is_widowx = task.startswith("widowx")
        layout = {"obj_init_options": {"episode_id": episode % _WIDOWX_LAYOUTS}} if self._is_widowx else {}
        self._raw, _ = self.env.reset(seed=100_000 * seed + episode, options=layout)
        self._prompt = self.env.unwrapped.get_language_instruction()

    def _hand(self) -> tuple[np.ndarray, Rotation]:
        """Its position and rotation in the frame of the robot's base."""
        base, hand = self._raw["agent"]["base_pose"], self._raw["extra"].get("tcp_pose")
        if hand is None:  # the drawer scenes leave it out
            pose = self.env.unwrapped.tcp.pose
            hand = np.concatenate([pose.p, pose.q])
        to_base = _rotation(base).inv()
        return to_base.apply(hand[:3] - base[:3]), to_base * _rotation(hand)

    def observe(self) -> Observation:
        """The state has the eight numbers of the robot's dataset."""
        position, rotation = self._hand()
        joints = self._raw["agent"]["qpos"]
        if self._is_widowx:
            openness = np.interp(joints[-2:].mean(), _WIDOWX_FINGER, (0, 1))
            state = [*position, *(rotation * _DOWNWARD.inv()).as_euler("xyz"), 0, openness]
        else:
            quaternion = rotation.as_quat()
            closedness = np.clip(joints[7:9].mean() / _GOOGLE_FINGER, 0, 1)
            state = [*position, *(-quaternion if quaternion[3] < 0 else quaternion), closedness]
        camera = "3rd_view_camera" if self._is_widowx else "overhead_camera"
        image = mirrored(self._raw["image"][camera]["rgb"], self.options.flip)
        return Observation({camera: image}, np.array(state, np.float32), self._prompt)

    def step(self, action: np.ndarray) -> Status:
        turn = action[3:6]
        if self.options.rotation == "euler":
            turn = Rotation.from_euler("xyz", turn).as_rotvec()
        return self._send(action[:3], turn, action[6])

    def _send(self, position: np.ndarray, turn: np.ndarray, gripper: float, threshold: float = 0.5) -> Status:
        command = gripper_command(gripper, self.options.gripper, 1 if self._is_widowx else -1, threshold)
        self._raw, *_, info = self.env.step(np.array([*position, *turn, command]))
        prompt = self.env.unwrapped.get_language_instruction()
        if prompt != self._prompt and not info["success"]:  # the long tasks move on by themselves
            self._prompt = prompt
            return Status.NEW_INSTRUCTION
        return finished(info["success"])

    def close(self) -> None:
        if self._task is not None:
            self.env.close()
            self._task = None


class Ee6dAdapter(Adapter):
    """It needs the X-VLA authors' fork, whose controllers take a position and Euler angles in the base's frame."""

    install = _install("255isWhite/SimplerEnv")
    action_dim = ee6d.WIDTH
    move_columns = 0

    def __init__(self, options: SimplerOptions) -> None:
        super().__init__(options)
        require(options.rotation == "euler", "With pose=ee6d the rotation has six numbers. Leave `rotation` out.")

    def options_for(self, robot: TrainedRobot) -> dict[str, Any]:
        return {**super().options_for(robot), "success": "any_step"}

    def step_limit(self, task: str) -> int:
        return 1200 if task.startswith("widowx") else 2 * super().step_limit(task)

    def start(self, task: str, episode: int, seed: int) -> None:
        super().start(task, episode, seed)
        self.replan_steps = 30 if self._is_widowx else 10
        self._threshold = _for_task(_EE6D_THRESHOLDS, task)
        self._commanded = ee6d.Hand(self._hand()[0], Rotation.identity(), 0).numbers()

    def observe(self) -> Observation:
        """The Google robot's checkpoint is given no state."""
        state = self._commanded if self._is_widowx else np.zeros(0)
        return super().observe()._replace(state=ee6d.one_arm_state(state))

    def prepare_chunk(self, actions: np.ndarray) -> np.ndarray:
        """The Google robot runs every second action, and its positions count from where the chunk starts."""
        if self._is_widowx:
            return actions
        actions = actions[::2].copy()
        actions[:, :3] += self._commanded[:3]
        return actions

    def step(self, action: np.ndarray) -> Status:
        self._commanded = action[: ee6d.ARM_WIDTH]
        hand = ee6d.Hand.from_numbers(action)
        angles = hand.rotation.as_euler("xyz")
        if self._is_widowx:
            angles[1] += np.pi / 2  # Bridge measures the pitch from pointing down
        return self._send(hand.position, angles, hand.gripper, self._threshold)
