"""Lays many tensors into one flat buffer."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_embodied.ops import internals, precision
from paddle_embodied.ops.arrays import filled

_MOST_PADDING = 1 << 10  # zeros that are kept for the next time


class Part(NamedTuple):
    start: int
    end: int
    values: Tensor | None  # None if they are in place already


def write_parts(flat: Tensor, parts: Sequence[Part]) -> None:
    """Into a dense buffer, outside autograd. The parts are in order, and what lies between them becomes zero."""
    if flat.place.is_cpu_place():
        _write_on_cpu(flat, parts)
    else:
        internals.copy_into(flat, joined_parts(parts, flat.shape[0], flat.dtype))


def joined_parts(parts: Sequence[Part], size: int, dtype: Any) -> Tensor:
    """The same as a new buffer, which an accelerator writes with one kernel."""
    kinds = {part.values.dtype for part in parts if part.values is not None}
    kind, pieces, done = kinds.pop() if len(kinds) == 1 else dtype, [], 0
    for start, end, values in (*parts, Part(size, size, None)):
        if (gap := start - done) > 0:
            pieces.append(filled((gap,), 0.0, kind) if gap <= _MOST_PADDING else paddle.zeros([gap], kind))
        if values is not None:
            pieces.append(precision.cast(_flattened(values), kind))
        done = end
    return paddle.concat(pieces).astype(dtype)


def _write_on_cpu(flat: Tensor, parts: Sequence[Part]) -> None:
    base, width, dtype, done = flat.data_ptr(), flat.element_size(), flat.dtype, 0
    for start, end, values in (*parts, Part(flat.shape[0], flat.shape[0], None)):
        if done < start:
            ctypes.memset(base + width * done, 0, width * (start - done))
        if values is not None and start < end:
            if values.dtype != dtype or not values.is_contiguous():
                values = _flattened(values).astype(dtype).contiguous()
            ctypes.memmove(base + width * start, values.data_ptr(), width * (end - start))
        done = end


def _flattened(values: Tensor) -> Tensor:
    values = values.detach()
    return internals.shaped(values, [-1]) if values.is_contiguous() else values.flatten()
