"""ACT and Diffusion Policy, as their tests and tools/references/visuomotor.py both see them.

A ResNet is too large to store, so a stored folder has no weights. Those follow from their names.
"""

from pathlib import Path

import numpy as np

from unittests.named_values import normal, pixels, random_weight

PUBLISHED = Path(__file__).parents[1] / "published"
TOP, HAND = "observation.images.top", "observation.images.hand"
STATE, ENVIRONMENT = "observation.state", "observation.environment_state"
STEPS, SAMPLES = 7, 2  # of an episode that a policy acts in, and of a training batch
LEVELS = (3, 17)  # of those samples' noise


def weight_named(name, shape):
    is_gain = name.endswith("running_var") or (name.endswith("weight") and len(shape) == 1)
    return random_weight(name, tuple(shape), float(is_gain))


def thinned(gradient):
    """What is stored of a gradient: its largest size, its root mean square, and a few cells from all over it."""
    flat = np.ravel(gradient).astype(np.float64)
    cells = flat[np.linspace(0, len(flat) - 1, min(len(flat), 30)).astype(int)]
    return np.float32([np.abs(flat).max(), np.sqrt(np.square(flat).mean()), *cells])


def features_of(name, shapes, *leading):
    """LeRobot's input features, given their shapes there. Frames are uint8 [..., height, width, 3]."""
    return {
        key: pixels(f"{name}/{key}", *leading, *shape[1:], 3)
        if len(shape) == 3
        else normal(f"{name}/{key}", *leading, *shape)
        for key, shape in shapes.items()
    }


def targets_of(name, horizon, width):
    """Actions, and whether each is real. The second sample's episode ends early."""
    return normal(f"{name}/action", SAMPLES, horizon, width), np.arange(horizon) < [[horizon], [horizon - 2]]


def noise_of(step, draw, *shape):
    """What stands for a draw of noise in the call at this step."""
    return normal(f"noise/{step}/{draw}", *shape)
