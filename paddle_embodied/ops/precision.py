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
# A tensor that never changes may have a dict of this name, in which operations keep what they make of it.
KEPT_CASTS = "kept_casts"
_BY_NAME = {None: None, "bfloat16": paddle.bfloat16, "float16": paddle.float16}
_cpu_bfloat16 = contextvars.ContextVar("cpu_bfloat16", default=False)


def half_type() -> str | None:
    """The type of matrix products under the autocast that is in force, or None if there is none."""
    return internals.autocast_in_force()


def half_dtype() -> Any:
    return _BY_NAME[internals.autocast_in_force()]


def in_float32() -> AbstractContextManager[Any]:
    """In this block autocast is off, so each operation computes in the type that it is given."""
    return internals.AutocastType(None)


@contextlib.contextmanager
def cpu_bfloat16(enabled: bool) -> Iterator[None]:
    """A CPU's autocast: products round their factors to bfloat16, and every tensor stays float32."""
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


def cast(x: Tensor, dtype: Any) -> Tensor:
    """`x.astype`, at a fraction of its cost to the host where x has that type."""
    return x if x.dtype is dtype else x.astype(dtype)


def kept_cast(table: Tensor, dtype: Any, plus_one: bool = False) -> Tensor:
    """The table, or 1 + the table, in that type. A served policy's tables come again in every chunk, and keep it."""
    if table.dtype is dtype and not plus_one:
        return table
    made = vars(table).get(KEPT_CASTS, {})
    if (dtype, plus_one) not in made:
        made[dtype, plus_one] = cast(table + 1 if plus_one else table, dtype)
    return made[dtype, plus_one]


def with_present_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, running under today's autocast whenever it is called. Recomputation calls it again later."""
    dtype, on_cpu = half_type(), is_cpu_bfloat16()

    def call(*args: Any, **kwargs: Any) -> Any:
        with internals.AutocastType(dtype), cpu_bfloat16(on_cpu):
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
        shield(layer)


def shield(layer: nn.Layer) -> None:
    vars(layer)["forward"] = functools.partial(_float32_forward, layer.forward)


def is_shielded(layer: nn.Layer) -> bool:
    """Whether `shield` is all that has changed its `forward`."""
    forward = vars(layer).get("forward")
    is_ours = isinstance(forward, functools.partial) and forward.func is _float32_forward
    return is_ours and getattr(forward.args[0], "__func__", None) is type(layer).forward  # type: ignore[union-attr]


def _float32_forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if is_cpu_bfloat16():
        with cpu_bfloat16(False):
            return forward(*args, **kwargs)
    if not paddle.is_autocast_enabled():
        return forward(*args, **kwargs)
    with in_float32():
        return forward(*map_leaves(widened, args), **map_leaves(widened, kwargs))
