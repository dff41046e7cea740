"""`train --dry-run`: what a run would hold and send, worked out without allocating the model."""

import collections
import contextlib
import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import paddle

from paddle_embodied.api import policies
from paddle_embodied.api.assembly import episodes_to_score, trainable_policy, warn_of_unused_settings
from paddle_embodied.api.configs import family_class
from paddle_embodied.api.datasets import plan_model
from paddle_embodied.api.dry_run import Activations, longest_batch, measure_activations
from paddle_embodied.api.trials import local_origin, try_data
from paddle_embodied.core.config import RunConfig
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.family import Batch
from paddle_embodied.core.layouts import Origin
from paddle_embodied.core.model import Model
from paddle_embodied.core.processors import EPISODES
from paddle_embodied.core.registry import TRAINERS
from paddle_embodied.core.sample import Draw, Robot
from paddle_embodied.data.mixture import readings_of, robots_of, scan_datasets
from paddle_embodied.distributed.sharding.partition import BucketPlan, find_units, plan_buckets
from paddle_embodied.nn.layers import frozen_matrices, narrow_parameters
from paddle_embodied.ops import devices
from paddle_embodied.training.preparing import recomputed_layers, sharding_stage, state_rules


def _model_for(robots: Sequence[Robot], config: RunConfig, origin: Origin) -> tuple[Model, Batch]:
    """Robot families need no tokenizer's files for their longest batch."""
    _, model, _ = plan_model(config, robots, origin, "builtin")
    return model, longest_batch(model)


def _model_and_batch(config: RunConfig, origin: Origin) -> tuple[Model, Batch | None]:
    """A batch of one sample. For conversations there is none without data."""
    training = config.training
    has_data = training.dataset_path or config.data.mixture or training.dataset_format != "auto"
    if EPISODES not in family_class(config.model.model_type).sample_kinds:
        if not has_data:
            return plan_model(config, [], origin, None)[1], None
        data, draw = try_data(config, origin), Draw(0, 0)
        costliest = max(range(len(data.train)), key=lambda index: data.train.cost(index, draw))
        return data.family, data.processor.collate([data.train.load(costliest, draw)], [draw])
    if training.dataset_path or config.data.mixture:
        data = try_data(config, origin)
        episodes_to_score(data)  # it refuses a --keep-best that has nothing to go by
        return data.family, longest_batch(data.family)
    if has_data:
        return _model_for(robots_of(scan_datasets(config.data, training)), config, origin)
    if origin.statistics:
        return _model_for(
            [robot for robot in origin.robots if robot.embodiment in origin.statistics][:1], config, origin
        )
    for width, cameras in itertools.product((7, 8, 14, 16, 20), (2, 3, 1)):  # common robots
        sizes = {f"camera_{index}": (256, 256) for index in range(cameras)}
        with contextlib.suppress(UserError):
            return _model_for([Robot(config.data.embodiment or "robot", sizes, width, width, 15.0)], config, origin)
    raise UserError("These settings fit no common robot. Give the dry run your data with --dataset-path.")


def _asks_for_validation(config: RunConfig) -> bool:
    names_episodes = any(reading.validation_ids for reading in readings_of(config.data))
    return bool(config.training.validation_episodes or names_episodes or getattr(config.data, "validation_path", None))


def _check_pretrained(name: str, origin: Origin, policy: Any, model: Model) -> str:
    """Pairs names and shapes as the run would."""
    matched = policies.match_for_training(origin, policy, model)
    if matched is None:
        return f"{name} is not downloaded by a dry run, so its settings and weights are not checked."
    return f"{name} fits, and gives {len(matched.found):,} of the model's {len(matched.shapes):,} tensors."


def _encoder_bytes(family: Model, config: RunConfig, on_accelerator: bool) -> int:
    if getattr(config.data, "feature_cache", None):
        return 0
    with paddle.LazyGuard():
        layers = [encoder.build() for encoder in family.encoders.values()]
    width = 2 if on_accelerator and config.training.dtype == "bfloat16" else 4
    return sum(width * math.prod(parameter.shape) for layer in layers for parameter in layer.parameters())


def _width(plan: BucketPlan) -> int:
    return 4 if plan.dtype == "float32" else 2


def _has_narrow(plans: Sequence[BucketPlan]) -> bool:
    """Gradients are then reduced after every micro-batch, at any stage."""
    return any(plan.trainable and plan.parameter_dtype == "bfloat16" for plan in plans)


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


