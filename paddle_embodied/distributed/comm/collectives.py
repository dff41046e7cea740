"""Moves flat buffers between ranks. This is the one file that knows Gloo from NCCL."""

import collections
import logging
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_embodied.core.exposure import confine_listener, own_host
from paddle_embodied.distributed.comm.device_tasks import DeviceTask
from paddle_embodied.ops import internals

Result = Callable[[], Tensor]

_FIRST_GROUP_ID = 1_000_000  # clear of those that Paddle gives out
_NEVER = 365 * 86_400.0  # seconds


class Transfer(NamedTuple):
    """One collective, with the bytes that an ideal ring sends from each rank for it."""

    kind: str
    ranks: int
    sent: float


def start_backend() -> None:
    if not dist.is_initialized():
        dist.init_parallel_env()


def uses_gloo() -> bool:
    return dist.get_backend().upper() == "GLOO"


def host_a_store() -> tuple[Any, list]:
    """A key-value store, and the address at which other ranks reach it."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        host, port = own_host(), probe.getsockname()[1]
    store = internals.open_store(host, port, is_host=True)
    confine_listener(host, port)
    return store, [host, port]


def open_gloo_group(store: Any, index: int, size: int, number: int) -> Any:
    """It meets in a store of its own. `new_group` reuses keys, so a quick rank may dial an old group's ports."""
    group = internals.gloo_group(store, index, size, _FIRST_GROUP_ID + number)
    if not internals.set_gloo_timeout(group, _NEVER):  # the watchdog decides how long a rank is awaited
        logging.getLogger(__name__).warning("With this build of Paddle, a rank that is 30 s late ends the job.")
    return group


def current_device_setter() -> Any:
    """A function that puts another thread on this thread's device."""
    device = paddle.get_device()
    return (lambda: None) if device == "cpu" else (lambda: paddle.set_device(device))


def _bytes(tensor: Tensor) -> int:
    return tensor.shape[0] * tensor.element_size()


class ProcessGroup:
    """Some ranks and a process group of theirs, which no script uses. Tensors are dense and flat."""

    def __init__(
        self,
        partition: Sequence[Sequence[int]],
        number: int,
        all_gather_object: Callable[..., list],
        trace: collections.deque[Transfer],
        gloo_group: Any = None,
    ) -> None:
        """Every rank gives the same partition and `number`, and gets the group that it is in.

        `gloo_group` is one of the same ranks that exists already, and is used if the backend is Gloo.
        """
        ranks = next(sorted(ranks) for ranks in partition if dist.get_rank() in ranks)
        self.size, self.index, self.trace = len(ranks), ranks.index(dist.get_rank()), trace
        self.is_gloo = self.size > 1 and uses_gloo()
        self.backend: Any = None
        if self.is_gloo:
            self.backend = gloo_group or self._new_gloo_group(ranks[0], number, all_gather_object)
        elif self.size > 1:
            all_gather_object("making a process group", None)
            created = [dist.new_group(sorted(members)) for members in partition]
            self.backend = next(group for group in created if group.is_member()).process_group

    def _new_gloo_group(self, leader: int, number: int, all_gather_object: Callable[..., list]) -> Any:
        store, address = host_a_store() if self.index == 0 else (None, None)
        host, port = all_gather_object("making a process group", address)[leader]
        return open_gloo_group(store or internals.open_store(host, port, is_host=False), self.index, self.size, number)

    @property
    def has_own_stream(self) -> bool:
        return self.size > 1 and not self.is_gloo

    def _note(self, kind: str, tensor: Tensor, passes: int = 1) -> None:
        self.trace.append(Transfer(kind, self.size, passes * _bytes(tensor) * (self.size - 1) / self.size))

    def part(self, whole: Tensor, index: int) -> Tensor:
        length = whole.shape[0] // self.size
        return internals.window(whole, index * length, (index + 1) * length)

    def broadcast(self, tensor: Tensor) -> None:
        """From the group's first rank, in place."""
        if self.size > 1:
            self._note("broadcast", tensor)
            self._launch("broadcast", tensor, 0)()

    # Each `start_` method returns a function that gives the result. Under NCCL the bytes move on a stream of their
    # own, and only that function makes the computing stream wait for them. Gloo has finished by then.

    def _launch(self, name: str, *arguments: Any) -> Callable[[], Any]:
        if self.is_gloo:
            getattr(self.backend, name)(*arguments, True).wait()
            return lambda: None
        return DeviceTask(getattr(self.backend, name), arguments).wait

    def start_all_reduce(self, tensor: Tensor) -> Result:
        """In place."""
        if self.size == 1:
            return lambda: tensor
        self._note("all_reduce", tensor, passes=2)
        return _after(self._launch("all_reduce", tensor, internals.SUM), tensor)

    def start_all_gather(self, whole: Tensor, own: Tensor) -> Result:
        """Fills `whole` with each rank's `own`, which may be its part of `whole`."""
        if self.size > 1:
            self._note("all_gather", whole)
        if self.has_own_stream:
            return _after(self._launch("all_gather_into_tensor", whole, own), whole)
        if own.data_ptr() != self.part(whole, self.index).data_ptr():
            internals.copy_into(self.part(whole, self.index), own)
        if self.is_gloo:  # its all-gather goes through a copy, and takes twice as long as these broadcasts
            for owner in range(self.size):
                self._launch("broadcast", self.part(whole, owner), owner)
        return lambda: whole

    def start_reduce_scatter(self, whole: Tensor) -> Result:
        """This rank's part of the sum. It may be a window onto `whole`, which is used up."""
        if self.size == 1:
            return lambda: whole
        self._note("reduce_scatter", whole)
        received = internals.empty_beside(whole, whole.shape[0] // self.size, whole.dtype)
        if not self.is_gloo:
            return _after(self._launch("reduce_scatter_tensor", received, whole, internals.SUM), received)
        # Gloo has none. A scatter from each rank sends the same bytes, and is twice as fast as a reduce to each.
        wide = "float64" if whole.dtype == paddle.float64 else "float32"
        total = self.part(whole, self.index).astype(wide)
        for source in range(self.size):
            self._launch("scatter_tensor", received, whole, source)
            if source != self.index:
                total.add_(received.astype(wide))
        return lambda: total

    def all_reduce(self, tensor: Tensor) -> None:
        self.start_all_reduce(tensor)()


def _after(wait: Callable[[], Any], tensor: Tensor) -> Result:
    def result() -> Tensor:
        wait()
        return tensor

    return result
