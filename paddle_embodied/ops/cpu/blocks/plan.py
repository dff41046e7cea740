"""The kernels of one block on inputs of given shapes, forward and backward."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.ops import internals
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.cpu.blocks.kernel_list import KernelList, Place, allocate, floats_for
from paddle_embodied.ops.cpu.blocks.placeholders import Buffer, Placeholder
from paddle_embodied.ops.cpu.blocks.signatures import Describer, Rebuilder
from paddle_embodied.ops.cpu.blocks.trace import Trace, backward

_SEED_BYTES = 8 * native.SEED_WORDS


class Plan:
    """A pass's tensors are numbered: the inputs, the results, one that holds all saved activations, and the seeds."""

    def __init__(self, method: Callable[..., Any], layer: tuple, arguments: tuple) -> None:
        """`layer` and `arguments` are signatures."""
        offered: list[Placeholder] = []

        def make_input(*kind: Any) -> Placeholder:
            offered.append(Placeholder(*kind))
            return offered[-1]

        rebuilder, describer, trace = Rebuilder(make_input), Describer(), Trace()
        block, (args, named) = rebuilder.layer(layer), rebuilder.value(arguments)
        with native.tracing(trace):
            self.result_signature = describer.value(method(block, *args, **dict(named)))
            self.results: list[Placeholder] = describer.tensors
            filled = trace.in_own_memory(self.results)
        self.has_gradients = paddle.is_grad_enabled() and not all(item.stop_gradient for item in self.results)
        touched = set(itertools.chain(*trace.uses()))
        self.used = [index for index, item in enumerate(offered) if item.buffer in touched]
        self.inputs, self._steps = [offered[index] for index in self.used], trace.steps
        self._seeds = len(trace.seeds)

        self._backward_passes: dict[tuple[bool, ...], tuple[KernelList, list[int]]] = {}
        self._place_buffers([*(item.buffer for item in self.inputs), *filled], trace.seeds)
        self._forward = KernelList(trace, self._places)

    def _place_buffers(self, whole: Sequence[Buffer], seeds: Sequence[Buffer]) -> None:
        """All but the temporary ones. Those in `whole` are tensors of their own."""
        self._activations_number, self._seeds_number = len(whole), len(whole) + 1
        places: dict[Buffer, Place] = {buffer: (number, 0) for number, buffer in enumerate(whole)}
        places |= {seed: (self._seeds_number, _SEED_BYTES * index) for index, seed in enumerate(seeds)}
        read_again, self._saved_floats = self._read_by_backward(), 0
        for buffer in read_again:
            if buffer not in places:
                places[buffer] = self._activations_number, 4 * self._saved_floats
                self._saved_floats += floats_for(buffer)
        self._places, self.saved = places, sorted({places[buffer][0] for buffer in read_again})

    def _read_by_backward(self) -> list[Buffer]:
        """What the operations saved, and the constants that they may hold besides, such as angles and groups."""
        inputs = {item.buffer for item in self.inputs}
        saved = [item for step in self._steps for item in step.context.saved if item is not None]
        held = [item for step in self._steps for item in step.inputs if isinstance(item, Placeholder)]
        held = [item for item in held if item.stop_gradient and item.buffer in inputs]
        return list(dict.fromkeys(item.buffer for item in (*saved, *held)))

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Any]]:
        """The results, and all the tensors of the pass."""
        results = [native.new_buffer(item.shape) for item in self.results]
        activations = internals.view_of_array(allocate(self._saved_floats)) if self._saved_floats else None
        tensors = [*inputs, *results, activations, native.seeds(self._seeds) if self._seeds else None]
        self._forward.run(tensors)
        return results, tensors

    def backward(
        self, saved: Sequence[Tensor], seeds: np.ndarray | None, d_results: Sequence[Tensor | None], owners: Sequence
    ) -> list[Tensor | None]:
        """A gradient for each input that has one. `owners` has, for each input, its `native.buffer_owner`."""
        d_results = [None if item.stop_gradient else given for item, given in zip(self.results, d_results, strict=True)]
        arrived = tuple([item is not None for item in d_results])
        if arrived not in self._backward_passes:
            self._backward_passes[arrived] = self._trace_backward(arrived)
        kernels, reached = self._backward_passes[arrived]
        gradients: list[Tensor | None] = [None] * len(self.inputs)
        for index in reached:
            gradients[index] = native.gradient_buffer(self.inputs[index].shape, owners[index])
        tensors: list[Any] = [None] * self._seeds_number
        for index, tensor in zip(self.saved, saved, strict=True):
            tensors[index] = tensor
        kernels.run([*tensors, seeds, *d_results, *gradients])
        return gradients

    def _trace_backward(self, arrived: tuple[bool, ...]) -> tuple[KernelList, list[int]]:
        """For the results that have a gradient. Also gives the inputs that then get one."""
        d_results, trace = [Placeholder(item.shape) for item in self.results], Trace()
        with native.tracing(trace), paddle.no_grad():
            gradients = backward(self._steps, itertools.compress(zip(self.results, d_results, strict=True), arrived))
            reached = [index for index, item in enumerate(self.inputs) if item.buffer in gradients]
            filled = trace.in_own_memory(gradients[self.inputs[index].buffer] for index in reached)
        available, first = {*self.saved, self._seeds_number}, self._seeds_number + 1
        places = {buffer: place for buffer, place in self._places.items() if place[0] in available}
        places |= {item.buffer: (first + index, 0) for index, item in enumerate(d_results)}
        first += len(d_results)
        places |= {buffer: (first + index, 0) for index, buffer in zip(reached, filled, strict=True)}
        return KernelList(trace, places, spent=self._activations_number), reached
