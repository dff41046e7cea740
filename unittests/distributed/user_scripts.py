"""Users' training loops under auto-DP. Each case also runs in one process, and returns the largest difference."""

import contextlib
import ctypes
import functools
import itertools
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import paddle_embodied.distributed as dist
from paddle_embodied import load_config, ops
from paddle_embodied.api.assembly import assemble
from paddle_embodied.core.errors import UserError
from paddle_embodied.distributed.comm.world import world
from paddle_embodied.distributed.sharding.bucket import WEIGHT
from paddle_embodied.distributed.sharding.gradients import Gradients
from paddle_embodied.distributed.sharding.stages import STAGES
from paddle_embodied.ops import internals
from unittests.launching import report_cases
from unittests.ops.gpu_stand_ins import LateBackend

RANK, SIZE = world().rank, world().size
MESH = dist.ProcessMesh(list(range(SIZE)), dim_names=["dp"])
GRID = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["replica", "dp"]) if SIZE == 4 else None


class Block(nn.Layer):
    def __init__(self, width, hidden, inner_recompute):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.inner_recompute = inner_recompute

    def forward(self, x):
        h = self.norm(x)
        h = recompute(self.up, h) if self.inner_recompute and not h.stop_gradient else self.up(h)
        return x + ops.linear(paddle.tanh(h), self.down.weight, self.down.bias)  # it writes into the bucket


class Net(nn.Layer):
    """A route lists the blocks that a batch goes through, so ranks can skip, repeat and reorder them."""

    def __init__(self, rng):
        super().__init__()
        width, depth = int(rng.integers(3, 9)), int(rng.integers(2, 5))
        self.recompute = rng.choice(["no", "no", "reentrant", "lazy", "inner"])
        self.stem = nn.Linear(5, width)
        self.blocks = nn.LayerList(
            Block(width, int(rng.integers(1, 12)), self.recompute == "inner") for _ in range(depth)
        )
        self.branch, self.never, self.head = nn.Linear(width, width), nn.Linear(2, 3), nn.Linear(width, 2)
        self.register_buffer("offset", paddle.randn([width]))
        if rng.random() < 0.3:
            self.blocks[-1].norm.weight = self.blocks[0].norm.weight
        if rng.random() < 0.3:
            self.blocks[0].norm.bias = self.stem.bias
        for layer in (self.blocks[0].down, self.blocks[1], self.blocks[-1].norm):
            if rng.random() < 0.25:
                for parameter in layer.parameters():
                    parameter.stop_gradient = True

    def forward(self, x, route, branch):
        x = self.stem(x) + self.offset
        for index in route:
            block, reentrant = self.blocks[index], self.recompute == "reentrant"
            x = recompute(block, x, use_reentrant=reentrant) if reentrant or self.recompute == "lazy" else block(x)
        return self.head(self.branch(x) if branch else x)


def make_optimizer(model, rng):
    rate = paddle.optimizer.lr.ExponentialDecay(0.02, 0.8)
    clip = nn.ClipGradByGlobalNorm(0.5) if rng.random() < 0.7 else None
    parameters = model.parameters()
    if rng.random() < 0.4:
        parameters = [{"params": parameters[:5], "learning_rate": 0.5, "weight_decay": 0.2}, {"params": parameters[5:]}]
    common = {"learning_rate": rate, "parameters": parameters, "grad_clip": clip, "weight_decay": 0.05}
    kind = rng.choice(["AdamW", "Adam", "SGD", "Momentum"])
    special = {"Momentum": {"use_nesterov": bool(rng.integers(2))}, "SGD": {}}.get(kind, {"epsilon": 1e-3})
    return getattr(paddle.optimizer, kind)(**common, **special), rate


def random_batches(seed, depth, rank, step):
    """This rank's micro-batches: none to two, of any length, by any route."""
    rng = np.random.default_rng([seed, rank, step])
    batches = []
    for _ in range(int(rng.integers(rank == 0, 3))):
        rows, frames = rng.integers(1, 5, 2)
        route = rng.integers(0, depth, rng.integers(0, 5)).tolist() if seed % 2 else list(range(depth))
        x, y = (rng.standard_normal((rows, frames, width)).astype("float32") for width in (5, 2))
        valid = (rng.random((rows, frames, 2)) < rng.choice([0, 0.8, 1])).astype("float32")
        batches.append((x, y, valid, route, bool(rng.random() < 0.3)))
    return batches


def error_sum(model, x, y, valid, route, branch):
    return ((model(paddle.to_tensor(x), route, branch) - paddle.to_tensor(y)) ** 2 * paddle.to_tensor(valid)).sum()


