"""Pairs a model's parameters with stored tensors, strictly, before any is read."""

import logging
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from paddle_embodied.checkpoint.weights import Change, Weights
from paddle_embodied.core.errors import UserError, brief
from paddle_embodied.core.weights import Derived, Upstream, WeightMap

logger = logging.getLogger(__name__)

_MOST_NAMED = 16  # tensors in a message. Of more, only their top layers are named


def _look_up(name: str, mapping: WeightMap, stored_names: Collection[str]) -> tuple[str | None, Upstream | None]:
    """The name under which the file has our tensor, if it does, and how that is laid out."""
    for upstream in filter(None, (mapping.alternatives.get(name), mapping.tensors.get(name))):
        if stored := next((alias for alias in upstream.names if alias in stored_names), None):
            return stored, upstream
    return None, mapping.tensors.get(name)


class Matched:
    """`native` weights have our own names and shapes; others are found through the weight map."""

    def __init__(
        self, weights: Weights, shapes: Mapping[str, Sequence[int]], mapping: WeightMap, native: bool, whole: bool
    ) -> None:
        """With `whole`, nothing may start fresh."""
        self.weights, self.shapes = weights, shapes
        self.found: dict[str, tuple[str, Upstream]] = {}
        self.fresh: list[str] = []
        self.derived: dict[str, tuple[Derived, Upstream]] = {}
        self.changes: dict[str, tuple[Change, Upstream]] = {}
        if native:
            own = {name: Upstream((name,), tuple(shape)) for name, shape in shapes.items()}
            # A part that may start fresh may also be left behind.
            mapping = WeightMap(own, () if whole else mapping.optional, mapping.optional, derived=mapping.derived)
        derives = not whole and not any(_look_up(name, mapping, weights.shapes)[0] for name in mapping.derived)
        missing, misshapen, known = [], [], set()
        for name in shapes:
            stored, upstream = _look_up(name, mapping, weights.shapes)
            known |= set(upstream.names if upstream else ())
            if upstream and stored and weights.shapes[stored] == upstream.shape:
                self.found[name] = stored, upstream
            elif upstream and derives and name in mapping.derived:
                self.derived[name] = mapping.derived[name], upstream
            elif not whole and (".lora." in name or mapping.is_optional(name)):
                self.fresh.append(name)
            elif upstream and stored:
                misshapen.append(f"{stored} is {list(weights.shapes[stored])}, not {list(upstream.shape)}")
            else:
                missing.append(upstream.names[0] if upstream else name)
            changed, upstream = _look_up(name, mapping, weights.changes)
            if changed and upstream:
                known.add(changed)
                self.changes[name] = weights.changes[changed], upstream
                if (shape := weights.changes[changed].shape) != upstream.shape:
                    misshapen.append(f"the adapter's {changed} is {list(shape)}, not {list(upstream.shape)}")
        offered = {**weights.shapes, **weights.changes}
        unexpected = [name for name in offered if name not in known and not mapping.is_ignored(name)]
        faults = {"missing": missing, "of another shape": misshapen, "unknown": unexpected}
        if lines := [f"  {len(names)} {fault}: {brief(names, 3)}" for fault, names in faults.items() if names]:
            heading = f"{weights.path} does not fit this model. Check the model's name and sizes, and the download."
            raise UserError("\n".join([heading, *lines]))
        if reported := [name for name in self.fresh if ".lora." not in name]:
            if len(reported) > _MOST_NAMED:
                reported = list(dict.fromkeys(name.partition(".")[0] for name in reported))
            logger.warning(f"These start from random values: {', '.join(reported)}.")
        if self.derived:
            logger.info(f"The file lacks these, so they start from its other tensors: {brief(self.derived, 3)}.")

    def read(self, name: str) -> np.ndarray | None:
        """Float32 in our shape, or None for a tensor that starts fresh."""
        if name in self.derived:
            rule, upstream = self.derived[name]
            array = rule.convert(self.weights.read(self.found[rule.source][0]).astype(np.float32), upstream.shape)
        elif name in self.found:
            stored, upstream = self.found[name]
            array = self.weights.read(stored)
        else:
            return None
        array = upstream.to_ours(array, self.shapes[name])
        if name in self.changes:
            change, upstream = self.changes[name]
            array = upstream.to_ours(change.apply(upstream.from_ours(array).astype(np.float32)), self.shapes[name])
        return np.ascontiguousarray(array, np.float32)
