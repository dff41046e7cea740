"""Finds a dataset on this machine or on the hub, and downloads its files as they are needed."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

from paddle_embodied.core import hub
from paddle_embodied.core.errors import UserError, require

LEROBOT_TAG = "v3.0"  # LeRobot reads this tag, and `main` may hold an older format or unfinished uploads


def find_dataset(name: str | os.PathLike[str]) -> tuple[hub.Folder, str]:
    """As `hub.open_folder`. A LeRobot dataset with no revision given is taken at LeRobot's tag, if it has it."""
    parsed = hub.HubName.parse(str(name)) if hub.is_hub_name(name) else None
    if parsed and parsed.revision is None:
        try:
            tagged = hub.HubFolder(dataclasses.replace(parsed, revision=LEROBOT_TAG), "dataset", "dataset")
        except hub.HubBusy:
            if not hub.is_cached(parsed, "dataset"):  # then `main` is what earlier runs have read
                raise
        except UserError:
            pass
        else:
            if tagged.has("meta/info.json"):
                return tagged, ""
    return hub.open_folder(name, "dataset", "dataset")


class DatasetFiles:
    """A folder's files by the paths that they have, or will have, on this machine."""

    def __init__(self, folder: hub.Folder) -> None:
        self.folder, self.path = folder, folder.fetch([])
        self.is_remote = isinstance(folder, hub.HubFolder)
        self._remote_names = frozenset(folder.files if self.is_remote else ())

    def file(self, relative: str) -> Path:
        """For a path that the metadata gives."""
        relative = relative.replace("\\", "/")  # as written on Windows
        leaves = relative.startswith("/") or ".." in relative.split("/")
        require(not leaves, f"The metadata of {self.path} points outside the dataset, to {relative}.")
        return self.path / relative

    def _name(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    def has(self, file: Path) -> bool:
        return self._name(file) in self._remote_names if self.is_remote else file.exists()

    def matching(self, pattern: str) -> list[Path]:
        """Sorted, and without hidden files."""
        return [self.path / name for name in self.folder.glob(pattern)]

    def fetch(self, files: Iterable[Path]) -> None:
        """Downloads those of the files that the dataset has and this machine lacks."""
        if self.is_remote and (absent := [self._name(file) for file in files if self.has(file) and not file.exists()]):
            self.folder.fetch(absent)
