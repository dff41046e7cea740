"""FastWAM's own steps between a robot's samples and the frozen encoders."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from paddle_embodied.backbones.umt5_inputs import prompt_tokens
from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.text import Tokenizer
from paddle_embodied.models.fastwam.config import FastWamConfig
from paddle_embodied.transforms.images import to_signed


@dataclass(frozen=True)
class StopAfterEnd(Transform):
    """Sets moves to zero past an episode's end. Those steps have no loss, but the others attend to them."""

    dims: tuple[int, ...]

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        if sample.action_valid is None:
            return sample
        actions = sample.targets.copy()
        actions[np.ix_(~sample.action_valid, np.array(self.dims))] = 0
        return sample.replace(actions=actions)


@dataclass(frozen=True)
class ForEncoders(Transform):
    """Joins the views, with black for an absent one, and hands them and the prompt to the frozen encoders."""

    tokenizer: Tokenizer
    config: FastWamConfig
    views: Mapping[str, tuple[int, int]]  # camera -> height and width

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        config, frames = self.config, len(next(iter(sample.images.values())))
        views = [
            sample.images[camera] if camera in sample.images else np.zeros((frames, *size, 3), np.uint8)
            for camera, size in self.views.items()
        ]
        rows = [views] if config.mosaic == "row" else [views[:1], views[1:]]
        pixels = to_signed(np.concatenate([np.concatenate(row, axis=2) for row in rows], axis=1))
        tokens = prompt_tokens(
            self.tokenizer, config.prompt(sample.instruction), config.text_tokens, config.clean_prompt
        )
        return sample.replace(images={}).with_extras(latents=Pending("vae", pixels), text=Pending("text", tokens))
