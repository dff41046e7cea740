"""From a path or hub name to a `Dataset`."""

import os
import re
from pathlib import Path

from paddle_embodied.core import hub
from paddle_embodied.core.config import ReaderConfig
from paddle_embodied.core.errors import UserError, brief
from paddle_embodied.core.registry import READERS, canonical
from paddle_embodied.data import hdf5, replay_buffer
from paddle_embodied.data.dataset import Dataset
from paddle_embodied.data.folders import DatasetFiles, find_dataset
from paddle_embodied.data.lerobot.reader import LeRobotReader
from paddle_embodied.data.reader import Reader


def format_name(name: str) -> str:
    """LoongForge's names end in `_datasets`."""
    return canonical(name).removesuffix("_datasets")


def open_dataset(path: str | os.PathLike[str], format: str, config: ReaderConfig) -> Dataset:
    folder, file = find_dataset(path)
    kind = None if format_name(format) == "auto" else READERS[format_name(format)]
    if isinstance(folder, hub.LocalFolder):
        return Dataset(_open_local(folder.root / file, kind), config)
    return Dataset(_open_remote(folder, file, kind, config), config, folder.location(file))


def _open_local(path: Path, kind: type[Reader] | None) -> Reader:
    if kind:
        return kind(path)
    for reader in reversed(READERS.entries.values()):  # users' own come first
        if reader.recognises(path):
            return reader(path)
    inside = [
        str(found.parents[1]) for name in ("meta/info.json", replay_buffer.ENDS) for found in path.glob(f"*/{name}")
    ]
    inside += map(str, path.glob("*.zarr.zip"))
    usual = "Give the folder that holds meta/info.json, HDF5 files, or a replay buffer."
    hint = f"Did you mean {brief(inside, 3)}?" if inside else usual
    raise UserError(f"{path} is not a LeRobot, HDF5 or zarr dataset. {hint}")


def _open_remote(folder: hub.Folder, file: str, kind: type[Reader] | None, config: ReaderConfig) -> Reader:
    if file:
        return _open_local(folder.fetch([file]) / file, kind)
    shipped = (LeRobotReader, hdf5.Hdf5Reader, replay_buffer.ReplayBufferReader)
    candidates = [kind] if kind else [r for r in READERS.entries.values() if r.recognises is not Reader.recognises]
    if any(reader not in shipped for reader in candidates):  # a user's reader may need any file
        return _open_local(folder.fetch(folder.files), kind)
    if LeRobotReader in candidates and folder.has("meta/info.json"):
        files = DatasetFiles(folder)
        return LeRobotReader(files.path, files, config)
    buffers = replay_buffer.roots_among(folder.files)
    if replay_buffer.ReplayBufferReader in candidates and buffers == [""]:
        return replay_buffer.ReplayBufferReader(folder.fetch(folder.files))
    names = [name for name in folder.files if name.lower().endswith(hdf5.SUFFIXES)]
    if not names or hdf5.Hdf5Reader not in candidates:
        inside = [folder.location(info.removesuffix("/meta/info.json")) for info in folder.glob("*/meta/info.json")]
        inside += [folder.location(name.rstrip("/")) for name in (*buffers, *folder.glob("*.zarr.zip"))]
        hint = f"Did you mean {brief(inside, 3)}?" if inside else "It has no meta/info.json, and no HDF5 files."
        raise UserError(f"{folder} is not a LeRobot, HDF5 or zarr dataset. {hint}")
    if folder.has("metadata.json"):
        return hdf5.Hdf5Reader(folder.fetch([*names, "metadata.json"]))
    return hdf5.Hdf5Reader(folder.fetch(_files_of_chosen_episodes(names, config)))


def _files_of_chosen_episodes(names: list[str], config: ReaderConfig) -> list[str]:
    """Only where the names give the episodes away, as ALOHA's episode_N.hdf5 do."""
    matches = [re.fullmatch(r"episode_(\d+)", Path(name).stem) for name in names]
    by_episode = {int(match[1]): name for match, name in zip(matches, names, strict=True) if match}
    wanted = {*(config.episodes or ()), *config.exclude_episodes, *config.validation_ids}
    if not config.episodes or len(by_episode) != len(names) or not wanted <= set(by_episode):
        return names
    return [by_episode[episode] for episode in sorted(wanted)]
