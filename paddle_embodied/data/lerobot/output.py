"""The files of a LeRobot v3.0 dataset, as they are written."""

import collections
import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.files import replacing, write_json
from paddle_embodied.data.clips import Clip
from paddle_embodied.transforms.encoding import VideoWriter

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_CHUNK_FILES = 1000
_COUNTERS = ("frame_index", "episode_index", "index", "task_index")
_BOOKKEEPING = ("timestamp", *_COUNTERS)


def _place_of(file: int) -> dict[str, int]:
    return {"chunk_index": file // _CHUNK_FILES, "file_index": file % _CHUNK_FILES}


class Output:
    """Adds episodes to the files in a folder. They count once `commit` has listed them."""

    def __init__(
        self,
        folder: Path,
        fps: float,
        robot_type: str | None,
        names: Mapping[str, Sequence[str]],
        encoding: Mapping[str, Any],
    ) -> None:
        require(0 < fps < np.inf, f"`fps` must be above 0, not {fps}.")
        self.folder, self.fps, self.robot_type, self.names, self.encoding = folder, fps, robot_type, names, encoding
        self.features: dict[str, dict[str, Any]] = {}
        self.tasks: dict[str, int] = {}
        self.episodes: list[dict[str, Any]] = []
        self.numbers: dict[str, list[np.ndarray]] = {}
        self.files: dict[str, int] = collections.defaultdict(int)  # how many the rows, and each camera, have
        self.open_frames = 0  # in the files that are open
        self._committed, self._table = 0, None
        self._videos: dict[str, VideoWriter] = {}
        self._open_files = contextlib.ExitStack()

    @property
    def frames(self) -> int:
        return self.episodes[-1]["dataset_to_index"] if self.episodes else 0

    def add(self, instruction: str | Sequence[str], columns: Mapping[str, Any], videos: Mapping[str, Any]) -> None:
        arrays = {name: np.asarray(values, np.float32) for name, values in columns.items()}
        arrays = {name: values.reshape(-1, 1) if values.ndim < 2 else values for name, values in arrays.items()}
        lengths = {name: len(item) for name, item in {**arrays, **videos}.items()}
        if not isinstance(instruction, str):
            lengths["instruction"] = len(instruction)
        require(len(set(lengths.values())) == 1 and all(lengths.values()), f"An episode's lengths differ: {lengths}.")
        length = next(iter(lengths.values()))
        pictures = {name: v.first_frame() if isinstance(v, Clip) else np.asarray(v[0]) for name, v in videos.items()}
        self._check_features(arrays, pictures)
        texts = [instruction] * length if isinstance(instruction, str) else list(instruction)
        row = {"episode_index": len(self.episodes), "tasks": list(dict.fromkeys(texts)), "length": length}
        row |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + length}
        for camera, frames in videos.items():
            row |= _under(f"videos/{camera}", self._add_video(camera, frames, pictures[camera].shape))
        row |= _under("data", self._add_rows(texts, arrays))
        for name, values in arrays.items():
            self.numbers.setdefault(name, []).append(values)
            row |= _under(f"stats/{name}", _statistics(values))
        for camera, picture in pictures.items():
            row |= _under(f"stats/{camera}", _statistics(picture[::4, ::4].reshape(-1, 3, 1, 1) / 255) | {"count": [1]})
        self.episodes.append(row)
        self.open_frames += length

    def _check_features(self, columns: Mapping[str, np.ndarray], pictures: Mapping[str, np.ndarray]) -> None:
        features = {}
        for name, values in columns.items():
            require(values.ndim == 2, f"'{name}' must be [steps] or [steps, width], not {list(values.shape)}.")
            labels, width = list(self.names.get(name, ())), values.shape[1]
            require(len(labels) in (0, width), f"'{name}' has {width} dimensions, and {len(labels)} names.")
            features[name] = _feature("float32", (width,), labels or None)
        for name, picture in pictures.items():
            require(
                picture.dtype == np.uint8 and picture.shape[2:] == (3,),
                f"A frame of '{name}' must be uint8 RGB [H, W, 3], not {picture.dtype} {list(picture.shape)}.",
            )
            features[name] = _feature("video", picture.shape, ["height", "width", "channels"])
        unfit = [name for name in features if name in _BOOKKEEPING or name[:1] in ("", ".") or set(name) & set("/\\")]
        require(not unfit, f"Rename {brief(unfit)}. A name has no slash or leading dot, and is none of {_BOOKKEEPING}.")
        self.features = self.features or features
        changed = [name for name in {**features, **self.features} if features.get(name) != self.features.get(name)]
        require(not changed, f"Episode {len(self.episodes)} differs from the first in the shapes of {brief(changed)}.")

    def _new_file(self, key: str) -> dict[str, int]:
        self.files[key] += 1
        return _place_of(self.files[key] - 1)

    def _add_video(self, camera: str, frames: Any, size: tuple[int, ...]) -> dict[str, Any]:
        """A clip is copied into a file of its own. Other frames are encoded into the camera's open file."""
        start = 0
        if isinstance(frames, Clip):
            self._close_video(camera)
            frames.copy(self.folder / _VIDEO_PATH.format(video_key=camera, **self._new_file(camera)), self.fps)
        else:
            if camera not in self._videos:
                file = self.folder / _VIDEO_PATH.format(video_key=camera, **self._new_file(camera))
                self._videos[camera] = VideoWriter(file, size, self.fps, **self.encoding)
            start = self._videos[camera].frames
            for number, frame in enumerate(frames):
                self._videos[camera].add(frame, is_cut=number == 0)
        times = {"from_timestamp": start / self.fps, "to_timestamp": (start + len(frames)) / self.fps}
        return _place_of(self.files[camera] - 1) | times

    def _add_rows(self, texts: Sequence[str], columns: Mapping[str, np.ndarray]) -> dict[str, int]:
        steps, arrays = np.arange(len(texts)), {}
        for name, values in columns.items():
            flat = pa.array(values.ravel())
            arrays[name] = flat if values.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
        arrays["timestamp"] = (steps / self.fps).astype(np.float32)
        tasks = np.array([self.tasks.setdefault(text, len(self.tasks)) for text in texts])
        counters = (steps, np.full(len(steps), len(self.episodes)), self.frames + steps, tasks)
        table = pa.table(arrays | dict(zip(_COUNTERS, counters, strict=True)))
        if self._table is None:
            file = self._open_files.enter_context(replacing(self.folder / _DATA_PATH.format(**self._new_file(""))))
            self._table = self._open_files.enter_context(pq.ParquetWriter(file, table.schema))
        self._table.write_table(table)  # type: ignore[attr-defined]
        return _place_of(self.files[""] - 1)

    def _close_video(self, camera: str) -> None:
        if camera in self._videos:
            self._videos.pop(camera).close()

    def close_files(self) -> None:
        with self._open_files:
            self._table, self.open_frames = None, 0
            for camera in list(self._videos):
                self._close_video(camera)

    def commit(self, held_out: int = 0) -> None:
        """The last `held_out` episodes are the validation split. Each file is replaced whole."""
        self.close_files()
        meta, count = self.folder / "meta", len(self.episodes)
        tasks = pa.table({"task_index": list(self.tasks.values()), "task": list(self.tasks)})
        _write_table(meta / "tasks.parquet", tasks.replace_schema_metadata({"pandas": _TASKS_AS_INDEX}))
        write_json(meta / "stats.json", {name: self._all_statistics(name) for name in self.features})
        place = _place_of(self._committed)
        rows = [row | _under("meta/episodes", place) for row in self.episodes[self._committed :]]
        _write_table(self.folder / _EPISODES_PATH.format(**place), pa.Table.from_pylist(rows))
        self._committed = count
        counters = {"timestamp": _feature("float32", (1,))} | {name: _feature("int64", (1,)) for name in _COUNTERS}
        validation = {"validation": f"{count - held_out}:{count}"} if held_out else {}
        info = {
            "codebase_version": "v3.0",
            "robot_type": self.robot_type,
            "fps": int(self.fps) if self.fps == int(self.fps) else self.fps,
            "total_episodes": count,
            "total_frames": self.frames,
            "total_tasks": len(self.tasks),
            "chunks_size": _CHUNK_FILES,
            "splits": {"train": f"0:{count - held_out}"} | validation,
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH,
            "features": self.features | counters,
        }
        write_json(meta / "info.json", info)

    def take_up(self, features: Mapping[str, dict[str, Any]]) -> None:
        """Goes on after the episodes that the folder has, each of which was committed alone."""
        self.features = {name: item for name, item in features.items() if name not in _BOOKKEEPING}
        for number in itertools.count():
            if not (file := self.folder / _EPISODES_PATH.format(**_place_of(number))).exists():
                break
            self.episodes += pq.read_table(file).to_pylist()
            table = pq.read_table(self.folder / _DATA_PATH.format(**_place_of(number)))
            for name in self.features.keys() & set(table.column_names):
                values = np.array(table[name].to_pylist(), np.float32)
                self.numbers.setdefault(name, []).append(values.reshape(len(values), -1))
        self._committed = len(self.episodes)
        self.files.update(dict.fromkeys(("", *self.features), self._committed))
        self.tasks = {
            row["task"]: row["task_index"] for row in pq.read_table(self.folder / "meta/tasks.parquet").to_pylist()
        }

    def _all_statistics(self, name: str) -> dict[str, Any]:
        """A camera's are those of each episode's first frame."""
        if name in self.numbers:
            return _statistics(np.concatenate(self.numbers[name]))
        means, deviations, lows, highs = (
            np.array([row[f"stats/{name}/{key}"] for row in self.episodes]) for key in ("mean", "std", "min", "max")
        )
        deviation = np.sqrt(np.square(deviations).mean(0) + means.var(0))
        pooled = {"mean": means.mean(0), "std": deviation, "min": lows.min(0), "max": highs.max(0)}
        return {key: value.tolist() for key, value in pooled.items()} | {"count": [len(means)]}


def _under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{key}": value for key, value in values.items()}


def _feature(dtype: str, shape: tuple[int, ...], names: list[str] | None = None) -> dict[str, Any]:
    return {"dtype": dtype, "shape": list(shape), "names": names}


def _statistics(rows: np.ndarray) -> dict[str, Any]:
    """JSON has no NaN, so what is not known counts as 0."""
    rows = np.where(np.isfinite(rows), rows, 0).astype(np.float64)
    shares = (1, 10, 50, 90, 99)
    found = {"mean": rows.mean(0), "std": rows.std(0), "min": rows.min(0), "max": rows.max(0)}
    found |= {f"q{share:02}": row for share, row in zip(shares, np.percentile(rows, shares, axis=0), strict=True)}
    return {name: values.tolist() for name, values in found.items()} | {"count": [len(rows)]}


def _write_table(path: Path, table: pa.Table) -> None:
    with replacing(path) as temporary:
        pq.write_table(table, temporary)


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
