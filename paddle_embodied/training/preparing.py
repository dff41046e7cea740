"""Applies the training settings to a policy: freezing, recomputation, the optimizer and the sharding stage."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.utils import recompute

from paddle_embodied.core import paths
from paddle_embodied.core.config import TrainingConfig
from paddle_embodied.core.errors import require
from paddle_embodied.distributed.sharding.rule_optimizer import RuleOptimizer
from paddle_embodied.distributed.sharding.stages import STAGES, ShardingStage0
from paddle_embodied.distributed.sharding.update_rules import (
    UPDATE_RULES,
    MovingAverage,
    UpdateRule,
    make_rule,
    options_of,
)
from paddle_embodied.ops import devices, precision
from paddle_embodied.training.running_statistics import Snapshot, running_statistics

ADAM_SETTINGS = {"adam_beta1": "beta1", "adam_beta2": "beta2", "adam_eps": "epsilon"}  # and the fields that they fill


def freeze_modules(policy: nn.Layer, config: TrainingConfig) -> None:
    parameters = dict(policy.named_parameters())
    for name in paths.select(parameters, config.freeze_modules, "--freeze-modules"):
        parameters[name].stop_gradient = True
    require(not all(item.stop_gradient for item in parameters.values()), "Every parameter is frozen. Freeze fewer.")


def recomputed_layers(policy: nn.Layer, config: TrainingConfig) -> dict[str, nn.Layer]:
    layers = dict(policy.named_sublayers())
    patterns = (*config.activation_checkpoint_module_patterns, *(policy.plan.recompute if config.recompute else ()))
    skipped = paths.select(layers, config.activation_checkpoint_skip_modules, "--activation-checkpoint-skip-modules")
    return {
        name: layers[name]
        for name in paths.select(layers, patterns, "--activation-checkpoint-module-patterns")
        if name not in skipped and any(paths.is_named(name, pattern) for pattern in patterns)
    }


def enable_recomputation(policy: nn.Layer, config: TrainingConfig) -> None:
    for layer in recomputed_layers(policy, config).values():
        layer.forward = functools.partial(_recomputed, layer.forward, list(running_statistics(layer).values()))


def _recomputed(forward: Callable[..., Any], statistics: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    if not paddle.is_grad_enabled():
        return forward(*args, **kwargs)
    # The reentrant kind gives no gradient to a layer whose input needs none. This kind does, but warns all the same
    # unless it is shown some tensor that needs one.
    token = paddle.zeros([])
    token.stop_gradient = False
    before, passes = Snapshot(statistics), itertools.count()

    def one_pass(_: Tensor) -> Any:
        with before.in_place() if next(passes) else contextlib.nullcontext():
            return forward(*args, **kwargs)

    # Paddle would restore autocast itself, but refuses bfloat16 on most plug-in devices.
    run = precision.with_present_autocast(one_pass)
    with precision.in_float32():
        return recompute(run, token, use_reentrant=False)


def _exempt_from_decay(policy: nn.Layer) -> set[str]:
    norms = [name for name, layer in policy.named_sublayers() if "norm" in type(layer).__name__.lower()]
    return {name for name, _ in policy.named_parameters() if name.endswith("bias") or name.rpartition(".")[0] in norms}


def update_rule_options(config: TrainingConfig) -> dict[str, float]:
    """The --adam-* settings that the rule has fields for, and then --optimizer-options."""
    fields = options_of(UPDATE_RULES[config.optimizer])
    adam = {option: getattr(config, name) for name, option in ADAM_SETTINGS.items() if option in fields}
    return adam | config.optimizer_options


def state_rules(config: TrainingConfig) -> list[UpdateRule]:
    """The rules whose slots make up the state of training: the optimizer's, and the moving average if there is one."""
    rules = [make_rule(config.optimizer, update_rule_options(config))]
    if config.ema_decay is not None:
        rules.append(MovingAverage(config.ema_decay))
    return rules


def set_peak_rates(policy: nn.Layer, config: TrainingConfig, done: int = 0) -> None:
    """Gives each parameter its group's peak rate, for the update that follows `done` finished ones."""
    for name, parameter in policy.named_parameters():
        rates = [rate for pattern, rate in config.lr_group.items() if paths.is_under(name, pattern)]
        delays = [steps for pattern, steps in config.lr_delay.items() if paths.is_under(name, pattern)]
        rate = rates[0] if rates else config.lr_base
        parameter.optimize_attr["learning_rate"] = 0.0 if delays and done < delays[0] else rate


def build_optimizer(policy: nn.Layer, config: TrainingConfig) -> RuleOptimizer:
    """Its rate is the schedule's multiplier, and each parameter carries its group's peak rate.

    There is one Paddle group, since Paddle would clip each group by its own norm.
    """
    parameters = dict(policy.named_parameters())
    paths.select(parameters, config.lr_group, "--lr-group")
    paths.select(parameters, config.lr_delay, "--lr-delay")
    set_peak_rates(policy, config)
    exempt = _exempt_from_decay(policy) if config.weight_decay_grouping == "bias_norm" else set()
    decayed = {parameter.name for name, parameter in parameters.items() if name not in exempt}
    return RuleOptimizer(
        config.optimizer,
        learning_rate=1.0,
        parameters=parameters,
        weight_decay=config.weight_decay,
        apply_decay_param_fun=decayed.__contains__,
        grad_clip=nn.ClipGradByGlobalNorm(config.clip_grad) if config.clip_grad > 0 else None,
        **update_rule_options(config),
    )


def sharding_stage(
    policy: nn.Layer, config: TrainingConfig, mesh: Any, narrow: Collection[str], frozen_matrices: Collection[str]
) -> ShardingStage0:
    plan, narrow = policy.plan, narrow if config.dtype == "bfloat16" else ()
    adapters = [name for name, _ in policy.named_parameters() if ".lora." in name]
    device = devices.current()
    # A CPU's products round float32 weights as they read them, which costs less than a second copy would.
    only_narrow = config.dtype == "bfloat16" and not narrow and not device.is_accelerator and device.has_bfloat16()
    narrow = frozen_matrices if only_narrow else narrow
    return STAGES[config.sharding_stage](
        "dp",
        mesh,
        units=plan.units,
        dtype=config.dtype,
        float32=(*plan.float32, *adapters),
        narrow=narrow,
        only_narrow=only_narrow,
    )
