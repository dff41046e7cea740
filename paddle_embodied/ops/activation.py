"""Activations, alone or gating a second projection."""

import math
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from paddle_embodied.ops.compiling import compiled
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.exporting import exportable
from paddle_embodied.ops.self_check import SelfCheck


def _silu(x: Tensor) -> Tensor:
    """On a CPU, Paddle's own has a gradient of NaN below about -88. A tensor that is being compiled has no place."""
    is_on_device = paddle.in_dynamic_mode() and not x.place.is_cpu_place()
    return functional.silu(x) if is_on_device else x * functional.sigmoid(x)


ACTIVATIONS = {
    "silu": _silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate=True),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * functional.sigmoid(1.702 * x),
    "relu": functional.relu,
    "mish": lambda x: x * functional.softplus(x).tanh(),
}


@exportable
def activation(x: Tensor, kind: str, up: Tensor | None = None) -> Tensor:
    """kind(x), times `up` if given."""
    if up is not None and up.shape != x.shape:
        raise ValueError(f"The gate {x.shape} and what it gates {up.shape} differ in shape.")
    if kind == "silu" and up is not None and up.dtype == x.dtype and GATED_ACTIVATION_CHECK.allows(x):
        return functional.swiglu(x, up)
    if (result := compiled(_plain_activation, x, kind, up)) is not None:
        return result
    if native.handles(x, up):
        return native.apply(_Activation, x, up, list(ACTIVATIONS).index(kind))
    return _plain_activation(x, kind, up)


GATED_ACTIVATION_CHECK = SelfCheck("gated activation", lambda x, y: [activation(x, "silu", y)])


def _plain_activation(x: Tensor, kind: str, up: Tensor | None) -> Tensor:
    activated = ACTIVATIONS[kind](x)
    return activated if up is None else activated * up


class _Activation(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor | None, kind: int) -> Tensor:
        native.note_inputs(ctx, x, up)
        ctx.kind = kind
        ctx.save_for_backward(x, *([] if up is None else [up]))
        y = native.new_buffer(x.shape)
        native.call("activation", x, up, None, y, None, math.prod(x.shape), kind)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        x, *rest = ctx.saved_tensor()
        up = rest[0] if rest else None
        d_x, d_up = native.new_buffer(x.shape), None if up is None else native.new_buffer(x.shape)
        native.call("activation", x, up, d_y, d_x, d_up, math.prod(x.shape), ctx.kind)
        return native.gradients(ctx, d_x, d_up)
