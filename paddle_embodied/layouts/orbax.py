"""Orbax checkpoints, read through tensorstore and without JAX.

JAX models stack their layers along an array's first axis, and one compressed chunk spans all of them. tensorstore would
decode gigabytes for each layer. So a chunk is decoded as a stream, which moves on as the layers are asked for in turn.
"""

import collections
import contextlib
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddle_embodied.checkpoint.weights import Weights
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.hub import Folder

_TREE, _MANIFEST = "_METADATA", "manifest.ocdbt"
MARKS = (_TREE, _MANIFEST, "_sharding")  # a damaged folder may have only one
_BLOCK_BYTES = 2**20
_MEND = "Copy or download the whole folder again."


def is_orbax(folder: Folder, within: str = "") -> bool:
    return any(folder.has(f"{within}/{mark}".lstrip("/")) for mark in MARKS)


def _tensorstore() -> Any:
    try:
        import tensorstore
    except ImportError:
        raise UserError('An Orbax checkpoint needs tensorstore. Run: pip install "paddle-embodied[orbax]"') from None
    return tensorstore


class _StoredBytes(io.RawIOBase):
    """One value of a key-value store, from its start on."""

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key, self._position = store, key, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        def until(end: int | None) -> bytes:
            return self._store.read(self._key, byte_range=slice(self._position, end)).result().value

        try:
            found = until(self._position + len(buffer))
        except ValueError:  # the store tells no value's length, and refuses a range past its end
            found = until(None)
        buffer[: len(found)] = found
        self._position += len(found)
        return len(found)


