"""What a script gets when it touches a parameter that a sharded optimizer has taken over.

Such a parameter is given one of these classes. Paddle's own class is left as it is.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import paddle
from paddle import Tensor, nn

from paddle_embodied.core.errors import UserError, brief
from paddle_embodied.core.trees import leaves
from paddle_embodied.distributed.sharding import labels
from paddle_embodied.distributed.sharding.bucket import WEIGHT, Bucket, Slice
from paddle_embodied.distributed.sharding.gathering import Gatherer, Unit
from paddle_embodied.distributed.sharding.refusals import failing_script_line
from paddle_embodied.ops import internals
from paddle_embodied.ops.cpu.native import GRADIENT_BUFFER

_WITHOUT_MEMORY = ("holds no memory", "not initialized yet", "is not defined yet")


class Engine(Protocol):
    """As far as a parameter knows it."""

    is_loading: bool
    gatherer: Gatherer

    def expose_gradients(self) -> None: ...

    def note_assigned_gradient(self, bucket: Bucket, member: Slice) -> None: ...

    def clear_gradient(self, bucket: Bucket, member: Slice, set_to_zero: bool) -> None: ...


class Owner(NamedTuple):
    engine: Engine
    bucket: Bucket
    member: Slice
    unit: Unit | None


class ManagedParameter(internals.Parameter):
    """Its `grad` is the gradient of the whole batch, although the ranks hold only parts of that until it is read."""

    owner: Owner

    @property
    def grad(self) -> Tensor | None:
        self.owner.engine.expose_gradients()
        gradient = internals.gradient(self)
        return (
            labels.put_on(gradient, self.replicate_label.mesh)
            if self.replicate_label and gradient is not None
            else gradient
        )

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        engine, bucket, member, _ = self.owner
        engine.expose_gradients()
        internals.drop_gradient(self)
        if value is not None:
            labels.add_gradient(self, internals.local(value).detach().clone())
        engine.note_assigned_gradient(bucket, member)

    def clear_gradient(self, set_to_zero: bool = True) -> None:
        self.owner.engine.clear_gradient(self.owner.bucket, self.owner.member, set_to_zero)

    def set_value(self, value: Any) -> None:
        self.owner.member.version = -1  # Paddle does not count it as an in-place operation
        super().set_value(value)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        mesh = self.replicate_label and self.replicate_label.mesh

        def on_replicate(gradient: Tensor) -> Tensor | None:
            changed = hook(labels.put_on(gradient, mesh))
            return None if changed is None else internals.local(changed)

        return super().register_hook(on_replicate)

    def __deepcopy__(self, memo: dict) -> Tensor:
        with paddle.no_grad():
            value = internals.local(self.clone())
        settings = {key: item for key, item in vars(self).items() if key not in ("owner", GRADIENT_BUFFER)}
        memo[id(self)] = internals.dense_parameter(self, value, copy.deepcopy(settings, memo))
        return memo[id(self)]


class GatheredParameter(ManagedParameter):
    """It has values only while its layer runs. At other times, its methods and operators gather them first."""

    @property
    def is_present(self) -> bool:
        return self.owner.unit is not None and self.owner.unit.is_present

    def gather(self, writes: bool = False) -> None:
        assert self.owner.unit is not None
        self.owner.engine.gatherer.gather(self.owner.unit, writes)

    def set_value(self, value: Any) -> None:
        if self.owner.engine.is_loading:
            self.owner.bucket.load_whole(WEIGHT, {self.owner.member.name: value})
        else:
            self.gather(writes=True)
            super().set_value(value)

    def detach(self) -> Tensor:
        """Outside its layer, a view that keeps its memory when the parameter is freed."""
        self.gather()
        is_inside = self.owner.unit is not None and self.owner.unit.depth > 0
        return super().detach() if is_inside else internals.own_view(labels.without_label(self))


def manage(owner: Owner) -> None:
    parameter = owner.member.parameter
    if isinstance(parameter, internals.Parameter):  # an optimizer may also train a bare tensor
        parameter.__class__ = ManagedParameter if owner.unit is None else GatheredParameter
        parameter.owner = owner


def explain_missing_weight(error: BaseException) -> UserError | None:
    """Paddle's error for a tensor without memory, as a message that names the parameter. None for other errors."""
    if not any(text in str(error) for text in _WITHOUT_MEMORY):
        return None
    line, frames = failing_script_line(error)
    values = [value for frame in reversed(frames) for value in frame.f_locals.values()]
    candidates = [item for value in values for item in leaves(value, GatheredParameter)]
    candidates = candidates or [item for value in values if isinstance(value, nn.Layer) for item in value.parameters()]
    absent = [item for item in candidates if isinstance(item, GatheredParameter) and not internals.has_memory(item)]
    if not absent:
        return None
    names = list(dict.fromkeys(item.owner.member.name for item in absent))
    return UserError(
        f"{line}: {'one of ' * (len(names) > 1)}{brief(names, 4)} is sharded, and has values only while its own layer "
        "runs. Put this line inside `with dist.whole_weights(model):`, or use stage 2."
    )


def _on_whole_gradient(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(parameter: ManagedParameter) -> Any:
        return None if parameter.grad is None else method(parameter)

    return call


def _on_whole_weights(method: Callable[..., Any], writes: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        for parameter in leaves((args, kwargs), GatheredParameter):
            parameter.gather(writes)
        return method(*args, **kwargs)

    return call


def _paddles_method(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(internals.Parameter, name)(*args, **kwargs)  # looked up now, since enable_auto_dp() wraps some


# Methods that need no values.
_METADATA = {"dim", "ndimension", "numel", "element_size", "data_ptr", "get_tensor", "value", "initialize"}
_METADATA |= {"register_hook", "retain_grads", "requires_grad_", "get_strides", "stride", "from_tensor"}
_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
_SPECIAL = [*_OPERATORS, *(f"r{name}" for name in _OPERATORS), "neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"]
_SPECIAL += ["getitem", "setitem", "array", "float", "int", "bool"]


def _define_methods() -> None:
    for name in internals.GRADIENT_METHODS:
        setattr(ManagedParameter, name, _on_whole_gradient(getattr(Tensor, name)))
    for name in internals.GRADIENT_PROPERTIES:
        setattr(ManagedParameter, name, property(_on_whole_gradient(getattr(Tensor, name).__get__)))
    public = [name for name in dir(Tensor) if not name.startswith(("_", "is_", "clear_", "grad"))]
    for name in [*public, *(f"__{special}__" for special in _SPECIAL)]:
        method = getattr(internals.Parameter, name, None)
        if callable(method) and name not in _METADATA and name not in vars(GatheredParameter):
            writes = name == "__setitem__" or (name.endswith("_") and not name.startswith("__"))
            setattr(GatheredParameter, name, _on_whole_weights(functools.partial(_paddles_method, name), writes))
    for name in ("T", "mT", "data"):
        original = getattr(internals.Parameter, name)
        setter = _on_whole_weights(original.__set__, writes=True)
        getter = GatheredParameter.detach if name == "data" else _on_whole_weights(original.__get__, writes=False)
        setattr(GatheredParameter, name, property(getter, setter))


_define_methods()
