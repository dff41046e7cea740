"""How calls of a network become actions. A sampler takes arrays or tensors alike, so an ONNX export shares it."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Config = TypeVar("Config")


@dataclass(frozen=True)
class Sampler(abc.ABC, Generic[Config]):
    """For a network that is no `FlowPolicy`, and whose `predict` has a loop or a memory. It imports no Paddle.

    The network has `observe(batch)`, which runs once for a chunk. If there are `times`, it also has
    `denoise(x, t, context)`, where `x` has the shape of the batch's `noise`, and `context` is what `observe` gave.
    """

    config: Config

    def times(self, steps: int) -> Sequence[float]:
        """Each `t` that `denoise` is given in so many steps."""
        return ()

    @abc.abstractmethod
    def predict(self, network: Any, batch: Any, memory: Any) -> tuple[Any, Any]:
        """As `Policy.predict`."""
