"""`--compile`: the element-wise plain forms as static programs, which CINN fuses where Paddle has it.

Whole layers are not compiled. Their products and attention are library calls either way, and their ranges differ from
batch to batch. These programs leave the number of tokens open, so each is built once.
"""

import contextlib
import contextvars
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.static import InputSpec

from paddle_embodied.ops.cpu import native

Form = Callable[..., Tensor]

_TOLERANCE = 0.02  # a fused program rounds to bfloat16 less often


class _Kind(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    stop_gradient: bool


def _kind(tensor: Tensor, is_open: bool) -> _Kind:
    is_table = tensor.ndim == 1 and tensor.is_floating_point()
    first = -1 if is_open and not is_table else tensor.shape[0]
    return _Kind((first, *tensor.shape[1:]), tensor.dtype, tensor.stop_gradient or not paddle.is_grad_enabled())


class Programs:
    """A form runs uncompiled in the pass that first meets it, and is built and checked after that pass."""

    def __init__(self) -> None:
        self.built: dict[tuple, Form | None] = {}
        self._met: dict[tuple, list[_Kind]] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = _programs.set(self)
        try:
            yield
        finally:
            _programs.reset(token)
        while self._met:
            key, example = self._met.popitem()
            with warnings.catch_warnings(action="ignore"):  # of Paddle about its own tracing
                self.built[key] = _checked_program(key[0], key[1:], example)

    def find(self, form: Form, arguments: Sequence[Any]) -> Form | None:
        key = (form, *(_kind(item, is_open=True) if isinstance(item, Tensor) else item for item in arguments))
        if key not in self.built:
            self._met[key] = [_kind(item, is_open=False) for item in arguments if isinstance(item, Tensor)]
        return self.built.get(key)


_programs: contextvars.ContextVar[Programs | None] = contextvars.ContextVar("programs", default=None)


def is_compiling() -> bool:
    return _programs.get() is not None


def compiled(form: Form, *arguments: Any) -> Tensor | None:
    """`form(*arguments)` through its program, or None if it has none."""
    programs = _programs.get()
    if programs is None or native.is_plain() or 0 in arguments[0].shape:
        return None
    if (program := programs.find(form, arguments)) is None:
        return None
    tensors = (item for item in arguments if isinstance(item, Tensor))
    # A saved parameter would keep its whole unit in memory at stage 3.
    return program(*(item.clone() if item.persistable else item.contiguous() for item in tensors))


def _results(run: Form, example: Sequence[_Kind]) -> list[np.ndarray]:
    rng, rows = np.random.default_rng(0), min(kind.shape[0] for kind in example)
    inputs = []
    for shape, dtype, stop_gradient in example:
        values = rng.integers(0, rows, shape) if dtype == paddle.int32 else rng.standard_normal(shape, np.float32)
        inputs.append(paddle.to_tensor(values).astype(dtype))
        inputs[-1].stop_gradient = stop_gradient
    outputs, trained = [run(*inputs).astype("float32")], [item for item in inputs if not item.stop_gradient]
    outputs += paddle.grad(outputs[0].sin().sum(), trained) if trained else []
    return [output.astype("float32").numpy() for output in outputs]


def _checked_program(form: Form, arguments: Sequence[Any], example: Sequence[_Kind]) -> Form | None:
    @paddle.jit.not_to_static  # it is traced as it stands: nothing in it branches on a tensor
    def plain(*tensors: Tensor) -> Tensor:
        given = iter(tensors)
        return form(*[next(given) if isinstance(item, _Kind) else item for item in arguments])

    def entry(tensors: list[Tensor]) -> Tensor:
        return plain(*tensors)

    def program(*tensors: Tensor) -> Tensor:
        return static(list(tensors))

    try:
        specs = [InputSpec(*item[:2], stop_gradient=item[2]) for item in arguments if isinstance(item, _Kind)]
        backend = "CINN" if paddle.is_compiled_with_cinn() else None
        static = paddle.jit.to_static(entry, input_spec=[specs], backend=backend, full_graph=True)
        for found, wanted in zip(_results(program, example), _results(plain, example), strict=True):
            if not np.linalg.norm(found - wanted) <= _TOLERANCE * np.linalg.norm(wanted):
                raise ValueError("its results differ from the plain form's")
    except Exception as failure:  # the compiler raises many kinds
        cause = " ".join(str(failure).split())[-200:]
        logging.getLogger(__name__).warning(f"{form.__name__.strip('_')} runs uncompiled: {cause}")
        return None
    return program
