"""Writes a checkpoint: each rank its own shards, into a hidden folder that gets its name once all is on the disk."""

import concurrent.futures
import math
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from paddle_embodied.checkpoint.meeting import Meeting
from paddle_embodied.checkpoint.reading import (
    FORMAT_VERSION,
    FROZEN,
    MANIFEST,
    WHOLE_VERSION,
    Checkpoint,
    checksum,
    manifest_checksum,
)
from paddle_embodied.checkpoint.retention import Retention
from paddle_embodied.core.errors import RankError, UserError, require
from paddle_embodied.core.files import sync, write_json
from paddle_embodied.distributed.sharding.optimizer import ShardedOptimizer
from paddle_embodied.ops import devices

FILE_BYTES = 1 << 26  # a file is closed once it passes this, which bounds what writing it copies

_RESCUE_SECONDS = 1800.0  # for a rank to write its shards after an error
_NEW_FROZEN = "frozen"  # inside the hidden folder

Pieces = Iterator[tuple[str, np.ndarray]]


class _Unfinished(NamedTuple):
    step: int
    state: Mapping[str, Any]
    writing: concurrent.futures.Future


def _in_files(pieces: Pieces) -> Iterator[dict[str, np.ndarray]]:
    tensors: dict[str, np.ndarray] = {}
    for key, array in pieces:
        tensors[key] = array
        if sum(item.nbytes for item in tensors.values()) >= FILE_BYTES:
            yield tensors
            tensors = {}
    if tensors:
        yield tensors


