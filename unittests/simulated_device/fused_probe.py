"""Run on the device by test_fused_kernels.py. It calls the fused operations, and returns what it saw."""

import numpy as np
import paddle
from paddle.incubate.nn.functional import fused_rotary_position_embedding
from paddle.nn import functional
from paddle.nn.functional.flash_attention import flash_attn_unpadded

from unittests.launching import report_cases
from unittests.named_values import normal
from unittests.simulated_device import counters


def indices(values, dtype="int32"):
    return paddle.to_tensor(np.array(values), dtype)


def unpadded(q, k, v, rows=(0, 2, 6), columns=(0, 2, 6), longest=4, causal=False, index_type="int32"):
    edges = indices(rows, index_type), indices(columns, index_type)
    return flash_attn_unpadded(q, k, v, *edges, longest, longest, 0.3, causal=causal)[0]


def masked(q, k, v, bounds, causal=False):
    """Paddle's public function reads two flags that only CUDA builds have, and then makes this call."""
    return paddle._C_ops.flashmask_attention(q, k, v, bounds, None, 0.0, causal, False, False, "")[0]


def rms_norm(x, gain):
    return functional.rms_norm(x, x.shape[-1:], gain, 1e-3)[0]


def rotary(x, sin, cos, neighbours=True):
    return fused_rotary_position_embedding(x, sin=sin, cos=cos, use_neox_rotary_style=neighbours)[0]


def plain_attention(q, k, v, sees, scale):
    """`sees` is [..., queries, keys]."""
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], x.ndim - 2) for x in (k, v))
    scores = paddle.einsum("...qhc,...khc->...hqk", q, k) * scale
    weights = functional.softmax(scores + paddle.to_tensor(np.where(sees, 0, -np.inf), "float32"))
    return paddle.einsum("...hqk,...khc->...qhc", weights, v)


def plain_rotary(x, sin, cos, neighbours):
    if neighbours:
        return x * cos + paddle.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin
    first, second = paddle.split(x, 2, -1)
    return x * cos + paddle.concat([-second, first], -1) * sin


def _results(function, arrays, dtype):
    inputs = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
    output = function(*(x.astype(dtype) for x in inputs)).astype("float32")
    (output * paddle.to_tensor(normal("upstream", *output.shape))).sum().backward()
    return [output.numpy(), *(x.grad.numpy() for x in inputs)]


def error(fused, plain, dtype, *arrays):
    """The largest relative error among the result and the gradients."""
    pairs = zip(_results(fused, arrays, dtype), _results(plain, arrays, "float32"), strict=True)
    return float(np.max([np.linalg.norm(found - wanted) / np.linalg.norm(wanted) for found, wanted in pairs]))


def _unpadded_error(columns, causal):
    sees = np.zeros((6, 6), bool)
    sees[:2, : columns[1]] = sees[2:, columns[1] :] = True
    return error(
        lambda *qkv: unpadded(*qkv, columns=columns, causal=causal),
        lambda *qkv: plain_attention(*qkv, np.tril(sees) if causal else sees, 0.3),
        "float16",
        normal("q", 6, 4, 8),
        *normal("kv", 2, 6, 2, 8),
    )


def _masked_error(bounds, causal, *picture):
    """`bounds` has a list for each of the 4 keys. `picture` has a row for each query, with 1 where it sees a key."""
    sees = np.array([[mark == "1" for mark in row] for row in picture])
    return error(
        lambda *qkv: masked(*qkv, indices([[bounds]] * 2), causal),
        lambda *qkv: plain_attention(*qkv, sees, 8**-0.5),
        "float16",
        normal("q", 2, 4, 4, 8),
        *normal("kv", 2, 2, 4, 2, 8),
    )


def _rotary_error(neighbours):
    tables = [paddle.to_tensor(table) for table in normal("tables", 2, 1, 5, 1, 6)]
    fused, plain = (lambda x: rotary(x, *tables, neighbours)), (lambda x: plain_rotary(x, *tables, neighbours))
    return error(fused, plain, "float32", normal("x", 2, 5, 3, 6))


