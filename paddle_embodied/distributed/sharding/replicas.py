"""The one-line form: plain parameters, whole on every rank, whose gradients are averaged after each backward pass."""

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.distributed.comm.scheduler import Phase
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.sharding import labels
from paddle_embodied.distributed.sharding.parameters import ManagedParameter
from paddle_embodied.distributed.sharding.refusals import refuse_unless
from paddle_embodied.ops import internals
from paddle_embodied.ops.flat import Part, write_parts

_BUCKET_ELEMENTS = 1 << 22
_CHECK_EVERY = 100  # steps between comparisons of the ranks' weights, after the first few


class Replicas:
    def __init__(self) -> None:
        self.world = world()
        self._parameters: list[weakref.ref] = []  # of all optimizers, in the same order on every rank
        self._places: dict[int, int] = {}  # by the parameter's id
        self._buffers: dict[str, Tensor] = {}  # by type. New ones would cost a page fault for each page
        self._unhooked: set[int] = set()
        self._changed: set[int] = set()  # places whose gradient has grown since it was last averaged
        self._averaged: set[int] = set()  # places that a backward pass has averaged since their last step

    def join(self) -> None:
        """Every rank calls it at the same point of the script."""
        self._averaging = self.world.scheduler.register(self._average_changed)

    def _place(self, parameter: Tensor) -> int | None:
        place = self._places.get(id(parameter))
        return place if place is not None and self._parameters[place]() is parameter else None

    def has(self, parameter: Tensor) -> bool:
        return self._place(parameter) is not None

    def add(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            self._places[id(parameter)] = len(self._parameters)
            self._unhooked.add(len(self._parameters))
            self._parameters.append(weakref.ref(parameter))

    def before_backward(self) -> None:
        refuse_unless(
            self._parameters,
            "No optimizer exists yet, so auto-DP does not know which gradients to average. Make one of Paddle's first, "
            "or wrap the model in paddle.DataParallel. For a pass of this rank's alone, use `with dist.local():`.",
        )
        for place in list(self._unhooked):
            parameter = self._parameters[place]()
            if parameter is None or isinstance(parameter, ManagedParameter):
                self._unhooked.remove(place)
            elif not parameter.stop_gradient:  # a frozen one takes no hook, and may be thawed later
                internals.after_gradient(parameter, functools.partial(self._changed.add, place))
                self._unhooked.remove(place)

    def after_backward(self, loss: float | None) -> float | None:
        """Makes each `grad` that of the whole batch. Returns the mean of the ranks' losses."""
        if not self._changed and loss is None:
            return None
        request = self.world.scheduler.request(Phase.BACKWARD_END, 0, self._averaging, loss or 0.0)
        return self.world.scheduler.wait(request)

    def _average_changed(self, loss: float | None) -> float:
        flags = [float(place in self._changed) for place in range(len(self._parameters))]
        sums = paddle.to_tensor([*flags, loss or 0.0], "float64")
        self.world.everyone.all_reduce(sums)
        *flags, total_loss = sums.tolist()
        places = [place for place, flag in enumerate(flags) if flag]
        self._average(self._parameters[place]() for place in places)
        self._averaged.update(places)
        self._changed.clear()
        return total_loss / self.world.size

    def before_step(self, optimizer: Any, correction: float) -> None:
        """Averages gradients that were assigned, as from `paddle.grad`, and checks that the ranks still agree."""
        refuse_unless(
            hasattr(optimizer, "auto_dp_steps"),
            "Call enable_auto_dp() before making the optimizer, so that all ranks start from the same weights.",
        )
        parameters = [item for item in internals.optimizer_parameters(optimizer) if not item.stop_gradient]
        places = [self._place(parameter) for parameter in parameters]
        assigned = [
            index
            for index, (parameter, place) in enumerate(zip(parameters, places, strict=True))
            if internals.gradient(parameter) is not None and (place in self._changed or place not in self._averaged)
        ]
        optimizer.auto_dp_steps += 1
        is_checked = optimizer.auto_dp_steps <= 3 or optimizer.auto_dp_steps % _CHECK_EVERY == 0
        state = repr(_fingerprint(parameters)) if is_checked else None
        own: dict[str, Any] = {"assigned": dict.fromkeys(assigned, 1), "states": {state: 1}}
        reports = self.world.sum_object("comparing the weights", own)
        refuse_unless(
            len(reports["states"]) == 1,
            "The ranks' weights have come apart, so the script changes them by one rank's own data or random numbers. "
            "Make the same change on every rank.",
        )
        late = [parameters[index] for index in sorted(map(int, reports["assigned"]))]
        if late:
            self.world.scheduler.run_together("averaging the gradients", lambda: self._average(late))
        if correction != 1:
            for gradient in filter(internals.has_memory, map(internals.gradient, parameters)):
                internals.local(gradient).scale_(correction)
        self._averaged.difference_update(places)
        self._changed.difference_update(places)

    def average_results(self, inputs: list[Tensor], gradients: list[Any], is_weight: list[bool]) -> None:
        """Of `paddle.grad`, in place. A gradient that only some ranks have counts as zero on the others."""
        own = {place: 1 for place, item in enumerate(gradients) if is_weight[place] and item is not None}
        places = sorted(map(int, self.world.sum_object("paddle.grad()", own)))
        for place in places:
            given = gradients[place]
            gradients[place] = (
                paddle.zeros(inputs[place].shape, inputs[place].dtype) if given is None else given.clone()
            )
        self.world.scheduler.run_together("paddle.grad()", lambda: self._average_tensors(gradients[p] for p in places))

    def _average(self, parameters: Iterable[Any]) -> None:
        gradients = []
        for parameter in parameters:
            if internals.gradient(parameter) is None:
                labels.add_gradient(parameter, paddle.zeros(parameter.shape, parameter.dtype))
            gradients.append(internals.gradient(parameter))
        self._average_tensors(gradients)

    def _average_tensors(self, gradients: Iterable[Any]) -> None:
        bucket: list[Tensor] = []
        elements = 0
        for gradient in gradients:
            if bucket and (elements >= _BUCKET_ELEMENTS or gradient.dtype != bucket[0].dtype):
                self._average_bucket(bucket)
                bucket, elements = [], 0
            bucket += [gradient.detach()] * bool(gradient.size)
            elements += int(gradient.size)
        if bucket:
            self._average_bucket(bucket)

    def _average_bucket(self, gradients: list[Tensor]) -> None:
        dtype = "float64" if gradients[0].dtype == paddle.float64 else "float32"
        edges = [0, *itertools.accumulate(int(gradient.size) for gradient in gradients)]
        parts = [Part(start, end, gradient) for start, end, gradient in zip(edges, edges[1:], gradients, strict=False)]
        if dtype not in self._buffers or self._buffers[dtype].shape[0] < edges[-1]:
            self._buffers[dtype] = paddle.empty([edges[-1]], dtype)
        flat = internals.window(self._buffers[dtype], 0, edges[-1])
        write_parts(flat, parts)
        self.world.everyone.all_reduce(flat)
        flat.scale_(1 / self.world.size)
        for (start, end, _), gradient in zip(parts, gradients, strict=True):
            mean = internals.window(flat, start, end).reshape(gradient.shape).astype(gradient.dtype)
            internals.copy_into(gradient, mean) if gradient.is_contiguous() else paddle.assign(mean, gradient)


@paddle.no_grad()
def _fingerprint(parameters: list[Tensor]) -> float:
    sums = [internals.local(item).astype("float32").sum().item() for item in parameters]
    return float(sum(sums))
