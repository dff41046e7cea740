"""Dropout that a sample's draw decides, so that no layout of ranks or micro-batches changes it.

Each token brings a random odd int32, its code. Each site in the network has a fixed one for each column. A cell is
dropped if the product of the two, which wraps around, is low. That is the multiply-shift hash.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.sample import seeded
from paddle_embodied.ops import precision
from paddle_embodied.ops.arrays import constant
from paddle_embodied.ops.cpu import native


class _Mask(NamedTuple):
    columns: np.ndarray
    limit: int
    scale: float

    def applied(self, x: Tensor, codes: Tensor) -> Tensor:
        """In plain Paddle, to x [tokens, columns]."""
        is_kept = codes.unsqueeze(1) * constant(self.columns) >= self.limit
        return x * (is_kept.astype(x.dtype) * self.scale)


@functools.lru_cache(256)
def _mask(site: str, columns: int, rate: float) -> _Mask:
    if not 0 <= rate < 1:
        raise ValueError(f"A dropout rate must be from 0 to below 1, not {rate}.")
    odd = seeded(site).integers(-(2**31), 2**31, columns, np.int32) | 1
    return _Mask(odd, int(rate * 2**32) - 2**31, 1 / (1 - rate))


def _check_codes(codes: Tensor, tokens: int) -> None:
    if codes.shape != [tokens] or codes.dtype != paddle.int32:
        raise ValueError(f"{tokens} tokens need as many int32 codes, not {codes.shape} of {codes.dtype}.")


def keyed_dropout(x: Tensor, codes: Tensor, site: str, rate: float) -> Tensor:
    """Zeroes a share `rate` of x [tokens, width], and scales the rest up. `site` names this place in the network."""
    tokens, width = x.shape
    _check_codes(codes, tokens)
    mask = _mask(site, width, rate)
    return native.apply(_Dropout, x, codes, mask) if native.handles(x) else mask.applied(x, codes)


def dropped_attention(
    q: Tensor, k: Tensor, v: Tensor, samples: int, key_bias: Tensor | None, codes: Tensor, site: str, rate: float
) -> Tensor:
    """Full attention within samples of one length, dropping `rate` of its weights. `codes` are the queries'.

    The inputs are as those of `ops.attention`, and the result is [queries, heads * size].
    """
    (tokens, heads, size), all_keys = q.shape, k.shape[0]
    fits = k.shape == v.shape == [all_keys, heads, size] and (key_bias is None or key_bias.shape == [all_keys])
    if not fits or tokens % samples or all_keys % samples:
        raise ValueError(f"Queries {q.shape}, keys {k.shape}, values {v.shape} and the key bias do not fit together.")
    _check_codes(codes, tokens)
    queries, keys = tokens // samples, all_keys // samples
    mask = _mask(site, heads * keys, rate)
    if native.handles(q, k, v, key_bias):
        return native.apply(_Attention, q, k, v, key_bias, codes, mask, (samples, queries, keys, heads, size))
    q, k, v = (x.reshape([samples, -1, heads, size]).transpose([0, 2, 1, 3]) for x in (q, k, v))
    scores = precision.widened(paddle.matmul(q * size**-0.5, k, transpose_y=True))
    weights = paddle.nn.functional.softmax(
        scores if key_bias is None else scores + key_bias.reshape([samples, 1, 1, keys])
    )
    products = codes.reshape([samples, 1, queries, 1]) * constant(mask.columns.reshape(heads, 1, keys))
    mixed = paddle.matmul((weights * (products >= mask.limit).astype(weights.dtype)).astype(v.dtype), v) * mask.scale
    return mixed.transpose([0, 2, 1, 3]).reshape([tokens, heads * size])


def _masked(x: Tensor, codes: Tensor, mask: _Mask) -> Tensor:
    y = native.new_buffer(x.shape)
    native.call("keyed_dropout", x, y, codes, *mask, *x.shape)
    return y


class _Dropout(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, mask: _Mask) -> Tensor:
        ctx.save_for_backward(codes)
        ctx.mask = mask
        return _masked(x, codes, mask)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Any:
        (codes,) = ctx.saved_tensor()
        return _masked(d_y, codes, ctx.mask), None


class _Attention(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None, codes: Tensor, mask: _Mask, sizes: tuple
    ) -> Tensor:
        native.note_inputs(ctx, q, k, v, key_bias, codes)
        ctx.save_for_backward(q, k, v, codes, *([] if key_bias is None else [key_bias]))
        ctx.rest, out = (
            (*mask, precision.is_cpu_bfloat16(), *sizes),
            native.new_buffer([q.shape[0], q.shape[1] * q.shape[2]]),
        )
        native.call("dropped_attention_forward", q, k, v, key_bias, out, codes, *ctx.rest)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        q, k, v, codes, *biases = ctx.saved_tensor()
        key_bias = biases[0] if biases else None
        slopes = [native.new_buffer(x.shape) for x in (q, k, v)]
        native.call("dropped_attention_backward", q, k, v, key_bias, d_out, *slopes, codes, *ctx.rest)
        return native.gradients(ctx, *slopes, None, None)
