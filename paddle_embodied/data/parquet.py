"""Reads episodes out of parquet files, whatever types their writer chose."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import why_unreadable
from paddle_embodied.data.handles import LruCache

_SMALL_FILE = 1 << 18  # bytes. Opening such a file for each column would cost more than reading it


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{why_unreadable(path, error)}.") from None


def read_rows(path: Path) -> list[dict]:
    """A small table, without the statistics that LeRobot stores for each episode."""
    with _explained(path), pq.ParquetFile(path) as file:
        return file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")]).to_pylist()


def storage_type(kind: pa.DataType) -> pa.DataType:
    """What lies behind a tensor type or a dictionary encoding."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_numeric(kind: pa.DataType) -> bool:
    """Bytes never are, so a column of pickles is never looked into."""
    kind = storage_type(kind)
    while _is_list(kind):
        kind = kind.value_type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def is_text(kind: pa.DataType) -> bool:
    kind = storage_type(kind)
    if _is_list(kind):
        kind = kind.value_type
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_image_struct(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and "bytes" in {field.name for field in kind}


def to_array(column: pa.ChunkedArray, where: str) -> np.ndarray:
    """Numbers in their stored type, with an axis for each level of lists."""
    values, shape = column.combine_chunks(), [len(column)]
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    while _is_list(values.type):
        widths = np.unique([] if values.null_count else values.value_lengths())
        require(len(widths) == 1, f"{where} has empty rows, or rows of different widths.")
        shape.append(int(widths[0]))
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def to_matrix(column: pa.ChunkedArray, where: str) -> np.ndarray:
    """Float64 [rows, width]. An empty cell is NaN."""
    if not len(column):
        return np.zeros((0, 1))
    try:
        values = to_array(column, where).astype(np.float64)
    except (TypeError, ValueError):
        raise UserError(f"{where} holds {column.type}, not numbers.") from None
    return values.reshape(len(column), values.size // len(column))


def to_texts(column: pa.ChunkedArray) -> list[str]:
    """Of a cell that lists several, the first."""
    return [str((cell[0] if cell and isinstance(cell, list) else cell) or "") for cell in column.to_pylist()]


class Table:
    """One file, which may hold many episodes in any order. Only the row groups that are asked for are read."""

    def __init__(self, path: Path, holds_one_episode: bool) -> None:
        self.path = path
        self._columns = LruCache(8)
        with _explained(path):
            is_small = path.stat().st_size < _SMALL_FILE
            self._in_memory = pq.ParquetFile(pa.BufferReader(path.read_bytes())) if is_small else None
        with self._opened() as file:
            self.schema = file.schema_arrow
            self._starts = np.cumsum([0, *(file.metadata.row_group(i).num_rows for i in range(file.num_row_groups))])
            keys = [] if holds_one_episode else ["episode_index"]
            require(set(keys) <= set(self.schema.names), f"{path} has no episode_index column.")
            if "frame_index" in self.schema.names:
                keys.append("frame_index")
            table = file.read(keys, use_threads=False)
        columns = {key: to_matrix(table[key], f"{key} in {path}")[:, 0] for key in keys}
        for key, values in columns.items():
            require(np.all(np.abs(values) < 2**53), f"In {path}, '{key}' has an empty, infinite or enormous value.")
        self._order = np.lexsort([columns[key] for key in reversed(keys)]) if keys else np.arange(self._starts[-1])
        self._episodes = None if holds_one_episode else columns["episode_index"][self._order]
        self._counters = columns["frame_index"][self._order] if "frame_index" in columns else None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        """No descriptor stays open between reads."""
        with _explained(self.path):
            if self._in_memory:
                yield self._in_memory
            else:
                with pq.ParquetFile(self.path) as file:
                    yield file

    def __len__(self) -> int:
        return len(self._order)

    @property
    def episode_ids(self) -> list[int]:
        return [] if self._episodes is None else np.unique(self._episodes).astype(int).tolist()

    def _range_of(self, episode: int) -> slice:
        if self._episodes is None:
            return slice(None)
        return slice(*np.searchsorted(self._episodes, [episode, episode + 1]))

    def rows(self, episode: int) -> np.ndarray:
        """In the order of frame_index."""
        return self._order[self._range_of(episode)]

    def repeated_frames(self, episode: int) -> list[int]:
        """The values of frame_index that several rows have. A column that was never filled in does not count."""
        if self._counters is None:
            return []
        counters = self._counters[self._range_of(episode)]
        if counters[0] == counters[-1]:
            return []
        return np.unique(counters[1:][np.diff(counters) == 0]).astype(int).tolist()

    def take(self, name: str, rows: Sequence[int] | np.ndarray) -> pa.ChunkedArray:
        require(name in self.schema.names, f"{self.path} has no column '{name}'.")
        rows = np.asarray(rows)
        first, last = (self._starts.searchsorted([rows.min(), rows.max()], side="right") - 1).tolist()

        def load() -> pa.ChunkedArray:
            with self._opened() as file:
                return file.read_row_groups(range(first, last + 1), [name], use_threads=False)[name]

        column, places = self._columns.get((name, first, last), load), rows - self._starts[first]
        is_in_order = bool((places[1:] - places[:-1] == 1).all())
        return column.slice(places[0], len(places)) if is_in_order else column.take(places)
