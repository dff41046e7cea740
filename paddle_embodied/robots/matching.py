"""Decides whether each robot of the data is one of a checkpoint's, and so what it keeps. Nothing else decides that."""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.sample import UNNAMED, Robot
from paddle_embodied.robots.embodiment import Embodiment, RobotKeys
from paddle_embodied.robots.slots import SlotTable

logger = logging.getLogger(__name__)


class Match(NamedTuple):
    embodiment: Embodiment  # as the run has it
    known: Embodiment | None = None  # as the checkpoint had it, under the data's names. None for a new robot
    guesses_offsets: bool = False  # whether `data.relative_actions` has chosen its relative columns


def match(
    fresh: Sequence[Embodiment],
    known: Sequence[Embodiment],
    given: RobotKeys,
    slots: SlotTable | None = None,
    trained_slots: Collection[int] = (),
) -> list[Match]:
    """`fresh` are the data's robots with the run's own settings, and `given` are those that the user chose.

    A known robot keeps its settings, slot, order of cameras and statistics. A new one gets none of another's.
    """
    by_shape = [own for own in known if "name" in own.robot.unknown and not any(_is_named(own, new) for new in fresh)]
    matches = []
    for new in fresh:
        candidates = [own for own in known if _is_named(own, new)] or ([] if new.config.known_as() else by_shape)
        kept = next(filter(None, (_as_robot_of_data(own, new, given.of(new.name)) for own in candidates)), None)
        matches.append(Match(_continued(kept, given, slots), kept) if kept else Match(_as_new(new, known)))
    if slots:
        placed = slots.filled([item.embodiment for item in matches], trained_slots)
        _check_sharing(placed, given, slots)
        matches = [item._replace(embodiment=own) for item, own in zip(matches, placed, strict=True)]
    for item in matches if known else ():
        _report(item, known)
    return matches


def _is_named(known: Embodiment, new: Embodiment) -> bool:
    """A folder that gives its robot no name may still give it a tag."""
    tag = known.config.known_as() if "name" in known.robot.unknown else None
    name = None if known.name == UNNAMED and "name" in known.robot.unknown else known.name
    return name == new.name or (new.config.known_as() or new.name) in (name, tag)


def _as_robot_of_data(known: Embodiment, new: Embodiment, given: Mapping[str, Any]) -> Embodiment | None:
    """The checkpoint's robot under the data's names, or None if its columns or cameras are not the data's."""
    robot, own, statistics = new.robot, known.robot, dict(known.statistics)
    for kind in ("state", "action"):
        if f"{kind}_dim" in own.unknown:  # its statistics may be padded with zeros
            width, summary = robot.width(kind), statistics.get(kind)
            if summary and not summary.is_padded_from(width):
                return None
            own = dataclasses.replace(own, **{f"{kind}_dim": width})  # type: ignore[arg-type]
            statistics |= {kind: summary.columns(slice(width))} if summary else {}
    config = known.config.carried_to(robot, own, given)
    if config is None:
        return None
    config = config.updated(
        {item.name: item.default for item in dataclasses.fields(config) if item.metadata.get("inherit") is False}
    )
    _require_same_joint_order(own, robot)
    places = robot.cameras if "cameras" in own.unknown else _under_names_of(robot, known)
    if set(robot.cameras) <= set(places):
        robot = in_places(robot, places)
    elif _is_named(known, new):
        mismatch = (
            f"The checkpoint knows '{new.name}' with the cameras {brief(own.cameras)}, and the data has "
            f"{brief(robot.cameras)}. Match them with data.rename_cameras and data.cameras"
        )
        is_tag = "name" in own.unknown or known.name == config.known_as()  # whose datasets name cameras variously
        require(is_tag, f"{mismatch}, or set another data.embodiment if this is another robot.")
        logger.warning(f"{mismatch} if they are the same cameras.")
    else:
        return None
    return Embodiment(dataclasses.replace(robot, conventions=own.conventions), config, known.slot, statistics)


def _require_same_joint_order(known: Robot, robot: Robot) -> None:
    """The data of a robot that has the checkpoint's name is put in order as it is read. Any other is not."""
    for kind in ("state", "action") if known.embodiment != robot.embodiment else ():
        learnt, names = (getattr(own, f"{kind}_names") for own in (known, robot))
        require(
            learnt == names or sorted(learnt) != sorted(names),
            f"The checkpoint's {kind} has the joints of '{robot.embodiment}' in another order. Set "
            f"data.{kind}_names=[{','.join(learnt)}]",
        )


def camera_key(camera: str) -> str:
    """Datasets put a prefix before the names that robots and other projects use."""
    return camera.removeprefix("observation.").removeprefix("images.")


def camera_for(name: str, cameras: Collection[str], aliases: Mapping[str, str]) -> str | None:
    """The one of `cameras` that a checkpoint's name stands for."""
    by_key = {camera_key(camera): camera for camera in cameras}
    return name if name in cameras else by_key.get(camera_key(name)) or by_key.get(aliases.get(name, ""))


def _under_names_of(robot: Robot, known: Embodiment) -> dict[str, tuple[int, int]]:
    aliases = known.config.camera_aliases
    return {camera_for(name, robot.cameras, aliases) or name: size for name, size in known.robot.cameras.items()}


