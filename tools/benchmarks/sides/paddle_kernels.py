"""What each kernel that the simulated device has noted would read, write and compute on a GPU."""

import math
from collections.abc import Iterator

import cost_model
from cost_model import Gpu, Kernel

_WIDTHS = {"bfloat16": 2, "float16": 2, "int16": 2, "int64": 8, "float64": 8, "bool": 1, "uint8": 1, "int8": 1}
_VIEWS = ("reshape", "squeeze", "unsqueeze", "flatten")
_SHAPE_ONLY = ("slice_grad", "sum_grad", "mean_grad", "transpose_grad", "concat_grad", "expand_grad", "tile_grad")


def _count(tensor: list | None) -> int:
    return max(0, math.prod(tensor[1])) if tensor else 0


def _bytes(*tensors: list | None) -> int:
    return sum(_count(tensor) * _WIDTHS.get(tensor[0], 4) for tensor in tensors if tensor)


def _products(gpu: Gpu, name: str, inputs: list, outputs: list, is_transposed: bool) -> Iterator[Kernel]:
    x, weight = inputs[:2]
    result = inputs[-1] if name.endswith("_grad") else outputs[0]
    flops, traffic = 2 * _count(result) * x[1][-2 if is_transposed else -1], _bytes(x, weight, result)
    for _ in filter(None, outputs[:2]):
        yield cost_model.product(gpu, f"product in {x[0]}", traffic, flops, x[0])
    if any(outputs[2:]):
        yield cost_model.element_wise(gpu, "bias_grad", _bytes(result))


def _broadcast_gradients(gpu: Gpu, name: str, inputs: list, outputs: list) -> Iterator[Kernel]:
    """One kernel writes the gradients at the result's size. Those of a broadcast input are then summed."""
    d_y, wanted = inputs[-1], [item for item in outputs if item]
    summed = [item for item in wanted if _count(item) < _count(d_y)]
    if name == "add_grad":  # a sum reads the result's gradient itself, and Paddle hands that on to one input
        copies = max(0, len(wanted) - len(summed) - 1)
        yield from [cost_model.element_wise(gpu, name, 2 * _bytes(d_y))] * copies
    else:
        factors = [inputs[1 - place] for place, item in enumerate(outputs) if item]
        yield cost_model.element_wise(gpu, name, _bytes(d_y, *factors) + len(wanted) * _bytes(d_y))
    yield from [cost_model.element_wise(gpu, "sum", _bytes(d_y))] * len(summed)


def kernels_of(gpu: Gpu, note: dict) -> Iterator[Kernel]:
    name, inputs, outputs = note["name"], note["inputs"], note["outputs"]
    forward, traffic, launches = name.removesuffix("_grad"), _bytes(*inputs, *outputs), 1
    if name in ("upload", "download"):
        yield cost_model.transfer(name, note["size"])
    elif forward in ("matmul", "linear_v2"):
        yield from _products(gpu, name, inputs, outputs, forward == "matmul" and note["switches"][0])
    elif name == "gelu_product":
        flops = 2 * _count(outputs[0]) * inputs[1][1][0]
        yield cost_model.product(gpu, f"product in {inputs[0][0]}", traffic, flops, inputs[0][0])
    elif forward in ("conv2d", "conv3d", "depthwise_conv2d"):
        results = [outputs[0]] if name == forward else [inputs[-1] for item in outputs if item]
        flops = 2 * sum(map(_count, results)) * math.prod(inputs[1][1][1:])
        yield cost_model.convolution(gpu, forward, traffic, flops, inputs[0][0] == "bfloat16")
    elif name == "attention":
        yield cost_model.attention(gpu, traffic, note["pairs"], *inputs[0][1][-2:], note["sequences"], note["longest"])
    elif name == "attention_grad":
        yield cost_model.attention_backward(gpu, traffic, note["pairs"], *inputs[0][1][-2:])
    elif name in ("add_grad", "multiply_grad"):
        yield from _broadcast_gradients(gpu, name, inputs, outputs)
    elif not (forward in _VIEWS and note["in_place"]):
        if name in ("copy", "accumulate"):
            traffic = note["size"] * (2 if name == "copy" else 3)
        elif name in ("gather", "embedding", "index_select"):
            traffic = 2 * _bytes(*outputs)
        elif name in ("gather_grad", "embedding_grad"):  # zeros, and then atomic sums
            traffic, launches = _bytes(*outputs) + 2 * _bytes(inputs[-1]), 2
        elif name == "scatter" and note["in_place"]:
            traffic, launches = 3 * _bytes(inputs[-1]), 2
        elif name in ("full_like", "fill"):
            traffic = _bytes(*outputs)
        elif name in _SHAPE_ONLY or forward in _VIEWS:
            traffic = _bytes(inputs[-1], *outputs)
        elif name == "adamw":
            traffic = 28 * _count(inputs[0])
        yield cost_model.element_wise(gpu, name, traffic, launches)
