"""ACT as the trainer and the server see it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_embodied.backbones.resnet_size import feature_grid
from paddle_embodied.core.errors import require
from paddle_embodied.core.family import TrainingBatch
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Draw, Robot, Sample, Transform
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._visuomotor.family import VisuomotorFamily
from paddle_embodied.models.act.config import ActConfig
from paddle_embodied.models.act.ensemble import Ensemble
from paddle_embodied.models.act.layouts import ActLayout
from paddle_embodied.models.act.processing import Observations, Targets
from paddle_embodied.robots.statistics import Statistics
from paddle_embodied.transforms.vectors import Normalize


@register_model("act")
class Act(VisuomotorFamily[ActConfig]):
    config_class = ActConfig
    sampler_class = Ensemble
    layouts = (ActLayout(),)

    def check(self) -> None:
        super().check()
        require(
            self.config.temporal_ensemble is None or not any(own.relative_action_dims for own in self.configs.values()),
            "model.temporal_ensemble cannot average relative actions, which start from different states. Leave it out.",
        )

    def build_policy(self) -> Any:
        from paddle_embodied.models.act.policy import ActPolicy

        return ActPolicy(self.config, self.robot, self.environment_dims)

    def weight_map(self, policy: Any) -> WeightMap:
        return policy.weight_map()

    def horizon(self, robot: Robot) -> int:
        return self.config.action_horizon if self.config.temporal_ensemble is None else 1

    def cameras(self, robot: Robot) -> Sequence[str]:
        return list(robot.active_cameras)  # no weight belongs to a camera, so one that is dropped leaves no gap

    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        return [Normalize.fit(statistics[robot.embodiment], self.config.scaling)]

    def observation_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Observations:
        return Observations(self.views(samples), *self.states(samples))

    def training_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> TrainingBatch:
        config, seen = self.config, self.observation_batch(samples, draws)
        actions = np.array([sample.targets for sample in samples], np.float32)
        weights = np.array([sample.action_valid for sample in samples], np.float32)[..., None]
        noise = np.array([draw.rng("style").standard_normal(config.latent_dim, np.float32) for draw in draws])
        first = 1 + (seen.state is not None)
        cells = sum(math.prod(feature_grid(view.shape[1:3])) for view in seen.views)
        tokens = first + config.action_horizon, first + (seen.environment is not None) + cells, config.action_horizon
        rngs = [draw.rng("dropout") for draw in draws]
        vae, encoder, decoder = (
            np.concatenate([rng.integers(-(2**31), 2**31, count, np.int32) | 1 for rng in rngs]) for count in tokens
        )
        targets = Targets(actions, weights, noise, (vae, encoder, decoder))
        return TrainingBatch(seen, targets, {"action": float(weights.sum()) * actions.shape[2]})
