"""Parameters laid end to end in one padded buffer, so that any shapes shard over any number of ranks."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.errors import require
from paddle_embodied.distributed.comm.collectives import Result
from paddle_embodied.distributed.comm.scheduler import Collective, Phase
from paddle_embodied.distributed.sharding.labels import without_label
from paddle_embodied.distributed.sharding.partition import BucketPlan, dtype_name
from paddle_embodied.distributed.sharding.stages import ShardGroups
from paddle_embodied.ops import internals
from paddle_embodied.ops.arrays import passing_buffer, to_array, to_tensor

WEIGHT = "weight"  # the slot of the parameters themselves; update rules add slots for their state
_ALIGNMENT = 16  # elements: one cache line

# Gives a parameter's first value by name, or None to keep its own.
WeightSource = Callable[[str, Tensor], np.ndarray | None]


@dataclass(eq=False)
class Slice:
    """A parameter, at elements [start, end) of its bucket."""

    name: str
    parameter: Tensor
    start: int
    end: int
    has_gradient: bool = False  # on this rank; and once the gradients have been summed, on any rank
    steps: int = 0  # updates so far
    version: int = 0  # of the parameter when its value was last taken, which each in-place operation raises

    def window(self, whole: Tensor) -> Tensor:
        return internals.shaped(internals.window(whole, self.start, self.end), self.parameter.shape)

    def write(self, whole: Tensor, value: Tensor) -> None:
        flat = internals.same_contents(without_label(value)).reshape([-1]).astype(whole.dtype)
        internals.copy_into(internals.window(whole, self.start, self.end), flat)


class Piece(NamedTuple):
    """This rank's part of a member: elements from `offset` of the parameter, at [start, end) of the rank's shard."""

    member: Slice
    offset: int
    start: int
    end: int

    def window(self, shard: Tensor) -> Tensor:
        return internals.window(internals.local(shard), self.start, self.end)


def _padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Bucket:
    """The weights of some parameters, and the optimizer's state for them.

    `slots` hold this rank's shard of each. `replica` holds all of the weights in `dtype`, except at stage 3. The
    parameters are windows onto the replica or, with `on_demand`, onto a copy that exists only while their layer runs.
    """

    def __init__(self, plan: BucketPlan, shard_groups: ShardGroups) -> None:
        self.shard_groups, self.dtype, self.on_demand = shard_groups, plan.dtype, plan.on_demand
        self.scheduler = shard_groups.world.scheduler
        self.number = next(shard_groups.world.bucket_numbers)
        self.members: list[Slice] = []
        end = 0
        for name, parameter in plan.parameters.items():
            start = _padded(end, _ALIGNMENT)
            end = start + math.prod(parameter.shape)
            self.members.append(Slice(name, parameter, start, end))
        self.trainable = not self.members[0].parameter.stop_gradient
        self.parameter_dtype = plan.parameter_dtype
        self.is_narrowed = plan.parameter_dtype != dtype_name(self.members[0].parameter)
        self.state_dtype = "float64" if self.parameter_dtype == "float64" else "float32"
        self.size = _padded(end, _ALIGNMENT * shard_groups.shards.size)
        self.shard_size = self.size // shard_groups.shards.size
        self._pieces = list(self._own_pieces())
        self.slots: dict[str, Tensor] = {}
        self.replica: Tensor | None = None
        self._readers: dict[str, Collective] = {}
        self._gather_weights = self.scheduler.register(self._gather_for_layer)
        self._gather_given = self.scheduler.register(self._gather_shard)
        self._exposed: Tensor | None = None  # with `on_demand`: the whole weights, while used outside their layer
        self._is_changing = False  # the shards are newer than `_exposed`

    def pieces(self) -> list[Piece]:
        return self._pieces

    def _own_pieces(self) -> Iterator[Piece]:
        first = self.shard_groups.shards.index * self.shard_size
        for member in self.members:
            start, end = max(member.start, first), min(member.end, first + self.shard_size)
            if start < end:
                yield Piece(member, start - member.start, start - first, end - first)

    def own_part(self, whole: Tensor) -> Tensor:
        return self.shard_groups.shards.part(whole, self.shard_groups.shards.index)

    def add_slot(self, name: str, values: Tensor | None = None) -> None:
        if values is None:
            values = paddle.zeros([self.shard_size], self.state_dtype)
        self.slots[name] = self.shard_groups.as_shard(values)
        self._readers[name] = self.scheduler.register(functools.partial(self._gather_slot, name))

    def fill(self, source: WeightSource | None) -> None:
        """Takes the parameters over. Without a source, every rank starts from rank 0's values."""
        whole = paddle.zeros([self.size], self.state_dtype)
        for member in self.members:
            parameter = member.parameter
            given = source(member.name, parameter) if source else None
            if given is None and not internals.has_memory(parameter):
                parameter.initialize()  # it was built under LazyGuard
            member.write(whole, parameter if given is None else to_tensor(given))
            internals.become(parameter, member.window(whole))  # which frees its own memory
        if source is None:
            self.shard_groups.world.broadcast(whole)
        if not self.on_demand or self.shard_groups.level < 3:
            self.replica = whole.astype(self.dtype)
        if self.parameter_dtype != self.state_dtype:
            narrow = whole.astype(self.dtype) if self.replica is None else self.replica
            for member in self.members:
                internals.become(member.parameter, member.window(narrow))
        if self.on_demand:
            self.release()
        own = self.own_part(whole)
        if not self.trainable:  # it needs no master weights
            own = own.astype(self.dtype).clone() if self.replica is None else self.own_part(self.replica)
        elif self.replica is None or self.dtype != self.state_dtype:
            own = own.clone()
        self.add_slot(WEIGHT, own)

    def install(self, whole: Tensor) -> None:
        """Points the parameters at the whole weights."""
        widened = whole.astype(self.parameter_dtype)
        for member in self.members:
            internals.refill(without_label(member.parameter), member.window(widened))

    def release(self) -> None:
        for member in self.members:
            internals.free(without_label(member.parameter))

    def fetch(self, phase: Phase, position: float) -> Future:
        """Its result is a function that gives the whole weights."""
        if self.replica is None:
            return self.scheduler.request(phase, position, self._gather_weights)
        self._adopt_exposed()
        ready: Future = Future()
        ready.set_result(lambda: self.replica)
        return ready

    def read(self, slot: str, phase: Phase = Phase.READING) -> Tensor:
        """The whole flat buffer of a slot. It may be the slot's own memory."""
        if self.shard_groups.shards.size == 1:
            return internals.local(self.slots[slot])
        return self.scheduler.wait(self.scheduler.request(phase, self.number, self._readers[slot]))()

    def read_like_a_slot(self, shard: Tensor) -> Tensor:
        """The whole flat buffer of which every rank gives its shard."""
        if self.shard_groups.shards.size == 1:
            return internals.local(shard)
        return self.scheduler.wait(self.scheduler.request(Phase.UPDATE, self.number, self._gather_given, shard))()

    def load(self, slot: str, values: Callable[[Slice, int, int], np.ndarray | None]) -> None:
        """Sets this rank's shard from `values(member, first element, count)`."""
        for piece in self.pieces():
            flat = values(piece.member, piece.offset, piece.end - piece.start)
            if flat is not None:
                internals.copy_into(piece.window(self.slots[slot]), to_tensor(flat).astype(self.slots[slot].dtype))

    def load_whole(self, slot: str, values: Mapping[str, Any]) -> None:
        """Takes this rank's part of each whole tensor or array, by the members' names."""

        def part(member: Slice, offset: int, count: int) -> np.ndarray | None:
            value = values.get(member.name)
            if value is None:
                return None
            return (to_array(value) if isinstance(value, Tensor) else value).reshape(-1)[offset : offset + count]

        for member in (member for member in self.members if member.name in values):
            shape, given = list(member.parameter.shape), list(values[member.name].shape)
            require(given == shape, f"{member.name} has shape {shape}, and the state has {given}.")
        self.load(slot, part)

    # Weights that a script may read and write

    def exposed_weights(self) -> Tensor:
        """The whole weights. What is written into them reaches the shards, and they follow later updates."""
        if not self.on_demand:
            assert self.replica is not None
            self.adopt_changes()
            return self.replica
        if self._exposed is None:
            self._exposed = self.read(WEIGHT).astype(self.parameter_dtype).clone()
        return self._exposed

    def drop_exposed_weights(self) -> None:
        self._adopt_exposed()
        self._exposed = None

    def begin_change(self) -> None:
        """Before writing into the shards of the weights."""
        self.adopt_changes()
        self._is_changing = True

    def end_change(self) -> None:
        """After writing, and after `publish`."""
        if self._exposed is not None:
            internals.copy_into(self._exposed, self.read(WEIGHT).astype(self._exposed.dtype))
        self._is_changing = False

    def adopt_changes(self) -> None:
        """Brings what a script has written into the parameters to the shards, so that the next update keeps it."""
        if self.on_demand:
            self._adopt_exposed()
            return
        assert self.replica is not None
        if self.reclaim_parameters(self.replica) | self._has_new_versions() or not self.is_narrowed:
            self._adopt(self.replica)

    def _has_new_versions(self) -> bool:
        before = [member.version for member in self.members]
        for member in self.members:
            member.version = member.parameter.inplace_version
        return before != [member.version for member in self.members]

    def reclaim_parameters(self, whole: Tensor) -> bool:
        """An assignment may give a parameter new memory. Copies its value into `whole`, and points it there again."""
        base, width, has_moved = whole.data_ptr(), whole.element_size(), False
        for member in self.members:
            parameter = member.parameter
            if internals.has_memory(parameter) and parameter.data_ptr() != base + width * member.start:
                member.write(whole, parameter)
                internals.refill(without_label(parameter), member.window(whole))
                has_moved = True
        return has_moved

    def _adopt_exposed(self) -> None:
        if self._exposed is not None and not self._is_changing:
            self._adopt(self._exposed)
            if self.replica is not None:
                internals.copy_into(self.replica, self._exposed.astype(self.dtype))

    def _adopt(self, whole: Tensor) -> None:
        own, shard = self.own_part(whole), internals.local(self.slots[WEIGHT])
        if own.data_ptr() == shard.data_ptr():
            return
        changed = own.astype(shard.dtype)
        if own.element_size() < shard.element_size():  # master weights keep their precision where nothing was written
            changed = paddle.where(shard.astype(own.dtype).astype(shard.dtype) == changed, shard, changed)
        internals.copy_into(shard, changed)

    # These run on the scheduler's thread, on every rank at once.

    def publish(self) -> None:
        """Brings the replica up to date with the shards."""
        if self.replica is not None:
            self.gather(self.slots[WEIGHT], self.replica)()

    def gather(self, shard: Tensor, whole: Tensor) -> Result:
        return self.shard_groups.shards.start_all_gather(whole, internals.local(shard).astype(whole.dtype))

    def _gather_for_layer(self, is_wanted: bool | None) -> Result:
        self._adopt_exposed()
        shard = internals.local(self.slots[WEIGHT])
        if shard.place.is_cpu_place():
            return self.gather(shard, passing_buffer(self.size, self.dtype))
        if not is_wanted and self.shard_groups.shards.has_own_stream:
            paddle.device.synchronize()  # or a rank that skips a whole pass would queue buffers for all of it
        return self.gather(shard, internals.empty_beside(shard, self.size, getattr(paddle, self.dtype)))

    def _gather_slot(self, slot: str, _: Any) -> Result:
        return self._gather_shard(self.slots[slot])

    def _gather_shard(self, shard: Tensor | None) -> Result:
        whole = paddle.empty([self.size], self.state_dtype)
        return self.gather(self.own_part(whole) if shard is None else shard, whole)
