"""Attention over ranges: keys that a query does not see cost nothing."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.core.ranges import Ranges
from paddle_embodied.ops import precision, self_check
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.exporting import exportable
from paddle_embodied.ops.gpu.attention import WIDEST_HEAD, FlashChecks, MaskedRanges, flash_attention
from paddle_embodied.ops.plain_attention import plain_attention
from paddle_embodied.ops.self_check import TOKENS, SelfCheck


@exportable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ranges: Ranges,
    scale: float | None = None,
    key_bias: Tensor | None = None,
    shape: Sequence[int] | None = None,
) -> Tensor:
    """q is [queries, heads, size]; k and v are [keys, key heads, size], shared by equal runs of query heads.

    `key_bias` [keys] is a constant added to each key's scores: log(n) makes one key count as n equal ones.
    The result has the shape of q, or `shape`, such as [queries, heads * size].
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
    shape = [queries, heads, size] if shape is None else shape
    if math.prod(shape) != queries * heads * size:
        raise ValueError(f"The result of queries {q.shape} cannot have the shape {shape}.")
    is_on_accelerator = self_check.is_on_accelerator(q)
    if not is_on_accelerator and native.handles(q, k, v, key_bias):
        return native.apply(_Attention, q, k, v, key_bias, ranges, scale, shape)
    dtype = precision.half_dtype() or v.dtype
    with precision.in_float32():
        q, k, v = (precision.cast(x, dtype) for x in (q, k, v))
        mixed = flash_attention(q, k, v, ranges, scale, key_bias, FLASH_CHECKS) if is_on_accelerator else None
        if mixed is None and isinstance(ranges, MaskedRanges):
            raise RuntimeError("this attention cannot take its mask as an input")
        return (plain_attention(q * scale, k, v, key_bias, ranges) if mixed is None else mixed).reshape(shape)


@exportable
@functools.lru_cache(64)
def for_each_sample(ranges: Ranges, samples: int) -> Ranges:
    """One sample's ranges, which cover all its queries and keys, for so many samples laid end to end."""
    starts = [(sample * ranges.queries, sample * ranges.keys) for sample in range(samples)]
    return Ranges(
        (q + span.q_start, q + span.q_end, k + span.k_start, k + span.k_end, span.causal)
        for q, k in starts
        for span in ranges.spans
    )


def _check(name: str, head_size: int, *layouts: Ranges) -> SelfCheck:
    def exercise(x: Tensor, y: Tensor) -> list[Tensor]:
        q = x[:, : 2 * head_size].reshape([-1, 2, head_size])
        k, v = y[:, None, :head_size], y[:, None, -head_size:]
        outputs = []
        for ranges in layouts:
            # A bias takes two more channels, for which the widest heads have no room.
            bias = y[: ranges.keys, 0].detach().astype("float32") if head_size < WIDEST_HEAD else None
            outputs.append(attention(q, k[: ranges.keys], v[: ranges.keys], ranges, key_bias=bias))
        return outputs

    return SelfCheck(name, exercise)


_CAUSAL_BLOCKS = Ranges.blocks([170, TOKENS - 170], causal=True)
_SHARED_KEYS = Ranges([(0, 170, 0, 200, True), (170, TOKENS, 20, 290)])
_SCATTERED_KEYS = Ranges([(0, 30, 0, 90), (30, 170, 90, 290), (170, TOKENS, 0, 140)])
CPU_ATTENTION_CHECK = _check("attention", 36, _CAUSAL_BLOCKS, _SHARED_KEYS)
FLASH_CHECKS = FlashChecks(
    unpadded=_check("flash attention", 36, _CAUSAL_BLOCKS, _SCATTERED_KEYS),
    wide_unpadded=_check("flash attention for wide heads", WIDEST_HEAD, _CAUSAL_BLOCKS, _SCATTERED_KEYS),
    masked=_check("FlashMask", 36, _SHARED_KEYS),
    wide_masked=_check("FlashMask for wide heads", WIDEST_HEAD, _SHARED_KEYS),
)


def takes_masks(x: Tensor) -> bool:
    """Whether attention beside `x` can take `MaskedRanges`."""
    is_half = (precision.half_dtype() or x.dtype) in self_check.HALF_TYPES
    return is_half and FLASH_CHECKS.masked.allows(x) and FLASH_CHECKS.wide_masked.allows(x)


class _Attention(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, ranges: Ranges, scale: float, shape: list[int]
    ) -> Tensor:
        native.note_inputs(ctx, q, k, v, bias)
        segments, runs, _ = ranges.tables
        (queries, heads, _), (keys, *key_heads) = q.shape, k.shape
        out, log_sums = native.new_buffer(shape), native.buffer_for_backward(ctx, [queries, heads])
        ctx.bias, ctx.tables = bias, ranges.tables
        ctx.sizes = (queries, keys, heads, *key_heads, scale, precision.is_cpu_bfloat16())
        native.call("attention_forward", q, k, v, bias, out, log_sums, segments, runs, len(segments), *ctx.sizes)
        ctx.save_for_backward(q, k, v, out.detach(), log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        q, k, v, out, log_sums = ctx.saved_tensor()
        buffers = [native.new_buffer(item.shape) for item in (q, k, v)]
        sizes = (len(ctx.tables.groups), *ctx.sizes)
        native.call("attention_backward", q, k, v, ctx.bias, out, log_sums, d_out, *buffers, *ctx.tables, *sizes)
        return native.gradients(ctx, *buffers, None)
