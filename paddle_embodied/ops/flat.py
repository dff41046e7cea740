"""Lays many tensors into one flat buffer."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddle_embodied.ops import internals
from paddle_embodied.ops.arrays import filled

_MOST_JOINED = 1 << 20  # elements that an accelerator joins before it copies them, which takes as much memory again
_MOST_PADDING = 64


class Part(NamedTuple):
    start: int
    end: int
    values: Tensor | None  # None if they are in place already


def write_parts(flat: Tensor, parts: Sequence[Part]) -> None:
    """Into a dense buffer, outside autograd. The parts are in order, and what lies between them becomes zero."""
    if flat.place.is_cpu_place():
        return _write_on_cpu(flat, parts)
    done = 0
    for run in _runs(parts):
        _zero(flat, done, run[0].start)
        done = run[-1].end
        if run[0].values is not None:
            internals.copy_into(internals.window(flat, run[0].start, done), _joined(run).astype(flat.dtype))
    return _zero(flat, done, flat.shape[0])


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


def _runs(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """Small neighbours go together, since a kernel for each would take longer to launch than to run."""
    run: list[Part] = []
    for part in parts:
        if run and not _can_join(run, part):
            yield run
            run = []
        run.append(part)
    if run:
        yield run


def _can_join(run: list[Part], part: Part) -> bool:
    is_float32 = all(item.values is not None and item.values.dtype == paddle.float32 for item in (run[0], part))
    return is_float32 and part.end - run[0].start <= _MOST_JOINED and part.start - run[-1].end <= _MOST_PADDING


def _joined(run: list[Part]) -> Tensor:
    pieces, done = [], run[0].start
    for start, end, values in run:
        pieces += [filled((start - done,), 0.0)] if done < start else []
        pieces.append(_flattened(values))
        done = end
    return pieces[0] if len(pieces) == 1 else paddle.concat(pieces)


def _flattened(values: Tensor) -> Tensor:
    return values.detach().reshape([math.prod(values.shape)])


def _zero(flat: Tensor, start: int, end: int) -> None:
    if start < end:
        internals.window(flat, start, end).zero_()
