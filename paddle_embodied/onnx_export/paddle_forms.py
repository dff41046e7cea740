"""The ONNX forms of the functions of `paddle` and `paddle.nn.functional` that a policy may call."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_embodied.core.trees import leaves
from paddle_embodied.onnx_export.values import FUNCTIONS, TRACED, NoForm, Size, Value, as_dtype, as_value, node

_END = np.iinfo(np.int64).max
_ONE_NODE = ("Abs", "Cos", "Exp", "Log", "Relu", "Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh")
Axes = int | Sequence[int]


def _form(function: Callable[..., Any]) -> Callable[..., Any]:
    FUNCTIONS[function.__name__.removeprefix("_")] = function
    return function


def _listed(axes: Axes) -> list[int]:
    return [axes] if isinstance(axes, int) else list(axes)


def _one_node(kind: str) -> Callable[[Value], Value]:
    return lambda x: node(kind, x)


FUNCTIONS.update({kind.lower(): _one_node(kind) for kind in _ONE_NODE})
FUNCTIONS.update(
    dict.fromkeys(("detach", "clone", "contiguous"), lambda x: x),
    cast=Value.astype,
    square=lambda x: x * x,
    rsqrt=lambda x: 1 / x.sqrt(),
    silu=lambda x: x * x.sigmoid(),
    gelu=lambda x, approximate=False: node("Gelu", x, approximate="tanh" if approximate else "none"),
    softmax=lambda x, axis=-1: node("Softmax", x, axis=axis),
    sum=lambda x, axis=(), keepdim=False: node("ReduceSum", x, _listed(axis), keepdims=int(keepdim)),
    mean=lambda x, axis=(), keepdim=False: node("ReduceMean", x, _listed(axis), keepdims=int(keepdim)),
    where=lambda condition, x, y: node("Where", condition, x, y),
    concat=lambda x, axis=0: node("Concat", *x, axis=axis),
    stack=lambda x, axis=0: node("Concat", *(item.unsqueeze(axis) for item in x), axis=axis),
    gather=lambda x, index, axis=0: node("Gather", x, index, axis=axis),
    unsqueeze=lambda x, axis: node("Unsqueeze", x, _listed(axis)),
    squeeze=lambda x, axis: node("Squeeze", x, _listed(axis)),
    transpose=lambda x, perm: node("Transpose", x, perm=[axis % x.ndim for axis in perm]),
    expand=lambda x, shape: node("Expand", x, [1 if length == -1 else length for length in shape]),
    slice=lambda x, axes, starts, ends: node("Slice", x, list(starts), list(ends), list(axes)),
    unbind=lambda x, axis=0: [node("Gather", x, np.int64(index), axis=axis) for index in range(x.shape[axis])],
    chunk=lambda x, chunks, axis=0: x.split(chunks, axis),
    full=lambda shape, fill_value, dtype="float32": as_value(fill_value, as_dtype(dtype)).expand(shape),
    zeros=lambda shape, dtype="float32": FUNCTIONS["full"](shape, 0, dtype),
    ones=lambda shape, dtype="float32": FUNCTIONS["full"](shape, 1, dtype),
    zeros_like=lambda x: FUNCTIONS["zeros"](x.shape, x.dtype),
    ones_like=lambda x: FUNCTIONS["ones"](x.shape, x.dtype),
)


@_form
def _to_tensor(data: Any, dtype: Any = None) -> Value:
    array = np.asarray(data)
    is_of_python_floats = array.dtype == np.float64 and not isinstance(data, np.ndarray)
    return as_value(array.astype(as_dtype(dtype or ("float32" if is_of_python_floats else array.dtype))))


@_form
def _arange(start: Any, end: Any = None, step: int = 1, dtype: Any = "int64") -> Value:
    bounds = (0, start, step) if end is None else (start, end, step)
    if not all(isinstance(bound, int | Size) for bound in bounds):
        raise NoForm("paddle.arange of fractions")
    return node("Range", *(as_value(bound, np.int64) for bound in bounds)).astype(dtype)


@_form
def _reshape(x: Value, shape: Sequence[Any]) -> Value:
    """The one length that varies is left to the runtime, so that the shape is a constant."""
    if -1 not in shape and sum(isinstance(length, Size) for length in shape) == 1:
        shape = [-1 if isinstance(length, Size) else length for length in shape]
    return node("Reshape", x, list(shape))


@_form
def _flatten(x: Value, start_axis: int = 0, stop_axis: int = -1) -> Value:
    shape, first, end = x.shape, start_axis % x.ndim, stop_axis % x.ndim + 1
    return x.reshape([*shape[:first], math.prod(shape[first:end]), *shape[end:]])


@_form
def _tile(x: Value, repeat_times: Sequence[Any]) -> Value:
    x = x.unsqueeze(range(len(repeat_times) - x.ndim)) if len(repeat_times) > x.ndim else x
    return node("Tile", x, [1] * (x.ndim - len(repeat_times)) + list(repeat_times))


@_form
def _split(x: Value, num_or_sections: Any, axis: int = 0) -> list[Value]:
    total, parts = x.shape[axis], num_or_sections
    lengths = [total // parts] * parts if isinstance(parts, int) else parts
    lengths = [total - sum(lengths) - 1 if length == -1 else length for length in lengths]
    return [x.slice([axis], [start], [end]) for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)])]


@_form
def _getitem(x: Value, index: Any) -> Value:
    entries, axis = index if isinstance(index, tuple) else (index,), 0
    for place, entry in enumerate(entries):
        if entry is Ellipsis:
            axis = x.ndim - sum(later is not None for later in entries[place + 1 :])
        elif entry is None:
            x, axis = x.unsqueeze(axis), axis + 1
        elif isinstance(entry, slice):
            if entry.step is not None and entry.step < 1:
                raise NoForm("a slice that runs backwards")
            start, end, step = entry.start or 0, _END if entry.stop is None else entry.stop, entry.step or 1
            x, axis = x if entry == slice(None) else node("Slice", x, [start], [end], [axis], [step]), axis + 1
        elif isinstance(entry, int | Size) or len(entries) == 1:
            x = x.gather(as_value(entry), axis)
        else:
            raise NoForm("indexing by a tensor beside other indices")
    return x


@_form
def _clip(x: Value, min: float = -math.inf, max: float = math.inf) -> Value:
    return node("Clip", x, *(as_value(bound, x.node.dtype) for bound in (min, max)))


@_form
def _matmul(x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    def turned(item: Value) -> Value:
        return item.transpose([*range(item.ndim - 2), -1, -2])

    return node("MatMul", turned(x) if transpose_x else x, turned(y) if transpose_y else y)


def _as_stored(weight: Value) -> Value:
    """A weight that is stored in float16, before it is widened."""
    return Value(weight.node.inputs[0]) if weight.node.operator == "Cast" and weight.node.inputs[0].read else weight


@_form
def _linear(x: Value, weight: Value, bias: Value | None = None, name: str | None = None) -> Value:
    weight = _as_stored(weight)
    y = node("MatMul", x.astype(weight.dtype), weight).astype(x.dtype)
    return y if bias is None else y + bias


@_form
def _embedding(x: Value, weight: Value) -> Value:
    return _as_stored(weight).gather(x).astype(weight.dtype)


@_form
def _dropout(x: Value, p: float = 0.5, training: bool = True, mode: str = "upscale_in_train", **_: Any) -> Value:
    if training and p:
        raise NoForm("dropout that stays on when serving")
    return x if mode == "upscale_in_train" else x * (1 - p)


def _stand_in(module: Any, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if TRACED.get(None) is None:  # on another thread
            return function(*args, **kwargs)
        if name in FUNCTIONS:
            return FUNCTIONS[name](*args, **kwargs)
        if not leaves((args, kwargs), Value | Size):  # type: ignore[arg-type]
            result = function(*args, **kwargs)
            if not leaves(result, paddle.Tensor):  # it only asks about Paddle's state
                return result
        raise NoForm(f"{module.__name__}.{name}")

    return call


@contextlib.contextmanager
def in_place_of_paddles() -> Iterator[None]:
    """Paddle lets no other type take part in its functions, so they are replaced while a trace runs."""
    modules = paddle, paddle.nn.functional
    found = [(module, name, vars(module).get(name)) for module in modules for name in module.__all__]
    originals = [(module, name, function) for module, name, function in found if inspect.isroutine(function)]
    try:
        for module, name, function in originals:
            setattr(module, name, _stand_in(module, name, function))
        yield
    finally:
        for module, name, function in originals:
            setattr(module, name, function)