def difference(found, wanted):
    return max(float(np.abs(found[name].numpy() - value.numpy()).max()) for name, value in wanted.items())


def build(seed, weights_seed):
    paddle.seed(weights_seed)
    rng = np.random.default_rng(seed)
    model = Net(rng)
    return model, *make_optimizer(model, rng)


def one_process(seed, steps):
    dist.disable_auto_dp()
    model, optimizer, rate = build(seed, seed)
    start, losses = {name: value.clone() for name, value in model.state_dict().items()}, []
    for step in range(steps):
        batches = [batch for rank in range(SIZE) for batch in random_batches(seed, len(model.blocks), rank, step)]
        total = max(sum(float(batch[2].sum()) for batch in batches), 1)
        losses.append(0.0)
        for batch in batches:
            loss = error_sum(model, *batch) / total
            loss.backward()
            losses[-1] += float(loss)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=seed % 3 > 0)
        rate.step()
    assert difference(model.state_dict(), start) > 1e-4
    return model.state_dict()


def train_sharded(seed, stage, mesh, steps, state=None, **options):
    model, optimizer, rate = build(seed, seed + RANK)
    model = dist.shard_layer(model, mesh)
    optimizer = dist.shard_optimizer(optimizer, STAGES[stage]("dp", mesh, bucket_mb=2e-4, **options))
    if state:
        model.set_state_dict(state[0])
        optimizer.set_state_dict(state[1])
    for step in steps:
        batches = random_batches(seed, len(model.blocks), RANK, step)
        total = dist.global_count(sum(batch[2].sum() for batch in batches))
        for batch in batches:
            dist.global_mean(error_sum(model, *batch), batch[2].sum(), total).backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=seed % 3 > 0)
        rate.step()
    return dist.full_state_dict(model), optimizer.state_dict()


def random_model(seed, stage, mesh=MESH):
    return difference(train_sharded(seed, stage, mesh, range(4))[0], one_process(seed, 4))


def on_late_streams(seed, stage, mesh=MESH):
    random_model(seed, stage, mesh)  # which makes the groups
    with contextlib.ExitStack() as stack:
        for group in world()._groups.values():
            stack.enter_context(patch.multiple(group, backend=LateBackend(group), is_gloo=False))
        found = random_model(seed, stage, mesh)
        dist.barrier()
    return found


def state_round_trip(seed, stage):
    state = train_sharded(seed, stage, MESH, range(2))
    return difference(train_sharded(seed, (stage + 2) % 4, MESH, range(2, 4), state)[0], one_process(seed, 4))


def bfloat16(stage):
    weights = train_sharded(2, stage, MESH, range(4), dtype="bfloat16")[0]
    master = weights["blocks.0.up.weight"]
    return [difference(weights, one_process(2, 4)), bool((master != master.astype("bfloat16").astype("float32")).any())]


class Rows(paddle.io.Dataset):
    def __init__(self, first, count):
        self.values = np.random.default_rng(0).standard_normal((first + count, 7)).astype("float32")[first:]

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return {"x": self.values[index, :5], "more": {"y": self.values[index, 5:]}, "name": f"row {index}"}


def small_model(seed):
    paddle.seed(seed)
    np.random.seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))
    return model, paddle.optimizer.Momentum(0.1, parameters=model.parameters())


def squares(model, batch):
    assert len(batch["name"]) == batch["x"].shape[0]
    return (model(batch["x"]) - batch["more"]["y"]) ** 2


def fit(model, optimizer, loader, loss_of, epochs=2):
    losses = []
    for _ in range(epochs):
        for batch in loader:
            loss = loss_of(squares(model, batch))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            losses.append(float(loss))
    return losses


def exact_mean(error):
    return dist.global_mean(error.sum(), error.size)


def split_loader(stage, workers=0, as_list=False):
    """Batches of 5, 5 and 1 rows: they do not divide, and the last leaves ranks idle."""

    def loader():
        made = paddle.io.DataLoader(Rows(0, 11), batch_size=5, shuffle=not as_list, num_workers=workers)
        return list(made) if as_list else made

    alone, optimizer = small_model(0)
    wanted = fit(alone, optimizer, loader(), paddle.mean)
    model, optimizer = small_model(RANK)
    model = dist.shard_layer(model, MESH)
    optimizer = dist.shard_optimizer(optimizer, STAGES[stage]("dp", MESH))
    losses = fit(model, optimizer, dist.shard_dataloader(loader(), MESH, shard_dims="dp"), exact_mean)
    return max(
        difference(dist.full_state_dict(model), alone.state_dict()), float(np.abs(np.subtract(losses, wanted)).max())
    )


