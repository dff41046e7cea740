"""A dataset as the user's settings shape it: chosen episodes, columns and cameras."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.config import ReaderConfig
from paddle_embodied.core.errors import UserError, brief, require, unknown
from paddle_embodied.core.sample import Robot, is_wrist_camera
from paddle_embodied.data.clips import Clip
from paddle_embodied.data.dimensions import Dimensions, find_dimensions
from paddle_embodied.data.reader import Reader

_STATE_LIKE = re.compile(
    r"^obs|state|proprio|qpos|qvel|effort|joint|gripper|eef|(?<![a-z])(ee|pos|pose|position)(?![a-z])"
)
_FLIPPED_AXES = {"none": (), "vertical": (1,), "horizontal": (2,), "both": (1, 2)}


class Episode:
    def __init__(self, dataset: "Dataset", id: int) -> None:
        self.dataset, self.id = dataset, id
        self._reader, self._stride = dataset.reader, dataset.config.frame_stride

    def __len__(self) -> int:
        return self.dataset.lengths[self.id]

    def _joined(self, kind: str) -> np.ndarray | None:
        columns = self._reader.read(self.id, self.dataset.keys(kind))
        if not columns:
            return None
        values, dimensions = np.concatenate(columns, axis=1)[:: self._stride], self.dataset.dimensions(kind)
        require(
            values.shape[1] == dimensions.stored_width,
            f"The {kind} has {values.shape[1]} dimensions, not {dimensions.stored_width} as before.",
        )
        with np.errstate(over="ignore"):  # what is too large becomes infinite, and is reported as that
            return (values if dimensions.order is None else values[:, dimensions.order]).astype(np.float32)

    @functools.cached_property
    def states(self) -> np.ndarray | None:
        return self._joined("state")

    @functools.cached_property
    def actions(self) -> np.ndarray | None:
        return self._joined("action")

    @functools.cached_property
    def instructions(self) -> list[str]:
        given = self.dataset.config.instruction
        return self._reader.instructions(self.id)[:: self._stride] if given is None else [given] * len(self)

    @property
    def instruction(self) -> str:
        return self.instructions[0]

    def views(self, indices: Sequence[int]) -> dict[str, np.ndarray]:
        """The `frames` of every camera."""
        return {camera: self.frames(camera, indices) for camera in self.dataset.cameras}

    def clip(self, camera: str) -> Clip | None:
        """Its frames in a video file, unless they are elsewhere or the settings change them."""
        config = self.dataset.config
        is_as_stored = (self._stride, config.flip, config.color_order) == (1, "none", "rgb")
        return self._reader.clip(self.id, self.dataset.stored_name(camera)) if is_as_stored else None

    def frames(self, camera: str, indices: Sequence[int]) -> np.ndarray:
        """uint8 RGB [len(indices), H, W, 3], decoded in one pass whatever the order."""
        config = self.dataset.config
        wanted, order = np.unique(np.asarray(indices, int), return_inverse=True)
        if not len(wanted) or wanted[0] < 0 or wanted[-1] >= len(self):
            raise IndexError(f"Episode {self.id} has frames 0 to {len(self) - 1}; asked for {brief(indices)}.")
        frames = self._reader.frames(self.id, self.dataset.stored_name(camera), (wanted * self._stride).tolist())
        frames = np.flip(frames, _FLIPPED_AXES[config.flip])
        if config.color_order == "bgr":
            frames = frames[..., ::-1]
        return np.ascontiguousarray(frames if np.array_equal(wanted, indices) else frames[order])


class Dataset:
    def __init__(self, reader: Reader, config: ReaderConfig, hub_name: str | None = None) -> None:
        self.reader, self.config, self.hub_name = reader, config, hub_name
        self.path: Path = reader.path
        self.name = hub_name or self.path.name
        rate = config.fps or reader.fps
        self.fps = rate and rate / config.frame_stride
        self.embodiment = config.embodiment or reader.robot_type or "robot"
        self.episode_ids = self._choose_episodes()
        self.lengths = {episode: -(-reader.lengths[episode] // config.frame_stride) for episode in self.episode_ids}
        self.action_keys = self._choose_columns("action_keys", reader.action_keys)
        self.state_keys = self._choose_columns("state_keys", reader.state_keys)
        # Every name that `data.cameras` may give -> the camera's name in the files.
        self.offered_cameras = {name: name for name in (*reader.cameras, *reader.optional_cameras())}
        self.offered_cameras |= reader.camera_aliases()
        self._stored_names = self._choose_cameras()
        self.cameras = list(self._stored_names)
        self._other_instructions = reader.choose_instructions(config.instruction_key)
        self._dimensions: dict[str, Dimensions] = {}
        reader.select(self.episode_ids, list(self._stored_names.values()))

    def with_settings(self, **changes: Any) -> "Dataset":
        """It takes over the reader, so this dataset is not used afterwards."""
        return Dataset(self.reader, dataclasses.replace(self.config, **changes), self.hub_name)

    def _choose_episodes(self) -> list[int]:
        known = self.reader.lengths
        for setting in ("episodes", "exclude_episodes", "validation_ids"):
            absent = [episode for episode in getattr(self.config, setting) or () if episode not in known]
            require(not absent, f"data.{setting} names {brief(absent)}, but {self.path} has episodes {brief(known)}.")
        listed = known if self.config.episodes is None else self.config.episodes
        chosen = set(listed) - set(self.config.exclude_episodes)
        require(chosen, f"data.episodes and data.exclude_episodes leave no episode of {self.path}.")
        both = set(self.config.validation_ids) & set(self.config.exclude_episodes)
        require(not both, f"data.validation_ids and data.exclude_episodes both name {brief(sorted(both))}.")
        return sorted(chosen | set(self.config.validation_ids))

    def _choose_columns(self, setting: str, standard: tuple[str, ...]) -> tuple[str, ...]:
        named = getattr(self.config, setting)
        if named is None:
            return standard if set(standard) <= set(self.reader.columns) else ()
        for key in named:
            if key not in self.reader.columns:
                raise unknown(f"column in data.{setting}:", key, self.reader.columns)
        return named

    def _choose_cameras(self) -> dict[str, str]:
        """The name that the model sees -> the name in the files."""
        reader, renames, listed = self.reader, self.config.rename_cameras, self.config.cameras
        offered = self.offered_cameras
        for name in (*renames, *(listed or ())):
            if name in reader.unusable_cameras():
                raise UserError(f"The camera {name} cannot be used: it {reader.unusable_cameras()[name]}.")
        for name in renames:
            if name not in offered:
                raise unknown("camera in data.rename_cameras:", name, offered)
        new_names = {offered[name]: new for name, new in renames.items()}
        usual = {new_names.get(stored, stored): stored for stored in reader.cameras}
        is_distinct = len(usual) == len(reader.cameras) and len(set(renames.values())) == len(renames)
        require(is_distinct, "data.rename_cameras gives two cameras the same name.")
        if listed is None:
            main = sorted(name for name in usual if not is_wrist_camera(name))[:1]  # pretrained models expect it first
            return {name: usual[name] for name in (*main, *sorted(usual))}
        by_name = offered | {new: stored for stored, new in new_names.items()}
        chosen = [renames.get(name, name) for name in listed]
        for name in chosen:
            if name not in by_name:
                raise unknown("camera with files in data.cameras:", name, by_name)
        return {name: by_name[name] for name in chosen}

    @functools.cached_property
    def reserved_ids(self) -> list[int]:
        """The episodes of the files' own validation and test splits, unless `data.episodes` chooses."""
        return [id for id in self.reader.reserved if id in self.lengths and self.config.episodes is None]

    def stored_name(self, camera: str) -> str:
        if camera not in self._stored_names:
            raise unknown("camera", camera, self.cameras)
        return self._stored_names[camera]

    def episode(self, id: int) -> Episode:
        if id not in self.lengths:
            raise UserError(f"{self.path} has no episode {id}. It has {brief(self.episode_ids)}.")
        return Episode(self, id)

    def keys(self, kind: str) -> tuple[str, ...]:
        """The columns of the `state` or the `action`."""
        return self.state_keys if kind == "state" else self.action_keys

    def dimensions(self, kind: str) -> Dimensions:
        """Widths are measured on an episode, since metadata is often wrong about them."""
        if kind not in self._dimensions:
            wanted = getattr(self.config, f"{kind}_names")
            self._dimensions[kind] = find_dimensions(self.reader, kind, self.keys(kind), self._widths(kind), wanted)
        return self._dimensions[kind]

    def joint_names(self, kind: str) -> tuple[str, ...]:
        """Empty unless the names tell the joints apart."""
        dimensions = self.dimensions(kind)
        return dimensions.names if dimensions.is_named and not dimensions.is_only_numbered else ()

    def _widths(self, kind: str) -> list[int]:
        failure = None
        for episode in self.episode_ids:
            try:
                return [column.shape[1] for column in self.reader.read(episode, self.keys(kind))]
            except UserError as error:  # reported with its episode, which can then be left out
                failure = failure or error
        raise UserError(str(failure))

    def require_actions(self) -> None:
        likely = [name for name in self.reader.columns if "action" in name.lower()] or self.reader.columns
        require(
            self.action_keys,
            f"{self.path} has no `action` column. Set data.action_keys to one or more of: {brief(likely, 30)}.",
        )

    def robot(self, episode: int) -> Robot:
        """The cameras' sizes are measured on that episode."""
        first, state, action = self.episode(episode), self.dimensions("state"), self.dimensions("action")
        return Robot(
            self.embodiment,
            {camera: first.frames(camera, [0]).shape[1:3] for camera in self.cameras},  # type: ignore[misc]
            len(state.names),
            len(action.names),
            self.fps,
            {name: (start, end) for name, start, end in state.groups},
            {name: (start, end) for name, start, end in action.groups},
            state_names=self.joint_names("state"),
            action_names=self.joint_names("action"),
        )

    @property
    def warnings(self) -> list[str]:
        """What shows without reading any episode: flaws in the metadata, and all that is there but not used."""
        found = [*self.reader.warnings, *self._unused_cameras(), *self._unused_columns()]
        if left_out := [episode for episode in self.reader.lengths if episode not in self.lengths]:
            found.append(f"Episodes {brief(left_out)} are left out by data.episodes or data.exclude_episodes.")
        if self._other_instructions and self.config.instruction is None:
            found.append(
                f"Instructions are not taken from {brief(self._other_instructions)}. data.instruction_key can."
            )
        return found

    def _unused_cameras(self) -> list[str]:
        reader, used = self.reader, set(self._stored_names.values())
        found = [f"{name} is left out, since it {reason}." for name, reason in reader.unusable_cameras().items()]
        for name, reason in reader.optional_cameras().items():
            if name not in used:
                found.append(f"{name} is left out, since it {reason}. data.cameras can name it.")
        if others := [name for name in reader.cameras if name not in used]:
            found.append(f"The cameras {brief(others, 40)} are not used. data.cameras can name them.")
        return found

    def _unused_columns(self) -> list[str]:
        used = {*self.state_keys, *self.action_keys, self.config.weight_key, self.config.advantage_key}
        # A joint group that is offered as a column counts as used with its column, and its column with the group.
        for kind in ("state", "action"):
            for group, (column, _, _) in self.reader.groups(kind).items():
                if column in self.keys(kind):
                    used.add(f"{kind}.{group}")
                elif f"{kind}.{group}" in self.keys(kind):
                    used.add(column)
        others = [name for name in self.reader.columns if name not in used and not name.startswith(("next", "annot"))]
        actions = [name for name in others if "action" in name.lower()]
        states = [name for name in others if name not in actions and _STATE_LIKE.search(name.lower())]
        found = []
        if not self.state_keys and (candidates := states or [name for name in others if name not in actions]):
            found.append(f"The model gets no state. data.state_keys can name one or more of: {brief(candidates, 40)}.")
        elif states:
            found.append(f"The columns {brief(states, 40)} are not part of the state. data.state_keys can name them.")
        if actions and self.action_keys:
            found.append(
                f"The columns {brief(actions, 40)} are not part of the action. data.action_keys can name them."
            )
        return found
