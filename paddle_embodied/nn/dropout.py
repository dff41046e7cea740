"""Skipped branches, and residual branches and attention with dropout. A rate of 0 costs nothing."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from paddle_embodied import ops
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.nn.layers import Linear, feed_forward
from paddle_embodied.ops.arrays import is_recording
from paddle_embodied.ops.attention import for_each_sample


def path_factors(x: Tensor, rate: float) -> Tensor | None:
    """Multiplying a branch like x by them zeroes whole entries of its first axis, and scales the others up."""
    return functional.dropout(paddle.ones([x.shape[0]] + [1] * (x.ndim - 1), x.dtype), rate) if rate else None


def drops_attention(layer: Any) -> bool:
    """For `ops.whole_block`, of a layer that gives `layer.size.dropout` to `attention_within_samples`."""
    return layer.training and layer.size.dropout > 0


def added(residual: Tensor, layer: Linear, x: Tensor, rate: float) -> Tensor:
    """residual + dropout(layer(x))."""
    return residual + ops.dropout(layer(x), rate) if rate else layer.added_to(residual, x)


def added_mlp(residual: Tensor, inner: Linear, kind: str, outer: Linear, x: Tensor, rate: float) -> Tensor:
    """The residual plus an MLP of x, with dropout after its activation and after its outer layer."""
    if not rate:
        return feed_forward(x, [inner], kind, outer, residual)
    return added(residual, outer, ops.dropout(ops.activation(inner(x), kind), rate), rate)


def _dropped_attention(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
    q, k, v = (x.transpose([0, 2, 1, 3]) for x in (q, k, v))
    weights = functional.softmax(paddle.matmul(q * q.shape[3] ** -0.5, k, transpose_y=True))
    return paddle.matmul(functional.dropout(weights, rate), v).transpose([0, 2, 1, 3])


def attention_within_samples(q: Tensor, k: Tensor, v: Tensor, samples: int, rate: float) -> Tensor:
    """Full attention for samples of one length, dropping `rate` of its weights.

    The inputs are [tokens, heads, size], and the result is [samples, queries of a sample, width].
    """
    tokens, heads, size = q.shape
    shape = [samples, tokens // samples, heads * size]
    if not rate:
        return ops.attention(q, k, v, sample_ranges(samples, shape[1], k.shape[0] // samples), shape=shape)
    q, k, v = (x.reshape([samples, -1, heads, size]) for x in (q, k, v))  # `ops.attention` holds no weights to drop
    if is_recording():  # flash attention takes its seed from the host, so a replay would drop the same weights
        return _dropped_attention(q, k, v, rate).reshape(shape)
    return functional.scaled_dot_product_attention(q, k, v, dropout_p=rate).reshape(shape)


def sample_ranges(samples: int, queries: int, keys: int) -> Ranges:
    return for_each_sample(Ranges([(0, queries, 0, keys)]), samples)
