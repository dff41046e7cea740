"""Hot operations. Each function runs our C++ kernel on a CPU, a fused one on a GPU, or else plain Paddle.

Tokens are laid end to end: activations are [tokens, width] or [tokens, heads, head size], with no batch axis.
"""

from paddle_embodied.ops.activation import activation
from paddle_embodied.ops.attention import attention
from paddle_embodied.ops.cpu.blocks import whole_block, whole_stack
from paddle_embodied.ops.cpu.native import plain_forms
from paddle_embodied.ops.dropout import dropout
from paddle_embodied.ops.feed_forward import feed_forward
from paddle_embodied.ops.linear import Affine, linear
from paddle_embodied.ops.norm import gated_residual, layer_norm, rms_norm
from paddle_embodied.ops.pixels import signed_pixels
from paddle_embodied.ops.projections import projections
from paddle_embodied.ops.rearranging import concatenated, part, permuted, reordered, table_rows
from paddle_embodied.ops.rotary import rotary

__all__ = [
    "Affine",
    "activation",
    "attention",
    "concatenated",
    "dropout",
    "feed_forward",
    "gated_residual",
    "layer_norm",
    "linear",
    "part",
    "permuted",
    "plain_forms",
    "projections",
    "reordered",
    "rms_norm",
    "rotary",
    "signed_pixels",
    "table_rows",
    "whole_block",
    "whole_stack",
]
