"""Small runs of each fast path against its plain form, forward and backward."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied import ops
from paddle_embodied.core.errors import one_line
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.ops import internals, optimizer
from paddle_embodied.ops.gpu import trust
from paddle_embodied.ops.gpu.attention import WIDEST_HEAD

# Given two [_TOKENS, _WIDTH] tensors, it returns some results.
Trial = Callable[[Tensor, Tensor], list[Tensor]]

_TOKENS, _WIDTH, _SPLIT = 320, 2 * WIDEST_HEAD, 170
_BLOCKS = Ranges.blocks([_SPLIT, _TOKENS - _SPLIT], causal=True)
_SHARED_KEYS = Ranges([(0, _SPLIT, 0, 200, True), (_SPLIT, _TOKENS, 20, 290)])
_SCATTERED = Ranges([(0, 30, 0, 90), (30, _SPLIT, 90, 290), (_SPLIT, _TOKENS, 0, 140)])
_FULL_TOLERANCE, _HALF_TOLERANCE = 1e-3, 4e-2


def _attend(size: int, *layouts: Ranges) -> Trial:
    def trial(x: Tensor, y: Tensor) -> list[Tensor]:
        q, k, v = x[:, : 2 * size].reshape([-1, 2, size]), y[:, None, :size], y[:, None, -size:]
        bias = y[:, 0].detach().astype("float32") if size < WIDEST_HEAD else None
        return [
            ops.attention(q, k[: r.keys], v[: r.keys], r, key_bias=None if bias is None else bias[: r.keys])
            for r in layouts
        ]

    return trial


def _norm(norm: Callable[..., Tensor]) -> Trial:
    return lambda x, y: [norm(x + 1), norm(x, y[0], y[1], plus_one=True)]


def _rotary(x: Tensor, y: Tensor) -> list[Tensor]:
    angles, heads = y[:, :32].detach().astype("float32"), (x * y).reshape([_TOKENS, -1, 64])
    return [ops.rotary(heads, angles.cos(), angles.sin(), interleaved) for interleaved in (False, True)]


def _adamw(x: Tensor, y: Tensor) -> list[Tensor]:
    """On windows of larger buffers, which must change in place and nowhere else."""
    weight, gradient = (internals.local(item).detach().flatten() for item in (x, y))
    buffers = [weight.clone(), gradient, paddle.zeros_like(weight), paddle.zeros_like(weight)]
    settings = {"rate": 0.3, "beta1": 0.8, "beta2": 0.9, "epsilon": 0.1, "decay": 0.2, "l2": 0.1, "gradient_scale": 0.5}
    for step in (1, 2):
        optimizer.adam(*(internals.window(buffer, 16, 1001) for buffer in buffers), step=step, **settings)
    return buffers


CPU_TRIALS: dict[str, Trial] = {
    "linear": lambda x, y: [ops.linear(x[:, :_TOKENS], y, y[0])],
    "attention": _attend(36, _BLOCKS, _SHARED_KEYS),
    "RMS norm": _norm(ops.rms_norm),
    "layer norm": _norm(ops.layer_norm),
    "gated residual": lambda x, y: [ops.gated_residual(x, y, y[0])],
    "gated activation": lambda x, y: [ops.activation(x, "silu", y)],
    "rotary": _rotary,
    "AdamW": _adamw,
}
GPU_TRIALS: dict[str, Trial] = {
    **{name: CPU_TRIALS[name] for name in ("RMS norm", "layer norm", "gated activation", "rotary", "AdamW")},
    "flash attention": _attend(36, _BLOCKS, _SCATTERED),
    "flash attention for wide heads": _attend(WIDEST_HEAD, _BLOCKS, _SCATTERED),
    "FlashMask": _attend(36, _SHARED_KEYS),
    "FlashMask for wide heads": _attend(WIDEST_HEAD, _SHARED_KEYS),
}


def _results(trial: Trial, dtype: Any, mesh: Any) -> list[np.ndarray]:
    inputs = [paddle.to_tensor(x) for x in np.random.default_rng(0).standard_normal((2, _TOKENS, _WIDTH), np.float32)]
    if mesh is not None:
        inputs = [internals.from_local(x, mesh, [paddle.distributed.Replicate()] * mesh.ndim) for x in inputs]
    for item in inputs:
        item.stop_gradient = False
    with paddle.enable_grad(), paddle.amp.auto_cast(False):
        outputs = [output.astype("float32") for output in trial(*(item.astype(dtype) for item in inputs))]
        if not outputs[0].stop_gradient:
            loss = paddle.add_n([output.sin().sum() for output in outputs])
            outputs += paddle.grad(loss, inputs)
    return [internals.local(output).numpy() for output in outputs]


def fault_of(trial: Trial, dtype: Any = paddle.float32, mesh: Any = None) -> str:
    """Empty if the fast form agrees with the plain one."""
    try:
        with ops.plain_forms():
            wanted = _results(trial, paddle.float32, None)
        with ops.plain_forms(False):
            found = _results(trial, dtype, mesh)
        error = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, wanted, strict=True)])
    except Exception as failure:  # a missing kernel raises one of several kinds
        return f"{type(failure).__name__}: {one_line(failure)}"
    return "" if error < (_FULL_TOLERANCE if dtype == paddle.float32 else _HALF_TOLERANCE) else f"off by {error:.1e}"


@contextlib.contextmanager
def _only(path: str) -> Iterator[list[str]]:
    token = trust.on_trial.set(uses := [path])
    try:
        yield uses
    finally:
        trust.on_trial.reset(token)


def try_gpu_paths(mesh: tuple | None = None) -> dict[str, str]:
    """Each path's fault. `mesh` is a shape, ranks and axis names."""
    on_mesh = mesh and paddle.distributed.ProcessMesh(np.reshape(mesh[1], mesh[0]).tolist(), list(mesh[2]))
    faults = {}
    for path, trial in GPU_TRIALS.items():
        attempt = functools.partial(fault_of, trial, paddle.float32 if path == "AdamW" else trust.HALF_TYPES[0])
        with _only(path) as uses:
            faults[path] = attempt(on_mesh) or ("" if uses[1:] else "its trial did not reach it")
    return faults
