"""Reads what one of Paddle's optimizers would do to each parameter, or says why that cannot be done in shards."""

from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.ops import internals, optimizer

_SLOTS = {"AdamW": ("moment1", "moment2"), "Adam": ("moment1", "moment2"), "Momentum": ("velocity",), "SGD": ()}


@dataclass(frozen=True)
class Rule:
    kind: str
    rate_factor: float
    clip_group: int | None  # Paddle clips each parameter group by its own norm
    clip_norm: float | None
    gradient_factor: float
    l2: float
    options: tuple[tuple[str, Any], ...]

    def apply(self, tensors: list[Tensor], rate: float, step: int, gradient_scale: float) -> None:
        """`tensors` are the weight, its gradient and the slots, all flat."""
        common = {
            "rate": rate * self.rate_factor,
            "l2": self.l2,
            "gradient_scale": gradient_scale * self.gradient_factor,
        }
        if self.kind in ("AdamW", "Adam"):
            optimizer.adam(*tensors, step=step, **common, **dict(self.options))
        else:
            optimizer.sgd(*tensors, **common, **dict(self.options))


def slots_of(inner: Any) -> tuple[str, ...]:
    name = type(inner).__name__
    if type(inner) is not getattr(paddle.optimizer, name, None) or name not in _SLOTS:
        raise UserError(
            f"{name} cannot be sharded exactly. Use Paddle's {', '.join(_SLOTS)}; or leave shard_optimizer out, "
            "since enable_auto_dp() alone works with any optimizer."
        )
    return _SLOTS[name]


def read_rules(inner: Any) -> dict[int, tuple[Tensor, Rule]]:
    """By the parameter's id."""
    require(
        not internals.has_stepped(inner),
        "This optimizer already holds state. Call shard_optimizer first, then set_state_dict on what it returns.",
    )
    rules = {}
    for index, group in enumerate(internals.optimizer_groups(inner)):
        for option in ("amsgrad", "lazy_mode"):
            require(not group[option], f"{option}=True cannot be sharded exactly. Turn it off.")
        clip = group["grad_clip"]
        require(
            clip is None or type(clip) is paddle.nn.ClipGradByGlobalNorm,
            f"{type(clip).__name__} cannot be sharded exactly. Use ClipGradByGlobalNorm.",
        )
        for parameter in group["params"]:
            rules[id(parameter)] = (parameter, _rule(type(inner).__name__, group, index, parameter))
    return rules


def _rule(kind: str, group: dict[str, Any], index: int, parameter: Tensor) -> Rule:
    factor = float((parameter.optimize_attr or {}).get("learning_rate", 1.0))
    options: dict[str, Any] = {}
    if kind in ("AdamW", "Adam"):
        options = {name: float(group[name]) for name in ("beta1", "beta2", "epsilon")}
    if kind == "AdamW":
        decays = group["apply_decay_param_fun"] is None or group["apply_decay_param_fun"](parameter.name)
        options["decay"] = float(group["weight_decay"]) if decays else 0.0
        factor *= 1.0 if group["lr_ratio"] is None else float(group["lr_ratio"](parameter))
    if kind == "Momentum":
        options = {"momentum": float(group["momentum"]), "nesterov": bool(group["use_nesterov"])}
    regularizer = parameter.regularizer or group["regularization"]
    require(
        regularizer is None or isinstance(regularizer, paddle.regularizer.L2Decay),
        f"{type(regularizer).__name__} is not supported in shards. Use L2Decay, or add the penalty to the loss.",
    )
    l2 = internals.regularizer_strength(regularizer) if regularizer else group["regularization_coeff"] or 0.0
    clipped = group["grad_clip"] is not None and getattr(parameter, "need_clip", True)
    clip_group, clip_norm = (index, float(group["grad_clip"].clip_norm)) if clipped else (None, None)
    return Rule(
        kind, factor, clip_group, clip_norm, float(group["rescale_grad"] or 1.0), float(l2), tuple(options.items())
    )
