"""Calls the C++ kernels on the memory of Paddle tensors."""

import contextlib
import contextvars
import ctypes
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.errors import unknown
from paddle_embodied.ops import internals
from paddle_embodied.ops.cpu.build import BuildError, build_kernels, supported_instruction_sets
from paddle_embodied.ops.cpu.machine import tune_matrix_library

tune_matrix_library()
# A parameter may have a function of this name. Given the parameter, it returns dense memory for its gradient, or None.
GRADIENT_BUFFER = "gradient_buffer_of"
SEED_WORDS = 2  # of 31 bits each, in int64
_FLOAT32 = (paddle.float32,)  # `in` first tries identity, which is several times faster than Paddle's `==`
_PASSED_AS_THEY_ARE = frozenset((int, bool, type(None)))
_HAVE_MEMORY = (Tensor, np.ndarray)
_plain = contextvars.ContextVar("plain", default=False)
_skipping: contextvars.ContextVar[Callable[..., None] | None] = contextvars.ContextVar("skipping", default=None)


class Tracer(Protocol):
    """Notes what operations ask for, in place of doing it. See `ops.blocks`."""

    def call(self, name: str, arguments: tuple, refusal: str | None) -> None: ...
    def new_buffer(self, shape: Sequence[int]) -> Any: ...
    def seed(self) -> Any: ...
    def apply(self, operation: type[paddle.autograd.PyLayer], arguments: tuple) -> Any: ...


_tracer: contextvars.ContextVar[Tracer | None] = contextvars.ContextVar("tracer", default=None)


@contextlib.contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    token = _tracer.set(tracer)
    try:
        yield
    finally:
        _tracer.reset(token)


@contextlib.contextmanager
def plain_forms(enabled: bool = True) -> Iterator[None]:
    """Inside this block every operation runs as plain Paddle."""
    token = _plain.set(enabled)
    try:
        yield
    finally:
        _plain.reset(token)


@contextlib.contextmanager
def skipping_kernels(instead: Callable[..., None] = lambda *_: None) -> Iterator[None]:
    """Inside this block results have their shapes, and nothing is written into them. It needs no compiler.

    `instead` is called with the name and the arguments of each kernel.
    """
    token = _skipping.set(instead)
    try:
        yield
    finally:
        _skipping.reset(token)


def is_plain() -> bool:
    return _plain.get()


def instruction_set() -> str:
    """PADDLE_EMBODIED_KERNELS picks one, or `plain` for no kernels. The default is the fastest."""
    return os.environ.get("PADDLE_EMBODIED_KERNELS") or supported_instruction_sets()[0]


@functools.cache
def library() -> ctypes.CDLL | None:
    supported, choice = supported_instruction_sets(), instruction_set()
    if choice == "plain":
        return None
    if choice not in supported:
        raise unknown("value of PADDLE_EMBODIED_KERNELS", choice, [*supported, "plain"])
    try:
        return ctypes.CDLL(str(build_kernels(choice)))
    except BuildError as error:
        reason = str(error)
    except OSError as error:
        reason = f"They were built but do not load ({error}). Delete that file to build them again."
    if int(os.environ.get("PADDLE_RANK_IN_NODE", 0)) == 0:
        logging.getLogger(__name__).warning(f"No C++ kernels, so slower plain Paddle runs. {reason}")
    return None


def handles(x: Tensor, *others: Tensor | None) -> bool:
    """Whether the kernels can take these tensors."""
    return (
        not _plain.get()
        and x.dtype in _FLOAT32
        and x.place.is_cpu_place()
        and 0 not in x.shape
        and not [other for other in others if other is not None and other.dtype not in _FLOAT32]
        and (_skipping.get() is not None or library() is not None)
    )


def is_tracing() -> bool:
    return _tracer.get() is not None


def is_skipping() -> bool:
    return _skipping.get() is not None


@functools.cache
def kernel(name: str, count: int, floats: tuple[int, ...]) -> Callable[..., int]:
    """It takes `count` arguments, with doubles at these places. Integers and pointers travel alike."""
    kinds = [ctypes.c_double if place in floats else ctypes.c_void_p for place in range(count)]
    return ctypes.cast(getattr(library(), name), ctypes.CFUNCTYPE(ctypes.c_int, *kinds))


def address_of_kernel(name: str) -> int:
    return ctypes.cast(getattr(library(), name), ctypes.c_void_p).value or 0


