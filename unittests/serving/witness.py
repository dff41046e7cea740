"""A family that notes what it is shown, with data and a simulator whose frames and states spell their step."""

import contextlib
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
from paddle import nn

from paddle_embodied import load_config, train
from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.family import Family, ParallelPlan, TrainingBatch
from paddle_embodied.core.registry import MODELS, READERS
from paddle_embodied.core.sample import Window
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.data.reader import Reader
from paddle_embodied.evaluation.benchmark import Benchmark, Observation, Options, Status
from paddle_embodied.nn.layers import Linear
from paddle_embodied.nn.naming import upstream_names
from paddle_embodied.transforms.vectors import RelativeActions

STEPS, HORIZON = 24, 8
CAMERA = "observation.images.top"
shown = []  # for each sample: whether it was for training, and what it held


def frame(step):
    return np.full((8, 8, 3), step, np.uint8)


def state(step):
    return np.array([step, -step], np.float32)


def observation(step):
    return {"images": {CAMERA: frame(step)}, "state": state(step)}


class Spelled(Reader):
    lengths, cameras, columns, fps = dict.fromkeys(range(2), STEPS), [CAMERA], ["observation.state", "action"], 32.0

    def read(self, episode, columns):
        states = np.stack([state(step) for step in range(STEPS)])
        return [states + (episode + 1) * (column == "action") for column in columns]

    def instructions(self, episode):
        return [""] * STEPS

    def frames(self, episode, camera, indices):
        return np.stack([frame(step) for step in indices])

    def files(self, episode, cameras):
        return []


class Counting(Benchmark):
    """Its episode starts afresh after `STEPS` steps, with a new instruction."""

    fps, action_dim, move_columns, replan_steps = 32.0, 2, 0, 3

    def __init__(self):
        super().__init__(Options())
        self.steps = 0

    def tasks(self):
        return ["count"]

    def step_limit(self, task):
        return 2 * STEPS

    def start(self, task, episode, seed):
        self.steps = 0

    def observe(self):
        return Observation({CAMERA: frame(self.steps % STEPS)}, state(self.steps % STEPS), "")

    def step(self, action):
        self.steps += 1
        return Status.RUNNING if self.steps % STEPS else Status.NEW_INSTRUCTION


@dataclass(frozen=True)
class WitnessConfig(ModelConfig):
    frames: tuple[int, ...] = (-6, -3, 0, 2)  # the last is a target, which no robot has seen yet
    states: tuple[int, ...] = (-1, 0, -4)


@dataclass(frozen=True)
class Inputs:
    states: Any


class Still(nn.Layer):
    """It commands the present state."""

    plan = ParallelPlan()

    def __init__(self):
        super().__init__()
        self.head = Linear(2, 2 * HORIZON)

    def predict(self, batch, memory=None):
        return 0 * self.head(batch.states).reshape([-1, HORIZON, 2]), None

    def forward(self, batch):
        return {"action": self.head(batch.observations.states / STEPS).square().sum()}


class Witness(Family[WitnessConfig]):
    config_class = WitnessConfig
    reads_text = False

    def build_policy(self):
        return Still()

    def weight_map(self, policy):
        return WeightMap(upstream_names(policy))

    def window(self, robot, steps_left, rng):
        return Window(self.config.frames, self.config.states, tuple(range(-1, HORIZON)))

    def action_transforms(self, robot):
        return [RelativeActions((0, 1), (0, 1))]

    def transforms(self, robot, statistics):
        return []

    def observation_batch(self, samples, draws):
        past = sum(offset <= 0 for offset in self.config.frames)
        for sample in samples:
            held = {
                "step": int(sample.present_state[0]),
                "frames": [
                    frames[: past if sample.has_targets else None, 0, 0, 0].tolist()
                    for frames in sample.images.values()
                ],
                "states": sample.state.tolist(),
                "valid": [
                    None if valid is None else valid[:size].tolist()
                    for valid, size in ((sample.frame_valid, past), (sample.state_valid, None))
                ],
            }
            shown.append((sample.has_targets, held))
        return Inputs(np.stack([sample.present_state for sample in samples]))

    def training_batch(self, samples, draws):
        return TrainingBatch(self.observation_batch(samples, draws), None, {"action": float(len(samples))})


@contextlib.contextmanager
def registered():
    """Only for a while, since other tests go through every family that is known."""
    with patch.dict(READERS.entries, spelled=Spelled):
        MODELS.register("witness")(Witness)
        try:
            yield
        finally:
            del MODELS.entries["witness"]


def trained(folder, *dotlist):
    """One step on a whole episode, and a validation on the other."""
    (folder / "data").mkdir()
    (folder / "witness.yaml").write_text("model: {model_type: witness}")
    flags = {"dataset_path": folder / "data", "dataset_format": "spelled", "output_dir": folder / "run"}
    flags |= {"train_iters": 1, "per_device_batch_size": STEPS, "num_workers": 0, "visualdl": False}
    flags |= {"validation_episodes": 1, "eval_samples": STEPS}
    return train(load_config(folder / "witness.yaml", *dotlist, **flags)).folder
