"""Puts a run together, in steps that each return a value: origin, data, policy, sharded optimizer, trainer."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import tempfile
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle

import paddle_embodied.training  # noqa: F401  (it registers the default trainer)
from paddle_embodied.api import policies
from paddle_embodied.api.choices import given_model_settings, given_settings
from paddle_embodied.api.datasets import RunData, open_run_data
from paddle_embodied.api.encoders import Encoders
from paddle_embodied.api.inheriting import starting_origin, with_backbone
from paddle_embodied.api.origin import resumed_origin
from paddle_embodied.api.resuming import resumed_batch_size, resumed_config
from paddle_embodied.api.step_inputs import StepInputs
from paddle_embodied.api.validation import ActionErrors, preview_hooks
from paddle_embodied.checkpoint.exporting import write_adapter
from paddle_embodied.checkpoint.matching import Matched
from paddle_embodied.checkpoint.native import RUN_FILE, write_description
from paddle_embodied.checkpoint.reading import Checkpoint
from paddle_embodied.checkpoint.retention import Retention
from paddle_embodied.checkpoint.saving import Saver
from paddle_embodied.core.config import RunConfig, TrainingConfig
from paddle_embodied.core.encoders import Encode
from paddle_embodied.core.errors import brief, require
from paddle_embodied.core.family import Batch
from paddle_embodied.core.files import write_json
from paddle_embodied.core.layouts import Origin
from paddle_embodied.core.model import Model
from paddle_embodied.core.registry import TRAINERS
from paddle_embodied.core.sample import Draw, SampleSource
from paddle_embodied.data.chains import episodes_in, sample_weights_of
from paddle_embodied.data.feature_cache import FeatureCache
from paddle_embodied.data.loader import (
    BatchMaker,
    BatchSplitter,
    LoadTimeout,
    load_and_encode_steps,
    load_steps,
    sample_namer,
)
from paddle_embodied.data.sampler import Sampler
from paddle_embodied.data.windows import Windows
from paddle_embodied.distributed.comm.world import World, world
from paddle_embodied.distributed.sharding.labels import replicate_batch
from paddle_embodied.distributed.sharding.models import shard
from paddle_embodied.nn.layers import frozen_matrices, narrow_parameters
from paddle_embodied.nn.lora import add_adapters
from paddle_embodied.ops import devices
from paddle_embodied.ops.arrays import upload_ahead
from paddle_embodied.serving.paddle_runner import PaddleRunner
from paddle_embodied.training import preparing, run_folder
from paddle_embodied.training.logs import open_logs
from paddle_embodied.training.previews import Previews
from paddle_embodied.training.running_statistics import batch_norms, running_statistics
from paddle_embodied.training.schedules import fitted_schedule
from paddle_embodied.training.trainer import Trainer
from paddle_embodied.training.unused_settings import unused_settings
from paddle_embodied.transforms.pipeline import Pipeline

logger = logging.getLogger(__name__)

CACHE_PROBES = 4  # samples of each source that are looked up in a feature cache before the first step


def assemble(asked: RunConfig, folder: Path, tokenizer: Any = None) -> "Run":
    """Call it on every rank. Whatever can be refused is refused before any weights are read."""
    ranks = world()
    config, origin = _start(asked, folder, ranks)
    training = config.training.with_dtype(_prepared_device(config.training).prefers_bfloat16())
    config = dataclasses.replace(config, training=training)
    trainer_class = TRAINERS[training.trainer_type]
    preparing.state_rules(training)  # an unknown optimizer or option is refused now
    mesh = ranks.mesh(training.hsdp_shard_size)
    data = open_run_data(config, tokenizer, origin, is_first=ranks.rank == 0)
    warn_of_unused_settings(asked, training, validates=bool(data.held_out))
    policy = trainable_policy(data.family, training)
    scored = episodes_to_score(data)
    preparing.enable_recomputation(policy, training)
    origin = with_backbone(origin, data.family)
    matched = policies.match_for_training(origin, policy, data.family)
    batches = _open_batches(data, origin)
    policy.encoders = batches.encoders
    optimizer = _shard(policy, matched, training, mesh)
    batch_size = (
        resumed_batch_size(config, origin, ranks.size) if origin.resumed else training.samples_per_step(ranks.size)
    )
    trainer = trainer_class(policy, optimizer, training, batch_size)
    trainer.hooks += preview_hooks(policy, batches.maker(data.held_out or data.train, False), training, folder)
    if scored is not None:
        trainer.action_errors = _action_errors(scored, batches, trainer)
    if batch_norms(policy):
        micro_batches = training.micro_batches(ranks.size, batch_size)
        require(
            batch_size >= ranks.size * micro_batches,
            f"This model has a batch norm, so each of {ranks.size} ranks needs a sample in each of its {micro_batches} "
            f"micro-batches. Raise --global-batch-size from {batch_size}.",
        )
    if origin.resumed:
        trainer.restore(origin.resumed)
    return Run(data.config, given_model_settings(asked), folder, origin, data, batches, policy, trainer, mesh)


def warn_of_unused_settings(asked: RunConfig, training: TrainingConfig, validates: bool) -> None:
    for sentence in unused_settings(training, given_settings(asked)["training"] if asked.choices else None, validates):
        logger.warning(sentence)


def _prepared_device(training: TrainingConfig) -> devices.Device:
    device = devices.select(training.device)
    if training.cuda_graphs:
        require(device.has_graphs, f"--cuda-graphs needs a GPU, and this run is on {device.name}. Leave it out.")
    if training.deterministic_mode:
        device.make_deterministic()
    if training.dtype == "bfloat16" and device.is_accelerator and not device.has_bfloat16():
        logger.warning(f"{device.name} has no bfloat16 products. Weights are stored in it, and computed in float32.")
    if training.device == "auto" and (advice := devices.unused_gpu()):
        logger.warning(f"{advice} To train on the CPU without this warning, give --device cpu.")
    return device


def _start(asked: RunConfig, folder: Path, ranks: World) -> tuple[RunConfig, Origin]:
    checkpoint = run_folder.checkpoint_to_resume(folder, ranks) if asked.training.resume else None
    if checkpoint is not None:
        origin = resumed_origin(checkpoint)
        return resumed_config(asked, origin, ranks.size), origin
    training = asked.training
    if asked.choices and asked.choices.usual_iters:
        training = fitted_schedule(training, given_settings(asked)["training"], asked.choices.usual_iters)
    return dataclasses.replace(asked, training=training), starting_origin(asked)


def episodes_to_score(data: RunData) -> Windows | None:
    """The held-out samples whose actions a validation predicts. A feature cache leaves it no encoders to do that."""
    training = data.config.training
    has_cache = getattr(data.config.data, "feature_cache", None)
    can_score = training.eval_action_samples and not has_cache
    scored = episodes_in(data.held_out) if can_score else None
    if training.keep_best:
        require(data.held_out, "--keep-best needs held-out data. Add --validation-episodes or data.validation_ids.")
        require(
            scored or training.best_by != "action_error",
            "--best-by action_error needs held-out robot episodes, --eval-action-samples above 0 and no "
            "data.feature_cache. Use --best-by loss.",
        )
    return scored


def _action_errors(source: Windows, batches: "Batches", trainer: Trainer) -> ActionErrors:
    data, training, ranks = batches.data, trainer.config, trainer.world
    pipeline = Pipeline(data.family, data.statistics, [Encode(batches.encoders.features)] if batches.encoders else [])
    computing = functools.partial(trainer.device.autocast, training.dtype)
    runner = PaddleRunner(trainer.policy, data.family, pipeline, computing=computing)
    at_once = -(-trainer.batch_size // (ranks.size * training.micro_batches(ranks.size, trainer.batch_size)))
    count = min(training.eval_action_samples, training.eval_samples)
    return ActionErrors(runner, source, count, ranks.rank, ranks.size, at_once)


def trainable_policy(model: Model, config: TrainingConfig) -> Any:
    """With adapters and freezing in place, and no memory behind its parameters yet."""
    policy = policies.build_lazily(model)
    if config.use_lora:
        with paddle.LazyGuard():
            add_adapters(policy, config)
    preparing.freeze_modules(policy, config)
    return policy


@dataclass(frozen=True)
class Batches:
    """All that turns a run's samples into batches."""

    data: RunData
    pipeline: Pipeline
    encoders: Encoders
    cache: FeatureCache | None  # of the encoders' features

    def maker(self, source: SampleSource, is_training: bool) -> BatchMaker:
        features = (self.cache or self.encoders).features_of if self.encoders else None
        augment = is_training and self.data.config.data.augment
        return BatchMaker(source, self.data.processor, self.pipeline, augment, features)


