"""Dropout that keeps no mask."""

import math
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.ops.cpu import native


def dropout(x: Tensor, rate: float) -> Tensor:
    """Zeroes a share `rate` of x, and scales the rest up. It follows `paddle.seed`. A rate of 0 costs nothing."""
    if not 0 <= rate < 1:
        raise ValueError(f"A dropout rate must be from 0 to below 1, not {rate}.")
    if not rate:
        return x
    if not native.handles(x):
        return paddle.nn.functional.dropout(x, rate)
    return native.apply(_Dropout, x, float(rate))


def _masked(x: Tensor, seed: np.ndarray, rate: float) -> Tensor:
    y = native.new_buffer(x.shape)
    native.call("dropout", x, y, math.prod(x.shape), seed, rate)
    return y


class _Dropout(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        ctx.mask = native.seeds(), rate
        return _masked(x, *ctx.mask)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Tensor:
        return _masked(d_y, *ctx.mask)
