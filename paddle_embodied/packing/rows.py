"""A JSONL file as training samples. A row is a pack or a single conversation, and counts as one sample of a batch."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_embodied.core.episode_records import EpisodeRecord
from paddle_embodied.core.errors import require
from paddle_embodied.core.processors import Sources
from paddle_embodied.core.sample import Draw, Sample, SampleSource
from paddle_embodied.packing.conversations import Conversation, parse_conversation, parse_pack
from paddle_embodied.packing.counting import Counter
from paddle_embodied.packing.index import Index, build_index, stop_at
from paddle_embodied.packing.lines import JsonLines


@dataclass(frozen=True)
class Row:
    """What a sample carries as `extras["row"]`."""

    conversations: list[Conversation]
    where: str
    lengths: list[int] | None = None  # as a pack states them


@dataclass(frozen=True)
class FileRows:
    index: Index
    are_packs: bool
    cost_of_a_token: float = 1.0

    def __len__(self) -> int:
        return len(self.index)

    def cost(self, index: int, draw: Draw) -> float:
        return float(self.index.rows["tokens"][index]) * self.cost_of_a_token

    def describe(self, index: int) -> str:
        return self.index.where(index)

    def load(self, index: int, draw: Draw) -> Sample:
        values, file = self.index.read(index)
        folder, where = str(file.path.parent), self.index.where(index)
        if self.are_packs:
            conversations, lengths = parse_pack(values, folder)
            return Sample(extras={"row": Row(conversations, where, lengths)})
        return Sample(extras={"row": Row([parse_conversation(values, folder)], where)})

    def record(self) -> EpisodeRecord:
        """The rows' lengths in tokens stand for their content, which is then not read again."""
        fingerprint = hashlib.sha256(self.index.rows["tokens"].tobytes()).hexdigest()[:12]
        return EpisodeRecord(str(self.index.files[0].path), (), fingerprints=(fingerprint,), rows=len(self))

    def content(self, index: int) -> str:
        return json.dumps(self.index.read(index)[0], sort_keys=True)

    def part(self, rows: slice | np.ndarray) -> "FileRows":
        return dataclasses.replace(self, index=dataclasses.replace(self.index, rows=self.index.rows[rows]))


def open_rows(name: str, counter: Callable[[bool], Counter], workers: int, limit: int, setting: str) -> FileRows:
    """Checks and counts every row, so that a bad one stops the run before its first step.

    `counter` is told whether the rows are packs. `setting` is the name of the limit on a row's tokens.
    """
    file = JsonLines.open(Path(name).expanduser().absolute())
    are_packs = file.holds_packs()
    advice = "Mend these rows, or leave them out with `paddle-embodied pack --skip-bad-rows`."
    if are_packs:
        advice = "Make the file again with `paddle-embodied pack`."
    stop = stop_at(f"{advice} The limit on a row's length is {setting}.")
    index = build_index([file], counter(are_packs), workers, limit, stop)
    require(len(index), f"{file.path} holds no rows.")
    return FileRows(index, are_packs)


def hold_out_rows(rows: Any, count: int) -> Sources:
    """The last `count` rows are for validation."""
    require(count < len(rows), f"--validation-episodes {count} leaves none of the {len(rows)} rows to train on.")
    return (rows.part(slice(-count)), rows.part(slice(-count, None))) if count else (rows, None)


def without_held_out_rows(files: Sequence[Sources]) -> list[Sources]:
    """No file trains on a row that any of them holds out."""
    held = [rows for _, rows in files if isinstance(rows, FileRows)]
    contents = {rows.content(index) for rows in held for index in range(len(rows))}
    lengths = [length for rows in held for length in rows.index.rows["tokens"]]

    def without_copies(rows: SampleSource) -> SampleSource:
        if not isinstance(rows, FileRows):
            return rows
        candidates = np.flatnonzero(np.isin(rows.index.rows["tokens"], lengths)).tolist()
        copies = [index for index in candidates if rows.content(index) in contents]
        path = rows.index.files[0].path
        require(len(copies) < len(rows), f"Every row of {path} is also held out. Validate on other rows.")
        if copies:
            logging.getLogger(__name__).info(
                f"{path.name}: {len(copies):,} rows repeat held-out ones, and are left out."
            )
        return rows.part(np.delete(np.arange(len(rows)), copies))

    return [(without_copies(train), validation) for train, validation in files]
