"""Named tensors on disk, read one at a time."""

import abc
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets NumPy, and so safetensors, hold bfloat16)
import numpy as np
import safetensors

from paddle_embodied.checkpoint.torch_files import SUFFIXES, TorchFile
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.files import read_json, why_unreadable


class Weights(abc.ABC):
    path: Path
    shapes: dict[str, tuple[int, ...]]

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
    """A file, or a folder of files with or without an index."""

    def __init__(self, path: Path) -> None:
        self.path, self.shapes = path, {}
        self._files: dict[str, Path] = {}
        for file in [path] if path.is_file() else self._files_in(path):
            with opened(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118  (it is not a mapping)
                    require(name not in self._files, f"{name} is in both {file} and {self._files.get(name)}.")
                    self.shapes[name], self._files[name] = tuple(tensors.get_slice(name).get_shape()), file

    @staticmethod
    def _files_in(folder: Path) -> list[Path]:
        if indexes := sorted(folder.glob("*.safetensors.index.json")):
            index = read_json(indexes[0])
            shards = index.get("weight_map") if isinstance(index, dict) else None
            if not isinstance(shards, dict):
                raise UserError(f"{indexes[0]} has no `weight_map`. Download it again.")
            return [folder / name for name in sorted({Path(str(shard)).name for shard in shards.values()})]
        # LeRobot keeps its statistics beside the model, in safetensors files too.
        files = sorted(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors"))
        require(files, f"{folder} has no .safetensors, .pt or .pth weights. Is the download complete?")
        return files

    def read(self, name: str) -> np.ndarray:
        with opened(self._files[name]) as tensors:
            return tensors.get_tensor(name)


class TorchWeights(Weights):
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, TorchFile(path)
        self.shapes = {name: tensor.shape for name, tensor in self._file.tensors.items()}

    def read(self, name: str) -> np.ndarray:
        return self._file.read(name)


def open_weights(path: Path) -> Weights:
    """Weights that are not one of our checkpoints.

    A folder stands for its safetensors, else its `transformer/` as in a diffusers pipeline, else its one PyTorch file.
    """
    if not path.is_dir():
        return TorchWeights(path) if path.suffix in SUFFIXES else SafetensorsWeights(path)
    if any(path.glob("*.safetensors*")):
        return SafetensorsWeights(path)
    if any(path.glob("transformer/*.safetensors*")):
        return SafetensorsWeights(path / "transformer")
    files = sorted(file for file in path.iterdir() if file.suffix in SUFFIXES and file.is_file())
    require(len(files) < 2, f"{path} has several PyTorch files: {brief(file.name for file in files)}. Give one.")
    return TorchWeights(files[0]) if files else SafetensorsWeights(path)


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
