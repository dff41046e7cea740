"""Cuts a trace into its graphs, and writes them over one file of weights."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from paddle_embodied import __version__
from paddle_embodied.core.errors import require
from paddle_embodied.onnx_export.graph import IR_VERSION, OPSET, Graph, Node, Stage, element_type
from paddle_embodied.onnx_export.tracing import WEIGHT
from paddle_embodied.serving.onnx.policy import OBSERVE, RESULT, WEIGHTS

_LEAST_EXTERNAL = 1024  # bytes
_ALIGNMENT = 4096  # so that a runtime can map each weight


def _needed(graph: Graph, results: Iterable[Node], given: Collection[Node] = ()) -> list[Node]:
    """In order. What lies behind the `given` nodes is left out."""
    found = set(results)
    for node in reversed(graph.nodes.values()):
        if node in found and node not in given:
            found.update(node.inputs)
    return [node for node in graph.nodes.values() if node in found]


def write_graphs(folder: Path, graph: Graph, result: Node, step: str | None) -> set[str]:
    """All that depends on the batch alone goes into the first graph. Returns the names of the inputs that are read."""
    nodes = _needed(graph, [result])
    stored = _write_weights(folder / WEIGHTS, [node for node in nodes if node.read])
    if step is None:
        _write_graph(folder / OBSERVE, graph, [result], (), stored, is_last=True)
    else:
        read_in_steps = {item for node in nodes if node.stage == Stage.STEP for item in node.inputs}
        context = [node for node in nodes if node in read_in_steps and node.stage == Stage.BATCH]
        _write_graph(folder / OBSERVE, graph, [node for node in context if node.operator] or context, (), stored)
        _write_graph(folder / f"{step}.onnx", graph, [result], set(context), stored, is_last=True)
    return {node.name for node in nodes if not node.operator and not node.read}


def _write_weights(path: Path, nodes: Sequence[Node]) -> dict[Node, Any]:
    """One tensor is in memory at a time. No graph holds a large one, so none reaches the format's limit of 2 GB."""
    stored = {}
    with path.open("wb") as file:
        for node in nodes:
            assert node.read is not None
            with np.errstate(over="ignore"):
                values = np.asarray(node.read(), node.dtype, order="C")
            require(
                node.dtype != np.float16 or np.isfinite(values).all(),
                f"{node.name.removeprefix(WEIGHT)} does not fit float16. Leave --dtype out.",
            )
            if values.nbytes < _LEAST_EXTERNAL:
                stored[node] = numpy_helper.from_array(values, node.name)
                continue
            stored[node] = tensor = onnx.TensorProto(name=node.name, dims=values.shape)
            tensor.data_type, tensor.data_location = element_type(node.dtype), onnx.TensorProto.EXTERNAL
            file.write(bytes(-file.tell() % _ALIGNMENT))
            for key, value in {"location": path.name, "offset": file.tell(), "length": values.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(values.data)
    return stored


def _declared(node: Node, name: str | None = None) -> Any:
    """A runtime refuses an input whose length differs from one on which all examples agreed."""
    axes = enumerate(zip(*node.shapes, strict=True))
    shape = [lengths[0] if len(set(lengths)) == 1 else f"{node.name}:{axis}" for axis, lengths in axes]
    return helper.make_tensor_value_info(name or node.name, element_type(node.dtype), shape)


def _write_graph(
    path: Path, graph: Graph, results: Sequence[Node], given: Collection[Node], stored: dict, is_last: bool = False
) -> None:
    nodes = _needed(graph, results, given)
    made = [
        helper.make_node(node.operator, [item.name for item in node.inputs], [node.name], **node.attributes)
        for node in nodes
        if node.operator and node not in given
    ]
    if is_last:
        made.append(helper.make_node("Identity", [results[0].name], [RESULT]))
    inputs = [_declared(node) for node in nodes if node in given or not (node.operator or node.read)]
    outputs = [_declared(node, RESULT if is_last else None) for node in results]
    body = helper.make_graph(made, path.stem, inputs, outputs, [stored[node] for node in nodes if node.read])
    inner = set(nodes) - {*given, *(() if is_last else results)}
    body.value_info.extend(
        _declared(node) for node in nodes if node.operator and node in inner
    )  # a provider may cut anywhere
    versions = {"opset_imports": [helper.make_opsetid("", OPSET)], "ir_version": IR_VERSION}
    onnx.save(helper.make_model(body, producer_name="paddle_embodied", producer_version=__version__, **versions), path)
