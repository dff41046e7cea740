"""Lets the ranks agree through files, to save a last checkpoint once an error has broken their connections."""

import contextlib
import shutil
import time
from pathlib import Path
from typing import Any

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import read_json, write_json

_POLL_SECONDS = 0.05
_LEAVING_SECONDS = 5.0


class Meeting:
    """In a folder that all ranks see, and that no earlier start has used."""

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        self.folder, self.rank, self.size = folder, rank, size
        self.patience = 0.0  # seconds to wait for the others
        self._round = 0

    @property
    def is_called(self) -> bool:
        return self.folder.exists()

    def call(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)

    def all_gather_object(self, label: str, value: Any) -> list[Any]:
        files, deadline = self._say(value), time.monotonic() + self.patience
        while not all(file.exists() for file in files):
            require(time.monotonic() < deadline and self.is_called, f"Not every rank took part in {label}.")
            time.sleep(_POLL_SECONDS)
        return [read_json(file) for file in files]

    def _say(self, value: Any) -> list[Path]:
        self._round += 1
        files = [self.folder / f"{self._round}-{rank}.json" for rank in range(self.size)]
        write_json(files[self.rank], value)
        return files

    def leave(self) -> None:
        """Rank 0 removes the folder, once the others have read all of it."""
        with contextlib.suppress(UserError, OSError):
            if self.rank:
                self._say(None)
            else:
                self.patience = _LEAVING_SECONDS
                self.all_gather_object("leaving", None)
        if self.rank == 0:
            shutil.rmtree(self.folder, ignore_errors=True)
