"""The settings of a run. Each field of `TrainingConfig` is also a command-line flag."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from typing_extensions import Self

from paddle_embodied.core.errors import require
from paddle_embodied.core.files import as_json
from paddle_embodied.core.settings import setting
from paddle_embodied.robots.conventions import Conventions

Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "lambda_linear",
]


@dataclass(frozen=True)
class ModelConfig:
    """The base of every family's `model:` section."""

    model_type: str = setting("", "The family, as given to `register_model`.")
    tokenizer: str = setting("builtin", "A folder or hub name with tokenizer.json, or `builtin` or `bytes`.")
    _: dataclasses.KW_ONLY
    advantage_guidance: float | None = setting(
        None,
        "After data.advantage_key: 1 asks for good actions, more adds guidance, and 0 asks for none.",
        least=0,
        inherit=False,
    )
    adapter_base: str | None = setting(
        None, "For a LeRobot LoRA run: the policy that it started from, if that has moved.", inherit=False
    )


@dataclass(frozen=True)
class ReaderConfig:
    """How to read one dataset."""

    action_keys: tuple[str, ...] | None = setting(None, "Columns joined into the action, where `action` is absent.")
    state_keys: tuple[str, ...] | None = setting(None, "Columns joined into the state.")
    action_names: tuple[str, ...] | None = setting(None, "Picks and orders the action's dimensions, or names them.")
    state_names: tuple[str, ...] | None = setting(None, "Picks and orders the state's dimensions, or names them.")
    cameras: tuple[str, ...] | None = setting(None, "Cameras to use, in order. Unset: a fixed view, then by name.")
    rename_cameras: dict[str, str] = setting({}, "Maps a camera's name in the files to the name that the model sees.")
    episodes: tuple[int, ...] | None = setting(None, "Use only these episodes.")
    exclude_episodes: tuple[int, ...] = setting((), "Leave these episodes out.")
    instruction: str | None = setting(None, "Replaces the instruction of every episode.")
    instruction_key: str | None = setting(None, "The column of instructions. Unset: modality.json's, or `task_index`.")
    embodiment: str | None = setting(None, "The robot's name. Unset: the dataset's `robot_type`.")
    fps: float | None = setting(None, "Frames a second. Unset: what the files say.", least=0.01, most=1e6)
    frame_stride: int = setting(1, "Read every n-th frame, to bring datasets to one rate.", least=1)
    color_order: Literal["rgb", "bgr"] = setting("rgb", "`bgr` swaps red and blue, for frames stored that way.")
    flip: Literal["none", "vertical", "horizontal", "both"] = setting("none", "Mirrors every frame as it is read.")
    _: dataclasses.KW_ONLY
    validation_ids: tuple[int, ...] = setting((), "Hold these episodes out for validation.")
    skip_idle: bool = setting(False, "Start no sample where the robot stands still for 7 frames or more.")
    idle_tolerance: float = setting(1e-3, "With skip_idle: a smaller share of a joint's range is no move.", least=0)
    weight_key: str | None = setting(None, "A column of weights. Frames are drawn in proportion to it.")
    weight_mode: Literal["value", "progress"] = setting(
        "value", "`progress`: the column rises from 0 to 1 through a task, and a frame's weight is its gain."
    )
    advantage_key: str | None = setting(None, "A column that is above 0 on good frames. The prompt then says so.")
    advantage_dropout: float = setting(0.3, "The share of samples whose prompt has no such label.", least=0, most=1)
    scores_file: str | None = setting(None, "A Parquet file with those columns, if the dataset's tables lack them.")
    subtask_key: str | None = setting(None, "The column of subtasks, such as language_persistent, for π0.5.")


