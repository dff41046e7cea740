"""The ONNX form of each `exportable` operation, in standard operators. Its meaning is stated with the operation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle.nn import functional

from paddle_embodied import ops
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.nn import embodiment
from paddle_embodied.onnx_export.values import TRACED, NoForm, Size, Value, as_value, node
from paddle_embodied.ops import arrays, grid_convolution, grids, modulation, norm
from paddle_embodied.ops.activation import ACTIVATIONS
from paddle_embodied.ops.attention import for_each_sample
from paddle_embodied.serving.onnx.inputs import SIGNED, AttentionTables, SlotTables, attention_tables

FORMS: dict[Callable[..., Any], Callable[..., Any]] = {
    arrays.to_tensor: lambda array, is_batch=False: as_value(array),
    arrays.constant: as_value,
    ops.table_rows: lambda table, rows: table.gather(rows),
    embodiment._used: lambda slots, available: slots.used,
}


def _form_of(operation: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda form: FORMS.setdefault(operation, form)


@_form_of(ops.linear)
def _linear(x: Value, weight: Value, bias: Value | None = None, residual: Value | None = None) -> Value:
    y = functional.linear(x, weight, bias)
    return y if residual is None else y + residual


@_form_of(ops.activation)
def _activation(x: Value, kind: str, up: Value | None = None) -> Value:
    y = getattr(x, kind)() if kind in ("relu", "gelu") else ACTIVATIONS[kind](x)
    return y if up is None else y * up


@_form_of(norm._norm)
def _norm(x: Value, scale: Any, shift: Any, groups: Any, centred: bool, epsilon: float, plus_one: bool) -> Value:
    """Runtimes know both patterns, and fuse them."""
    scale = scale + 1 if plus_one and scale is not None else scale
    gain = np.ones(x.shape[-1], np.float32)
    if scale is not None and scale.ndim == 1:
        gain, scale = scale, None
    if centred:
        y = node("LayerNormalization", x, gain, epsilon=float(epsilon))
    else:
        squares = x * x if x.shape[-1] % 16 else x**2  # OpenVINO 2025 fuses the power, and crashes on other widths
        y = x / (squares.mean(-1, keepdim=True) + epsilon).sqrt() * as_value(gain)
    return modulation.modulated(y, scale, shift, groups, plus_one=False)


@_form_of(ops.rotary)
def _rotary(x: Value, cos: Value, sin: Value, interleaved: bool = False) -> Value:
    """The tables are made to the heads' full size, once for all layers."""
    _, heads, size = x.shape
    axis = -1 if interleaved else -2
    first, second = x.reshape([0, heads, -1, 2] if interleaved else [0, heads, 2, -1]).split(2, axis)
    swapped = node("Concat", second, first, axis=axis).reshape([0, heads, size])

    def for_pairs(one: Value, other: Value) -> Value:
        return node("Concat", one.unsqueeze(axis), other.unsqueeze(axis), axis=axis).reshape([0, 1, size])

    return x * for_pairs(cos, cos) + swapped * for_pairs(-sin, sin)


@_form_of(ops.signed_pixels)
def _signed_pixels(x: Value) -> Value:
    """The type of compact pixels depends on their values, so the host widens them."""
    if x.node.operator:
        if x.node.dtype != np.float32:
            raise NoForm("ops.signed_pixels of anything but an array of the batch")
        return x
    shapes = [np.broadcast_to(np.float32(0), shape) for shape in x.node.shapes]
    return Value(TRACED.get().input(x.node.name + SIGNED, shapes))


def _with_blank_row(x: Value) -> Value:
    """[samples, rows + 1, ...], so that the row -1 is zeros."""
    return node("Pad", x, [0] * (x.ndim + 1) + [1] + [0] * (x.ndim - 2))


@_form_of(ops.reordered)
def _reordered(x: Value, rows: np.ndarray, samples: Size | int = 1) -> Value:
    by_sample = x.reshape([samples, -1, *x.shape[1:]])
    return (_with_blank_row(by_sample) if rows.max() == by_sample.shape[1] else by_sample).gather(rows, 1).flatten(0, 1)


@dataclass(frozen=True)
class _Repeated:
    ranges: Ranges
    samples: Size | int


FORMS[for_each_sample] = _Repeated


