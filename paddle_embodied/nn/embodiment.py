"""Layers with one set of weights for each embodiment. Parameters have their upstream names and shapes.

Inputs are [tokens, width], and `Slots` says whose each token is. There is one matrix product for each slot in use,
where the references copy a weight for each sample. Slots that are not in use get a gradient of zero.
"""

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.core.ranges import Slots
from paddle_embodied.nn.layers import Embedding, constant_parameter, normal_parameter
from paddle_embodied.ops.arrays import constant
from paddle_embodied.ops.exporting import exportable


class CategoryLinear(nn.Layer):
    """x W[slot] + b[slot], as in GR00T and DreamZero."""

    def __init__(self, slots: int, inputs: int, outputs: int, std: float = 0.02) -> None:
        super().__init__()
        self.W = normal_parameter(self, [slots, inputs, outputs], std)
        self.b = constant_parameter(self, [slots, outputs], 0.0)

    def forward(self, x: Tensor, slots: Slots) -> Tensor:
        used = _used(slots, self.W.shape[0])
        return _linear_by_slot(x, ops.table_rows(self.W, used), ops.table_rows(self.b, used), slots)


class CategoryMLP(nn.Layer):
    def __init__(self, slots: int, inputs: int, hidden: int, outputs: int, std: float = 0.02) -> None:
        super().__init__()
        self.layer1 = CategoryLinear(slots, inputs, hidden, std)
        self.layer2 = CategoryLinear(slots, hidden, outputs, std)

    def forward(self, x: Tensor, slots: Slots) -> Tensor:
        return self.layer2(nn.functional.relu(self.layer1(x, slots)), slots)


class ActionEncoder(nn.Layer):
    """Makes a token of each noisy action and its time."""

    def __init__(self, slots: int, action_dim: int, width: int, std: float = 0.02) -> None:
        super().__init__()
        self.W1 = CategoryLinear(slots, action_dim, width, std)
        self.W2 = CategoryLinear(slots, 2 * width, width, std)
        self.W3 = CategoryLinear(slots, width, width, std)

    def forward(self, actions: Tensor, time_code: Tensor, slots: Slots) -> Tensor:
        """`time_code` is [tokens, width]: `sinusoid(each token's time, frequencies(width // 2, 10_000))`."""
        x = self.W1(actions, slots)
        x = self.W2(paddle.concat([x, time_code.astype(x.dtype)], axis=1), slots)
        return self.W3(ops.activation(x, "silu"), slots)


class DomainLinear(nn.Layer):
    """The same product with each weight kept as a row of a table, as in X-VLA and Cosmos3."""

    def __init__(self, slots: int, inputs: int, outputs: int, std: float | None = None) -> None:
        super().__init__()
        self.slots, self.sizes = slots, [inputs, outputs]
        self.fc = Embedding(slots, inputs * outputs, inputs**-0.5 if std is None else std)
        self.bias = Embedding(slots, outputs, 0.0)

    def forward(self, x: Tensor, slots: Slots) -> Tensor:
        used = constant(_used(slots, self.slots))
        return _linear_by_slot(x, self.fc(used).reshape([-1, *self.sizes]), self.bias(used), slots)


@exportable
def _used(slots: Slots, available: int) -> np.ndarray:
    if slots.used[-1] >= available:
        raise ValueError(f"Slot {slots.used[-1]} is asked of a layer that has {available}.")
    return slots.used


@exportable
def _linear_by_slot(x: Tensor, weights: Tensor, biases: Tensor, slots: Slots) -> Tensor:
    """`weights` and `biases` hold the slots in use, in order."""
    if x.ndim != 2 or x.shape[0] != slots.tokens:
        raise ValueError(f"An input of shape {x.shape} is not the {slots.tokens} tokens that its slots describe.")
    if len(slots.counts) == 1:
        return ops.linear(x, weights.squeeze(0), biases.squeeze(0))
    if slots.order is not None:
        x = paddle.gather(x, constant(slots.order))
    parts = zip(x.split(slots.counts), weights.split(len(slots.counts)), biases.split(len(slots.counts)), strict=True)
    y = paddle.concat([ops.linear(rows, weight.squeeze(0), bias.squeeze(0)) for rows, weight, bias in parts])
    return y if slots.order is None else paddle.gather(y, constant(np.argsort(slots.order)))