@dataclass(frozen=True, init=False)
class MixedDataset(ReaderConfig):
    """One entry of `data.mixture`. It inherits the reading keys that it does not set from the `data:` section."""

    path: str = setting("", "A folder, file or hub name.")
    format: str = setting("auto", "As `--dataset-format`, or `conversations` for a JSONL file.")
    weight: float | None = setting(None, "Its share of the samples. Unset on every entry: by size.", least=1e-9)
    own_keys: tuple[str, ...] = ()  # the reading keys that it sets
    refused_settings: ClassVar[dict[str, str]] = {"own_keys": "An entry keeps each key that it sets. Leave it out."}

    def __init__(
        self,
        *,
        path: str = "",
        format: str = "auto",
        weight: float | None = None,
        own_keys: tuple[str, ...] | None = None,
        **reading: Any,
    ) -> None:
        # A value alone cannot show whether `flip: none` was written or left out, so the written keys are recorded.
        super().__init__(**reading)
        own_keys = tuple(sorted(reading)) if own_keys is None else own_keys
        vars(self).update(path=path, format=format, weight=weight, own_keys=own_keys)

    @staticmethod
    def written(values: Mapping[str, Any], own_keys: Collection[str]) -> dict[str, Any]:
        """An entry's values as a YAML file has them: without those that it inherits."""
        defaults = as_json(vars(ReaderConfig()))
        is_inherited = {
            key: key not in own_keys and as_json(values.get(key)) == value for key, value in defaults.items()
        }
        return {key: value for key, value in values.items() if key != "own_keys" and not is_inherited.get(key)}

    def inheriting(self, section: ReaderConfig) -> Self:
        """With the section's value for each reading key that this entry does not set."""
        defaults = vars(ReaderConfig())
        unset = [key for key, value in defaults.items() if key not in self.own_keys and getattr(self, key) == value]
        return dataclasses.replace(self, **{key: getattr(section, key) for key in unset})


@dataclass(frozen=True)
class DummyConfig:
    """The shape of `--dataset-format dummy`."""

    cameras: int = setting(2, "Cameras.", least=1)
    image_size: tuple[int, int] = setting((64, 64), "Height and width.")
    state_dim: int = setting(8, "Width of the state.", least=1)
    action_dim: int = setting(7, "Width of the action.", least=1)
    words: tuple[int, int] = setting((2, 12), "Fewest and most words in an instruction.")
    episode_frames: tuple[int, int] = setting((10, 30), "Fewest and most frames in an episode.")


@dataclass(frozen=True)
class Augmentation:
    """Random changes to the training images. An amount that is unset is the preset's."""

    preset: Literal["none", "openpi"] = setting(
        "none", "`openpi`: crop 0.95, rotation 5, brightness 0.3, contrast 0.4 and saturation 0.5."
    )
    crop: float | None = setting(None, "The share of each side that is kept, in fixed views.", least=0.1, most=1)
    rotation: float | None = setting(None, "The largest turn of a fixed view, in degrees.", least=0, most=180)
    brightness: float | None = setting(None, "The largest change of brightness, as a share.", least=0, most=1)
    contrast: float | None = setting(None, "The same for contrast.", least=0, most=1)
    saturation: float | None = setting(None, "The same for saturation.", least=0, most=1)
    hue: float | None = setting(None, "The largest change of hue, as a share of the circle.", least=0, most=0.5)


@dataclass(frozen=True)
class DataConfig(ReaderConfig):
    """The `data:` section."""

    mixture: tuple[MixedDataset, ...] = setting((), "Several datasets, instead of `--dataset-path`.")
    match_datasets: bool = setting(True, "Give one robot's datasets one order of joints, and refuse other differences.")
    augment: bool = setting(True, "Apply `augmentation`, and the family's own random crops and colour changes.")
    frame_cache_gb: float = setting(8.0, "Disk for decoded, resized frames. 0 turns the cache off.", least=0, most=1e6)
    conventions: Conventions = setting(Conventions(), "What evaluation must know of this data, beyond what it shows.")
    shuffle_window: int | None = setting(
        None,
        "Shuffle only about this many samples at a time, so that their frames fit the cache. 0: all. Unset: all, "
        "unless video with long gaps between keyframes outgrows the cache.",
        least=0,
    )
    jpeg_quality: int | None = setting(
        None, "Pass resized frames through JPEG, so that the cache holds about ten times as many.", least=1, most=100
    )
    dummy: DummyConfig = setting(DummyConfig(), "The shape of dummy data.")
    _: dataclasses.KW_ONLY
    augmentation: Augmentation = setting(Augmentation(), "Random changes to the training images.")
    relative_actions: bool = setting(False, "Learn every joint but the grippers as an offset from the present state.")