def _open_batches(data: RunData, origin: Origin) -> Batches:
    pipeline = Pipeline(data.family, data.statistics, augmentation=data.config.data.augmentation)
    encoders = Encoders(data.family, dtype=data.config.training.dtype)
    if origin.resumed:
        encoders.locate_as_in(origin.resumed.path)
    if origin.folder and (changed := encoders.changed_since(origin.folder)):
        message = f"{origin.name} was trained with other weights in its frozen encoders: {brief(changed)}."
        require(not origin.resumed, f"{message} Restore those.")
        logger.warning(message)
    folder = getattr(data.config.data, "feature_cache", None)
    batches = Batches(data, pipeline, encoders, encoders.cache(folder) if folder else None)
    if batches.cache is None:
        encoders.load()
        return batches
    batches.cache.check()
    for source in filter(None, (data.train, data.held_out)):
        for index in np.linspace(0, len(source) - 1, CACHE_PROBES).astype(int).tolist():
            batches.maker(source, source is data.train)([(index, Draw(0, 0))])
    return batches


def _shard(policy: Any, matched: Matched | None, training: TrainingConfig, mesh: Any) -> Any:
    """Returns the sharded optimizer. Each rank reads and keeps only the weights that its stage gives it."""
    narrow = narrow_parameters(policy) if devices.current().prefers_bfloat16() else ()
    stage = preparing.sharding_stage(policy, training, mesh, narrow, frozen_matrices(policy))
    source = policies.first_weights(matched, training.seed)
    return shard([policy], preparing.build_optimizer(policy, training), stage, mesh, source)


