"""What a block computes on while it is traced: shapes without values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle

from paddle_embodied.ops.cpu import native


@dataclass(eq=False)
class Buffer:
    """Memory that a kernel will read or write. Where it lies is decided later."""

    elements: int


class Placeholder:
    """It has as much of a tensor as our operations and blocks use. Paddle's own functions refuse it."""

    place = paddle.CPUPlace()

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any = paddle.float32,
        stop_gradient: bool = True,
        buffer: Buffer | None = None,
    ) -> None:
        self.shape, self.dtype, self.stop_gradient = list(shape), dtype, stop_gradient
        self.buffer = buffer or Buffer(math.prod(shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def detach(self) -> "Placeholder":
        return Placeholder(self.shape, self.dtype, True, self.buffer)

    def reshape(self, shape: Sequence[int]) -> "Placeholder":
        elements = math.prod(self.shape)
        wanted = [elements // -math.prod(shape) if length == -1 else length for length in shape]
        if math.prod(wanted) != elements:
            raise ValueError(f"A tensor of shape {self.shape} cannot have the shape {list(shape)}.")
        return Placeholder(wanted, self.dtype, self.stop_gradient, self.buffer)

    def __getitem__(self, rows: slice) -> "Placeholder":
        if not self.stop_gradient or rows.start or rows.step:
            raise TypeError("A whole block can index only the first rows of a constant. Use ops.part.")
        return Placeholder([len(range(self.shape[0])[rows]), *self.shape[1:]], self.dtype, True, self.buffer)

    def __add__(self, other: "Placeholder") -> "Placeholder":
        if other.shape != self.shape:
            raise ValueError(f"A whole block cannot add tensors of shapes {self.shape} and {other.shape}.")
        return native.apply(_Sum, self, other)

    def __mul__(self, factor: "float | Placeholder") -> "Placeholder":
        """By a number, or by a constant that has one number for each entry of the first axis."""
        if not isinstance(factor, Placeholder):
            return native.apply(_Product, self, None, float(factor))
        if not factor.stop_gradient or factor.shape != [self.shape[0]] + [1] * (self.ndim - 1):
            raise ValueError(f"A whole block cannot multiply tensors of shapes {self.shape} and {factor.shape}.")
        return native.apply(_Product, self, factor, 1.0)


def summed(first: Any, second: Any) -> Any:
    total = native.new_buffer(first.shape)
    native.call("add", first, second, total, math.prod(first.shape))
    return total


def scaled(x: Any, factors: Any = None, factor: float = 1.0) -> Any:
    """In new memory, so that with no factor it is a copy."""
    y = native.new_buffer(x.shape)
    native.call("scale_rows", x, factors, y, x.shape[0], math.prod(x.shape[1:]), factor)
    return y


class _Sum(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, first: Any, second: Any) -> Any:
        return summed(first, second)

    @staticmethod
    def backward(ctx: Any, d_total: Any) -> Any:
        return d_total, d_total


class _Product(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Any, factors: Any, factor: float) -> Any:
        ctx.factors = factors, factor
        return scaled(x, *ctx.factors)

    @staticmethod
    def backward(ctx: Any, d_y: Any) -> Any:
        return scaled(d_y, *ctx.factors), *([] if ctx.factors[0] is None else [None])
