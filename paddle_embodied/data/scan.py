"""One pass over a dataset that checks every episode and copies its numbers into flat files in the cache.

Later runs, and every rank and worker, read those files instead of the dataset's tables.
"""

import collections
import contextlib
import dataclasses
import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.files import cache_root, digest, read_cached, replacing, stamp, write_cached
from paddle_embodied.core.ranges import offsets
from paddle_embodied.core.sample import Robot
from paddle_embodied.core.settings import build
from paddle_embodied.data.alignment import same_rate
from paddle_embodied.data.dataset import Dataset, Episode
from paddle_embodied.data.reader import EXAMPLE

FORMAT_VERSION = 2
_FLAT_FILES = ("states", "actions", "tasks")


def _checksum(path: Path) -> int | None:
    total = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 22):
                total = zlib.crc32(chunk, total)
    except FileNotFoundError:
        return None
    return total


class DatasetScan:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        cameras = [dataset.stored_name(camera) for camera in dataset.cameras]
        files = dict.fromkeys(
            file for episode in dataset.episode_ids for file in dataset.reader.files(episode, cameras)
        )
        self._stamps = {path: (size, time) for path, size, time in map(stamp, files)}
        self.key = self._fingerprint(cameras)
        self.folder = cache_root() / "datasets" / self.key
        require(
            dataset.path not in self.folder.resolve().parents,
            f"The cache {cache_root()} is inside the dataset. Point PADDLE_EMBODIED_CACHE elsewhere.",
        )
        report = self._cached_report()
        self.problems: dict[str, list[int]] = report["problems"]  # message -> episodes
        self.instructions: list[str] = report["instructions"]
        self.robot = report["robot"] and build(Robot, report["robot"], "robot")
        self.measured_fps: float | None = report["measured_fps"]  # before `frame_stride`
        self.keyframe_interval: int = report["keyframe_interval"]  # the longest in the first episode
        self.largest: dict[str, list[float]] = report["largest"]  # state or action -> magnitude of each dimension
        self.warnings: list[str] = [*dataset.warnings, *report["warnings"], *self._rate_warnings()]
        broken = {episode for episodes in self.problems.values() for episode in episodes}
        self.episode_ids = [episode for episode in dataset.episode_ids if episode not in broken]
        starts = offsets(dataset.lengths[episode] for episode in self.episode_ids)
        self.starts = dict(zip(self.episode_ids, starts, strict=False))

    def _fingerprint(self, cameras: list[str]) -> str:
        dataset, config = self.dataset, self.dataset.config
        chosen = (dataset.lengths, dataset.state_keys, dataset.action_keys, dataset.cameras, cameras)
        numbers = (config.frame_stride, config.state_names, config.action_names, dataset.fps, dataset.embodiment)
        others = (config.instruction, config.instruction_key, config.flip, config.color_order)
        groups = [dataset.reader.groups(kind) for kind in ("state", "action")]
        reader = type(dataset.reader).__name__
        return digest(FORMAT_VERSION, reader, dataset.path, chosen, numbers, others, groups, self._stamps)

    def _cached_report(self) -> dict[str, Any]:
        file = self.folder / "scan.json"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "lock"):
                report = read_cached(file)
                # A fault may have passed, as when a disk was away. And a power cut may have left a file of zeros.
                if report is None or report["problems"] or report["checksums"] != self._checksums():
                    report = _Pass(self.dataset, self.folder).run() | {"checksums": self._checksums()}
                    write_cached(file, report)
        except OSError as error:
            raise UserError(f"Cannot write to {self.folder}: {error.strerror}. Set PADDLE_EMBODIED_CACHE.") from None
        return json.loads(json.dumps(report))

    def _checksums(self) -> list[int | None]:
        return [_checksum(self.folder / name) for name in _FLAT_FILES]

    def _rate_warnings(self) -> list[str]:
        declared, measured = self.dataset.reader.fps, self.measured_fps
        if self.dataset.config.fps or not measured or (declared and same_rate(measured, declared)):
            return []
        other = f"the metadata says {declared:g}" if declared else "the files state no rate"
        whole = max(1, round(measured))  # LeRobot records and plays only at whole rates
        return [f"The recording has {measured:.4g} frames a second, and {other}. data.fps={whole} corrects that."]

    def problem_lines(self) -> list[str]:
        return [f"{message} (episodes {brief(episodes)})" for message, episodes in self.problems.items()]

    def require_no_problems(self) -> None:
        self.dataset.require_actions()
        if not self.problems:
            return
        lines = "\n  ".join(self.problem_lines()[:10])
        require(self.episode_ids, f"Every episode of {self.dataset.path} has a fault:\n  {lines}")
        broken = sorted({*self.dataset.config.exclude_episodes, *self.dataset.episode_ids} - set(self.episode_ids))
        listed = ",".join(map(str, broken)) if len(broken) <= 50 else "... (`inspect --json` lists them)"
        raise UserError(
            f"{self.dataset.path} has faults:\n  {lines}\nMend them, or set data.exclude_episodes=[{listed}]"
        )

    def require_unchanged(self, episode: int, camera: str) -> None:
        """Frames of a replaced file would not match the rows that were checked, and must not enter the cache."""
        for file in self.dataset.reader.frame_files(episode, self.dataset.stored_name(camera)):
            path, *now = stamp(file)
            if self._stamps.get(path, tuple(now)) != tuple(now):
                raise UserError(
                    f"{path} was changed or removed during the run. Once the dataset is as you want it, continue "
                    "with --resume, which checks it again."
                )

    def rows(self, name: str, episode: int, steps: np.ndarray | None = None) -> np.ndarray | None:
        """An episode's `states`, `actions` or `tasks`, or some steps of them. The last index `instructions`.

        The file is opened for each call. A memory map would hold a descriptor for each dataset of a mixture.
        """
        width = {"states": self.robot.state_dim, "actions": self.robot.action_dim, "tasks": 1}[name]
        if not width:
            return None
        if steps is not None and not len(steps):
            return np.zeros((0, width), np.float32)
        first, end = (0, self.dataset.lengths[episode]) if steps is None else (int(steps.min()), int(steps.max()) + 1)
        values = np.empty((end - first, width), np.int32 if name == "tasks" else np.float32)
        count = 0
        with contextlib.suppress(FileNotFoundError), open(os.path.join(self.folder, name), "rb", buffering=0) as file:
            file.seek((self.starts[episode] + first) * width * values.itemsize)
            count = file.readinto(values.data)
        if count != values.nbytes:
            raise UserError(f"{self.folder / name} was removed or cut short during the run. Continue with --resume.")
        return values if steps is None else values[steps - first]