def call(name: str, *arguments: Any, refusal: str | None = None) -> None:
    """Tensors and arrays go as pointers, None as null, ints as int64 and floats as double.

    A kernel that checks its input returns 0 for a bad one. `refusal` is the message for that.
    """
    if (tracer := _tracer.get()) is not None:
        tracer.call(name, arguments, refusal)
        return
    if (instead := _skipping.get()) is not None:
        instead(name, *arguments)
        return
    values, floats, alive = list(arguments), [], list[Any]()
    for place, argument in enumerate(arguments):
        if type(argument) in _PASSED_AS_THEY_ARE:
            continue
        if isinstance(argument, float):
            floats.append(place)
        elif isinstance(argument, _HAVE_MEMORY):
            values[place] = address_of(argument, alive)
    if not kernel(name, len(values), tuple(floats))(*values) and refusal:
        raise ValueError(refusal)


def address_of(values: Tensor | np.ndarray, alive: list[Any]) -> int:
    """Of the values laid out in order. They stay there for as long as `alive` is kept."""
    if not isinstance(values, np.ndarray) and not values.is_contiguous():
        values = values.contiguous()
    alive.append(values)
    return values.ctypes.data if isinstance(values, np.ndarray) else values.data_ptr()


def seeds(count: int = 1) -> np.ndarray:
    """For kernels that draw random numbers. They follow `paddle.seed`."""
    if (tracer := _tracer.get()) is not None:
        return tracer.seed()
    return paddle.randint(0, 2**31 - 1, [SEED_WORDS * count]).numpy()


class _Unrecorded:
    """The context of a forward pass that no backward pass will follow."""

    def save_for_backward(self, *tensors: Tensor) -> None:
        pass


def apply(operation: type[paddle.autograd.PyLayer], *arguments: Any) -> Any:
    """`operation.apply`, without autograd's bookkeeping where no argument needs a gradient."""
    if _skipping.get() is not None or needs_gradient(*arguments):
        tracer = _tracer.get()
        return operation.apply(*arguments) if tracer is None else tracer.apply(operation, arguments)
    return operation.forward(_Unrecorded(), *arguments)


def needs_gradient(*arguments: Any) -> bool:
    for argument in arguments if paddle.is_grad_enabled() else ():  # noqa: SIM110 - a generator would cost more than the check
        if not getattr(argument, "stop_gradient", True):
            return True
    return False


def new_buffer(shape: Sequence[int]) -> Tensor:
    """For a kernel's result."""
    tracer = _tracer.get()
    return internals.empty_on_cpu(shape) if tracer is None else tracer.new_buffer(shape)


def buffer_for_backward(ctx: Any, shape: Sequence[int]) -> Tensor | None:
    """For a result that only a backward pass reads. None if there will be none."""
    return None if type(ctx) is _Unrecorded else new_buffer(shape)


def note_inputs(ctx: Any, *inputs: Tensor | None) -> None:
    """Remembers, in a PyLayer's forward pass, which of its tensor arguments want a gradient."""
    if type(ctx) is not _Unrecorded:
        ctx.inputs = [None if item is None else (item.shape, not item.stop_gradient) for item in inputs]


def wanted_gradients(ctx: Any) -> list[bool]:
    """For each noted input, whether it wants a gradient."""
    return [item is not None and item[1] for item in ctx.inputs]


def buffer_owner(weight: Tensor) -> Tensor | None:
    """The weight, if its gradient may be written straight into the optimizer's buffer."""
    return weight if hasattr(weight, GRADIENT_BUFFER) else None


def gradient_buffer(shape: Sequence[int], owner: Tensor | None) -> Tensor:
    """An empty gradient, in the memory that its owner offers if it does."""
    offered = None if owner is None else getattr(owner, GRADIENT_BUFFER)(owner)
    return new_buffer(shape) if offered is None else offered


def gradient_buffers(ctx: Any, owners: Sequence[Tensor | None] = (), first: int = 0) -> list[Tensor | None]:
    """An empty gradient for each noted input from `first` on that wants one."""
    noted = itertools.zip_longest(ctx.inputs[first:], owners)
    return [gradient_buffer(item[0], owner) if item and item[1] else None for item, owner in noted]


def gradients(ctx: Any, *values: Tensor | None) -> tuple[Tensor | None, ...]:
    """What a PyLayer's backward pass must return: one entry for each input that was a tensor."""
    return tuple([value if item[1] else None for item, value in zip(ctx.inputs, values, strict=True) if item])
