"""Follows a batch that we have split through a script's operations, from the loader to the loss."""

import dataclasses
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.core.trees import leaves, map_leaves
from paddle_embodied.distributed.scripts import row_rules
from paddle_embodied.distributed.scripts.parts import (
    Derived,
    Factor,
    Operand,
    Own,
    Part,
    Reduction,
    Rows,
    Total,
    Unknown,
)
from paddle_embodied.distributed.scripts.row_rules import Call
from paddle_embodied.distributed.scripts.shares import Share
from paddle_embodied.distributed.sharding.refusals import is_called_from, is_script, script_line
from paddle_embodied.ops import internals, precision

DRAWS = {"gaussian", "gaussian_inplace", "truncated_gaussian_random", "uniform", "uniform_inplace", "randint"}
DRAWS |= {"bernoulli", "dirichlet", "dropout", "exponential", "gumbel_softmax", "multinomial", "poisson"}
MOST_NUMBERS = 1024  # in a sum or a mean over the batch, since they travel as text
_DEEPEST = 200  # operations on totals. A running total of a script's own would otherwise keep all its history
_SIZES = ("numel", "shape", "shape64", "is_empty")
_DIVISIONS = ("div", "truediv", "divide")
_SCALINGS = ("mul", "rmul", "multiply", "scale", *_DIVISIONS)
_KEEP_A_FACTOR = {*_SCALINGS, *row_rules.RESHAPES, "add", "radd", "sub", "rsub", "subtract", "cast", "where", "clone"}
_KEEP_A_FACTOR |= {"sum", "mean", "getitem_dygraph", "masked_select", "transpose", "unsqueeze", "stack", "concat"}
_COPIES = {"copy": 1, "set_tensor": 1, "assign_out": 0}  # the place of the source. The other operand becomes it
_counting: set[types.CodeType] = set()  # the script's functions that have read a size of this step's batch


def mark(batch: Any, share: Share, reason: str | None) -> None:
    """`reason` says why its tensors may not be rows of the whole batch's."""
    _counting.clear()
    for tensor in leaves(batch, Tensor):
        is_rows = reason is None and tensor.shape[:1] == [share.rows]
        tensor.batch_part = Rows(share, 0, tensor.shape[0]) if is_rows else reason and Unknown(share, reason)


def note_size_read(depth: int) -> None:
    """By the caller at this depth."""
    frame = sys._getframe(depth + 1)
    if is_script(frame):
        _counting.add(frame.f_code)


def run(name: str, function: Callable[..., Any], args: tuple, kwargs: dict, tensors: list[Tensor]) -> Any:
    """Runs an operation of which some operand has a part, and gives its results theirs."""
    call, parts = Call(name, args, kwargs, tensors), [item.batch_part for item in tensors if item.batch_part]
    arguments = map_leaves(_kept, (args, kwargs)) if any(isinstance(part, Total) for part in parts) else None
    returned = function(*args, **kwargs)
    results = results_of(name, args, returned)
    if name in _SIZES:
        note_size_read(4)
    elif name in _COPIES and arguments is None:
        results[0].batch_part = args[_COPIES[name]].batch_part
    elif results:
        call.results = results
        part = _part_after(call, parts, precision.with_present_autocast(function), arguments)
        for index, result in enumerate(results):
            if index == 0 or not isinstance(result, internals.Parameter):
                result.batch_part = dataclasses.replace(part, index=index) if isinstance(part, Derived) else part
    return returned


def results_of(name: str, args: tuple, returned: Any) -> list[Tensor]:
    if name in _COPIES:
        return [args[1 - _COPIES[name]]]
    return [args[0]] if name == "setitem_dygraph" else leaves(returned, Tensor)


def _kept(value: Any) -> Any:
    """An argument as it is now, since the operation or a later one may write into it."""
    if not isinstance(value, Tensor):
        return value
    if isinstance(value.batch_part, Total):
        return Operand(value)
    return value.clone() if value.size <= MOST_NUMBERS else value


def unknown(share: Share, cause: str, line: str | None = None) -> Unknown:
    return Unknown(share, f"{line or script_line()}: {cause}")


