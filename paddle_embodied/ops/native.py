"""Calls the C++ kernels on the memory of Paddle tensors."""

import contextlib
import contextvars
import ctypes
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.errors import unknown
from paddle_embodied.ops import internals
from paddle_embodied.ops.build import BuildError, build_kernels, supported_instruction_sets
from paddle_embodied.ops.machine import tune_matrix_library

tune_matrix_library()
_plain = contextvars.ContextVar("plain", default=False)


@contextlib.contextmanager
def plain_forms(enabled: bool = True) -> Iterator[None]:
    """Inside this block every operation runs as plain Paddle."""
    token = _plain.set(enabled)
    try:
        yield
    finally:
        _plain.reset(token)


@functools.cache
def library() -> ctypes.CDLL | None:
    """PADDLE_EMBODIED_KERNELS picks an instruction set, or `plain` for no kernels. The default is the fastest."""
    supported = supported_instruction_sets()
    choice = os.environ.get("PADDLE_EMBODIED_KERNELS") or supported[0]
    if choice == "plain":
        return None
    if choice not in supported:
        raise unknown("value of PADDLE_EMBODIED_KERNELS", choice, [*supported, "plain"])
    try:
        return ctypes.CDLL(str(build_kernels(choice)))
    except (BuildError, OSError) as error:
        if int(os.environ.get("PADDLE_RANK_IN_NODE", 0)) == 0:
            logging.getLogger(__name__).warning(f"No C++ kernels ({error}): using slower plain Paddle. Install g++.")
        return None


@functools.cache
def matrix_product() -> ctypes.c_void_p | None:
    """The address of oneDNN's product, if this build of Paddle ships it."""
    found = sorted((Path(paddle.__file__).parent / "libs").glob("libdnnl.so*"))
    return ctypes.cast(ctypes.CDLL(str(found[0])).dnnl_sgemm, ctypes.c_void_p) if found else None


def handles(x: Tensor, *others: Tensor | None) -> bool:
    """Whether the kernels can take these tensors."""
    return (
        not _plain.get()
        and x.dtype == paddle.float32
        and x.place.is_cpu_place()
        and 0 not in x.shape
        and all(other is None or other.dtype == paddle.float32 for other in others)
        and library() is not None
    )


def call(name: str, *arguments: Any) -> int:
    """Tensors and arrays go as pointers, None as null, ints as int64 and floats as double."""
    converted: list[Any] = []
    alive = []
    for argument in arguments:
        if isinstance(argument, int):
            converted.append(ctypes.c_int64(argument))
        elif isinstance(argument, float):
            converted.append(ctypes.c_double(argument))
        elif isinstance(argument, np.ndarray):
            converted.append(ctypes.c_void_p(argument.ctypes.data))
        elif argument is None or isinstance(argument, ctypes.c_void_p):
            converted.append(argument)
        else:
            alive.append(internals.local(argument).contiguous())
            converted.append(ctypes.c_void_p(alive[-1].data_ptr()))
    return getattr(library(), name)(*converted)


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """Room for a kernel's result: a Replicate dtensor if `like` is one."""
    room = internals.empty_on_cpu(shape)
    return internals.from_local(room, like.process_mesh, like.placements) if like.is_dist() else room


def note_inputs(ctx: Any, *inputs: Tensor | None) -> None:
    """Remembers, in a PyLayer's forward pass, which of its tensor arguments want a gradient."""
    ctx.inputs = [None if item is None else (item.shape, not item.stop_gradient) for item in inputs]


def gradient_room(ctx: Any, like: Tensor) -> list[Tensor | None]:
    """An empty gradient for each noted input that wants one."""
    return [empty(item[0], like) if item and item[1] else None for item in ctx.inputs]


def gradients(ctx: Any, *values: Tensor | None) -> tuple[Tensor | None, ...]:
    """What a PyLayer's backward pass must return: one entry for each input that was a tensor."""
    return tuple(value if item[1] else None for item, value in zip(ctx.inputs, values, strict=True) if item)
