"""Walks nested batches: dicts, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nest, with `function` applied to everything that is not a container."""
    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, dict) else {}
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        changed = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(changed, field.name, map_leaves(function, getattr(tree, field.name)))
        return changed
    return function(tree)


def named_leaves(tree: Any, path: tuple[str, ...] = ()) -> dict[str, Any]:
    """Each leaf by its path, such as `angles.cos`, in the order of `map_leaves`."""
    if isinstance(tree, list | tuple):
        tree = dict(enumerate(tree))
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if not isinstance(tree, Mapping):
        return {".".join(path) or "batch": tree}
    return {name: leaf for key, item in tree.items() for name, leaf in named_leaves(item, (*path, str(key))).items()}


def leaves(tree: Any, kind: type) -> list[Any]:
    """Every leaf that is a `kind`."""
    if isinstance(tree, kind):
        return [tree]
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = [getattr(tree, field.name) for field in dataclasses.fields(tree)]
    return [leaf for item in tree for leaf in leaves(item, kind)] if isinstance(tree, list | tuple) else []
