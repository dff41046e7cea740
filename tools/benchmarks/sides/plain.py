"""The baseline where LeRobot has none: our model on Paddle's plain operations, with dense masks and padding."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied import ops
from paddle_embodied.backbones.frozen import Umt5Text
from paddle_embodied.backbones.wan_tokens import TextRows
from paddle_embodied.core.ranges import Ranges


def _padded(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    is_real = np.arange(max(map(len, rows))) < np.array([len(row) for row in rows])[:, None]
    table = np.zeros(is_real.shape, np.int64)
    table[is_real] = np.concatenate(rows)
    return table, is_real


def _dense_layout(ranges: Ranges, queries: int, keys: int) -> tuple[Tensor | None, ...]:
    """Samples as rows of a padded batch: their queries, their keys, the mask, and each query's place in the batch."""
    segments, _, groups = ranges.tables
    own = [np.concatenate([np.arange(*row[:2]) for row in segments[first:last]]) for first, last, _, _ in groups]
    (q_rows, q_real), (k_rows, k_real) = _padded(own), _padded([np.arange(*group[2:]) for group in groups])
    seen = ranges.mask(queries, keys)[q_rows[:, :, None], k_rows[:, None]] & k_real[:, None]
    places = np.zeros(queries, np.int64)
    places[q_rows[q_real]] = np.flatnonzero(q_real)
    mask = None if seen.all() else np.where(seen, 0, -1e9).astype(np.float32)[:, None]
    return tuple(item if item is None else paddle.to_tensor(item) for item in (q_rows, k_rows, mask, places))


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, ranges: Ranges, scale: float | None = None, key_bias: Any = None, shape: Any = None
) -> Tensor:
    """No key stands for several here, so `key_bias` is zero. The mask is made once for all layers."""
    if not hasattr(ranges, "dense"):
        ranges.dense = _dense_layout(ranges, q.shape[0], k.shape[0])
    q_rows, k_rows, mask, places = ranges.dense

    def batched(x: Tensor, rows: Tensor) -> Tensor:
        x = paddle.gather(x, rows.flatten()).reshape([*rows.shape, *x.shape[1:]]).transpose([0, 2, 1, 3])
        return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], axis=1)

    scores = paddle.matmul(batched(q * (scale or q.shape[2] ** -0.5), q_rows), batched(k, k_rows), transpose_y=True)
    mixed = paddle.matmul(paddle.nn.functional.softmax(scores if mask is None else scores + mask), batched(v, k_rows))
    return paddle.gather(mixed.transpose([0, 2, 1, 3]).reshape([-1, *q.shape[1:]]), places).reshape(shape or q.shape)


@contextlib.contextmanager
def as_plain_paddle(model: Any) -> Iterator[None]:
    collapsed, encode = TextRows.of, Umt5Text.encode

    def every_padding_key(*arguments: Any) -> TextRows:
        layout = collapsed(*arguments)
        order = np.repeat(layout.order, np.exp(layout.key_bias).round().astype(int))
        prompts = len(layout.key_lengths)
        return TextRows(order, np.zeros(len(order), np.float32), (len(order) // prompts,) * prompts)

    def encode_padded(self: Umt5Text, layer: Any, tokens: np.ndarray) -> Tensor:
        """For its time only: the padding is not masked."""
        return encode(self, layer, np.pad(tokens, (0, model.max_text_tokens - len(tokens))))[: len(tokens)]

    with (
        ops.plain_forms(),
        patch.object(ops, "attention", dense_attention),
        patch.object(TextRows, "of", every_padding_key),
        patch.object(Umt5Text, "encode", encode_padded),
    ):
        yield
