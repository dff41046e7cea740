"""Runs Meta-World's scripted experts, to make data to learn from."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import seeded
from paddle_embodied.evaluation.benchmark import Observation, Status
from paddle_embodied.evaluation.benchmarks.metaworld import Adapter

_TRIES = 4  # layouts for each demonstration wanted


class Demonstration(NamedTuple):
    observations: list[Observation]
    actions: np.ndarray


def demonstrate(world: Adapter, tasks: Sequence[str], count: int, seed: int, noise: float) -> Iterator[Demonstration]:
    """Successful episodes only. Noise disturbs what is executed but not the label, so the data shows how to recover."""
    for task in tasks:
        kept = 0
        for episode in range(_TRIES * count):
            if kept < count and (demonstration := _attempt(world, task, episode, seed, noise)):
                kept += 1
                yield demonstration
        require(kept == count, f"The expert solved {task} only {kept} times in {_TRIES * count}. Lower --noise.")


def _attempt(world: Adapter, task: str, episode: int, seed: int, noise: float) -> Demonstration | None:
    world.start(task, episode, seed)
    rng, observations, status = seeded(seed, task, episode), [], Status.RUNNING
    actions: list[np.ndarray] = []
    while status == Status.RUNNING and len(actions) < (world.options.max_steps or world.step_limit(task)):
        observations.append(world.observe())
        actions.append(world.expert_action())
        status = world.step(actions[-1] + rng.normal(0, noise, world.action_dim))
    return Demonstration(observations, np.stack(actions)) if status == Status.SUCCESS else None
