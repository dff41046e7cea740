"""What a network computes on while it is exported: `Value` for a tensor, and `Size` for a length that varies."""

import contextvars
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import paddle

from paddle_embodied.onnx_export.graph import Graph, Node, element_type

TRACED: contextvars.ContextVar[Graph] = contextvars.ContextVar("traced_graph")
# By name, the forms of Paddle's functions. Those that take a tensor first are also its methods.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


class NoForm(AttributeError):
    """Says what a graph cannot express."""


def node(kind: str, *inputs: Any, **attributes: Any) -> "Value":
    """An input may be a `Value`, an array, or a list of ints and `Size`s."""
    nodes = [(_vector(item) if isinstance(item, list) else as_value(item)).node for item in inputs]
    return Value(TRACED.get().apply(kind, nodes, **attributes))


def as_value(item: Any, dtype: Any = None) -> "Value":
    """A number takes `dtype`."""
    if isinstance(item, Value):
        return item
    if isinstance(item, Size):
        scalar = node("Squeeze", item.vector, [0])
        scalar.node.numbers = item.lengths
        return scalar if dtype is None else scalar.astype(dtype)
    return Value(TRACED.get().constant(np.asarray(item, dtype)))


def _vector(items: Sequence["Size | int"]) -> "Value":
    if not any(isinstance(item, Size) for item in items):
        return as_value(items, np.int64)
    vector = node("Concat", *(item.vector if isinstance(item, Size) else [item] for item in items), axis=0)
    vector.node.numbers = tuple(zip(*map(_lengths, items), strict=True))
    return vector


def _lengths(item: "Size | int") -> tuple[int, ...]:
    return item.lengths if isinstance(item, Size) else (operator.index(item),) * TRACED.get().examples


def _size(lengths: Sequence[int], compute: Callable[[], "Value"]) -> "Size | int":
    return lengths[0] if len(set(lengths)) == 1 else Size(tuple(lengths), compute)


def _size_arithmetic(kind: str, function: Callable[[int, int], int], reflected: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, Size | int):
            return NotImplemented
        pair = (other, self) if reflected else (self, other)
        return _size(list(map(function, *map(_lengths, pair))), lambda: node(kind, *([item] for item in pair)))

    return method


def _size_comparison(function: Callable[[int, int], bool]) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, Size | int):
            return NotImplemented
        answers = set(map(function, self.lengths, _lengths(other)))
        if len(answers) > 1:
            raise NoForm("a choice by a length that differs from batch to batch")
        return answers.pop()

    return method


class Size:
    """It is no `int`, so that Python and NumPy cannot build one example's length into the graph."""

    def __init__(self, lengths: tuple[int, ...], compute: Callable[[], "Value"]) -> None:
        self.lengths, self._compute = lengths, compute

    @property
    def vector(self) -> "Value":
        return self._compute()

    __add__ = __radd__ = _size_arithmetic("Add", operator.add)
    __mul__ = __rmul__ = _size_arithmetic("Mul", operator.mul)
    __sub__, __rsub__ = (_size_arithmetic("Sub", operator.sub, reflected) for reflected in (False, True))
    __floordiv__, __rfloordiv__ = (_size_arithmetic("Div", operator.floordiv, reflected) for reflected in (False, True))
    __mod__ = _size_arithmetic("Mod", operator.mod)
    __eq__, __ne__ = _size_comparison(operator.eq), _size_comparison(operator.ne)
    __lt__, __le__ = _size_comparison(operator.lt), _size_comparison(operator.le)
    __gt__, __ge__ = _size_comparison(operator.gt), _size_comparison(operator.ge)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self, *_: Any, **__: Any) -> NoReturn:
        raise NoForm("a length that differs from batch to batch, as a number on the host")

    __array__ = __hash__ = __index__  # type: ignore[assignment]


def as_dtype(dtype: Any) -> np.dtype:
    return np.dtype(dtype.name.lower() if isinstance(dtype, paddle.dtype) else dtype)


def elementwise(kind: str, *operands: Any) -> "Value":
    """Integers give way to floats, and a Python number takes the type of the tensors."""
    types = [item.node.dtype for item in operands if isinstance(item, Value)]
    floats = [dtype for dtype in types if dtype.kind == "f"]
    if not floats and (kind == "Div" or any(isinstance(item, float) for item in operands)):
        floats = [np.dtype(np.float32)]
    dtype = np.result_type(*(floats or types))
    return node(kind, *(as_value(item, dtype).astype(dtype) for item in operands))


def _arithmetic(kind: str, reflected: bool = False) -> Any:
    return lambda self, other: elementwise(kind, other, self) if reflected else elementwise(kind, self, other)


class Value:
    place, stop_gradient = paddle.CPUPlace(), True
    __array_ufunc__ = None  # so that a NumPy number leaves the arithmetic to this class

    def __init__(self, own: Node) -> None:
        self.node = own

    @property
    def shape(self) -> list[Any]:
        by_axis = enumerate(zip(*self.node.shapes, strict=True))
        return [_size(own, functools.partial(node, "Shape", self, start=axis, end=axis + 1)) for axis, own in by_axis]

    @property
    def ndim(self) -> int:
        return len(self.node.shapes[0])

    @property
    def dtype(self) -> Any:
        return getattr(paddle, self.node.dtype.name)

    def astype(self, dtype: Any) -> "Value":
        return self if as_dtype(dtype) == self.node.dtype else node("Cast", self, to=element_type(as_dtype(dtype)))

    def _is_initialized(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name not in FUNCTIONS:
            raise NoForm(f"Tensor.{name}")
        return functools.partial(FUNCTIONS[name], self)

    __add__ = __radd__ = _arithmetic("Add")
    __mul__ = __rmul__ = _arithmetic("Mul")
    __sub__, __rsub__ = _arithmetic("Sub"), _arithmetic("Sub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("Div"), _arithmetic("Div", reflected=True)
    __pow__, __matmul__ = _arithmetic("Pow"), _arithmetic("MatMul")
    __lt__, __le__, __gt__, __ge__ = map(_arithmetic, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))
    __eq__ = _arithmetic("Equal")

    def __ne__(self, other: object) -> Any:
        return node("Not", self == other)

    def __neg__(self) -> "Value":
        return node("Neg", self)

    def __getitem__(self, index: Any) -> "Value":
        return FUNCTIONS["getitem"](self, index)

    def __iter__(self) -> Iterator["Value"]:
        return iter(self.unbind())

    def __bool__(self, *_: Any, **__: Any) -> NoReturn:
        raise NoForm("reading a tensor's values on the host")

    __float__ = __index__ = __array__ = numpy = item = tolist = __bool__
