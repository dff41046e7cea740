"""DDPM and DDIM, with the conventions of diffusers. Level 0 has the least noise. It imports no Paddle."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import setting


class Step(NamedTuple):
    """The next x is these shares of the estimate of clean actions, x, the network's output and fresh noise."""

    level: int
    clean_from: tuple[float, float]  # the estimate, as shares of x and of the output
    clean: float
    x: float
    output: float = 0.0
    fresh: float = 0.0


@dataclass(frozen=True)
class NoiseSchedule:
    levels: int = setting(100, "Levels of noise in training.", least=1)
    betas: Literal["cosine", "linear", "scaled_linear"] = setting("cosine", "How fast the noise grows.")
    beta_range: tuple[float, float] = setting((1e-4, 0.02), "The first and last beta of the two linear schedules.")
    predicts: Literal["noise", "actions", "velocity"] = setting("noise", "What the network learns to give.")
    sampler: Literal["ddpm", "ddim"] = setting("ddpm", "`ddim` adds no noise on the way, and suits fewer steps.")
    spacing: Literal["leading", "trailing"] = setting(
        "leading", "Sampling visits level 0, or else the last level, which matters when steps are few."
    )
    temperature: float = setting(1.0, "Scales the noise in sampling. 0 gives the same chunk each time.", least=0)
    clip: float | None = setting(1.0, "Sampling keeps its estimates of the scaled actions within this.", least=1e-6)

    def __post_init__(self) -> None:
        require(all(0 < beta < 1 for beta in self.beta_range), "model.noise.beta_range must lie between 0 and 1.")

    @functools.cached_property
    def signal(self) -> np.ndarray:
        """At each level, the share of the variance that is the actions'."""
        if self.betas == "cosine":
            left = np.cos((np.linspace(0, 1, self.levels + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
            betas = np.minimum(1 - left[1:] / left[:-1], 0.999)
        else:
            power = 1 if self.betas == "linear" else 2
            first, last = (beta ** (1 / power) for beta in self.beta_range)
            betas = np.linspace(first, last, self.levels) ** power
        # Rounded where diffusers rounds. The first levels are so near 1 that it shows.
        return np.cumprod(1 - betas.astype(np.float32), dtype=np.float64).astype(np.float32).astype(np.float64)

    def noised(self, actions: np.ndarray, noise: np.ndarray, levels: np.ndarray) -> np.ndarray:
        signal = self.signal[levels, None, None]
        return (np.sqrt(signal) * actions + np.sqrt(1 - signal) * noise).astype(np.float32)

    def wanted(self, actions: np.ndarray, noise: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """What the network should give. The velocity is the mix of `noised`, a quarter of a turn further on."""
        if self.predicts == "velocity":
            return self.noised(noise, -actions, levels)
        return noise if self.predicts == "noise" else actions

    def steps(self, count: int) -> list[Step]:
        """Evenly spaced, from the most noise down."""
        levels = [index * (self.levels // count) for index in reversed(range(count))]
        if self.spacing == "trailing":
            levels = [round(self.levels * index / count) - 1 for index in range(count, 0, -1)]
        signals = itertools.pairwise([*self.signal[levels].tolist(), 1.0])
        return [self._step(level, now, then) for level, (now, then) in zip(levels, signals, strict=True)]

    def _step(self, level: int, now: float, then: float) -> Step:
        if self.predicts == "noise":
            clean_from, noise_from = (now**-0.5, -((1 / now - 1) ** 0.5)), (0.0, 1.0)
        elif self.predicts == "velocity":
            clean_from, noise_from = (now**0.5, -((1 - now) ** 0.5)), ((1 - now) ** 0.5, now**0.5)
        else:
            clean_from, noise_from = (0.0, 1.0), ((1 - now) ** -0.5, -((now / (1 - now)) ** 0.5))
        if self.sampler == "ddim":
            return Step(level, clean_from, then**0.5, *((1 - then) ** 0.5 * share for share in noise_from))
        beta, kept = 1 - now / then, (1 - then) / (1 - now)
        return Step(
            level, clean_from, then**0.5 * beta / (1 - now), (1 - beta) ** 0.5 * kept, 0.0, (kept * beta) ** 0.5
        )


def sample(
    network: Callable[[Any, int], Any], x: Any, steps: Sequence[Step], fresh: Sequence[Any], clip: float | None
) -> Any:
    """From the noise x to actions, as arrays or tensors. `network(x, index)` runs the step of that index."""
    for index, step in enumerate(steps):
        output = network(x, index)
        clean = x * step.clean_from[0] + output * step.clean_from[1]
        x = (clean if clip is None else clean.clip(-clip, clip)) * step.clean + x * step.x
        if step.output:
            x = x + output * step.output
        if step.fresh:
            x = x + fresh[index] * step.fresh
    return x


def level_features(levels: Sequence[int] | np.ndarray, width: int) -> np.ndarray:
    """Sines and then cosines, [levels, width]."""
    angles = np.outer(levels, 10_000.0 ** -np.linspace(0, 1, width // 2))
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1, dtype=np.float32)
