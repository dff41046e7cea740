"""Ranks as threads: the real scheduler and control channel, over queues in place of Gloo."""

import functools
import queue
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from paddle_embodied.distributed.comm.control_channel import ControlChannel
from paddle_embodied.distributed.comm.scheduler import CollectiveScheduler, Phase


class QueueTransport:
    def __init__(self, rank, up, down):
        self.rank, self.up, self.down = rank, up, down
        self.received = 0  # bytes

    def gather(self, data):
        self.up[self.rank].put(data)
        gathered = [line.get(timeout=120) for line in self.up] if self.rank == 0 else []
        assert all(len(item) == len(data) for item in gathered)
        self.received += sum(map(len, gathered))
        return gathered

    def broadcast(self, data):
        if self.rank == 0:
            for line in self.down:
                line.put(data)
        answer = self.down[self.rank].get(timeout=120)
        assert len(answer) == len(data)
        self.received += len(answer)
        return answer


class TimedChannel(ControlChannel):
    """`seconds` lists each round's CPU time, without the queues': their cost is that of waking threads."""

    def __init__(self, transport):
        super().__init__(transport)
        self.seconds = []
        for name in ("gather", "broadcast"):
            setattr(transport, name, functools.partial(self._timed, -1, getattr(transport, name)))

    def exchange(self, message, decide):
        self.seconds.append(0.0)
        return self._timed(1, super().exchange, message, decide)

    def _timed(self, sign, function, *arguments):
        started = time.thread_time()
        result = function(*arguments)
        self.seconds[-1] += sign * (time.thread_time() - started)
        return result


class Rank:
    """`served` lists each collective that it ran, and whether it had asked for it."""

    def __init__(self, transport, units):
        self.rank, self.channel, self.served = transport.rank, TimedChannel(transport), []
        self.scheduler = CollectiveScheduler(self.channel)
        self.gathers, self.reductions = ([self._collective(kind, unit) for unit in range(units)] for kind in "gr")

    def _collective(self, kind, unit):
        return self.scheduler.register(lambda payload: self.served.append((kind, unit, payload is not None)))

    def step(self, route):
        """The requests of one micro-batch at stage 3, through the units in `route`."""
        scheduler = self.scheduler
        for unit in route:
            scheduler.wait(scheduler.request(Phase.FORWARD, unit, self.gathers[unit]))
        scheduler.barrier("the end of a forward pass", Phase.FORWARD_END)
        for unit in reversed(route):
            scheduler.request(Phase.BACKWARD, -unit - 0.5, self.gathers[unit])
            scheduler.wait(scheduler.request(Phase.BACKWARD, -unit, self.reductions[unit]))
        scheduler.barrier("the end of a backward pass", Phase.BACKWARD_END)
        return scheduler.sum_object("the loss", {"loss": 1.0})


def simulate(size, units, work):
    """Runs `work(rank)` on each of `size` ranks. Returns the results."""
    up, down = ([queue.SimpleQueue() for _ in range(size)] for _ in range(2))
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, [Rank(QueueTransport(rank, up, down), units) for rank in range(size)]))


class Cost(NamedTuple):
    rounds: int  # in a steady step
    first_bytes: int  # that rank 0 receives in it
    first_seconds: float  # of CPU time on rank 0, in the median round
    other_bytes: int


def steady_cost(size, units):
    def counters(rank):
        return rank.channel.rounds, rank.channel.transport.received

    def work(rank):
        for _ in range(3):
            before = counters(rank)
            assert rank.step(range(units)) == {"loss": size}
        rounds, received = (now - then for now, then in zip(counters(rank), before, strict=True))
        return rounds, received, statistics.median(rank.channel.seconds)

    (rounds, first_bytes, seconds), *others = simulate(size, units, work)
    return Cost(rounds, first_bytes, seconds, max(received for _, received, _ in others))
