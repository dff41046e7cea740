"""The meta/ folder of a LeRobot dataset, checked as it is read."""

import glob
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import read_json, read_json_lines
from paddle_embodied.data import parquet
from paddle_embodied.data.folders import DatasetFiles
from paddle_embodied.data.reader import MOST_FPS, checked_number

_MOST = 1e9  # of anything that metadata counts or times
_MOST_ID = 2.0**53
_FIELD = re.compile(r"\{(\w+)(?::(0?\d{0,2})d)?\}")
_DEFAULT_PATHS = {
    2: (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    3: (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


class PathTemplate:
    """Filled in by hand, because `str.format` would follow attributes that the metadata names."""

    def __init__(self, text: str) -> None:
        self.text = text.replace("\\", "/")
        self.is_per_episode = "{episode_index" in text
        self._literals = _FIELD.split(self.text)[::3]
        self._fields = [(self._meaning(name), width) for name, width in _FIELD.findall(self.text)]
        self.pattern = re.sub(r"\*+", "*", "*".join(map(glob.escape, self._literals))).removeprefix("./")

    @staticmethod
    def _meaning(field: str) -> str:
        if "key" in field or "camera" in field:
            return "camera"
        return "chunk" if "chunk" in field else "file" if "file" in field else "episode"

    def fill(self, **values: int | str) -> str:
        text = self._literals[0]
        for (meaning, width), literal in zip(self._fields, self._literals[1:], strict=True):
            text += format(values[meaning], "" if meaning == "camera" else f"{width}d") + literal
        return text

    def parse(self, relative: str) -> dict[str, str]:
        """The fields of a path that the template could have made, or nothing."""
        pattern = re.escape(self._literals[0])
        for (meaning, _), literal in zip(self._fields, self._literals[1:], strict=True):
            pattern += ("([^/]+)" if meaning == "camera" else r"(\d+)") + re.escape(literal)
        match = re.fullmatch(pattern, relative)
        return dict(zip((meaning for meaning, _ in self._fields), match.groups(), strict=True)) if match else {}


class Group(NamedTuple):
    """A joint group of modality.json."""

    column: str
    start: int
    end: int


class Metadata:
    def __init__(self, folder: DatasetFiles) -> None:
        self.folder, meta = folder, folder.path / "meta"
        tables = [file for depth in range(3) for file in folder.matching(f"meta/episodes/{'*/' * depth}*.parquet")]
        names = ("info.json", "modality.json", "tasks.parquet", "tasks.jsonl", "episodes.jsonl")
        self.files = [*(meta / name for name in names if folder.has(meta / name)), *tables]
        folder.fetch(self.files)
        self._read_info(meta / "info.json", version=3 if tables else 2)
        self.episodes = self._read_episodes(tables, meta / "episodes.jsonl")
        # A dataset that was converted in place may still hold the other version's list.
        task_files = [meta / "tasks.parquet", meta / "tasks.jsonl"][:: 1 if tables else -1]
        self.tasks = next((self._read_tasks(file) for file in task_files if file in self.files), {})
        self._read_modality(meta / "modality.json")

    def _read_info(self, file: Path, version: int) -> None:
        info = read_json(file)
        require(isinstance(info, dict), f"{file} must hold a JSON object.")
        self.fps = None if info.get("fps") is None else checked_number(info["fps"], "fps", file, 0.001, MOST_FPS)
        self.robot_type = str(info["robot_type"]) if info.get("robot_type") else None
        self.chunk_size = int(checked_number(info.get("chunks_size") or 1000, "chunks_size", file, 1, _MOST_ID, True))
        self.total_episodes = int(checked_number(info.get("total_episodes") or 0, "total_episodes", file, 0, _MOST))
        splits = info["splits"] if isinstance(info.get("splits"), dict) else {}
        self._splits = {name.lower(): str(span) for name, span in splits.items()}
        self.data_path = PathTemplate(info.get("data_path") or _DEFAULT_PATHS[version][0])
        self.video_path = PathTemplate(info.get("video_path") or _DEFAULT_PATHS[version][1])
        for template in (self.data_path, self.video_path):
            self.folder.file(template.text)  # refuses one that leaves the dataset
        self.features: dict[str, dict[str, Any]] = {name: dict(item) for name, item in info.get("features", {}).items()}

    def _read_episodes(self, tables: list[Path], lines: Path) -> dict[int, dict[str, Any]]:
        require(
            tables or lines.exists(), f"{lines.parent} has neither episodes.jsonl nor episodes/. Is the copy complete?"
        )
        episodes: dict[int, dict[str, Any]] = {}
        for file in tables or [lines]:
            for stored in parquet.read_rows(file) if tables else read_json_lines(file):
                row = _checked_episode(stored, file, is_table=bool(tables))
                earlier = episodes.setdefault(row["episode_index"], row)
                if earlier != row:
                    key = next(key for key in (*row, *earlier) if earlier.get(key) != row.get(key))
                    raise UserError(
                        f"{file} lists episode {row['episode_index']} again with another '{key}': "
                        f"{earlier.get(key)} and {row.get(key)}. Remove the wrong entry.",
                    )
        return dict(sorted(episodes.items()))

    @staticmethod
    def _read_tasks(file: Path) -> dict[int, str]:
        tasks: dict[int, str] = {}
        for number, row in enumerate(parquet.read_rows(file) if file.suffix == ".parquet" else read_json_lines(file)):
            index = int(checked_number(row.get("task_index", number), "task_index", file, -_MOST_ID, _MOST_ID, True))
            # In a table, the text is pandas' index, which has several names.
            texts = [value for key, value in row.items() if isinstance(value, str) and key != "task_index"]
            text = str(row.get("task") or next(iter(texts), ""))
            earlier = tasks.setdefault(index, text)
            require(earlier == text, f"{file} gives task_index {index} to both '{earlier}' and '{text}'. Remove one.")
        return tasks

    def _read_modality(self, file: Path) -> None:
        modality = read_json(file) if file in self.files else {}
        self.groups: dict[str, dict[str, Group]] = {"state": {}, "action": {}}
        for kind, standard in (("state", "observation.state"), ("action", "action")):
            for name, item in modality.get(kind, {}).items():
                start = checked_number(item.get("start"), f"{kind}.{name}.start", file, 0, _MOST, True)
                end = checked_number(item.get("end"), f"{kind}.{name}.end", file, start, _MOST, True)
                self.groups[kind][name] = Group(item.get("original_key") or standard, int(start), int(end))
        videos = modality.get("video", {}).values()
        self.modality_cameras = {item["original_key"] for item in videos if item.get("original_key")}
        self.annotations: dict[str, str] = {  # name -> column
            name: (item or {}).get("original_key") or f"annotation.{name}"
            for name, item in modality.get("annotation", {}).items()
        }

    # Files

    def file_numbers(self, episode: int, camera: str | None) -> tuple[int, int]:
        """The chunk and file of an episode's video, or of its rows."""
        row = self.episodes[episode]
        prefix, template = ("data", self.data_path) if camera is None else (f"videos/{camera}", self.video_path)
        chunk = episode // self.chunk_size if template.is_per_episode else 0
        return row.get(f"{prefix}/chunk_index", chunk), row.get(f"{prefix}/file_index", 0)

    def is_reserved(self, episode: int) -> bool:
        """Whether info.json has a training split, and puts the episode in one for validation or tests instead."""
        spans = {name: re.fullmatch(r"(\d{1,18}):(\d{1,18})", span) for name, span in self._splits.items()}
        names = [name for name, span in spans.items() if span and int(span[1]) <= episode < int(span[2])]
        is_apart = any(name.startswith(("val", "test", "eval")) for name in names)
        return is_apart and "train" in spans and "train" not in names

    def file(self, episode: int, camera: str | None = None) -> Path:
        chunk, file = self.file_numbers(episode, camera)
        template = self.data_path if camera is None else self.video_path
        return self.folder.file(template.fill(camera=camera or "", chunk=chunk, file=file, episode=episode))

    # Features

    def declared(self, *dtypes: str) -> list[str]:
        return [name for name, feature in self.features.items() if str(feature.get("dtype")).lower() in dtypes]

    def shape(self, name: str) -> list[int]:
        shape = self.features.get(name, {}).get("shape")
        return shape if isinstance(shape, list) and all(type(size) is int and size > 0 for size in shape) else []

    def is_depth_map(self, name: str) -> bool:
        feature = self.features.get(name, {})
        places = [
            place for place in (feature, feature.get("info"), feature.get("video_info")) if isinstance(place, dict)
        ]
        return any(place.get(key) is True for place in places for key in ("is_depth_map", "video.is_depth_map"))

    def dimension_names(self, name: str) -> list[str]:
        return _flat_names(self.features.get(name, {}).get("names"))


def _flat_names(names: Any) -> list[str]:
    """Writers give a list, a list in a list, {"motors": [...]}, or each name's position."""
    if isinstance(names, Mapping):
        is_numbered = all(type(value) is int for value in names.values())
        names = sorted(names, key=names.__getitem__) if is_numbered else list(names.values())
    if isinstance(names, list):
        return [name for item in names for name in _flat_names(item)]
    return [] if names is None else [str(names)]


def _checked_episode(stored: Mapping[str, Any], file: Path, is_table: bool) -> dict[str, Any]:
    """Only the keys that are read, since some writers add kilobytes to each row."""
    episode = int(checked_number(stored.get("episode_index"), "episode_index", file, 0, _MOST_ID, True))
    length = int(checked_number(stored.get("length"), f"length (episode {episode})", file, 0, _MOST, True))
    tasks = stored.get("tasks") or []
    tasks = [str(task) for task in (tasks if isinstance(tasks, list) else [tasks]) if task is not None]
    row: dict[str, Any] = {"episode_index": episode, "length": length, "tasks": tasks}
    if not is_table:
        return row
    for key, value in stored.items():
        if value is None or not key.startswith(("data/", "data_", "videos/")):
            continue
        if key.endswith(("chunk_index", "file_index")):
            standard = re.sub(r"_(chunk|file)_index$", r"/\1_index", key)
            row[standard] = int(checked_number(value, f"{key} (episode {episode})", file, 0, _MOST, True))
        elif key.endswith(("/from_timestamp", "/to_timestamp")):
            row[key] = checked_number(value, f"{key} (episode {episode})", file, -0.1, _MOST)
    return row
