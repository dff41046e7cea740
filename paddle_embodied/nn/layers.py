"""Basic layers over our operations. Each states how it starts, since Paddle's defaults differ from the references'."""

import itertools
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import initializer

from paddle_embodied import ops
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.ops import internals, precision
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.gpu.linear import stack
from paddle_embodied.ops.projections import cut
from paddle_embodied.ops.rearranging import repeated_rows


def normal_parameter(layer: nn.Layer, shape: Sequence[int], std: float) -> Tensor:
    start = initializer.Normal(0.0, std) if std else initializer.Constant(0.0)
    return layer.create_parameter(list(shape), default_initializer=start)


def constant_parameter(layer: nn.Layer, shape: Sequence[int], value: float) -> Tensor:
    return layer.create_parameter(list(shape), default_initializer=initializer.Constant(value))


def freeze(*layers: nn.Layer) -> None:
    for layer in layers:
        for parameter in layer.parameters():
            parameter.stop_gradient = True


class Linear(nn.Layer):
    """The weight is [in, out]. `stored_as` is its upstream shape if that is a convolution's kernel, not [out, in]."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = True,
        std: float | None = None,
        stored_as: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__()
        self.stored_as = stored_as or (outputs, inputs)
        self.weight = normal_parameter(self, [inputs, outputs], (3 * inputs) ** -0.5 if std is None else std)
        self.bias = constant_parameter(self, [outputs], 0.0) if bias else None
        self.lora: nn.Layer | None = None

    def forward(self, x: Tensor) -> Tensor:
        y = ops.linear(x, self.weight, self.bias)
        return y if self.lora is None else y + self.lora(x)

    def added_to(self, residual: Tensor | None, x: Tensor) -> Tensor:
        """residual + self(x), in one operation where that is possible."""
        if residual is None:
            return self(x)
        joined = _as_affine([self])
        return ops.linear(x, *joined[0], residual) if joined else residual + self(x)


def _as_affine(layers: Sequence[Any]) -> list[ops.Affine]:
    """For one operation in place of calls of these layers. Empty if one has an adapter, a hook or no values."""
    if [layer for layer in layers if type(layer) is not Linear or layer.lora is not None]:
        return []
    found = [ops.Affine(layer.weight, layer.bias) for layer in layers]
    has_values = native.is_tracing() or all(internals.has_memory(item.weight) for item in found)
    return found if has_values and all(map(internals.runs_as_written, layers)) else []


def project(x: Tensor, *layers: Linear, parts: int = 1, head_size: int | None = None) -> list[Tensor]:
    """Each layer's result in `parts` runs of columns, and with `head_size` as [tokens, heads, head size]."""
    if joined := _as_affine(layers):
        return ops.projections(x, joined, parts, head_size)
    return cut([layer(x) for layer in layers], parts, head_size)


def feed_forward(
    x: Tensor, inner: Sequence[Linear], kind: str, outer: Linear, residual: Tensor | None = None
) -> Tensor:
    """As `ops.feed_forward`, of layers."""
    if joined := _as_affine([outer, *inner]):
        return ops.feed_forward(x, joined[1:], kind, joined[0], residual)
    gate, *up = (layer(x) for layer in inner)
    return outer.added_to(residual, ops.activation(gate, kind, *up))


def attend(q: Tensor, k: Tensor, v: Tensor, ranges: Ranges, key_bias: Tensor | None = None) -> Tensor:
    """`ops.attention`, with the heads of its result joined."""
    tokens, heads, size = q.shape
    return ops.attention(q, k, v, ranges, key_bias=key_bias, shape=[tokens, heads * size])


@ops.whole_stack
def through(layers: nn.LayerList, x: Tensor, *shared: Any) -> Tensor:
    """Each layer in turn, all with the same further arguments."""
    for layer in layers:
        x = layer(x, *shared)
    return x


class Embedding(nn.Layer):
    def __init__(self, rows: int, width: int, std: float = 0.02) -> None:
        super().__init__()
        self.weight = normal_parameter(self, [rows, width], std)

    def forward(self, ids: Tensor) -> Tensor:
        if self.weight.dtype in precision.HALF_TYPES:
            rows = repeated_rows(self.weight, ids.flatten())
            return rows.astype("float32").reshape([*ids.shape, rows.shape[1]])
        return nn.functional.embedding(ids, self.weight)


class LayerNorm(nn.Layer):
    def __init__(self, width: int, epsilon: float = 1e-6) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.weight = constant_parameter(self, [width], 1.0)
        self.bias = constant_parameter(self, [width], 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, epsilon=self.epsilon)


class RMSNorm(nn.Layer):
    """With `plus_one` the gain is 1 + weight, as in Gemma."""

    def __init__(self, width: int, epsilon: float = 1e-6, plus_one: bool = False) -> None:
        super().__init__()
        self.epsilon, self.plus_one = epsilon, plus_one
        self.weight = constant_parameter(self, [width], 0.0 if plus_one else 1.0)

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, epsilon=self.epsilon, plus_one=self.plus_one)


class MLP(nn.Layer):
    def __init__(self, width: int, hidden: int, activation: str, outputs: int | None = None) -> None:
        super().__init__()
        self.activation = activation
        self.fc1 = Linear(width, hidden)
        self.fc2 = Linear(hidden, outputs or width)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return feed_forward(x, [self.fc1], self.activation, self.fc2, residual)


class GatedMLP(nn.Layer):
    def __init__(self, width: int, hidden: int, activation: str) -> None:
        super().__init__()
        self.activation = activation
        self.gate_proj = Linear(width, hidden, bias=False)
        self.up_proj = Linear(width, hidden, bias=False)
        self.down_proj = Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return feed_forward(x, [self.gate_proj, self.up_proj], self.activation, self.down_proj, residual)


def narrow_parameters(model: nn.Layer) -> set[str]:
    """Those that only our operations read, which on an accelerator take them in half precision as they are."""
    kinds = Linear | Embedding | LayerNorm | RMSNorm
    layers = [(path, layer) for path, layer in model.named_sublayers() if isinstance(layer, kinds)]
    return {f"{path}.{name}" for path, layer in layers for name, _ in layer.named_parameters(include_sublayers=False)}


def frozen_matrices(model: nn.Layer) -> set[str]:
    """Those of them that a CPU's kernels take in bfloat16 in training too."""
    layers = [(path, layer) for path, layer in model.named_sublayers() if isinstance(layer, Linear | Embedding)]
    return {f"{path}.weight" for path, layer in layers if layer.weight.stop_gradient}


def stack_siblings(model: nn.Layer) -> None:
    """For a served accelerator: each pair of layers that reads one input then takes one launch."""
    for layer, names in itertools.product(model.sublayers(), (("k_proj", "v_proj"), ("gate_proj", "up_proj"))):
        pair = _as_affine([getattr(layer, name, None) for name in names])
        if pair and pair[0].bias is None and pair[0].weight.shape == pair[1].weight.shape:
            stack(pair[0].weight, pair[1].weight)


def split_heads(x: Tensor, head_size: int) -> Tensor:
    return x.reshape([x.shape[0], x.shape[1] // head_size, head_size])


def join_heads(x: Tensor) -> Tensor:
    return x.reshape([x.shape[0], x.shape[1] * x.shape[2]])


def join_key_values(*parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each part is a pair of keys and values."""
    return ops.concatenated([keys for keys, _ in parts]), ops.concatenated([values for _, values in parts])


def squared_error(prediction: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum that a loss term reports. A weight of 0 masks a cell."""
    return (paddle.square(prediction.astype("float32") - target) * weights).sum()
