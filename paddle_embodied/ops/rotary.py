"""Rotary position embedding."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.ops import precision
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.exporting import exportable
from paddle_embodied.ops.gpu import rotary as fused
from paddle_embodied.ops.self_check import SelfCheck


@exportable
def rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns x [tokens, heads, size] by constant angles [tokens, size / 2].

    Channel i pairs with i + size / 2, or with its neighbour if `interleaved`.
    """
    tokens, _, size = x.shape
    if size % 2 or not cos.shape == sin.shape == [tokens, size // 2]:
        raise ValueError(f"Angles of shape {cos.shape} do not fit heads of shape {x.shape}.")
    if ROTARY_CHECK.allows(x):
        with precision.in_float32():
            return fused.rotary(x, cos, sin, interleaved)
    if native.handles(x, cos, sin):
        return native.apply(_Rotary, x, cos, sin, interleaved)
    if x.place.is_cpu_place():
        return _plain_rotary(x, cos, sin, interleaved)
    return _LeanRotary.apply(x, cos, sin, interleaved)


def _plain_rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    tokens, heads, size = x.shape
    axis = -1 if interleaved else -2
    pairs = x.reshape([tokens, heads, size // 2, 2] if interleaved else [tokens, heads, 2, size // 2])
    first, second = (half.squeeze(axis) for half in paddle.split(pairs, 2, axis=axis))
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    turned = paddle.stack([first * cos - second * sin, second * cos + first * sin], axis=axis)
    return turned.reshape(x.shape).astype(x.dtype)


def _exercise(x: Tensor, y: Tensor) -> list[Tensor]:
    angles = y[:, :32].detach().astype("float32")
    heads = (x * y).reshape([x.shape[0], -1, 64])
    return [rotary(heads, angles.cos(), angles.sin(), interleaved) for interleaved in (False, True)]


ROTARY_CHECK = SelfCheck("rotary", _exercise)


class _LeanRotary(paddle.autograd.PyLayer):
    """The plain form, saving no activation: its gradient is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.angles, ctx.interleaved = (cos, sin), interleaved
        return _plain_rotary(x, cos, sin, interleaved)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        cos, sin = ctx.angles
        return _plain_rotary(d_y, cos, -sin, ctx.interleaved), None, None


class _Rotary(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.angles, ctx.interleaved = (cos, sin), interleaved
        y = native.new_buffer(x.shape)
        native.call("rotary", x, cos, sin, y, *x.shape, interleaved, 1.0)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        d_x = native.new_buffer(d_y.shape)
        native.call("rotary", d_y, *ctx.angles, d_x, *d_y.shape, ctx.interleaved, -1.0)
        return d_x, None, None