@_form_of(ops.attention)
def _attention(
    q: Value,
    k: Value,
    v: Value,
    ranges: AttentionTables | Ranges | _Repeated,
    scale: float | None = None,
    key_bias: Value | None = None,
    shape: Sequence[Any] | None = None,
) -> Value:
    """Tensors are [samples, groups, key heads, tokens, size]. Heads that share their keys count as more queries."""
    (queries, heads, size), key_heads = q.shape, k.shape[1]
    one, samples = (ranges.ranges, ranges.samples) if isinstance(ranges, _Repeated) else (ranges, 1)
    tables = AttentionTables(*map(as_value, attention_tables(one) if isinstance(one, Ranges) else one))
    is_whole = isinstance(one, Ranges) and one.spans == ((0, queries // samples, 0, k.shape[0] // samples, False),)

    def grouped(x: Value, rows: Value) -> Value:
        x = x.reshape([samples, -1, *x.shape[1:]])
        return (x.unsqueeze(1) if is_whole else x.gather(rows, 1)).transpose([0, 1, 3, 2, 4])

    scaled = grouped(q * (size**-0.5 if scale is None else scale), tables.queries).reshape([0, 0, key_heads, -1, size])
    scores = scaled.matmul(grouped(k, tables.keys), transpose_y=True).reshape([0, 0, heads, -1, 0])
    if not is_whole:
        scores = scores + tables.mask
    if key_bias is not None:
        scores = scores + key_bias.reshape([samples, -1]).gather(tables.keys, 1).unsqueeze([2, 3])
    mixed = scores.softmax().reshape([0, 0, key_heads, -1, 0]).matmul(grouped(v, tables.keys))
    mixed = mixed.reshape([0, 0, heads, -1, size]).transpose([0, 1, 3, 2, 4]).reshape([0, -1, heads, size])
    if not is_whole:
        back = node("Pad", tables.back, [0, queries], np.int64(-1))[: queries // samples]  # the last may see nothing
        mixed = _with_blank_row(mixed).gather(back, 1)
    return mixed.reshape(q.shape if shape is None else shape)


@_form_of(embodiment._linear_by_slot)
def _linear_by_slot(x: Value, weights: Value, biases: Value, slots: SlotTables) -> Value:
    return (x.gather(slots.tokens).matmul(weights) + biases.unsqueeze(1)).flatten(0, 1).gather(slots.back)


def _over_channels_first(kind: str, x: Value, *inputs: Value | None, **attributes: Any) -> Value:
    """Runtimes drop the transposes between one such node and the next."""
    cells = range(1, x.ndim - 1)
    y = node(kind, x.transpose([0, -1, *cells]), *(item for item in inputs if item is not None), **attributes)
    return y.transpose([0, *(axis + 1 for axis in cells), 1])


def _windows(kernel: Sequence[int], stride: int) -> dict[str, list[int]]:
    zeros = [(side - 1) // 2 for side in kernel]
    return {"kernel_shape": list(kernel), "strides": [stride] * len(kernel), "pads": zeros * 2}


@_form_of(grid_convolution.convolve)
def _convolve(x: Value, weight: Value, bias: Value | None = None, stride: int = 1, residual: Any = None) -> Value:
    kernel = weight.transpose([-1, -2, *range(weight.ndim - 2)])
    y = _over_channels_first("Conv", x, kernel, bias, **_windows(weight.shape[:-2], stride))
    return y if residual is None else y + residual


@_form_of(grid_convolution.convolve_transposed)
def _convolve_transposed(x: Value, weight: Value, bias: Value) -> Value:
    return _over_channels_first("ConvTranspose", x, weight.transpose([2, 1, 0]), bias, **_windows([4], 2))


@_form_of(grid_convolution.max_pool)
def _max_pool(x: Value, kernel: int, stride: int) -> Value:
    return _over_channels_first("MaxPool", x, **_windows([kernel, kernel], stride))


@_form_of(grids.depthwise)
def _depthwise(x: Value, weight: Value, bias: Value, plus_input: bool = False) -> Value:
    y = _over_channels_first("Conv", x, weight, bias, group=x.shape[3], **_windows([3, 3], 1))
    return x + y if plus_input else y


@_form_of(grids.unfold)
def _unfold(x: Value, kernel: int, stride: int) -> Value:
    images, rows, columns, width = x.shape
    cells = np.pad(np.arange(rows * columns).reshape(rows, columns), kernel // 2, constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(cells, (kernel, kernel))[::stride, ::stride]
    picked = _with_blank_row(x.reshape([images, rows * columns, width])).gather(windows.reshape(-1, kernel**2), 1)
    return picked.transpose([0, 1, 3, 2]).reshape([images, *windows.shape[:2], width * kernel**2])
