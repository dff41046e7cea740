"""Writes a LeRobot v3.0 dataset."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from paddle_embodied.core.errors import require
from paddle_embodied.core.files import write_json
from paddle_embodied.robots.statistics import Summary
from paddle_embodied.transforms.encoding import VideoWriter

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_CHUNK_FILES = 1000
_COUNTERS = ("frame_index", "episode_index", "index", "task_index")


class DatasetWriter:
    """Use it in a `with` block. The folder appears only when the block ends without an error."""

    def __init__(
        self,
        path: Path,
        fps: float,
        robot_type: str | None = None,
        quality: int = 23,
        keyframes: int = 2,
        frames_per_file: int = 50_000,
    ) -> None:
        is_free = not path.exists() or (path.is_dir() and not any(path.iterdir()))
        require(is_free, f"{path} already exists. Choose another folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.fps, self.robot_type, self.frames_per_file = path, fps, robot_type, frames_per_file
        self._encoding = {"quality": quality, "keyframes": keyframes}
        self._folder = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent)) / "dataset"
        self._features: dict[str, dict[str, Any]] = {}
        self._tasks: dict[str, int] = {}
        self._episodes: list[dict[str, Any]] = []
        self._numbers: dict[str, list[np.ndarray]] = {}
        self._videos: dict[str, VideoWriter] = {}
        self._table: pq.ParquetWriter | None = None
        self._files = self._frames = self._frames_in_file = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            self._close_files()
            if kind is None:
                self._write_metadata()
                self._folder.replace(self.path)
        finally:
            shutil.rmtree(self._folder.parent)

    def add_episode(
        self, instruction: str, columns: Mapping[str, np.ndarray], videos: Mapping[str, np.ndarray]
    ) -> None:
        """`columns` are [T, D], such as `action` and `observation.state`; `videos` are uint8 RGB [T, H, W, 3]."""
        length = self._check(columns, videos)
        place = {"chunk_index": self._files // _CHUNK_FILES, "file_index": self._files % _CHUNK_FILES}
        row = {"episode_index": len(self._episodes), "tasks": [instruction], "length": length}
        row |= {"dataset_from_index": self._frames, "dataset_to_index": self._frames + length}
        row |= {f"data/{key}": value for key, value in place.items()}
        row |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        self._add_rows(self._folder / _DATA_PATH.format(**place), instruction, columns, length)
        for camera, frames in videos.items():
            if camera not in self._videos:
                file = self._folder / _VIDEO_PATH.format(video_key=camera, **place)
                self._videos[camera] = VideoWriter(file, frames.shape[1:3], self.fps, **self._encoding)
            for frame in frames:
                self._videos[camera].add(frame)
            times = {"from_timestamp": self._frames_in_file, "to_timestamp": self._frames_in_file + length}
            row |= {f"videos/{camera}/{key}": value for key, value in place.items()}
            row |= {f"videos/{camera}/{key}": value / self.fps for key, value in times.items()}
        self._episodes.append(row)
        self._frames += length
        self._frames_in_file += length
        if self._frames_in_file >= self.frames_per_file:
            self._close_files()

    def _check(self, columns: Mapping[str, np.ndarray], videos: Mapping[str, np.ndarray]) -> int:
        lengths = {name: len(array) for name, array in {**columns, **videos}.items()}
        require(len(set(lengths.values())) == 1 and all(lengths.values()), f"An episode's lengths differ: {lengths}.")
        features = {name: _feature("float32", array.shape[1:]) for name, array in columns.items()}
        features |= {
            name: _feature("video", a.shape[1:], ["height", "width", "channels"]) for name, a in videos.items()
        }
        self._features = self._features or features
        require(features == self._features, f"Episode {len(self._episodes)} has other names or shapes than the first.")
        return next(iter(lengths.values()))

    def _add_rows(self, file: Path, instruction: str, columns: Mapping[str, np.ndarray], length: int) -> None:
        steps, task = np.arange(length), self._tasks.setdefault(instruction, len(self._tasks))
        arrays = {}
        for name, values in columns.items():
            self._numbers.setdefault(name, []).append(values.astype(np.float32))
            flat = pa.array(values.astype(np.float32).ravel())
            arrays[name] = flat if values.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
        arrays["timestamp"] = (steps / self.fps).astype(np.float32)
        counters = (steps, np.full(length, len(self._episodes)), self._frames + steps, np.full(length, task))
        table = pa.table(arrays | dict(zip(_COUNTERS, counters, strict=True)))
        file.parent.mkdir(parents=True, exist_ok=True)
        self._table = self._table or pq.ParquetWriter(file, table.schema)
        self._table.write_table(table)

    def _close_files(self) -> None:
        for writer in filter(None, (self._table, *self._videos.values())):
            writer.close()
        self._table, self._videos, self._frames_in_file, self._files = None, {}, 0, self._files + 1

    def _write_metadata(self) -> None:
        require(self._episodes, "A dataset needs at least one episode.")
        meta = self._folder / "meta"
        (meta / "episodes" / "chunk-000").mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(self._episodes), meta / "episodes" / "chunk-000" / "file-000.parquet")
        tasks = pa.table({"task_index": list(self._tasks.values()), "task": list(self._tasks)})
        pq.write_table(tasks.replace_schema_metadata({"pandas": _TASKS_AS_INDEX}), meta / "tasks.parquet")
        summaries = {name: Summary.of(np.concatenate(arrays)).to_json() for name, arrays in self._numbers.items()}
        write_json(meta / "stats.json", {name: {**item, "count": [self._frames]} for name, item in summaries.items()})
        counters = {"timestamp": _feature("float32", (1,))} | {name: _feature("int64", (1,)) for name in _COUNTERS}
        info = {
            "codebase_version": "v3.0",
            "robot_type": self.robot_type,
            "fps": int(self.fps) if self.fps == int(self.fps) else self.fps,
            "total_episodes": len(self._episodes),
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": _CHUNK_FILES,
            "splits": {"train": f"0:{len(self._episodes)}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH,
            "features": self._features | counters,
        }
        write_json(meta / "info.json", info)


def _feature(dtype: str, shape: tuple[int, ...], names: list[str] | None = None) -> dict[str, Any]:
    return {"dtype": dtype, "shape": list(shape), "names": names}


# LeRobot reads the tasks with pandas, and expects their text as the index.
_TASKS_AS_INDEX = json.dumps(
    {
        "index_columns": ["task"],
        "column_indexes": [],
        "columns": [
            {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": stored, "metadata": None}
            for name, kind, stored in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
        ],
    }
)
