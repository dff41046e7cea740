"""The training loop. It is the same for every family, stage and number of ranks."""

import collections
import contextlib
import gc
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_embodied.checkpoint.reading import Checkpoint
from paddle_embodied.checkpoint.saving import Saver
from paddle_embodied.core.config import TrainingConfig
from paddle_embodied.core.errors import require
from paddle_embodied.core.family import Batch
from paddle_embodied.core.registry import register_trainer
from paddle_embodied.core.sample import seeded
from paddle_embodied.core.trees import leaves
from paddle_embodied.distributed.sharding import labels
from paddle_embodied.distributed.sharding.bucket import WEIGHT
from paddle_embodied.distributed.sharding.optimizer import ShardedOptimizer
from paddle_embodied.distributed.sharding.update_rules import MovingAverage
from paddle_embodied.ops import checklist, devices, precision
from paddle_embodied.ops.compiling import Programs
from paddle_embodied.training.graphs import Graphs
from paddle_embodied.training.logs import Log
from paddle_embodied.training.losses import SAMPLES, added, mean_losses, term_weights, weighted_loss
from paddle_embodied.training.preparing import set_peak_rates
from paddle_embodied.training.profiling import Profiler
from paddle_embodied.training.running_statistics import (
    Snapshot,
    buffer_values,
    require_unchanged_buffers,
    running_statistics,
    share_batch_norms,
)
from paddle_embodied.training.schedules import multiplier
from paddle_embodied.training.skipped_steps import Inputs, explanation, failing_layer
from paddle_embodied.training.stopping import StopRequest

logger = logging.getLogger(__name__)

(EMA,) = MovingAverage.slots
Steps = Iterable[Sequence[Batch]]  # this rank's micro-batches, step by step
_LEAST_PATIENCE = 30.0  # seconds that a rank which has failed waits for the others, to save with them
_COUNTERS = ("step", "samples", "skipped", "skipped_in_a_row")


