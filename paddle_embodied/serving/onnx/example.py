"""The observation that an export stores with its actions, by which each runtime is checked before it moves an arm."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.trees import named_leaves
from paddle_embodied.serving.runner import PolicyRunner

# Of the scaled actions, whose usual range is -1 to 1. Processors round differently, and so do OpenCV's versions.
TOLERANCES = {"float32": 2e-3, "float16": 3e-2}
_CAMERA, _NOISE = "images/", "noise/"
_TEXTS = ("prompt", "embodiment")


def deviation(found: Any, wanted: Any) -> float:
    """The largest difference, as a share of the largest value if that is above 1. NaN stays NaN."""
    if np.shape(found) != np.shape(wanted):
        return np.inf
    return float(np.abs(np.subtract(found, wanted)).max() / max(1, np.abs(wanted).max()))


def make_example(runner: PolicyRunner, observation: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """It keeps the noise too, since NumPy's generators may change between versions."""
    session = runner.session()
    request = session.prepare(observation)
    batch = runner.family.episodes.collate([request.sample], [request.draw])
    leaves = named_leaves(batch).items()
    noises = {name: leaf for name, leaf in leaves if name.endswith("noise") and "." not in name and leaf is not None}
    (scaled,) = session.predict([request])
    return {
        **{_CAMERA + camera: frames for camera, frames in observation["images"].items()},
        **{_NOISE + name: noise for name, noise in noises.items()},
        **{key: np.array(observation[key]) for key in ("state", "step", *_TEXTS)},
        "scaled_actions": scaled,
        "actions": session.finish(request, scaled)["actions"],
    }


def check_example(runner: PolicyRunner, example: Mapping[str, np.ndarray], dtype: str, where: Path, by: str) -> None:
    def under(prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): values for name, values in example.items() if name.startswith(prefix)}

    observation = {"images": under(_CAMERA), "state": example["state"]}
    request = runner.prepare(observation | {key: example[key].item() for key in ("step", *_TEXTS)})
    (scaled,) = runner.predict([request], under(_NOISE))
    error = deviation(scaled, example["scaled_actions"])
    require(
        error <= TOLERANCES[dtype],
        f"On {by}, the actions for the observation stored in {where} are off by {error:.2g}, and {TOLERANCES[dtype]:g} "
        "is allowed. Copy the folder again, or try another --device or version of ONNX Runtime.",
    )
    require(
        deviation(runner.finish(request, example["scaled_actions"])["actions"], example["actions"]) <= 1e-5,
        f"The statistics or the robot's settings in {where} are not those that were exported. Export it again.",
    )
