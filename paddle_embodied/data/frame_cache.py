"""Decoded, resized frames on disk, shared by ranks, workers and later runs.

A block of frames is one file that appears whole or not at all, named after the source files' sizes and times. A full
cache stops growing instead of evicting: under shuffling, an evicted block would be decoded again for a single frame.
"""

import contextlib
import os
import shutil
import struct
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from paddle_embodied.core.files import cache_root, digest, replacing
from paddle_embodied.data.dataset import Episode
from paddle_embodied.transforms.images import PIXEL_STEPS, resize

FORMAT_VERSION = 1
BLOCK = 16  # frames
_LONGEST_FILL = 512  # frames decoded for one miss
_HEADER = struct.Struct("<4I")  # frames, height, width, bytes a value

Size = tuple[int, int, str] | None


def _decode(episode: Episode, camera: str, indices: Sequence[int], size: Size) -> np.ndarray:
    frames = episode.frames(camera, indices)
    return frames if size is None else resize(frames, *size)


class FrameCache:
    def __init__(self, gigabytes: float) -> None:
        self.root, self.limit = cache_root() / "frames", int(gigabytes * 1e9)
        self._is_full = self.limit == 0
        self._folders: dict[tuple, str] = {}

    def make_room(self, in_use: Collection[str]) -> None:
        """Before a run: counts the cache, and removes the longest unused datasets until half the limit is free."""
        if not self.limit:
            return
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / "lock"):
            for key in in_use:
                (self.root / key).mkdir(exist_ok=True)
                os.utime(self.root / key)
            folders = sorted((p for p in self.root.iterdir() if p.is_dir()), key=lambda p: p.stat().st_mtime)
            sizes = {folder: _size_of(folder) for folder in folders}
            for folder in folders:
                if sum(sizes.values()) > (self.limit if folder.name in in_use else self.limit / 2):
                    shutil.rmtree(folder, ignore_errors=True)
                    del sizes[folder]
            (self.root / "used").write_text(str(sum(sizes.values())))

    def frames(self, key: str, episode: Episode, camera: str, indices: Sequence[int], size: Size) -> np.ndarray:
        """The same values as decoding and resizing. `key` changes whenever the dataset does."""
        if not self.limit:
            return _decode(episode, camera, indices, size)
        if (key, camera, size) not in self._folders:
            self._folders[key, camera, size] = str(self.root / key / digest(FORMAT_VERSION, camera, size))
        prefix = f"{self._folders[key, camera, size]}/{episode.id}"
        found = []
        for index in indices:
            frame = _read(prefix, index)
            if frame is None and not self._is_full:
                self._fill(prefix, episode, camera, index, size)
                frame = _read(prefix, index)
            if frame is None:
                return _decode(episode, camera, indices, size)
            found.append(frame)
        stored = found[0][None] if len(found) == 1 else np.stack(found)
        return (
            stored if stored.dtype == np.uint8 else np.multiply(stored, np.float32(1 / PIXEL_STEPS), dtype=np.float32)
        )

    def _fill(self, prefix: str, episode: Episode, camera: str, index: int, size: Size) -> None:
        """Stores the frame's block, and the others that lie between the same two keyframes."""
        dataset, own = episode.dataset, index // BLOCK
        stride = dataset.config.frame_stride
        run = dataset.reader.decoded_together(episode.id, dataset.stored_name(camera), index * stride)
        start, stop = max(run.start // stride, index - _LONGEST_FILL), min(run.stop // stride, index + _LONGEST_FILL)
        for block in range(min(own, -(-start // BLOCK)), max(own + 1, -(-stop // BLOCK))):
            path = Path(f"{prefix}-{block}")
            if not self._is_full and (block == own or not path.exists()):
                indices = range(block * BLOCK, min(len(episode), (block + 1) * BLOCK))
                self._store(path, _decode(episode, camera, indices, size))

    def _store(self, path: Path, frames: np.ndarray) -> None:
        stored = frames if frames.dtype == np.uint8 else (frames * PIXEL_STEPS).astype(np.uint16)
        try:
            self._is_full = not self._reserve(stored.nbytes + _HEADER.size)
            if not self._is_full:
                with replacing(path, durable=False) as temporary, temporary.open("wb") as file:
                    file.write(_HEADER.pack(*stored.shape[:3], stored.itemsize))
                    file.write(stored.data)
        except OSError:  # a full disk is a full cache
            self._is_full = True

    def _reserve(self, count: int) -> bool:
        self.root.mkdir(parents=True, exist_ok=True)
        ledger = self.root / "used"
        with FileLock(self.root / "lock").acquire(poll_interval=0.002):
            used = int(ledger.read_text() or 0) if ledger.exists() else 0
            if used + count > self.limit:
                return False
            ledger.write_text(str(used + count))
        return True


def _size_of(folder: Path) -> int:
    total = 0
    for file in folder.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def _read(prefix: str, index: int) -> np.ndarray | None:
    """None if the block is absent or was cut short."""
    try:
        with open(f"{prefix}-{index // BLOCK}", "rb", buffering=0) as file:
            count, height, width, depth = _HEADER.unpack(file.read(_HEADER.size))
            length = height * width * 3 * depth
            if not length or os.fstat(file.fileno()).st_size != _HEADER.size + count * length:
                return None
            raw = os.pread(file.fileno(), length, _HEADER.size + index % BLOCK * length)
    except (OSError, struct.error):
        return None
    return np.frombuffer(raw, np.uint8 if depth == 1 else np.uint16).reshape(height, width, 3)
