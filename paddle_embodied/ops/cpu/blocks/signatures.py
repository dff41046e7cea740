"""All that decides which kernels a block calls, as a cache key from which the block and its inputs can be rebuilt.

A trace is made from the signature alone, so it cannot depend on anything that the key leaves out.
"""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_embodied.core.ranges import Ranges
from paddle_embodied.ops import internals, precision
from paddle_embodied.ops.cpu import products
from paddle_embodied.ops.cpu.blocks.placeholders import Placeholder

# A tensor may have a dict of this name: from a layer's method to what that method gives for the tensor.
KEPT_RESULTS = "kept_results"
_PLAIN = frozenset((bool, int, float, str, type(None), Ranges))
# Signatures name a type by its place here, which is quicker to hash and compare. The last two are for weights.
_TYPES = (paddle.float32, paddle.int32, paddle.bfloat16, paddle.int8)
_BFLOAT16, _INT8 = 2, 3


class Untraceable(Exception):
    """The block must run one operation at a time."""


class Describer:
    """Makes signatures, and lists the tensors that it meets."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self._layer_numbers: dict[int, int] = {}

    def continued(self) -> "Describer":
        """A copy that can go on to describe values, and leaves this one as it is."""
        twin = Describer()
        twin.tensors, twin._layer_numbers = list(self.tensors), self._layer_numbers
        return twin

    def layer(self, layer: nn.Layer) -> tuple:
        """Its class, settings, parameters and sublayers. A user's own layer or hook may do anything, so it has none."""
        kind: Any = type(layer)
        _, parameters, sublayers = internals.contents(layer)
        if not _is_ours(kind, kind.forward) or not all(map(_is_untouched, sublayers.values())):
            raise Untraceable
        self._layer_numbers[id(layer)] = len(self._layer_numbers)
        return (
            kind,
            settings_of(layer),
            precision.is_shielded(layer),
            tuple(map(self._parameter, parameters.items())),
            tuple(zip(sublayers, map(self.layer, sublayers.values()), strict=True)),
        )

    def _parameter(self, named: tuple[str, Tensor]) -> tuple:
        name, parameter = named
        if not internals.has_memory(parameter):  # it is sharded, and its layer has not been called
            raise Untraceable
        shape, dtype, stop_gradient = self._tensor(parameter)
        if dtype >= _BFLOAT16 and len(shape) < 2:
            raise Untraceable
        if dtype == _INT8:
            self.tensors.append(getattr(parameter, products.SCALES))
        return name, shape, dtype, stop_gradient

    def _tensor(self, tensor: Any) -> tuple[tuple[int, ...], int, bool]:
        shape, dtype = tensor.shape, tensor.dtype
        if dtype not in _TYPES or 0 in shape:
            raise Untraceable
        self.tensors.append(tensor)
        return tuple(shape), _TYPES.index(dtype), tensor.stop_gradient

    def value(self, value: Any) -> tuple:
        """For arguments or results: tensors and plain values in tuples, lists and dataclasses."""
        kind: Any = type(value)
        if kind in _PLAIN:
            return kind, value  # with its type, since 1, 1.0 and True are one key
        if kind is tuple or kind is list:
            return kind, *map(self.value, value)
        if isinstance(value, (Tensor, Placeholder)):
            described = self._tensor(value)
            if described[1] >= _BFLOAT16:
                raise Untraceable
            kept = vars(value).get(KEPT_RESULTS)
            return Tensor, described, self._kept(kept) if kept else ()
        if dataclasses.is_dataclass(value):
            return kind, *[self.value(getattr(value, name)) for name in _field_names(kind)]
        raise Untraceable

    def _kept(self, results: dict[Any, Any]) -> tuple:
        """Those of the layers that have been described."""
        numbered = ((self._layer_numbers.get(id(method.__self__)), method) for method in results)
        return tuple(
            (number, method.__func__, self.value(results[method])) for number, method in numbered if number is not None
        )


class Rebuilder:
    """The way back. `make_tensor` is given each tensor's shape, type and `stop_gradient`, in `Describer`'s order."""

    def __init__(self, make_tensor: Callable[..., Any]) -> None:
        self._make_tensor = make_tensor
        self._layers: list[nn.Layer] = []

    def layer(self, signature: tuple) -> nn.Layer:
        kind, settings, is_shielded, parameters, sublayers = signature
        attributes, children = dict(settings), dict[str, nn.Layer]()
        for name, shape, dtype, stop_gradient in parameters:
            attributes[name] = self._make_tensor(shape, _TYPES[dtype], stop_gradient)
            if dtype == _INT8:
                setattr(attributes[name], products.SCALES, self._make_tensor(shape[1:], paddle.float32, True))
        layer = internals.bare_layer(kind, attributes, children)
        if is_shielded:
            precision.shield(layer)
        self._layers.append(layer)
        children |= {name: self.layer(sublayer) for name, sublayer in sublayers}
        return layer

    def value(self, signature: tuple) -> Any:
        kind, *parts = signature
        if kind in _PLAIN:
            return parts[0]
        if kind is not Tensor:
            items = list(map(self.value, parts))
            return kind(items) if kind is tuple or kind is list else kind(*items)
        (shape, dtype, stop_gradient), kept = parts
        tensor = self._make_tensor(shape, _TYPES[dtype], stop_gradient)
        for number, function, result in kept:
            method = types.MethodType(function, self._layers[number])
            vars(tensor).setdefault(KEPT_RESULTS, {})[method] = self.value(result)
        return tensor


def _is_untouched(layer: nn.Layer) -> bool:
    return internals.runs_as_written(layer) or (precision.is_shielded(layer) and not internals.has_hooks(layer))


def settings_of(layer: nn.Layer) -> tuple:
    return tuple([item for item in internals.contents(layer)[0] if _is_setting(item[1].__class__)])


@functools.lru_cache(256)
def _is_ours(kind: type, forward: Callable[..., Any]) -> bool:
    modules = kind.__module__, getattr(forward, "__module__", None) or ""
    return kind is nn.LayerList or all(module.startswith("paddle_embodied.") for module in modules)


@functools.lru_cache(256)
def _is_setting(kind: Any) -> bool:
    return kind in _PLAIN or kind is tuple or dataclasses.is_dataclass(kind)


@functools.cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))
