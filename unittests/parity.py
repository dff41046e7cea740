"""Compares a policy with the stored outputs of its reference."""

import json
from pathlib import Path

import numpy as np
import paddle

from paddle_embodied.ops.arrays import to_array
from unittests.named_values import random_weight


class Reference:
    def __init__(self, name):
        with np.load(Path(__file__).parent / "references" / f"{name}.npz") as stored:
            self.arrays = dict(stored)
        self.facts = json.loads(self.arrays.pop("facts").tobytes())

    def __getitem__(self, name):
        return self.arrays[name]

    def weights(self, key="weights"):
        """The reference's randomised tensors, under its names."""
        return {name: random_weight(name, tuple(shape), centre) for name, (shape, centre) in self.facts[key].items()}

    def load_into(self, model, tensors, key="weights"):
        """`tensors` maps our names to `Upstream`s."""
        weights = self.weights(key)
        for name, parameter in model.named_parameters():
            stored = next(weights[alias] for alias in tensors[name].names if alias in weights)
            assert stored.shape == tensors[name].shape, name
            parameter.set_value(np.ascontiguousarray(tensors[name].to_ours(stored, parameter.shape)))

    def check_gradients(self, model, tensors, prefix="grad/"):
        """Every gradient of either side; one that is absent counts as zero."""
        expected = {key.removeprefix(prefix): item for key, item in self.arrays.items() if key.startswith(prefix)}
        largest = max(np.abs(item).max() for item in expected.values())
        for name, parameter in model.named_parameters():
            upstream = tensors[name]
            zeros = np.zeros(upstream.shape, np.float32)
            wanted = next((expected.pop(alias) for alias in upstream.names if alias in expected), zeros)
            found = zeros if parameter.grad is None else upstream.from_ours(to_array(parameter.grad))
            assert_close(found, wanted, floor=1e-6 * largest, name=name)
        assert not [name for name, item in expected.items() if item.any()]


def assert_close(found, wanted, tolerance=1e-4, floor=0.0, name=""):
    """max|found - wanted| <= tolerance * max|wanted| + floor."""
    found, wanted = (to_array(x) if isinstance(x, paddle.Tensor) else np.asarray(x) for x in (found, wanted))
    assert found.shape == wanted.shape, f"{name}: {found.shape} against {wanted.shape}"
    error, limit = np.abs(found - wanted).max(), tolerance * np.abs(wanted).max() + floor
    assert error <= limit, f"{name}: off by {error:.3g}, where {limit:.3g} is allowed"


def total_loss(sums, counts):
    return sum(sums[term] / count for term, count in counts.items() if count)


def exported_shapes(weight_map):
    """Name -> shape of all that `export --layout upstream` writes, to compare with a reference's state dict."""
    shapes = {upstream.names[0]: upstream.shape for upstream in weight_map.tensors.values()}
    shapes |= {name: shapes[source] for name, source in weight_map.tied.items()} | dict(weight_map.unused)
    return {name: list(shape) for name, shape in shapes.items()}
