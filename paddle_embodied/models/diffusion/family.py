"""Diffusion Policy as the trainer and the server see it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.family import TrainingBatch
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Draw, Robot, Sample, Transform, Window
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._visuomotor.config import Size
from paddle_embodied.models._visuomotor.family import VisuomotorFamily
from paddle_embodied.models.diffusion.config import DiffusionConfig
from paddle_embodied.models.diffusion.layouts import DiffusionLayout
from paddle_embodied.models.diffusion.processing import Cut, Observations, Targets
from paddle_embodied.models.diffusion.sampling import Denoising
from paddle_embodied.models.diffusion.schedule import level_features
from paddle_embodied.robots.conventions import Conventions
from paddle_embodied.robots.statistics import Statistics
from paddle_embodied.transforms.vectors import Normalize


@register_model("diffusion")
class Diffusion(VisuomotorFamily[DiffusionConfig]):
    config_class = DiffusionConfig
    sampler_class = Denoising
    layouts = (DiffusionLayout(),)

    def check(self) -> None:
        super().check()
        for robot in self.robots.values():
            for camera in robot.cameras:
                *size, _ = self.resize(robot, camera)
                fits = not self.config.crop or np.less_equal(self.config.crop, size).all()
                require(fits, f"model.crop is larger than the frames of {camera}, which are {size}.")
        require(
            self.config.separate_encoders or len(set(self.view_sizes(self.robot))) < 2,
            "Cameras that share an encoder must have one size. Set model.image_size, or model.separate_encoders=true.",
        )

    @property
    def backbone_source(self) -> str | None:
        source = super().backbone_source
        require(
            not source or self.config.resnet_norm == "batch",
            "A pretrained ResNet needs its batch norms. With model.resnet_norm=group, set model.resnet_weights=random.",
        )
        return source

    @property
    def conventions(self) -> Conventions:
        """Half of a chunk is run, as in LeRobot's recipes."""
        config = self.config
        return Conventions(
            replan_steps=min(config.action_horizon // 2, config.action_horizon - config.observation_steps + 1)
        )

    def build_policy(self) -> Any:
        from paddle_embodied.models.diffusion.policy import DiffusionPolicy

        return DiffusionPolicy(self.config, self.robot)

    def weight_map(self, policy: Any) -> WeightMap:
        return policy.weight_map()

    def window(self, robot: Robot, steps_left: int, rng: np.random.Generator) -> Window:
        first = 1 - self.config.observation_steps
        seen = tuple(range(first, 1))
        return Window(frames=seen, states=seen, actions=tuple(range(first, first + self.config.action_horizon)))

    def min_steps(self, robot: Robot) -> int:
        return self.config.drop_last_steps + 1

    def view_sizes(self, robot: Robot) -> list[Size]:
        return [self.config.crop or size for size in super().view_sizes(robot)]

    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        cut = [Cut(self.config.crop, self.config.random_crop)] if self.config.crop else []
        return [*cut, Normalize.fit(statistics[robot.embodiment], self.config.scaling)]

    def _seen(self, samples: Sequence[Sample], noise: np.ndarray, fresh: np.ndarray | None = None) -> Observations:
        return Observations(self.views(samples, self.config.observation_steps), *self.states(samples), noise, fresh)

    def _noise(self, rngs: Sequence[np.random.Generator], *leading: int) -> np.ndarray:
        shape = (*leading, self.config.action_horizon, self.robot.action_dim)
        return np.stack([rng.standard_normal(shape, np.float32) for rng in rngs], axis=len(leading))

    def observation_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Observations:
        rngs, schedule = [draw.rng("diffusion") for draw in draws], self.config.noise
        noise = schedule.temperature * self._noise(rngs)
        fresh = self._noise(rngs, self.config.inference_steps) if schedule.sampler == "ddpm" else None
        return self._seen(samples, noise, None if fresh is None else schedule.temperature * fresh)

    def training_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> TrainingBatch:
        rngs, count = [draw.rng("diffusion") for draw in draws], self.config.noise_draws
        noise = np.concatenate(self._noise(rngs, count))
        levels = np.array([rng.integers(self.config.noise.levels, size=count) for rng in rngs])
        return self.batch(samples, noise, levels.T.ravel())

    def batch(self, samples: Sequence[Sample], noise: np.ndarray, levels: np.ndarray) -> TrainingBatch:
        """The training batch for a given noise and level of each sample, `noise_draws` times over."""
        config = self.config
        actions = np.tile(np.array([sample.targets for sample in samples], np.float32), (config.noise_draws, 1, 1))
        valid = np.tile([sample.action_valid for sample in samples], (config.noise_draws, 1))
        weights = (valid | (not config.mask_padding))[..., None].astype(np.float32)
        noisy, features = config.noise.noised(actions, noise, levels), level_features(levels, config.time_width)
        targets = Targets(noisy, features, config.noise.wanted(actions, noise, levels), weights)
        seen = self._seen(samples, noise[: len(samples)])
        return TrainingBatch(seen, targets, {"action": float(weights.sum()) * actions.shape[2]})
