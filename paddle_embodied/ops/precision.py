"""Which parts of a pass compute in bfloat16. A device's `autocast` turns it on, and these functions refine it."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_embodied.core import paths
from paddle_embodied.core.trees import map_leaves
from paddle_embodied.ops import internals

HALF_TYPES = (paddle.bfloat16, paddle.float16)
# The backward pass of each adds up the gradients of a repeated row, one at a time and in the tensor's own type.
# In bfloat16, 3,000 such terms are off by 6% or more. So autocast runs them in float32, as it does Paddle's own sums.
SUMMING_OPERATIONS = ("gather", "gather_nd", "index_select", "take_along_axis", "repeat_interleave")
# A parameter may have a function of this name, which gives its values in half precision without a cast.
NARROW_COPY = "narrow_copy"
_cpu_bfloat16 = contextvars.ContextVar("cpu_bfloat16", default=False)


def half_type() -> str | None:
    """The type of matrix products under the autocast that is in force, or None if there is none."""
    return paddle.get_autocast_dtype() if paddle.is_autocast_enabled() else None


def in_float32() -> AbstractContextManager[Any]:
    """In this block autocast is off, so each operation computes in the type that it is given."""
    return internals.autocast_type(None) if paddle.is_autocast_enabled() else contextlib.nullcontext()


@contextlib.contextmanager
def cpu_bfloat16(enabled: bool) -> Iterator[None]:
    """A CPU's autocast: linear layers round their factors to bfloat16, and every tensor stays float32."""
    token = _cpu_bfloat16.set(enabled)
    try:
        yield
    finally:
        _cpu_bfloat16.reset(token)


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Neither an accelerator's nor a CPU's, whichever is in force outside."""
    with in_float32(), cpu_bfloat16(False):
        yield


def is_cpu_bfloat16() -> bool:
    return _cpu_bfloat16.get()


def narrowed(parameter: Tensor, dtype: str) -> Tensor:
    """Outside autograd."""
    has_copy = dtype == "bfloat16" and hasattr(parameter, NARROW_COPY)
    return getattr(parameter, NARROW_COPY)() if has_copy else parameter.astype(dtype)


def with_present_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, running under today's autocast whenever it is called. Recomputation calls it again later."""
    dtype, on_cpu = half_type(), is_cpu_bfloat16()

    def call(*args: Any, **kwargs: Any) -> Any:
        with internals.autocast_type(dtype), cpu_bfloat16(on_cpu):
            return function(*args, **kwargs)

    return call if dtype or on_cpu else function


def widened(value: Any) -> Any:
    """A half-precision tensor as float32, and anything else as it is."""
    return value.astype("float32") if isinstance(value, Tensor) and value.dtype in HALF_TYPES else value


def float32_layers(model: nn.Layer, patterns: Iterable[str]) -> list[nn.Layer]:
    """The layers that the patterns name, and all inside them, since a model may call those directly."""
    patterns = list(patterns)
    return [layer for name, layer in model.named_sublayers() if any(paths.is_under(name, path) for path in patterns)]


def keep_in_float32(model: nn.Layer, patterns: Iterable[str]) -> None:
    """Makes these layers compute in float32 under autocast too."""
    for layer in float32_layers(model, patterns):
        layer.forward = functools.partial(_float32_forward, layer.forward)


def _float32_forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if is_cpu_bfloat16():
        with cpu_bfloat16(False):
            return forward(*args, **kwargs)
    if not paddle.is_autocast_enabled():
        return forward(*args, **kwargs)
    with in_float32():
        return forward(*map_leaves(widened, args), **map_leaves(widened, kwargs))
