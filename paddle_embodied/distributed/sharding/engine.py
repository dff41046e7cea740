"""A model's buckets, and the moments at which their weights are gathered and their gradients reduced."""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.files import digest
from paddle_embodied.core.trees import leaves
from paddle_embodied.distributed.comm.scheduler import Phase
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.sharding import labels
from paddle_embodied.distributed.sharding.bucket import Bucket, Slice, WeightSource
from paddle_embodied.distributed.sharding.gathering import Gatherer, LayerHook
from paddle_embodied.distributed.sharding.gradients import Gradients
from paddle_embodied.distributed.sharding.parameters import Owner, explain_missing_weight, manage
from paddle_embodied.distributed.sharding.partition import find_units, plan_buckets
from paddle_embodied.distributed.sharding.stages import ShardGroups, ShardingStage0
from paddle_embodied.ops import internals
from paddle_embodied.ops.cpu.native import GRADIENT_BUFFER


class Engine:
    def __init__(
        self,
        model: nn.Layer,
        parameters: Mapping[str, Tensor],
        stage: ShardingStage0,
        mesh: Any,
        source: WeightSource | None = None,
    ) -> None:
        """`parameters` are those of `model` to take over, by path; `mesh` is the one that the batch is on."""
        self.world, self.mesh = world(), mesh
        self.scheduler = self.world.scheduler
        self._check_ranks_agree(parameters, stage)
        self.shard_groups = ShardGroups(stage, stage.mesh or mesh, self.world)
        self.reduce_in_backward = self.shard_groups.level >= 2
        self.is_summed = False  # the true gradient is in the shards, and no rank has added to it since
        self.counts_gradients = True  # False during a filler batch, whose gradients are zeros
        self.is_loading = False
        self.is_in_inner_pass = False  # a backward pass that runs inside another
        # Every rank calls it with the learning rate before the gradients are summed. It returns a factor for them.
        self.check_step: Callable[[float], float] = lambda _: 1.0
        self._is_exposed = False  # the true gradient is in the parameters' `grad`
        self._is_quiet = False  # no rank has a gradient under way
        self._reducing: Future | None = None
        self._tracer = internals.current_tracer()
        self._is_end_hooked = False
        self._is_observing = True
        self._in_this_pass: dict[Bucket, set[Slice]] = collections.defaultdict(set)
        units = find_units(model, stage.units)
        self.parameters = list(parameters.values())
        for parameter in self.parameters:
            labels.take_off(parameter)
        self.buckets: list[Bucket] = []
        by_unit: dict[nn.Layer, list[Bucket]] = {}
        for plan in plan_buckets(model, parameters, units, stage, self.shard_groups.level):
            bucket = Bucket(plan, self.shard_groups)
            with paddle.no_grad():
                bucket.fill(source)
            self.buckets.append(bucket)
            if plan.unit is not None and plan.on_demand:
                by_unit.setdefault(units[plan.unit], []).append(bucket)
        self.trainable = [bucket for bucket in self.buckets if bucket.trainable]
        # A second backward pass would add to a narrow parameter's gradient in bfloat16, and the shards add in float32.
        self.reduce_in_backward |= any(bucket.is_narrowed for bucket in self.trainable)
        self.gradients = {bucket: Gradients(bucket) for bucket in self.trainable}
        self.members = [member for bucket in self.trainable for member in bucket.members]
        self.gatherer = Gatherer(by_unit, self.scheduler, self._backward_is_running)
        self.world.explain = explain_missing_weight
        for bucket in self.buckets:
            for member in bucket.members:
                manage(Owner(self, bucket, member, self.gatherer.unit_of.get(bucket)))
                labels.put_on(member.parameter, mesh if self.world.size > 1 else None)
        for index, bucket in enumerate(self.trainable):
            for place, member in enumerate(bucket.members):
                # Weak, since Python's collector cannot see a cycle that passes through Paddle's C++ hooks.
                where = weakref.ref(self), index, place
                internals.after_gradient(member.parameter, functools.partial(_gradient_arrived, *where))
                setattr(member.parameter, GRADIENT_BUFFER, functools.partial(_gradient_buffer, *where))

    def _check_ranks_agree(self, parameters: Mapping[str, Tensor], stage: ShardingStage0) -> None:
        shard_groups = [(name, list(item.shape), item.stop_gradient) for name, item in parameters.items()]
        keys = self.world.all_gather_object(
            "shard_optimizer()", digest(shard_groups, stage.level, stage.dtype, stage.units)
        )
        others = [rank for rank, key in enumerate(keys) if key != keys[0]]
        require(not others, f"Rank {brief(others)} has another model, stage or set of frozen parameters than rank 0.")

    def watch(self, layer: nn.Layer) -> None:
        """Once `layer` has run, no rank still needs this one's shards, so a script may run its own collectives."""
        if self.shard_groups.level == 3:
            layer.register_forward_post_hook(LayerHook(self._forward_ended))

    def _forward_ended(self, layer: nn.Layer, inputs: Any, outputs: Any) -> None:
        if self.gatherer.in_backward:
            return
        self.gatherer.end_forward()
        self.scheduler.barrier("the end of a forward pass", Phase.FORWARD_END)
        for tensor in leaves(outputs, Tensor):
            if not tensor.stop_gradient and not tensor.is_leaf:
                tensor.register_hook(self._output_reached)

    def _output_reached(self, gradient: Tensor) -> None:
        self._backward_is_running()

    # The backward pass

    def _backward_is_running(self) -> None:
        self.gatherer.in_backward = True
        if self._is_observing and not self._is_end_hooked:
            self._is_end_hooked = True
            internals.after_backward(self._backward_ended)

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        """Around `paddle.grad`, below stage 3. Its results may be given to `add_gradients` later."""
        self._is_observing = False
        try:
            yield
        finally:
            self._is_observing = True
            self.gatherer.release_all()

    @contextlib.contextmanager
    def differentiable_backward(self) -> Iterator[None]:
        """Around `paddle.grad(create_graph=True)`. Its graph uses weights outside their layers, so they stay whole."""
        if self.gatherer.has_run:
            for unit in self.gatherer.units:
                unit.expose(pin=True)
        was_in_backward, self._is_observing = self.gatherer.in_backward, False
        try:
            yield
        finally:
            self.gatherer.in_backward, self._is_observing = was_in_backward, True

    def add_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        """One for each of `members`, as if a backward pass had made them."""
        by_member = dict(zip(self.members, gradients, strict=True))
        with self.unobserved(), paddle.no_grad():
            for bucket in reversed(self.trainable):
                for member in bucket.members:
                    if (gradient := by_member[member]) is not None:
                        labels.add_gradient(member.parameter, gradient)
                        self.note_gradient(bucket, member)
        self._backward_ended()

    def note_gradient(self, bucket: Bucket, member: Slice) -> None:
        self._backward_is_running()
        if internals.gradient(member.parameter) is None:
            return
        self.is_summed = self._is_exposed = self._is_quiet = False
        member.has_gradient |= self.counts_gradients
        self.gradients[bucket].arrived.add(member)
        self._in_this_pass[bucket].add(member)
        self.gatherer.gradient_arrived(member.parameter)
        if len(self._in_this_pass[bucket]) == len(bucket.members):
            del self._in_this_pass[bucket]
            if self.reduce_in_backward and not self.world.is_local:
                self._reduce(bucket)

    def _reduce(self, bucket: Bucket) -> None:
        self._wait_for_reduction()  # one in flight bounds the memory
        self._reducing = self.gradients[bucket].start_reducing()

    def _wait_for_reduction(self) -> None:
        if self._reducing is not None:
            self.scheduler.wait(self._reducing)
            self._reducing = None

    def _reduce_the_rest(self) -> None:
        for bucket in reversed(self.trainable):
            if self.gradients[bucket].arrived:
                self._reduce(bucket)

    def _backward_ended(self) -> None:
        self._is_end_hooked = False
        if internals.current_tracer() is not self._tracer or self.is_in_inner_pass:
            return  # an inner pass of reentrant recomputation
        self._in_this_pass.clear()
        self.gatherer.release_all()
        if self.reduce_in_backward and not self.world.is_local:
            self._reduce_the_rest()
            self.scheduler.barrier("the end of a backward pass", Phase.BACKWARD_END)

    # Gradients between passes

    @property
    def gradient_scale(self) -> float:
        """Turns the reduced shards into the mean over the ranks."""
        return 1 / (self.shard_groups.shards.size if self.shard_groups.level else self.world.size)

    def sum_gradients(self, rate: float) -> None:
        """Leaves the sum over the ranks in the reduced shards. Every rank calls it, with the same learning rate."""
        self.gatherer.release_all()
        self._in_this_pass.clear()
        factor = self.check_step(rate)
        while True:
            self._reduce_the_rest()
            flags = sum(member.has_gradient << place for place, member in enumerate(self.members))
            averagings = sum(gradients.averagings for gradients in self.gradients.values())
            own = {"flags": {hex(flags): 1}, "averagings": {averagings: 1}}
            reports = self.world.sum_object("optimizer.step()", own)
            # While this rank waited, another may have read `grad`. That moves the gradients back to the parameters.
            if len(reports["averagings"]) == 1:
                break
        for text in reports["flags"]:
            flags |= int(text, 16)
        for place, member in enumerate(self.members):
            member.has_gradient = bool(flags >> place & 1)
        for gradients in self.gradients.values():
            gradients.finish_reducing()
        if self.shard_groups.level and self.shard_groups.copies.size > 1:
            self.scheduler.run_together("summing the gradients across groups", self._average_over_copies)
        self.scale_gradients(factor)
        self.is_summed, self._is_exposed, self._is_quiet = True, False, False

    def _average_over_copies(self) -> None:
        for gradients in self.gradients.values():
            gradients.average_over_copies()

    def scale_gradients(self, factor: float) -> None:
        """After `sum_gradients`."""
        for gradients in self.gradients.values():
            if gradients.reduced is not None and factor != 1:
                internals.local(gradients.reduced).scale_(factor)

    def expose_gradients(self) -> None:
        """Makes each parameter's `grad` the whole gradient of the whole batch. A script may then change it."""
        if self._is_exposed or self.gatherer.in_backward or self.world.is_local:
            return
        for gradients in self.gradients.values():
            self.scheduler.wait(gradients.start_averaging())
        self.is_summed, self._is_exposed, self._is_quiet = False, True, False

    def note_assigned_gradient(self, bucket: Bucket, member: Slice) -> None:
        member.has_gradient = internals.gradient(member.parameter) is not None
        if bucket.trainable:
            self.gradients[bucket].arrived.add(member)

    def clear_gradients(self, set_to_zero: bool) -> None:
        """Every rank calls it."""
        self._wait_until_quiet()
        for bucket in self.trainable:
            self._clear(bucket, bucket.members, set_to_zero)

    def clear_gradient(self, bucket: Bucket, member: Slice, set_to_zero: bool) -> None:
        if bucket.trainable:
            if not self._is_quiet:
                self._wait_until_quiet()
            self._clear(bucket, [member], set_to_zero)

    def _wait_until_quiet(self) -> None:
        if self.gatherer.in_backward:  # a backward pass raised an error
            self.gatherer.release_all()
        if self.world.is_local:
            return
        self.world.barrier("optimizer.clear_grad()")  # a slower rank may still be adding to the shards, or reading them
        self.is_summed, self._is_exposed, self._is_quiet = False, False, True

    def _clear(self, bucket: Bucket, members: list[Slice], set_to_zero: bool) -> None:
        if self.world.is_local:
            self.gradients[bucket].clear_own(members)
            return
        self.gradients[bucket].clear(members)
        for member in members:
            member.has_gradient &= set_to_zero  # Paddle goes on updating a parameter whose gradient is zeros

    # Weights

    @contextlib.contextmanager
    def loading_weights(self) -> Iterator[None]:
        """In this block, on every rank, `set_value` of a parameter fills this rank's shard and gathers nothing."""
        self.world.barrier("loading weights")  # another rank may still be reading the old ones
        with self.changing_weights(self.buckets):
            self.is_loading = True
            try:
                yield
            finally:
                self.is_loading = False

    @contextlib.contextmanager
    def changing_weights(self, buckets: Sequence[Bucket]) -> Iterator[None]:
        """Around writing into the shards of the weights, on every rank. Afterwards the parameters show the change."""
        self.gatherer.release_all()
        for bucket in buckets:
            bucket.begin_change()
        yield
        replicated = [bucket for bucket in buckets if bucket.replica is not None]
        if self.shard_groups.shards.size == 1:
            _publish(replicated)
        else:
            self.scheduler.run_together("sending the new weights", lambda: _publish(replicated))
        for bucket in buckets:
            bucket.end_change()


def _publish(buckets: Sequence[Bucket]) -> None:
    for bucket in buckets:
        bucket.publish()


def _gradient_arrived(reference: "weakref.ref[Engine]", index: int, place: int) -> None:
    engine = reference()
    if engine is not None:
        engine.note_gradient(engine.trainable[index], engine.trainable[index].members[place])


def _gradient_buffer(reference: "weakref.ref[Engine]", index: int, place: int, parameter: Tensor) -> Tensor | None:
    engine = reference()
    if engine is None:
        return None
    bucket = engine.trainable[index]
    return engine.gradients[bucket].buffer_for(bucket.members[place])
