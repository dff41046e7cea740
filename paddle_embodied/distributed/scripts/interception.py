"""One wrapper around every operation of Paddle's, and around every call of a layer.

It takes the Replicate label off the operands, gathers a sharded weight that is used outside its layer, and follows
the samples of a batch whose loss is examined. It is installed when a script first needs one of these.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_embodied.core.trees import leaves
from paddle_embodied.distributed.scripts import tracking
from paddle_embodied.distributed.scripts.parts import Own, Total, Unknown
from paddle_embodied.distributed.scripts.state import Function, script
from paddle_embodied.distributed.sharding import labels
from paddle_embodied.distributed.sharding.parameters import GatheredParameter
from paddle_embodied.ops import internals


class _Thread(threading.local):
    depth = 0  # of calls that were given dense tensors. What they compute gets no label
    is_tracking = True


_thread = _Thread()
_parameters: weakref.WeakKeyDictionary[nn.Layer, list[Tensor]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    before, _thread.is_tracking = _thread.is_tracking, False
    try:
        yield
    finally:
        _thread.is_tracking = before


def call_on_dense(
    function: Function, args: tuple, kwargs: dict, given: list[Tensor], held: Iterable[Tensor] = ()
) -> Any:
    """`given` are the arguments' tensors, and `held` others that it uses. Results are of the kind that was given."""
    labelled = (item for item in given if item.replicate_label and not isinstance(item, internals.Parameter))
    label = None if _thread.depth else next((item.replicate_label for item in labelled), None)
    with labels.dense([*given, *held]):
        _thread.depth += 1
        try:
            result = function(*args, **kwargs)
        finally:
            _thread.depth -= 1
    for tensor in leaves(result, Tensor) if label else ():
        if internals.has_memory(tensor) and not tensor.persistable and not any(tensor is item for item in given):
            labels.put_on(tensor, label.mesh)  # type: ignore[union-attr]
    return result


def on_local_tensors(function: Function) -> Function:
    """Runs `function` on this rank's dense tensors, as a layer is run. For code that reads their memory itself."""
    return functools.wraps(function)(functools.partial(with_dense_arguments, function))


def with_dense_arguments(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    tensors = leaves((args, kwargs), Tensor)
    _gather(tensors)
    return call_on_dense(original, args, kwargs, tensors)


def with_dense_parameters(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return call_on_dense(original, args, kwargs, leaves((args, kwargs), Tensor), list(script().labelled.values()))


def call_layer(original: Function, layer: nn.Layer, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.depth or not paddle.in_dynamic_mode():
        return original(layer, *args, **kwargs)
    given = leaves((args, kwargs), Tensor)
    script().shares.note_forward(given)
    if script().labelled and layer not in _parameters:
        _parameters[layer] = layer.parameters()
    return call_on_dense(original, (layer, *args), kwargs, given, _parameters.get(layer, ()))


def _gather(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) is GatheredParameter and not tensor.is_present:
            tensor.gather()


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _operation(name: str, original: Function, is_method: bool) -> Function:
    name = name.strip("_")

    def tracked(*args: Any, **kwargs: Any) -> Any:
        tensors = _tensors_in((*args, *kwargs.values()))
        with untracked():
            return tracking.run(name, original, args, kwargs, tensors)

    def operation(*args: Any, **kwargs: Any) -> Any:
        tensors = _tensors_in((*args, *kwargs.values()) if kwargs else args)
        function, is_labelled = original, False
        for tensor in tensors:
            is_labelled = is_labelled or tensor.replicate_label is not None
            if tensor.batch_part is not None and _thread.is_tracking:
                function = tracked
            if type(tensor) is GatheredParameter and not (is_method and tensor is args[0]):  # its methods gather it
                _gather([tensor])
        return call_on_dense(function, args, kwargs, tensors) if is_labelled else function(*args, **kwargs)

    def draw(*args: Any, **kwargs: Any) -> Any:
        result, share = operation(*args, **kwargs), script().shares.current
        for tensor in leaves(result, Tensor) if share.is_examined and _thread.is_tracking else ():
            if tensor.batch_part is None and not tensor.persistable:
                tensor.batch_part = Own(share)
        return result

    return functools.update_wrapper(draw if name in tracking.DRAWS else operation, original, updated=())


def _opaque(kind: str, is_seen_into: bool, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Compiled code, or a PyLayer, of which only a forward pass that uses Paddle's operations can be followed."""
    parts = [item.batch_part for item in leaves((args, kwargs), Tensor) if item.batch_part and _thread.is_tracking]
    with contextlib.nullcontext() if is_seen_into else untracked():
        result = (with_dense_arguments if is_seen_into else with_dense_parameters)(original, *args, **kwargs)
    for tensor in leaves(result, Tensor):
        inner = tensor.batch_part
        if isinstance(inner, Total) or (inner is None and parts):
            reason = tracking.unknown((inner or parts[0]).share, f"Auto-DP cannot follow the batch through {kind}.")
            tensor.batch_part = next((part for part in parts if isinstance(part, Unknown)), reason)
    return result


def _reading_size(original: Function, tensor: Tensor) -> Any:
    if tensor.batch_part is not None:
        tracking.note_size_read(2)
    return original(tensor)


def install() -> None:
    running = script()
    _parameters.clear()
    if running.is_intercepting:
        return
    running.is_intercepting = True
    wrappers: dict[int, Function] = {}
    for owner, name, original in internals.operations():
        if id(original) not in wrappers:
            wrappers[id(original)] = _operation(original.__name__, original, owner is Tensor)
        running.replace(owner, name, wrappers[id(original)])
    data = Tensor.data
    getter, setter = (_operation(name, item, True) for name, item in [("data", data.__get__), ("copy", data.__set__)])
    running.replace(Tensor, "data", property(getter, setter))
    for name in ("shape", "size"):
        running.replace(Tensor, name, property(_with_frame(getattr(Tensor, name).__get__)))
    running.wrap(Tensor, "__len__", _reading_size)
    for owner, name in internals.ASK_FOR_DTENSORS:
        running.wrap(owner, name, with_dense_arguments)
    running.wrap(internals.COMPILED_FUNCTION, "__call__", functools.partial(_opaque, "to_static", False))
    apply = vars(internals.PY_LAYER)["apply"].__get__
    running.replace(
        paddle.autograd.PyLayer,
        "apply",
        classmethod(lambda kind, *args, **kwargs: _opaque(kind.__name__, True, apply(None, kind), *args, **kwargs)),
    )


def _with_frame(original: Function) -> Function:
    return lambda tensor: _reading_size(original, tensor)