@dataclass(frozen=True)
class Run:
    """A run that is ready for its next step."""

    config: RunConfig
    chosen: Mapping[str, Any]  # the user's model settings, for a run that stops before its first checkpoint
    folder: Path
    origin: Origin
    data: RunData
    batches: Batches
    policy: Any
    trainer: Trainer
    mesh: Any

    def _steps(
        self, source: SampleSource, sampler: Sampler, steps: Iterable[int], is_training: bool
    ) -> Generator[list[Batch], None, None]:
        training, ranks = self.config.training, self.trainer.world
        micro_batches = training.micro_batches(ranks.size, self.trainer.batch_size)
        mode, is_coupled = training.distributed_sampler_mode, bool(batch_norms(self.policy))
        splitter = BatchSplitter(source, sampler.seed, ranks.rank, ranks.size, micro_batches, mode, is_coupled)
        orders = (splitter(step, sampler.indices(step)) for step in steps)
        workers = training.num_workers if is_training else 0
        load = load_and_encode_steps if self.batches.encoders and not self.batches.cache else load_steps
        maker = self.batches.maker(source, is_training)
        timeout = LoadTimeout(training.rank_timeout, self.trainer.stop_request.signal, sample_namer(source))
        loader = load(maker, orders, workers, training.dataloader_multiprocessing_context, timeout)
        with contextlib.closing(loader):
            uploaded = upload_ahead(loader) if self.trainer.device.is_accelerator else loader
            yield from (replicate_batch(batches, self.mesh) for batches in uploaded)

    def training_steps(self) -> Generator[list[Batch], None, None]:
        training, data, trainer = self.config.training, self.data, self.trainer
        sampler = data.sampler(trainer.batch_size, offset=trainer.samples - trainer.step * trainer.batch_size)
        trainer.inputs_of = StepInputs(self.batches.maker(data.train, False), sampler, trainer.world)
        return self._steps(data.train, sampler, range(trainer.step, training.train_iters), True)

    def _validation_steps(self) -> Generator[list[Batch], None, None]:
        """The same samples and noise every time."""
        source = self.data.held_out
        assert source is not None
        steps = math.ceil(min(self.config.training.eval_samples, len(source)) / self.trainer.batch_size)
        sampler = Sampler([len(source)], self.trainer.batch_size, 0, sample_weights=[sample_weights_of(source)])
        return self._steps(source, sampler, range(steps), False)

    def _describe(self, folder: Path, weights: Checkpoint) -> None:
        data, family = self.data, self.data.family
        before = self.origin.own_episodes
        if self.origin.resumed:  # its own records are kept only where they say more than the present ones
            now = {fingerprint for record in data.records for fingerprint in record.fingerprints}
            before = [record for record in before if not (record.fingerprints and now.issuperset(record.fingerprints))]
        history = self.origin.replace(trained_on=[*self.origin.trained_on, *before], own_episodes=data.records)
        write_description(folder, self.config, family, history)
        self.batches.encoders.describe(folder)
        if self.config.training.use_lora:
            trained = self.trainer.optimizer.trained_names
            write_adapter(folder / "adapter", weights, trained, family.weight_map(self.policy), self.config.training)

    def _saver(self) -> Saver | None:
        training, trainer = self.config.training, self.trainer
        if not training.save_interval:
            return None
        slots = trainer.slots if training.save_training_state else trainer.served_slots
        metric = f"val_{training.best_by or ('action_error' if trainer.action_errors else 'loss')}"
        retention = Retention(self.folder, training.keep_last, training.keep_best, metric, trainer.step)
        optimizer, earlier = trainer.optimizer, self.origin.resumed
        frozen = optimizer.shapes.keys() - optimizer.trained_names if training.use_lora else set()
        frozen -= running_statistics(self.policy).keys()
        # Another --dtype may have rounded them.
        is_same_type = earlier and self.origin.sections["training"]["dtype"] == training.dtype
        written = earlier.frozen_files if earlier and is_same_type and earlier.frozen_names == frozen else None
        return Saver(self.folder, optimizer, slots, self._describe, retention, frozen, written)

    def _summary(self) -> str:
        training, ranks = self.config.training, self.trainer.world.size
        total = sum(math.prod(parameter.shape) for parameter in self.policy.parameters())
        trained = sum(
            math.prod(parameter.shape) for parameter in self.policy.parameters() if not parameter.stop_gradient
        )
        return (
            f"{self.config.model.model_type}: {total:,} parameters, {trained:,} trained, from {self.origin.name}\n"
            f"{len(self.data.train):,} samples, {self.trainer.batch_size} a step, {training.train_iters:,} steps, "
            f"{ranks} rank{'s' * (ranks > 1)} at stage {training.sharding_stage} on {self.trainer.device.kind}, "
            f"in {self.folder}"
        )

    def _rehearse(self, saver: Saver | None) -> None:
        """Tries once whatever would first happen after many steps."""
        trainer, scoring = self.trainer, self.trainer.action_errors
        if self.data.held_out:
            if isinstance(scoring, ActionErrors):
                trainer.action_errors = dataclasses.replace(scoring, count=min(scoring.count, trainer.world.size))
            with contextlib.closing(self._validation_steps()) as steps:
                trainer.validate(itertools.islice(steps, 1))
            trainer.action_errors = scoring
        for hook in trainer.hooks:
            if isinstance(hook, Previews):
                with trainer.computing():
                    hook.rehearse(trainer)
        if saver:
            saver.require_room()
            with tempfile.TemporaryDirectory() as folder:
                write_description(Path(folder), self.config, self.data.family, self.origin)

    def train(self) -> int:
        logger.info(self._summary())
        saver = self._saver()
        if self.trainer.step < self.config.training.train_iters:
            self._rehearse(saver)
        with contextlib.ExitStack() as stack:
            steps = stack.enter_context(contextlib.closing(self.training_steps()))
            logs = []
            if self.trainer.world.rank == 0:
                run_folder.set_aside_later_checkpoints(self.folder, self.trainer.step)
                write_json(self.folder / RUN_FILE, self.config.to_dict() | {"chosen": self.chosen})
                logs = [
                    stack.enter_context(contextlib.closing(log))
                    for log in open_logs(self.config, self.folder, self.trainer.step)
                ]
            return self.trainer.run(steps, self._validation_steps if self.data.held_out else None, saver, logs)
