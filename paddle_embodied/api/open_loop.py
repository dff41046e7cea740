"""Open-loop evaluation of a run on its own held-out episodes, or on another dataset."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from paddle_embodied.api.datasets import absolute
from paddle_embodied.api.policies import load_policy, open_saved
from paddle_embodied.core.errors import require
from paddle_embodied.data.mixture import held_out_episodes, open_datasets
from paddle_embodied.evaluation.open_loop import evaluate_open_loop
from paddle_embodied.evaluation.rollout import Pilot, Protocol

DEFAULT_EPISODES = 5


def open_loop(
    source: str, protocol: Protocol, folder: Path, dataset_path: str | None, episodes: Sequence[int]
) -> list[str]:
    require(
        not (folder / "evaluation.json").exists(),
        f"{folder} holds a closed-loop evaluation. Choose another --output-dir.",
    )
    config = open_saved(source).config
    data, training = config.data, config.training
    is_other_data = dataset_path and absolute(dataset_path) != training.dataset_path
    if is_other_data:
        data = dataclasses.replace(data, mixture=(), episodes=None, exclude_episodes=())
        training = dataclasses.replace(
            training, dataset_path=dataset_path, dataset_format="auto", validation_episodes=0
        )
    datasets = [dataset for dataset, _ in open_datasets(data, training)]
    dataset = next((item for item in datasets if item.embodiment == protocol.embodiment), datasets[0])
    dataset.require_actions()
    require(not folder.resolve().is_relative_to(dataset.path), "--output-dir is inside the dataset. Choose another.")
    held_out = held_out_episodes(dataset, training.validation_episodes)
    chosen = episodes or held_out or dataset.episode_ids[:DEFAULT_EPISODES]
    is_unseen = set(chosen) <= set(held_out)
    note = "episodes" if is_other_data else "held-out episodes" if is_unseen else "training episodes"
    note += f" of {dataset.path.name}"
    policy = load_policy(source)
    if len(policy.family.robots) > 1:
        protocol = dataclasses.replace(protocol, embodiment=protocol.embodiment or dataset.embodiment)
    return evaluate_open_loop(Pilot(policy, protocol), dataset, chosen, folder, note)
