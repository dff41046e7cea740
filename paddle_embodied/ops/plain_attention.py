"""Attention over ranges in plain Paddle, for a CPU without our kernels and for float32 on an accelerator."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.ranges import Ranges
from paddle_embodied.ops.arrays import constant
from paddle_embodied.ops.cpu import native

_QUERIES = 512  # of one sample at a time, which bounds the scores
_PAIRS = 1 << 21  # of a query and a key, in several samples that go together


def plain_attention(q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None, ranges: Ranges) -> Tensor:
    """As `ops.attention`, with queries that are already scaled."""
    return _PlainAttention.apply(q, k, v, key_bias, ranges)


class _Block(NamedTuple):
    """Some queries, and the keys that any of them sees. Both divide evenly among `samples` that keep apart."""

    rows: slice
    keys: np.ndarray | None = None
    first_viewers: np.ndarray | None = None  # for each key, the first query that sees it, unless all do
    samples: int = 1

    def of_keys(self, x: Tensor) -> Tensor:
        assert self.keys is not None
        return x if self.has_all(x) else paddle.gather(x, constant(self.keys))

    def has_all(self, x: Tensor) -> bool:
        return np.array_equal(self.keys, np.arange(x.shape[0]))  # type: ignore[arg-type]

    def by_key_head(self, x: Tensor, key_heads: int) -> Tensor:
        """[tokens, heads, size] as [samples * key heads, sharing heads * tokens of a sample, size]."""
        by_head = x.reshape([self.samples, -1, *x.shape[1:]]).transpose([0, 2, 1, 3])
        return by_head.reshape([self.samples * key_heads, -1, x.shape[2]])

    def by_token(self, x: Tensor, heads: int) -> Tensor:
        by_token = x.reshape([self.samples, heads, -1, x.shape[2]]).transpose([0, 2, 1, 3])
        return by_token.reshape([-1, heads, x.shape[2]])

    def joined(self, other: "_Block") -> "_Block | None":
        """With the next block as one more sample, if it has the same size, and keys of its own that all see."""
        if self.keys is None or other.keys is None or self.first_viewers is not None or other.first_viewers is not None:
            return None
        queries, keys = other.rows.stop - other.rows.start, len(other.keys)
        is_alike = (self.rows.stop - self.rows.start, len(self.keys)) == (self.samples * queries, self.samples * keys)
        if not is_alike or self.keys[-1] >= other.keys[0] or (self.samples + 1) * queries * keys > _PAIRS:
            return None
        return _Block(slice(self.rows.start, other.rows.stop), np.append(self.keys, other.keys), None, self.samples + 1)


def _single_blocks(ranges: Ranges, queries: int) -> Iterator[_Block]:
    segments, runs, _ = ranges.tables
    done = 0
    for start, end, first_run, last_run in sorted(segments.tolist()):
        if start > done:
            yield _Block(slice(done, start))
        seen = np.concatenate([np.arange(run[0], run[1]) for run in runs[first_run:last_run]])
        reach = np.concatenate([np.full(run[1] - run[0], run[2]) for run in runs[first_run:last_run]])
        for first in range(start, end, _QUERIES):
            viewers = None if (seen - reach <= first).all() else seen - reach
            yield _Block(slice(first, min(end, first + _QUERIES)), seen, viewers)
        done = end
    if done < queries or not done:
        yield _Block(slice(done, queries))


def _blocks(ranges: Ranges, queries: int) -> list[_Block]:
    """Every query once, in order."""
    blocks: list[_Block] = []
    for block in _single_blocks(ranges, queries):
        if blocks and (joined := blocks[-1].joined(block)):
            blocks[-1] = joined
        else:
            blocks.append(block)
    return blocks


def _weigh(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, block: _Block
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A block's queries, keys, values and softmax weights, all by key head."""
    rows, heads = block.rows, q.shape[1]
    queries, keys, values = (block.by_key_head(x, k.shape[1]) for x in (q[rows], block.of_keys(k), block.of_keys(v)))
    scores = paddle.matmul(queries, keys, transpose_y=True).astype("float32")
    scores = scores.reshape([block.samples, heads, -1, keys.shape[1]])
    if bias is not None:
        scores = scores + block.of_keys(bias).reshape([block.samples, 1, 1, -1])
    if block.first_viewers is None:
        weights = paddle.nn.functional.softmax(scores)
    else:  # the mask is made on the device, so that nothing is sent during a pass
        mask = (paddle.arange(rows.start, rows.stop).unsqueeze(1) >= constant(block.first_viewers)).astype("float32")
        weights = paddle.nn.functional.softmax(scores + (mask - 1) * 1e9) * mask
    return queries, keys, values, weights.reshape([*queries.shape[:2], -1])


def _add_to_keys(total: Tensor | None, like: Tensor, block: _Block, by_key_head: Tensor) -> Tensor:
    addend = block.by_token(by_key_head, like.shape[1])
    if block.has_all(like):
        return addend if total is None else total + addend
    assert block.keys is not None
    total = paddle.zeros_like(like) if total is None else total
    return paddle.scatter(total, constant(block.keys), block.of_keys(total) + addend)


def _in_order(pieces: list[Tensor]) -> Tensor:
    return pieces[0].contiguous() if len(pieces) == 1 else paddle.concat(pieces)


class _PlainAttention(paddle.autograd.PyLayer):
    """The backward pass computes each block's weights again. Kept, they would grow with the square of the length."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, ranges: Ranges) -> Tensor:
        native.note_inputs(ctx, q, k, v, bias)
        ctx.save_for_backward(q, k, v)
        ctx.bias, ctx.ranges, pieces = bias, ranges, []
        for block in _blocks(ranges, q.shape[0]):
            if block.keys is None:
                pieces.append(paddle.zeros_like(q[block.rows], v.dtype))
                continue
            *_, values, weights = _weigh(q, k, v, bias, block)
            pieces.append(block.by_token(paddle.matmul(weights.astype(v.dtype), values), q.shape[1]).astype(v.dtype))
        return _in_order(pieces)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        inputs = ctx.saved_tensor()
        q, k, v, d_out = (item.astype("float32") for item in (*inputs, d_out))
        d_q, d_k, d_v = [], None, None
        for block in _blocks(ctx.ranges, q.shape[0]):
            if block.keys is None:
                d_q.append(paddle.zeros_like(q[block.rows]))
                continue
            queries, keys, values, weights = _weigh(q, k, v, ctx.bias, block)
            d_mixed = block.by_key_head(d_out[block.rows], k.shape[1])
            d_weights = paddle.matmul(d_mixed, values, transpose_y=True)
            d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
            d_q.append(block.by_token(paddle.matmul(d_scores, keys), q.shape[1]))
            d_k = _add_to_keys(d_k, k, block, paddle.matmul(d_scores, queries, transpose_x=True))
            d_v = _add_to_keys(d_v, v, block, paddle.matmul(weights, d_mixed, transpose_x=True))
        found = _in_order(d_q), *(paddle.zeros_like(k) if item is None else item.contiguous() for item in (d_k, d_v))
        return native.gradients(ctx, *(a.astype(b.dtype) for a, b in zip(found, inputs, strict=True)), None)