def own_loaders(stage, micro_batches):
    """Rank r has r + 3 batches, so ranks run out one after another, also in the middle of a step."""

    def loader(rank):
        return paddle.io.DataLoader(Rows(20 * rank, (rank + 3) * (rank + 1)), batch_size=rank + 1)

    def steps(batches):
        iterator = iter(batches)
        return iter(lambda: list(itertools.islice(iterator, micro_batches)), [])

    alone, optimizer = small_model(0)
    for step in itertools.zip_longest(*(steps(list(loader(rank))) for rank in range(SIZE)), fillvalue=[]):
        paddle.concat([squares(alone, batch) for batches in step for batch in batches]).mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    model, optimizer = small_model(0)
    model = dist.shard_layer(model, MESH)
    optimizer = dist.shard_optimizer(optimizer, STAGES[stage]("dp", MESH))
    for batches in steps(dist.shard_dataloader(loader(RANK), MESH, is_dataset_splitted=True)):
        total = dist.global_count(sum(int(batch["more"]["y"].size) for batch in batches))
        for batch in batches:
            error = squares(model, batch)
            dist.global_mean(error.sum(), error.size, total).backward()
        optimizer.step()
        optimizer.clear_grad()
    return difference(dist.full_state_dict(model), alone.state_dict())


def one_line(loss_of):
    alone, optimizer = small_model(0)
    fit(alone, optimizer, paddle.io.DataLoader(Rows(0, 11), batch_size=5, shuffle=True), paddle.mean)
    dist.enable_auto_dp()
    model, optimizer = small_model(RANK)
    fit(model, optimizer, paddle.io.DataLoader(Rows(0, 11), batch_size=5, shuffle=True), loss_of)
    dist.disable_auto_dp()
    return difference(model.state_dict(), alone.state_dict())


def under_paddles_flag(stage):
    alone, optimizer = small_model(0)
    fit(alone, optimizer, paddle.io.DataLoader(Rows(0, 4 * SIZE), batch_size=2 * SIZE), paddle.mean)
    paddle.distributed.enable_auto_dp()
    model, optimizer = small_model(0)
    loader = dist.shard_dataloader(paddle.io.DataLoader(Rows(0, 4 * SIZE), batch_size=2 * SIZE), MESH, shard_dims="dp")
    sharding = getattr(paddle.distributed, f"ShardingStage{stage}")("dp", MESH) if stage else None
    model = dist.shard_layer(model, MESH)
    fit(model, dist.shard_optimizer(optimizer, sharding), loader, exact_mean)
    dist.enable_auto_dp()
    dist.disable_auto_dp()
    return difference(dist.full_state_dict(model), alone.state_dict())


def wide_model(stage):
    model = dist.shard_layer(nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))), MESH)
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    return model, dist.shard_optimizer(optimizer, STAGES[stage]("dp", MESH, bucket_mb=0.04))


def traffic(stage):
    """Whether two runs with different shapes made the same collectives, and the last step's bytes over P (N-1)/N."""
    traces = []
    for rows in (3, 5 * RANK + 1):
        model, optimizer = wide_model(stage)
        traces.append([])
        for _ in range(3):
            world().trace.clear()
            exact_mean(model(paddle.randn([rows, 64])) ** 2).backward()
            optimizer.step()
            optimizer.clear_grad()
            traces[-1].append(list(world().trace))
    return [traces[0] == traces[1], sum(item.sent for item in traces[0][-1]) / (4 * 6 * 65 * 64 * (SIZE - 1) / SIZE)]


def pi05_rounds(layers, folder):
    """The control rounds and the collectives of a steady step of our trainer at stage 3."""
    sizes = [f"model.language.layers={layers}", "model.vision.image_size=28"]
    flags = {"dataset_format": "dummy", "sharding_stage": 3, "global_batch_size": SIZE, "num_workers": 0}
    run = assemble(load_config("pi05_tiny", *sizes, train_iters=5, visualdl=False, save_interval=0, **flags), folder)
    counts = []
    run.trainer.hooks.append(lambda _: counts.append([world().scheduler.channel.rounds, len(world().trace)]))
    world().trace.clear()
    run.trainer.run(run.training_steps(), None, None, [])
    return np.subtract(counts[-1], counts[-2]).tolist()


