"""Update rules: the arithmetic of an optimizer, for one shard of the weights at a time."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from paddle import Tensor

from paddle_embodied.core.errors import require, unknown
from paddle_embodied.core.registry import Registry
from paddle_embodied.ops import optimizer

UPDATE_RULES = Registry("optimizer")
register_update_rule = UPDATE_RULES.register


@dataclass(frozen=True)
class Shard:
    """What a rule updates in place: dense float32 tensors of one shape.

    They are flat, and may hold a part of one parameter or several parameters end to end. For a rule with
    `needs_whole_tensors`, they are one whole parameter in its own shape.
    """

    weight: Tensor
    state: Mapping[str, Tensor]  # one tensor for each of the rule's `slots`
    rate: float
    step: int  # 1 in a parameter's first update
    weight_decay: float  # for the rule to apply in its own way
    # The parts of `gradient`, for a kernel that can combine them as it goes.
    raw_gradient: Tensor | None = None
    gradient_scale: float = 1.0
    l2: float = 0.0

    @property
    def gradient(self) -> Tensor:
        """A new tensor: the gradient of the whole batch, after clipping."""
        assert self.raw_gradient is not None
        scaled = self.raw_gradient * self.gradient_scale
        return scaled + self.weight * self.l2 if self.l2 else scaled


@dataclass(frozen=True)
class UpdateRule:
    """Subclass it as a frozen dataclass, whose fields are the rule's options."""

    slots: ClassVar[tuple[str, ...]] = ()  # names of the state that it keeps, each with one value for each weight
    needs_whole_tensors: ClassVar[bool] = False  # True unless each element is updated by itself

    def for_parameter(self, name: str, parameter: Tensor) -> "UpdateRule":
        """The rule for this parameter. Another rule may be returned if its slots are among this one's."""
        return self

    def initialize(self, weight: Tensor, state: Mapping[str, Tensor]) -> None:
        """May fill the state in place before the first update. It starts as zeros, and the tensors may be flat."""

    def update(self, shard: Shard) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define update(self, shard).")


def options_of(rule: type[UpdateRule]) -> list[str]:
    return [field.name for field in dataclasses.fields(rule)]


def make_rule(name: str, options: Mapping[str, Any]) -> UpdateRule:
    rule = UPDATE_RULES[name]
    for option in options:
        if option not in options_of(rule):
            raise unknown(f"option of {name}:", option, options_of(rule))
    require(not {"weight", "ema"} & set(rule.slots), f"{name} must not call a slot 'weight' or 'ema'. Rename it.")
    return rule(**options)


@register_update_rule("SGD")
@dataclass(frozen=True)
class SGD(UpdateRule):
    def update(self, shard: Shard) -> None:
        l2 = shard.l2 + shard.weight_decay
        optimizer.sgd(shard.weight, shard.raw_gradient, rate=shard.rate, l2=l2, gradient_scale=shard.gradient_scale)


@register_update_rule("Momentum")
@dataclass(frozen=True)
class Momentum(UpdateRule):
    slots = ("velocity",)
    momentum: float = 0.9
    nesterov: bool = False

    def update(self, shard: Shard) -> None:
        optimizer.sgd(
            shard.weight,
            shard.raw_gradient,
            shard.state["velocity"],
            rate=shard.rate,
            momentum=self.momentum,
            nesterov=bool(self.nesterov),
            l2=shard.l2 + shard.weight_decay,
            gradient_scale=shard.gradient_scale,
        )


@register_update_rule("AdamW")
@dataclass(frozen=True)
class AdamW(UpdateRule):
    slots = ("moment1", "moment2")
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def update(self, shard: Shard) -> None:
        optimizer.adam(
            shard.weight,
            shard.raw_gradient,
            *(shard.state[slot] for slot in self.slots),
            step=shard.step,
            rate=shard.rate,
            beta1=self.beta1,
            beta2=self.beta2,
            epsilon=self.epsilon,
            decay=shard.weight_decay,
            l2=shard.l2,
            gradient_scale=shard.gradient_scale,
        )


@register_update_rule("Adam")
@dataclass(frozen=True)
class Adam(AdamW):
    """Its weight decay is an L2 term in the gradient."""

    def update(self, shard: Shard) -> None:
        super().update(dataclasses.replace(shard, l2=shard.l2 + shard.weight_decay, weight_decay=0.0))


@register_update_rule("Muon")
@dataclass(frozen=True)
class Muon(UpdateRule):
    """Moves each matrix along its orthogonalised momentum. Embeddings, `lm_head` and all other tensors use AdamW."""

    slots = AdamW.slots
    needs_whole_tensors = True
    momentum: float = 0.95
    iterations: int = 5
    beta1: float = 0.9
    beta2: float = 0.95
    epsilon: float = 1e-8

    def for_parameter(self, name: str, parameter: Tensor) -> UpdateRule:
        names = f"{name} {parameter.name}"  # Paddle's own name tells an nn.Embedding, whatever its path is
        is_matrix = len(parameter.shape) == 2 and "embed" not in names and "lm_head" not in names
        return self if is_matrix else AdamW(self.beta1, self.beta2, self.epsilon)

    def update(self, shard: Shard) -> None:
        optimizer.muon(
            shard.weight,
            shard.gradient,
            shard.state["moment1"],
            rate=shard.rate,
            beta=self.momentum,
            iterations=int(self.iterations),
            decay=shard.weight_decay,
        )


@dataclass(frozen=True)
class MovingAverage(UpdateRule):
    """Follows the weights, and changes none."""

    slots = ("ema",)
    decay: float = 0.999

    def initialize(self, weight: Tensor, state: Mapping[str, Tensor]) -> None:
        state["ema"].add_(weight)

    def update(self, shard: Shard) -> None:
        # The decay starts low, or the average of a short run would be mostly its first weights.
        decay = min(self.decay, shard.step / (9 + shard.step))
        shard.state["ema"].scale_(decay).add_(shard.weight * (1 - decay))
