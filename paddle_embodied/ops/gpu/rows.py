"""Fused norms and rotary positions."""

import paddle
from paddle import Tensor
from paddle.incubate.nn import functional as incubating
from paddle.nn import functional


def norm(x: Tensor, gain: Tensor | None, centred: bool, epsilon: float) -> Tensor:
    """In float32, over the last axis. `gain` is [width]."""
    width = x.shape[-1]
    rows = x.astype("float32").reshape([-1, width])
    gain = paddle.ones([width], "float32") if gain is None else gain.astype("float32")
    if centred:
        return functional.layer_norm(rows, [width], gain, None, epsilon).reshape(x.shape)
    result = functional.rms_norm(rows, [width], gain, epsilon)
    return (result if isinstance(result, Tensor) else result[0]).reshape(x.shape)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The kernel wants an angle for every channel, in the type of x. Paddle's "NeoX style" pairs neighbours."""
    cos, sin = (paddle.stack([table] * 2, axis=2 if interleaved else 1).flatten(1) for table in (cos, sin))
    tables = {"cos": cos.astype(x.dtype)[None, :, None], "sin": sin.astype(x.dtype)[None, :, None]}
    turned = incubating.fused_rotary_position_embedding(x.unsqueeze(0), **tables, use_neox_rotary_style=interleaved)
    return turned[0].squeeze(0)
