"""Reads what an optimizer would do to each parameter, as an update rule and its settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.core.errors import require
from paddle_embodied.distributed.sharding import update_rules
from paddle_embodied.distributed.sharding.rule_optimizer import RuleOptimizer
from paddle_embodied.distributed.sharding.update_rules import Shard, UpdateRule
from paddle_embodied.ops import internals

_WITH_OWN_RULE = ("AdamW", "Adam", "SGD", "Momentum")
_ELEMENT_WISE = ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSProp", "Rprop")
_WHOLE_TENSORS = ("Lamb",)
_PROBE_LENGTH = 3


@dataclass(frozen=True)
class Settings:
    """Everything that decides a parameter's update, except its learning rate, which a script may change."""

    rule: UpdateRule
    weight_decay: float = 0.0
    rate_factor: float = 1.0
    gradient_factor: float = 1.0
    l1: float = 0.0
    l2: float = 0.0
    clip_group: int | None = None  # Paddle clips each parameter group by its own norm
    clip_norm: float | None = None


class PaddleKernel(UpdateRule):
    """Runs the kernel of one of Paddle's optimizers on one parameter's shard."""

    def __init__(self, optimizer: Any, group: int, parameter: Tensor, first: Mapping[str, Tensor]) -> None:
        """`first` is the optimizer's first state for a short vector, which shows how its state is shaped."""
        self.optimizer, self.group, self.parameter = optimizer, group, parameter
        self.scalars = {name: value.clone() for name, value in first.items() if value.shape[-1] != _PROBE_LENGTH}
        # An accumulator is one slot. ASGD's has a row for each of its last batches, and each row is a slot.
        self._rows: dict[str, list[str]] = {}
        self._first_values: dict[str, float] = {}
        for name, value in first.items():
            if name not in self.scalars:
                self._rows[name] = [name] if value.ndim == 1 else [f"{name}_{row}" for row in range(value.shape[0])]
                self._first_values |= dict.fromkeys(self._rows[name], float(value.flatten()[0]))
        self.slots = tuple(self._first_values)  # type: ignore[misc]
        self.needs_whole_tensors = type(optimizer).__name__ in _WHOLE_TENSORS  # type: ignore[misc]

    __eq__, __hash__ = object.__eq__, object.__hash__

    def initialize(self, weight: Tensor, state: Mapping[str, Tensor]) -> None:
        for slot, value in self._first_values.items():
            state[slot].fill_(value)

    def update(self, shard: Shard) -> None:
        stacked = {
            name: paddle.stack([shard.state[row] for row in rows])
            for name, rows in self._rows.items()
            if rows != [name]
        }
        state = {name: shard.state[name] for name in self._rows if name not in stacked} | stacked | self.scalars
        internals.run_optimizer_kernel(self.optimizer, self.group, self.parameter, shard.weight, shard.gradient, state)
        for name, values in stacked.items():
            for index, row in enumerate(self._rows[name]):
                internals.copy_into(shard.state[row], values[index])

    def advance_scalars(self) -> None:
        """On a rank that has no part of the parameter, so that every rank can save the whole state."""
        if self.scalars:
            state = {slot: paddle.ones([1]) for slot in self.slots}
            self.update(Shard(paddle.ones([1]), state, 0.0, 0, 0.0, paddle.ones([1])))


def _kind(optimizer: Any) -> str | None:
    """The name of Paddle's class. None for any other class, since even a subclass may compute anything."""
    name = type(optimizer).__name__
    return name if type(optimizer) is getattr(paddle.optimizer, name, None) else None


def can_shard_state(optimizer: Any) -> bool:
    return isinstance(optimizer, RuleOptimizer) or _kind(optimizer) in _WITH_OWN_RULE + _ELEMENT_WISE + _WHOLE_TENSORS


def is_clipped_in_shards(clip: Any) -> bool:
    return clip is None or type(clip) is paddle.nn.ClipGradByGlobalNorm


def read_settings(optimizer: Any) -> dict[int, Settings]:
    """By the parameter's id."""
    require(
        not internals.has_stepped(optimizer),
        "This optimizer already holds state. Call shard_optimizer first, then set_state_dict on what it returns.",
    )
    kind, groups = _kind(optimizer), internals.optimizer_groups(optimizer)
    needs_kernel = kind is not None and (kind not in _WITH_OWN_RULE or groups[0]["amsgrad"])
    first = internals.first_accumulators(optimizer, _PROBE_LENGTH) if needs_kernel else {}
    settings = {}
    own: dict[str, Any]
    for index, group in enumerate(groups):
        for parameter in group["params"]:
            if isinstance(optimizer, RuleOptimizer):
                own = {"rule": optimizer.rules[id(parameter)], "weight_decay": optimizer.weight_decays[id(parameter)]}
            elif needs_kernel:
                own = {"rule": PaddleKernel(optimizer, index, parameter, first)}
            else:
                own = _own_rule(str(kind), group, parameter)
            settings[id(parameter)] = Settings(**own, **_penalty(group, parameter), **_clip(group, index, parameter))
    return settings


def _own_rule(kind: str, group: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    if kind == "SGD":
        return {"rule": update_rules.SGD()}
    if kind == "Momentum":
        rule = update_rules.Momentum(float(group["momentum"]), bool(group["use_nesterov"]))
        return {"rule": rule, "gradient_factor": float(group["rescale_grad"] or 1.0)}
    options = [float(group[name]) for name in ("beta1", "beta2", "epsilon")]
    if kind == "Adam":
        return {"rule": update_rules.Adam(*options)}
    is_decayed = group["apply_decay_param_fun"] is None or group["apply_decay_param_fun"](parameter.name)
    return {
        "rule": update_rules.AdamW(*options),
        "weight_decay": float(group["weight_decay"]) if is_decayed else 0.0,
        "rate_factor": 1.0 if group["lr_ratio"] is None else float(group["lr_ratio"](parameter)),
    }


def _penalty(group: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    regularizer = getattr(parameter, "regularizer", None) or group["regularization"]
    if regularizer is None:
        return {"l2": float(group["regularization_coeff"] or 0.0)}
    kinds = {paddle.regularizer.L1Decay: "l1", paddle.regularizer.L2Decay: "l2"}
    require(
        type(regularizer) in kinds,
        f"{type(regularizer).__name__} cannot run on shards. Use L1Decay or L2Decay, or add the penalty to the loss.",
    )
    return {kinds[type(regularizer)]: internals.regularizer_strength(regularizer)}


def _clip(group: Mapping[str, Any], index: int, parameter: Tensor) -> dict[str, Any]:
    clip = group["grad_clip"]
    if clip is None or not is_clipped_in_shards(clip) or not getattr(parameter, "need_clip", True):
        return {}
    return {"clip_group": index, "clip_norm": float(clip.clip_norm)}
