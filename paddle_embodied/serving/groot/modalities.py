"""Between Isaac-GR00T's batches of named joint groups, and our observations and chunks."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.config_files import parse_yaml
from paddle_embodied.core.errors import UserError, brief, require, unknown
from paddle_embodied.core.files import read_text
from paddle_embodied.core.model import Model
from paddle_embodied.core.sample import Robot
from paddle_embodied.core.settings import build
from paddle_embodied.serving.groot.encodings import modality_config
from paddle_embodied.serving.history import Lookback
from paddle_embodied.serving.keys import pair_cameras, short_name

MAX_ROWS = 256
_MEND = "Give --keys a YAML file with the client's names."
_FLAT_LANGUAGE_KEYS = ("annotation.", "language", "task")


@dataclass(frozen=True)
class GrootKeys:
    """The client's names. Those that are left out are the policy's own."""

    video: dict[str, str | None] = field(default_factory=dict)  # the policy's camera -> the client's, or None
    state: dict[str, tuple[int, int]] = field(default_factory=dict)  # group -> start, end
    action: dict[str, tuple[int, int]] = field(default_factory=dict)
    language: str = "annotation.human.task_description"


def _read_keys(name: str | None, cameras: Sequence[str]) -> GrootKeys:
    if name is None:
        return GrootKeys()
    if name == "so100":  # NVIDIA's example for the SO-100 and SO-101
        groups = {"single_arm": (0, 5), "gripper": (5, 6)}
        return GrootKeys({**pair_cameras(cameras, ("front", "wrist"), _MEND)}, groups, groups)
    if not Path(name).is_file():
        raise unknown("preset or file for --keys with --protocol groot:", name, ["so100"])
    return build(GrootKeys, parse_yaml(read_text(Path(name)), name), "keys")


def _check_groups(what: str, groups: Mapping[str, tuple[int, int]], width: int, needed: set[int]) -> None:
    columns = {column for start, end in groups.values() for column in range(start, min(end, width))}
    require(
        all(0 <= start < end <= width for start, end in groups.values()) and needed <= columns,
        f"The groups of `{what}` in --keys, as [start, end], must cover the policy's columns and end by {width}.",
    )


class Modalities:
    def __init__(self, family: Model, robot: Robot, keys_name: str | None = None) -> None:
        self.robot, self.horizon = robot, family.episodes.horizon(robot)
        self.lookback = Lookback.of(family.episodes.served_window(robot))
        self._predicted = list(family.embodiments[robot.embodiment].predicted_columns)
        cameras = list(robot.active_cameras)
        given = _read_keys(keys_name, cameras)
        state, action = (
            family.embodiments[robot.embodiment].config.joint_groups(robot, kind) for kind in ("state", "action")
        )
        are_distinct = len(set(map(short_name, cameras))) == len(cameras)
        video = {camera: short_name(camera) if are_distinct else camera for camera in cameras}
        self.keys = keys = dataclasses.replace(
            given, video=given.video or {**video}, state=given.state or state, action=given.action or action
        )
        require(set(keys.video) == set(cameras), f"`video` in --keys must map the policy's cameras: {brief(cameras)}.")
        read_columns = {column for span in state.values() for column in range(*span)}
        _check_groups("state", keys.state, robot.state_dim, read_columns)
        _check_groups("action", keys.action, robot.action_dim, set(self._predicted))
        for group, span in keys.action.items():
            require(set(range(*span)) <= set(self._predicted), f"The policy does not predict the group '{group}'.")

    def config(self) -> dict[str, Any]:
        parts = {
            "video": ([view for view in self.keys.video.values() if view], self.lookback.frames),
            "state": (list(self.keys.state), self.lookback.states),
            "action": (list(self.keys.action), range(self.horizon)),
            "language": ([self.keys.language], [0]),
        }
        return {name: modality_config(keys, steps) for name, (keys, steps) in parts.items() if keys}

    def observations(self, message: Any) -> list[dict[str, Any]]:
        """One for each row of the batch. The client keeps the history that `config` asks for, and pads it itself."""
        require(isinstance(message, Mapping), "`observation` must be a map with `video`, `state` and `language`.")
        videos = {camera: _array(message, "video", view, 5) for camera, view in self.keys.video.items() if view}
        groups = {group: _array(message, "state", group, 3) for group in self.keys.state}
        sizes = {len(array) for array in (*videos.values(), *groups.values())}
        require(len(sizes) == 1 and max(sizes) <= MAX_ROWS, f"All arrays need one batch size, of at most {MAX_ROWS}.")
        rows = sizes.pop()
        steps = len(self.lookback.states)
        states = np.zeros((rows, steps, self.robot.state_dim), np.float32)  # no column outside the groups is read
        for group, (start, end) in self.keys.state.items():
            require(groups[group].shape[2] == end - start, f"The state group '{group}' must be {end - start} wide.")
            require(steps in (1, groups[group].shape[1]), f"The state group '{group}' must have {steps} time steps.")
            states[..., start:end] = groups[group][:, -steps:]
        return [
            {
                "images": dict.fromkeys(self.keys.video) | {camera: video[row] for camera, video in videos.items()},
                "state": states[row] if steps > 1 else states[row, 0],
                "step": None,
                "prompt": prompt,
                "embodiment": self.robot.embodiment,
            }
            for row, prompt in enumerate(self._prompts(message, rows))
        ]

    def _prompts(self, message: Mapping[str, Any], rows: int) -> list[str | None]:
        texts = message.get("language")
        if not isinstance(texts, Mapping):
            starts = (*_FLAT_LANGUAGE_KEYS, self.keys.language)
            texts = {key: value for key, value in message.items() if str(key).startswith(starts)}
        if self.keys.language in texts:
            return _texts(texts[self.keys.language], rows)
        choices = [_texts(value, rows) for value in texts.values()]
        require(
            all(choice == choices[0] for choice in choices),
            f"The observation has several instructions: {brief(str(key)[:80] for key in texts)}. Name the one to "
            "follow as `language` in a YAML file for --keys.",
        )
        return choices[0] if choices else [None] * rows

    def actions(self, chunks: Sequence[np.ndarray], message: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """A client that sent flat keys, as the simulators' do, gets flat keys back."""
        is_nested = any(isinstance(message.get(part), Mapping) for part in ("video", "state"))
        prefix, batch = "" if is_nested else "action.", np.stack(chunks)
        return {
            prefix + group: np.ascontiguousarray(batch[..., [self._predicted.index(column) for column in range(*span)]])
            for group, span in self.keys.action.items()
        }


def _array(message: Mapping[str, Any], part: str, name: str, axes: int) -> np.ndarray:
    given = message.get(part)
    if not isinstance(given, Mapping):
        given = {key.partition(".")[2]: value for key, value in message.items() if str(key).startswith(f"{part}.")}
    if name not in given:
        raise UserError(f"`{part}` has no '{name}', only {brief(str(key)[:80] for key in given)}. {_MEND}")
    array = given[name]
    require(
        isinstance(array, np.ndarray) and array.ndim == axes and array.size and array.dtype.kind in "biuf",
        f"'{name}' of `{part}` must be an array of numbers with {axes} axes, batch and time first.",
    )
    return array


def _texts(given: Any, rows: int) -> list[Any]:
    """From one text for each row, or one list of a text."""
    items = given.tolist() if isinstance(given, np.ndarray) else given
    if isinstance(items, str):
        return [items] * rows
    require(
        isinstance(items, list) and len(items) == rows, f"The language needs {rows} instructions, one for each row."
    )
    return [item[-1] if isinstance(item, list) and item else item for item in items]
