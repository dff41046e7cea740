"""Recognises episodes by their content, so that a run knows what it and its ancestors were trained on."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np

from paddle_embodied.core.episode_records import EpisodeRecord
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.hub import HubName, is_hub_name
from paddle_embodied.data.dataset import Dataset, Episode
from paddle_embodied.data.scan import DatasetScan


def _fingerprint(states: np.ndarray | None, actions: np.ndarray | None) -> str:
    hashed = hashlib.sha256()
    for rows in (states, actions):
        hashed.update(b"" if rows is None else np.ascontiguousarray(rows, np.float32).data)
    return hashed.hexdigest()[:12]


def fingerprints(scan: DatasetScan) -> dict[int, str]:
    return {id: _fingerprint(scan.rows("states", id), scan.rows("actions", id)) for id in scan.episode_ids}


def _is_record_of(record: EpisodeRecord, dataset: Dataset) -> bool:
    if record.dataset == str(dataset.path):
        return True
    # Without fingerprints, only its name is left to know a dataset by, once it lies elsewhere or on another machine.
    is_absent = not (os.path.isabs(record.dataset) and os.path.exists(record.dataset))
    if is_absent and not record.fingerprints and PurePosixPath(record.dataset).name == dataset.path.name:
        return True
    name = HubName.parse(record.dataset) if is_hub_name(record.dataset) else None
    if name is None:
        return False
    # The hub's cache has a folder `datasets--owner--name`, and LeRobot's has `owner/name`.
    in_hub_cache = f"datasets--{name.repo.replace('/', '--')}" in dataset.path.parts
    return in_hub_cache or dataset.path.as_posix().endswith(f"/{name.repo}")


def fingerprint_of(episode: Episode) -> str:
    return _fingerprint(episode.states, episode.actions)


def unseen_episodes(dataset: Dataset, episodes: Sequence[int], records: Sequence[EpisodeRecord]) -> Iterator[int]:
    """Those of `episodes` that none of the records has trained on, here or in a copy of the dataset."""
    seen: set[int] = set()
    known: set[str] = set()

    def task_of(episode: int) -> str:
        return dataset.reader.instructions(episode)[0] if dataset.reader.lengths.get(episode) else ""

    for record in records:
        known.update(record.fingerprints)
        if _is_record_of(record, dataset):
            seen |= record.trained(sorted(dataset.reader.lengths), task_of)
    for number in episodes:
        if number not in seen and not (known and fingerprint_of(dataset.episode(number)) in known):
            yield number


def added_episodes(scan: DatasetScan, episodes: Sequence[int], records: Sequence[EpisodeRecord]) -> list[int]:
    """Those that a resumed run has not trained on. A run of the first release noted only their numbers."""
    known = {fingerprint for record in records for fingerprint in record.fingerprints}
    if not known:
        return list(unseen_episodes(scan.dataset, episodes, records))
    content = fingerprints(scan)
    return [episode for episode in episodes if content[episode] not in known]


def require_same_episodes(records: Sequence[EpisodeRecord], scans: Mapping[DatasetScan, Mapping[int, str]]) -> None:
    """For a resume. `scans` have their fingerprints. Episodes may be added or left out, and none may be replaced."""
    present = {fingerprint for own in scans.values() for fingerprint in own.values()}
    left_out = {id for scan in scans for id in scan.dataset.reader.lengths.keys() - scan.dataset.lengths.keys()}
    for record in records:
        pairs = zip(record.episodes or (), record.fingerprints, strict=False)
        changed = [id for id, fingerprint in pairs if fingerprint not in present and id not in left_out]
        was_dropped = len(scans) < len(records) and not any(_is_record_of(record, scan.dataset) for scan in scans)
        require(
            not changed or was_dropped,
            f"This run was trained on episodes {brief(changed)} of {record.dataset}, and its data no longer has those "
            "states and actions. Restore the data and how it was read, or start a new run with "
            "--pretrained-checkpoint.",
        )
