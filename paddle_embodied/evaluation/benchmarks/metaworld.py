"""Meta-World 3. A policy sees one camera, an instruction and the hand: none of the privileged state."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.settings import setting
from paddle_embodied.evaluation.benchmark import (
    ArmOptions,
    Benchmark,
    Observation,
    Status,
    finished,
    gripper_command,
    mirrored,
)

GL_INSTALL = "apt-get install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri"
CAMERA = "observation.images.front"
_LAYOUTS = 50  # that Meta-World makes for one seed
# Meta-World has no instructions, so a task that is not listed uses its name. The two faucet tasks share a scene, and
# only the words tell them apart.
INSTRUCTIONS = {
    "faucet-open-v3": "turn the faucet on",
    "faucet-close-v3": "turn the faucet off",
    "drawer-open-v3": "pull the drawer open",
    "button-press-v3": "press the button in",
}


@dataclass(frozen=True)
class MetaWorldOptions(ArmOptions):
    image_size: int = setting(96, "Side of the camera's image.", least=16, most=480)


class Adapter(Benchmark[MetaWorldOptions]):
    options_class = MetaWorldOptions
    install = f"pip install metaworld==3.1.2 && {GL_INSTALL}"
    fps, action_dim, replan_steps, episodes = 80.0, 4, 4, 10
    move_columns = 3

    def __init__(self, options: MetaWorldOptions) -> None:
        super().__init__(options)
        os.environ.setdefault("MUJOCO_GL", "egl")
        self._built: tuple[str, int] | None = None
        self._renderer: Any = None

    def module(self, name: str) -> Any:
        warnings.filterwarnings("ignore", module="metaworld|gymnasium")
        try:
            return super().module(name)
        except AttributeError as error:  # what PyOpenGL raises when its library is missing
            raise UserError(f"MuJoCo cannot render here ({error}). Run: {GL_INSTALL}") from None

    def tasks(self) -> list[str]:
        return list(self.module("metaworld").MT1.ENV_NAMES)

    def default_tasks(self) -> list[str]:
        return list(INSTRUCTIONS)

    def step_limit(self, task: str) -> int:
        return 150 if task in INSTRUCTIONS else 500

    def start(self, task: str, episode: int, seed: int) -> None:
        """`reset(seed=)` does not fix the layout, so layouts come from the suite that the run's seed makes."""
        suite = (task, 1000 * seed + episode // _LAYOUTS)
        if self._built != suite:
            self._build(*suite)
        self._env.set_task(self._layouts[episode % _LAYOUTS])
        self._task = task
        self._numbers, _ = self._env.reset()

    def _build(self, task: str, seed: int) -> None:
        mujoco, suite = self.module("mujoco"), self.module("metaworld").MT1(task, seed=seed)
        self.close()
        self._env, self._layouts, self._built = suite.train_classes[task](), suite.train_tasks, (task, seed)
        quality = self._env.model.vis.quality
        quality.offsamples = quality.shadowsize = 0  # with the two flags below, twenty times faster in software
        try:  # gymnasium's own renderer gives wrong images once a second environment has existed
            self._renderer = mujoco.Renderer(self._env.model, self.options.image_size, self.options.image_size)
        except Exception as error:  # each GL backend raises its own kind
            raise UserError(f"MuJoCo cannot render here ({error}). Run: {GL_INSTALL}") from None
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._renderer.scene.flags[flag] = False
        self._camera = mujoco.MjvCamera()
        self._camera.lookat[:] = (0, 0.72, 0.1)
        self._camera.distance, self._camera.azimuth, self._camera.elevation = 0.9, 140, -45

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None

    def observe(self) -> Observation:
        self._renderer.update_scene(self._env.data, self._camera)
        prompt = INSTRUCTIONS.get(self._task, self._task.removesuffix("-v3").replace("-", " "))
        image = mirrored(self._renderer.render(), self.options.flip)
        return Observation({CAMERA: image}, self._numbers[:4].astype(np.float32), prompt)

    def step(self, action: np.ndarray) -> Status:
        action = np.array([*action[:3], gripper_command(action[3], self.options.gripper, opens_at=-1)])
        self._numbers, _, _, is_over, info = self._env.step(np.clip(action, -1, 1).astype(np.float32))
        return Status.FAILURE if is_over and not info["success"] else finished(info["success"])

    def expert_action(self, hand_error: tuple[float, float, float] = (0, 0, 0)) -> np.ndarray:
        """What the scripted policy, which reads the privileged state, would do now. `hand_error` misleads it."""
        require(self.options.gripper == "native", "The expert's actions are for gripper=native.")
        expert = self.module("metaworld.policies").ENV_POLICY_MAP[self._task]()
        numbers = self._numbers.copy()
        numbers[:3] += hand_error
        return np.clip(expert.get_action(numbers), -1, 1)
