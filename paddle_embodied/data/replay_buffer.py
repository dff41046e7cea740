"""Zarr replay buffers, as Diffusion Policy and UMI write them: all episodes end to end, in a folder or a zip file."""

import contextlib
import functools
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.files import why_unreadable
from paddle_embodied.core.registry import register_reader
from paddle_embodied.data import pixels
from paddle_embodied.data.handles import OpenFiles
from paddle_embodied.data.reader import Reader, is_hidden

ENDS = "meta/episode_ends"
_DESCRIPTIONS = (".zarray", "zarr.json")  # of an array, in zarr's formats 2 and 3
_STATES = ("state", "obs", "robot_eef_pose")
_UMI_ARM = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
_IMAGE_CODECS = [f"imagecodecs_{name}" for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp")]
# Zarr runs whichever codec a file names, and one of them unpickles. So only these, which hold plain numbers, may run.
_SAFE_CODECS = {
    *("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "shuffle", "bytes", "transpose", "sharding_indexed"),
    *("delta", "quantize", "bitround", "fixedscaleoffset", "crc32", "crc32c", "adler32", "fletcher32"),
    *_IMAGE_CODECS,
}


def roots_among(names: Sequence[str]) -> list[str]:
    """Where replay buffers lie in a list of files: empty text, or a folder with its slash."""
    endings = [f"{ENDS}/{file}" for file in _DESCRIPTIONS]
    roots = {name.removesuffix(ending) for name in names for ending in endings if f"/{name}".endswith(f"/{ending}")}
    return sorted(root for root in roots if not is_hidden(Path(root)))


@functools.cache
def _zarr() -> Any:
    try:
        import imagecodecs.numcodecs
        import zarr
    except ImportError as error:
        raise UserError(f'A zarr dataset needs {error.name}. Run: pip install "paddle-embodied[zarr]"') from None
    imagecodecs.numcodecs.register_codecs(_IMAGE_CODECS, verbose=False)
    return zarr


def _codecs(metadata: Any) -> Iterator[str]:
    """Also those inside a shard."""
    if isinstance(metadata, list | tuple):
        for item in metadata:
            yield from _codecs(item)
    elif isinstance(metadata, dict):
        yield from (str(metadata[key]).removeprefix("numcodecs.") for key in ("id", "name") if key in metadata)
        for key in ("compressor", "filters", "codecs", "index_codecs", "configuration"):
            yield from _codecs(metadata.get(key))


class _Store:
    """An open folder or zip file."""

    def __init__(self, path: Path, root: str) -> None:
        storage = _zarr().storage
        self._store = storage.LocalStore(path, read_only=True) if path.is_dir() else storage.ZipStore(path, mode="r")
        self._root = root
        self._arrays: dict[str, Any] = {}

    def array(self, name: str) -> Any:
        """Nothing of it is decoded yet. A `UserError` says why it cannot be, as the end of a sentence."""
        if name not in self._arrays:
            try:
                array = _zarr().open_array(self._store, path=self._root + name, mode="r")
            except Exception as error:  # each codec and data type raises its own kind
                raise UserError(f"cannot be opened ({type(error).__name__}: {str(error)[:150]})") from None
            unsafe = sorted(set(_codecs(array.metadata.to_dict())) - _SAFE_CODECS)
            require(not unsafe, f"is stored with the codec {brief(unsafe)}, which is never run. Store it with blosc")
            require(array.dtype.kind in "fiub" and array.ndim, "holds no rows of numbers")
            self._arrays[name] = array
        return self._arrays[name]

    def close(self) -> None:
        if self._arrays:  # a zip file that was never read cannot be closed
            self._store.close()


@register_reader("zarr")
class ReplayBufferReader(Reader):
    """Columns and cameras are named by their path under `data/`. The files state no frame rate and no instruction."""

    @staticmethod
    def recognises(path: Path) -> bool:
        return (path / ENDS).is_dir() or (path.is_file() and path.suffix.lower() == ".zip")

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._open = OpenFiles()
        names = self._list_files()
        roots = roots_among(names)
        require(roots, f"{path} is no zarr replay buffer, since it has no {ENDS}. Unpack it, if it is another dataset.")
        require(len(roots) == 1, f"{path} holds several replay buffers: {brief(roots)}. Give one as a folder.")
        self._root = roots[0]
        self._files = frozenset(name.removeprefix(self._root) for name in names if name.startswith(self._root))
        ends = self._rows(ENDS, range(self._array(ENDS).shape[0])).ravel()
        is_ordered = ends.dtype.kind in "iu" and len(ends) and (np.diff(ends.astype(np.int64), prepend=0) >= 0).all()
        require(is_ordered, f"In {path}, {ENDS} must be whole numbers that never fall, and is {brief(ends.tolist())}.")
        self._steps = [range(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
        self.lengths = dict(enumerate(map(len, self._steps)))
        self._describe()
        self._choose_columns()
        if (path.parent / "videos").is_dir() and not self.cameras:
            self.warnings.append("The videos beside it are not read. Diffusion Policy's conversion puts them inside.")

    def _list_files(self) -> list[str]:
        if self.path.is_dir():
            return [file.relative_to(self.path).as_posix() for file in self.path.rglob("*")]
        try:
            with zipfile.ZipFile(self.path) as archive:
                return archive.namelist()
        except (OSError, zipfile.BadZipFile) as error:
            raise UserError(f"{why_unreadable(self.path, error)}.") from None

    def _describe(self) -> None:
        self.cameras, self.columns = [], []
        self._raw: dict[str, pixels.RawPixels] = {}
        self._optional: dict[str, str] = {}
        self._unusable: dict[str, str] = {}  # also what is no camera, so that asking for it gives the reason
        groups = {parent.as_posix() for file in self._described() for parent in file.parents}
        for name in (file.as_posix() for file in self._described() if file.as_posix() not in groups):
            with self._store() as store:
                try:
                    shape = store.array(f"data/{name}").shape
                except UserError as error:
                    self._unusable[name] = str(error)
                    continue
            if shape[0] != self._steps[-1].stop:
                self._unusable[name] = f"has {shape[0]} rows, and the episodes have {self._steps[-1].stop}"
            elif len(shape) == 4 and pixels.is_image_shape(shape[1:]):
                self._add_camera(name, shape[0])
            else:
                self.columns.append(name)

    def _described(self) -> list[Path]:
        """The arrays under `data/`, and in format 3 also the groups."""
        files = (Path(name) for name in self._files if name.startswith("data/") and name.endswith(_DESCRIPTIONS))
        found = (file.parent.relative_to("data") for file in files if file.name in _DESCRIPTIONS)
        return sorted(path for path in found if path.parts and not is_hidden(path))

    def _add_camera(self, name: str, rows: int) -> None:
        array = self._array(f"data/{name}")
        if array.dtype == np.uint8:
            fitted: pixels.RawPixels | str = pixels.RawPixels(255)
        else:
            fitted = pixels.RawPixels.fit(list(self._rows(f"data/{name}", [0, rows // 2, rows - 1])))
        if isinstance(fitted, str):
            self._unusable[name] = fitted
            return
        self._raw[name] = fitted
        if reason := pixels.why_not_a_view(name):
            self._optional[name] = reason
        else:
            self.cameras.append(name)

    def _choose_columns(self) -> None:
        """UMI stores only the grippers' poses, and learns those from the present one on as its actions."""
        arms = sorted(match[1] for name in self.columns if (match := re.fullmatch(r"(robot\d+)_eef_pos", name)))
        poses = tuple(f"{arm}_{part}" for arm in arms for part in _UMI_ARM)
        stored = {*self.columns, *self._unusable}
        self.state_keys = next(((key,) for key in _STATES if key in stored), poses or _STATES[:1])
        self.action_keys = poses if poses and "action" not in stored else ("action",)
        for key in (*self.action_keys, *self.state_keys):
            if key in self._unusable:
                raise UserError(f"In {self.path}, data/{key} {self._unusable[key]}.")

    @contextlib.contextmanager
    def _store(self) -> Iterator[_Store]:
        with self._open.use(self.path, lambda: _Store(self.path, self._root)) as store:
            yield store

    def _array(self, name: str) -> Any:
        with self._store() as store:
            try:
                return store.array(name)
            except UserError as error:
                raise UserError(f"In {self.path}, {name} {error}.") from None

    def _chunk_files(self, name: str, rows: Sequence[int]) -> list[str]:
        array = self._array(name)
        first, *others = array.shards or array.chunks
        across = [range(-(-size // chunk)) for size, chunk in zip(array.shape[1:], others, strict=True)]
        places = itertools.product(sorted({row // first for row in rows}), *across)
        return [f"{name}/{array.metadata.encode_chunk_key(place)}" for place in places]

    def _require_chunks(self, name: str, rows: Sequence[int]) -> None:
        """Zarr reads a chunk that is missing as zeros."""
        missing = [file for file in self._chunk_files(name, rows) if file not in self._files]
        require(
            not missing,
            f"{self.path} lacks {brief(missing, 3)}. Copy it again. If those rows are meant to be zeros, write it "
            "with write_empty_chunks=True.",
        )

    def _rows(self, name: str, rows: Sequence[int]) -> np.ndarray:
        self._require_chunks(name, rows)
        with self._store() as store:
            try:
                return store.array(name).oindex[np.array(rows, int)]
            except Exception as error:  # each codec raises its own kind, and Blosc's text differs from call to call
                raise UserError(f"In {self.path}, {name} is damaged ({type(error).__name__}). Copy it again.") from None

    def read(self, episode: int, columns: Sequence[str]) -> list[np.ndarray]:
        steps = self._steps[episode]
        require(steps, f"Episode {episode} in {self.path} is empty.")
        return [self._rows(f"data/{name}", steps).reshape(len(steps), -1).astype(np.float64) for name in columns]

    def instructions(self, episode: int) -> list[str]:
        return [""] * self.lengths[episode]

    def frames(self, episode: int, camera: str, indices: Sequence[int]) -> np.ndarray:
        rows = self._rows(f"data/{camera}", [self._steps[episode][index] for index in indices])
        return np.stack([self._raw[camera].to_rgb(row, f"'{camera}' of {self.path}") for row in rows])

    def decoded_together(self, episode: int, camera: str, index: int) -> range:
        steps, size = self._steps[episode], self._array(f"data/{camera}").chunks[0]
        first = steps[index] // size * size - steps.start
        return range(max(first, 0), min(first + size, len(steps)))

    def _files_of(self, episode: int, names: Sequence[str]) -> list[Path]:
        if self.path.is_file():
            return [self.path]
        chunks = [file for name in names for file in self._chunk_files(f"data/{name}", self._steps[episode])]
        ends = self._chunk_files(ENDS, [episode])
        return [self.path / self._root / file for file in (*ends, *chunks)]

    def files(self, episode: int, cameras: Sequence[str]) -> list[Path]:
        return self._files_of(episode, [*self.columns, *cameras])

    def frame_files(self, episode: int, camera: str) -> list[Path]:
        return self._files_of(episode, [camera])

    def check(self, episode: int, cameras: Sequence[str]) -> list[str]:
        for camera in cameras:
            self._require_chunks(f"data/{camera}", self._steps[episode])
        return []

    def optional_cameras(self) -> dict[str, str]:
        return self._optional

    def unusable_cameras(self) -> dict[str, str]:
        return self._unusable

    def measured_fps(self, episode: int) -> float | None:
        if "timestamp" not in self.columns:
            return None
        seconds = self.read(episode, ["timestamp"])[0][:, 0]
        return float((len(seconds) - 1) / (seconds[-1] - seconds[0])) if seconds[-1] > seconds[0] else None
