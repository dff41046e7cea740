"""Stores the multipliers of transformers' learning-rate schedules."""

import torch
from common import store
from transformers import get_scheduler

SETTINGS = {"lr_base": 1e-3, "lr_warmup_iters": 5, "train_iters": 30, "min_lr": 1e-4, "lr_end": 2e-4}
SETTINGS |= {"polynomial_power": 2.0, "num_cycles": 3}
OPTIONS = {
    "cosine_with_restarts": {"num_cycles": 3},
    "polynomial": {"lr_end": 2e-4, "power": 2.0},
    "cosine_with_min_lr": {"min_lr": 1e-4},
    "cosine_warmup_with_min_lr": {"min_lr": 1e-4},
    **dict.fromkeys(["linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt"]),
}


def multipliers(style: str) -> list[float]:
    schedule = get_scheduler(style, torch.optim.SGD([torch.zeros(1)], 1e-3), 5, 30, OPTIONS[style])
    return [schedule.lr_lambdas[0](step) for step in range(30)]


if __name__ == "__main__":
    store("schedules", {style: multipliers(style) for style in OPTIONS}, settings=SETTINGS)
