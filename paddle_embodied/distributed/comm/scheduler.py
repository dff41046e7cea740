"""Makes every rank run the same collectives in the same order, whatever its batch made it skip or repeat.

Each rank queues the collectives that it needs. In a round, all ranks show the first request in their queue, and all run
the one that comes earliest in a step. So if one rank skips a layer, it still joins that layer's all-gather, and
contributes a zero gradient.

A pass whose order is known needs one round at its start, and none for its collectives. A rank that departs from that
order runs the schedule all the same, and what it still needs is agreed in rounds afterwards.

A thread of its own does all this, so communication overlaps computation.
"""

import collections
import enum
import functools
import itertools
import json
import operator
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from paddle_embodied.core.errors import RankError
from paddle_embodied.distributed.comm.control_channel import ControlChannel
from paddle_embodied.distributed.comm.watchdog import BEAT_SECONDS, Watchdog


class CollectiveKey(NamedTuple):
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
        self._latest: dict[CollectiveKey, list[CollectiveKey]] = {}
        self._schedules: dict[CollectiveKey, list[CollectiveKey]] = {}
        self._first: CollectiveKey | None = None  # of the pass in progress
        self._wanted: list[CollectiveKey] = []  # its collectives that some rank has asked for
        self._followed: list[CollectiveKey] = []  # the schedule that has run since the last round

    def scheduled(self) -> Iterator[CollectiveKey]:
        for schedule in self._schedules.values():
            yield from schedule

    def forget(self) -> None:
        self._latest, self._schedules, self._first, self._wanted, self._followed = {}, {}, None, [], []

    def after_round(self, agreed: CollectiveKey, is_part_of_a_pass: bool, asked_for: int) -> list[CollectiveKey]:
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

    def _end_pass(self, first: CollectiveKey) -> None:
        if self._latest.get(first) == self._wanted:
            self._schedules[first] = self._wanted
        else:
            self._schedules.pop(first, None)
        self._latest[first], self._first, self._wanted = self._wanted, None, []


class Phase(enum.IntEnum):
    """When in a step a request arises."""

    READING = 0  # whole tensors, outside any pass
    FORWARD = 1
    FORWARD_END = 2
    LOSS = 3
    BACKWARD = 4
    BACKWARD_END = 5
    GRADIENTS = 6  # a script reads the whole gradients
    UPDATE = 7
    BARRIER = 8  # every rank must be at the same call


_SCHEDULED = (Phase.FORWARD, Phase.BACKWARD, Phase.UPDATE)  # their collectives do no harm if no rank wants them


class Collective:
    """A function of one payload that all ranks must run at the same time. It lives as long as its owner keeps it."""

    def __init__(self, number: int, run: Callable[[Any], Any]) -> None:
        self.number, self.run = number, run


class _Request(NamedTuple):
    key: CollectiveKey
    payload: Any  # for a collective; or the value to add up
    then: Callable[[], Any] | None  # runs once all ranks are here, and gives the result in place of the sum
    future: Future


def sum_of_objects(values: Sequence[Any]) -> Any:
    """Numbers are added, lists are joined, and dicts are summed key by key."""
    if isinstance(values[0], dict):
        by_key = collections.defaultdict(list)
        for key, value in itertools.chain.from_iterable(item.items() for item in values):
            by_key[key].append(value)
        return {key: sum_of_objects(listed) for key, listed in by_key.items()}
    return list(itertools.chain(*values)) if isinstance(values[0], list) else sum(values)


def _decide(messages: list[list]) -> list | str:
    """Runs on rank 0. Bare text is an error for all ranks."""
    keys, values, asked_for, has_lost = zip(*messages, strict=True)
    first = min(keys)
    if first[0] == Phase.BARRIER and keys.count(first) < len(keys):
        labels = [key[-1] for key in keys]
        listed = ", ".join(f"rank {labels.index(label)} at {label}" for label in dict.fromkeys(labels))
        return (
            f"The ranks are out of step: {listed}. Every rank must make these calls in one order. Put code that one "
            "rank runs alone inside `with dist.local():`."
        )
    total = sum_of_objects([value for key, value in zip(keys, values, strict=True) if key == first])
    return [first, total, hex(functools.reduce(operator.or_, (int(bits, 16) for bits in asked_for))), any(has_lost)]


