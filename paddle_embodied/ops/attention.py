"""Attention over ranges: keys that a query does not see cost nothing."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.ranges import Ranges
from paddle_embodied.ops import native

_PLAIN_QUERIES = 512  # at a time, which bounds the plain form's scores when no gradient is kept


def attention(
    q: Tensor, k: Tensor, v: Tensor, ranges: Ranges, scale: float | None = None, key_bias: Tensor | None = None
) -> Tensor:
    """q is [queries, heads, size]; k and v are [keys, key heads, size], shared by equal runs of query heads.

    `key_bias` [keys] is a constant added to each key's scores: log(n) makes one key count as n equal ones.
    """
    queries, heads, size = q.shape
    keys, key_heads, key_size = k.shape
    if (
        k.shape != v.shape
        or size != key_size
        or heads % key_heads
        or (key_bias is not None and key_bias.shape != [keys])
    ):
        raise ValueError(f"Queries {q.shape}, keys {k.shape}, values {v.shape} and the key bias do not fit together.")
    if ranges.queries > queries or ranges.keys > keys:
        raise ValueError(f"The ranges need {ranges.queries} queries and {ranges.keys} keys, not {queries} and {keys}.")
    scale = float(size**-0.5 if scale is None else scale)
    if native.handles(q, k, v, key_bias):
        return _Attention.apply(q, k, v, key_bias, ranges, scale)
    return _plain_attention(q * scale, k, v, ranges, key_bias)


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, ranges: Ranges, key_bias: Tensor | None) -> Tensor:
    segments, runs, _ = ranges.tables
    pieces, done = [], 0
    for start, end, first_run, last_run in sorted(segments.tolist()):
        if start > done:
            pieces.append(q[done:start] * 0)
        seen = np.concatenate([np.arange(run[0], run[1]) for run in runs[first_run:last_run]])
        reach = np.concatenate([np.full(run[1] - run[0], run[2]) for run in runs[first_run:last_run]])
        index = paddle.to_tensor(seen)
        keys, values = paddle.gather(k, index), paddle.gather(v, index)
        bias = None if key_bias is None else paddle.gather(key_bias, index)
        for first in range(start, end, _PLAIN_QUERIES):
            last = min(end, first + _PLAIN_QUERIES)
            visible = seen <= np.arange(first, last)[:, None] + reach
            pieces.append(_dense_attention(q[first:last], keys, values, visible, bias))
        done = end
    if done < q.shape[0] or not pieces:
        pieces.append(q[done:] * 0)
    return paddle.concat(pieces)


def _dense_attention(q: Tensor, k: Tensor, v: Tensor, visible: np.ndarray, bias: Tensor | None) -> Tensor:
    queries, heads, size = q.shape
    key_heads = k.shape[1]
    grouped = q.transpose([1, 0, 2]).reshape([key_heads, -1, size])
    scores = paddle.matmul(grouped, k.transpose([1, 2, 0])).reshape([heads, queries, -1]).astype("float32")
    if bias is not None:
        scores = scores + bias
    if visible.all():
        weights = paddle.nn.functional.softmax(scores)
    else:
        mask = paddle.to_tensor(visible.astype(np.float32))
        weights = paddle.nn.functional.softmax(scores + (mask - 1) * 1e9) * mask
    mixed = paddle.matmul(weights.astype(v.dtype).reshape([key_heads, -1, k.shape[0]]), v.transpose([1, 0, 2]))
    return mixed.reshape([heads, queries, size]).transpose([1, 0, 2])


class _Attention(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, ranges: Ranges, scale: float) -> Tensor:
        native.note_inputs(ctx, q, k, v, bias)
        segments, runs, _ = ranges.tables
        out, log_sums = native.empty(q.shape, q), native.empty(q.shape[:2], q)
        ctx.bias, ctx.tables, ctx.heads = bias, ranges.tables, (q.shape[1], *k.shape[1:], scale)
        native.call(
            "attention_forward", q, k, v, bias, out, log_sums, segments, runs, len(segments), q.shape[0], *ctx.heads
        )
        ctx.save_for_backward(q, k, v, out.detach(), log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        q, k, v, out, log_sums = ctx.saved_tensor()
        room = [native.empty(item.shape, d_out) for item in (q, k, v)]
        sizes = (len(ctx.tables.groups), q.shape[0], k.shape[0], *ctx.heads)
        native.call("attention_backward", q, k, v, ctx.bias, out, log_sums, d_out, *room, *ctx.tables, *sizes)
        return native.gradients(ctx, *room, None)