def attention_errors():
    four_bounds = [[1, 2, 0, 0], [2, 4, 0, 0], [4, 4, 0, 1], [4, 4, 1, 3]]
    return {
        "unpadded": _unpadded_error((0, 4, 6), False),
        "unpadded, causal": _unpadded_error((0, 2, 6), True),
        "one bound, causal": _masked_error([[2], [2], [4], [4]], True, "1000", "1100", "0010", "0011"),
        "two bounds, causal": _masked_error([[1, 3], [3, 4], [4, 4], [4, 4]], True, "1000", "0100", "0110", "1011"),
        "two bounds": _masked_error([[2, 0], [3, 0], [4, 1], [4, 2]], False, "1100", "1110", "0111", "0011"),
        "four bounds": _masked_error(four_bounds, False, "1101", "0110", "1010", "1011"),
    }


def row_errors():
    def plain_norm(x, gain):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-3) * gain

    return {
        "RMS norm": error(rms_norm, plain_norm, "float32", normal("x", 2, 3, 7), normal("gain", 7)),
        "rotary, neighbours": _rotary_error(True),
        "rotary, halves": _rotary_error(False),
    }


def _message_of(call):
    try:
        call()
    except (ValueError, RuntimeError, NotImplementedError) as refusal:
        return str(refusal)
    return "It ran."


def refusals():
    def half(*shape):
        return paddle.ones(shape, "bfloat16")

    x, full, batch, table = half(6, 2, 8), paddle.ones([6, 2, 8]), half(1, 6, 2, 8), half(1, 6, 1, 8)
    shifted = half(97)._slice(1, 97).reshape([6, 2, 8])
    bounds = indices([[[[6, 0]] * 6]])
    calls = {
        "nothing wrong": lambda: [unpadded(x, x, x), masked(batch, batch, batch, bounds), rotary(batch, table, table)],
        "attention in float32": lambda: unpadded(full, full, full),
        "keys of another type": lambda: unpadded(x, x.astype("float16"), x),
        "a batch axis": lambda: unpadded(batch, batch, batch),
        "a head of 12": lambda: unpadded(*[half(6, 2, 12)] * 3),
        "a head of 264": lambda: unpadded(*[half(6, 2, 264)] * 3),
        "3 heads for 2": lambda: unpadded(half(6, 3, 8), x, x),
        "a misaligned view": lambda: unpadded(shifted, x, x),
        "int64 edges": lambda: unpadded(x, x, x, index_type="int64"),
        "edges that end early": lambda: unpadded(x, x, x, rows=(0, 2, 5)),
        "a short max_seqlen": lambda: unpadded(x, x, x, longest=3),
        "an oblong causal block": lambda: unpadded(x, x, x, columns=(0, 3, 6), causal=True),
        "FlashMask in float32": lambda: masked(*[full.unsqueeze(0)] * 3, bounds),
        "a transposed mask": lambda: masked(batch, batch, batch, bounds.transpose([0, 1, 3, 2])),
        "a bound past the queries": lambda: masked(batch, batch, batch, bounds + 1),
        "a gain of another type": lambda: rms_norm(x, paddle.ones([8])),
        "tables of another type": lambda: rotary(batch, table.astype("float32"), table.astype("float32")),
        "tables of half a head": lambda: rotary(batch, half(1, 6, 1, 4), half(1, 6, 1, 4)),
    }
    return {name: _message_of(call) for name, call in calls.items()}


def downloads():
    """In a forward and a backward pass through all four."""
    x = paddle.ones([1, 6, 2, 8], "bfloat16")
    x.stop_gradient = False
    table = paddle.ones([1, 6, 1, 8], "bfloat16")
    before = counters()
    y = rms_norm(rotary(x, table, table), paddle.ones([8], "bfloat16"))
    y = masked(y, y, y, indices([[[[6, 0]] * 6]])).squeeze(0)
    unpadded(y, y, y).astype("float32").sum().backward()
    return counters().since(before).downloads


def self_checks():
    """The fault of each of the package's checks."""
    from paddle_embodied.ops import checklist, devices

    devices.select("sim")
    return {check.name: check.fault_of_fused() for check in checklist.FUSED_CHECKS}


if __name__ == "__main__":
    report_cases({case.__name__: case for case in [attention_errors, row_errors, refusals, downloads, self_checks]})
