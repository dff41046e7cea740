"""Holds a unit's parameters whole only while it computes, forward and backward."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_embodied.core.trees import leaves, map_leaves
from paddle_embodied.distributed.comm.scheduler import CollectiveScheduler, Phase
from paddle_embodied.distributed.sharding.bucket import Bucket
from paddle_embodied.ops import internals


class LayerHook(functools.partial):
    """A forward hook that does nothing in a deep copy of the layer, since the copy is a plain layer."""

    only_gathers = True  # see `internals.runs_as_written`

    def __deepcopy__(self, memo: dict) -> Callable[..., None]:
        return _do_nothing


def _do_nothing(*_: Any) -> None:
    return None


class Unit:
    """A layer whose parameters are gathered and freed together."""

    def __init__(self, layer: nn.Layer, buckets: Sequence[Bucket]) -> None:
        self.buckets = buckets
        self.has_frozen = not all(bucket.trainable for bucket in buckets)
        # A frozen weight may lie on the way to any trained one, also to one that is kept elsewhere, such as an adapter.
        members = [member.parameter for bucket in buckets for member in bucket.members]
        reached = layer.parameters() if self.has_frozen else members
        self.trained = frozenset(id(parameter) for parameter in reached if not parameter.stop_gradient)
        self.is_present = False
        self.is_exposed = False  # a script uses its weights outside the layer, and may write into them
        self.is_pinned = False  # a backward pass may need them at any time
        self.is_recorded = False  # autograd has seen a call of it in the forward pass
        self.fetches: list[Future] | None = None
        self.depth = 0  # calls in progress, of the unit or its sublayers
        self.open_inputs = 0  # whose gradient has yet to leave the unit
        self.open_parameters: set[int] = set()  # that expect gradients

    def start_fetch(self, phase: Phase) -> None:
        if not self.is_present and self.fetches is None:
            # In the backward pass a prefetch comes just before the reduction of the unit after it.
            position = self.buckets[0].number if phase == Phase.FORWARD else -self.buckets[-1].number - 1.5
            self.fetches = [bucket.fetch(phase, position) for bucket in self.buckets]

    def expose(self, pin: bool = False) -> None:
        if not self.is_exposed:
            with paddle.no_grad():
                for bucket in self.buckets:
                    whole = bucket.exposed_weights()
                    if not self.is_present:
                        bucket.reclaim_parameters(whole)
                    bucket.install(whole)
            self.is_present, self.is_exposed, self.fetches = True, True, None
        self.is_pinned |= pin

    def keep_outside_writes(self) -> None:
        """Moves what a script has written into the parameters to the buckets, and frees them."""
        parameters = (member.parameter for bucket in self.buckets for member in bucket.members)
        if not self.is_present and any(map(internals.has_memory, parameters)):  # `paddle.assign` gave it memory
            self.expose()
        if self.is_exposed:
            self.release()

    def release(self) -> None:
        if self.is_pinned:
            return
        if self.is_present:
            for bucket in self.buckets:
                if self.is_exposed:
                    bucket.reclaim_parameters(bucket.exposed_weights())
                bucket.release()
                bucket.drop_exposed_weights()
        self.is_present, self.is_exposed, self.fetches = False, False, None


class Gatherer:
    """Freeing a unit too late costs memory, and too early would crash. So when in doubt, a unit is kept."""

    def __init__(
        self,
        units: Mapping[nn.Layer, Sequence[Bucket]],
        scheduler: CollectiveScheduler,
        on_backward: Callable[[], None],
    ) -> None:
        self.scheduler, self.on_backward = scheduler, on_backward
        self.in_backward = False
        self.has_run = False  # a forward pass, since the last backward pass or step
        self.units: list[Unit] = []
        self.unit_of: dict[Bucket, Unit] = {}
        self._awaiting: dict[int, list[Unit]] = collections.defaultdict(list)  # by the id of a parameter
        self._follows: dict[tuple[Phase, Unit], Unit] = {}  # learnt from the previous pass, for prefetching
        self._latest: tuple[Phase, Unit] | None = None
        for layer, buckets in units.items():
            unit = Unit(layer, buckets)
            self.units.append(unit)
            self.unit_of |= dict.fromkeys(buckets, unit)
            for trained in unit.trained:
                self._awaiting[trained].append(unit)
            owned = {id(member.parameter) for bucket in buckets for member in bucket.members}
            # Sublayers are hooked too: one may be called directly, or keep a result aside, such as a router's loss.
            for part in layer.sublayers(include_self=True):
                if part is layer or any(id(item) in owned for item in part.parameters(include_sublayers=False)):
                    part.register_forward_pre_hook(LayerHook(self._enter, unit), with_kwargs=True, prepend=True)
                    part.register_forward_post_hook(LayerHook(self._leave, unit))

    def _ensure(self, unit: Unit) -> None:
        if unit.is_present:
            return
        phase = Phase.BACKWARD if self.in_backward else Phase.FORWARD
        unit.start_fetch(phase)
        if self._latest is not None and self._latest[0] == phase and self._latest[1] is not unit:
            self._follows[self._latest] = unit
        self._latest = (phase, unit)
        upcoming = self._follows.pop(self._latest, None)
        if upcoming is not None and upcoming.buckets[0].replica is None:
            upcoming.start_fetch(phase)
            if upcoming.buckets[0].shard_groups.shards.has_own_stream:
                # A collective waits for all kernels queued before it, so it must be launched before this unit's.
                for fetch in upcoming.fetches or ():
                    self.scheduler.wait(fetch)
        for bucket, fetch in zip(unit.buckets, unit.fetches or (), strict=True):
            bucket.install(self.scheduler.wait(fetch)())
        unit.is_present, unit.fetches = True, None

    def gather(self, unit: Unit, writes: bool) -> None:
        """For a use of a weight that no call of its layer has announced."""
        if writes or (unit.depth == 0 and not self.in_backward):
            unit.expose(pin=paddle.is_grad_enabled())
        elif unit.depth == 0:  # a part of the layer is being recomputed, and must see the weights that it saw before
            self._ensure(unit)

    def _enter(self, unit: Unit, layer: nn.Layer, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if unit.depth == 0 and not self.in_backward:
            unit.keep_outside_writes()
        self._ensure(unit)
        self.has_run = True
        unit.depth += 1
        if unit.depth > 1 or not paddle.is_grad_enabled():
            return args, kwargs
        # A recorded call may be recomputed after some gradients have come, such as its last bias's. None comes twice.
        if not (self.in_backward and unit.is_recorded and unit.open_parameters):
            unit.open_parameters = set(unit.trained)
        unit.is_recorded |= not self.in_backward
        if not unit.has_frozen or not any(not tensor.stop_gradient for tensor in leaves((args, kwargs), Tensor)):
            return args, kwargs
        return map_leaves(functools.partial(self._watch_input, unit), (args, kwargs))

    def _watch_input(self, unit: Unit, value: Any) -> Any:
        """A frozen weight reports no gradient, so the inputs' gradients tell when it has been used."""
        if not isinstance(value, Tensor) or value.stop_gradient:
            return value
        own = value.clone()  # other layers may read the original, and its gradient would wait for them
        if not self.in_backward:  # a recomputed pass may never be differentiated
            unit.open_inputs += 1
            own.register_hook(functools.partial(self._input_done, unit))
        return own

    def _leave(self, unit: Unit, layer: nn.Layer, inputs: Any, outputs: Any) -> None:
        unit.depth -= 1
        for tensor in leaves(outputs, Tensor):
            if not tensor.stop_gradient and not tensor.is_leaf:
                tensor.register_hook(functools.partial(self._output_reached, unit))
        if unit.depth == 0 and not self.in_backward:
            unit.release()

    def _output_reached(self, unit: Unit, gradient: Tensor) -> None:
        self.on_backward()
        self._ensure(unit)

    def _input_done(self, unit: Unit, gradient: Tensor) -> None:
        unit.open_inputs -= 1
        self._release_if_done(unit)

    def gradient_arrived(self, parameter: Tensor) -> None:
        for unit in self._awaiting.get(id(parameter), ()):
            unit.open_parameters.discard(id(parameter))
            self._release_if_done(unit)

    @staticmethod
    def _release_if_done(unit: Unit) -> None:
        if not unit.open_parameters and unit.open_inputs == 0:
            unit.release()

    def end_forward(self) -> None:
        self._latest = None
        for unit in self.units:
            unit.fetches = None  # a prefetch that this batch did not need

    def release_all(self) -> None:
        self.in_backward, self.has_run, self._latest = False, False, None
        for unit in self.units:
            unit.is_pinned = unit.is_recorded = False
            unit.keep_outside_writes()
            unit.release()
            unit.depth = unit.open_inputs = 0
