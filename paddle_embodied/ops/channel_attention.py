"""Attention among channels, as in DaViT."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.ops.cpu import native


def channel_attention(q: Tensor, k: Tensor, v: Tensor, groups: int) -> Tensor:
    """All are [images, tokens, width]. The channels of a group attend to one another, over the tokens of one image."""
    images, tokens, width = q.shape
    if not q.shape == k.shape == v.shape or width % groups:
        raise ValueError(f"Queries {q.shape}, keys {k.shape} and values {v.shape} do not make {groups} groups.")
    if native.handles(q, k, v):
        return native.apply(_ChannelAttention, q, k, v, (images, tokens, groups, width // groups))
    q, k, v = (x.reshape([images, tokens, groups, -1]).transpose([0, 2, 1, 3]) for x in (q, k, v))
    weights = paddle.nn.functional.softmax(paddle.matmul(q, k, transpose_x=True) * tokens**-0.5)
    return paddle.matmul(v, weights, transpose_y=True).transpose([0, 2, 1, 3]).reshape([images, tokens, width])


class _ChannelAttention(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sizes: tuple[int, int, int, int]) -> Tensor:
        images, _, groups, size = ctx.sizes = sizes
        native.note_inputs(ctx, q, k, v)
        out, weights = native.new_buffer(q.shape), native.new_buffer([images, groups, size, size])
        native.call("channel_attention_forward", q, k, v, out, weights, *sizes)
        ctx.save_for_backward(q, k, v, weights)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        buffers = [native.new_buffer(d_out.shape) for _ in range(3)]
        native.call("channel_attention_backward", *ctx.saved_tensor(), d_out, *buffers, *ctx.sizes)
        return native.gradients(ctx, *buffers)
