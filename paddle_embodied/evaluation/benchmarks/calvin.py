"""CALVIN's chains of five instructions in scene D. Chains, start states and wording come from its own repository."""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from paddle_embodied.core.config_files import parse_yaml
from paddle_embodied.core.errors import require
from paddle_embodied.core.files import cache_root, digest, read_json, read_text, write_json
from paddle_embodied.core.settings import setting
from paddle_embodied.evaluation import ee6d
from paddle_embodied.evaluation.benchmark import (
    ArmOptions,
    Benchmark,
    Observation,
    Status,
    TrainedRobot,
    gripper_command,
    mirrored,
)
from paddle_embodied.robots.conventions import POSE_HELP, Pose

_CHAINS, _CHAIN_LENGTH = 1000, 5
_CAMERAS = ("rgb_static", "rgb_gripper")


@dataclass(frozen=True)
class CalvinOptions(ArmOptions):
    repository: str = setting(".venv-calvin/calvin", "A git clone of mees/calvin, with calvin_env in it.")
    sequences: str | None = setting(None, "A JSON file of [start, tasks] chains. Unset: the standard 1000.")
    subtask_steps: int = setting(360, "Steps for each instruction.", least=1)
    use_egl: bool = setting(False, "Render on the GPU, as the official evaluation does.")
    pose: Pose = setting("native", POSE_HELP)


def fnv1_32(text: str) -> int:
    """As the pyhash package has it: over UTF-16, and starting from 0."""
    value = 0
    for byte in text.encode("utf-16-le"):
        value = (value * 16777619) % 2**32 ^ byte
    return value


@contextlib.contextmanager
def _without_its_model() -> Iterator[None]:
    """The module with the start states also imports CALVIN's PyTorch baseline, and pyhash, which no longer builds."""
    absent: dict[str, dict[str, Any]] = {
        "torch": {},
        "pyhash": {"fnv1_32": lambda: fnv1_32},
        "calvin_agent.models.mcil": {"MCIL": None},
        "calvin_agent.utils.utils": {"add_text": None, "format_sftp_path": None},
    }
    added = [name for name in absent if name not in sys.modules]
    for name in added:
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(absent[name])
    try:
        yield
    finally:
        for name in added:
            del sys.modules[name]


