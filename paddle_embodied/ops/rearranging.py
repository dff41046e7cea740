"""Transposes, slices and joins. Paddle's strided views are copied by its CPU build one element at a time."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.ranges import offsets
from paddle_embodied.ops import precision
from paddle_embodied.ops.arrays import HOST_VALUES, constant
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.exporting import exportable


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x.transpose(order)`, in memory of its own."""
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"{order} does not list the axes of a tensor of shape {x.shape}.")
    return native.apply(_Permutation, x, list(order)) if native.handles(x) else x.transpose(list(order))


def part(x: Tensor, start: int, end: int | None = None, axis: int = 0) -> Tensor:
    """Entries [start, end) along an axis, in memory of their own."""
    length = x.shape[axis]
    end = length if end is None else end
    if not 0 <= start <= end <= length:
        raise ValueError(f"[{start}, {end}) is not a part of an axis of length {length}.")
    if end - start == length:
        return x
    if start == end or not x.place.is_cpu_place():
        result = paddle.slice(x, [axis], [start], [end])
        if HOST_VALUES in vars(x):
            setattr(result, HOST_VALUES, vars(x)[HOST_VALUES][start:end])
        return result
    if native.handles(x):
        return native.apply(_Part, x, start, end, axis % x.ndim)
    sections = [count for count in (start, end - start, length - end) if count]
    return paddle.split(x, sections, axis)[int(start > 0)]


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    """Along the first axis."""
    if any(item.shape[1:] != parts[0].shape[1:] for item in parts):
        raise ValueError(f"Tensors of shapes {[item.shape for item in parts]} cannot be laid end to end.")
    return native.apply(_Concatenation, *parts) if native.is_tracing() else paddle.concat(parts)


def column_parts(x: Tensor, parts: int) -> list[Tensor]:
    """The last axis, cut into equal runs."""
    if x.shape[-1] % parts:
        raise ValueError(f"A tensor of shape {x.shape} cannot be cut into {parts} runs of columns.")
    return list(native.apply(_ColumnParts, x, parts)) if native.is_tracing() else paddle.split(x, parts, axis=-1)


@exportable
def reordered(x: Tensor, rows: np.ndarray, samples: int = 1) -> Tensor:
    """`x[rows]` within each of so many equal samples, with no row taken twice.

    The number after a sample's last row stands for zeros, and may repeat.
    """
    count, shape = x.shape[0] // samples, x.shape[1:]
    real = rows[rows != count]
    if not len(real) or real.min() < 0 or real.max() >= count or np.bincount(real).max() > 1:
        raise ValueError(f"These are not distinct rows of a tensor that has {count}.")
    has_blanks = len(real) < len(rows)
    rows = np.where(rows == count, samples * count, rows + count * np.arange(samples)[:, None]).ravel()
    if native.handles(x):
        return native.apply(_TableRows, x, rows.astype(np.int64))
    padded = paddle.concat([x, paddle.zeros([1, *shape], x.dtype)]) if has_blanks else x
    with precision.in_float32():  # no gradients are summed, so autocast need not widen it
        return paddle.gather(padded, constant(rows))


@exportable
def table_rows(table: Tensor, rows: np.ndarray) -> Tensor:
    """`table[rows]`, for a few rows of a large parameter, whose mostly zero gradient is then written only once."""
    if not len(rows) or rows[0] < 0 or rows[-1] >= table.shape[0] or (np.diff(rows) <= 0).any():
        raise ValueError(f"{rows.tolist()} are not rising rows of a table that has {table.shape[0]}.")
    if native.handles(table):
        return native.apply(_TableRows, table, rows.astype(np.int64))
    return paddle.gather(table, constant(rows))


