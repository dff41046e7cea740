"""What a run takes over from its origin: the network's settings and, for the robots that it knows, theirs."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paddle_embodied.api.choices import given_model_settings
from paddle_embodied.api.configs import family_class, name_of
from paddle_embodied.api.origin import open_origin, require_complete
from paddle_embodied.checkpoint.weights import weights_in
from paddle_embodied.core.config import DataConfig, ModelConfig, RunConfig
from paddle_embodied.core.config_files import merge
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.family import Family
from paddle_embodied.core.files import as_json
from paddle_embodied.core.hub import open_folder
from paddle_embodied.core.layouts import Origin, Request
from paddle_embodied.core.model import Model
from paddle_embodied.core.processors import EPISODES
from paddle_embodied.core.sample import Robot
from paddle_embodied.core.settings import build
from paddle_embodied.data.mixture import conversation_entries, readings_of
from paddle_embodied.robots.embodiment import Embodiment, RobotKeys
from paddle_embodied.robots.matching import Match, match, resumed

logger = logging.getLogger(__name__)


def starting_origin(config: RunConfig) -> Origin:
    """That of a new run."""
    name, ours = config.training.pretrained_checkpoint, family_class(config.model.model_type)
    if name is None:
        require(config.training.statistics != "checkpoint", "--statistics checkpoint needs --pretrained-checkpoint.")
        require(not config.model.adapter_base, "model.adapter_base needs --pretrained-checkpoint.")
        return Origin()
    origin = open_origin(name, "--pretrained-checkpoint", Request(model=given_model_settings(config), run=config.model))
    if origin.family in (None, ours):
        return origin
    theirs = name_of(origin.family)
    if not origin.has_our_names and (settings := ours.settings_from_backbone(theirs, origin.model)) is not None:
        tokenizer = {"tokenizer": origin.tokenizer} if origin.tokenizer else {}
        return origin.replace(model={**settings, **tokenizer}, family=ours, is_backbone=True)
    require(
        not origin.sections and issubclass(ours, origin.family),
        f"{name} is a {theirs} model, not {config.model.model_type}. Change --model-name or the path.",
    )
    return origin.replace(family=ours)


def with_backbone(origin: Origin, model: Model) -> Origin:
    """A run that has no weights to start from takes those that its model names for a part of itself."""
    if origin.open_weights or not (source := model.backbone_source):
        return origin
    folder, file = open_folder(source, "pretrained backbone")
    name = f"random weights and the backbone {folder.location(file)}"
    return origin.replace(name=name, open_weights=lambda: weights_in(folder, file), is_backbone=True)


def _passed_on(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the settings that concern only the earlier run's training."""
    kept = {}
    for item in dataclasses.fields(kind):
        if item.name in values and item.metadata.get("inherit", True):
            value, is_nested = values[item.name], dataclasses.is_dataclass(item.default)
            kept[item.name] = _passed_on(type(item.default), value) if is_nested else value
    return kept


def _model_config(config: RunConfig, *layers: Mapping[str, Any]) -> ModelConfig:
    """The run's model settings, with each of the layers over them in turn."""
    values = functools.reduce(merge, layers, dataclasses.asdict(config.model))
    return build(type(config.model), values | {"model_type": config.model.model_type}, "model")


def differences(stored: Mapping[str, Any], now: Mapping[str, Any], path: str) -> Iterator[str]:
    for key, value in stored.items():
        if isinstance(value, Mapping) and value and isinstance(now.get(key), Mapping):
            yield from differences(value, now[key], f"{path}.{key}")
        elif key != "model_type" and as_json(value) != as_json(now.get(key)):
            yield f"{path}.{key}"


def _require_unchanged(changed: Sequence[str], origin: Origin) -> None:
    require(
        not changed,
        f"{origin.name} was trained with other values of {brief(changed)}. "
        "Resume with the run's own settings, or start a new run from it with --pretrained-checkpoint.",
    )


def settle_config(config: RunConfig, origin: Origin) -> RunConfig:
    """Model settings that the user has not given take the origin's values, and then those that the data asks for."""
    require_complete(origin, {key: text for key, text in origin.missing.items() if key.startswith("model.")})
    stored = origin.network
    if origin.sections and not origin.resumed:
        stored = _passed_on(type(config.model), stored)
    model = _model_config(config, stored, given_model_settings(config))
    changed = list(differences(stored, dataclasses.asdict(model), "model"))
    settled = _with_settings_from_data(model, config.data)
    if origin.resumed:
        _require_unchanged(changed, origin)
        require(
            settled == model,
            f"The `data:` section would change what {origin.name} predicts. Resume with the run's own settings, or "
            "start a new run from it with --pretrained-checkpoint.",
        )
    elif changed:
        logger.warning(f"Your settings replace those of {origin.name}: {brief(changed)}.")
    if not origin.resumed:
        _name_inherited(config.model, model, origin)
    return dataclasses.replace(config, model=settled)


