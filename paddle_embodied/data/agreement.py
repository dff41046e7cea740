"""Datasets of one robot share statistics and a model's inputs, so their dimensions and steps must mean the same."""

import collections
import logging
from collections.abc import Sequence

import numpy as np

from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.sample import Robot
from paddle_embodied.data.alignment import same_rate
from paddle_embodied.data.dataset import Dataset
from paddle_embodied.data.dimensions import Dimensions
from paddle_embodied.data.reader import comparable
from paddle_embodied.data.scan import DatasetScan

logger = logging.getLogger(__name__)

_OTHER_ROBOT = "If they are different robots, give each its own `embodiment` in data.mixture."
_OTHER_UNITS = 20  # degrees are 57 times radians


def align_joints(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Orders each dataset's joints as the earlier ones of its robot have them. Other disagreements are errors."""
    done: list[Dataset] = []
    # One dataset for each way that a robot is described, so that a large mixture is not compared pair by pair.
    references: dict[tuple, Dataset] = {}
    for dataset in datasets:
        for earlier in references.values():
            if earlier.embodiment == dataset.embodiment:
                _check_rates(earlier, dataset)
                for kind in ("state", "action"):
                    _check_units(earlier, dataset, kind)
                    dataset = _in_order_of(earlier, dataset, kind)
        described = [(dataset.dimensions(kind), _units(dataset, kind)) for kind in ("state", "action")]
        references.setdefault((dataset.embodiment, dataset.fps is None, *described), dataset)
        done.append(dataset)
    return done


def _check_rates(earlier: Dataset, dataset: Dataset) -> None:
    if earlier.fps is None or dataset.fps is None:
        return
    require(
        same_rate(earlier.fps, dataset.fps),
        f"'{dataset.embodiment}' has {earlier.fps:g} frames a second in {earlier.path} and {dataset.fps:g} in "
        f"{dataset.path}, so one step would mean two lengths of time. Give the faster one a `frame_stride`, or set "
        f"data.match_datasets=false to mix them as they are. {_OTHER_ROBOT}",
    )


def _units(dataset: Dataset, kind: str) -> tuple[str, ...]:
    return tuple(unit.casefold() for key in dataset.keys(kind) if (unit := dataset.reader.unit(key)))


def _check_units(earlier: Dataset, dataset: Dataset, kind: str) -> None:
    first, own = _units(earlier, kind), _units(dataset, kind)
    require(
        not first or not own or {unit[:3] for unit in first} == {unit[:3] for unit in own},  # rad, radian, radians
        f"The {kind} of '{dataset.embodiment}' is in {brief(first)} in {earlier.path}, and in {brief(own)} in "
        f"{dataset.path}. Convert one of them. {_OTHER_ROBOT}",
    )


def _in_order_of(earlier: Dataset, dataset: Dataset, kind: str) -> Dataset:
    first, own = earlier.dimensions(kind), dataset.dimensions(kind)
    if len(first.names) != len(own.names):  # refused where the robots are put together
        return dataset
    labels = _comparable_labels(first, own)
    if labels is None or labels[0] == labels[1]:
        return dataset
    if sorted(labels[0]) != sorted(labels[1]):
        by_names = labels[0] == first.joints
        described = [item.names if by_names else [f"{g} {a}:{b}" for g, a, b in item.groups] for item in (first, own)]
        mend = f"If these are the same joints, give both the same `{kind}_names`."
        raise UserError(
            f"The {kind} of '{dataset.embodiment}' is {brief(described[0], 60)} in {earlier.path}, and "
            f"{brief(described[1], 60)} in {dataset.path}. {mend} {_OTHER_ROBOT}"
        )
    names = tuple(own.names[labels[1].index(label)] for label in labels[0])
    logger.warning(f"{dataset.name}: its {kind} is put in the order of {earlier.name}: {brief(names, 60)}.")
    return dataset.with_settings(**{f"{kind}_names": names})


def in_joint_order_of(robot: Robot, dataset: Dataset) -> Dataset:
    """For a robot that a checkpoint knows, whose weights and statistics go by position."""
    for kind, learnt in (("state", robot.state_names), ("action", robot.action_names)):
        names = dataset.joint_names(kind) if learnt else ()
        if len(names) != len(learnt):
            continue
        wanted, own = Dimensions(learnt).joints, Dimensions(names).joints
        if wanted == own:
            continue
        require(
            sorted(wanted) == sorted(own) and getattr(dataset.config, f"{kind}_names") is None,
            f"The checkpoint knows the {kind} of '{robot.embodiment}' as {brief(learnt, 60)}, and {dataset.path} has "
            f"{brief(names, 60)}. If these are the same joints, give data.{kind}_names the checkpoint's names. If "
            "this is another robot, set another data.embodiment.",
        )
        ordered = tuple(names[own.index(joint)] for joint in wanted)
        logger.warning(f"{dataset.name}: its {kind} is put in the checkpoint's order: {brief(ordered, 60)}.")
        dataset = dataset.with_settings(**{f"{kind}_names": ordered})
    return dataset


def keep_inputs_of(robot: Robot, dataset: Dataset, is_mixed: bool) -> Dataset:
    """A run goes on with the cameras and the state that it started with, whatever would be chosen for it today."""
    if dataset.config.state_keys is None and dataset.state_keys and not robot.state_dim:
        dataset = dataset.with_settings(state_keys=())
    if dataset.config.cameras is not None or set(dataset.cameras) == set(robot.active_cameras):
        return dataset
    stored = {new: old for old, new in dataset.config.rename_cameras.items()}
    wanted = [stored.get(name, name) for name in robot.active_cameras]
    offered = [name for name in wanted if name in dataset.offered_cameras]
    is_whole = offered == wanted
    return dataset.with_settings(cameras=tuple(offered)) if is_whole or (is_mixed and offered) else dataset


def _comparable_labels(first: Dimensions, own: Dimensions) -> tuple[list[str], list[str]] | None:
    """The most telling description that both have."""
    both_named = first.is_named and own.is_named
    if both_named and not first.is_only_numbered and not own.is_only_numbered:
        return first.joints, own.joints
    in_groups = first.places_in_groups, own.places_in_groups
    if first.has_declared_groups and own.has_declared_groups:
        return in_groups
    if both_named and sorted(first.joints) == sorted(own.joints):
        return first.joints, own.joints
    return in_groups if sorted(in_groups[0]) == sorted(in_groups[1]) else None


def differences(scans: Sequence[DatasetScan]) -> list[str]:
    """Warnings about what may be a slip between datasets of one robot, or may be meant."""
    found = []
    firsts: dict[str, DatasetScan] = {}
    spellings: dict[str, set[str]] = collections.defaultdict(set)
    for scan in scans:
        spellings[comparable(scan.robot.embodiment)].add(scan.robot.embodiment)
    for names in spellings.values():
        if len(names) > 1:
            found.append(
                f"{brief(map(repr, sorted(names)))} count as different robots. data.embodiment makes them one."
            )
    for scan in scans:
        first = firsts.setdefault(scan.robot.embodiment, scan)
        if first is scan:
            continue
        name, other = scan.dataset.name, first.dataset.name
        cameras, first_cameras = scan.robot.cameras, first.robot.cameras
        if set(cameras) - set(first_cameras) and set(first_cameras) - set(cameras):
            found.append(
                f"{name} has the cameras {brief(cameras)}, and {other} has {brief(first_cameras)}. If they show the "
                "same views, match them with `rename_cameras`."
            )
        for camera in sorted(set(cameras) & set(first_cameras)):
            (height, width), (first_height, first_width) = cameras[camera], first_cameras[camera]
            if abs(width * first_height / (height * first_width) - 1) > 0.02:
                found.append(
                    f"{camera} is {width}x{height} in {name}, and is stretched to the {first_width}x{first_height} "
                    f"of {other}. {_OTHER_ROBOT}"
                )
        for kind in sorted(set(scan.largest) & set(first.largest)):
            own, usual = np.array(scan.largest[kind]), np.array(first.largest[kind])
            moving = (own > 0) & (usual > 0) if own.shape == usual.shape else np.zeros(0, bool)
            if moving.any() and not 1 / _OTHER_UNITS < np.median(own[moving] / usual[moving]) < _OTHER_UNITS:
                found.append(
                    f"The {kind} reaches {own.max():g} in {name} and {usual.max():g} in {other}. Are they in the same "
                    f"units? {_OTHER_ROBOT}"
                )
    return found
