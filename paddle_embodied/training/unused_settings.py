"""Finds the training settings that the user gave, and that do nothing in the chosen mode."""

from collections.abc import Collection, Iterator

from paddle_embodied.core.config import TrainingConfig
from paddle_embodied.distributed.sharding.update_rules import UPDATE_RULES, options_of
from paddle_embodied.training.preparing import ADAM_SETTINGS

_SCHEDULE_SETTINGS = {
    "min_lr": ("cosine_with_min_lr", "cosine_warmup_with_min_lr"),
    "lr_end": ("polynomial",),
    "polynomial_power": ("polynomial",),
    "num_cycles": ("cosine_with_restarts",),
    "lambda_f_max": ("lambda_linear",),
    "lambda_f_min": ("lambda_linear",),
    "lambda_f_start": ("lambda_linear",),
    "lambda_cycle_length": ("lambda_linear",),
}
_WITHOUT_LENGTH = ("constant", "constant_with_warmup", "inverse_sqrt", "lambda_linear")
_LORA = ("r", "alpha", "dropout", "target_modules", "modules_to_save", "bias", "init")


def _idle_settings(config: TrainingConfig) -> Iterator[tuple[list[str], str]]:
    """Settings that this config ignores, whatever their values, and why."""
    style, options = config.lr_decay_style, options_of(UPDATE_RULES[config.optimizer])
    ignored = [name for name, styles in _SCHEDULE_SETTINGS.items() if style not in styles]
    if style in _WITHOUT_LENGTH:
        ignored.append("lr_decay_iters")
    if style == "constant" and config.lr_warmup_iters:
        ignored.append("lr_warmup_iters")
    yield ignored, f"with --lr-decay-style {style}"
    yield [name for name, option in ADAM_SETTINGS.items() if option not in options], f"with {config.optimizer}"
    overridden = [name for name, option in ADAM_SETTINGS.items() if option in config.optimizer_options]
    yield overridden, "where --optimizer-options gives the same value"
    if not config.weight_decay:
        yield ["weight_decay_grouping"], "with --weight-decay 0"
    if not config.use_lora:
        yield [f"lora_{name}" for name in _LORA], "without --use-lora"
    if not config.recompute and not config.activation_checkpoint_module_patterns:
        yield ["activation_checkpoint_skip_modules"], "without --recompute"
    if not config.keep_best:
        yield ["best_by"], "without --keep-best"
    if not config.manual_gc:
        yield ["manual_gc_interval"], "without --manual-gc"
    if not config.profile:
        yield ["profile_step_start", "profile_step_end", "profile_ranks", "profile_output_dir"], "without --profile"
    if config.wandb_mode == "disabled":
        yield ["wandb_project"], "without --wandb-mode"
    if not config.save_interval:
        yield ["keep_last", "async_save", "save_training_state"], "with --save-interval 0"
    if config.dataset_path and config.dataset_format != "dummy":
        yield ["num_samples"], "without --dataset-format dummy"
    if not config.num_workers:
        yield ["dataloader_multiprocessing_context"], "with --num-workers 0"


def unused_settings(config: TrainingConfig, given: Collection[str] | None, validates: bool) -> list[str]:
    """One sentence for each cause. Without `given`, what differs from its default counts as given."""
    idle = list(_idle_settings(config))
    if given is None:
        given = [name for name, default in vars(TrainingConfig()).items() if getattr(config, name) != default]
    if not validates:
        idle.append(
            (
                ["eval_interval", "eval_samples", "eval_action_samples"],
                "without held-out data: add --validation-episodes",
            )
        )
    sentences = []
    for names, cause in idle:
        flags = [f"--{name.replace('_', '-')}" for name in names if name in given]
        if flags:
            sentences.append(f"{' and '.join(flags)} {'does' if len(flags) == 1 else 'do'} nothing {cause}.")
    return sentences