class Adapter(Benchmark[CalvinOptions]):
    options_class = CalvinOptions
    install = "bash tools/simulators/install.sh calvin"
    fps, action_dim, episodes = 30.0, 7, _CHAINS
    move_columns = 6

    @property
    def _root(self) -> Path:
        return Path(self.options.repository).expanduser().resolve()

    def tasks(self) -> list[str]:
        require(
            (self._root / "calvin_env" / "conf").is_dir(),
            f"{self._root} is not a clone of CALVIN with calvin_env. Set repository=PATH, or run:\n  {self.install}",
        )
        return ["chain"]

    def step_limit(self, task: str) -> int:
        return _CHAIN_LENGTH * self.options.subtask_steps

    def _protocol_module(self, name: str) -> Any:
        for part in ("calvin_models", "calvin_env"):
            if str(self._root / part) not in sys.path:
                sys.path.append(str(self._root / part))
        for library in ("hydra", "omegaconf", "cv2"):  # before the stand-ins, which they must not see
            self.module(library)
        with _without_its_model():
            return self.module(f"calvin_agent.evaluation.{name}")

    @functools.cached_property
    def _chains(self) -> list:
        if self.options.sequences:
            return read_json(Path(self.options.sequences))
        generator = self._protocol_module("multistep_sequences")
        path = cache_root() / "calvin" / f"{digest(Path(generator.__file__).read_bytes())}.json"
        if not path.exists():  # it takes minutes. Its process pool would import the module without the stand-ins
            generator.ProcessPoolExecutor = lambda **_: contextlib.nullcontext(types.SimpleNamespace(map=_seeded_map))
            write_json(path, generator.get_sequences(_CHAINS))
        return read_json(path)

    def _build(self) -> None:
        hydra, conf = self.module("hydra"), self._root / "calvin_models" / "conf"
        with hydra.initialize_config_dir(str(self._root / "calvin_env" / "conf"), version_base="1.1"):
            config = hydra.compose("config_data_collection", ["cameras=static_and_gripper", "scene=calvin_scene_D"])
        switches = {"show_gui": False, "use_vr": False, "use_scene_info": True, "use_egl": self.options.use_egl}
        self.env = hydra.utils.instantiate(config.env, **switches)
        rules = self.module("omegaconf").OmegaConf.load(conf / "callbacks/rollout/tasks/new_playtable_tasks.yaml")
        self._judge = hydra.utils.instantiate(rules)
        wording = conf / "annotations" / "new_playtable_validation.yaml"
        self._wording = parse_yaml(read_text(wording), str(wording))

    def start(self, task: str, episode: int, seed: int) -> None:
        start_states = self._protocol_module("utils")
        require(episode < len(self._chains), f"There are {len(self._chains)} chains. Lower --episodes.")
        if not hasattr(self, "env"):
            self._build()
        condition, self.chain = self._chains[episode]
        robot, scene = start_states.get_env_state_for_initial_condition(condition)
        self._raw = self.env.reset(robot_obs=robot, scene_obs=scene)
        self._before, self._completed, self._steps = self.env.get_info(), 0, 0

    def observe(self) -> Observation:
        images = {name: mirrored(self._raw["rgb_obs"][name], self.options.flip) for name in _CAMERAS}
        subtask = self.chain[min(self._completed, len(self.chain) - 1)]
        return Observation(images, self._raw["robot_obs"].astype(np.float32), self._wording[subtask][0])

    def _gripper(self, value: float, threshold: float = 0.5) -> int:
        """CALVIN takes exactly 1 or -1."""
        return 1 if gripper_command(value, self.options.gripper, opens_at=1, threshold=threshold) > 0 else -1

    def step(self, action: np.ndarray) -> Status:
        return self._send(np.array([*action[:6], self._gripper(action[6])]))

    def _send(self, command: Any) -> Status:
        self._raw, _, _, now = self.env.step(command)
        self._steps += 1
        if not self._judge.get_task_info_for_set(self._before, now, {self.chain[self._completed]}):
            return Status.FAILURE if self._steps >= self.options.subtask_steps else Status.RUNNING
        self._before, self._completed, self._steps = now, self._completed + 1, 0
        return Status.SUCCESS if self._completed == len(self.chain) else Status.NEW_INSTRUCTION

    def details(self) -> dict[str, Any]:
        return {"completed": self._completed, "chain": list(self.chain)}


class Ee6dAdapter(Adapter):
    action_dim, replan_steps = ee6d.WIDTH, 20
    move_columns = 0

    def options_for(self, robot: TrainedRobot) -> dict[str, Any]:
        return {**super().options_for(robot), "subtask_steps": 720}

    def start(self, task: str, episode: int, seed: int) -> None:
        super().start(task, episode, seed)
        measured = self._raw["robot_obs"]
        hand = ee6d.Hand(measured[:3], Rotation.from_euler("xyz", measured[3:6]), float(measured[-1] > 0))
        self._state = ee6d.one_arm_state(hand.numbers())

    def observe(self) -> Observation:
        return super().observe()._replace(state=self._state)

    def step(self, action: np.ndarray) -> Status:
        self._state = ee6d.one_arm_state(action[: ee6d.ARM_WIDTH])
        hand = ee6d.Hand.from_numbers(action)
        # CALVIN reads a command in three parts as a pose to reach.
        return self._send((hand.position, hand.rotation.as_quat(), self._gripper(hand.gripper, threshold=0.8)))


def _seeded_map(function: Any, items: Any) -> list:
    """Like a process pool's map, it leaves this process's random state alone: the chains are shuffled with it next."""
    state = np.random.get_state()
    results = list(map(function, items))
    np.random.set_state(state)
    return results
