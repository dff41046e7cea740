"""Converts between LeRobot's normaliser and our scaling, so that both give the same numbers."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.files import read_json
from paddle_embodied.core.sample import Robot
from paddle_embodied.layouts.keys import Fields
from paddle_embodied.layouts.lerobot.steps import NORMALIZE, UNNORMALIZE, Step, StoredStep
from paddle_embodied.robots.scaling import READS, Normalizer, Scale, Scaling
from paddle_embodied.robots.statistics import Summaries, Summary

STATE, ENVIRONMENT, ACTION = "observation.state", "observation.environment_state", "action"
EPSILON = 1e-8
FEATURES = {"state": (STATE, "STATE"), "action": (ACTION, "ACTION")}  # our name -> LeRobot's key and feature type
_SCALINGS: dict[str, Scaling] = {"MEAN_STD": "mean_std", "MIN_MAX": "min_max", "QUANTILES": "q99", "QUANTILE10": "q99"}
_MODES = {"mean_std": "MEAN_STD", "min_max": "MIN_MAX", "scale": "MIN_MAX", "q99": "QUANTILES", "identity": "IDENTITY"}
_READS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
# We give a model 0 for a state dimension that never moved in training. LeRobot has no such rule, but this centre and
# spread take any real value to 1e-7. That is just above 0, and so in the same bin of a prompt, after float32 rounding.
_VANISHING = Scale(np.array(-(2.0**21)), np.array(2.0**44))


@dataclass(frozen=True)
class StoredScaling:
    """How LeRobot scales one feature."""

    mode: str = "IDENTITY"
    statistics: Mapping[str, Any] | None = None  # mean, std and so on. None if the folder has none for it
    epsilon: float = EPSILON

    @property
    def lacks_statistics(self) -> bool:
        return self.mode != "IDENTITY" and not self.statistics

    def summary(self, scaling: Scaling, width: int, what: str) -> Summary:
        """Under our `scaling`, it computes what LeRobot does. LeRobot may have another mode for each feature."""
        # LeRobot widens an empty range by epsilon. The nearest power of two adds without rounding, so that the one
        # value of such a column comes to exactly -1, as it does there.
        step = 2.0 ** round(math.log2(self.epsilon or EPSILON))
        normalizer = Normalizer(self.epsilon, ends_of_empty=lambda low, _: (low, low + step))
        stored, reads = self.statistics or {}, _READS.get(self.mode, ())
        summary = Summary.published(stored, normalizer, what, reads) if stored else Summary.unknown(width)
        require(summary.mean.shape == (width,), f"{what} must have {width} numbers each, not {summary.width}.")
        learnt = Scale.identity(width)
        if reads:
            mode = _SCALINGS[self.mode]
            pair = {ours: stored[theirs] for ours, theirs in zip(READS[mode], reads, strict=True)}
            learnt = Summary.published(pair, normalizer, what).scales[mode]
        return (
            summary
            if scaling == "identity"
            else dataclasses.replace(summary, scales={**summary.scales, scaling: learnt})
        )


def stored_scalings(
    step: StoredStep | None, modes: Mapping[str, str], more: Mapping[str, str]
) -> dict[str, StoredScaling]:
    """From a normaliser or unnormaliser. Without the step, the config's `modes` hold.

    They are of "state" and "action", and of `more` features, given with their types.
    """
    tensors, epsilon = {}, EPSILON
    if step is not None:
        tensors, epsilon = step.state(), float(step.config.take_as("eps", numbers.Real, EPSILON))
        modes = step.config.take_as("norm_map", dict, {})
        _check_keys(step.config, [STATE, *more])
    scalings = {}
    for kind, (key, feature_type) in (FEATURES | {key: (key, kind) for key, kind in more.items()}).items():
        mode = str(modes.get(feature_type, "IDENTITY"))
        require(mode == "IDENTITY" or mode in _READS, f"LeRobot's normalisation mode {mode} is not supported.")
        own = {name.rpartition(".")[2]: value for name, value in tensors.items() if name.rpartition(".")[0] == key}
        scalings[kind] = StoredScaling(mode, own or None, epsilon)
    has_image_statistics = not more and any(name.startswith("observation.image") for name in tensors)
    if step is not None and modes.get("VISUAL", "IDENTITY") != "IDENTITY" and has_image_statistics:
        raise step.config.refusal("norm_map", modes, "images cannot be scaled by a dataset's statistics")
    return scalings


def _check_keys(config: Fields, needed: Sequence[str]) -> None:
    config.ignore("features")  # the same as the policy's
    keys = config.take("normalize_observation_keys", None)
    if keys is not None and any(key not in keys for key in needed):
        raise config.refusal("normalize_observation_keys", keys, f"it must include {', '.join(needed)}")


def our_scaling(scalings: Mapping[str, StoredScaling]) -> Scaling:
    modes = [
        scalings[kind].mode for kind in ("action", "state") if kind in scalings and scalings[kind].mode != "IDENTITY"
    ]
    return _SCALINGS[modes[0]] if modes else "identity"


def from_stats_file(path: str, scalings: Mapping[str, StoredScaling]) -> dict[str, StoredScaling]:
    """With the statistics of a dataset's meta/stats.json. Not those of images, for which LeRobot takes ImageNet's."""
    stored = Fields(read_json(Path(path).expanduser()), path)
    keys = {"state": STATE, "action": ACTION, ENVIRONMENT: ENVIRONMENT}
    return {
        kind: dataclasses.replace(own, statistics=stored.take_as(keys[kind], dict)) if kind in keys else own
        for kind, own in scalings.items()
    }


def to_summaries(scalings: Mapping[str, StoredScaling], scaling: Scaling, robot: Robot, where: str) -> Summaries:
    return {
        kind: own.summary(scaling, robot.width(kind), f"The {kind} statistics of {where}")
        for kind, own in scalings.items()
        if robot.width(kind)
    }


def normalization_mapping(
    scaling: Scaling, features: Collection[str] = (), scales_pixels: bool = False
) -> dict[str, str]:
    types = ["STATE", "ACTION", *["ENV"] * (ENVIRONMENT in features)]
    return {"VISUAL": "MEAN_STD" if scales_pixels else "IDENTITY"} | dict.fromkeys(types, _MODES[scaling])


def _rounded_range(centre: np.ndarray, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends in float32, such that LeRobot scales the centre to 0 or just above.

    A state that rarely moves rests on its centre, and 0 is the edge of a bin in a prompt.
    """
    low, high, resting = (values.astype(np.float32) for values in (centre - spread, centre + spread, centre))
    step = np.spacing(np.maximum(np.abs(low), np.abs(high)))
    while (is_below := 2 * (resting - low) < high - low).any():
        high = np.where(is_below, high - step, high)
    return low, high


