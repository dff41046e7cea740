"""A run's folder: one run at a time writes to it, and none overwrites another's results."""

import contextlib
import logging
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from paddle_embodied.checkpoint.native import RUN_FILE
from paddle_embodied.checkpoint.reading import Checkpoint, damaged_files, list_checkpoints, newest_sound
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.distributed.comm.world import World

SHARED_STORAGE_SECONDS = 10.0  # that a network file system may take to show a new file


def _has_results(folder: Path) -> bool:
    metrics = folder / "metrics.jsonl"
    return (metrics.exists() and metrics.stat().st_size > 0) or any(folder.glob("checkpoints/step_*"))


def _require_unused(folder: Path, resume: bool) -> None:
    require(resume or not _has_results(folder), f"{folder} holds a run. Add --resume, or choose another --output-dir.")


@contextlib.contextmanager
def claimed(folder: Path, resume: bool, world: World) -> Iterator[None]:
    lock = filelock.FileLock(folder / ".lock", timeout=5)
    if world.rank == 0:
        _require_unused(folder, resume)
        require(not resume or folder.is_dir(), f"There is no run in {folder} to resume. Check --output-dir.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another run is writing to {folder}. Wait for it, or choose another --output-dir."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to --output-dir {folder}: {error.strerror}.") from None
    try:
        if world.rank == 0:  # again, since another run may have come and gone while this one waited for the lock
            _require_unused(folder, resume)
        if world.size > 1:
            _require_shared(folder, world)
        yield
    finally:
        lock.release()


def _require_shared(folder: Path, world: World) -> None:
    """A folder of the same name may exist on each node, so all ranks look for a file that rank 0 has just made."""
    own = folder / f".shared-{uuid.uuid4().hex}"
    if world.rank == 0:
        own.touch()
    try:
        probe = folder / world.all_gather_object("opening the run", own.name)[0]
        deadline = time.monotonic() + SHARED_STORAGE_SECONDS
        while not probe.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        blind = world.sum_object("checking that the run's folder is shared", [] if probe.exists() else [world.rank])
    finally:
        own.unlink(missing_ok=True)
    require(
        not blind,
        f"Rank {brief(blind)} does not see what rank 0 writes in {folder}. Give an --output-dir on storage that all "
        "nodes share.",
    )


def checkpoint_to_resume(folder: Path, world: World) -> Checkpoint | None:
    folders = list_checkpoints(folder)
    if not folders:
        require(
            (folder / RUN_FILE).exists() and not any(folder.glob("checkpoints/step_*")),
            f"{folder} has no complete checkpoint to resume from. Check --output-dir.",
        )
        logging.getLogger(__name__).warning(f"{folder} stopped before its first checkpoint, so it starts again.")
        return None

    def find_damage(candidate: Path) -> list[str]:
        shares = world.all_gather_object("checking a checkpoint", damaged_files(candidate, world.rank, world.size))
        return sorted({name for share in shares for name in share})

    return Checkpoint(newest_sound(folders, find_damage), averaged=False)


def set_aside_later_checkpoints(folder: Path, step: int) -> None:
    """Those past the one resumed from are damaged. They are kept, under names that the run will not need."""
    for path in folder.glob("checkpoints/step_*"):
        if path.name[5:].isdecimal() and int(path.name[5:]) > step:
            path.rename(path.with_name(f"damaged_{path.name}_{time.time_ns()}"))
