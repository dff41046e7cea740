"""Runs Meta-World's scripted experts, to make data to learn from."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import seeded
from paddle_embodied.evaluation.benchmark import Observation, Status
from paddle_embodied.evaluation.benchmarks.metaworld import INSTRUCTIONS, Adapter

_TRIES = 4  # layouts for each demonstration wanted
_REFUSAL_STEPS = 14
_LONGEST_APPROACH = 30  # steps that the expert takes, unrecorded, before a refusal
_RETREAT_GAIN = 10.0  # action for each metre from the starting place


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


def impossible_instructions(task: str, tasks: Sequence[str]) -> list[str]:
    """Those of the other tasks that name an object which this task's scene lacks. Only the quick start's are known."""
    objects = {name: name.partition("-")[0] for name in (task, *tasks) if name in INSTRUCTIONS}
    return [INSTRUCTIONS[name] for name, thing in objects.items() if thing != objects.get(task, thing)]


def refuse(world: Adapter, tasks: Sequence[str], count: int, seed: int, noise: float) -> Iterator[Demonstration]:
    """Asked for what the scene lacks, the hand goes back to where it started and waits.

    Without these, a scene that has one task gives it away, and a policy learns to ignore the words there.
    """
    for task in tasks:
        prompts = impossible_instructions(task, tasks)
        for episode in range(count if prompts else 0):
            world.start(task, episode, seed)
            rng, home = seeded(seed, task, episode, "refusal"), world.observe().state[:3]
            for _ in range(int(_LONGEST_APPROACH * rng.random() ** 2)):
                world.step(world.expert_action())
            observations, actions = [], []
            for _ in range(_REFUSAL_STEPS):
                observations.append(world.observe()._replace(prompt=prompts[episode % len(prompts)]))
                actions.append(np.append(np.clip(_RETREAT_GAIN * (home - observations[-1].state[:3]), -1, 1), 0))
                world.step(actions[-1] + rng.normal(0, noise, world.action_dim))
            yield Demonstration(observations, np.stack(actions).astype(np.float32))
