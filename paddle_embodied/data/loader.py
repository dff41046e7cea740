"""Makes a rank's batches ahead of time in worker processes. Their errors are raised in the trainer.

Paddle's DataLoader is not used: it hangs when a dataset raises, and drops batches that hold no bare array.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
import math
import multiprocessing
import multiprocessing.connection
import os
import pickle
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cv2
import numpy as np

from paddle_embodied.core.encoders import Encode, Pending
from paddle_embodied.core.errors import UserError, brief
from paddle_embodied.core.processes import die_with_parent
from paddle_embodied.core.processors import Batch, Processor
from paddle_embodied.core.sample import Draw, Sample, SampleSource
from paddle_embodied.core.trees import leaves
from paddle_embodied.data.sampler import split_batch
from paddle_embodied.data.shared_batches import SharedFiles, pack
from paddle_embodied.transforms.pipeline import Pipeline

Order = Sequence[tuple[int, Draw]]  # the samples of one micro-batch
Made = TypeVar("Made")

STOP_GRACE = 5.0  # seconds that a worker may be late before a request to stop gives up on it
_START_TIMEOUT = 600.0  # the least that the first step gets, since the workers must start
_REPORT_AFTER = 120.0
_EXIT_GRACE = 2.0


@dataclass(frozen=True)
class BatchMaker:
    source: SampleSource
    processor: Processor
    pipeline: Pipeline
    augment: bool
    features: Callable[[Sequence[Pending]], Sequence[np.ndarray]] | None = None  # for a family with frozen encoders

    def __call__(self, order: Order) -> Batch:
        return self.collate(self.transform(order))

    def transform(self, order: Order) -> list[tuple[Sample, Draw]]:
        return [
            (self.pipeline.apply(self.source.load(index, draw), draw.rng("augment") if self.augment else None)[0], draw)
            for index, draw in order
        ]

    def encoded(self, samples: list[Sample]) -> list[Sample]:
        if not self.features:
            return samples
        pending = leaves([sample.extras for sample in samples], Pending)
        found = dict(zip(pending, self.features(pending), strict=True))
        return [Encode(found.__getitem__).apply(sample, None) for sample in samples]

    def collate(self, drawn: Sequence[tuple[Sample, Draw]]) -> Batch:
        return self.processor.collate(self.encoded([sample for sample, _ in drawn]), [draw for _, draw in drawn])


@dataclass(frozen=True)
class BatchSplitter:
    """Picks this rank's micro-batches out of a global batch. Every rank works out the same split on its own."""

    source: SampleSource
    seed: int
    rank: int
    ranks: int
    micro_batches: int
    mode: str
    is_coupled: bool = False  # by a batch norm: then a micro-batch has the same samples on any number of ranks

    def __call__(self, step: int, indices: Sequence[int]) -> list[Order]:
        drawn = [(index, Draw(self.seed, step, place, len(indices))) for place, index in enumerate(indices)]
        if self.is_coupled:
            return [drawn[first :: self.micro_batches][self.rank :: self.ranks] for first in range(self.micro_batches)]
        is_weighed = self.mode == "balanced" and self.ranks * self.micro_batches > 1
        costs = [self.source.cost(*item) if is_weighed else 1.0 for item in drawn]
        own = split_batch(costs, self.ranks, self.mode)[self.rank]
        groups = split_batch([costs[place] for place in own], self.micro_batches, self.mode)
        return [[drawn[own[index]] for index in group] for group in groups if group]


@dataclass(frozen=True)
class LoadTimeout:
    """When to give up on a worker that neither answers nor dies."""

    timeout: float = math.inf  # seconds for one step's batches
    is_stopping: Callable[[], object] = lambda: False  # whether the user has asked the run to stop
    describe: Callable[[int], str] = "sample {}".format


def sample_namer(source: SampleSource) -> Callable[[int], str]:
    """A source may offer `describe(index)`, to say where a sample comes from."""
    return getattr(source, "describe", LoadTimeout.describe)


