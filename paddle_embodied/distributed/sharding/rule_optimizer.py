"""An update rule as an ordinary Paddle optimizer. It works in one process, and under `shard_optimizer`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from paddle import Tensor

from paddle_embodied.distributed.sharding.update_rules import Shard, UpdateRule, make_rule
from paddle_embodied.ops import internals


class RuleOptimizer(internals.ParameterWiseOptimizer):
    """`rule` is a name given to `register_update_rule`, and `options` are that rule's fields.

    `parameters` are what Paddle's optimizers take, or `model.named_parameters()` for a rule that looks at names.
    """

    def __init__(
        self,
        rule: str,
        learning_rate: Any = 0.001,
        parameters: Iterable[Any] | Mapping[str, Tensor] = (),
        weight_decay: float = 0.0,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Any = None,
        **options: Any,
    ) -> None:
        self.rule = make_rule(rule, options)
        self.rules: dict[int, UpdateRule] = {}  # by the parameter's id
        self.weight_decays: dict[int, float] = {}

        def enter(item: Any, decay: float) -> Tensor:
            name, parameter = item if isinstance(item, tuple) else (item.name, item)
            self.rules[id(parameter)] = self.rule.for_parameter(name, parameter)
            is_decayed = apply_decay_param_fun is None or apply_decay_param_fun(parameter.name)
            self.weight_decays[id(parameter)] = float(decay) if is_decayed else 0.0
            return parameter

        listed: list[Any] = []
        for item in parameters.items() if isinstance(parameters, Mapping) else parameters:
            if isinstance(item, dict):
                group = dict(item)
                decay = group.pop("weight_decay", weight_decay)  # Paddle would turn it into an L2 term
                listed.append(group | {"params": [enter(member, decay) for member in group["params"]]})
            else:
                listed.append(enter(item, weight_decay))
        super().__init__(learning_rate, listed, grad_clip=grad_clip)

    def update_parameter(self, parameter: Tensor, gradient: Tensor, rate: float) -> None:
        rule, own = self.rules[id(parameter)], internals.local(parameter).detach()
        shape = own.shape if rule.needs_whole_tensors else [-1]
        steps = self.accumulator("steps", parameter, [1]).scale_(1.0, bias=1.0)
        step = int(steps.item())
        state = {slot: self.accumulator(slot, parameter, own.shape).reshape(shape) for slot in rule.slots}
        weight = own.astype(steps.dtype).reshape(shape)
        if own.dtype != steps.dtype:  # half precision would round small updates away
            master = self.accumulator("master", parameter, own.shape).reshape(shape)
            weight = master.add_(weight) if step == 1 else master
        if step == 1:
            rule.initialize(weight, state)
        gradient = internals.local(gradient).astype(weight.dtype).reshape(shape)
        rule.update(Shard(weight, state, rate, step, self.weight_decays[id(parameter)], gradient))
        if own.dtype != weight.dtype:
            internals.copy_into(own, weight.astype(own.dtype).reshape(own.shape))


class Muon(RuleOptimizer):
    """Pass `model.named_parameters()`, so that a layer named `lm_head` or `*embed*` is left to AdamW."""

    def __init__(self, learning_rate: Any = 0.001, parameters: Any = (), **options: Any) -> None:
        super().__init__("Muon", learning_rate, parameters, **options)
