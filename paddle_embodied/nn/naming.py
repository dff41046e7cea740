"""Builds a weight map from rules about names."""

import re
from collections.abc import Sequence

from paddle import nn

from paddle_embodied.core.weights import Upstream
from paddle_embodied.nn.layers import Linear

Renames = Sequence[tuple[str, str]]


def upstream_names(model: nn.Layer, *layouts: Renames) -> dict[str, Upstream]:
    """Names each parameter in each layout, by applying that layout's (regular expression, replacement) pairs in order.

    The first layout is the one exported. Linear weights are transposed, and adapters have no upstream name.
    """
    linears = {f"{name}.weight": layer for name, layer in model.named_sublayers() if isinstance(layer, Linear)}
    tensors = {}
    for name, parameter in model.named_parameters():
        if ".lora." not in name:
            names = tuple(dict.fromkeys(_renamed(name, layout) for layout in layouts or [()]))
            shape = linears[name].stored_as if name in linears else tuple(parameter.shape)
            tensors[name] = Upstream(names, shape, transpose=name in linears)
    return tensors


def _renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name
