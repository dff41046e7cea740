"""LIBERO. Each episode starts from a stored state, and waits for the objects to settle."""

import contextlib
import io
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import setting
from paddle_embodied.evaluation import ee6d
from paddle_embodied.evaluation.benchmark import (
    FLIP_HELP,
    ArmOptions,
    Benchmark,
    Observation,
    Status,
    TrainedRobot,
    finished,
    gripper_command,
    mirrored,
)
from paddle_embodied.robots.conventions import POSE_HELP, Flip, Pose

_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90")
_IDLE = [0.0] * 6 + [-1.0]


class _Rules(NamedTuple):
    step_limits: tuple[int, ...]  # in the order of _SUITES
    settling_steps: int
    replan_steps: int


# Each project reports its success rates under rules of its own.
_PROTOCOLS = {
    "openpi": _Rules((220, 280, 300, 520, 400), 10, 5),
    "fastwam": _Rules((400, 400, 400, 700, 700), 30, 10),
    "groot": _Rules((720, 720, 720, 720, 720), 10, 8),
    "xvla": _Rules((800, 800, 800, 900, 800), 10, 30),
}


@dataclass(frozen=True)
class LiberoOptions(ArmOptions):
    suite: Literal["libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90"] = setting(
        "libero_spatial", "The suite."
    )
    image_size: int = setting(256, "Side of each camera's image.", least=16)
    protocol: Literal["openpi", "fastwam", "groot", "xvla"] | None = setting(
        None, "Whose step limits, settling steps and actions for each chunk. Unset: openpi's, or xvla's with `ee6d`."
    )
    settling_steps: int | None = setting(None, "Idle steps first, while objects fall. Unset: the protocol's.", least=0)
    flip: Flip = setting("both", f"{FLIP_HELP} LIBERO's own are upside down.")
    wrist_flip: Flip | None = setting(None, "The same for the wrist camera. Unset: as `flip`.")
    pose: Pose = setting("native", POSE_HELP)


def _axis_angle(quaternion: np.ndarray) -> np.ndarray:
    """The angle runs from 0 to 2 pi, as in the datasets. The hand starts near pi, where SciPy's would change sign."""
    sine = np.linalg.norm(quaternion[:3])
    return quaternion[:3] * 2 * np.arctan2(sine, quaternion[3]) / max(sine, 1e-12)


class Adapter(Benchmark[LiberoOptions]):
    options_class = LiberoOptions
    install = "bash tools/simulators/install.sh libero"
    fps, action_dim = 20.0, 7
    move_columns = 6

    def __init__(self, options: LiberoOptions) -> None:
        super().__init__(options)
        os.environ.setdefault("MUJOCO_GL", "egl")
        self._task: str | None = None
        self._rules = _PROTOCOLS[options.protocol or "openpi"]
        self.replan_steps = self._rules.replan_steps

    def options_for(self, robot: TrainedRobot) -> dict[str, Any]:
        """LIBERO's HDF5 files hold the simulator's upside-down frames. LeRobot's copies hold them turned by 180°."""
        options = super().options_for(robot)
        if self.options.protocol:
            options.pop("replan_steps", None)
        flip = robot.conventions.flip or "none"
        has_hdf5_names = any(camera.endswith("agentview_rgb") for camera in robot.cameras)
        if has_hdf5_names or flip in ("vertical", "both"):  # only upside-down frames get turned over
            options["flip"] = flip
        elif robot.conventions.flip:
            options["flip"] = "vertical" if flip == "horizontal" else "both"
        return options

    def _suite(self) -> Any:
        # LIBERO asks a question on its first import, and its suites print their order.
        keyboard, sys.stdin = sys.stdin, io.StringIO("N\n")
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                return self.module("libero.libero.benchmark").get_benchmark_dict()[self.options.suite]()
        finally:
            sys.stdin = keyboard

    def tasks(self) -> list[str]:
        return list(self._suite().get_task_names())

    def step_limit(self, task: str) -> int:
        return self._rules.step_limits[_SUITES.index(self.options.suite)]

    def _build(self, name: str) -> None:
        self.close()
        suite, number, side = self._suite(), self.tasks().index(name), self.options.image_size
        task = suite.get_task(number)
        scene = Path(self.module("libero.libero").get_libero_path("bddl_files")) / task.problem_folder / task.bddl_file
        make = self.module("libero.libero.envs").OffScreenRenderEnv
        self.env = make(bddl_file_name=str(scene), camera_heights=side, camera_widths=side, ignore_done=True)
        self._task, self._prompt, self._states = name, task.language, suite.get_task_init_states(number)

    def start(self, task: str, episode: int, seed: int) -> None:
        if self._task != task:
            self._build(task)
        require(episode < len(self._states), f"{task} has {len(self._states)} initial states. Lower --episodes.")
        self.env.seed(seed + episode)
        self.env.reset()
        self._raw = self.env.set_init_state(self._states[episode])
        settling_steps = self.options.settling_steps
        for _ in range(self._rules.settling_steps if settling_steps is None else settling_steps):
            self._raw = self.env.step(_IDLE)[0]

    def observe(self) -> Observation:
        raw, options = self._raw, self.options
        images = {
            "image": mirrored(raw["agentview_image"], options.flip),
            "wrist_image": mirrored(raw["robot0_eye_in_hand_image"], options.wrist_flip or options.flip),
        }
        state = [raw["robot0_eef_pos"], _axis_angle(raw["robot0_eef_quat"]), raw["robot0_gripper_qpos"]]
        return Observation(images, np.concatenate(state).astype(np.float32), self._prompt)

    def step(self, action: np.ndarray) -> Status:
        self._raw = self.env.step([*action[:6], gripper_command(action[6], self.options.gripper, opens_at=-1)])[0]
        return finished(self.env.check_success())

    def close(self) -> None:
        if self._task is not None:
            self.env.close()
            self._task = None


class Ee6dAdapter(Adapter):
    """Only on LIBERO is X-VLA's 6-D rotation one column after the other."""

    action_dim = ee6d.WIDTH
    move_columns = 0

    def options_for(self, robot: TrainedRobot) -> dict[str, Any]:
        return {**super().options_for(robot), "wrist_flip": "none", "protocol": "xvla"}

    def start(self, task: str, episode: int, seed: int) -> None:
        super().start(task, episode, seed)
        controller = self.env.env.robots[0].controller  # each reset makes a new one, which takes moves
        controller.use_delta = False
        hand = ee6d.Hand(controller.ee_pos, Rotation.from_matrix(controller.ee_ori_mat), 0)
        self._state = ee6d.one_arm_state(hand.numbers(interleaved=False))

    def observe(self) -> Observation:
        return super().observe()._replace(state=self._state)

    def step(self, action: np.ndarray) -> Status:
        self._state = ee6d.one_arm_state(action[:9])
        hand = ee6d.Hand.from_numbers(action, interleaved=False)
        return super().step(np.array([*hand.position, *hand.rotation.as_rotvec(), hand.gripper]))
