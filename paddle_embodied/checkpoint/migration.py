"""Brings what an earlier release stored beside its weights up to the present format."""

from typing import Any

import numpy as np

from paddle_embodied.core.config import MixedDataset
from paddle_embodied.core.hub import is_hub_name
from paddle_embodied.core.model import Model
from paddle_embodied.core.sample import Robot
from paddle_embodied.core.settings import build
from paddle_embodied.robots.conventions import shown_by_data
from paddle_embodied.robots.scaling import Normalizer
from paddle_embodied.robots.statistics import NAMES, Summary, summaries_from_json


def upgraded(values: dict[str, Any], family: type[Model]) -> dict[str, Any]:
    """`values` are those of run_config.json, with `statistics` and `episodes` from the files beside it."""
    if values["format_version"] < 2:
        values = _from_version_1(values)
    return _from_version_2(values, family) if values["format_version"] < 3 else values


def _from_version_1(values: dict[str, Any]) -> dict[str, Any]:
    """It listed no episodes and no conventions, and some of today's defaults would change what it did."""
    data, training = dict(values["data"]), dict(values["training"])
    unset: tuple = (None, [], "none")
    datasets = [data | {key: value for key, value in entry.items() if value not in unset} for entry in data["mixture"]]
    datasets = datasets or [data | {"path": training["dataset_path"]}]
    own = [
        {
            "dataset": keys["path"],
            "episodes": keys["episodes"],
            "excluded": keys["exclude_episodes"],
            "held_out": training["validation_episodes"],
        }
        for keys in datasets
        if keys.get("path")
    ]
    for robot in values["robots"]:
        keys = next((keys for keys in datasets if keys["embodiment"] == robot["embodiment"]), datasets[0])
        shown = shown_by_data(keys["flip"], summaries_from_json(values["statistics"][robot["embodiment"]]))
        robot["conventions"] = vars(shown)
    # It stored every key of a mixture's entry, and took one that held its default to be inherited.
    data["mixture"] = [{**entry, "own_keys": []} for entry in data["mixture"]]
    if values["robots"] and own:
        # It read instructions by task_index alone, mixed datasets as they were, and took those on the hub from `main`.
        data |= {"instruction_key": "task_index", "match_datasets": False}
        data["mixture"] = [{**entry, "path": _at_main(entry["path"])} for entry in data["mixture"]]
        training["dataset_path"] = training["dataset_path"] and _at_main(training["dataset_path"])
    return values | {"data": data, "training": training, "episodes": {"earlier": [], "own": own}}


def _at_main(path: str) -> str:
    """Version 1 stored local paths as absolute ones."""
    return f"{path}@main" if is_hub_name(path) else path


def _from_version_2(values: dict[str, Any], family: type[Model]) -> dict[str, Any]:
    """It kept robots' settings among the model's, derived their slots, and stored no scales."""
    model, robots = values["model"], [build(Robot, robot, "robot") for robot in values["robots"]]
    if (
        "domain_ids" in model and "domain_id" in model
    ):  # Cosmos3 counted on from there, even into domains that were taken
        unnamed = [robot.embodiment for robot in robots if robot.embodiment not in model["domain_ids"]]
        model["domain_ids"] |= {name: model["domain_id"] + index for index, name in enumerate(unnamed)}
    config = build(family.config_class, model, "model")
    embodiments = [family.embodiment_of(robot, config) for robot in robots]
    if slots := family.slot_table(config):
        embodiments = slots.filled(embodiments)
    for summaries in values["statistics"].values():
        for kind, stored in summaries.items():
            if stored.get("published"):  # with the other project's epsilons already added
                known = {name: stored[name] for name in NAMES if None not in np.ravel(stored[name])}
                summaries[kind] = Summary.published(known, Normalizer(), kind).to_json() if known else stored
    mixture = [MixedDataset.written(entry, entry["own_keys"]) for entry in values["data"]["mixture"]]
    settings = {own.name: own.settings for own in embodiments}
    return values | {"data": values["data"] | {"mixture": mixture}, "robot_settings": settings, "trained_slots": []}
