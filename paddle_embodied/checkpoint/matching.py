"""Pairs a model's parameters with stored tensors, strictly, before any is read."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from paddle_embodied.checkpoint.weights import Weights
from paddle_embodied.core.errors import UserError, brief
from paddle_embodied.core.weights import Upstream, WeightMap


class Matched:
    """`native` weights have our own names and shapes; others are found through the weight map."""

    def __init__(
        self, weights: Weights, shapes: Mapping[str, Sequence[int]], mapping: WeightMap, native: bool, whole: bool
    ) -> None:
        """With `whole`, nothing may start fresh."""
        self.weights, self.shapes = weights, shapes
        self.found: dict[str, tuple[str, Upstream]] = {}
        self.fresh: list[str] = []
        missing, misshapen, known = [], [], set()
        for name, shape in shapes.items():
            upstream = Upstream((name,), tuple(shape)) if native else mapping.tensors.get(name)
            stored = next((alias for alias in upstream.names if alias in weights.shapes), None) if upstream else None
            known |= set(upstream.names if upstream else ())
            if upstream and stored and weights.shapes[stored] == upstream.shape:
                self.found[name] = stored, upstream
            elif not whole and (".lora." in name or mapping.is_optional(name)):
                self.fresh.append(name)
            elif upstream and stored:
                misshapen.append(f"{stored} is {list(weights.shapes[stored])}, not {list(upstream.shape)}")
            else:
                missing.append(upstream.names[0] if upstream else name)
        unexpected = [name for name in weights.shapes if name not in known and (native or not mapping.is_ignored(name))]
        faults = {"missing": missing, "of another shape": misshapen, "unknown": unexpected}
        if lines := [f"  {len(names)} {fault}: {brief(names, 3)}" for fault, names in faults.items() if names]:
            heading = f"{weights.path} does not fit this model. Check the model's name and sizes, and the download."
            raise UserError("\n".join([heading, *lines]))
        if reported := [name for name in self.fresh if ".lora." not in name]:
            logging.getLogger(__name__).warning(f"These start from random values: {', '.join(reported)}.")

    def read(self, name: str) -> np.ndarray | None:
        """Float32 in our shape, or None for a tensor that starts fresh."""
        if name not in self.found:
            return None
        stored, upstream = self.found[name]
        return np.ascontiguousarray(upstream.to_ours(self.weights.read(stored), self.shapes[name]), np.float32)
