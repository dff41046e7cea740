"""Records scripted demonstrations as a dataset."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from paddle_embodied.data.writer import DatasetWriter
from paddle_embodied.evaluation.benchmarks.metaworld import CAMERA, Adapter, MetaWorldOptions
from paddle_embodied.evaluation.catalog import choose_tasks
from paddle_embodied.evaluation.demonstrations import demonstrate


def record(out: Path, tasks: Sequence[str], episodes: int, seed: int, noise: float, options: MetaWorldOptions) -> None:
    world = Adapter(options)
    chosen = choose_tasks(world, tasks)
    demonstrations = demonstrate(world, chosen, episodes, seed, noise)
    try:
        with DatasetWriter(out, world.fps, "sawyer", quality=18, keyframes=32) as writer:
            for observations, actions in tqdm(demonstrations, total=len(chosen) * episodes, disable=None):
                columns = {"observation.state": np.stack([item.state for item in observations]), "action": actions}
                frames = np.stack([item.images[CAMERA] for item in observations])
                writer.add_episode(observations[0].prompt, columns, {CAMERA: frames})
    finally:
        world.close()
