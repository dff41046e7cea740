"""Open-loop evaluation of a run on its own held-out episodes, or on another dataset."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from paddle_embodied.api.datasets import absolute
from paddle_embodied.api.origin import config_of
from paddle_embodied.api.policies import make_runner, open_stored
from paddle_embodied.core.errors import require, unknown
from paddle_embodied.core.layouts import Origin
from paddle_embodied.data.agreement import in_joint_order_of
from paddle_embodied.data.dataset import Dataset
from paddle_embodied.data.mixture import open_datasets
from paddle_embodied.data.records import fingerprint_of, unseen_episodes
from paddle_embodied.evaluation.open_loop import Comparison, evaluate_open_loop
from paddle_embodied.evaluation.rollout import PolicyAdapter, Protocol
from paddle_embodied.serving.observations import choose_robot

DEFAULT_EPISODES = 5


def _datasets(origin: Origin, path: str | None) -> tuple[list[Dataset], bool]:
    """The run's own, or only the one at `path`; and whether the run knew them."""
    config = config_of(origin)
    data, training = config.data, config.training
    is_own = not path or absolute(path) in (training.dataset_path, *(entry.path for entry in data.mixture))
    if not is_own:
        data = dataclasses.replace(data, mixture=(), episodes=None, exclude_episodes=(), validation_ids=())
        training = dataclasses.replace(training, dataset_path=path, dataset_format="auto")
    elif path:
        data = dataclasses.replace(data, mixture=tuple(item for item in data.mixture if item.path == absolute(path)))
    opened = open_datasets(data, training, origin.robots, is_same_run=is_own)
    return [dataset for dataset, _ in opened], is_own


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
    require(dataset_path or origin.sections, f"{source} does not say where its data is. Give --dataset-path.")
    datasets, is_own = _datasets(origin, dataset_path)
    for dataset in datasets:
        dataset.require_actions()
        require(
            not folder.resolve().is_relative_to(dataset.path), "--output-dir is inside the dataset. Choose another."
        )
    if is_own and protocol.embodiment:
        known = dict.fromkeys(dataset.embodiment for dataset in datasets)
        if protocol.embodiment not in known:
            raise unknown("embodiment", protocol.embodiment, known)
        datasets = [dataset for dataset in datasets if dataset.embodiment == protocol.embodiment]
    require(
        len(datasets) == 1 or not episodes,
        "--episode-ids are those of one dataset. Pick it from the mixture with --dataset-path or --embodiment.",
    )
    policy, comparisons = make_runner(origin, model, device=device, dtype=dtype), []
    for dataset in datasets:
        own = protocol
        if len(policy.family.robots) > 1:
            own = dataclasses.replace(own, embodiment=own.embodiment or dataset.embodiment)
        if (
            not is_own and config_of(origin).data.match_datasets
        ):  # whatever it calls its robot, its joints must be these
            robot = choose_robot(policy.family.robots, own.embodiment or policy.embodiment)
            dataset = in_joint_order_of(robot, dataset)
        if is_own and not own.cameras:  # as in training, a camera that this dataset lacks is absent
            own = dataclasses.replace(own, cameras={camera: camera for camera in dataset.cameras})
        chosen, kind = _choose(dataset, is_own, origin, episodes)
        name = dataset.path.name + f" ({dataset.embodiment})" * (len(datasets) > 1)
        comparisons.append(Comparison(PolicyAdapter(policy, own), dataset, chosen, name, kind))
    return evaluate_open_loop(comparisons, folder)
