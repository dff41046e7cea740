"""Records scripted demonstrations as a dataset."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from paddle_embodied.core.errors import require
from paddle_embodied.data.writer import DatasetWriter
from paddle_embodied.evaluation.benchmarks.metaworld import CAMERA, Adapter, MetaWorldOptions
from paddle_embodied.evaluation.catalog import choose_tasks
from paddle_embodied.evaluation.demonstrations import demonstrate, impossible_instructions, refuse


def record(
    out: Path, tasks: Sequence[str], episodes: int, refusals: int, seed: int, noise: float, options: MetaWorldOptions
) -> None:
    world = Adapter(options)
    chosen = choose_tasks(world, tasks)
    refusing = sum(bool(impossible_instructions(task, chosen)) for task in chosen)
    require(refusing or not refusals, "--refusals needs two of the quick start's tasks that have different objects.")
    demonstrations = itertools.chain(
        demonstrate(world, chosen, episodes, seed, noise), refuse(world, chosen, refusals, seed, noise)
    )
    total = len(chosen) * episodes + refusing * refusals
    try:
        with DatasetWriter(out, world.fps, "sawyer", quality=20, keyframes=32) as writer:
            for observations, actions in tqdm(demonstrations, total=total, disable=None):
                columns = {"observation.state": np.stack([item.state for item in observations]), "action": actions}
                frames = np.stack([item.images[CAMERA] for item in observations])
                writer.add_episode(observations[0].prompt, columns, {CAMERA: frames})
    finally:
        world.close()
