"""Runs a layer's method by its plan where that is possible, and one operation at a time where it is not."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import paddle
from paddle import Tensor, nn

from paddle_embodied.ops import precision, self_check
from paddle_embodied.ops.compiling import is_compiling
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.cpu.blocks.descriptions import LayerKind, description_of
from paddle_embodied.ops.cpu.blocks.plan import Plan
from paddle_embodied.ops.cpu.blocks.signatures import Rebuilder, Untraceable

MAX_PLANS = 64  # they hold no tensors of a batch or a model. The one that was used longest ago makes room
Method = TypeVar("Method", bound=Callable[..., Any])
_separate = contextvars.ContextVar("separate", default=False)


@contextlib.contextmanager
def separate_operations() -> Iterator[None]:
    """Inside this block every layer runs its Python code, so that a debugger or a counter sees each operation."""
    token = _separate.set(True)
    try:
        yield
    finally:
        _separate.reset(token)


def whole_block(unless: Callable[[Any], bool] = lambda layer: False) -> Callable[[Method], Method]:
    """For a method `(layer, x, ...)` that uses only our operations and `Placeholder`'s.

    `unless(layer)` says when it would use one of Paddle's.
    """
    return functools.partial(_joined, unless=unless, takes_gradients=True)


def whole_stack(method: Method) -> Method:
    """As `whole_block`, for a run of blocks, and only where no gradient is needed.

    In training each block stays an operation of its own, so that its gradients are reduced and freed early.
    """
    return _joined(method, lambda layer: False, takes_gradients=False)


def _joined(method: Method, unless: Callable[[Any], bool], takes_gradients: bool) -> Method:
    @functools.wraps(method)
    def run(layer: nn.Layer, x: Any, *args: Any, **kwargs: Any) -> Any:
        if unless(layer):
            if native.is_tracing():
                raise Untraceable
        elif _can_join(x, takes_gradients):
            with contextlib.suppress(Untraceable):
                return _run_whole(method, layer, ((x, *args), tuple(kwargs.items())), takes_gradients)
        return method(layer, x, *args, **kwargs)

    return cast(Method, run)


def _can_join(x: Any, takes_gradients: bool) -> bool:
    """A placeholder means that this block is part of a stack. A dry run counts each operation's memory."""
    if not isinstance(x, Tensor) or self_check.is_on_accelerator(x) or not (takes_gradients or x.stop_gradient):
        return False
    return native.handles(x) and not (_separate.get() or native.is_skipping() or is_compiling())


@functools.lru_cache(MAX_PLANS)
def _plan(
    method: Callable[..., Any], layer: LayerKind, arguments: tuple, in_bfloat16: bool, records: bool
) -> Plan | None:
    """The last two tell apart traces that differ by the state in which they are made."""
    try:
        return Plan(method, layer.signature, arguments)
    except (Untraceable, AttributeError, TypeError, ValueError):
        return None  # Paddle refused a placeholder, or an input is wrong. The block's own run then says how


def _run_whole(method: Callable[..., Any], layer: nn.Layer, arguments: tuple, takes_gradients: bool) -> Any:
    description, records = description_of(layer), paddle.is_grad_enabled()
    describer = description.describer.continued()
    signature, offered = (description.kind, describer.value(arguments)), describer.tensors
    if records and not takes_gradients and not all(tensor.stop_gradient for tensor in offered):
        raise Untraceable
    if (plan := _plan(method, *signature, precision.is_cpu_bfloat16(), records)) is None:
        raise Untraceable
    inputs = [offered[index] for index in plan.used]
    results = iter(_Block.apply(plan, *inputs) if plan.has_gradients else plan.forward(inputs)[0])
    return Rebuilder(lambda *_: next(results)).value(plan.result_signature)


class _Block(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, tensors = plan.forward(inputs)
        # A result that saved itself would never be freed.
        tensors[len(inputs) : len(inputs) + len(results)] = [result.detach() for result in results]
        ctx.save_for_backward(*[tensors[index] for index in plan.saved])
        ctx.plan, ctx.seeds, ctx.owners = plan, tensors[-1], list(map(native.buffer_owner, inputs))
        ctx.set_materialize_grads(False)
        constant = [result for result, traced in zip(results, plan.results, strict=True) if traced.stop_gradient]
        if constant:
            ctx.mark_non_differentiable(*constant)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> Any:
        plan, ctx.plan = ctx.plan, None
        if plan is None:
            raise RuntimeError("A block's backward pass overwrites its activations. Run the forward pass again.")
        return tuple(plan.backward(ctx.saved_tensor(), ctx.seeds, d_results, ctx.owners))