def load_steps(
    maker: Callable[[Order], Made],
    steps: Iterable[list[Order]],
    workers: int,
    context: str,
    timeout: LoadTimeout | None = None,
) -> Generator[list[Made], None, None]:
    """The micro-batches of each step, in order. Closing the iterator stops the workers."""
    if not workers:
        for orders in steps:
            yield [maker(order) for order in orders]
        return
    # Pickled even for a fork, so that no worker inherits an open file or decoder.
    start = multiprocessing.get_context(context), _start_worker, (pickle.dumps(maker), os.getpid())
    pool, waiter = concurrent.futures.ProcessPoolExecutor(workers, *start), _Waiter(timeout or LoadTimeout())
    ahead: collections.deque[dict[concurrent.futures.Future, Order]] = collections.deque()
    files = SharedFiles()
    try:
        for orders in steps:
            ahead.append({pool.submit(_make_batch, order, files.next_path()): order for order in orders})
            if len(ahead) > workers + 1:
                yield list(map(files.receive, waiter.results(ahead.popleft())))
        while ahead:
            yield list(map(files.receive, waiter.results(ahead.popleft())))
    except concurrent.futures.process.BrokenProcessPool:
        raise UserError(
            "A loading worker died. It may have run out of memory: lower --num-workers, or set it to 0 to see the "
            'cause. A script that trains needs the `if __name__ == "__main__":` guard.'
        ) from None
    finally:
        _stop_workers(pool)
        files.close()


class _Waiter:
    def __init__(self, timeout: LoadTimeout) -> None:
        self.timeout = timeout
        self.recent_waits: collections.deque[float] = collections.deque(maxlen=100)
        self.is_first = True

    def results(self, orders: Mapping[concurrent.futures.Future, Order]) -> list[Any]:
        started, reported = time.monotonic(), False
        # A stop usually waits for the step to end, so that it can be saved. A slow loader must keep that chance.
        grace = max(STOP_GRACE, 3 * max(self.recent_waits, default=0))
        timeout = max(self.timeout.timeout, _START_TIMEOUT if self.is_first else 0)
        while late := concurrent.futures.wait(orders, timeout=0.2).not_done:
            waited = time.monotonic() - started
            gives_up = waited > timeout or (waited > grace and self.timeout.is_stopping())
            if gives_up or (waited > _REPORT_AFTER and not reported):
                samples = brief((self.timeout.describe(index) for future in late for index, _ in orders[future]), 4)
                message = f"A loading worker has not answered for {waited:.0f} s. It was asked for {samples}."
                if gives_up:
                    raise UserError(f"{message} Check that those files can be read, then continue with --resume.")
                logging.getLogger(__name__).warning(message)
                reported = True
        if not self.is_first:  # the first wait includes the workers' start
            self.recent_waits.append(time.monotonic() - started)
        self.is_first = False
        return [future.result() for future in orders]


def _stop_workers(pool: Any) -> None:
    """Before Python 3.14 the pool has no public way to end a worker that hangs, and would wait for it for ever."""
    processes, results = list(pool._processes.values()), pool._result_queue
    pool.shutdown(wait=False, cancel_futures=True)
    deadline, running = time.monotonic() + _EXIT_GRACE, {process.sentinel: process for process in processes}
    while running and time.monotonic() < deadline:
        for sentinel in multiprocessing.connection.wait(list(running), timeout=0.2):
            del running[sentinel]
    for process in running.values():
        process.kill()
    if running:
        results._writer.close()  # or the pool's thread would wait for the rest of a half-sent batch


def load_and_encode_steps(
    maker: BatchMaker, steps: Iterable[list[Order]], workers: int, context: str, timeout: LoadTimeout | None = None
) -> Generator[list[Batch], None, None]:
    """For encoders that run live: they stay in this process, so the workers stop before `collate`."""
    transform = dataclasses.replace(maker, features=None).transform
    with contextlib.closing(load_steps(transform, steps, workers, context, timeout)) as loaded:
        for step in loaded:
            yield [maker.collate(drawn) for drawn in step]


def _start_worker(maker: bytes, parent: int) -> None:
    os.setsid()  # signals meant for the rank must not reach it, or the rank could not finish its step and save
    if os.getppid() == parent:
        die_with_parent()
    cv2.setNumThreads(0)
    worker: Any = multiprocessing.current_process()
    worker.make_batch = pickle.loads(maker)


def _make_batch(order: Order, path: str | None) -> Any:
    worker: Any = multiprocessing.current_process()
    return pack(worker.make_batch(order), path)
