"""Remembers the order of a pass's collectives, so that the next pass can follow it without any talk."""

from collections.abc import Iterator
from typing import NamedTuple


class Key(NamedTuple):
    """What a rank waits for. Among the ranks' keys, the least is served first."""

    phase: int
    position: float
    collective: int  # its number, or -1 for an exchange of values
    label: str


class Schedules:
    """Every rank keeps one, and all hold the same, since they learn only from the answers of rounds.

    A pass is a run of collectives in one phase, and is known by its first. Once it has had the same order twice, that
    order is its schedule. The schedule is dropped as soon as a pass needs more, or less, on all ranks together.
    """

    def __init__(self) -> None:
        self._latest: dict[Key, list[Key]] = {}
        self._schedules: dict[Key, list[Key]] = {}
        self._first: Key | None = None  # of the pass in progress
        self._wanted: list[Key] = []  # its collectives that some rank has asked for
        self._followed: list[Key] = []  # the schedule that has run since the last round

    def scheduled(self) -> Iterator[Key]:
        for schedule in self._schedules.values():
            yield from schedule

    def forget(self) -> None:
        self._latest, self._schedules, self._first, self._wanted, self._followed = {}, {}, None, [], []

    def after_round(self, agreed: Key, is_part_of_a_pass: bool, asked_for: int) -> list[Key]:
        """The collectives to run before the next round, or none if only `agreed` is to be served.

        `asked_for` has a bit for each of the last such list, set if any rank wanted it.
        """
        self._wanted += [key for place, key in enumerate(self._followed) if asked_for >> place & 1]
        self._followed = []
        if self._first is not None and (not is_part_of_a_pass or agreed.phase != self._first.phase):
            self._end_pass(self._first)
        if is_part_of_a_pass:
            if self._first is None:
                self._first, self._followed = agreed, self._schedules.get(agreed, [])
            if not self._followed:
                self._wanted.append(agreed)
        return self._followed

    def _end_pass(self, first: Key) -> None:
        if self._latest.get(first) == self._wanted:
            self._schedules[first] = self._wanted
        else:
            self._schedules.pop(first, None)
        self._latest[first], self._first, self._wanted = self._wanted, None, []
