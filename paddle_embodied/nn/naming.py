"""Builds a weight map from rules about names."""

import re
from collections.abc import Iterator, Sequence

from paddle import nn

from paddle_embodied.core.weights import Upstream
from paddle_embodied.nn.layers import Linear

Renames = Sequence[tuple[str, str]]


def upstream_names(model: nn.Layer, *layouts: Renames) -> dict[str, Upstream]:
    """Names each parameter in each layout, by applying that layout's (regular expression, replacement) pairs in order.

    The first layout is the one exported. Linear weights are transposed, and adapters have no upstream name.
    """
    transposed = {
        path: shape
        for name, layer in model.named_sublayers(include_self=True)
        for path, shape in _transposed(name, layer)
    }
    tensors = {}
    for name, parameter in model.named_parameters():
        if ".lora." not in name:
            names = tuple(dict.fromkeys(_renamed(name, layout) for layout in layouts or [()]))
            tensors[name] = Upstream(names, transposed.get(name, tuple(parameter.shape)), name in transposed)
    return tensors


def _transposed(name: str, layer: nn.Layer) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The weight of a linear layer, ours or Paddle's, with the shape that PyTorch stores it in."""
    if isinstance(layer, Linear | nn.Linear):
        yield f"{name}.weight".lstrip("."), getattr(layer, "stored_as", tuple(layer.weight.shape[::-1]))


def _renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name
