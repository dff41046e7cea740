"""From a run's settings to its datasets."""

import dataclasses
from collections.abc import Sequence

from paddle_embodied.core.config import DataConfig, MixedDataset, ReaderConfig, TrainingConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.processors import CONVERSATIONS
from paddle_embodied.core.sample import Robot
from paddle_embodied.data import agreement
from paddle_embodied.data.dataset import Dataset
from paddle_embodied.data.dummy import DummyReader
from paddle_embodied.data.opening import format_name, open_dataset
from paddle_embodied.data.scan import DatasetScan
from paddle_embodied.data.windows import Part


def conversation_entries(data: DataConfig) -> list[MixedDataset]:
    return [entry for entry in data.mixture if format_name(entry.format) == CONVERSATIONS]


def episode_entries(data: DataConfig) -> list[MixedDataset]:
    return [entry for entry in data.mixture if format_name(entry.format) != CONVERSATIONS]


def readings_of(data: DataConfig) -> list[ReaderConfig]:
    """How each robot dataset is read."""
    return [entry.inheriting(data) for entry in episode_entries(data)] or [data]


def open_datasets(
    data: DataConfig, training: TrainingConfig, known: Sequence[Robot] = (), is_same_run: bool = False
) -> list[tuple[Dataset, float | None]]:
    """Each dataset with its weight. `known` are the robots of a checkpoint, which the datasets are read to match."""
    if format_name(training.dataset_format) == "dummy":
        require(not training.dataset_path and not data.mixture, "--dataset-format dummy takes no dataset path.")
        return [(Dataset(DummyReader(data.dummy, training.num_samples), data), None)]
    require(
        bool(training.dataset_path) != bool(data.mixture),
        "Give the data one way: --dataset-path, data.mixture, or --dataset-format dummy.",
    )
    is_weighed = {entry.weight is not None for entry in data.mixture}
    require(len(is_weighed) < 2, "Give every entry of data.mixture a weight, or none.")
    entries = episode_entries(data)
    require(entries or not data.mixture, "data.mixture needs a robot dataset. For conversations alone, train `vlm`.")
    require(
        len(entries) < 2 or not data.validation_ids,
        "Episode numbers belong to one dataset. Move validation_ids into that entry of data.mixture.",
    )
    datasets = [open_dataset(training.dataset_path, training.dataset_format, data)] if training.dataset_path else []
    for index, entry in enumerate(data.mixture):
        require(entry.path, f"data.mixture[{index}].path must be set.")
    datasets += [open_dataset(entry.path, entry.format, entry.inheriting(data)) for entry in entries]
    robots = {robot.embodiment: robot for robot in known}
    for index, dataset in enumerate(datasets):
        robot = robots.get(dataset.embodiment)
        if robot and is_same_run:
            datasets[index] = agreement.keep_inputs_of(robot, dataset, is_mixed=len(datasets) > 1)
        if robot and data.match_datasets:
            datasets[index] = agreement.in_joint_order_of(robot, datasets[index])
    if data.match_datasets and len(datasets) > 1:
        datasets = agreement.align_joints(datasets)
    return list(zip(datasets, [entry.weight for entry in entries] or [None], strict=True))


def scan_datasets(
    data: DataConfig, training: TrainingConfig, known: Sequence[Robot] = (), is_same_run: bool = False
) -> list[Part]:
    """Each with all its episodes, which have been checked."""
    parts = []
    for dataset, weight in open_datasets(data, training, known, is_same_run):
        dataset.require_actions()
        scan = DatasetScan(dataset)
        scan.require_no_problems()
        parts.append(Part(scan, scan.episode_ids, weight))
    return parts


def robots_of(parts: Sequence[Part]) -> list[Robot]:
    """One for each embodiment, with the cameras of all its datasets."""
    robots: dict[str, Robot] = {}
    for part in parts:
        robot = part.scan.robot
        first = robots.setdefault(robot.embodiment, robot)
        require(
            (first.state_dim, first.action_dim) == (robot.state_dim, robot.action_dim),
            f"{part.scan.dataset.path} has {robot.state_dim} state and {robot.action_dim} action dimensions, and an "
            f"earlier dataset of '{robot.embodiment}' has {first.state_dim} and {first.action_dim}. "
            "Give each its own `embodiment` in data.mixture.",
        )
        added = {name: size for name, size in robot.cameras.items() if name not in first.cameras}
        robots[robot.embodiment] = dataclasses.replace(
            first, cameras={**first.cameras, **added}, fps=first.fps or robot.fps
        )
    return list(robots.values())