@dataclass(frozen=True)
class TrainingConfig:
    """The `training:` section."""

    # Run
    train_iters: int = setting(150_000, "Optimizer steps.", least=1)
    output_dir: str = setting("outputs/default", "The run's folder.")
    per_device_batch_size: int | None = setting(None, "Samples in a rank's micro-batch. Unset: 4.", least=1)
    gradient_accumulation_steps: int = setting(1, "Micro-batches a step on each rank.", least=1)
    global_batch_size: int | None = setting(None, "Samples a step over all ranks, instead of the product.", least=1)
    seed: int = setting(3047, "Seeds the weights, the order of samples, noise and augmentation.", least=0)
    set_seed_by_rank: bool = setting(True, "Give each rank its own dropout masks.")
    deterministic_mode: bool = setting(False, "Use deterministic GPU kernels. CPU runs always repeat.")
    loss_spike_threshold: float = setting(100.0, "Skip a step whose loss is above this.")
    check_for_nan_in_loss_and_grad: bool = setting(True, "Skip a step whose loss or gradient is not finite.")
    max_skipped_steps: int = setting(50, "Stop after this many skipped steps in a row.", least=1)
    manual_gc: bool = setting(False, "Turn Python's automatic garbage collection off.")
    manual_gc_interval: int = setting(0, "With --manual-gc, collect every N steps.", least=0)
    trainer_type: str = setting("default", "A name given to `register_trainer`.")
    device: str = setting("auto", "cpu, gpu, xpu or a plug-in's name, such as npu. `auto` is Paddle's default.")
    compile: bool = setting(False, "Compile the element-wise operations, with CINN if Paddle has it. For GPUs.")
    cuda_graphs: bool = setting(False, "Replay batches of the same shapes as CUDA graphs. Not at stage 3.")
    # Learning rate
    lr_base: float = setting(2.5e-5, "Peak learning rate.", least=0)
    lr_group: dict[str, float] = setting({}, "Rates by layer path, as a.b=1e-4,a=1e-5. The first match wins.")
    lr_delay: dict[str, int] = setting({}, "Layer paths whose rate is 0 for their first steps, as a.b=1000.")
    lr_decay_style: Schedule = setting("cosine_with_min_lr", "The schedule.")
    min_lr: float = setting(1e-6, "Floor of the `*_with_min_lr` schedules.", least=0)
    lr_warmup_iters: int = setting(2000, "Warm-up steps. Unset, they shrink with a shorter run.", least=0)
    lr_decay_iters: int | None = setting(None, "Length of the schedule. Unset: --train-iters.", least=1)
    lambda_f_max: float = setting(0.4, "`lambda_linear`: peak multiplier.", least=0)
    lambda_f_min: float = setting(0.0, "`lambda_linear`: final multiplier.", least=0)
    lambda_f_start: float = setting(0.0, "`lambda_linear`: first multiplier.", least=0)
    lambda_cycle_length: int = setting(10_000, "`lambda_linear`: steps to the final multiplier.", least=1)
    lr_end: float = setting(1e-7, "`polynomial`: final rate.", least=0)
    polynomial_power: float = setting(1.0, "`polynomial`: the power.", least=0)
    num_cycles: int = setting(1, "`cosine_with_restarts`: cycles.", least=1)
    # Optimizer
    optimizer: str = setting("AdamW", "AdamW, Adam, SGD, Momentum, Muon, or a name given to `register_update_rule`.")
    optimizer_options: dict[str, float] = setting({}, "The update rule's own options, as momentum=0.9.")
    adam_beta1: float = setting(0.9, "Decay of the first moment.", least=0, most=0.999999)
    adam_beta2: float = setting(0.95, "Decay of the second moment.", least=0, most=0.999999)
    adam_eps: float = setting(1e-8, "Added to the root of the second moment.", least=1e-30)
    weight_decay: float = setting(0.01, "Decoupled for AdamW and Muon, an L2 term for Adam and SGD.", least=0)
    weight_decay_grouping: Literal["all", "bias_norm"] = setting("all", "`bias_norm` exempts biases and norm layers.")
    clip_grad: float = setting(1.0, "Limit of the global gradient norm. 0 only measures it.")
    ema_decay: float | None = setting(None, "Keep a moving average of the weights, and serve it.", least=0, most=1)
    # Data
    dataset_path: str | None = setting(None, "A folder, file or hub name.")
    dataset_format: str = setting("auto", "lerobot, hdf5, zarr, dummy or a reader of yours. `auto` looks at the files.")
    num_samples: int = setting(100, "Frames in the dummy dataset.", least=1)
    num_workers: int = setting(2, "Loading processes on each rank. 0 loads in the trainer.", least=0)
    dataloader_multiprocessing_context: Literal["spawn", "fork", "forkserver"] = setting("spawn", "How workers start.")
    sampler_shuffle: bool = setting(True, "Shuffle each epoch.")
    distributed_sampler_mode: Literal["balanced", "cyclic", "block"] = setting(
        "balanced", "How a global batch is split among ranks: by cost, one by one, or in runs."
    )
    batch_drop_last: bool = setting(False, "Drop an epoch's last samples instead of filling up from the next epoch.")
    validation_episodes: int = setting(0, "Episodes of each dataset held out for validation.", least=0)
    eval_interval: int = setting(1000, "Steps between validations. There is also one at the end.", least=1)
    eval_samples: int = setting(256, "Held-out samples in a validation.", least=1)
    # Checkpoints
    pretrained_checkpoint: str | None = setting(
        None, "Where to start: a run, an export, or a published policy's folder or hub name."
    )
    statistics: Literal["checkpoint", "data"] | None = setting(
        None, "For a robot that the checkpoint knows. Unset: `checkpoint`, unless the family's authors recompute them."
    )
    resume: bool = setting(False, "Continue the run in --output-dir. What is not given comes from it.")
    save_interval: int = setting(10_000, "Steps between checkpoints. 0 saves nothing, not even at the end.", least=0)
    keep_last: int = setting(0, "Checkpoints to keep. 0 keeps all.", least=0)
    async_save: bool = setting(False, "Write checkpoints in the background.")
    save_training_state: bool = setting(True, "Also save the optimizer, which --resume needs.")
    # Freezing, LoRA, recomputation
    freeze_modules: tuple[str, ...] = setting((), "Layer paths to freeze; `*` stands for one segment.")
    use_lora: bool = setting(False, "Freeze the model and train low-rank adapters.")
    lora_r: int = setting(16, "Rank of the adapters.", least=1)
    lora_alpha: float = setting(32.0, "An adapter's output is scaled by alpha / r.", least=0)
    lora_dropout: float = setting(0.0, "Dropout on an adapter's input.", least=0, most=0.99)
    lora_target_modules: tuple[str, ...] | None = setting(None, "Path endings to adapt. Unset: the family's list.")
    lora_modules_to_save: tuple[str, ...] | None = setting(None, "Layers trained in full. Unset: the family's list.")
    lora_bias: Literal["none", "all", "lora_only"] = setting("none", "Which biases train beside the adapters.")
    lora_init: Literal["true", "gaussian"] = setting("true", "How A starts: uniform, or normal with deviation 1/r.")
    recompute: bool = setting(False, "Recompute the family's blocks in the backward pass.")
    activation_checkpoint_module_patterns: tuple[str, ...] = setting((), "Layer paths to recompute.")
    activation_checkpoint_skip_modules: tuple[str, ...] = setting((), "Layer paths never to recompute.")
    # Logging
    log_interval: int = setting(1, "Steps between rows of metrics.jsonl.", least=1)
    preview_interval: int = setting(0, "Steps between videos of predicted and real clips. 0: none.", least=0)
    visualdl: bool = setting(True, "Log to VisualDL, in the run's folder.")
    tensorboard_dir: str | None = setting(None, "Also log to TensorBoard there.")
    wandb_mode: Literal["disabled", "online", "offline"] = setting("disabled", "Also log to Weights & Biases.")
    wandb_project: str = setting("paddle-embodied", "The Weights & Biases project.")
    profile: bool = setting(False, "Print where some steps' time went, and write their trace to profile/.")
    profile_step_start: int = setting(10, "The first step traced.", least=1)
    profile_step_end: int = setting(12, "The last step traced.", least=1)
    profile_ranks: tuple[int, ...] = setting((0,), "The ranks traced.")
    profile_output_dir: str | None = setting(None, "Write traces there instead.")
    # Parallelism
    sharding_stage: int = setting(0, "1 shards the optimizer, 2 gradients too, 3 parameters too.", least=0, most=3)
    hsdp_shard_size: int | None = setting(None, "Shard inside groups of this size, and sum across them.", least=1)
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Of weights and products. `auto` is bfloat16 on an accelerator that has it, and otherwise float32."
    )
    rank_timeout: float = setting(1800.0, "Seconds to wait for a late rank or loading worker.", least=1)
    # The best checkpoints
    eval_action_samples: int = setting(32, "Held-out samples whose actions are predicted and scored.", least=0)
    keep_best: int = setting(0, "Also keep this many checkpoints with the best validation. See RUN/best.", least=0)
    best_by: Literal["action_error", "loss"] | None = setting(
        None, "What --keep-best compares. Unset: the action error, if validation measures it."
    )

    def __post_init__(self) -> None:
        recomputes = self.recompute or self.activation_checkpoint_module_patterns
        require(
            not self.cuda_graphs or (self.sharding_stage < 3 and not recomputes),
            "--cuda-graphs cannot record stage 3 or recomputation. Turn it off, or use stage 2 without recomputing.",
        )
        require(
            self.hsdp_shard_size is None or self.sharding_stage > 0,
            "--hsdp-shard-size needs something to shard: add --sharding-stage 1, 2 or 3.",
        )
        require(not self.keep_best or self.save_interval, "--keep-best needs a --save-interval above 0.")
        require(
            not self.profile or self.profile_step_start <= min(self.profile_step_end, self.train_iters),
            "--profile-step-start must not be past --profile-step-end or --train-iters.",
        )

    def with_dtype(self, prefers_bfloat16: bool) -> Self:
        """With `auto` settled for a device."""
        settled = "bfloat16" if prefers_bfloat16 else "float32"
        return dataclasses.replace(self, dtype=settled) if self.dtype == "auto" else self  # type: ignore[arg-type]

    def samples_per_step(self, ranks: int) -> int:
        return self.global_batch_size or (self.per_device_batch_size or 4) * self.gradient_accumulation_steps * ranks

    def micro_batches(self, ranks: int, batch_size: int) -> int:
        """On each rank. Beside a global batch size, the per-device size is a limit that accumulation keeps to."""
        needed = -(-batch_size // (ranks * self.per_device_batch_size)) if self.per_device_batch_size else 1
        return max(needed, self.gradient_accumulation_steps)


@dataclass(frozen=True)
class Choices:
    """Where the settings that `load_config` returned came from."""

    own: Mapping[str, Any]  # the user's, by section, as they were written
    recipe: Mapping[str, Any]  # the model settings of a shipped recipe
    loaded: Mapping[str, Any]  # the result, against which later changes in Python are found
    usual_iters: int  # the length of run for which the schedule was written. 0 if it is a stored run's


@dataclass(frozen=True)
class RunConfig:
    model: ModelConfig
    data: DataConfig
    training: TrainingConfig
    choices: Choices | None = dataclasses.field(default=None, compare=False, repr=False)  # None: all are the user's

    def to_dict(self) -> dict[str, Any]:
        values = {section: dataclasses.asdict(getattr(self, section)) for section in ("model", "data", "training")}
        values["data"]["mixture"] = tuple(
            MixedDataset.written(own, own["own_keys"]) for own in values["data"]["mixture"]
        )
        return values
