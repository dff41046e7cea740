"""The nodes that a trace has made, with the shapes of their results in each example."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 20, 9  # which ONNX Runtime has read since 1.17

Shape = tuple[int, ...]


class Stage(enum.IntEnum):
    """The latest thing that a node depends on."""

    WEIGHTS = 0
    BATCH = 1
    STEP = 2


@dataclass(eq=False)
class Node:
    """It has one result. Without an `operator` it is an input, or else a weight or constant that `read` gives."""

    name: str
    dtype: np.dtype
    shapes: tuple[Shape, ...]  # in each example
    stage: Stage
    operator: str = ""
    inputs: Sequence["Node"] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    read: Callable[[], np.ndarray] | None = None
    numbers: tuple[Any, ...] | None = None  # in each example, of a few integers on which a later shape may depend


class Graph:
    """Equal calls give the same node, so two traces are alike exactly if they end in the same one."""

    def __init__(self, examples: int) -> None:
        self.examples = examples
        self.nodes: dict[Any, Node] = {}  # each after those that it reads
        self.on_constant: Callable[[np.ndarray], Node | None] = lambda array: None  # may give a node in its place

    def input(self, name: str, arrays: Sequence[np.ndarray], stage: Stage = Stage.BATCH) -> Node:
        return self.nodes.setdefault(name, Node(name, arrays[0].dtype, tuple(array.shape for array in arrays), stage))

    def weight(self, name: str, shape: Sequence[int], dtype: Any, read: Callable[[], np.ndarray]) -> Node:
        node = Node(name, np.dtype(dtype), (tuple(shape),) * self.examples, Stage.WEIGHTS, read=read)
        return self.nodes.setdefault(name, node)

    def constant(self, array: np.ndarray) -> Node:
        if (replacement := self.on_constant(array)) is not None:
            return replacement
        key = array.dtype, array.shape, array.tobytes()
        if key not in self.nodes:
            shapes, name = (array.shape,) * self.examples, f"constant.{len(self.nodes)}"
            self.nodes[key] = Node(name, array.dtype, shapes, Stage.WEIGHTS, read=array.copy().view)
            if array.dtype == np.int64 and array.ndim < 2 and array.size <= 16:
                self.nodes[key].numbers = (_hashable(array),) * self.examples
        return self.nodes[key]

    def apply(self, operator: str, inputs: Sequence[Node], **attributes: Any) -> Node:
        settings = tuple(sorted((name, _hashable(value)) for name, value in attributes.items()))
        key = operator, tuple(inputs), settings
        if key not in self.nodes:
            by_example = [
                tuple((item.dtype, item.shapes[example], item.numbers and item.numbers[example]) for item in inputs)
                for example in range(self.examples)
            ]
            dtypes, shapes = zip(*(_result(operator, settings, kinds) for kinds in by_example), strict=True)
            stage, name = max(item.stage for item in inputs), f"{operator}.{len(self.nodes)}"
            self.nodes[key] = Node(name, dtypes[0], shapes, stage, operator, inputs, attributes)
        return self.nodes[key]


def _hashable(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(value) if isinstance(value, list) else value


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@functools.lru_cache(1 << 14)
def _result(operator: str, settings: tuple, inputs: tuple) -> tuple[np.dtype, Shape]:
    """By ONNX's own rules, which also refuse a node that is wrong."""
    names = [str(place) for place in range(len(inputs))]
    types, known = {}, {}
    for name, (dtype, shape, numbers) in zip(names, inputs, strict=True):
        types[name] = helper.make_tensor_type_proto(element_type(dtype), shape)
        if numbers is not None:
            known[name] = numpy_helper.from_array(np.array(numbers, np.int64), name)
    node, schema = helper.make_node(operator, names, ["y"], **dict(settings)), onnx.defs.get_schema(operator, OPSET)
    result = onnx.shape_inference.infer_node_outputs(schema, node, types, known)["y"].tensor_type
    if not result.HasField("shape") or not all(axis.HasField("dim_value") for axis in result.shape.dim):
        raise ValueError(f"the shape of {operator}'s result depends on values")
    return helper.tensor_dtype_to_np_dtype(result.elem_type), tuple(axis.dim_value for axis in result.shape.dim)
