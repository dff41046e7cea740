"""Learning-rate schedules, as one multiplier for all parameter groups."""

import dataclasses
import logging
import math
from collections.abc import Collection
from typing import Any

from paddle_embodied.core.config import TrainingConfig

_FEW_STEPS = 5  # a warm-up this short is kept in any run that is twice as long


def multiplier(config: TrainingConfig, done: int) -> float:
    """For the update that follows `done` finished ones. Past its end, a schedule keeps its last value."""
    style, warmup = config.lr_decay_style, config.lr_warmup_iters
    if style == "constant":
        return 1.0
    if style == "lambda_linear":
        return _lambda_linear(config, done)
    done += style == "cosine_warmup_with_min_lr"
    if done < warmup:
        return done / warmup
    progress = min(1.0, (done - warmup) / max(1, (config.lr_decay_iters or config.train_iters) - warmup))
    match style:
        case "constant_with_warmup":
            return 1.0
        case "inverse_sqrt":
            return math.sqrt(warmup / done) if warmup else math.sqrt(10_000 / (done + 10_000))
        case "linear":
            return 1 - progress
        case "polynomial":
            return _above(config.lr_end, config, (1 - progress) ** config.polynomial_power)
        case "cosine":
            return _cosine(progress)
        case "cosine_with_restarts":
            return _cosine(config.num_cycles * progress % 1) if progress < 1 else 0.0
    return _above(config.min_lr, config, _cosine(progress))


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _above(floor_rate: float, config: TrainingConfig, shape: float) -> float:
    floor = min(1.0, floor_rate / config.lr_base) if config.lr_base else 0.0
    return floor + (1 - floor) * shape


def _lambda_linear(config: TrainingConfig, done: int) -> float:
    warmup, peak = config.lr_warmup_iters, config.lambda_f_max
    if done < warmup:
        return config.lambda_f_start + (peak - config.lambda_f_start) * done / warmup
    progress = min(1.0, (done - warmup) / max(1, config.lambda_cycle_length - warmup))
    return peak + (config.lambda_f_min - peak) * progress


def fitted_schedule(config: TrainingConfig, given: Collection[str], usual_iters: int) -> TrainingConfig:
    """Lengths that the user did not give were written for a run of `usual_iters` steps, and follow this one's."""
    steps, ratio = config.train_iters, config.train_iters / usual_iters

    def shortened(length: int) -> int:
        """It keeps its share of the run, or has a tenth if that is more."""
        return min(length, max(round(length * ratio), steps // 10, min(_FEW_STEPS, steps // 2)))

    fitted: dict[str, Any] = {
        "lr_warmup_iters": shortened(config.lr_warmup_iters),
        "lr_delay": {path: shortened(length) or min(length, 1) for path, length in config.lr_delay.items()},
    }
    if config.lr_decay_style == "lambda_linear":
        fitted["lambda_cycle_length"] = max(steps, round(config.lambda_cycle_length * ratio))
    changes = {key: value for key, value in fitted.items() if key not in given and value != getattr(config, key)}
    if changes:
        listed = ", ".join(f"{key}={value}" for key, value in changes.items())
        logging.getLogger(__name__).info(f"The schedule is fitted to {steps:,} steps: {listed}.")
    return dataclasses.replace(config, **changes)