class _Array:
    def __init__(self, array: Any) -> None:
        self._array, self.shape, self._dtype = array, tuple(array.shape), array.dtype.numpy_dtype
        stored = array.spec().to_json()["metadata"]
        self._chunk = stored.get("chunks")
        is_zstd = (stored.get("compressor") or {}).get("id") == "zstd"
        self._can_stream = is_zstd and stored["order"] == "C" and not stored["dtype"].startswith(">")
        self._separator = stored.get("dimension_separator", ".")
        self._streams: dict[tuple[int, ...], tuple[Any, int]] = {}  # by chunk, each with the row that comes next

    def _chunk_rows(self, index: tuple[int, ...], start: int, stop: int) -> np.ndarray:
        import pyarrow

        stream, position = self._streams.pop(index, (None, 0))
        if stream is None or position > start:
            stored = _StoredBytes(self._array.kvstore, self._separator.join(map(str, index)))
            stream, position = pyarrow.CompressedInputStream(io.BufferedReader(stored, _BLOCK_BYTES), "zstd"), 0
        rows = np.empty((stop - start, *self._chunk[1:]), self._dtype)
        for _ in range(start - position):
            stream.read(rows[:1].nbytes)
        if stream.readinto(rows.reshape(-1).view(np.uint8)) != rows.nbytes:
            raise ValueError("a chunk is missing or too short")
        if stop < self._chunk[0]:
            self._streams[index] = stream, stop
        return rows

    def rows(self, start: int, stop: int) -> np.ndarray:
        if not self._can_stream:  # Orbax's defaults can
            return self._array[start:stop].read().result()
        found = np.empty((stop - start, *self.shape[1:]), self._dtype)
        height, widths = self._chunk[0], self._chunk[1:]
        step = max(1, _BLOCK_BYTES // found[:1].nbytes)
        corners = list(itertools.product(*map(range, itertools.repeat(0), self.shape[1:], widths)))
        row = start
        while row < stop:
            number, first = divmod(row, height)
            count = min(step, stop - row, height - first)
            for corner in corners:
                index = (number, *(at // width for at, width in zip(corner, widths, strict=True)))
                columns = (slice(at, at + width) for at, width in zip(corner, widths, strict=True))
                part = found[(slice(row - start, row - start + count), *columns)]
                part[...] = self._chunk_rows(index, first, first + count)[tuple(map(slice, part.shape))]
            row += count
        return found


class OrbaxArrays:
    """The arrays of one saved tree. A name is the keys that lead to an array, joined by dots.

    The names come from one small file. For anything more, a folder on the hub is downloaded.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        require(folder.has(_TREE), f"{folder} is a part of an Orbax checkpoint, without its {_TREE}. {_MEND}")
        stored = folder.read_json(_TREE)
        tree = stored.get("tree_metadata") if isinstance(stored, dict) else None
        if not tree or not isinstance(tree, dict):
            raise UserError(f"{folder.location(_TREE)} lists no arrays. {_MEND}")
        self._driver = "zarr3" if stored.get("use_zarr3") else "zarr"
        paths = [".".join(re.findall(r"'([^']*)'", keys)) for keys in tree]
        # Flax's NNX puts each array under a last key `value`. A layer may have that name too.
        ending = ".value" if all(path.endswith(".value") for path in paths) else ""
        self._paths = {path.removesuffix(ending): path for path in paths}
        self.names = list(self._paths)
        adapters = sum("lora" in name for name in self.names)
        require(
            folder.has(_MANIFEST),
            f"{folder} lists {len(paths)} arrays{f', {adapters} of them LoRA adapters,' * bool(adapters)} and lacks "
            f"{_MANIFEST}, which says where they are. {_MEND}",
        )

    @contextlib.contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            cause = str(error).partition(" [")[0][:200]  # tensorstore adds its source lines and the whole spec
            raise UserError(f"{self.folder} is damaged or incomplete: cannot read {name} ({cause}). {_MEND}") from None

    @functools.cached_property
    def _arrays(self) -> dict[str, _Array]:
        tensorstore, arrays = _tensorstore(), {}
        base = {"driver": "file", "path": f"{self.folder.fetch(self.folder.files)}/"}
        for name, path in self._paths.items():
            spec = {"driver": self._driver, "kvstore": {"driver": "ocdbt", "base": base, "path": f"{path}/"}}
            with self._explained(name):
                array = tensorstore.open(spec | {"fill_missing_data_reads": False}, read=True, open=True).result()
            arrays[name] = _Array(array)
        return arrays

    def shape(self, name: str) -> tuple[int, ...]:
        return self._arrays[name].shape

    def read(self, name: str, layer: int | None = None) -> np.ndarray:
        """The whole array, or one place of its first axis."""
        array = self._arrays[name]
        with self._explained(name):
            return array.rows(0, array.shape[0]) if layer is None else array.rows(layer, layer + 1)[0]


class Rule(NamedTuple):
    array: str
    tensor: str  # with `{}` for the layer's number, if the array is a stack of layers
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray


class RenamedArrays(Weights):
    """The tensors that the rules make. An array that no rule knows keeps its name, and so is reported as unknown."""

    def __init__(self, arrays: OrbaxArrays, rules: Sequence[Rule]) -> None:
        rules = [rule for rule in rules if rule.array in arrays.names]
        self.arrays, self.path = arrays, str(arrays.folder)
        self.uses = collections.Counter(rule.array for rule in rules)
        self.shapes = {name: arrays.shape(name) for name in arrays.names if name not in self.uses}
        self._sources: dict[str, tuple[Rule, int | None]] = {}
        self._last: dict[tuple[str, int | None], np.ndarray] = {}  # for the next tensor, if that is made of it too
        for rule in rules:
            shape, is_stack = arrays.shape(rule.array), "{}" in rule.tensor
            try:
                converted = rule.convert(np.broadcast_to(np.float32(0), shape[is_stack:])).shape
                layers = range(shape[0]) if is_stack else [None]
            except (ValueError, IndexError, TypeError):
                raise UserError(f"{rule.array} in {self.path} has a shape that is not known: {list(shape)}.") from None
            for layer in layers:
                self.shapes[rule.tensor.format(layer)] = converted
                self._sources[rule.tensor.format(layer)] = rule, layer

    def stored(self, array: str, layer: int | None) -> np.ndarray:
        return self.arrays.read(array, layer)

    def read(self, name: str) -> np.ndarray:
        rule, layer = self._sources[name]
        array = self._last.pop((rule.array, layer), None)
        if array is None:
            self._last.clear()
            array = self.stored(rule.array, layer)
            if self.uses[rule.array] > 1:
                self._last[rule.array, layer] = array
        return rule.convert(array)
