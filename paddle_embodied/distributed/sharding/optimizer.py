"""The optimizer that averages the ranks' gradients and updates this rank's shard."""

import collections
import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_embodied.core.errors import brief, require
from paddle_embodied.distributed.comm.scheduler import Phase
from paddle_embodied.distributed.sharding import labels
from paddle_embodied.distributed.sharding.bucket import WEIGHT, Bucket, Piece, Slice
from paddle_embodied.distributed.sharding.engine import Engine
from paddle_embodied.distributed.sharding.paddle_optimizers import PaddleKernel, Settings, is_clipped_in_shards
from paddle_embodied.distributed.sharding.refusals import refuse_unless
from paddle_embodied.distributed.sharding.update_rules import Shard, UpdateRule
from paddle_embodied.ops import internals
from paddle_embodied.ops.arrays import to_array, to_floats
from paddle_embodied.ops.optimizer import sum_of_squares


class StoredPiece(NamedTuple):
    """Flat values of one slot of one parameter, from element `offset` on."""

    slot: str
    name: str
    offset: int
    values: np.ndarray


# By the id of a result of `state_dict()`, its optimizer. `paddle.save` takes no subclass of dict that could say so.
STATE_OWNERS: dict[int, "ShardedOptimizer"] = {}


class ShardedOptimizer:
    """Stands in for the optimizer that it was made from. Every rank calls its methods, unless one says otherwise."""

    def __init__(self, inner: Any, engine: Engine, settings: Mapping[int, Settings], every: int = 1) -> None:
        self.inner, self.engine, self.world, self.mesh = inner, engine, engine.world, engine.mesh
        self.trained_names = [member.name for member in engine.members]
        self.trained_parameters = [member.parameter for member in engine.members]
        self.shapes = {m.name: list(m.parameter.shape) for bucket in engine.buckets for m in bucket.members}
        self._settings = {member: settings[id(member.parameter)] for member in engine.members}
        self._frozen = [member for b in engine.buckets if not b.trainable for member in b.members]
        self._every, self._calls = every, 0
        self._squares: dict[int | None, float] = {}  # of the gradient, by clip group
        self.slots = tuple(dict.fromkeys(slot for item in self._settings.values() for slot in item.rule.slots))
        for bucket in engine.trainable:
            for slot in self.slots:
                bucket.add_slot(slot)
            for piece in bucket.pieces():
                rule = self._settings[piece.member].rule
                state = {slot: piece.window(bucket.slots[slot]) for slot in rule.slots}
                rule.initialize(piece.window(bucket.slots[WEIGHT]), state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    # Gradients

    @contextlib.contextmanager
    def last_micro_batch(self) -> Iterator[None]:
        """Around a step's last backward pass, lets stages 0 and 1 send gradients while it runs, as 2 and 3 do."""
        before, self.engine.reduce_in_backward = self.engine.reduce_in_backward, True
        try:
            yield
        finally:
            self.engine.reduce_in_backward = before

    def gradients_of(self, loss: Tensor) -> list[Tensor | None]:
        """This rank's gradient for each of `trained_parameters`, which is not kept. Not at stage 3."""
        with self.engine.unobserved():
            return list(paddle.grad(loss, self.trained_parameters, allow_unused=True))

    def add_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        """Takes a result of `gradients_of` as if a backward pass had made it."""
        self.engine.add_gradients(gradients)

    def gradient_norm(self) -> float:
        """The norm of the averaged gradient, before clipping. Call it after the last backward pass."""
        return self.gradient_norm_and([])[0]

    @paddle.no_grad()
    def gradient_norm_and(self, scalars: Sequence[Tensor | float]) -> tuple[float, list[float]]:
        """Also gives this rank's `scalars` as numbers. An accelerator sends them and the norm's squares in one copy."""
        if not self.engine.is_summed:
            self.engine.sum_gradients(self.inner.get_lr())
            windows: dict[int | None, list[Tensor]] = {item.clip_group: [] for item in self._settings.values()}
            for bucket, gradients in self.engine.gradients.items():
                if gradients.reduced is not None and self.engine.shard_groups.copies.index == 0:
                    for run in self._runs(bucket):
                        windows[self._settings[run.member].clip_group].append(run.window(gradients.reduced))
            numbers = to_floats([*map(sum_of_squares, windows.values()), *scalars])
            own, scalars = dict(zip(map(str, windows), numbers, strict=False)), numbers[len(windows) :]
            squares = self.world.sum_object("the gradient norm", own)
            self._squares = {group: squares[str(group)] * self.engine.gradient_scale**2 for group in windows}
        return math.sqrt(sum(self._squares.values())), to_floats(scalars)

    def nonfinite_gradients(self) -> list[str]:
        """The parameters whose gradient is not finite in this rank's shard. Call it after `gradient_norm`."""
        shards = [(bucket, own.reduced) for bucket, own in self.engine.gradients.items() if own.reduced is not None]
        pieces = [(piece, shard) for bucket, shard in shards for piece in bucket.pieces()]
        return [piece.member.name for piece, shard in pieces if not piece.window(shard).isfinite().all()]

    @paddle.no_grad()
    def scale_gradients(self, factor: float) -> None:
        """Multiplies the averaged gradient, without gathering it."""
        self.gradient_norm()
        self.engine.scale_gradients(factor)
        self._squares = {group: square * factor**2 for group, square in self._squares.items()}

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """With `set_to_zero=False`, a parameter that gets no gradient in the next step stays as it is."""
        if self._calls % self._every == 0:
            self.engine.clear_gradients(set_to_zero)

    clear_gradients = clear_grad

    # The update

    @paddle.no_grad()
    def step(self) -> None:
        if not self._is_due():
            return
        self._clip_whole_gradients()
        self.gradient_norm()
        rate = float(self.inner.get_lr())
        buckets = [bucket for bucket in self.engine.trainable if any(map(_is_moving, bucket.members))]
        with self.engine.changing_weights(buckets):
            for bucket in buckets:
                self._update_bucket(bucket, rate)

    def minimize(self, loss: Tensor, *_: Any, **__: Any) -> tuple[None, None]:
        self.step()
        return None, None

    def _is_due(self) -> bool:
        thawed = [member.name for member in self._frozen if internals.gradient(member.parameter) is not None]
        refuse_unless(not thawed, f"{brief(thawed)} was frozen when shard_optimizer ran. Freeze it afterwards instead.")
        refuse_unless(not self.world.is_local, "A sharded optimizer needs all ranks. Step it outside dist.local().")
        self._calls += 1
        return self._calls % self._every == 0 and not internals.was_told_of_overflow(self.inner)

    def _clip_whole_gradients(self) -> None:
        """For any kind of clipping but the global norm's."""
        for group in internals.optimizer_groups(self.inner):
            if not is_clipped_in_shards(group["grad_clip"]):
                pairs = [(item, item.grad) for item in group["params"] if not item.stop_gradient]
                pairs = [(item, internals.local(gradient)) for item, gradient in pairs if gradient is not None]
                for parameter, clipped in group["grad_clip"](pairs):
                    parameter.grad = clipped

    def _runs(self, bucket: Bucket) -> Iterator[Piece]:
        """This rank's pieces that move. Neighbours that get the same update are joined, to save kernel calls."""

        def update_of(piece: Piece) -> tuple:
            member, settings = piece.member, self._settings[piece.member]
            alone = member if settings.rule.needs_whole_tensors else None
            return _is_moving(member), settings, member.steps, _own_rate(member), alone

        for _, group in itertools.groupby(bucket.pieces(), update_of):
            pieces = list(group)
            if _is_moving(pieces[0].member):
                yield pieces[0]._replace(end=pieces[-1].end)

    def _update_bucket(self, bucket: Bucket, rate: float) -> None:
        gradient = self.engine.gradients[bucket].reduced
        if gradient is None:
            gradient = paddle.zeros([bucket.shard_size], bucket.state_dtype)
        moving = [member for member in bucket.members if _is_moving(member)]
        wholes = self._gather_for_whole_rules(bucket, moving, gradient)
        for run in self._runs(bucket):
            member, rule = run.member, self._settings[run.member].rule
            if not rule.needs_whole_tensors:
                tensors = {slot: run.window(bucket.slots[slot]) for slot in (WEIGHT, *rule.slots)}
                self._update(member, tensors, run.window(gradient), rate)
                continue
            tensors = {slot: member.window(wholes[slot]) for slot in (WEIGHT, *rule.slots)}
            self._update(member, tensors, member.window(wholes[None]), rate)
            for slot in tensors:
                internals.copy_into(run.window(bucket.slots[slot]), run.window(bucket.own_part(wholes[slot])))
        held = {piece.member for piece in bucket.pieces()}
        for member in moving:
            member.steps += 1
            rule = self._settings[member].rule
            if isinstance(rule, PaddleKernel) and member not in held:
                rule.advance_scalars()

    def _gather_for_whole_rules(self, bucket: Bucket, moving: list[Slice], gradient: Tensor) -> dict[Any, Tensor]:
        """The bucket's whole slots, and under None its whole gradient, if a rule needs whole tensors."""
        rules = [self._settings[member].rule for member in moving]
        slots = dict.fromkeys(slot for rule in rules if rule.needs_whole_tensors for slot in (WEIGHT, *rule.slots))
        if not slots:
            return {}
        wholes: dict[Any, Tensor] = {slot: bucket.read(slot, Phase.UPDATE) for slot in slots}
        return wholes | {None: bucket.read_like_a_slot(gradient)}

    def _update(self, member: Slice, tensors: dict[str, Tensor], gradient: Tensor, rate: float) -> None:
        settings, weight = self._settings[member], tensors[WEIGHT]
        scale = self.engine.gradient_scale * settings.gradient_factor
        if settings.clip_norm is not None:
            scale *= settings.clip_norm / max(math.sqrt(self._squares[settings.clip_group]), settings.clip_norm)
        if settings.l1:
            gradient, scale = gradient * scale + weight.sign() * settings.l1, 1.0
        state = {slot: tensors[slot] for slot in settings.rule.slots}
        rate *= _own_rate(member) * settings.rate_factor
        settings.rule.update(
            Shard(weight, state, rate, member.steps + 1, settings.weight_decay, gradient, scale, settings.l2)
        )

    # Rules that follow the weights, such as a moving average

    @paddle.no_grad()
    def add_average(self, rule: UpdateRule) -> None:
        """Makes the state of a rule that reads the trained weights, and needs no gradient."""
        for bucket in self.engine.trainable:
            for slot in rule.slots:
                bucket.add_slot(slot)
            rule.initialize(*_whole_shard(bucket, rule))

    @paddle.no_grad()
    def update_average(self, rule: UpdateRule, step: int) -> None:
        for bucket in self.engine.trainable:
            rule.update(Shard(*_whole_shard(bucket, rule), rate=0.0, step=step, weight_decay=0.0))

    @contextlib.contextmanager
    def weights_from(self, slot: str) -> Iterator[None]:
        """In this block, the model computes with a slot's values in place of its trained weights."""
        buckets, swapped = self.engine.trainable, set[Bucket]()

        def swap(chosen: Sequence[Bucket]) -> None:
            for bucket in chosen:
                _swap_weights(bucket, slot)
                swapped.symmetric_difference_update([bucket])

        try:
            with self.engine.changing_weights(buckets):
                swap(buckets)
            yield
            with self.engine.changing_weights(buckets):
                swap(buckets)
        finally:
            swap(list(swapped))  # after an error the other ranks may be gone, but the shards can still be saved

    def release_weights(self) -> None:
        """Frees gathered weights, after calling parts of the model directly. One rank may do so alone."""
        self.engine.gatherer.release_all()

    # State, shard by shard: no rank holds more than its own part

    @property
    def update_counts(self) -> dict[str, int]:
        return {member.name: member.steps for member in self.engine.members}

    def set_update_counts(self, counts: Mapping[str, int]) -> None:
        for member in self.engine.members:
            member.steps = int(counts.get(member.name, 0))

    def own_pieces(self, slots: Sequence[str], names: Collection[str] | None = None) -> Iterator[StoredPiece]:
        """Over all ranks, every value of those parameters once. Ranks with copies of a shard each give a part of it."""
        copies = self.engine.shard_groups.copies
        for bucket in self.engine.buckets:
            for slot, piece in itertools.product([slot for slot in slots if slot in bucket.slots], bucket.pieces()):
                length = piece.end - piece.start
                first, last = length * copies.index // copies.size, length * (copies.index + 1) // copies.size
                if first < last and (names is None or piece.member.name in names):
                    values = to_array(internals.window(piece.window(bucket.slots[slot]), first, last))
                    yield StoredPiece(slot, piece.member.name, piece.offset + first, values)

    def load_slots(self, slots: Sequence[str], read: Callable[[str, str, int, int], np.ndarray]) -> None:
        """Fills this rank's shards of the state from `read(slot, name, offset, count)`."""
        for bucket, slot in itertools.product(self.engine.trainable, slots):
            bucket.load(slot, lambda member, offset, count, slot=slot: read(slot, member.name, offset, count))  # type: ignore[misc]

    # State as whole tensors

    def _scalars(self) -> dict[str, Tensor]:
        """What Paddle's kernels keep for a parameter besides its slots, such as powers of beta."""
        scalars: dict[str, Tensor] = {}
        for member, settings in self._settings.items():
            if isinstance(settings.rule, PaddleKernel):
                scalars |= {f"{member.name}.{name}": value for name, value in settings.rule.scalars.items()}
        return scalars

    @paddle.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """Whole tensors by layer path, so it loads at any stage on any number of ranks. One rank may call it alone."""
        state = collections.OrderedDict({key: value.clone() for key, value in self._scalars().items()})
        STATE_OWNERS[id(state)] = self
        weakref.finalize(state, STATE_OWNERS.pop, id(state))
        for slot, bucket in itertools.product(self.slots, self.engine.trainable):
            whole = bucket.read(slot)
            state |= {f"{member.name}.{slot}": member.window(whole).clone() for member in bucket.members}
        state["steps"] = self.update_counts
        state["zeroed"] = {member.name: member.has_gradient for member in self.engine.members}
        if (schedule := internals.scheduler(self.inner)) is not None:
            state["LR_Scheduler"] = schedule.state_dict()
        return state

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        wanted = [f"{name}.{slot}" for name in self.trained_names for slot in self.slots]
        missing = [key for key in (*wanted, *self._scalars(), "steps", "zeroed") if key not in state]
        require(not missing, f"The optimizer's state lacks {brief(missing)}. Load one that a sharded optimizer saved.")
        for slot, bucket in itertools.product(self.slots, self.engine.trainable):
            bucket.load_whole(slot, {member.name: state[f"{member.name}.{slot}"] for member in bucket.members})
        for key, scalar in self._scalars().items():
            scalar.set_value(state[key])
        self.set_update_counts(state["steps"])
        for member in self.engine.members:
            member.has_gradient = bool(state["zeroed"][member.name])
        if (schedule := internals.scheduler(self.inner)) is not None and "LR_Scheduler" in state:
            schedule.set_state_dict(state["LR_Scheduler"])


class WholeStateOptimizer(ShardedOptimizer):
    """For an optimizer of a class that we do not know. It runs its own `step` on whole tensors, on every rank."""

    def __init__(self, inner: Any, engine: Engine, every: int = 1) -> None:
        super().__init__(inner, engine, collections.defaultdict(lambda: Settings(UpdateRule())), every)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_due():
            return None
        self.engine.sum_gradients(self.inner.get_lr())
        self.engine.expose_gradients()
        for unit in self.engine.gatherer.units:
            unit.expose(pin=True)
        with labels.dense(self.engine.parameters):
            result = type(self.inner).step(self.inner, *args, **kwargs)
        with paddle.no_grad(), self.engine.changing_weights(self.engine.trainable):
            return result

    def state_dict(self) -> dict[str, Any]:
        return type(self.inner).state_dict(self.inner)

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        type(self.inner).set_state_dict(self.inner, state)


@paddle.no_grad()
def _swap_weights(bucket: Bucket, slot: str) -> None:
    weight, other = internals.local(bucket.slots[WEIGHT]), internals.local(bucket.slots[slot])
    kept = weight.clone()
    internals.copy_into(weight, other)
    internals.copy_into(other, kept)


def _is_moving(member: Slice) -> bool:
    return member.has_gradient and not member.parameter.stop_gradient


def _own_rate(member: Slice) -> float:
    return float((getattr(member.parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0))


def _whole_shard(bucket: Bucket, rule: UpdateRule) -> tuple[Tensor, dict[str, Tensor]]:
    return internals.local(bucket.slots[WEIGHT]), {slot: internals.local(bucket.slots[slot]) for slot in rule.slots}
