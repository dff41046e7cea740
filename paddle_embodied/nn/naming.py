"""Builds a weight map from rules about names."""

import re
from collections.abc import Sequence

from paddle import nn

from paddle_embodied.core.weights import Upstream
from paddle_embodied.nn.layers import Linear

Renames = Sequence[tuple[str, str]]


def upstream_names(model: nn.Layer, *layouts: Renames) -> dict[str, Upstream]:
    """Names each parameter in each layout, by applying that layout's (regular expression, replacement) pairs in order.

    The first layout is the one exported. Linear weights are transposed, and adapters have no upstream name. A layer
    whose `weight` lies otherwise upstream gives the order of its `stored_axes`, and may give the shape as `stored_as`.
    """
    layers = {f"{name}.weight".lstrip("."): layer for name, layer in model.named_sublayers(include_self=True)}
    tensors = {}
    for name, parameter in model.named_parameters():
        if ".lora." not in name:
            names = tuple(dict.fromkeys(_renamed(name, layout) for layout in layouts or [()]))
            tensors[name] = _stored(names, tuple(parameter.shape), layers.get(name))
    return tensors


def _stored(names: tuple[str, ...], shape: tuple[int, ...], owner: nn.Layer | None) -> Upstream:
    """As PyTorch stores a parameter. `owner` is the layer whose weight it is."""
    if isinstance(owner, Linear | nn.Linear):
        return Upstream(names, getattr(owner, "stored_as", shape[::-1]), transpose=True)
    if axes := getattr(owner, "stored_axes", ()):
        return Upstream(names, getattr(owner, "stored_as", tuple(shape[axis] for axis in axes)), axes=axes)
    return Upstream(names, shape)


def _renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name
