"""A policy that regresses actions from a thumbnail and the state, and a trainer with a step of its own."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle import nn

from paddle_embodied import register_model, register_trainer
from paddle_embodied.core.config import ModelConfig
from paddle_embodied.core.family import Family, ParallelPlan, TrainingBatch
from paddle_embodied.core.sample import Window
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.nn.layers import MLP, Linear, squared_error
from paddle_embodied.nn.naming import upstream_names
from paddle_embodied.training import Trainer
from paddle_embodied.transforms.images import to_signed
from paddle_embodied.transforms.vectors import Normalize

THUMBNAIL = 4


@dataclass(frozen=True)
class MlpConfig(ModelConfig):
    width: int = 128
    horizon: int = 4


@dataclass(frozen=True)
class Observations:
    inputs: Any  # [samples, state and thumbnails]


@dataclass(frozen=True)
class Targets:
    actions: Any  # [samples, horizon, action width]
    weights: Any  # 0 past the end of an episode


class MlpPolicy(nn.Layer):
    plan = ParallelPlan(recompute=("blocks.*",), lora_targets=("fc1", "fc2"))

    def __init__(self, config: MlpConfig, inputs: int, action_dim: int) -> None:
        super().__init__()
        self.chunk_shape = [-1, config.horizon, action_dim]
        self.stem = Linear(inputs, config.width)
        self.blocks = nn.LayerList(MLP(config.width, config.width, "silu") for _ in range(2))
        self.head = Linear(config.width, config.horizon * action_dim)

    def predict(self, batch: Observations, memory: Any = None) -> tuple[Any, None]:
        x = self.stem(batch.inputs)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).reshape(self.chunk_shape), None

    def forward(self, batch: TrainingBatch) -> dict[str, Any]:
        predicted, _ = self.predict(batch.observations)
        return {"action": squared_error(predicted, batch.targets.actions, batch.targets.weights)}


@register_model("mlp_policy")
class MlpFamily(Family[MlpConfig]):
    config_class = MlpConfig
    reads_text = False

    def build_policy(self) -> MlpPolicy:
        (robot,) = self.robots.values()
        return MlpPolicy(self.config, robot.state_dim + len(robot.cameras) * 3 * THUMBNAIL**2, robot.action_dim)

    def weight_map(self, policy: MlpPolicy) -> WeightMap:
        return WeightMap(upstream_names(policy))

    def window(self, robot, steps_left, rng) -> Window:
        return Window(actions=tuple(range(self.config.horizon)))

    def resize(self, robot, camera) -> tuple[int, int, str]:
        return THUMBNAIL, THUMBNAIL, "area"

    def transforms(self, robot, statistics) -> list:
        return [Normalize.fit(statistics[robot.embodiment], "mean_std")]

    def observation_batch(self, samples, draws) -> Observations:
        rows = [np.concatenate([s.state, *map(to_signed, s.images.values())], axis=None) for s in samples]
        return Observations(np.stack(rows))

    def training_batch(self, samples, draws) -> TrainingBatch:
        actions = np.stack([sample.actions for sample in samples])
        weights = np.stack([sample.action_valid for sample in samples])[..., None] * np.ones_like(actions)
        counts = {"action": float(weights.sum())}
        return TrainingBatch(self.observation_batch(samples, draws), Targets(actions, weights), counts)


@register_trainer("warm_start")
class WarmStartTrainer(Trainer):
    """For the first five steps only the head learns."""

    def train_step(self, batches) -> dict[str, float]:
        for name, parameter in self.policy.named_parameters():
            parameter.stop_gradient = self.step < 5 and not name.startswith("head")
        return super().train_step(batches)