def _name_inherited(configured: ModelConfig, used: ModelConfig, origin: Origin) -> None:
    """Sections, which mostly hold sizes, are left out. So is the tokenizer, which is only a place."""
    inherited = [
        f"model.{key}={value} (not {vars(configured)[key]})"
        for key, value in vars(used).items()
        if value != vars(configured)[key] and key != "tokenizer" and not dataclasses.is_dataclass(value)
    ]
    if inherited:
        logger.info(f"From {origin.name}, the run inherits {brief(inherited, 16)}.")


def _with_settings_from_data(model: ModelConfig, data: DataConfig) -> ModelConfig:
    """Some keys of the `data:` section change what a model predicts. As model settings, exports carry them."""
    kind = family_class(model.model_type)
    if EPISODES not in kind.sample_kinds:
        return model
    readings = readings_of(data)
    changes: list[Mapping[str, Any]] = []
    if conversation_entries(data):
        changes.append(kind.settings_for_text(model, subtasks=False))
    if any(reading.subtask_key for reading in readings):
        changes.append(kind.settings_for_text(model, subtasks=True))
    if any(reading.advantage_key for reading in readings):
        changes.append({"advantage_guidance": 1.0} if model.advantage_guidance is None else {})
    else:
        require(
            model.advantage_guidance is None,
            "model.advantage_guidance needs data.advantage_key. Set that, or leave it out.",
        )
    for change in changes:
        model = build(type(model), change, "model", model)
    return model


def settle_robots(robots: Sequence[Robot], config: RunConfig, given: Mapping[str, Any], origin: Origin) -> list[Match]:
    """`config` is settled, and `given` are the user's own model settings."""
    kind, keys = family_class(config.model.model_type), RobotKeys(type(config.model), given)
    if origin.resumed:
        kept = resumed(robots, origin.embodiments, origin.name)
        matches = [Match(own.with_settings(keys.of(own.name)), own) for own in kept]
    else:
        fresh = [kind.embodiment_of(robot, config.model, keys) for robot in robots]
        matches = match(fresh, origin.embodiments, keys, kind.slot_table(config.model), origin.slots_in_use)
    for index, (own, known, _) in enumerate(matches):
        if config.data.relative_actions:
            before, own = own.settings, own.replace(config=own.config.with_relative_actions(own.robot))
            matches[index] = Match(own, known, guesses_offsets=own.settings != before)
            if changes := {key: value for key, value in own.settings.items() if value != before[key]}:
                logger.info(f"data.relative_actions sets these model settings for '{own.name}': {changes}")
        if origin.resumed and known:
            _require_unchanged(list(differences(known.settings, own.settings, "model")), origin)
        elif caveat := origin.caveats.get(own.config.known_as() or own.name):
            logger.warning(f"'{own.name}' starts from the weights of a robot in {origin.name}. {caveat}")
    return matches


def with_known_widths(config: RunConfig, family: Model, origin: Origin) -> RunConfig:
    """A width of 0 follows the robots. It must not shrink when the widest robot that the weights know leaves."""
    widths = {}
    for kind, key in family.width_settings.items() if isinstance(family, Family) and origin.sections else ():
        before = max(family.width_of(own, kind) for own in origin.embodiments)  # type: ignore[attr-defined]
        if origin.model[key] == getattr(config.model, key) == 0 and before > family.width(kind):  # type: ignore[attr-defined]
            widths[key] = before
    return dataclasses.replace(config, model=dataclasses.replace(config.model, **widths))


def means_the_same(known: Embodiment, family: Model, config: RunConfig, origin: Origin) -> bool:
    """Statistics are taken after the action transforms, so they hold only for the same ones."""
    own = family.embodiments[known.name]
    steps = list(family.episodes.action_transforms(own.robot))
    if steps == own.transforms():
        return steps == known.transforms()
    # A family's own hook may read any model setting.
    return steps == list(
        type(family)(_model_config(config, origin.network), [known]).episodes.action_transforms(own.robot)
    )
