"""PushT, from gym-pusht. An episode succeeds once the T covers over 95% of its goal, within 300 steps."""

import os
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from paddle_embodied.core.settings import setting
from paddle_embodied.evaluation.benchmark import Benchmark, Observation, Options, Status, TrainedRobot, finished

CAMERA = "observation.image"
_STATES_BY_WIDTH = {2: "agent", 5: "pose", 18: "keypoints"}


@dataclass(frozen=True)
class PushTOptions(Options):
    state: Literal["agent", "pose", "keypoints"] = setting(
        "agent", "The agent's position (2), with the T's position and angle (5), or with its 8 corners (18)."
    )
    camera: bool = setting(True, "Whether the policy is shown the scene, at 96x96.")


class Adapter(Benchmark[PushTOptions]):
    options_class = PushTOptions
    # gym-pusht asks for the OpenCV that needs a display, which would overwrite ours.
    install = 'pip install "paddle-embodied[pusht]" && pip install --no-deps gym-pusht==0.1.8'
    fps, action_dim, replan_steps, episodes = 10.0, 2, 8, 500
    move_columns = 0

    def __init__(self, options: PushTOptions) -> None:
        super().__init__(options)
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self._env: Any = None

    def options_for(self, robot: TrainedRobot) -> dict[str, Any]:
        seen = {"state": _STATES_BY_WIDTH.get(robot.state_dim, "agent"), "camera": bool(robot.cameras)}
        return super().options_for(robot) | seen

    def tasks(self) -> list[str]:
        return ["pusht"]

    def step_limit(self, task: str) -> int:
        return 300

    def start(self, task: str, episode: int, seed: int) -> None:
        """Our default seed gives the scenes of `lerobot-eval`, which count up from 1000."""
        if self._env is None:  # `render` would draw the last action, so frames come from `_render`, as its own do
            self._env = self.module("gym_pusht.envs").PushTEnv(obs_type="state")
        self._pose, _ = self._env.reset(seed=1000 * seed + episode)
        self._score = 0.0

    def observe(self) -> Observation:
        state = self._pose if self.options.state == "pose" else self._pose[:2]
        if self.options.state == "keypoints":
            state = np.concatenate([state, self._env.get_keypoints(self._env._block_shapes).ravel()])
        images = {CAMERA: self._env._render()} if self.options.camera else {}
        return Observation(images, state.astype(np.float32), "Push the T-shaped block onto the T-shaped target.")

    def picture(self, seen: Observation) -> np.ndarray:
        return seen.images[CAMERA] if seen.images else self._env._render()

    def step(self, action: np.ndarray) -> Status:
        self._pose, reward, is_success, _, _ = self._env.step(action)
        self._score = max(self._score, float(reward))
        return finished(is_success)

    def details(self) -> dict[str, Any]:
        """The best overlap of the episode, as a share of the 95% that succeed."""
        return {"score": round(self._score, 4)}
