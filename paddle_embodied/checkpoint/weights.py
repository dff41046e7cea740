"""Named tensors on disk, read one at a time."""

import abc
import contextlib
import functools
import glob
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (lets NumPy, and so safetensors, hold bfloat16)
import numpy as np
import safetensors

from paddle_embodied.checkpoint.torch_files import SUFFIXES, TorchFile
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.files import why_unreadable
from paddle_embodied.core.hub import Folder, inside, open_folder


class Change(NamedTuple):
    """What an adapter does to a float32 tensor of this shape."""

    shape: tuple[int, ...]
    apply: Callable[[np.ndarray], np.ndarray]


class Weights(abc.ABC):
    path: Path | str  # for messages
    shapes: dict[str, tuple[int, ...]]
    changes: Mapping[str, Change] = {}  # by any of a tensor's names, so only a weight map can pair them with `shapes`

    @abc.abstractmethod
    def read(self, name: str) -> np.ndarray: ...


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Callers open a file for each read, so that its mapped pages do not pile up in their memory."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{why_unreadable(path, error)}.") from None


class SafetensorsWeights(Weights):
    """Names and shapes come from the files' headers. Files on the hub are fetched at the first `read`."""

    def __init__(self, folder: Folder, files: Sequence[str], path: str) -> None:
        self.path, self.shapes = path, {}
        self._folder = folder
        self._files: dict[str, str] = {}
        for file in files:
            require(folder.has(file), f"{folder.location(file)} is missing. Is the download complete?")
            for name, shape in folder.tensor_shapes(file).items():
                require(name not in self._files, f"{name} is in both {file} and {self._files.get(name)}, in {folder}.")
                self.shapes[name], self._files[name] = shape, file

    @functools.cached_property
    def _root(self) -> Path:
        return self._folder.fetch(sorted(set(self._files.values())))

    def read(self, name: str) -> np.ndarray:
        with opened(self._root / self._files[name]) as tensors:
            return tensors.get_tensor(name)


class TorchWeights(Weights):
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, TorchFile(path)
        self.shapes = {name: tensor.shape for name, tensor in self._file.tensors.items()}

    def read(self, name: str) -> np.ndarray:
        return self._file.read(name)


def _shards(folder: Folder, index: str) -> list[str]:
    stored = folder.read_json(index)
    shards = stored.get("weight_map") if isinstance(stored, dict) else None
    if not isinstance(shards, dict):
        raise UserError(f"{folder.location(index)} has no `weight_map`. Download it again.")
    return sorted({posixpath.join(posixpath.dirname(index), inside(folder, shard)) for shard in shards.values()})


def _weight_files(folder: Folder, within: str) -> list[str]:
    """A folder stands for its safetensors, else a diffusers pipeline's `transformer/`, else its one PyTorch file."""
    if within.endswith(".index.json"):
        return _shards(folder, within)
    if within and within in folder.glob(glob.escape(within)):
        return [within]

    def found(pattern: str) -> list[str]:
        return folder.glob(posixpath.join(glob.escape(within), pattern))

    has_transformer = bool(found("transformer/*.safetensors"))
    if indexes := found("*.safetensors.index.json"):
        shards = _shards(folder, indexes[0])
        # A pipeline may have an index at its root for language-model servers, which spans several of its networks.
        if not has_transformer or all(posixpath.dirname(shard) == within for shard in shards):
            return shards
    elif files := found("model.safetensors") or found("*.safetensors"):  # LeRobot keeps statistics in such files too
        return files
    if has_transformer:
        return _weight_files(folder, posixpath.join(within, "transformer"))
    files, where = [file for file in found("*") if file.endswith(SUFFIXES)], folder.location(within)
    require(len(files) < 2, f"{where} has several PyTorch files: {brief(map(posixpath.basename, files))}. Give one.")
    if not files:
        inner = sorted({posixpath.dirname(file) for file in found("*/*.safetensors")})
        hint = f"Give one of its sub-folders: {brief(inner)}." if inner else "Is the download complete?"
        raise UserError(f"{where} has no .safetensors, .pt or .pth weights. {hint}")
    return files


def weights_in(folder: Folder, within: str = "") -> Weights:
    """Weights that are not one of our checkpoints. `within` is a file, an index or a sub-folder."""
    files = _weight_files(folder, within)
    if files and files[0].endswith(SUFFIXES):
        return TorchWeights(folder.path(files[0]))
    return SafetensorsWeights(folder, files, folder.location(within))


def open_weights(path: Path) -> Weights:
    return weights_in(*open_folder(path, "file of weights"))


class MergedAdapters(Weights):
    """The same weights with each LoRA adapter added into its layer."""

    def __init__(self, base: Weights, scale: float) -> None:
        self.base, self.scale, self.path = base, scale, base.path
        self.shapes = {name: shape for name, shape in base.shapes.items() if ".lora." not in name}

    def read(self, name: str) -> np.ndarray:
        weight, adapter = self.base.read(name), name.removesuffix(".weight") + ".lora"
        if f"{adapter}.A" not in self.base.shapes:
            return weight
        return weight.astype(np.float32) + self.scale * self.base.read(f"{adapter}.A") @ self.base.read(f"{adapter}.B")
