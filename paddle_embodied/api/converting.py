"""Writes datasets, as training would read them, to one LeRobot v3.0 dataset."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from tqdm import tqdm

from paddle_embodied.api.datasets import check_outside_datasets, given_data
from paddle_embodied.core.config import ReaderConfig
from paddle_embodied.core.config_files import parse_dotlist
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.sample import Robot
from paddle_embodied.data import agreement
from paddle_embodied.data.alignment import same_rate
from paddle_embodied.data.clips import Clip
from paddle_embodied.data.dataset import Dataset, Episode
from paddle_embodied.data.mixture import conversation_entries, robots_of, scan_datasets
from paddle_embodied.data.scan import DatasetScan
from paddle_embodied.data.writer import DatasetWriter

logger = logging.getLogger(__name__)

_COLUMNS = {"state": "observation.state", "action": "action"}
_READING = [item.name for item in dataclasses.fields(ReaderConfig) if not item.kw_only]
_SETTINGS = (*_READING, "validation_ids", "mixture", "match_datasets")
_QUALITY = 18
_DECODED_AT_ONCE = 32


@dataclass(frozen=True)
class _Frames:
    """Decodes as it goes, since an episode's frames may not fit in memory."""

    episode: Episode
    camera: str
    size: tuple[int, int]

    def __len__(self) -> int:
        return len(self.episode)

    def __getitem__(self, step: int) -> np.ndarray:
        return self._resized(self.episode.frames(self.camera, [step])[0])

    def __iter__(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self), _DECODED_AT_ONCE):
            steps = range(start, min(start + _DECODED_AT_ONCE, len(self)))
            yield from map(self._resized, self.episode.frames(self.camera, steps))

    def _resized(self, frame: np.ndarray) -> np.ndarray:
        return (
            frame if frame.shape[:2] == self.size else cv2.resize(frame, self.size[::-1], interpolation=cv2.INTER_AREA)
        )


def convert(paths: Sequence[str], out: Path, dotlist: Sequence[str], format: str, file: Path | None) -> str:
    """Returns a sentence on what was written."""
    unused = set(parse_dotlist(dotlist, ("data",)).get("data", {})) - set(_SETTINGS)
    data, training = given_data(paths, format, dotlist, file)
    require(not unused, f"`convert` has no use for data.{', data.'.join(sorted(unused))}. Give that to `train`.")
    require(not conversation_entries(data), "Conversations cannot be converted. Leave them out of data.mixture.")
    out = out.expanduser().resolve()
    check_outside_datasets(out, "--out", data, training)
    parts = scan_datasets(data, training)
    scans = [part.scan for part in parts]
    robot, cameras = _one_robot(robots_of(parts), scans), _camera_names(list(scans[0].robot.cameras))
    for text in (*(f"{s.dataset.name}: {text}" for s in scans for text in s.warnings), *agreement.differences(scans)):
        logger.warning(text)
    first, marks = scans[0].dataset, _shared_marks([scan.dataset for scan in scans])
    dimensions = {kind: first.dimensions(kind) for kind in _COLUMNS}
    names = {_COLUMNS[kind]: own.names for kind, own in dimensions.items() if own.is_named}
    episodes = [(_is_held_out(scan.dataset, id), scan.dataset, id) for scan in scans for id in scan.episode_ids]
    episodes.sort(key=lambda item: item[0])
    copied = 0
    with DatasetWriter(out, float(robot.fps or 0), robot.embodiment, _QUALITY, names=names) as writer:
        if any(own.has_declared_groups or len(own.groups) > 1 for own in dimensions.values()):
            writer.add_groups({"state": robot.state_groups, "action": robot.action_groups})
        for is_held_out, dataset, id in tqdm(episodes, unit="episode", disable=None):
            episode = dataset.episode(id)
            videos = {new: _video(episode, camera, robot.cameras[camera]) for camera, new in cameras.items()}
            writer.add_episode(episode.instructions, _columns(episode, marks), videos, is_held_out)
            copied += sum(isinstance(video, Clip) for video in videos.values())
    frames = sum(dataset.lengths[id] for _, dataset, id in episodes)
    how = f" {copied:,} of {len(episodes) * len(cameras):,} videos were copied without loss." if cameras else ""
    return f"Wrote {len(episodes):,} episodes of {frames:,} frames in all to {out}.{how}"


def _one_robot(robots: Sequence[Robot], scans: Sequence[DatasetScan]) -> Robot:
    require(
        len(robots) == 1,
        f"A dataset holds one robot, and these are {brief(item.embodiment for item in robots)}. If they are the same, "
        "set data.embodiment.",
    )
    for dataset in (scan.dataset for scan in scans):
        require(dataset.fps, f"{dataset.path} states no frame rate, and LeRobot needs one. Set data.fps.")
        require(
            same_rate(dataset.fps or 0, robots[0].fps or 0), f"{dataset.path} has another frame rate than the first."
        )
        absent = robots[0].cameras.keys() - set(dataset.cameras)
        require(
            not absent,
            f"{dataset.path} lacks {brief(sorted(absent))}, and a dataset's episodes all have the same cameras. Match "
            "them with `rename_cameras`, or choose the shared ones with data.cameras.",
        )
    return robots[0]


def _camera_names(cameras: Sequence[str]) -> dict[str, str]:
    """LeRobot's policies take only what starts with `observation.` as an input, and a name becomes a folder's."""
    names = {}
    for camera in cameras:
        plain = re.sub(r"[^\w.-]", "_", camera)
        names[camera] = plain if plain.startswith("observation.") else f"observation.images.{plain}"
        if names[camera] != camera:
            logger.info(f"The camera {camera} is written as {names[camera]}.")
    require(len(set(names.values())) == len(names), "Two cameras would get one name. Set data.rename_cameras.")
    return names


def _is_held_out(dataset: Dataset, id: int) -> bool:
    return id in dataset.config.validation_ids or id in dataset.reserved_ids


def _shared_marks(datasets: Sequence[Dataset]) -> list[str]:
    """The other columns of one number a frame, such as rewards and interventions, that every dataset has."""
    found = []
    for dataset in datasets:
        used = (*dataset.state_keys, *dataset.action_keys)
        others = [name for name in dataset.reader.columns if name not in used and not _is_input_or_index(name)]
        columns = dataset.reader.read(dataset.episode_ids[0], others)
        found.append([name for name, values in zip(others, columns, strict=True) if values.shape[1] == 1])
    shared = [name for name in found[0] if all(name in own for own in found)]
    if dropped := sorted(set().union(*found) - set(shared)):
        logger.warning(f"The columns {brief(dropped)} are left out, since not every dataset has them.")
    return shared


def _is_input_or_index(column: str) -> bool:
    return bool(re.search(r"^(obs|state|action|annotation|timestamp$)|index$|/", column))


def _columns(episode: Episode, marks: Sequence[str]) -> dict[str, Any]:
    dataset = episode.dataset
    columns = {_COLUMNS["state"]: episode.states, _COLUMNS["action"]: episode.actions}
    for name, values in zip(marks, dataset.reader.read(episode.id, marks), strict=True):
        columns[name] = values[:: dataset.config.frame_stride]
    return {name: values for name, values in columns.items() if values is not None}


def _video(episode: Episode, camera: str, size: Sequence[int]) -> Clip | _Frames:
    clip, (height, width) = episode.clip(camera), size
    is_fit = clip is not None and clip.index.size == (height, width) and clip.can_be_copied()
    return clip if clip is not None and is_fit else _Frames(episode, camera, (height, width))