class _Pass:
    def __init__(self, dataset: Dataset, folder: Path) -> None:
        self.dataset, self.folder = dataset, folder
        self.robot: Robot | None = None
        self.instructions: dict[str, int] = {}
        self.problems: dict[str, list[int]] = collections.defaultdict(list)
        self.warnings: dict[str, tuple[str, list[int]]] = {}  # without its example -> the first one, and the episodes
        self.rates: list[float] = []
        self.keyframe_interval = 1
        self.largest: dict[str, np.ndarray] = {}

    def run(self) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            temporary = [stack.enter_context(replacing(self.folder / name)) for name in _FLAT_FILES]
            files = [stack.enter_context(path.open("wb")) for path in temporary]
            for id in self.dataset.episode_ids:
                try:
                    arrays = self._read(self.dataset.episode(id))
                except UserError as error:
                    self.problems[str(error)].append(id)
                    continue
                for file, array in zip(files, arrays, strict=True):
                    file.write(b"" if array is None else array.tobytes())
        warnings = [f"{message} (episodes {brief(episodes)})" for message, episodes in self.warnings.values()]
        return {
            "robot": self.robot and dataclasses.asdict(self.robot),
            "instructions": list(self.instructions),
            "problems": self.problems,
            "warnings": [*warnings, *self.dataset.reader.check_files(), *self._name_warnings()],
            "measured_fps": float(np.median(self.rates)) if self.rates else None,
            "keyframe_interval": self.keyframe_interval,
            "largest": {kind: values.tolist() for kind, values in self.largest.items()},
        }

    def _read(self, episode: Episode) -> list[np.ndarray | None]:
        dataset, reader = self.dataset, self.dataset.reader
        cameras = [dataset.stored_name(camera) for camera in dataset.cameras]
        columns = {"state": episode.states, "action": episode.actions}
        notes = list(reader.check(episode.id, cameras))
        if self.robot is None:
            self.robot = dataset.robot(episode.id)
            runs = [reader.decoded_together(episode.id, camera, 0) for camera in cameras]
            self.keyframe_interval = max(map(len, runs), default=1)
        for kind, values in columns.items():
            if values is not None:
                bad = np.flatnonzero(~np.isfinite(values).all(axis=1))
                require(not len(bad), f"The {kind} of episode {episode.id} is NaN or infinite at frames {brief(bad)}.")
        if not any(character.isalnum() for character in episode.instruction):
            notes.append("The instruction is empty; data.instruction sets one.")
        if dataset.config.instruction is None:
            notes += reader.check_instructions(episode.id)
        for note in notes:
            self.warnings.setdefault(note.partition(EXAMPLE)[0], (note, []))[1].append(episode.id)
        for kind, values in columns.items():
            if values is not None:
                self.largest[kind] = np.maximum(self.largest.get(kind, 0), np.abs(values).max(axis=0))
        if rate := reader.measured_fps(episode.id):
            self.rates.append(rate)
        tasks = [self.instructions.setdefault(text, len(self.instructions)) for text in episode.instructions]
        return [*columns.values(), np.array(tasks, np.int32)]

    def _name_warnings(self) -> list[str]:
        if self.robot is None:
            return []
        dataset, found = self.dataset, []
        state, action = dataset.dimensions("state"), dataset.dimensions("action")
        for kind, dimensions in (("state", state), ("action", action)):
            listed = [name for key in dataset.keys(kind) for name in dataset.reader.dimension_names(key)]
            # One name for a whole column is common, and claims nothing about its dimensions.
            if len(dataset.keys(kind)) == 1 and len(listed) > 1 and not dimensions.is_named:
                found.append(
                    f"The metadata has {len(set(listed))} different names for the {dimensions.stored_width} "
                    f"dimensions of the {kind}, so they are not used. data.{kind}_names sets them."
                )
        if state.is_named and action.is_named:
            shared = set(state.joints) & set(action.joints)
            orders = [[joint for joint in item.joints if joint in shared] for item in (state, action)]
            if orders[0] != orders[1]:
                found.append(
                    f"The state is {brief(state.names, 60)}, and the action has these joints in another order: "
                    f"{brief(action.names, 60)}. Relative actions pair them by place. data.state_names reorders them."
                )
        return found