def sum_by_row(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """The gradient of a gather from a table of `count` rows, in float32."""
    return paddle.zeros([count, *values.shape[1:]], "float32").scatter_(rows, values.astype("float32"), overwrite=False)


def repeated_rows(x: Tensor, rows: Tensor) -> Tensor:
    """A gather that stays in the type of x, and sums the gradients of a repeated row in float32."""
    with precision.in_float32():
        return native.apply(_RepeatedRows, x, rows)


class _RepeatedRows(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.count = rows, x.shape[0]
        return paddle.gather(x, rows)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        return sum_by_row(d_y, ctx.rows, ctx.count).astype(d_y.dtype), None


def _copy(x: Tensor, order: list[int]) -> Tensor:
    shape = np.array(x.shape, np.int64)
    strides = np.append(np.cumprod(shape[:0:-1])[::-1], 1).astype(np.int64)
    y = native.new_buffer(shape[order].tolist())
    native.call("gather_strided", x, y, shape[order], strides[order], len(order))
    return y


class _Permutation(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: list[int]) -> Tensor:
        ctx.order = order
        return _copy(x, order)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Tensor:
        return _copy(d_y, np.argsort(ctx.order).tolist())


class _Part(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, start: int, end: int, axis: int) -> Tensor:
        before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        entry, y = math.prod(after), native.new_buffer([*before, end - start, *after])
        ctx.shape, ctx.in_whole = x.shape, (start * entry, length * entry)
        ctx.runs = math.prod(before), (end - start) * entry
        native.call("copy_runs", x, *ctx.in_whole, y, 0, ctx.runs[1], *ctx.runs)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Tensor:
        d_x = native.new_buffer(ctx.shape)
        native.call("fill_with_zeros", d_x, math.prod(ctx.shape))
        native.call("copy_runs", d_y, 0, ctx.runs[1], d_x, *ctx.in_whole, *ctx.runs)
        return d_x


class _Concatenation(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        native.note_inputs(ctx, *parts)
        joined = native.new_buffer([sum(item.shape[0] for item in parts), *parts[0].shape[1:]])
        ctx.spans = list(itertools.pairwise(offsets(math.prod(item.shape) for item in parts)))
        for item, (start, end) in zip(parts, ctx.spans, strict=True):
            native.call("copy_runs", item, 0, 0, joined, start, 0, 1, end - start)
        return joined

    @staticmethod
    def backward(ctx: Any, d_joined: Tensor) -> Any:
        buffers = native.gradient_buffers(ctx)
        for d_part, (start, end) in zip(buffers, ctx.spans, strict=True):
            if d_part is not None:
                native.call("copy_runs", d_joined, start, 0, d_part, 0, 0, 1, end - start)
        return tuple(buffers)


class _ColumnParts(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: int) -> tuple[Tensor, ...]:
        *leading, columns = ctx.shape = x.shape
        rows, width = ctx.runs = math.prod(leading), columns // parts
        results = tuple(native.new_buffer([*leading, width]) for _ in range(parts))
        for index, result in enumerate(results):
            native.call("copy_runs", x, index * width, columns, result, 0, width, rows, width)
        return results

    @staticmethod
    def backward(ctx: Any, *d_parts: Tensor) -> Tensor:
        d_x, (rows, width) = native.new_buffer(ctx.shape), ctx.runs
        for index, d_part in enumerate(d_parts):
            native.call("copy_runs", d_part, 0, width, d_x, index * width, ctx.shape[-1], rows, width)
        return d_x


class _TableRows(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: np.ndarray) -> Tensor:
        native.note_inputs(ctx, table)
        count, *shape = table.shape
        ctx.owner, ctx.rows = native.buffer_owner(table), (rows, len(rows), math.prod(shape), count)
        picked = native.new_buffer([len(rows), *shape])
        native.call("pick_rows", table, picked, *ctx.rows)
        return picked

    @staticmethod
    def backward(ctx: Any, d_picked: Tensor) -> Any:
        (d_table,) = native.gradient_buffers(ctx, [ctx.owner])
        native.call("spread_rows", d_picked, d_table, *ctx.rows)
        return d_table
