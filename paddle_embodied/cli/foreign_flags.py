"""LoongForge's flags that are not ours: those that translate, and those refused with what replaces them."""

import argparse
from typing import Any

from paddle_embodied.core.errors import UserError, require

_STAGES = {"ddp": 0, "fsdp": 3, "hsdp": 3}
_TRAINERS = ("FinetuneTrainer", "GrootN1d6Trainer", "GrootN1d7Trainer", "LingBotFinetuneTrainer")
_FUSED_OPTIMIZERS = ("TorchFusedAdamW", "TEFusedAdamW", "ApexFusedAdamW")

# What to do instead -> the flags, without their dashes.
REFUSED = {
    "The version is found from the files.": "lerobotdataset-version",
    "Video is decoded by PyAV, through the frame cache (data.frame_cache_gb).": "video-backend",
    "Each family brings its own windows and transforms.": "dataset-strategy",
    "Datasets are always read lazily, in place.": "streaming",
    "Choose episodes with data.episodes and --validation-episodes.": "split",
    "Give the whole path to --dataset-path.": "data-root-dir",
    "Use data.embodiment.": "robot-type",
    "Use data.instruction.": "task-name",
    "A sample's randomness always comes from --seed, whichever worker loads it.": "dataloader-seed-workers",
    "Checkpoints are sharded safetensors, and `export` joins them.": "save-format",
    "Set NVIDIA_TF32_OVERRIDE=0 in the environment.": "disable-tf32",
    "Every row of metrics.jsonl has the timings and the global loss; see --log-interval.": (
        "detail-log-interval timing-log-level loss-log-rank tensorboard-queue-size"
    ),
    "Use --profile.": "use-pytorch-profiler use-nsys-profiler",
    "Models are always built shard by shard.": "init-on-meta",
    "Use --dtype; master weights are always float32.": (
        "fsdp-original-param-dtype fsdp-unsharded-param-dtype fsdp-reduce-dtype fsdp-cast-forward-inputs "
        "zero-master-param-dtype ddp-comm-hook ddp-comm-hook-logging"
    ),
    "Use --sharding-stage; a policy's ParallelPlan names its units, and gathers are prefetched.": (
        "fsdp-reshard-default fsdp-reshard-root fsdp-reshard-module-overrides fsdp-wrap-modules fsdp-no-wrap-modules "
        "fsdp-min-num-params fsdp-leftover-min-num-params fsdp-forward-prefetch-distance "
        "fsdp-backward-prefetch-distance"
    ),
    "Use --sharding-stage; buckets, unused parameters and the first broadcast need no settings.": (
        "ddp-find-unused-parameters ddp-static-graph ddp-skip-all-reduce-unused-params ddp-broadcast-buffers "
        "ddp-init-sync ddp-bucket-cap-mb ddp-bucket-cap-mb-list ddp-gradient-as-bucket-view ddp-batched-grad-copy "
        "dynamo-optimize-ddp zero-parameters-as-bucket-view"
    ),
    "Use --cuda-graphs, which records each micro-batch whose shapes come again.": (
        "cuda-graph-impl cuda-graph-scope cuda-graph-warmup-steps cuda-graph-pad-length cuda-graph-ddp-sync-in-graph "
        "cuda-graph-grad-sync-bucket-mb cuda-graph-grad-sync-impl cuda-graph-grad-sync-dtype"
    ),
}


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        raise UserError(f"{option_string} is not used here. {self.const}")


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--distributed-strategy", choices=_STAGES, help="ddp is stage 0; fsdp and hsdp are stage 3.")
    parser.add_argument("--zero-optimizer", action=argparse.BooleanOptionalAction, help="With ddp: stage 1.")
    for instead, names in REFUSED.items():
        flags = [prefix + name for name in names.split() for prefix in ("--", "--no-")]
        parser.add_argument(*flags, action=_Refuse, nargs="?", const=instead, help=argparse.SUPPRESS)


def translated(arguments: argparse.Namespace, flags: dict[str, Any]) -> dict[str, Any]:
    strategy = arguments.distributed_strategy
    require(flags.get("optimizer") not in _FUSED_OPTIMIZERS, "Use --optimizer AdamW, which is always fused.")
    if flags.get("trainer_type") in _TRAINERS:  # one trainer serves every family
        flags = flags | {"trainer_type": "default"}
    if not strategy and not arguments.zero_optimizer:
        return flags
    require(not arguments.zero_optimizer or strategy in (None, "ddp"), "--zero-optimizer goes with ddp only.")
    require(strategy != "hsdp" or "hsdp_shard_size" in flags, "--distributed-strategy hsdp needs --hsdp-shard-size.")
    stage = 1 if arguments.zero_optimizer else _STAGES[strategy]
    require(
        str(flags.get("sharding_stage", stage)) == str(stage),
        f"--distributed-strategy means stage {stage} here, and --sharding-stage says otherwise. Give one of them.",
    )
    return flags | {"sharding_stage": stage}
