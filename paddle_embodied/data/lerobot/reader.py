"""LeRobot datasets, v2.0, v2.1 and v3.0, read in place."""

import contextlib
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from paddle_embodied.core.config import ReaderConfig
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.hub import LocalFolder
from paddle_embodied.core.registry import register_reader
from paddle_embodied.data import parquet, pixels, video
from paddle_embodied.data.clips import Clip
from paddle_embodied.data.folders import DatasetFiles
from paddle_embodied.data.handles import LruCache
from paddle_embodied.data.lerobot.image_columns import ImageColumn
from paddle_embodied.data.lerobot.language import EPISODE_LIST, Instructions, read_subtasks
from paddle_embodied.data.lerobot.metadata import Metadata
from paddle_embodied.data.lerobot.videos import RowClock, Rows, Videos
from paddle_embodied.data.reader import EXAMPLE, Reader

_BOOKKEEPING = {"timestamp", "frame_index", "episode_index", "index", "task_index"}
_EPISODES_LOOKED_INTO = 100
_ACTIONS = ("action", "actions")  # the second of each is openpi's
_STATES = ("observation.state", "state", "observation.states", "observation/state", "states")


@register_reader("lerobot")
class LeRobotReader(Reader):
    @staticmethod
    def recognises(path: Path) -> bool:
        return (path / "meta" / "info.json").exists()

    def __init__(self, path: Path, files: DatasetFiles | None = None, config: ReaderConfig | None = None) -> None:
        """The columns are learnt from one data file: one that `config` needs anyway, if it can be read."""
        super().__init__(path)
        self._folder, self._tables = files or DatasetFiles(LocalFolder(path)), LruCache(2)
        try:
            self._metadata = metadata = Metadata(self._folder)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{path / 'meta'} is not laid out as LeRobot's is ({type(error).__name__}: {error})."
            ) from None
        self.fps, self.robot_type = metadata.fps, metadata.robot_type
        self.lengths = self._episodes_with_data()
        self.reserved = list(filter(metadata.is_reserved, self.lengths))
        self._videos = Videos(metadata)
        self._sizes: dict[str, tuple[int, int]] = {}  # of each camera's first video
        table = self._first_table(config or ReaderConfig())
        self._types = {field.name: field.type for field in table.schema}
        self._find_cameras(table)
        self._find_columns()
        self._instructions = Instructions(metadata, self._types, None)
        self._chosen: Sequence[int] = list(self.lengths)

    # What the dataset holds

    def _episodes_with_data(self) -> dict[int, int]:
        metadata, template = self._metadata, self._metadata.data_path
        lengths = {episode: row["length"] for episode, row in metadata.episodes.items()}
        listed_files = {episode: metadata.file(episode) for episode in lengths}
        if template.is_per_episode:
            deleted = [episode for episode, file in listed_files.items() if not self._folder.has(file)]
            if deleted:
                self.warnings.append(f"Episodes {brief(deleted)} are listed but have no data file, and are left out.")
            for episode in deleted:
                del lengths[episode]
        require(lengths, f"{self.path} has no episodes.")
        unlisted = sorted(set(self._folder.matching(template.pattern)) - set(listed_files.values()))
        if unlisted:
            self.warnings.append(
                f"No episode in meta/ points to {brief(file.relative_to(self.path) for file in unlisted)}. "
                "To use the episodes there, add them to the list of episodes."
            )
        elif metadata.total_episodes > len(metadata.episodes):
            self.warnings.append(
                f"info.json counts {metadata.total_episodes} episodes, and meta/ lists {len(metadata.episodes)}."
            )
        return lengths

    def _first_table(self, config: ReaderConfig) -> parquet.Table:
        failure, wanted = None, set(config.episodes or self.lengths) - set(config.exclude_episodes)
        for episode in sorted(self.lengths, key=lambda episode: episode not in wanted):
            try:
                self._folder.fetch([self._metadata.file(episode)])
                table = self._table(self._metadata.file(episode))
                require(len(table), f"{table.path} has no rows.")
                return table
            except UserError as error:  # reported with its episodes, which can then be left out
                failure = failure or error
        raise UserError(str(failure))

    def _find_cameras(self, table: parquet.Table) -> None:
        metadata = self._metadata
        self._optional: dict[str, str] = {}
        self._unusable: dict[str, str] = {}
        first_videos = {name: self._first_video(name) for name in metadata.declared("video")}
        filmed = {name: file for name, file in first_videos.items() if file}
        self._embedded = {
            name: ImageColumn(metadata.shape(name))
            for name, kind in self._types.items()
            if name not in filmed and self._is_image_column(name, kind)
        }
        depth_maps = {name for name in (*filmed, *self._embedded) if metadata.is_depth_map(name)}
        for name, column in self._embedded.items():
            with contextlib.suppress(UserError):  # raised again for the episodes that have the fault
                cells = table.take(name, [0, min(len(table) - 1, 8)])
                column.examine(cells, self._fetched, f"'{name}' in {table.path}")
            if column.why_unusable:
                self._unusable[name] = column.why_unusable
            if column.holds_depth:
                depth_maps.add(name)
        for name, file in filmed.items():
            with contextlib.suppress(UserError):
                if not self._folder.is_remote and video.holds_depth(file):
                    depth_maps.add(name)
        found = sorted({*filmed, *self._embedded} - set(self._unusable))
        for name in found:
            if reason := (pixels.DEPTH if name in depth_maps else pixels.why_not_a_view(name)):
                self._optional[name] = reason
        self.cameras = [name for name in found if name not in self._optional]
        for file in self._folder.matching(metadata.video_path.pattern):
            name = metadata.video_path.parse(file.relative_to(self.path).as_posix()).get("camera")
            if name and name not in (*found, *self._unusable):
                self._optional[name] = "has videos that info.json does not declare"

    def _first_video(self, camera: str) -> Path | None:
        files = (self._metadata.file(episode, camera) for episode in self.lengths)
        return next(filter(self._folder.has, files), None)

    def _is_image_column(self, name: str, kind: pa.DataType) -> bool:
        if parquet.is_image_struct(kind) or name in self._metadata.declared("image"):
            return True
        is_picture_sized = pixels.is_image_shape(self._metadata.shape(name))
        return is_picture_sized and any(word in name.lower() for word in ("image", "rgb", "depth", "cam"))

    def _find_columns(self) -> None:
        metadata = self._metadata
        numeric = [name for name, kind in self._types.items() if parquet.is_numeric(kind)]
        self.columns = [name for name in numeric if name not in _BOOKKEEPING and name not in self._embedded]
        self.action_keys = (next((name for name in _ACTIONS if name in self.columns), _ACTIONS[0]),)
        self.state_keys = (next((name for name in _STATES if name in self.columns), _STATES[0]),)
        groups = {f"{kind}.{name}": group for kind, named in metadata.groups.items() for name, group in named.items()}
        self._group_columns = {
            name: group for name, group in groups.items() if group.column in self.columns and name not in self.columns
        }
        self.columns += self._group_columns
        named = {*metadata.features, *metadata.modality_cameras, *(group.column for group in groups.values())}
        named |= {column for name, column in metadata.annotations.items() if "valid" not in name}
        if absent := sorted(named - {*self._types, *self.cameras, *self._optional, *_BOOKKEEPING}):
            self.warnings.append(f"The metadata names {brief(absent)}, which the files lack; the rest is used.")
        unread = [name for name in (*_ACTIONS, *_STATES) if name in self._types and name not in numeric]
        if unread:
            self.warnings.append(f"The columns {brief(unread)} hold text or bytes, not numbers, and cannot be used.")

    def select(self, episodes: Sequence[int], cameras: Sequence[str]) -> None:
        self._chosen, self._videos.chosen = episodes, set(episodes)
        if self._folder.is_remote:
            self._folder.fetch({file for episode in episodes for file in self.files(episode, cameras)})

    def choose_instructions(self, key: str | None) -> list[str]:
        self._instructions = Instructions(self._metadata, self._types, key)
        return self._instructions.other_keys

    def optional_cameras(self) -> dict[str, str]:
        return self._optional

    def unusable_cameras(self) -> dict[str, str]:
        return self._unusable

    def groups(self, kind: str) -> dict[str, tuple[str, int, int]]:
        return dict(self._metadata.groups[kind])

    def dimension_names(self, column: str) -> list[str]:
        stored, start, end = self._group_columns.get(column, (column, 0, None))
        return self._metadata.dimension_names(stored)[start:end]

    def unit(self, column: str) -> str | None:
        feature = self._metadata.features.get(column, {})
        unit = feature.get("unit") or feature.get("units")
        return str(unit) if unit else None

    # Rows

    def _table(self, file: Path) -> parquet.Table:
        return self._tables.get(file, lambda: parquet.Table(file, self._metadata.data_path.is_per_episode))

    @functools.cached_property
    def _true_files(self) -> dict[int, Path]:
        """Where each episode really is, for metadata whose file numbers are wrong."""
        files = self._folder.matching(self._metadata.data_path.pattern)
        found: dict[int, Path] = {}
        self._folder.fetch(files)
        for file in files:
            with contextlib.suppress(UserError):
                found |= dict.fromkeys(self._table(file).episode_ids, file)
        return found

    def _locate(self, episode: int) -> tuple[parquet.Table, np.ndarray]:
        table = self._table(self._metadata.file(episode))
        if not len(table.rows(episode)) and not self._metadata.data_path.is_per_episode:
            table = self._table(self._true_files.get(episode, table.path))
        rows = table.rows(episode)
        require(
            len(rows) == self.lengths[episode] > 0,
            f"Episode {episode} has {len(rows)} rows in {table.path}, and a stated length of {self.lengths[episode]}.",
        )
        repeated = table.repeated_frames(episode)
        require(not repeated, f"Episode {episode} has several rows with frame_index {brief(repeated)} in {table.path}.")
        return table, rows

    def read(self, episode: int, columns: Sequence[str]) -> list[np.ndarray]:
        table, rows = self._locate(episode)
        arrays = []
        for name in columns:
            stored, start, end = self._group_columns.get(name, (name, 0, None))
            values = parquet.to_matrix(table.take(stored, rows), f"'{stored}' of episode {episode}")
            require(
                end is None or end <= values.shape[1],
                f"modality.json ends '{name}' at {end}, and '{stored}' has {values.shape[1]} dimensions.",
            )
            arrays.append(values[:, start:end])
        return arrays

    def _optional_column(self, episode: int, name: str) -> np.ndarray | None:
        """A bookkeeping column, if it is there and holds finite numbers."""
        schema = self._locate(episode)[0].schema
        if name not in schema.names or not parquet.is_numeric(schema.field(name).type):
            return None
        values = self.read(episode, [name])[0][:, 0]
        return values if np.all(np.abs(values) < 1e30) else None

    def _clock(self, episode: int) -> RowClock:
        seconds, counters = self._optional_column(episode, "timestamp"), self._optional_column(episode, "frame_index")
        if seconds is None:
            steps = np.arange(self.lengths[episode]) if counters is None else counters
            seconds = steps / (self.fps or 30)
        return RowClock(seconds, counters)

    def _have_equal_rows(self, first: int, second: int) -> bool:
        if first not in self.lengths or second not in self.lengths:
            return False
        self._folder.fetch([self._metadata.file(first), self._metadata.file(second)])
        columns = [name for name in self.columns if "action" in name or "state" in name]
        return all(map(np.array_equal, self.read(first, columns), self.read(second, columns)))

    def instructions(self, episode: int) -> list[str]:
        texts = self._instructions.read(episode, *self._locate(episode))
        self._instructions.compare_with_episode_list(episode, texts)
        return texts

    def subtasks(self, episode: int, key: str) -> list[str]:
        return read_subtasks(*self._locate(episode), key, self._fetched)

    def check_instructions(self, episode: int) -> list[str]:
        both = self._instructions.compare_with_episode_list(episode, self.instructions(episode))
        mend = f"data.instruction_key={EPISODE_LIST} takes the second"
        return (
            [f"The list of tasks and the list of episodes word a task differently; {mend}.{EXAMPLE}{both}."]
            if both
            else []
        )

    def measured_fps(self, episode: int) -> float | None:
        seconds = self._optional_column(episode, "timestamp")
        if seconds is None or seconds[-1] <= seconds[0]:
            return None
        return float((len(seconds) - 1) / (seconds[-1] - seconds[0]))

    # Frames

    def _rows(self) -> Rows:
        return Rows(self._clock, self._have_equal_rows)

    def _fetched(self, relative: str) -> Path:
        file = self._folder.file(relative)
        self._folder.fetch([file])
        return file

    def frames(self, episode: int, camera: str, indices: Sequence[int]) -> np.ndarray:
        if camera not in self._embedded:
            return self._videos.frames(episode, camera, indices, self._rows())
        table, rows = self._locate(episode)
        cells = table.take(camera, rows[list(indices)])
        return self._embedded[camera].frames(cells, self._fetched, f"A frame of '{camera}' in {table.path}")

    def clip(self, episode: int, camera: str) -> Clip | None:
        return None if camera in self._embedded else Clip(*self._videos.clip(episode, camera, self._rows()))

    def decoded_together(self, episode: int, camera: str, index: int) -> range:
        if camera in self._embedded:
            return super().decoded_together(episode, camera, index)
        indexed, positions = self._videos.clip(episode, camera, self._rows())
        run = indexed.between_keyframes(int(positions[index]))
        return range(*np.searchsorted(positions, [run.start, run.stop]).tolist())

    def frame_files(self, episode: int, camera: str) -> list[Path]:
        return [self._metadata.file(episode, None if camera in self._embedded else camera)]

    def files(self, episode: int, cameras: Sequence[str]) -> list[Path]:
        videos = [self._metadata.file(episode, camera) for camera in cameras if camera not in self._embedded]
        return [self._metadata.file(episode), *videos, *self._metadata.files]

    # Checks

    def check(self, episode: int, cameras: Sequence[str]) -> list[str]:
        found = self._check_rows(episode)
        for camera in cameras:
            if camera in self._embedded:
                # One picture costs the reading of its whole row group, so a large dataset is only sampled.
                if episode not in self._chosen[:: math.ceil(len(self._chosen) / _EPISODES_LOOKED_INTO)]:
                    continue
                size = self.frames(episode, camera, [0]).shape[1:3]
            else:
                file = self._metadata.file(episode, camera)
                require(file.exists(), f"{file} is missing. data.cameras can leave {camera} out.")
                found += self._videos.warnings(episode, camera, self._rows())
                size = self._videos.clip(episode, camera, self._rows())[0].size
            found += pixels.size_warning(camera, self._sizes.setdefault(camera, size), size)
        return found

    def _check_rows(self, episode: int) -> list[str]:
        seconds, counters = self._clock(episode)
        found = []
        if counters is not None and np.any(np.diff(counters) > 1):
            found.append("frame_index skips numbers, so the actions jump there. data.exclude_episodes leaves them out.")
        elif self.fps and np.abs(seconds * self.fps - np.arange(len(seconds))).max() > 0.5:
            found.append("Timestamps drift from frame number / fps by over half a frame. Rows count as evenly spaced.")
        if self._metadata.data_path.is_per_episode:
            own = self._optional_column(episode, "episode_index")
            if own is not None and np.any(own != episode):
                require(
                    np.all(own == own[0]), f"{self._metadata.file(episode)} holds episodes {brief(np.unique(own))}."
                )
                found.append(
                    "A data file's name and its episode_index differ. The name is believed, so check that the videos "
                    f"were renamed with it.{EXAMPLE}the file of episode {episode} says {own[0]:g}."
                )
        return found

    def check_files(self) -> list[str]:
        metadata, found, unlisted = self._metadata, [], set()
        if not metadata.data_path.is_per_episode:
            for file in filter(Path.exists, dict.fromkeys(map(metadata.file, metadata.episodes))):
                with contextlib.suppress(UserError):
                    unlisted |= set(self._table(file).episode_ids) - set(metadata.episodes)
        if unlisted:
            found.append(
                f"Episodes {brief(sorted(unlisted))} have rows and no entry. To use them, add them to meta/episodes."
            )
        on_disk = self._folder.matching(metadata.video_path.pattern)
        for camera in self.cameras:
            listed = {metadata.file(episode, camera) for episode in metadata.episodes}
            names = (file.relative_to(self.path).as_posix() for file in on_disk if file not in listed)
            if stray := [name for name in names if metadata.video_path.parse(name).get("camera") == camera]:
                found.append(f"No episode in meta/ points to {brief(stray, 4)}. Check the list of episodes.")
        for name in self.columns:
            if name in self._group_columns or not ("action" in name or "state" in name):
                continue
            with contextlib.suppress(UserError):
                width = self.read(self._chosen[0], [name])[0].shape[1]
                if metadata.shape(name) and math.prod(metadata.shape(name)) != width:
                    found.append(
                        f"info.json gives '{name}' the shape {metadata.shape(name)}, and it has {width} values."
                    )
        return found
