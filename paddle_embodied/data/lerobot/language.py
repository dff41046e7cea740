"""The instructions and subtasks of a LeRobot dataset."""

import bisect
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from paddle_embodied.core.errors import UserError, require, unknown
from paddle_embodied.data import parquet
from paddle_embodied.data.lerobot.metadata import Metadata
from paddle_embodied.data.reader import comparable

EPISODE_LIST = "tasks"  # the key for the text beside each episode in the metadata
_TEXT_NAME = re.compile(r"task|instruction|language|prompt|annotation", re.IGNORECASE)
_MAIN_ANNOTATION = re.compile(r"task_description|instruction|language", re.IGNORECASE)


class Instructions:
    def __init__(self, metadata: Metadata, types: Mapping[str, pa.DataType], key: str | None) -> None:
        self.metadata, self.is_chosen = metadata, key is not None
        usable = [name for name, kind in types.items() if parquet.is_text(kind) or parquet.is_numeric(kind)]
        # GR00T's datasets say in modality.json which column to read. One annotation only marks episodes as valid.
        annotated = {name: column for name, column in metadata.annotations.items() if column in usable}
        annotations = sorted(
            (name for name in annotated if "valid" not in name), key=lambda name: not _MAIN_ANNOTATION.search(name)
        )
        texts = [name for name in usable if _TEXT_NAME.search(name) and parquet.is_text(types[name])]
        indexed = [name for name in usable if name.startswith("annotation.") and _MAIN_ANNOTATION.search(name)]
        has_standard_text = any(metadata.tasks.values()) or any(any(row["tasks"]) for row in metadata.episodes.values())
        if key is None:
            key = annotated[annotations[0]] if annotations else texts[0] if texts and not has_standard_text else None
        elif key not in (*usable, "task_index", EPISODE_LIST):
            raise unknown("column in data.instruction_key:", key, {*usable, EPISODE_LIST})
        self.key = key or "task_index"
        others = dict.fromkeys([*(annotated[name] for name in annotations), *texts, *indexed])
        self.other_keys = [name for name in others if name not in (self.key, "task_index")]

    def read(self, episode: int, table: parquet.Table, rows: np.ndarray) -> list[str]:
        listed = self.metadata.episodes[episode]["tasks"]
        if self.key in ("task_index", EPISODE_LIST) and self.key not in table.schema.names:
            return (listed[:1] or [""]) * len(rows)
        column = table.take(self.key, rows)
        if parquet.is_text(column.type) and self.key != "task_index":
            return parquet.to_texts(column)
        indices = parquet.to_matrix(column, f"'{self.key}' of episode {episode}")[:, 0].tolist()
        texts = {index: self._text(index, episode) for index in set(indices)}
        return [texts[index] for index in indices]

    def _text(self, index: float, episode: int) -> str:
        tasks, listed = self.metadata.tasks, self.metadata.episodes[episode]["tasks"]
        text = tasks.get(index)  # type: ignore[call-overload]
        if text is None and tasks and (self.key != "task_index" or len(listed) != 1):
            raise UserError(
                f"Episode {episode} has {index:g} in '{self.key}', and the list of tasks has no such index. "
                "Mend the list, or set data.instruction_key or data.instruction."
            )
        return text or next(iter(listed), "")

    def compare_with_episode_list(self, episode: int, used: list[str]) -> str | None:
        """The text is stored twice. Raises if the two name different tasks; returns a warning if one was reworded."""
        listed = self.metadata.episodes[episode]["tasks"]
        differing = [text for text in dict.fromkeys(used) if comparable(text) not in map(comparable, listed)]
        if self.is_chosen or self.key != "task_index" or not listed or not differing:
            return None
        both = f"episode {episode} is '{differing[0]}' by its task_index, and '{listed[0]}' in the list of episodes"
        is_other_task = listed[0] in self.metadata.tasks.values() and not set(listed) & set(used)
        if is_other_task:
            raise UserError(
                f"The task of {both}. Say which is right with data.instruction_key=task_index or ={EPISODE_LIST}."
            )
        return both


LIST_FILE = "meta/subtasks.parquet"


def read_subtasks(table: parquet.Table, rows: np.ndarray, key: str, fetch: Callable[[str], Path]) -> list[str]:
    if key not in table.schema.names:
        raise unknown("column in data.subtask_key:", key, table.schema.names)
    column = table.take(key, rows)
    if parquet.is_text(column.type):
        return parquet.to_texts(column)
    if parquet.is_numeric(column.type):
        return _from_list(parquet.to_matrix(column, f"'{key}' in {table.path}")[:, 0], fetch(LIST_FILE), key)
    seconds = parquet.to_matrix(table.take("timestamp", rows), f"'timestamp' in {table.path}")[:, 0]
    try:
        # Every frame repeats all of its episode's annotations. A subtask holds until the next one starts.
        notes = [note for note in column[0].as_py() or () if note["style"] == "subtask"]
        notes.sort(key=lambda note: note["timestamp"])
        starts, texts = [note["timestamp"] for note in notes], ["", *(note["content"] or "" for note in notes)]
    except (KeyError, TypeError):
        raise UserError(f"'{key}' in {table.path} holds neither text nor timed annotations.") from None
    return [texts[bisect.bisect_right(starts, second + 1e-4)] for second in seconds]


def _from_list(numbers: np.ndarray, file: Path, key: str) -> list[str]:
    """A number below 0, or an empty cell, marks a frame without a subtask."""
    require(file.is_file(), f"'{key}' holds numbers, and there is no {file} to say what they mean.")
    texts = {}
    for row in parquet.read_rows(file):
        texts[row.get("subtask_index")] = next((value for value in row.values() if isinstance(value, str)), "")
    for number in np.unique(numbers[numbers >= 0]):
        require(number in texts, f"'{key}' has the value {number:g}, and {file} has no such subtask_index.")
    return [texts[number] if number >= 0 else "" for number in numbers]