def _part_after(call: Call, parts: list[Part], function: Callable[..., Any], arguments: Any) -> Part:
    share, kinds = parts[0].share, {type(part) for part in parts}
    if Unknown in kinds:
        return next(part for part in parts if isinstance(part, Unknown))
    if arguments is not None:
        if Rows in kinds or max(item.size for item in (call.result, *call.tensors)) > MOST_NUMBERS:
            return unknown(share, "A sum or mean over the batch goes back into its samples, so they affect each other.")
        return _derived(call, [part for part in parts if isinstance(part, Total)], function, arguments)
    if (reduction := _reduction(call)) is not None:
        return reduction
    if Rows not in kinds:
        return parts[0]
    if call.name not in row_rules.RULES and call.name not in (*row_rules.RESHAPES, "masked_select"):
        return unknown(share, f"Auto-DP cannot tell whether `{call.name}` keeps the samples apart.")
    part = row_rules.rows_after(call)
    if part is None:
        cause = "or uses values for them that did not come from the loader's tensors or Paddle's random functions"
        name = "Indexing" if call.name.endswith("item_dygraph") else f"`{call.name}`"
        return unknown(share, f"{name} lets the samples of a batch affect each other, {cause}.")
    if not isinstance(part, Rows):
        return part
    found = [_factor(call, share), *(item.factor for item in parts if isinstance(item, Rows))]
    factors = [item for item in found if item and call.name in _KEEP_A_FACTOR]
    factor = max(factors, key=lambda item: item.is_multiple, default=None)
    return part if factor is part.factor else dataclasses.replace(part, factor=factor)


def _reduction(call: Call) -> Part | None:
    """For a sum or a mean over the samples. None for any other operation."""
    if call.name not in ("sum", "mean", "mean_all", "nll_loss") or (part := call.first.batch_part) is None:
        return None
    x, is_mean = call.first, call.name != "sum"
    count: Any = math.prod(call.shape(x)) / max(call.result.size, 1)
    if call.name == "nll_loss":
        if call.args[4] == "none":
            return None
        is_mean, count = call.args[4] == "mean", call.results[1]
    elif isinstance(part, Rows) and part.axis not in call.axes(1):
        return None
    elif isinstance(part, Own):
        if len(call.axes(1)) < call.ndim(x):
            return None
        if not is_mean:
            return unknown(part.share, "This sum may or may not be over the samples of the batch.")
    factor = None if x.stop_gradient else getattr(part, "factor", None)
    if factor and factor.is_multiple:
        return ambiguous(part.share, factor.line)
    if call.result.size > MOST_NUMBERS:
        return unknown(part.share, f"This sum or mean over the batch has more than {MOST_NUMBERS} results.")
    scaled_at = factor.line if factor and not is_mean else None
    own = call.result.clone()
    return Reduction(part.share, script_line(), not is_mean, 0, scaled_at, own, count if is_mean else None)


def _derived(call: Call, totals: list[Total], function: Callable[..., Any], arguments: Any) -> Part:
    share, depth, is_sum = totals[0].share, max(item.depth for item in totals) + 1, any(item.is_sum for item in totals)
    scaled_at = next(filter(None, (item.scaled_at for item in totals)), None)
    if depth > _DEEPEST:
        return unknown(share, f"More than {_DEEPEST} operations follow a sum or mean over the batch.")
    if call.name in _DIVISIONS and getattr(getattr(call.argument(1, "y"), "batch_part", None), "is_sum", False):
        is_sum, scaled_at = False, None
    elif _number(call) is not None and not call.result.stop_gradient and not is_called_from(paddle.amp.grad_scaler):
        if (factor := _factor(call, share)) and factor.is_multiple:
            return ambiguous(share, factor.line)
        scaled_at = scaled_at or (script_line() if is_sum else None)
    again = function if paddle.is_grad_enabled() else paddle.no_grad()(function)
    return Derived(share, script_line(), is_sum, depth, scaled_at, call.name, again, arguments, 0)


def ambiguous(share: Share, line: str) -> Unknown:
    cause = "This factor may be a constant, or come from the number of rows, of which each rank has only its own."
    return unknown(share, cause, line)


def _number(call: Call) -> Any:
    """What the operation multiplies or divides by, if that is one number and does not come from the batch."""
    if call.name not in _SCALINGS or (call.name == "scale" and call.args[1] == -1):
        return None
    operands = call.argument(0, "x", "input"), call.argument(1, "y", "other")
    plain = [item for item in operands if getattr(item, "batch_part", None) is None and getattr(item, "size", 1) == 1]
    return plain[0] if plain else None


def _factor(call: Call, share: Share) -> Factor | None:
    if not _counting or (number := _number(call)) is None or not getattr(number, "stop_gradient", True):
        return None
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code not in _counting:
        frame = frame.f_back
    if frame is None:
        return None
    size, rows = abs(complex(number)), share.rows or 1
    is_multiple = size > 0 and (
        math.isclose(size % rows, 0, abs_tol=1e-6) or math.isclose(size * rows, 1, rel_tol=1e-6)
    )
    return Factor(script_line(), is_multiple)