def accelerator_peak(
    plans: Sequence[BucketPlan], stage: int, shards: int, slots: int, activations: float, accumulates: bool
) -> float:
    """An accelerator's allocator hands the memory of each unit's activations on to gradients, as the backward pass
    goes by. So unless gradients are kept from an earlier micro-batch, only the larger of the two counts."""
    held = gradients = 0.0
    in_use: dict[Any, float] = collections.defaultdict(float)  # by unit, or by bucket outside the units
    for index, plan in enumerate(plans):
        width, size, parts = _width(plan), plan.elements, shards if stage else 1
        computed = 4 if plan.parameter_dtype == "float32" else 2
        is_sharded = stage == 3 and plan.unit is not None
        held += 0 if is_sharded else width * size
        if plan.trainable:
            has_masters = plan.unit is not None
            held += 4 * (has_masters + slots) * size / parts
            gradients += 4 * size / (1 if accumulates and stage < 2 and not _has_narrow(plans) else parts)
            in_use[plan.unit or index] += (computed + width) * size  # its gradients, and the buffer that sends them
        elif is_sharded:
            held += width * size / shards
        if plan.on_demand:  # its weights, and at stage 3 those of the next unit on their way
            in_use[plan.unit] += (computed + width * is_sharded) * size
    usual, largest = statistics.median(in_use.values()), max(in_use.values())  # as of an embedding, at the end
    return held + max(activations + gradients * accumulates + usual, gradients + largest)


def sent_bytes(plans: Sequence[BucketPlan], stage: int, shards: int, ranks: int, micro_batches: int) -> float:
    total, share, copies = 0.0, (shards - 1) / shards, ranks // shards
    passes = micro_batches if stage >= 2 or _has_narrow(plans) else 1
    for plan in plans:
        size, is_sharded = plan.elements * _width(plan), stage == 3 and plan.unit is not None
        if stage == 0:
            total += 2 * size * (ranks - 1) / ranks * plan.trainable * passes
            continue
        total += size * share * (2 * micro_batches if is_sharded else plan.trainable)
        reductions = size * share * passes
        total += plan.trainable * (reductions + 2 * 4 * plan.elements / shards * (copies - 1) / copies)
    return total


def dry_run(config: RunConfig, ranks: int) -> list[str]:
    """`--device` need not be present, so that a run can be planned on another machine."""
    kind = devices.kind_of(config.training.device)
    config = dataclasses.replace(config, training=config.training.with_dtype(kind != "cpu"))
    with devices.find("cpu").in_use():
        return _plan(config, ranks, kind)


def _plan(config: RunConfig, ranks: int, kind: str) -> list[str]:
    on_accelerator = kind != "cpu"
    TRAINERS[config.training.trainer_type]  # an unknown one is an error here too
    training, origin = config.training, local_origin(config)
    warn_of_unused_settings(config, training, _asks_for_validation(config))
    family, batch = _model_and_batch(config, origin)
    policy = trainable_policy(family, training)
    start = [_check_pretrained(name, origin, policy, family)] if (name := training.pretrained_checkpoint) else []
    parameters = dict(policy.named_parameters())
    narrow = narrow_parameters(policy) if on_accelerator else ()
    stage = sharding_stage(policy, training, None, narrow, frozen_matrices(policy))
    units, shards = find_units(policy, stage.units), training.hsdp_shard_size or ranks
    require(ranks % shards == 0, f"--hsdp-shard-size {shards} must divide the {ranks} ranks. Give --nproc.")
    slots = sum(len(rule.slots) for rule in state_rules(training))
    batch_size = training.samples_per_step(ranks)
    micro_batches = training.micro_batches(ranks, batch_size)
    samples = -(-batch_size // (ranks * micro_batches))
    each = Activations(0, 0)
    if batch:
        each = measure_activations(policy, batch, recomputed_layers(policy, training), on_accelerator, training.dtype)
    activations, encoders = samples * sum(each), _encoder_bytes(family, config, on_accelerator)
    lines = [_row(["stage", "memory a rank", "state", "activations", "encoders", "sent a step"])]
    for level in range(4 if ranks > 1 else 1):
        plans = plan_buckets(policy, parameters, units, stage, level)
        parts = [state_bytes(plans, level, shards, slots), activations, encoders]
        peak = sum(parts)
        if on_accelerator:
            peak = encoders + accelerator_peak(plans, level, shards, slots, activations, micro_batches > 1)
        sizes = [peak, *parts, sent_bytes(plans, level, shards, ranks, micro_batches)]
        lines.append(_row([str(level), *(f"{size / 1e9:.3f} GB" for size in sizes)]))
    total, trained = (sum(plan.elements for plan in plans if plan.trainable or all_) for all_ in (True, False))
    counted = f"for {samples} of the longest samples" if batch else "not counted without --dataset-path"
    if batch and family.robots and not (training.dataset_path or config.data.mixture):
        robot = next(iter(family.robots.values()))
        counted += f" of an assumed robot, with {len(robot.cameras)} cameras and {robot.action_dim} actions"
    if on_accelerator:
        notes = "Gradients reuse their memory. Leave about a tenth more for the driver and for fragmentation."
    else:
        notes = "A CPU keeps them in float32. Python and Paddle take about 0.5 GB more."
    return [
        f"{config.model.model_type}: {total:,} parameters, {trained:,} trained",
        *lines,
        f"On {ranks} rank{'s' * (ranks > 1)} of --device {kind}, in {training.dtype}.",
        "State is weights, gradients and moments.",
        f"Activations are {counted}. {notes}",
        *start,
    ]


def _row(cells: Sequence[str]) -> str:
    return f"{cells[0]:>5}" + "".join(f"{cell:>15}" for cell in cells[1:])
