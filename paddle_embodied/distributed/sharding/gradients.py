"""A bucket's gradients, on their way from the parameters (fake Replicate) through Partial to this rank's Shard."""

from concurrent.futures import Future

import paddle
from paddle import Tensor

from paddle_embodied.core.errors import UserError
from paddle_embodied.distributed.comm.collectives import Result
from paddle_embodied.distributed.comm.scheduler import Phase
from paddle_embodied.distributed.sharding import labels
from paddle_embodied.distributed.sharding.bucket import Bucket, Slice
from paddle_embodied.ops import devices, internals
from paddle_embodied.ops.flat import Part, joined_parts, write_parts


class Gradients:
    """The true gradient is the mean over the ranks of two parts: the parameters' own `grad`, and what is reduced."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.shard_groups = bucket, bucket.shard_groups
        # Gradients of half-precision parameters are summed in float32. Gloo's float16 sums overflow.
        self.dtype = bucket.dtype if bucket.parameter_dtype == "float32" or bucket.is_narrowed else bucket.state_dtype
        self.reduced: Tensor | None = None  # this rank's shard of the sum so far
        self.arrived: set[Slice] = set()  # whose `grad` is waiting to be reduced
        self.averagings = 0  # how often the whole gradient has been given back to the parameters
        self._in_flight: Result | None = None  # a reduction that is not yet part of `reduced`
        self._next_partial: Tensor | None = None  # exists once a kernel has been given a window onto it
        self._handed_out: set[Slice] = set()
        # Allocated once, since shards that came and went among the whole buffers would leave the heap full of holes.
        self._shard_buffer: Tensor | None = None
        if self.shard_groups.level >= 2 and not self.shard_groups.world.everyone.has_own_stream:
            self._shard_buffer = paddle.empty([bucket.shard_size], bucket.state_dtype)
        self._reduction = bucket.scheduler.register(self._reduce)
        self._averaging = bucket.scheduler.register(self._average_into_parameters)

    def buffer_for(self, member: Slice) -> Tensor | None:
        """The member's place in the next Partial buffer. A kernel that writes the first gradient there saves a copy."""
        if self.dtype != "float32" or self.bucket.parameter_dtype != "float32":
            return None
        if member in self._handed_out or member in self.arrived:
            return None
        if self._next_partial is None:
            self._next_partial = paddle.empty([self.bucket.size], self.dtype)
        self._handed_out.add(member)
        return member.window(self._next_partial)

    def _is_in_place(self, member: Slice) -> bool:
        gradient = internals.gradient(member.parameter)
        if self._next_partial is None or gradient is None:
            return False
        return gradient.data_ptr() == self._next_partial.data_ptr() + 4 * member.start

    def take(self) -> Tensor:
        """Moves the parameters' gradients into one Partial buffer. A missing one counts as zero."""
        # A window that is not a parameter's gradient may still be in use, as when a layer runs twice.
        in_place = self._handed_out if all(map(self._is_in_place, self._handed_out)) else set()
        parts = []
        for member in self.bucket.members:
            gradient = internals.gradient(member.parameter)
            if gradient is not None:
                if gradient.is_selected_rows():
                    raise UserError(f"{member.name} has a sparse gradient. Build it with sparse=False.")
                parts.append(Part(member.start, member.end, None if member in in_place else gradient))
        if devices.current().is_accelerator:
            flat = joined_parts(parts, self.bucket.size, self.dtype)
        else:
            flat = self._next_partial if in_place else paddle.empty([self.bucket.size], self.dtype)
            write_parts(flat, parts)
        for member in self.bucket.members:
            internals.drop_gradient(member.parameter)
        self.arrived, self._handed_out, self._next_partial = set(), set(), None
        return self.shard_groups.as_partial(flat)

    def start_reducing(self) -> Future:
        with paddle.no_grad():
            partial = self.take()
        return self.bucket.scheduler.request(Phase.BACKWARD, -self.bucket.number, self._reduction, partial)

    def finish_reducing(self) -> None:
        """Adds the latest reduction to `reduced`."""
        if self._in_flight is None:
            return
        shard, self._in_flight = self._in_flight().astype(self.bucket.state_dtype), None
        if self.reduced is not None:
            internals.local(self.reduced).add_(shard)
        elif self._shard_buffer is None:
            self.reduced = self.shard_groups.as_shard(shard)
        else:
            internals.copy_into(self._shard_buffer, shard)
            self.reduced = self.shard_groups.as_shard(self._shard_buffer)

    def start_averaging(self) -> Future:
        """Afterwards each parameter's `grad` is the true, whole gradient on every rank, and nothing is `reduced`."""
        return self.bucket.scheduler.request(Phase.GRADIENTS, self.bucket.number, self._averaging)

    def clear_own(self, members: list[Slice]) -> None:
        """Drops what this rank has not yet reduced."""
        for member in self.arrived.intersection(members):
            internals.drop_gradient(member.parameter)
        self.arrived.difference_update(members)

    def clear(self, members: list[Slice]) -> None:
        self.finish_reducing()  # NCCL may still be writing into memory that is about to be freed
        self.clear_own(members)
        if len(members) == len(self.bucket.members):
            self.reduced, self._handed_out, self._next_partial = None, set(), None
        elif self.reduced is not None:
            for piece in self.bucket.pieces():
                if piece.member in members:
                    piece.window(self.reduced).zero_()

    # These run on the scheduler's thread, on every rank at once.

    def _reduce(self, partial: Tensor | None) -> None:
        flat = paddle.zeros([self.bucket.size], self.dtype) if partial is None else internals.local(partial)
        self.finish_reducing()
        if self.shard_groups.latest_reduction is not None:  # or each would keep its whole buffer until the step
            self.shard_groups.latest_reduction.finish_reducing()
        self.shard_groups.latest_reduction = self
        if self.shard_groups.level:
            self._in_flight = self.shard_groups.shards.start_reduce_scatter(flat)
        else:
            self._in_flight = self.shard_groups.copies.start_all_reduce(flat)
        if not self.shard_groups.world.everyone.has_own_stream:
            self.finish_reducing()

    def average_over_copies(self) -> None:
        """On a 2-D mesh, each group has reduced only its own ranks' gradients so far."""
        if self.reduced is not None:
            self.shard_groups.copies.all_reduce(internals.local(self.reduced))
            internals.local(self.reduced).scale_(1 / self.shard_groups.copies.size)

    def _average_into_parameters(self, _: object) -> None:
        bucket, world = self.bucket, self.shard_groups.world
        self.finish_reducing()
        whole = internals.local(self.take()).astype(bucket.state_dtype)
        if self.reduced is not None:  # at stage 0 every rank holds the same sum
            bucket.own_part(whole).add_(internals.local(self.reduced) / (1 if self.shard_groups.level else world.size))
        flags = paddle.to_tensor([float(member.has_gradient) for member in bucket.members])
        world.everyone.all_reduce(flags)
        world.everyone.all_reduce(whole)
        whole = (whole / world.size).astype(bucket.parameter_dtype)
        for member, flag in zip(bucket.members, flags.tolist(), strict=True):
            member.has_gradient = flag > 0
            if member.has_gradient:
                labels.add_gradient(member.parameter, member.window(whole))
                self.arrived.add(member)
        self.reduced, self.averagings = None, self.averagings + 1
