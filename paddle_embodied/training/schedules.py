"""Learning-rate schedules, as one multiplier for all parameter groups."""

import math

from paddle_embodied.core.config import TrainingConfig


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