def in_places(robot: Robot, places: Mapping[str, tuple[int, int]]) -> Robot:
    """Each camera goes to the place that the checkpoint learnt it in. One that the data lacks is dropped."""
    dropped = tuple(name for name in places if name not in robot.cameras)
    cameras = {name: robot.cameras.get(name, size) for name, size in places.items()}
    return dataclasses.replace(robot, cameras=cameras, dropped_cameras=dropped)


def _continued(known: Embodiment, given: RobotKeys, slots: SlotTable | None) -> Embodiment:
    """With the user's settings over its own."""
    config, name = known.config, known.name
    own = known.with_settings(given.of(name))
    if slots and own.config.known_as() != config.known_as() and given.of(name).get("slot") is None:
        own = own.with_settings({"slot": slots.of_tag(own.config.known_as())})
    if slots and known.slot not in (None, own.slot):
        require(
            given.named(name).get("slot") is not None,
            f"'{name}' would start from another robot's weights, in slot {own.slot}. To keep its own, add "
            f"{slots.setting.format(name)}={known.slot}",
        )
    if changed := [key for key in given.of(name) if key in own.settings and own.settings[key] != known.settings[key]]:
        logger.warning(f"Your settings replace those that the checkpoint has for '{name}': {brief(changed)}.")
    return own


def _as_new(new: Embodiment, known: Sequence[Embodiment]) -> Embodiment:
    """It keeps only what names ask for: the slot of its tag, and the order in which a base model lists cameras."""
    tag = new.config.known_as() or new.name
    for own in known:
        if new.slot is None and tag == own.config.known_as() and ("name" in own.robot.unknown or tag == own.name):
            new = new.replace(slot=own.slot)
        if "name" in own.robot.unknown and set(new.robot.cameras) <= set(own.robot.cameras):
            cameras = {name: new.robot.cameras[name] for name in own.robot.cameras if name in new.robot.cameras}
            new = new.replace(robot=dataclasses.replace(new.robot, cameras=cameras))
    return new


def _check_sharing(embodiments: Sequence[Embodiment], given: RobotKeys, slots: SlotTable) -> None:
    """A key that holds for every robot must not put two into one slot."""
    for own in embodiments:
        sharing = [other.name for other in embodiments if other.slot == own.slot]
        asked = {key for key, value in given.of(own.name).items() if value is not None} - set(given.named(own.name))
        require(
            len(sharing) == 1 or not asked & {"slot", "tag"},
            f"{brief(sharing)} share slot {own.slot}. Give each its own with {slots.setting.format('NAME')}=N.",
        )


def _report(item: Match, known: Sequence[Embodiment]) -> None:
    own, robot = item.embodiment, item.embodiment.robot
    slot = "" if own.slot is None else f" It uses slot {own.slot}."
    if item.known:
        unset = dataclasses.asdict(type(own.config)())
        kept = [f"{key}={value}" for key, value in dataclasses.asdict(own.config).items() if value != unset[key]]
        without = f", without {brief(robot.dropped_cameras)}" if robot.dropped_cameras else ""
        is_named = any(_is_named(other, own) and "name" not in other.robot.unknown for other in known)
        certainty = "is" if is_named else "is taken by its shape for"
        logger.info(
            f"'{own.name}' {certainty} the checkpoint's robot. It keeps the checkpoint's order of cameras: "
            f"{brief(robot.cameras)}{without}." + (f" It has {brief(kept, 20)}." if kept else "") + slot
        )
        return
    trained = [other.robot for other in known if other.statistics]
    listed = f" The checkpoint knows only {brief(map(_described, trained), 4)}." if trained else ""
    logger.log(
        logging.WARNING if len(trained) == 1 else logging.INFO,
        f"'{own.name}' is a new robot. It inherits the network and its settings, and no other robot's columns or "
        f"statistics.{slot}{listed}",
    )


def _described(robot: Robot) -> str:
    name = "a robot" if robot.embodiment == UNNAMED else f"'{robot.embodiment}'"
    cameras = "" if "cameras" in robot.unknown else f" and {brief(robot.cameras)}"
    is_unstated = "action_dim" in robot.unknown and not robot.action_dim
    widths = "unstated" if is_unstated else f"{robot.state_dim} state and {robot.action_dim} action"
    return f"{name} with {widths} dimensions{cameras}"


def resumed(robots: Sequence[Robot], known: Sequence[Embodiment], where: str) -> list[Embodiment]:
    """A resumed run has its checkpoint's robots, with all that they had."""
    before, now = (
        [(robot.embodiment, robot.state_dim, robot.action_dim) for robot in listed]
        for listed in ([own.robot for own in known], robots)
    )
    require(before == now, f"{where} has the robots {before}, and the data has {now}.")
    for robot, own in zip(robots, known, strict=True):
        require(
            set(robot.cameras) == set(own.robot.active_cameras),
            f"{where} was trained with the cameras {brief(own.robot.active_cameras)}, and the data has "
            f"{brief(robot.cameras)}. Match them with data.cameras, or start a new run with --pretrained-checkpoint.",
        )
    return [
        own.replace(
            robot=dataclasses.replace(
                in_places(robot, own.robot.cameras), conventions=own.robot.conventions, fps=robot.fps or own.robot.fps
            )
        )
        for robot, own in zip(robots, known, strict=True)
    ]
