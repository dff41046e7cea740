"""A LeRobot policy's tensors, whichever release saved them, and whether they are whole or an adapter."""

import re
from collections.abc import Iterable

import numpy as np

from paddle_embodied.checkpoint.weights import Weights

# Up to release 0.3.3, the normalisers were layers of the policy.
_NORMALIZERS = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")
_STATISTIC = re.compile(r"\w+\.buffer_(?P<feature>.+)\.(?P<figure>mean|std|min|max)")


class PolicyWeights(Weights):
    """The network's tensors alone, without the mark that `torch.compile` puts in their names."""

    def __init__(self, stored: Weights) -> None:
        self.stored, self.path = stored, stored.path
        self._names = {name.replace("_orig_mod.", ""): name for name in stored.shapes}
        self.shapes = {
            name: stored.shapes[old] for name, old in self._names.items() if not name.startswith(_NORMALIZERS)
        }

    def read(self, name: str) -> np.ndarray:
        return self.stored.read(self._names[name])

    def statistics(self, features: Iterable[str]) -> dict[str, np.ndarray]:
        """Those that an old release kept among the weights, as `FEATURE.FIGURE`. Infinity marks one that is unset."""
        by_layer_name = {feature.replace(".", "_"): feature for feature in features}
        found = {}
        for name in sorted(self._names.keys() - self.shapes.keys()):
            if (parts := _STATISTIC.fullmatch(name)) and parts["feature"] in by_layer_name:
                values = self.read(name).astype(np.float32)
                if not np.isinf(values).all():
                    found[f"{by_layer_name[parts['feature']]}.{parts['figure']}"] = values
        return found
