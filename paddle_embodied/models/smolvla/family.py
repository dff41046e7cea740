"""SmolVLA as the trainer and the server see it."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paddle_embodied.core.family import PADDED_WIDTHS, TrainingBatch
from paddle_embodied.core.processors import Limit
from paddle_embodied.core.registry import register_model
from paddle_embodied.core.sample import Draw, Robot, Sample, Transform
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models._text.family import TextFamily, acts
from paddle_embodied.models._text.transcripts import answer_targets
from paddle_embodied.models.smolvla.config import LAYERS, SmolVlaConfig
from paddle_embodied.models.smolvla.layouts import SmolVlaLayout, backbone_settings
from paddle_embodied.models.smolvla.processing import Observations, Targets, Tokenize, observations_of, prefix_starts
from paddle_embodied.nn.positions import time_features
from paddle_embodied.robots.statistics import Statistics
from paddle_embodied.transforms.images import fit_inside
from paddle_embodied.transforms.relative import RelativeJoints
from paddle_embodied.transforms.vectors import Normalize, PadActions


@register_model("smolvla")
class SmolVla(TextFamily[SmolVlaConfig]):
    config_class = SmolVlaConfig
    robot_config_class = RelativeJoints
    layouts = (SmolVlaLayout(),)
    needs_camera = True
    width_settings = PADDED_WIDTHS

    @property
    def image_side(self) -> int:
        return self.config.image_size

    @property
    def image_tokens(self) -> int:
        return self.config.image_tokens

    def build_policy(self) -> Any:
        from paddle_embodied.models.smolvla.policy import SmolVlaPolicy

        return SmolVlaPolicy(self.config)

    def weight_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.models.smolvla.policy import weight_map

        return weight_map(policy, self.config)

    @classmethod
    def settings_from_backbone(cls, model_type: str, settings: Mapping[str, Any]) -> Mapping[str, Any] | None:
        if model_type != "vlm" or settings["architecture"] != "smolvlm":
            return None
        layers = min(LAYERS, settings["language"]["layers"])
        return backbone_settings(settings, layers) | {"image_size": settings["vision"]["image_size"]}

    def backbone_map(self, policy: Any) -> WeightMap:
        from paddle_embodied.models.smolvla.policy import backbone_map

        return backbone_map(policy)

    def resize(self, robot: Robot, camera: str) -> tuple[int, int, str]:
        return *fit_inside(robot.cameras[camera], self.image_side, self.image_side), "bilinear"

    def prompt_limit(self, sample: Sample) -> Limit:
        tokens = Tokenize(self.tokenizer, sys.maxsize).apply(sample, None).extras["tokens"]
        return Limit(len(tokens), self.config.max_text_tokens, "model.max_text_tokens")

    def transforms(self, robot: Robot, statistics: Statistics) -> Sequence[Transform]:
        return [
            Normalize.fit(statistics[robot.embodiment], self.config.scaling),
            PadActions(robot.action_dim, self.config.max_action_dim),
            Tokenize(self.tokenizer, self.config.max_text_tokens),
        ]

    def _noise(self, rngs: Sequence[np.random.Generator]) -> np.ndarray:
        shape = (self.config.action_horizon, self.config.max_action_dim)
        return np.array([rng.standard_normal(shape, np.float32) for rng in rngs], np.float32).reshape(-1, *shape)

    def observation_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> Observations:
        return observations_of(samples, self._noise([draw.rng("flow") for draw in draws]), self.config)

    def text_batch(self, sample: Sample) -> Observations:
        return observations_of([sample], self._noise([]), self.config)

    def training_batch(self, samples: Sequence[Sample], draws: Sequence[Draw]) -> TrainingBatch:
        drawn = self.sequences(samples, draws)
        rngs = [draw.rng("flow") for sample, draw in drawn if acts(sample)]
        noise = self._noise(rngs)
        time = np.array([0.001 + 0.999 * rng.beta(1.5, 1) for rng in rngs], np.float32)
        return self.batch([sample for sample, _ in drawn], noise, time)

    def batch(self, samples: Sequence[Sample], noise: np.ndarray, time: np.ndarray) -> TrainingBatch:
        """The training batch for a given noise and time of each sample that acts."""
        config, actions, weights = self.config, np.zeros_like(noise), np.zeros_like(noise)
        for index, sample in enumerate(filter(acts, samples)):
            actions[index] = sample.targets
            weights[index, sample.action_valid, : self.robots[sample.embodiment].action_dim] = 1
        starts = prefix_starts(samples, config)
        text_starts = [starts[i] + len(sample.images) * config.image_tokens for i, sample in enumerate(samples)]
        text = answer_targets((sample.extras for sample in samples), text_starts, config.text.weight)
        features = np.repeat(time_features(time, config.expert.width), config.action_horizon, axis=0)
        counts = {"action": float(weights.sum())} | ({"text": float(len(text.rows))} if text else {})
        targets = Targets(actions, weights, time[:, None, None], features, text)
        return TrainingBatch(observations_of(samples, noise, config), targets, counts)
