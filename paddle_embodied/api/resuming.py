"""A resumed run is the same run: what its command leaves out is its checkpoint's, and little else may differ."""

import dataclasses
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from paddle_embodied.api.choices import given_settings, require_same_family, with_choices
from paddle_embodied.api.origin import config_of
from paddle_embodied.core.config import DataConfig, MixedDataset, RunConfig, TrainingConfig
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.layouts import Origin
from paddle_embodied.core.registry import canonical
from paddle_embodied.data.mixture import readings_of

logger = logging.getLogger(__name__)

# The checkpoint's tensors would be dropped, or would mean something else, under other values of these.
_FIXED = ("optimizer", "freeze_modules", "use_lora", "lora_r", "lora_alpha", "lora_target_modules")
_FIXED += ("lora_modules_to_save", "lora_bias")  # type: ignore[assignment]
_FIXED_BY_BEST = ("eval_samples", "eval_action_samples")  # earlier scores could not be compared with later ones
_FIXED_READING = ("flip", "color_order")  # the episodes' fingerprints show any change of their numbers
_READ_AT_THE_START = ("pretrained_checkpoint", "statistics", "lora_init")
_BATCH = {"global_batch_size", "per_device_batch_size", "gradient_accumulation_steps"}


def resumed_config(asked: RunConfig, origin: Origin, ranks: int) -> RunConfig:
    saved, given = config_of(origin), given_settings(asked)
    require_same_family(asked.model.model_type, saved, origin.name)
    require(
        saved.training.save_training_state,
        f"{origin.name} has no optimizer state. Start a new run from it with --pretrained-checkpoint.",
    )
    chosen = {key: value for key, value in given["training"].items() if key not in _READ_AT_THE_START}
    chosen |= {"resume": True, "output_dir": asked.training.output_dir}
    config = with_choices(saved, given | {"training": chosen})
    config = _with_stored_readings(config, saved)
    training = _in_new_place(config.training, saved.training, chosen, ranks)
    config = dataclasses.replace(config, training=training)
    _require_same_state(config, saved, origin.name)
    changed = [key for key in changed_settings(config, saved) if key not in ("resume", "output_dir")]
    logger.info(f"Resuming from {origin.name}" + (f", with new {brief(changed)}." if changed else "."))
    return config


def changed_settings(config: RunConfig, saved: RunConfig) -> list[str]:
    """Keys of `data:` and of `training:`."""
    before, now = saved.to_dict(), config.to_dict()
    return [
        key for section in ("data", "training") for key in now[section] if now[section][key] != before[section][key]
    ]


def resumed_batch_size(config: RunConfig, origin: Origin, ranks: int) -> int:
    """It stays the same on any number of ranks, unless the user asks for another."""
    is_changed = _BATCH & set(changed_settings(config, config_of(origin)))
    return config.training.samples_per_step(ranks) if is_changed else origin.resumed.state["batch_size"]


def _in_new_place(now: TrainingConfig, saved: TrainingConfig, given: Collection[str], ranks: int) -> TrainingConfig:
    """Settings that the run brings along follow it to another folder, number of ranks or length."""
    changes: dict[str, Any] = {}
    for key in ("tensorboard_dir", "profile_output_dir"):
        if (path := getattr(saved, key)) and Path(path).is_relative_to(saved.output_dir):
            changes[key] = str(now.output_dir / Path(path).relative_to(saved.output_dir))
    if ranks % (saved.hsdp_shard_size or 1):
        changes["hsdp_shard_size"] = None
    if saved.lr_decay_style == "lambda_linear" and saved.train_iters <= saved.lambda_cycle_length:
        changes["lambda_cycle_length"] = max(saved.lambda_cycle_length, now.train_iters)
    return dataclasses.replace(now, **{key: value for key, value in changes.items() if key not in given})


def _require_same_state(config: RunConfig, saved: RunConfig, where: str) -> None:
    now, before = config.training, saved.training
    fixed = [*_FIXED, *(_FIXED_BY_BEST if before.keep_best else ())]
    if None in (now.ema_decay, before.ema_decay):
        fixed.append("ema_decay")
    now = dataclasses.replace(now, optimizer=before.optimizer) if _is_same_rule(now, before) else now
    changed = [f"{key}={getattr(before, key)}" for key in fixed if getattr(now, key) != getattr(before, key)]
    for key in _FIXED_READING:
        old, new = ([getattr(reading, key) for reading in readings_of(item.data)] for item in (saved, config))
        if sorted(old) != sorted(new) and len(old) == len(new):
            changed.append(f"{key}={brief(dict.fromkeys(old))}")
    require(
        not changed,
        f"{where} was trained with {brief(changed)}, and a resume cannot change that. Leave it out, or start a new run "
        "from it with --pretrained-checkpoint.",
    )


def _is_same_rule(now: TrainingConfig, before: TrainingConfig) -> bool:
    return canonical(now.optimizer) == canonical(before.optimizer)


def _with_stored_readings(config: RunConfig, saved: RunConfig) -> RunConfig:
    """The command of a run from the first release says less than its migrated settings, and means the same."""
    data = config.data
    if len(data.mixture) == len(saved.data.mixture):
        entries = zip(data.mixture, saved.data.mixture, strict=True)
        data = dataclasses.replace(data, mixture=tuple(_kept_entry(*pair, data) for pair in entries))
    path = _kept_revision(config.training.dataset_path, saved.training.dataset_path)
    return dataclasses.replace(config, data=data, training=dataclasses.replace(config.training, dataset_path=path))


def _kept_revision(asked: str | None, saved: str | None) -> str | None:
    return saved if asked and saved == f"{asked}@main" else asked


def _kept_entry(asked: MixedDataset, saved: MixedDataset, section: DataConfig) -> MixedDataset:
    """An entry that was saved with no keys of its own inherited even those that it set to their default."""
    asked = dataclasses.replace(asked, path=_kept_revision(asked.path, saved.path) or "")
    if saved.own_keys or dataclasses.replace(asked, own_keys=()) != saved:
        return asked
    before, now = vars(saved.inheriting(section)), vars(asked.inheriting(section))
    if inherited := [f"{key}={before[key]}" for key in asked.own_keys if before[key] != now[key]]:
        logger.warning(
            f"{asked.path} goes on with {', '.join(inherited)}, which this run inherited from the `data:` section. "
            "A new run would use the entry's own values."
        )
    return saved
