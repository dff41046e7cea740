"""Chooses a run's validation episodes. No dataset of the run trains on one, or on a copy of one."""

import collections
import functools
import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_embodied.core.episode_records import EpisodeRecord, validation_order
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.processors import EpisodeProcessor
from paddle_embodied.data.dataset import Dataset
from paddle_embodied.data.records import added_episodes, fingerprints, require_same_episodes, unseen_episodes
from paddle_embodied.data.scan import DatasetScan
from paddle_embodied.data.windows import Part

logger = logging.getLogger(__name__)

_SAMPLES = "samples"


@dataclass(frozen=True)
class Split:
    train: list[Part]
    held_out: list[Part]
    records: list[EpisodeRecord]


def split_parts(
    parts: Sequence[Part],
    family: EpisodeProcessor,
    count: int,
    earlier: Sequence[EpisodeRecord] = (),
    resumed: Sequence[EpisodeRecord] = (),
) -> Split:
    """`count` episodes of each dataset that names none. `resumed` are the run's own records, and `earlier` others'."""
    contents = {part.scan: fingerprints(part.scan) for part in parts}
    require_same_episodes(resumed, contents)
    pool, records = _Pool(parts, contents, family), [*earlier, *resumed]
    held = [_named_episodes(part.scan.dataset, records) for part in parts]
    reserved = [_reserved_episodes(part.scan.dataset, resumed) for part in parts]
    for part, named, apart in zip(parts, held, reserved, strict=True):
        for episode in (*named, *apart):
            pool.withhold(part.scan, episode)
    for index, part in enumerate(parts):
        if count and not held[index]:
            held[index] = _choose(pool, part.scan, count, records, resumed)
    split = Split([], [], [])
    for part, own, apart in zip(parts, held, reserved, strict=True):
        scan, content = part.scan, contents[part.scan]
        trained = [episode for episode in part.episodes if not pool.is_withheld(scan, episode)]
        require(trained, f"Every episode of {scan.dataset.path} is held out, here or as a copy. Hold out fewer.")
        if copies := sorted({*part.episodes} - {*trained, *own, *apart}):
            logger.info(f"{scan.dataset.name}: episodes {brief(copies)} repeat held-out ones, and are not trained on.")
        if resumed and (added := added_episodes(scan, trained, resumed)):
            logger.warning(
                f"{scan.dataset.name}: episodes {brief(added)} are new to this run. They are used from here on, with "
                "the statistics that it has, and the samples come in another order."
            )
        split.train.append(part._replace(episodes=trained))
        split.held_out.extend([Part(scan, own)] if own else [])
        listed = [tuple(content[episode] for episode in episodes) for episodes in (trained, own)]
        split.records.append(
            EpisodeRecord(str(scan.dataset.path), tuple(trained), fingerprints=listed[0], validation=listed[1])
        )
    return split


def _named_episodes(dataset: Dataset, records: Sequence[EpisodeRecord]) -> list[int]:
    named = sorted(set(dataset.config.validation_ids))
    require(len(named) < len(dataset.lengths), f"data.validation_ids leaves no episode of {dataset.path} to train on.")
    seen = sorted(set(named) - set(unseen_episodes(dataset, named, records)))
    require(
        not seen,
        f"data.validation_ids names {brief(seen)} of {dataset.name}, which by its records the checkpoint has been "
        "trained on. Name others.",
    )
    return named


def _reserved_episodes(dataset: Dataset, resumed: Sequence[EpisodeRecord]) -> list[int]:
    """Those of the files' own validation and test splits, unless they are asked for or the run has trained on them."""
    apart = list(unseen_episodes(dataset, dataset.reserved_ids, resumed))
    if apart:
        logger.info(
            f"{dataset.name}: its validation and test splits, episodes {brief(apart)}, are not trained on unless "
            "data.episodes lists them."
        )
    return apart


def _choose(
    pool: "_Pool", scan: DatasetScan, count: int, records: Sequence[EpisodeRecord], resumed: Sequence[EpisodeRecord]
) -> list[int]:
    dataset, total = scan.dataset, len(scan.episode_ids)
    require(count < total, f"--validation-episodes {count} leaves none of {dataset.path}'s {total}.")
    unseen = list(unseen_episodes(dataset, validation_order(scan.episode_ids), records))
    kept = {fingerprint for record in resumed for fingerprint in record.validation or ()}
    is_unlisted = any(record.validation is None for record in resumed)  # then it held out all that it has not seen
    settled = [id for id in unseen if is_unlisted or pool.contents[scan][id] in kept or pool.is_withheld(scan, id)]
    held: dict[str, int] = {}  # by fingerprint
    for episode in (*settled, *unseen):
        if len(held) < count and (episode in settled or pool.can_spare(scan, episode)):
            pool.withhold(scan, episode)
            held.setdefault(pool.contents[scan][episode], episode)
    if len(held) < count:
        reason = "the checkpoint has been trained on the others. To validate on more, add episodes that it has not seen"
        if len(unseen) > len(held):
            reason = (
                "each of the others is too short, or is training's last example of something, such as an instruction "
                "or a joint's motion. data.validation_ids holds out any that you name"
            )
        logger.warning(
            f"{f'Only {len(held)}' if held else 'None'} of {dataset.name}'s episodes can be held out, not {count}: "
            f"{reason}."
        )
    return sorted(held.values())


