"""Real-time chunking: a new chunk is steered to agree with the part of the old one that is still being played.

The robot plays `delay` more actions of the old chunk while the new one is computed, so the new one must start with
those. Over the rest of the overlap it may move away from the old one. Time runs from noise at 1 to data at 0.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from typing_extensions import Self

from paddle_embodied.core.errors import require
from paddle_embodied.core.settings import setting

Schedule = Literal["linear", "exp", "ones", "zeros"]
_USUAL_MAX_GUIDANCE = 10.0


def guidance_strength(t: float, limit: float) -> float:
    """From Black et al. 2025 (arXiv 2506.07339). It grows without bound towards both ends of time."""
    return limit if t in (0, 1) else min(limit, (t**2 + (1 - t) ** 2) / (t * (1 - t)))


def _between(delay: int, overlap: int) -> np.ndarray:
    """For the steps from `delay` to `overlap`: evenly spaced values strictly inside 0 to 1, rising."""
    return np.linspace(0, 1, overlap - delay + 2)[1:-1]


def guidance_weights(delay: int, overlap: int, horizon: int, schedule: Schedule) -> np.ndarray:
    """How strongly each step is pulled to the old chunk: fully before `delay`, and not at all past `overlap`."""
    falling = 1 - _between(delay, overlap)
    middle = {"linear": falling, "exp": falling * np.expm1(falling) / np.expm1(1), "ones": 1, "zeros": 0}[schedule]
    weights = np.zeros(horizon)
    weights[:delay], weights[delay:overlap] = 1, middle
    return weights


@dataclass(frozen=True)
class Steering:
    """What the sampler does with the old chunks of a batch. Its methods take NumPy arrays or tensors alike."""

    previous: Any  # [samples, horizon, width], in the model's units
    # Each of these three is [samples, horizon, 1].
    given: Any  # 1 where a step starts from the old chunk, and 0 where it starts from noise
    mobility: Any  # multiplies the velocity
    weights: Any  # of the guidance
    clean_steps: tuple[int, ...]  # for each sample, how many first steps the network is told are free of noise
    max_guidance: float = 0.0

    @classmethod
    def free(cls, horizon: int, width: int) -> Self:
        """For one sample with no old chunk. It changes nothing."""
        zeros = np.zeros((1, horizon, 1), np.float32)
        return cls(np.zeros((1, horizon, width), np.float32), zeros, zeros + 1, zeros, (0,))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(
            previous=np.concatenate([part.previous for part in parts]),
            given=np.concatenate([part.given for part in parts]),
            mobility=np.concatenate([part.mobility for part in parts]),
            weights=np.concatenate([part.weights for part in parts]),
            clean_steps=tuple(steps for part in parts for steps in part.clean_steps),
            max_guidance=max(part.max_guidance for part in parts),
        )

    @property
    def fixed_steps(self) -> int:
        """How many of the first sample's steps are taken from the old chunk and never move."""
        return int((self.given[0] * (self.mobility[0] == 0)).sum())

    def start(self, noise: Any) -> Any:
        return noise * (1 - self.given) + self.previous * self.given

    def steered(self, velocity: Any, x: Any, t: float) -> Any:
        """As in LeRobot, the guidance takes the network's Jacobian for the identity, so it needs no backward pass."""
        error = self.previous - (x - t * velocity)  # of the present estimate of the clean chunk
        return velocity * self.mobility - guidance_strength(t, self.max_guidance) * self.weights * error


def _by_step(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).reshape(1, -1, 1)


@dataclass(frozen=True)
class Chunking:
    """The `model.rtc` settings. Guidance needs no training, and suits any flow policy."""

    overlap: int | None = setting(None, "Steps of the old chunk that count. Unset: all that are sent.", least=1)
    schedule: Schedule = setting("linear", "With guidance: how its weight falls from the delay to the overlap's end.")
    max_guidance: float | None = setting(
        None, "With guidance: its limit. Unset: 10, or the denoising steps if fewer, as more overshoots.", least=0
    )

    def describe(self) -> dict[str, Any]:
        """For a policy's metadata. `max_delay` is None if any delay is taken."""
        return {"method": "guided", "max_delay": None}

    def steering(self, previous: np.ndarray, sent: int, delay: int, denoising_steps: int) -> Steering:
        """For one sample. `previous` is [horizon, width], of which the first `sent` steps are real."""
        overlap = min(sent, self.overlap or sent)
        free = dataclasses.replace(Steering.free(*previous.shape), previous=previous[None].astype(np.float32))
        return self._steer(free, min(delay, overlap), overlap, denoising_steps)

    def _steer(self, free: Steering, delay: int, overlap: int, denoising_steps: int) -> Steering:
        weights = guidance_weights(delay, overlap, free.previous.shape[1], self.schedule)
        return dataclasses.replace(free, weights=_by_step(weights), max_guidance=self.guidance_limit(denoising_steps))

    def guidance_limit(self, denoising_steps: int) -> float:
        return min(_USUAL_MAX_GUIDANCE, denoising_steps) if self.max_guidance is None else self.max_guidance


@dataclass(frozen=True)
class TrainedChunking(Chunking):
    """For a network that takes a time for each action, and so can learn to continue given ones (arXiv 2512.05964)."""

    max_delay: int = setting(0, "In training, up to this many first actions are given instead of learnt.", least=0)
    method: Literal["auto", "guided", "trained"] = setting("auto", "`auto` is `trained` if max_delay is above 0.")

    def __post_init__(self) -> None:
        require(self.max_delay or self.method != "trained", "model.rtc.method=trained needs model.rtc.max_delay.")

    @property
    def _is_trained(self) -> bool:
        return self.max_delay > 0 and self.method != "guided"

    def describe(self) -> dict[str, Any]:
        return {"method": "trained", "max_delay": self.max_delay} if self._is_trained else super().describe()

    def _steer(self, free: Steering, delay: int, overlap: int, denoising_steps: int) -> Steering:
        if not self._is_trained:
            return super()._steer(free, delay, overlap, denoising_steps)
        require(
            delay <= self.max_delay,
            f"The delay is {delay} steps, and the policy was trained for at most {self.max_delay}. Make the calls "
            "faster, or serve it with model.rtc.method=guided.",
        )
        given = _by_step(np.arange(free.previous.shape[1]) < delay)
        return dataclasses.replace(free, given=given, mobility=1 - given, clean_steps=(delay,))


@dataclass(frozen=True)
class RampedChunking(Chunking):
    """GR00T's own form: the overlap starts from the old chunk, and its later steps move more and more freely."""

    method: Literal["ramped", "guided"] = setting("ramped", "GR00T's own form, or guidance.")
    ramp_rate: float = setting(6.0, "With `ramped`: how fast the steps after the delay come free.", least=1e-3)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"method": self.method}

    def _steer(self, free: Steering, delay: int, overlap: int, denoising_steps: int) -> Steering:
        if self.method == "guided":
            return super()._steer(free, delay, overlap, denoising_steps)
        steps = np.arange(free.previous.shape[1])
        mobility = (steps >= delay).astype(float)
        mobility[delay:overlap] = np.expm1(-self.ramp_rate * _between(delay, overlap)) / np.expm1(-self.ramp_rate)
        return dataclasses.replace(free, given=_by_step(steps < overlap), mobility=_by_step(mobility))
