"""The base of policies that sample their actions by flow matching."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

from paddle import Tensor, nn

from paddle_embodied.core.advantage import Guidance
from paddle_embodied.core.chunking import Chunking, Steering
from paddle_embodied.core.model import Offers
from paddle_embodied.nn import flow
from paddle_embodied.ops.arrays import to_tensors


class FlowPolicy(nn.Layer, metaclass=abc.ABCMeta):
    """A subclass says how to read an observation batch and what the velocity is. Sampling is the same for all.

    Time runs from pure noise at 1 to data at 0, and the velocity that is learnt is `noise - data`. A network that was
    published with the opposite convention converts inside `velocity`.
    """

    def __init__(self, inference_steps: int, shift: float = 1.0, chunking: Chunking | None = None) -> None:
        """A `shift` above 1 spends more of the steps at high noise."""
        super().__init__()
        self.inference_steps, self.shift = inference_steps, shift
        self.offers = Offers(chunking or Chunking(), guidance=True, samples_on_device=True)

    @abc.abstractmethod
    def observe(self, batch: Any) -> Any:
        """The context: all that depends on the observation batch alone. It is computed once for a chunk."""

    @abc.abstractmethod
    def velocity(self, x: Tensor, t: float, context: Any) -> Tensor:
        """At the noisy actions `x` and the time `t`. Both `x` and the result have the shape of the batch's `noise`."""

    def times(self) -> Sequence[float]:
        return flow.schedule(self.inference_steps, self.shift).tolist()

    def at_shared_lengths(self, batch: Any) -> Iterator[Any]:
        """Batches with the same actions, padded to each of a few sizes from the smallest up. Each size is one graph."""
        yield batch

    def predict(
        self, batch: Any, memory: Any = None, steering: Steering | None = None, guidance: Guidance | None = None
    ) -> tuple[Tensor, None]:
        """With `steering`, the chunks continue the ones that are being played. See `core.chunking`."""
        return flow.sample(self, batch, None if steering is None else to_tensors(steering), guidance), None