class Saver:
    """Every rank calls its methods together. `describe(folder, weights)` adds rank 0's other files.

    The tensors named in `frozen` are written once, into a folder that the run's checkpoints share.
    """

    def __init__(
        self,
        run: Path,
        optimizer: ShardedOptimizer,
        slots: Sequence[str],
        describe: Callable[[Path, Checkpoint], None],
        retention: Retention,
        frozen: Collection[str] = (),
        frozen_files: Mapping[str, int] | None = None,
    ) -> None:
        """`frozen_files` are those of an earlier checkpoint of this run that hold the same tensors."""
        self.run, self.optimizer, self.slots, self.describe = run, optimizer, slots, describe
        self.retention, self.frozen, self.frozen_files = retention, set(frozen), dict(frozen_files or {})
        self.world = optimizer.world
        self.partial = run / "checkpoints" / ".partial"
        self._gather: Callable[[str, Any], list[Any]] = self.world.all_gather_object
        self._tidy = retention.tidy
        token = self._gather("opening the checkpoints", uuid.uuid4().hex[:8])[0]
        self._meeting = Meeting(self.partial.with_name(f".meeting-{token}"), self.world.rank, self.world.size)
        self._unfinished: _Unfinished | None = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "saver", initializer=devices.current().activate)

    def save(self, step: int, state: Mapping[str, Any], in_background: bool = False) -> None:
        self.finish()
        self._on_rank_zero(step, self._prepare)
        if self.frozen and not self.frozen_files:
            self._save_frozen(step)
        pieces = self._pieces(self.optimizer.shapes.keys() - self.frozen)
        if in_background:
            pieces = iter([(key, array.copy()) for key, array in pieces])
        self._unfinished = _Unfinished(step, state, self._thread.submit(self._write_shards, pieces, self.partial))
        if not in_background:
            self.finish()

    def _pieces(self, names: Collection[str]) -> Pieces:
        for piece in self.optimizer.own_pieces(self.slots, names):
            yield f"{piece.slot}/{piece.name}@{piece.offset}", piece.values

    def _save_frozen(self, step: int) -> None:
        new = self.partial / _NEW_FROZEN
        self._on_rank_zero(step, new.mkdir)
        written = self._agree(step, lambda: self._write_shards(self._pieces(self.frozen), new))

        def commit() -> str:
            sync(new)
            return new.rename(self.partial.with_name(f"{FROZEN}{uuid.uuid4().hex[:8]}")).name

        folder = self._on_rank_zero(step, commit)
        self.frozen_files = {f"../{folder}/{name}": total for own in written for name, total in own.items()}

    def rescue(self, error: Exception, step: int | None, state: Mapping[str, Any], patience: float) -> bool:
        """After an error on any rank, saves the step if all ranks are at it and their shards are finite.

        `step` is None in the middle of an update. Other ranks get `patience` seconds to finish their pass and join.
        No checkpoint is removed for this one, which may hold the cause of the error.
        """
        meeting = self._meeting
        if isinstance(error, RankError) and not meeting.is_called:  # a rank is lost, and its shards with it
            return False
        try:
            meeting.call()
            self.world.announce_failure(error)
            self._gather, self._tidy, meeting.patience = meeting.all_gather_object, lambda: None, patience
            concurrent.futures.wait([self._unfinished.writing] if self._unfinished else [])
            is_saved = (self.partial.with_name(f"step_{step}") / MANIFEST).exists()
            self._unfinished, steps = None, self._gather("saving after an error", None if is_saved else step)
            if not step or steps != [step] * len(steps):
                return False
            meeting.patience = _RESCUE_SECONDS
            pieces = self._pieces(self.optimizer.shapes.keys() - self.frozen)
            if not all(self._gather("checking the weights", all(np.isfinite(part).all() for _, part in pieces))):
                return False
            self.save(step, state)
        except (UserError, OSError):  # the first error is the one to show
            return False
        finally:
            meeting.leave()
        return True

    def require_room(self) -> None:
        """For one checkpoint. The optimizer's state takes several times the room of the weights."""
        sizes = {name: 4 * math.prod(shape) for name, shape in self.optimizer.shapes.items()}
        needed = sum(size for name, size in sizes.items() if not (self.frozen_files and name in self.frozen))
        needed += (len(self.slots) - 1) * sum(sizes[name] for name in self.optimizer.trained_names)
        total, _, free = self._on_rank_zero(0, lambda: tuple(shutil.disk_usage(self.run)))
        require(
            free >= needed or not total,  # some network file systems give no figures
            f"A checkpoint takes {needed / 1e9:.3g} GB, and {self.run} has {free / 1e9:.3g} GB free. Make room, or "
            "choose another --output-dir.",
        )

    def poll(self) -> None:
        """Between steps: completes a background save if every rank has written its part."""
        if self._unfinished and not self.world.sum_object("a background save", not self._unfinished.writing.done()):
            self.finish()

    def finish(self) -> None:
        if self._unfinished is None:
            return
        (step, state, writing), self._unfinished = self._unfinished, None
        files = {name: value for own in self._agree(step, writing.result) for name, value in own.items()}
        self._on_rank_zero(step, lambda: self._commit(step, state, files))

    def _agree(self, step: int, work: Callable[[], Any]) -> list[Any]:
        """Each rank's result. If one could not write, all stop with its reason."""
        try:
            outcome = [work(), None]
        except (OSError, safetensors.SafetensorError) as error:
            outcome = [None, f"rank {self.world.rank}: {error}"]
        outcomes = self._gather("saving a checkpoint", outcome)
        if failure := next((reason for _, reason in outcomes if reason), None):
            shutil.rmtree(self.partial, ignore_errors=True)
            raise UserError(
                f"Could not save step {step} in {self.run} ({failure}). Earlier checkpoints are intact. All ranks "
                "need that folder, with room in it; then continue with --resume."
            )
        return [result for result, _ in outcomes]

    def _on_rank_zero(self, step: int, work: Callable[[], Any]) -> Any:
        return self._agree(step, work if self.world.rank == 0 else lambda: None)[0]

    def _prepare(self) -> None:
        for leftover in (self.partial, self.partial.with_name(".deleted")):
            shutil.rmtree(leftover, ignore_errors=True)
        self.partial.mkdir(parents=True)

    def _write_shards(self, pieces: Pieces, folder: Path) -> dict[str, int]:
        checksums = {}
        for number, tensors in enumerate(_in_files(pieces)):
            path = folder / f"shard-{self.world.rank:05d}-{number:04d}.safetensors"
            safetensors.numpy.save_file(tensors, path)
            path.chmod(self.partial.stat().st_mode & 0o666)  # the library makes it private
            sync(path)
            checksums[path.name] = checksum(path)
        return checksums

    def _commit(self, step: int, state: Mapping[str, Any], files: dict[str, int]) -> None:
        shapes, version = self.optimizer.shapes, FORMAT_VERSION if self.frozen_files else WHOLE_VERSION
        files |= self.frozen_files
        manifest = {"format_version": version, "step": step, "state": state, "shapes": shapes, "files": files}
        write_json(self.partial / MANIFEST, manifest)
        self.describe(self.partial, Checkpoint(self.partial))
        for path in self.partial.rglob("*"):
            name = str(path.relative_to(self.partial))
            if path.is_file() and name not in (*files, MANIFEST):
                sync(path)
                files[name] = checksum(path)
        write_json(self.partial / MANIFEST, manifest | {"checksum": manifest_checksum(manifest)})
        sync(self.partial)
        self.partial.rename(self.partial.with_name(f"step_{step}"))
        sync(self.partial.parent)
        self._tidy()
