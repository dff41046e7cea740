"""`doctor`: tries each fast path against its plain form, and each collective, on this machine."""

import importlib.metadata
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_embodied import __version__, ops
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.distributed.world import World, world
from paddle_embodied.ops import native

_PACKAGES = ("numpy", "av", "pyarrow", "safetensors", "tokenizers", "opencv-python-headless", "websockets")
_TOKENS, _WIDTH = 96, 32


class Finding(NamedTuple):
    name: str
    text: str
    is_fine: bool = True


def _operations() -> dict[str, Callable[..., Any]]:
    """Each takes two [tokens, width] tensors."""
    ranges, heads = Ranges([(0, 40, 0, 40, True), (40, _TOKENS, 20, _TOKENS)]), [_TOKENS, 2, _WIDTH // 2]
    angles = paddle.linspace(0, 9, _TOKENS * _WIDTH // 4).reshape([_TOKENS, -1])
    return {
        "linear": lambda x, y: ops.linear(x, y[:_WIDTH], y[0]),
        "attention": lambda x, y: ops.attention(x.reshape(heads), y.reshape(heads), (x * y).reshape(heads), ranges),
        "rms norm": lambda x, y: ops.rms_norm(x, y[0]),
        "layer norm": lambda x, y: ops.layer_norm(x, y[0], y[1]),
        "gated residual": lambda x, y: ops.gated_residual(x, y, y[0]),
        "activation": lambda x, y: ops.activation(x, "gelu_tanh", y),
        "rotary": lambda x, y: ops.rotary((x * y).reshape(heads), angles.cos(), angles.sin()),
    }


def _against_plain_form(operation: Callable[..., Any]) -> float:
    results = []
    for plain in (False, True):
        values = np.random.default_rng(0).standard_normal((2, _TOKENS, _WIDTH), np.float32)
        inputs = [paddle.to_tensor(item, stop_gradient=False) for item in values]
        with ops.plain_forms(plain):
            output = operation(*inputs)
        output.sin().sum().backward()
        results.append([item.numpy() for item in (output, *(item.grad for item in inputs))])
    return max(float(np.abs(a - b).max() / np.abs(b).max()) for a, b in zip(*results, strict=True))


def _collective_error(ranks: World, kind: str) -> float:
    team, count = ranks.everyone, ranks.size
    flat = paddle.full([4 * count], ranks.rank + 1.0)
    ranks.meet(kind)
    result = getattr(team, kind)(flat)
    wanted = {"broadcast": 1, "all_gather": np.arange(1, count + 1).repeat(4)}.get(kind, count * (count + 1) / 2)
    return max(ranks.meet(kind, float(np.abs((flat if result is None else result).numpy() - wanted).max())))


def _tried(name: str, error_of: Callable[..., float], *arguments: Any) -> Finding:
    try:
        error = error_of(*arguments)
    except Exception as failure:  # any failure is a finding
        return Finding(name, f"FAILED: {type(failure).__name__}: {str(failure)[:200]}", False)
    return Finding(name, f"{'ok' if error < 1e-3 else 'WRONG'}, off by {error:.1e}", error < 1e-3)


def _matrix_rate() -> float:
    matrix, seconds = paddle.ones([1024, 1024]), []
    for _ in range(4):
        started = time.perf_counter()
        float(ops.linear(matrix, matrix)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * 1024**3 / min(seconds) / 1e9


def diagnose() -> Iterator[Finding]:
    """Call it on every rank."""
    ranks, library = world(), native.library()
    yield Finding("paddle-embodied", __version__)
    yield Finding("system", f"Python {platform.python_version()}, {platform.platform()}")
    yield Finding("paddle", f"{paddle.__version__} on {paddle.get_device()}")
    versions = {item.name: item.version for item in importlib.metadata.distributions()}
    yield Finding("packages", ", ".join(f"{name} {versions.get(name, 'absent')}" for name in _PACKAGES))
    yield Finding("C++ kernels", Path(library._name).name.partition("-")[0] if library else "none: plain Paddle runs")
    yield Finding("matrix rate", f"{_matrix_rate():.0f} GFLOP/s on each rank")
    for name, operation in _operations().items():
        yield _tried(name, _against_plain_form, operation)
    for kind in ("broadcast", "all_reduce", "all_gather", "reduce_scatter") if ranks.size > 1 else ():
        yield _tried(f"{kind}, {ranks.size} ranks", _collective_error, ranks, kind)
