"""Which episodes a policy has been trained on, so that no later run or report calls one of them held out."""

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paddle_embodied.core.sample import seeded


@dataclass(frozen=True)
class EpisodeRecord:
    """What one run took from one dataset."""

    dataset: str  # its absolute path or hub name
    episodes: tuple[int, ...] | None = None  # None: all of them
    excluded: tuple[int, ...] = ()
    held_out: int = 0  # how many of the others were kept for validation, by `validation_order`
    fingerprints: tuple[str, ...] = ()  # of the episodes' actions, which recognise them in a copy of the dataset
    validation: tuple[str, ...] | None = None  # the fingerprints of those that it held out. None if they were not noted
    rows: int = 0  # of a file of conversations, which has one fingerprint for them all
    held_share: float = 0.0  # LeRobot validates on this share of each task's episodes, from the last

    def trained(self, all_episodes: Sequence[int], task_of: Callable[[int], str]) -> set[int]:
        """The ids that were trained on, given all that the dataset has."""
        chosen = [id for id in (all_episodes if self.episodes is None else self.episodes) if id not in self.excluded]
        by_task = collections.defaultdict(list)
        for id in chosen:
            by_task[task_of(id) if self.held_share else ""].append(id)
        kept = {id for own in by_task.values() for id in own[: len(own) - math.ceil(len(own) * self.held_share)]}
        return set(validation_order(sorted(kept))[self.held_out :])


def validation_order(episodes: Sequence[int]) -> list[int]:
    """The order in which episodes are held out. It does not depend on the seed, so that runs can be compared."""
    return seeded("validation").permutation(episodes).tolist()