class CollectiveScheduler:
    """In a single process it has no channel and no watchdog, and serves each request at once."""

    def __init__(
        self,
        channel: ControlChannel | None = None,
        watchdog: Watchdog | None = None,
        prepare_thread: Callable[[], None] = lambda: None,
    ) -> None:
        self.channel, self.watchdog = channel, watchdog
        self.waited = 0.0  # seconds that callers have spent blocked
        self.failure: BaseException | None = None
        self._collectives: weakref.WeakValueDictionary[int, Collective] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._queue: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._schedules = Schedules()
        self._ahead: collections.deque[tuple[int, CollectiveKey, Collective]] = (
            collections.deque()
        )  # the rest of a schedule
        self._asked_for = 0  # a bit for each of that schedule's collectives that this rank wanted
        if channel is not None:
            threading.Thread(target=self._work, args=(prepare_thread,), name="scheduler", daemon=True).start()

    def register(self, run: Callable[[Any], Any]) -> Collective:
        """All ranks register theirs in the same order."""
        collective = Collective(next(self._numbers), run)
        self._collectives[collective.number] = collective
        return collective

    def request(self, phase: Phase, position: float, collective: Collective, payload: Any = True) -> Future:
        """Queues a collective. Ranks that did not ask for it run it with a payload of None."""
        return self._submit(CollectiveKey(int(phase), position, collective.number, ""), payload)

    # In these four, ranks that are past `phase` are left out and not awaited. At BARRIER, all ranks must call.

    def sum_object(self, label: str, value: Any, phase: Phase = Phase.BARRIER) -> Any:
        """The ranks' JSON values, added up by `sum_of_objects`."""
        return self.wait(self._submit(CollectiveKey(int(phase), 0, -1, label), value))

    def all_gather_object(self, label: str, value: Any, phase: Phase = Phase.BARRIER) -> list[Any]:
        """Each rank's JSON value. The answer grows with the ranks, so a step should use one of the others."""
        return self.sum_object(label, [value], phase)

    def count_objects(self, label: str, value: Any, phase: Phase = Phase.BARRIER) -> list[tuple[Any, int]]:
        """Each distinct JSON value, and how many ranks gave it."""
        counts = self.sum_object(label, {json.dumps(value): 1}, phase)
        return [(json.loads(text), count) for text, count in counts.items()]

    def barrier(self, label: str, phase: Phase = Phase.BARRIER) -> None:
        self.sum_object(label, 0, phase)

    def run_together(self, label: str, work: Callable[[], Any]) -> Any:
        """Waits for all ranks, and then runs `work`, which may call any number of collectives directly."""
        return self.wait(self._submit(CollectiveKey(int(Phase.BARRIER), 0, -1, label), 0, work))

    def wait(self, future: Future) -> Any:
        started = time.perf_counter()
        try:
            return future.result() if self.watchdog is None else self._watched(future, self.watchdog, started)
        finally:
            self.waited += time.perf_counter() - started

    def _watched(self, future: Future, watchdog: Watchdog, started: float) -> Any:
        watchdog.is_waiting = True
        try:
            while True:
                try:
                    error = future.exception(BEAT_SECONDS)
                except TimeoutError:
                    if watchdog.failure is None and time.perf_counter() - started < watchdog.timeout:
                        continue
                    error = self.failure = watchdog.diagnose(has_timed_out=True)
                if error is None:
                    return future.result()
                if "gloo" in str(error) and not isinstance(error, RankError):  # its errors name the source file
                    error = self.failure = watchdog.diagnose(has_timed_out=False)
                raise error from None
        finally:
            watchdog.is_waiting = False

    def _submit(self, key: CollectiveKey, payload: Any, then: Callable[[], Any] | None = None) -> Future:
        future: Future = Future()
        if self.failure is not None:
            future.set_exception(self.failure)
        elif self.channel is not None:
            self._queue.put(_Request(key, payload, then, future))
        elif key.collective >= 0:
            future.set_result(self._collectives[key.collective].run(payload))
        else:
            future.set_result(json.loads(json.dumps(payload)) if then is None else then())
        return future

    def _work(self, prepare_thread: Callable[[], None]) -> None:
        prepare_thread()
        while True:
            self._complete(self._queue.get())

    def _complete(self, request: _Request) -> None:
        try:
            if self.failure is None:
                request.future.set_result(self._serve(request))
                return
        except BaseException as error:  # kept, since nobody may be waiting for this very request
            self.failure = self.failure or error
        request.future.set_exception(self.failure)

    def _serve(self, request: _Request) -> Any:
        """Runs collectives, in the order that all ranks follow, until this request has had its turn."""
        while True:
            if self._ahead:
                place, key, collective = self._ahead.popleft()
                self._asked_for |= (key == request.key) << place
            else:
                key, total = self._round(request)
                if self._ahead or (key.collective < 0 and key != request.key):
                    continue
                if key.collective < 0:
                    return total if request.then is None else request.then()
                collective = self._collectives[key.collective]
            result = collective.run(request.payload if key == request.key else None)
            if key == request.key:
                return result

    def _round(self, request: _Request) -> tuple[CollectiveKey, Any]:
        """Agrees on what comes next, and starts its schedule if it has one."""
        assert self.channel is not None
        # Python may collect a model that is no longer used sooner on one rank than on another.
        alive = {key: self._collectives.get(key.collective) for key in self._schedules.scheduled()}
        value = request.payload if request.key.collective < 0 else 0
        answer = self.channel.exchange([request.key, value, hex(self._asked_for), None in alive.values()], _decide)
        if isinstance(answer, str):
            raise RankError(answer)
        first, total, asked_for, has_lost = answer
        agreed, self._asked_for = CollectiveKey(*first), 0
        if has_lost:
            self._schedules.forget()
        is_part_of_a_pass = agreed.collective >= 0 and agreed.phase in _SCHEDULED
        schedule = self._schedules.after_round(agreed, is_part_of_a_pass, int(asked_for, 16))
        self._ahead.extend((place, key, self._collectives[key.collective]) for place, key in enumerate(schedule))
        return agreed, total
