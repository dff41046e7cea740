"""The batches of Diffusion Policy, and its crop."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.models._visuomotor.config import Size


@dataclass(frozen=True)
class Observations:
    views: tuple[Any, ...]  # for each camera, [samples * steps, height, width, 3]
    state: Any  # [samples, steps, width], or None
    environment: Any  # likewise
    noise: Any  # [samples, horizon, action width]
    fresh_noise: Any = None  # what DDPM adds while it samples, [denoising steps, samples, horizon, action width]


@dataclass(frozen=True)
class Targets:
    """Each has a row for every sample, and then again for each further draw of noise."""

    noisy: Any  # the actions, mixed with the noise
    level_features: Any  # [samples, time width]
    wanted: Any  # see `NoiseSchedule.wanted`
    weights: Any  # [samples, horizon, 1]


@dataclass(frozen=True)
class Cut(Transform):
    """Keeps `size` of each camera's frames: at a random place if it may, else the centre."""

    size: Size
    is_random: bool

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        def cut(frames: np.ndarray) -> np.ndarray:
            spare = np.subtract(frames.shape[1:3], self.size)
            top, left = rng.integers(spare + 1) if rng and self.is_random else np.rint(spare / 2).astype(int)
            return frames[:, top : top + self.size[0], left : left + self.size[1]]

        return sample.replace(images={camera: cut(frames) for camera, frames in sample.images.items()})


def keypoint_grid(rows: int, columns: int) -> np.ndarray:
    """Each cell's place from -1 to 1, across and then down."""
    places = np.meshgrid(np.linspace(-1, 1, columns), np.linspace(-1, 1, rows))
    return np.stack(places, axis=-1, dtype=np.float32).reshape(-1, 2)