class _Pool:
    """The run's episodes that are still for training, and how many of them show each thing that training needs."""

    def __init__(
        self, parts: Sequence[Part], contents: Mapping[DatasetScan, Mapping[int, str]], family: EpisodeProcessor
    ) -> None:
        self.parts, self.contents, self.family = parts, contents, family
        self._withheld: set[tuple[DatasetScan, int]] = set()
        self._alike: dict[Hashable, set[tuple[DatasetScan, int]]] = collections.defaultdict(set)
        for scan, own in contents.items():
            for episode in own:
                for name in self._names(scan, episode):
                    self._alike[name].add((scan, episode))

    def _names(self, scan: DatasetScan, episode: int) -> tuple[Hashable, ...]:
        """Two entries may read different columns or frames of one episode, so its place names it too."""
        return self.contents[scan][episode], (scan.dataset.path, episode)

    def _copies(self, scan: DatasetScan, episode: int) -> set[tuple[DatasetScan, int]]:
        """With the episode itself, unless it is withheld."""
        return set().union(*(self._alike[name] for name in self._names(scan, episode))) - self._withheld

    @functools.cached_property
    def _traits(self) -> dict[tuple[DatasetScan, int], set[tuple]]:
        return {(part.scan, id): own for part in self.parts for id, own in _traits(part, self.family).items()}

    @functools.cached_property
    def _examples(self) -> dict[tuple, set[tuple[DatasetScan, int]]]:
        examples = collections.defaultdict(set)
        for place, traits in self._traits.items():
            for trait in traits:
                examples[trait].add(place)
        return examples

    def is_withheld(self, scan: DatasetScan, episode: int) -> bool:
        return (scan, episode) in self._withheld

    def withhold(self, scan: DatasetScan, episode: int) -> None:
        self._withheld |= self._copies(scan, episode)

    def can_spare(self, scan: DatasetScan, episode: int) -> bool:
        """Whether it has samples to validate on, and training keeps an example of all that it and its copies show."""
        copies = self._copies(scan, episode)
        gone = copies | self._withheld
        shown = set().union(*(self._traits[place] for place in copies))
        return (_SAMPLES, scan) in self._traits[scan, episode] and not any(self._examples[t] <= gone for t in shown)


def _traits(part: Part, family: EpisodeProcessor) -> dict[int, set[tuple]]:
    """What each episode teaches its robot. One from which no sample is drawn teaches nothing."""
    scan, robot, found = part.scan, part.scan.robot, dict[int, set[tuple]]()
    for episode in part.episodes:
        marks = part.marks[episode] if part.marks else None
        starts = scan.dataset.lengths[episode] - family.min_steps(robot) + 1
        own = found[episode] = set()
        if starts > 0 and (marks is None or marks.weights[:starts].any()):
            own.add((_SAMPLES, scan))
            own |= {("instruction", robot.embodiment, scan.instructions[task]) for task in _tasks(scan, episode)}
            for kind in ("states", "actions"):
                if (rows := scan.rows(kind, episode)) is not None:
                    own |= {(kind, robot.embodiment, column) for column in np.flatnonzero(np.ptp(rows, axis=0))}
            if marks and marks.advantages is not None and (marks.advantages > 0).any():
                own.add(("advantage", scan))
            own |= {("subtask", robot.embodiment, text) for text in (marks and marks.subtasks) or () if text}
    uses = collections.Counter(trait for own in found.values() for trait in own)
    for kind in ("instruction", "subtask"):
        # Where most episodes have words of their own, those are free text and not a set of tasks.
        if 2 * sum(any(t[0] == kind and uses[t] == 1 for t in own) for own in found.values()) > len(found):
            found = {episode: {trait for trait in own if trait[0] != kind} for episode, own in found.items()}
    return found


def _tasks(scan: DatasetScan, episode: int) -> list[int]:
    return np.unique(np.asarray(scan.rows("tasks", episode))).tolist()
