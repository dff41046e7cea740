"""Cameras whose frames are cells of a parquet column: encoded bytes, the name of a file, or plain numbers."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.data import parquet, pixels


class ImageColumn:
    """`shape` is what the metadata declares. `find` turns a path in a cell into a file inside the dataset."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self.raw: pixels.RawPixels | None = None
        self.holds_depth = False
        self.why_unusable: str | None = None

    def examine(self, column: pa.ChunkedArray, find: Callable[[str], Path], where: str) -> None:
        """Learns from a few cells what the column holds."""
        cells = self._cells(column, find, where)
        if isinstance(cells[0], bytes):
            self.holds_depth = pixels.holds_depth(cells[0])
        elif not pixels.is_image_shape(cells[0].shape):
            self.why_unusable = f"holds arrays of shape {list(cells[0].shape)}, which are no pictures"
        else:
            fitted = pixels.RawPixels.fit([np.asarray(cell) for cell in cells])
            self.raw, self.why_unusable = (None, fitted) if isinstance(fitted, str) else (fitted, None)

    def frames(self, column: pa.ChunkedArray, find: Callable[[str], Path], where: str) -> np.ndarray:
        frames = []
        for cell in self._cells(column, find, where):
            if isinstance(cell, bytes):
                frames.append(pixels.decode_image(cell, where))
            elif self.raw and pixels.is_image_shape(cell.shape):
                frames.append(self.raw.to_rgb(cell, where))
            else:
                raise UserError(f"{where} is an array of shape {list(cell.shape)}, unlike the column's first cells.")
        return pixels.stack_frames(frames, where)

    def _cells(self, column: pa.ChunkedArray, find: Callable[[str], Path], where: str) -> list[bytes | np.ndarray]:
        if parquet.is_numeric(column.type):
            return [self._from_numbers(parquet.to_array(column.slice(row, 1), where)[0]) for row in range(len(column))]
        cells: list[bytes | np.ndarray] = []
        for cell in column.to_pylist():
            content = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
            if isinstance(content, str):
                require(len(content) < 4096 and "\0" not in content, f"{where} is text that names no file.")
                file = find(content)
                require(file.is_file(), f"{where} is the file {file}, which is missing.")
                content = file.read_bytes()
            cells.append(self._from_numbers(np.frombuffer(content, np.uint8)) if isinstance(content, bytes) else b"")
        return cells

    def _from_numbers(self, values: np.ndarray) -> bytes | np.ndarray:
        """A flat list is either an encoded image, or pixels in the declared shape."""
        if values.ndim != 1:
            return values
        is_encoded = values.dtype.kind in "iu" and pixels.is_encoded_image(values[:4].astype(np.uint8).tobytes())
        if not is_encoded and len(self.shape) > 1 and values.size == math.prod(self.shape):
            return values.reshape(self.shape)
        return values.astype(np.uint8).tobytes()
