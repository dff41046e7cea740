"""What layers such as a batch norm write during a forward pass: shared by the ranks, and written once for a batch."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from paddle import Tensor, nn

from paddle_embodied.core.errors import brief, require
from paddle_embodied.distributed.sharding.batch_norm import batch_norm_over_ranks
from paddle_embodied.ops import internals
from paddle_embodied.ops.arrays import to_array


def running_statistics(model: nn.Layer) -> dict[str, Tensor]:
    """By path. Paddle keeps them as frozen parameters."""
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, layer in model.named_sublayers(include_self=True)
        for name, tensor in internals.statistics_of(layer).items()
    }


class Snapshot:
    """The values that some tensors have now."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._pairs = [(tensor, _contents(tensor).clone()) for tensor in tensors]

    def restore(self) -> None:
        for tensor, values in self._pairs:
            internals.copy_into(_contents(tensor), values)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """In this block the tensors have those values. What is written into them meanwhile is dropped."""
        present = Snapshot(tensor for tensor, _ in self._pairs)
        self.restore()
        try:
            yield
        finally:
            present.restore()


def _contents(tensor: Tensor) -> Tensor:
    return internals.local(tensor).detach()


def buffer_values(model: nn.Layer) -> dict[str, np.ndarray]:
    return {name: to_array(buffer).copy() for name, buffer in model.named_buffers() if internals.has_memory(buffer)}


def require_unchanged_buffers(model: nn.Layer, before: Mapping[str, np.ndarray]) -> None:
    changed = [name for name, now in buffer_values(model).items() if now.tobytes() != before.get(name, now).tobytes()]
    require(
        not changed,
        f"A step has changed the buffers {brief(changed)}, which checkpoints do not hold, so the served policy would "
        "lack them. Keep running statistics in a batch norm or a `paddle.nn.SpectralNorm`.",
    )


def batch_norms(model: nn.Layer) -> list[nn.Layer]:
    """Those that take their statistics from the batch in training."""
    return [layer for layer in model.sublayers() if internals.batch_norm_options(layer)]


def share_batch_norms(model: nn.Layer) -> None:
    for layer in batch_norms(model):
        require(
            type(layer).forward.__module__.startswith(("paddle.", "paddle_embodied.")),
            f"{type(layer).__name__} is a batch norm with a `forward` of its own, which the ranks cannot share. Make "
            "it a layer that holds a plain batch norm.",
        )
        layer.forward = functools.partial(_over_ranks, layer, layer.forward)


def _over_ranks(layer: nn.Layer, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not layer.training:
        return forward(x)
    options: Any = internals.batch_norm_options(layer)
    momentum, epsilon, data_format, activation = options
    data_format = "NCHW" if data_format.startswith("NC") else "NHWC"  # the kernel's names, for any number of axes
    mean, variance = internals.statistics_of(layer).values()
    unbiased = getattr(layer, "keeps_unbiased_variance", False)
    y = batch_norm_over_ranks(
        x, (mean, variance), layer.weight, layer.bias, momentum, epsilon, data_format, True, unbiased
    )
    return getattr(nn.functional, activation)(y) if activation else y