def exported_statistics(summary: Summary, scaling: Scaling, kind: str) -> dict[str, np.ndarray]:
    """The statistics with which LeRobot scales the "state" or the "action" as we do."""
    lists = {name: values for name, values in summary.by_name.items() if np.isfinite(values).all()}
    scale = summary.scale(scaling)
    if kind == "state":
        scale = scale.replacing(scale.spread == 0, _VANISHING)
    if scaling == "mean_std":
        lists |= {"mean": scale.centre, "std": scale.spread - EPSILON * (scale.spread != 0)}  # LeRobot adds it again
    elif scaling != "identity":
        lists |= dict(zip(_READS[_MODES[scaling]], _rounded_range(scale.centre, scale.spread), strict=True))
    return {name: values.astype(np.float32) for name, values in lists.items()}


def normalizer_steps(
    features: Mapping[str, Any], summaries: Summaries, scaling: Scaling, pixels: Mapping[str, Scale]
) -> dict[str, Step]:
    """`features` are the policy's input and output features together. `pixels` has the cameras that are scaled."""
    lists = {
        key: exported_statistics(summaries[kind], scaling, kind)
        for kind, (key, _) in FEATURES.items()
        if key in features
    }
    if ENVIRONMENT in features:  # it is the last columns of our state
        (width,), whole = features[STATE]["shape"], lists[STATE]
        lists[STATE] = {name: values[:width] for name, values in whole.items()}
        lists[ENVIRONMENT] = {name: values[width:] for name, values in whole.items()}
    for key, scale in pixels.items():
        figures = np.array([scale.centre, scale.spread - EPSILON], np.float32)
        lists[key] = dict(zip(("mean", "std"), figures[..., None, None], strict=True))
    state = {f"{key}.{name}": values for key, own in lists.items() for name, values in own.items()}
    modes = normalization_mapping(scaling, features, bool(pixels))
    config = {"eps": EPSILON, "features": dict(features), "norm_map": modes}
    return {NORMALIZE: Step(config, state), UNNORMALIZE: Step(config | {"features": {ACTION: features[ACTION]}}, state)}