@register_trainer("default")
class Trainer:
    """For a step of your own, register a subclass that overrides `loss_sums` or `train_step`."""

    def __init__(self, policy: nn.Layer, optimizer: ShardedOptimizer, config: TrainingConfig, batch_size: int) -> None:
        self.policy, self.optimizer, self.config, self.batch_size = policy, optimizer, config, batch_size
        self.world = optimizer.world
        self.step = self.samples = self.skipped = self.skipped_in_a_row = 0
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self.hooks: list[Callable[[Trainer], None]] = []  # called on every rank after each step
        # For a validation: this rank's sums of absolute action errors, as `api.validation.ActionErrors` gives them.
        self.action_errors: Callable[[], Mapping[str, Mapping[str, float]]] | None = None
        self.inputs_of: Callable[[int], Inputs] | None = None  # a step's samples, to explain why it was skipped
        self.stop_request = StopRequest()
        self._statistics = list(running_statistics(policy).values())
        self._before_step = Snapshot([])
        self._is_updating = False  # the weights are ahead of `step`
        self._last_skip, self._longest_step = "", 0.0
        self.programs = Programs() if config.compile else None
        self.graphs = Graphs(self.loss_sums, optimizer) if config.cuda_graphs else None
        self.device = devices.current()  # where the optimizer has put the weights
        if self.device.is_accelerator:
            checklist.check_fused_operations()
        if self.world.size > 1:
            share_batch_norms(policy)
        if self.device.may_autocast(config.dtype):
            precision.keep_in_float32(policy, policy.plan.float32)
        self.average = None if config.ema_decay is None else MovingAverage(config.ema_decay)
        if self.average is not None:
            optimizer.add_average(self.average)

    @property
    def slots(self) -> list[str]:
        """The sharded tensors that make up the state of training."""
        return [*self.served_slots, *self.optimizer.slots]

    @property
    def served_slots(self) -> list[str]:
        """Those that a policy is loaded from."""
        return [WEIGHT] if self.average is None else [WEIGHT, *self.average.slots]

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self, name) for name in _COUNTERS}
        return counters | {"batch_size": self.batch_size, "updates": self.optimizer.update_counts}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in _COUNTERS:
            setattr(self, name, state[name])
        self.optimizer.set_update_counts(state["updates"])

    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes the counters, and this rank's shard of all state except the weights."""
        self.optimizer.load_slots([slot for slot in self.slots if slot != WEIGHT], checkpoint.read_range)
        self.set_state_dict(checkpoint.state)

    @contextlib.contextmanager
    def timed(self, part: str) -> Iterator[None]:
        """Time spent waiting for other ranks counts as communication, whichever part it falls in."""
        started, waited = time.perf_counter(), self.world.scheduler.waited
        with paddle.profiler.RecordEvent(part):
            yield
        waited = self.world.scheduler.waited - waited
        self.seconds[part] += time.perf_counter() - started - waited
        self.seconds["communication"] += waited

    def computing(self, batches: Sequence[Batch] = ()) -> AbstractContextManager[None]:
        """In this block the parameters and the batches are this rank's dense tensors, and not Replicate dtensors."""
        return labels.dense([*self.optimizer.engine.parameters, *leaves(batches, Tensor)])

    def loss_sums(self, batch: Batch) -> Mapping[str, Tensor]:
        """Each term's sum over the batch. One that `batch.counts` lacks is divided by the number of samples."""
        with self.device.autocast(self.config.dtype):
            return self.policy(batch)

    def _sum_over_ranks(self, label: str, reports: Iterable[Mapping[str, Any]]) -> dict[str, float]:
        return added([self.world.sum_object(label, added(reports))])

    def accumulate_gradients(self, batches: Sequence[Batch]) -> dict[str, float]:
        """Returns the global batch's losses. Sums over global counts make them the same for any layout."""
        with self.timed("data"):
            counts = self._sum_over_ranks("counting the batch", [batch.counts for batch in batches])
        counts[SAMPLES] = self.batch_size
        weights = term_weights(counts, self.world.size)
        with self.computing(batches), self.programs.in_use() if self.programs else contextlib.nullcontext():
            sums = [self._add_micro_batch(batch, weights, batch is batches[-1]) for batch in batches]
        if self.device.is_accelerator:  # the passes have only been launched so far
            with self.timed("device"):
                self.device.synchronize()
        with self.timed("optimizer"):
            own = added(sums, lambda values: self.optimizer.gradient_norm_and(values)[1])
            losses = mean_losses(self._sum_over_ranks("the loss", [own]), counts)
            return losses | {"grad_norm": self.optimizer.gradient_norm()}

    def _add_micro_batch(self, batch: Batch, weights: Mapping[str, float], is_last: bool) -> dict[str, Any]:
        with self.timed("forward"):
            replayed = self.graphs.replay(batch, weights) if self.graphs else None
            sums = replayed[0] if replayed else self.loss_sums(batch)
            loss = weighted_loss(sums, weights)
        with self.timed("backward"), self.optimizer.last_micro_batch() if is_last else contextlib.nullcontext():
            if replayed:
                self.optimizer.add_gradients(replayed[1])
            elif isinstance(loss, Tensor) and not loss.stop_gradient:
                loss.backward()
        return {term: value.detach() if isinstance(value, Tensor) else value for term, value in sums.items()}

    def train_step(self, batches: Sequence[Batch]) -> dict[str, float]:
        """One update, or none: all ranks see the same loss and norm, so they skip together."""
        config, rate = self.config, multiplier(self.config, self.step)
        metrics = self.accumulate_gradients(batches)
        is_broken = config.check_for_nan_in_loss_and_grad and not math.isfinite(metrics["loss"] + metrics["grad_norm"])
        with self.timed("optimizer"):
            if is_broken or metrics["loss"] > config.loss_spike_threshold:
                self.skipped, self.skipped_in_a_row = self.skipped + 1, self.skipped_in_a_row + 1
                self._explain_skip(batches, metrics)
                self._before_step.restore()
            else:
                self.skipped_in_a_row = 0
                self._update(rate)
            self.optimizer.clear_grad(set_to_zero=False)
        return metrics | {"lr": rate * config.lr_base, "skipped_steps": self.skipped}

    def _explain_skip(self, batches: Sequence[Batch], metrics: Mapping[str, float]) -> None:
        """It costs another forward pass, so only the first skip is explained, and one that ends the run."""
        if self._last_skip and self.skipped_in_a_row < self._most_in_a_row:
            return
        layer, is_loss_finite = "", math.isfinite(metrics["loss"])
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            self._seed_step()
            layer = failing_layer(
                self.policy, self.optimizer, lambda: list(map(self.loss_sums, batches)), is_loss_finite
            )
        own = [self.inputs_of(self.step)] if self.inputs_of else []
        inputs = [Inputs(*item) for item in self.world.sum_object("looking at a skipped step's samples", own)]
        is_first, has_updated = not self._last_skip, self.step >= self.skipped
        self._last_skip = f"Step {self.step + 1} was skipped. {explanation(metrics, inputs, layer, has_updated)}"
        if is_first:
            logger.warning(self._last_skip)

    def _update(self, rate: float) -> None:
        self._is_updating = True
        if self.config.lr_delay:
            set_peak_rates(self.policy, self.config, self.step)
        self.optimizer.set_lr(rate)
        self.optimizer.step()
        if self.average is not None:
            self.optimizer.update_average(self.average, self.step + 1)

    @paddle.no_grad()
    def validate(self, steps: Steps) -> dict[str, float]:
        """Scores the weights that would be served: the moving average, if there is one."""
        sums, counts, samples = [], [], 0
        self.policy.eval()
        with contextlib.nullcontext() if self.average is None else self.optimizer.weights_from(EMA):
            for batches in steps:
                with self.computing(batches):
                    sums += [self.loss_sums(batch) for batch in batches]
                counts += [batch.counts for batch in batches]
                samples += self.batch_size
            with self.computing():
                errors = self._mean_action_errors()
        self.policy.train()
        totals = self._sum_over_ranks("counting the held-out samples", counts) | {SAMPLES: samples}
        losses = mean_losses(self._sum_over_ranks("the validation loss", sums), totals)
        return {f"val_{key}": value for key, value in (losses | errors).items()}

    def _mean_action_errors(self) -> dict[str, float]:
        """In robot units. Since those may differ, each of several robots also gets a figure of its own."""
        if self.action_errors is None:
            return {}
        own = self.action_errors()
        self.optimizer.release_weights()
        sums = {kind: self._sum_over_ranks(f"the action errors ({kind})", [own[kind]]) for kind in own}
        counts = sums["count"]
        # Standing still is the pose if actions are targets, and zero if they are moves: whichever fits better.
        holding = {name: min(sums["pose"][name], sums["zero"][name]) for name in counts}
        means = {}
        for key, errors in (("action_error", sums["policy"]), ("hold_still_error", holding)):
            means[key] = sum(errors.values()) / sum(counts.values())
            means |= {f"{key}/{name}": errors[name] / counts[name] for name in counts if len(counts) > 1}
        return means

    def run(self, steps: Steps, held_out: Callable[[], Steps] | None, saver: Saver | None, logs: Sequence[Log]) -> int:
        """Trains up to `train_iters`. Returns the signal that stopped it early, or 0."""
        first = self.step
        try:
            with self.computing():  # so that the parameters' labels come off once, and not in every step
                stopped_by = self._run(iter(steps), held_out, saver, logs)
        except Exception as error:
            self._before_step.restore()
            step = None if self._is_updating or self.step in (first, self.skipped) else self.step
            if saver and saver.rescue(error, step, self.state_dict(), _LEAST_PATIENCE + 2 * self._longest_step):
                logger.warning(f"Step {step} is saved. Once the error is mended, --resume goes on from there.")
            raise
        if not stopped_by:
            self._require_mostly_updates()
        return stopped_by

    def _run(
        self,
        batches: Iterator[Sequence[Batch]],
        held_out: Callable[[], Steps] | None,
        saver: Saver | None,
        logs: Sequence[Log],
    ) -> int:
        config, stopped_by, buffers = self.config, 0, buffer_values(self.policy)
        self.policy.train()
        with self.stop_request as stop, _garbage_collection(config), Profiler(config, self.world.rank) as profiler:
            while self.step < config.train_iters and not stopped_by:
                profiler.before(self.step + 1)
                row = self._timed_step(batches)
                profiler.add(self.seconds)
                if buffers:
                    require_unchanged_buffers(self.policy, buffers)
                    buffers.clear()
                stopped_by = max(number for number, _ in self.world.count_objects("the end of a step", stop.signal()))
                is_last = self.step == config.train_iters
                validates = held_out and (is_last or self.step % config.eval_interval == 0)
                validation: dict[str, float] = {}
                try:
                    if held_out and validates:
                        validation = self.validate(held_out())
                finally:  # a step that is saved after an error has its row
                    if is_last or validates or self.step % config.log_interval == 0:
                        for log in logs:
                            log.write(row | validation)
                self._check_progress()
                for hook in self.hooks:
                    with self.computing():
                        hook(self)
                if saver:
                    self._save_if_due(saver, validation, is_ending=is_last or bool(stopped_by))
        return 0 if self.step == config.train_iters else stopped_by

    def _save_if_due(self, saver: Saver, validation: Mapping[str, float], is_ending: bool) -> None:
        is_due = is_ending or self.step % self.config.save_interval == 0
        state = self.state_dict()
        if saver.retention.is_among_best(validation):
            scores = {key: value for key, value in validation.items() if math.isfinite(value)}
            state |= {"validation": scores, "is_only_among_best": not is_due}
        elif not is_due:
            return saver.poll()
        return saver.save(self.step, state, self.config.async_save and not is_ending)

    def _seed_step(self) -> None:
        """Dropout then needs no saved state to repeat after a resume."""
        rank = self.world.rank * self.config.set_seed_by_rank
        paddle.seed(int(seeded(self.config.seed, self.step, rank).integers(2**31)))

    def _timed_step(self, batches: Iterator[Sequence[Batch]]) -> dict[str, float]:
        config, started = self.config, time.perf_counter()
        self.seconds.clear()
        self._seed_step()
        self._before_step = Snapshot(self._statistics)
        with self.timed("data"):
            micro_batches = next(batches)
        with self.computing(micro_batches):
            metrics = self.train_step(micro_batches)
        self.step, self.samples = self.step + 1, self.samples + self.batch_size
        self._before_step, self._is_updating = Snapshot([]), False
        if config.manual_gc and config.manual_gc_interval and self.step % config.manual_gc_interval == 0:
            gc.collect()
        seconds = time.perf_counter() - started
        self._longest_step = max(self._longest_step, seconds)
        speed = {"samples": self.samples, "samples_per_s": self.batch_size / seconds}
        return {"step": self.step} | metrics | speed | {f"{part}_s": round(s, 5) for part, s in self.seconds.items()}

    @property
    def _most_in_a_row(self) -> int:
        return min(self.config.max_skipped_steps, max(2, self.config.train_iters))

    def _check_progress(self) -> None:
        in_a_row = self.skipped_in_a_row
        require(in_a_row < self._most_in_a_row, f"{in_a_row} steps in a row were skipped. {self._last_skip}")
        if in_a_row and self.skipped > self.config.max_skipped_steps:
            self._require_mostly_updates()

    def _require_mostly_updates(self) -> None:
        counted = f"{self.skipped:,} of {self.step:,} steps were skipped, so this run has not learnt what it should."
        require(2 * self.skipped <= self.step, f"{counted} {self._last_skip}".strip())


@contextlib.contextmanager
def _garbage_collection(config: TrainingConfig) -> Iterator[None]:
    was_enabled = gc.isenabled()
    if config.manual_gc:
        gc.collect()
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