def after_a_steady_order(stage):
    """Four steps in the usual order make a schedule. Then the ranks skip, repeat and reorder blocks."""

    def batches(seed, depth, rank, step, usual=random_batches):
        return usual(2, depth, 0, rank + 9 * step)[:1] if step < 4 else usual(3, depth, rank, step)

    def on_the_usual_route(*arguments):
        return [(*batch[:4], batch[4] and arguments[-1] >= 4) for batch in batches(*arguments)]

    with patch.object(sys.modules[__name__], "random_batches", on_the_usual_route):
        return difference(train_sharded(4, stage, MESH, range(7))[0], one_process(4, 7))


def placements(stage):
    def name(tensor):
        return type(tensor.placements[0]).__name__

    model, optimizer = wide_model(stage)
    (batch,) = dist.shard_dataloader([np.ones((RANK + 1, 64), "float32")], MESH, is_dataset_splitted=True)
    seen = {"batch": name(batch)}
    model[0].weight.register_hook(lambda gradient: seen.update(gradient=name(gradient)))
    bucket = optimizer.engine.trainable[0]
    gradients = optimizer.engine.gradients[bucket]
    gradients.take = lambda: seen.update(sent=name(partial := Gradients.take(gradients))) or partial
    model[1].register_forward_pre_hook(lambda layer, x: seen.update(inside=x[0].is_dist() or layer.weight.is_dist()))
    output = model(batch)
    output.sum().backward()
    seen["whole gradient after backward"] = internals.gradient(model[0].weight) is not None
    optimizer.gradient_norm()
    seen |= {"activation": name(output), "reduced": name(gradients.reduced), "moment": name(bucket.slots["moment1"])}
    optimizer.step()
    at_rest = model[0].weight if model[0].weight._is_initialized() else bucket.slots[WEIGHT]
    return seen | {"parameter": name(at_rest)}


def only_rank_zero_reads():
    model, _ = wide_model(3)
    shapes = [list(value.shape) for value in model.state_dict().values()][:2] if RANK == 0 else None
    dist.barrier()
    return shapes


def dense_only_operations():
    wide_model(0)
    (x,) = dist.shard_dataloader([np.ones((RANK + 1, 3), "float32")], MESH, is_dataset_splitted=True)
    x.stop_gradient = False
    result = paddle.einsum("ij,ij->", x, x) + dist.on_local_tensors(lambda x: x.is_dist() + x[x > 0].sum())(x)
    assert result.is_dist() and float(result) == 6 * (RANK + 1)
    result.backward()
    return x.grad.numpy().ravel().tolist()


def refusals():
    def message(action):
        try:
            action()
        except UserError as error:
            return str(error)
        return "accepted"

    return message(lambda: dist.shard_layer(nn.Linear(2, 2 + RANK), MESH))


def cases(seeds):
    listed = {f"random {seed} {stage}": (random_model, seed, stage) for seed in seeds for stage in range(4)}
    for stage in range(4):
        listed |= {f"{case.__name__} {stage}": (case, stage) for case in (split_loader, under_paddles_flag, bfloat16)}
        listed |= {f"{case.__name__} {stage}": (case, stage) for case in (traffic, placements)}
        listed |= {f"own_loaders {stage} {count}": (own_loaders, stage, count) for count in (1, 2)}
        listed[f"state_round_trip {stage}"] = (state_round_trip, 10 + stage, stage)
        listed[f"on_late_streams {stage}"] = (on_late_streams, 3, stage, GRID or MESH)
        listed |= {f"hybrid {seed} {stage}": (random_model, seed, stage, GRID) for seed in (1, 2) if GRID and stage}
    listed |= {"split_loader workers": (split_loader, 3, 1), "split_loader list": (split_loader, 2, 0, True)}
    listed |= {"one_line mean": (one_line, paddle.mean), "one_line exact": (one_line, exact_mean)}
    listed |= {case.__name__: (case,) for case in (only_rank_zero_reads, dense_only_operations, refusals)}
    listed |= {f"after_a_steady_order {stage}": (after_a_steady_order, stage) for stage in (2, 3)}
    if SIZE == 2:
        listed |= {f"pi05_rounds {layers}": (pi05_rounds, layers, Path(sys.argv[1])) for layers in (2, 5)}
    return {name: functools.partial(on_plain_paddle, *call) for name, call in listed.items()}


def on_plain_paddle(case, *arguments):
    """Each case's one process runs before anything has enabled auto-DP."""
    dist.disable_auto_dp()
    return case(*arguments)


if __name__ == "__main__":
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc.abort, None, None)  # stands for a destructor that crashes after the work is done
    report_cases(cases(range(int(sys.argv[2]), int(sys.argv[3]))))
