"""Open-loop evaluation of a run on its own held-out episodes, or on another dataset."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddle_embodied.api.datasets import absolute
from paddle_embodied.api.origin import config_of
from paddle_embodied.api.policies import make_runner, open_stored
from paddle_embodied.core.errors import require, unknown
from paddle_embodied.core.layouts import Origin
from paddle_embodied.data.agreement import in_joint_order_of
from paddle_embodied.data.dataset import Dataset
from paddle_embodied.data.mixture import open_datasets
from paddle_embodied.data.records import fingerprint_of, unseen_episodes
from paddle_embodied.evaluation.open_loop import evaluate_open_loop
from paddle_embodied.evaluation.replaying import Trial
from paddle_embodied.evaluation.rollout import PolicyAdapter, Protocol
from paddle_embodied.serving.observations import choose_robot

DEFAULT_EPISODES = 5


def datasets_of(origin: Origin, path: str | None, output: Path) -> tuple[list[Dataset], bool]:
    """The run's own, or only the one at `path`; and whether the run knew them."""
    config = config_of(origin)
    data, training = config.data, config.training
    is_own = not path or absolute(path) in (training.dataset_path, *(entry.path for entry in data.mixture))
    if not is_own:
        data = dataclasses.replace(data, mixture=(), episodes=None, exclude_episodes=(), validation_ids=())
        training = dataclasses.replace(training, dataset_path=path, dataset_format="auto")
    elif path:
        data = dataclasses.replace(data, mixture=tuple(item for item in data.mixture if item.path == absolute(path)))
    require(
        training.dataset_path or data.mixture or training.dataset_format == "dummy",
        f"{origin.name} does not say where its data is. Give --dataset-path.",
    )
    datasets = [dataset for dataset, _ in open_datasets(data, training, origin.robots, is_same_run=is_own)]
    for dataset in datasets:
        dataset.require_actions()
        require(
            not output.resolve().is_relative_to(dataset.path), "--output-dir is inside the dataset. Choose another."
        )
    return datasets, is_own


def _choose(dataset: Dataset, is_own: bool, origin: Origin, asked: Sequence[int]) -> tuple[Sequence[int], str]:
    """The episodes, and what kind they are. Those that the policy has not been trained on come first."""
    records, validated = [*origin.trained_on, *origin.own_episodes], config_of(origin).training.validation_episodes
    unseen = unseen_episodes(dataset, dataset.episode_ids, records)
    if is_own and (noted := {item for record in origin.own_episodes for item in record.validation or ()}):
        unseen = (id for id in unseen if fingerprint_of(dataset.episode(id)) in noted)
    held_out = list(itertools.islice(unseen, validated if is_own else DEFAULT_EPISODES))
    chosen = asked or dataset.config.validation_ids or held_out or dataset.episode_ids[:DEFAULT_EPISODES]
    if list(unseen_episodes(dataset, chosen, records)) != list(chosen):
        return chosen, "training episodes"
    return chosen, "held-out episodes" if is_own and records else "episodes"


def open_loop(
    source: str,
    protocol: Protocol,
    folder: Path,
    dataset_path: str | None,
    episodes: Sequence[int],
    settings: Sequence[str] = (),
    device: str = "auto",
    dtype: str | None = None,
    steps: int | None = None,
) -> list[str]:
    require(
        not (folder / "evaluation.json").exists(),
        f"{folder} holds a closed-loop evaluation. Choose another --output-dir.",
    )
    origin, model = open_stored(source, settings, steps=steps)
    datasets, is_own = datasets_of(origin, dataset_path, folder)
    if is_own and protocol.embodiment:
        known = dict.fromkeys(dataset.embodiment for dataset in datasets)
        if protocol.embodiment not in known:
            raise unknown("embodiment", protocol.embodiment, known)
        datasets = [dataset for dataset in datasets if dataset.embodiment == protocol.embodiment]
    require(
        len(datasets) == 1 or not episodes,
        "--episode-ids are those of one dataset. Pick it from the mixture with --dataset-path or --embodiment.",
    )
    policy, trials = make_runner(origin, model, device=device, dtype=dtype), []
    for dataset in datasets:
        name = dataset.path.name + f" ({dataset.embodiment})" * (len(datasets) > 1)
        trials.append(trial_on(dataset, is_own, policy, origin, protocol, episodes, name))
    return evaluate_open_loop(trials, folder)


def trial_on(
    dataset: Dataset, is_own: bool, policy: Any, origin: Origin, protocol: Protocol, episodes: Sequence[int], name: str
) -> Trial:
    """Without `episodes`, they are chosen."""
    if len(policy.family.robots) > 1:
        protocol = dataclasses.replace(protocol, embodiment=protocol.embodiment or dataset.embodiment)
    if not is_own and config_of(origin).data.match_datasets:  # whatever it calls its robot, its joints must be these
        dataset = in_joint_order_of(
            choose_robot(policy.family.robots, protocol.embodiment or policy.embodiment), dataset
        )
    if is_own and not protocol.cameras:  # as in training, a camera that this dataset lacks is absent
        protocol = dataclasses.replace(protocol, cameras={camera: camera for camera in dataset.cameras})
    chosen, kind = _choose(dataset, is_own, origin, episodes)
    return Trial(PolicyAdapter(policy, protocol), dataset, chosen, name, kind)
