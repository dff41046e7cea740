"""Linear layers under an accelerator's autocast."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.ops import precision
from paddle_embodied.ops.cpu import native


def is_under_autocast(x: Tensor) -> bool:
    return not x.place.is_cpu_place() and precision.half_type() is not None and 0 not in x.shape


def half_linear(x: Tensor, parameters: Sequence[Any]) -> list[Tensor]:
    """The result of each layer. `parameters` are a weight and a bias, or None, for each."""
    weights, biases = parameters[::2], parameters[1::2]
    # Joining copies the weights. That pays in training, but not for the few tokens of a served policy.
    are_alike = len({weight.stop_gradient for weight in weights}) == len({bias is None for bias in biases}) == 1
    joins = are_alike and paddle.is_grad_enabled()
    groups = [parameters] if joins else zip(weights, biases, strict=True)
    return [y for group in groups for y in native.apply(_HalfLinear, x, precision.half_type(), *group)]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else paddle.concat(tensors, axis=-1)


def _parted(joined: Tensor, widths: list[int]) -> list[Tensor]:
    return [joined] if len(widths) == 1 else paddle.split(joined, widths, axis=-1)


def _narrow(parameters: Sequence[Tensor], dtype: str) -> Tensor:
    return _joined([precision.narrowed(item, dtype) for item in parameters])


def _as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape([-1, x.shape[-1]])


class _HalfLinear(paddle.autograd.PyLayer):
    """Holds the parameters themselves, which the engine frees until the backward pass. Autocast would keep casts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: str, *parameters: Any) -> tuple[Tensor, ...]:
        native.note_inputs(ctx, x, *parameters)
        ctx.weights, ctx.biases, ctx.dtypes = parameters[::2], parameters[1::2], (x.dtype, dtype)
        ctx.widths = [weight.shape[1] for weight in ctx.weights]
        with precision.in_float32():
            half = x.astype(dtype)
            ctx.save_for_backward(*([] if ctx.weights[0].stop_gradient else [half]))
            bias = None if ctx.biases[0] is None else _narrow(ctx.biases, dtype)
            return tuple(_parted(paddle.nn.functional.linear(half, _narrow(ctx.weights, dtype), bias), ctx.widths))

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> Any:
        wants_x, *wanted = native.wanted_gradients(ctx)
        d_x, d_parameters = None, [None] * len(wanted)
        with precision.in_float32():
            d_y = _joined(d_results)
            if wants_x:
                d_x = paddle.matmul(d_y, _narrow(ctx.weights, ctx.dtypes[1]), transpose_y=True).astype(ctx.dtypes[0])
            if any(wanted[::2]):
                d_weight = paddle.matmul(_as_rows(*ctx.saved_tensor()), _as_rows(d_y), transpose_x=True)
                d_parameters[::2] = _parted(d_weight.astype(ctx.weights[0].dtype), ctx.widths)
            if any(wanted[1::2]):
                d_bias = _as_rows(d_y).sum(0, dtype="float32").astype(ctx.biases[0].dtype)
                d_parameters[1::2] = _parted(d_bias, ctx.widths)
        return native.gradients(ctx, d_x, *d_parameters)
