"""Flow matching: a noise level σ runs from data at 0 to pure noise at 1. No Paddle.

The functions on samples take NumPy arrays or tensors alike.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from paddle_embodied.core.advantage import Guidance
from paddle_embodied.core.chunking import Steering

TRAIN_STEPS = 1000  # a network's time is this many times σ


def shifted(level: Any, shift: float) -> Any:
    """Bends levels in [0, 1] towards noise for a shift above 1, and towards data for one below."""
    return shift * level / (1 + (shift - 1) * level)


def schedule(steps: int, shift: float) -> np.ndarray:
    """The `steps + 1` levels that a sampler passes through, from 1 to 0."""
    return shifted(1 - np.arange(steps + 1) / steps, shift)


def table(shift: float) -> np.ndarray:
    """The 1000 levels that discrete training draws from. Index 0 is pure noise."""
    return schedule(TRAIN_STEPS, shift)[:-1]


def _bell(sigma: Any) -> np.ndarray:
    return np.exp(-2 * (np.asarray(sigma, np.float64) - 0.5) ** 2)


@functools.cache
def _bell_range(shift: float) -> tuple[float, float]:
    heights = _bell(table(shift))
    return heights.min(), (heights - heights.min()).mean()


def bell_weight(sigma: Any, shift: float) -> np.ndarray:
    """A loss weight that peaks at σ = 0.5, is 0 at pure noise and averages 1 over the shift's table."""
    lowest, mean = _bell_range(shift)
    return ((_bell(sigma) - lowest) / mean).astype(np.float32)


def noised(data: Any, noise: Any, sigma: Any) -> Any:
    """The point at level σ. The velocity that a network learns there is `noise - data`."""
    # One level for each sample would otherwise be spread along the last axis whenever the two sizes happen to agree.
    if getattr(sigma, "ndim", 0) == 1 and data.ndim > 1:
        raise ValueError(f"Give the levels as many axes as the data, as in [samples, 1, 1], not {list(sigma.shape)}.")
    return data + (noise - data) * sigma


def euler_steps(velocity: Callable[[Any, float], Any], noise: Any, levels: Sequence[float]) -> Iterator[Any]:
    """Follows `velocity(x, σ)` through the levels, and yields the point that each step reaches."""
    x = noise
    for sigma, following in itertools.pairwise(levels):
        x = x + velocity(x, sigma) * (following - sigma)
        yield x


def euler(velocity: Callable[[Any, float], Any], noise: Any, levels: Sequence[float]) -> Any:
    """The point at the last level."""
    x = noise
    for reached in euler_steps(velocity, noise, levels):
        x = reached
    return x


def sample(network: Any, batch: Any, steering: Steering | None = None, guidance: Guidance | None = None) -> Any:
    """The actions of a network that has the `observe`, `velocity` and `times` of a `FlowPolicy`."""
    contexts = [network.observe(item) for item in ([batch] if guidance is None else [batch, guidance.unlabelled])]

    def velocity(x: Any, t: float) -> Any:
        found = network.velocity(x, t, contexts[0])
        if guidance is not None:
            unlabelled = network.velocity(x, t, contexts[1]).astype("float32")
            found = unlabelled + guidance.strength * (found.astype("float32") - unlabelled)
        return found if steering is None else steering.steered(found.astype("float32"), x, t)

    return euler(velocity, batch.noise if steering is None else steering.start(batch.noise), network.times())
