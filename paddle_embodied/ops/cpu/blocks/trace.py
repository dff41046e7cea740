"""Lists the kernels that operations call on placeholders, and follows the same operations backwards."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import paddle

from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.cpu.blocks.placeholders import Buffer, Placeholder, scaled, summed


class Call(NamedTuple):
    name: str
    arguments: tuple
    refusal: str | None


class _Context:
    """What a PyLayer is given in place of Paddle's."""

    saved: tuple[Placeholder, ...] = ()

    def save_for_backward(self, *tensors: Placeholder) -> None:
        self.saved = tensors

    def saved_tensor(self) -> tuple[Placeholder, ...]:
        return self.saved


class KernelCall(NamedTuple):
    """An operation that a gradient may pass through."""

    operation: type[paddle.autograd.PyLayer]
    context: _Context
    inputs: list[Placeholder]
    results: Sequence[Placeholder]


class Trace:
    """Of one pass. Under `native.tracing` it stands where the kernels, the allocator and autograd would."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.steps: list[KernelCall] = []
        self.made: set[Buffer] = set()
        self.seeds: list[Buffer] = []

    def call(self, name: str, arguments: tuple, refusal: str | None) -> None:
        self.calls.append(Call(name, arguments, refusal))

    def new_buffer(self, shape: Sequence[int]) -> Placeholder:
        made = Placeholder(shape)
        self.made.add(made.buffer)
        return made

    def seed(self) -> Placeholder:
        seed = Placeholder([native.SEED_WORDS], paddle.int64)
        self.seeds.append(seed.buffer)
        return seed

    def apply(self, operation: type[paddle.autograd.PyLayer], arguments: tuple) -> Any:
        context = _Context()
        result = operation.forward(context, *arguments)
        results = _as_tuple(result)
        for item in results:
            item.stop_gradient = False
        inputs = [item for item in arguments if isinstance(item, Placeholder | paddle.Tensor)]
        self.steps.append(KernelCall(operation, context, inputs, results))
        return result

    def uses(self) -> list[list[Buffer]]:
        """For each kernel, the buffers that it reads or writes."""
        return [[item.buffer for item in call.arguments if isinstance(item, Placeholder)] for call in self.calls]

    def in_own_memory(self, results: Iterable[Placeholder]) -> list[Buffer]:
        """For each result, memory that this pass fills and no other result shares. It copies where it must."""
        buffers: list[Buffer] = []
        for result in results:
            is_own = result.buffer in self.made and result.buffer not in buffers
            buffers.append(result.buffer if is_own else scaled(result).buffer)
        return buffers


def backward(steps: Sequence[KernelCall], seen: Iterable[tuple[Placeholder, Placeholder]]) -> dict[Buffer, Placeholder]:
    """From pairs of a result and its gradient, to the gradient of each input that one reaches."""
    gradients: dict[Buffer, Placeholder] = {}

    def add(value: Placeholder, gradient: Placeholder) -> None:
        earlier = gradients.get(value.buffer)
        gradients[value.buffer] = gradient if earlier is None else summed(earlier, gradient)

    for result, gradient in seen:
        add(result, gradient)
    for operation, context, inputs, results in reversed(steps):
        if not any(result.buffer in gradients for result in results):
            continue
        upstream = [(gradients.pop(item.buffer, None) or _zeros(item.buffer)).reshape(item.shape) for item in results]
        for value, gradient in zip(inputs, _as_tuple(operation.backward(context, *upstream)), strict=True):
            if gradient is not None and not value.stop_gradient:
                add(value, gradient)
    return gradients


def _zeros(like: Buffer) -> Any:
    zeros = native.new_buffer([like.elements])
    native.call("fill_with_zeros", zeros, like.elements)
    return zeros


def _as_tuple(result: Any) -> tuple:
    return result if isinstance(result, tuple) else (result,)
