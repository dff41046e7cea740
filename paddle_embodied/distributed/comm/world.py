"""This process's place among the ranks. Like Paddle's own process group, there is one for each process."""

import atexit
import collections
import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle import Tensor

from paddle_embodied.core.errors import RankError, UserError, require
from paddle_embodied.core.processes import skip_native_exit_handlers
from paddle_embodied.distributed.comm.collectives import (
    ProcessGroup,
    Transfer,
    current_device_setter,
    host_a_store,
    open_gloo_group,
    start_backend,
    uses_gloo,
)
from paddle_embodied.distributed.comm.control_channel import ControlChannel, GlooTransport
from paddle_embodied.distributed.comm.scheduler import CollectiveScheduler
from paddle_embodied.distributed.comm.watchdog import Watchdog
from paddle_embodied.ops import internals

DEFAULT_TIMEOUT = 1800.0


class World:
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.trace: collections.deque[Transfer] = collections.deque(maxlen=10_000)  # the latest collectives
        self._groups: dict[str, ProcessGroup] = {}
        self._gloo: Any = None  # a group of all ranks. It carries the control messages, and on a CPU the tensors too
        self.scheduler = self._join() if self.size > 1 else CollectiveScheduler()
        self.all_gather_object, self.barrier = self.scheduler.all_gather_object, self.scheduler.barrier
        self.sum_object, self.count_objects = self.scheduler.sum_object, self.scheduler.count_objects
        self.everyone = self.group([range(self.size)])
        self.is_local = False  # this rank works alone for now, and no gradient may be sent
        self.explain: Callable[[BaseException], UserError | None] = lambda _: None  # rewords an error of Paddle's
        self.bucket_numbers = itertools.count()

    def _join(self) -> CollectiveScheduler:
        start_backend()
        key = "paddle_embodied/store"
        if self.rank == 0:
            store, address = host_a_store()
            internals.store().set(key, json.dumps(address))
        else:
            host, port = json.loads(internals.store().get(key))
            store = internals.open_store(host, port, is_host=False)
        self._gloo = open_gloo_group(store, self.rank, self.size, 0)
        watchdog = Watchdog(store, self.rank, self.size, DEFAULT_TIMEOUT)
        atexit.register(self._leave)
        # Gloo's threads and the stores' outlive Paddle's static objects, whose destruction would then crash at times.
        atexit.register(skip_native_exit_handlers)
        channel = ControlChannel(GlooTransport(self._gloo, self.rank, self.size))
        return CollectiveScheduler(channel, watchdog, current_device_setter())

    def set_timeout(self, seconds: float) -> None:
        if self.scheduler.watchdog is not None:
            self.scheduler.watchdog.timeout = seconds
            if uses_gloo():  # for a script's own collectives
                internals.set_gloo_timeout(dist.get_group().process_group, seconds)

    def announce_failure(self, error: BaseException) -> None:
        if self.scheduler.watchdog is not None:
            self.scheduler.failure = self.scheduler.failure or error
            if not isinstance(error, RankError):  # which the others know already
                self.scheduler.watchdog.announce(error)

    def group(self, partition: Sequence[Sequence[int]]) -> ProcessGroup:
        key = repr(sorted(map(sorted, partition)))
        if key not in self._groups:
            existing, number = self._gloo if len(partition) == 1 else None, len(self._groups) + 1
            self._groups[key] = ProcessGroup(partition, number, self.all_gather_object, self.trace, existing)
        return self._groups[key]

    def mesh(self, shard_size: int | None = None) -> Any:
        """All ranks on the axis `dp`. With `shard_size`, `dp` has that many, and `replica` counts such groups."""
        if shard_size is None:
            return dist.ProcessMesh(list(range(self.size)), dim_names=["dp"])
        require(self.size % shard_size == 0, f"--hsdp-shard-size {shard_size} must divide the {self.size} ranks.")
        return dist.ProcessMesh(np.arange(self.size).reshape(-1, shard_size).tolist(), dim_names=["replica", "dp"])

    def check_mesh(self, mesh: Any) -> None:
        require(
            sorted(mesh.process_ids) == list(range(self.size)),
            f"The mesh holds ranks {mesh.process_ids}, but auto-DP needs each of the {self.size} ranks once.",
        )

    def broadcast(self, flat: Tensor) -> None:
        """Rank 0's values, in place. Every rank calls it."""
        self.scheduler.run_together("a broadcast", lambda: self.everyone.broadcast(flat))

    def all_reduce(self, flat: Tensor, label: str = "an all-reduce") -> None:
        self.scheduler.run_together(label, lambda: self.everyone.all_reduce(flat))

    def _leave(self) -> None:
        """A rank that ends first still joins all-gathers, so that rank 0 can go on to save the model."""
        if hasattr(sys, "last_value"):  # the script ended with an exception
            error: Any = sys.last_value
            explanation = self.explain(error)
            if explanation is not None:
                print(f"Error: {explanation}", file=sys.stderr)
            self.announce_failure(explanation or error)
        elif self.scheduler.failure is None:
            with contextlib.suppress(RankError):
                self.barrier("the end of the script")
        assert self.scheduler.watchdog is not None
        self.scheduler.watchdog.stop()


@functools.cache
def world() -> World:
    """Joins the other ranks on first use."""
    return World()
