"""`train --dry-run`: what a run would hold and send, worked out without allocating the model."""

import contextlib
import itertools
from collections.abc import Sequence

from paddle_embodied.api.assembly import trainable_policy
from paddle_embodied.api.configs import family_class
from paddle_embodied.core.config import RunConfig
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.family import Family
from paddle_embodied.core.sample import Robot
from paddle_embodied.data.mixture import robots_of, split_parts
from paddle_embodied.distributed.partition import BucketPlan, find_units, plan_buckets
from paddle_embodied.training.preparing import sharding_stage


def _family(config: RunConfig) -> Family:
    """On the run's data. Without data, on the first of some common robots that the family accepts."""
    kind, training = family_class(config.model.model_type), config.training
    if kind.own_sources.__func__ is not Family.own_sources.__func__:  # type: ignore[attr-defined]
        return kind(config.model, [])
    if training.dataset_path or config.data.mixture or training.dataset_format != "auto":
        return kind(config.model, robots_of(split_parts(config.data, training)[0]))
    for width, cameras in itertools.product((7, 8, 14, 16, 20), (2, 3, 1)):
        sizes = {f"camera_{index}": (256, 256) for index in range(cameras)}
        with contextlib.suppress(UserError):
            return kind(config.model, [Robot(config.data.embodiment or "robot", sizes, width, width, 15.0)])
    raise UserError("These settings fit no common robot. Give the dry run your data with --dataset-path.")


def _width(plan: BucketPlan) -> int:
    return 4 if plan.dtype == "float32" else 2


def state_bytes(plans: Sequence[BucketPlan], stage: int, shards: int, slots: int) -> float:
    """On each rank: weights, gradients and `slots` float32 tensors of optimizer state, and two units in use."""
    total = 0.0
    units: dict[str | None, int] = {}
    for plan in plans:
        is_sharded = stage == 3 and plan.unit is not None
        each = 0.0 if is_sharded else _width(plan)
        if plan.trainable:
            masters = plan.unit is not None
            each += 4 * (masters + slots) / (shards if stage else 1) + 4 / (shards if stage >= 2 else 1)
        elif is_sharded:
            each += _width(plan) / shards
        total += each * plan.elements
        units[plan.unit] = units.get(plan.unit, 0) + 4 * plan.elements * (plan.unit is not None)
    return total + 2 * max(units.values())


def sent_bytes(plans: Sequence[BucketPlan], stage: int, shards: int, ranks: int, micro_batches: int) -> float:
    total, share, copies = 0.0, (shards - 1) / shards, ranks // shards
    for plan in plans:
        size, is_sharded = plan.elements * _width(plan), stage == 3 and plan.unit is not None
        if stage == 0:
            total += 2 * size * (ranks - 1) / ranks * plan.trainable
            continue
        total += size * share * (2 * micro_batches if is_sharded else plan.trainable)
        reductions = size * share * (micro_batches if stage >= 2 else 1)
        total += plan.trainable * (reductions + 2 * 4 * plan.elements / shards * (copies - 1) / copies)
    return total


def dry_run(config: RunConfig, ranks: int) -> list[str]:
    training = config.training
    policy = trainable_policy(_family(config), training)
    parameters, stage = dict(policy.named_parameters()), sharding_stage(policy, training, None)
    units, shards = find_units(policy, stage.units), training.hsdp_shard_size or ranks
    require(ranks % shards == 0, f"--hsdp-shard-size {shards} must divide the {ranks} ranks. Give --nproc.")
    slots = 2 * (training.optimizer != "SGD") + (training.ema_decay is not None)
    micro_batches = training.micro_batches(ranks, training.samples_per_step(ranks))
    lines = [f"stage   memory a rank   sent a step      on {ranks} rank{'s' * (ranks > 1)}, in {training.dtype}"]
    for level in range(4 if ranks > 1 else 1):
        plans = plan_buckets(policy, parameters, units, stage, level)
        memory, sent = state_bytes(plans, level, shards, slots), sent_bytes(plans, level, shards, ranks, micro_batches)
        lines.append(f"{level:>5}{memory / 1e9:>13.3f} GB{sent / 1e9:>11.3f} GB")
    total, trained = (sum(plan.elements for plan in plans if plan.trainable or all_) for all_ in (True, False))
    heading = f"{config.model.model_type}: {total:,} parameters, {trained:,} trained"
    return [
        heading,
        *lines,
        "Memory is weights, gradients and optimizer state. Activations and frozen encoders come on top.",
    ]
