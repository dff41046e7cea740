"""Each spelling in the manual, as a script for a process of its own: `fresh_scripts.py FOLDER NAME`.

Called in one process, a script gives the numbers that every rank must give. Nothing here imports our package before a
script does, and nothing is shared between scripts.
"""

import copy
import os
import random
import sys
import weakref
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.io import DataLoader, Dataset, DistributedBatchSampler, Subset

from unittests.launching import report_cases

RANK, RANKS = int(os.environ.get("PADDLE_TRAINER_ID", 0)), int(os.environ.get("PADDLE_TRAINERS_NUM", 1))
SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


class Rows(Dataset):
    def __init__(self, count=14, seed=0):
        self.x = np.random.default_rng(seed).standard_normal((count, 5)).astype("float32")

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.x[index, :3].argmax(keepdims=True)


def ours(**options):
    import paddle_embodied.distributed as dist

    dist.enable_auto_dp(**options)
    return dist


def build(*middle):
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(5, 6), *middle, nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))
    return model, paddle.optimizer.Momentum(0.1, parameters=model.parameters())


def fit(model, optimizer, loader=None, reduction="mean"):
    for x, y in loader or DataLoader(Rows(), batch_size=7):
        F.cross_entropy(model(x), y, reduction=reduction).backward()
        optimizer.step()
        optimizer.clear_grad()
    return list(model.state_dict().values())


def own_loader():
    return DataLoader(Rows(16), batch_sampler=DistributedBatchSampler(Rows(16), 8 // RANKS))


def mesh():
    return paddle.distributed.ProcessMesh(list(range(RANKS)), dim_names=["dp"])


def refusal(action):
    """In one process nothing is refused."""
    from paddle_embodied import UserError

    try:
        action()
    except UserError as error:
        return str(error)
    return "accepted"


@script
def shard_optimizer_alone(folder):
    import paddle_embodied.distributed as dist

    model, optimizer = build(nn.BatchNorm1D(6))
    return fit(model, dist.shard_optimizer(optimizer, dist.ShardingStage2()))


@script
def fully_shard(folder):
    dist = ours()
    model, optimizer = build()
    return fit(dist.fully_shard(model), optimizer)


@script
def paddles_own_names(folder):
    from paddle.distributed import enable_auto_dp

    import paddle_embodied  # noqa: F401

    model, optimizer = build()
    if RANKS == 1:
        return fit(model, optimizer)
    enable_auto_dp()
    loader = paddle.distributed.shard_dataloader(DataLoader(Rows(), batch_size=7), mesh(), shard_dims="dp")
    optimizer = paddle.distributed.shard_optimizer(optimizer, paddle.distributed.ShardingStage3("dp", mesh()))
    return fit(model, optimizer, loader)


@script
def a_word_outlasts_paddles_line(folder):
    ours(loss="sum")
    paddle.distributed.enable_auto_dp()
    return fit(*build(), own_loader(), "sum")


@script
def a_script_that_splits_its_data_gets_the_average(folder):
    """Its sum over half the rows is averaged. Rank 0 saves while the other waits in a collective of Paddle's."""
    dist = ours()
    model, optimizer = build()
    optimizer.set_lr(0.1 if RANKS > 1 else 0.05)
    dist.shard_optimizer(optimizer, dist.ShardingStage3())
    fit(paddle.DataParallel(model) if RANKS > 1 else model, optimizer, own_loader(), "sum")
    if RANK == 0:
        paddle.save([model.state_dict(), optimizer.state_dict()], str(folder / "state"))
    if RANKS > 1:
        paddle.distributed.barrier()
    return list(paddle.load(str(folder / "state"))[0].values())


@script
def fleet_and_a_dataset_sliced_by_rank(folder):
    dist = ours()
    model, optimizer = build()
    if RANKS > 1:
        dist.fleet.init(is_collective=True)
        model, optimizer = dist.fleet.distributed_model(model), dist.fleet.distributed_optimizer(optimizer)
        dist.shard_optimizer(optimizer, dist.ShardingStage1())
    return fit(model, optimizer, DataLoader(Subset(Rows(16), range(RANK, 16, RANKS)), batch_size=8 // RANKS))


@script
def compiled_with_to_static(folder):
    dist, results = ours(loss="mean"), []
    for is_whole_graph in (True, False):
        model, optimizer = build()
        optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage2())
        loader = dist.shard_dataloader(DataLoader(Rows(), batch_size=7), mesh())
        results.append(fit(paddle.jit.to_static(model, full_graph=is_whole_graph, backend=None), optimizer, loader))
    return results


@script
def a_large_model_from_a_source(folder):
    dist = ours()
    with paddle.LazyGuard():
        model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())

    def source(name, parameter):
        return np.random.default_rng(len(name)).standard_normal(parameter.shape, "float32")

    return fit(model, dist.shard_optimizer(optimizer, dist.ShardingStage3(), source=source))


@script
def copies_and_state_dicts(folder):
    dist = ours()
    model, optimizer = build()
    before = copy.deepcopy(model)
    optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage3())
    references = [weakref.ref(tensor) for tensor in model.state_dict().values()]
    detached, first = model[0].weight.detach(), dist.full_state_dict(model)
    fit(model, optimizer, dist.shard_dataloader(DataLoader(Rows(), batch_size=7), mesh()))
    with paddle.no_grad():
        for kept, new in zip(before.parameters(), model.parameters(), strict=True):
            kept.scale_(0.9).add_(new.data * 0.1)
    paddle.save(before.state_dict(), str(folder / "average"))
    trained, after = [reference().numpy() for reference in references], copy.deepcopy(model)
    missing, _ = model.set_state_dict(first | {"0.bias": paddle.zeros([2])})
    nn.initializer.Constant(0.5)(model[4].bias)
    assert missing == ["0.bias"] and detached.numpy().shape == (5, 6) and not after[0].weight.is_dist()
    return [
        list(paddle.load(str(folder / "average")).values()),
        trained,
        after.parameters(),
        model(paddle.ones([1, 5])),
    ]


@script
def paddle_model(folder):
    dist = ours()
    network, optimizer = build()
    optimizer.set_lr(0.7)
    model, stopping = paddle.Model(network), paddle.callbacks.EarlyStopping("loss", patience=1, verbose=0)
    model.prepare(
        dist.shard_optimizer(optimizer, dist.ShardingStage3()), nn.CrossEntropyLoss(), paddle.metric.Accuracy()
    )
    options = {"epochs": 30, "shuffle": False, "save_dir": str(folder), "callbacks": [stopping], "verbose": 0}
    model.fit(Rows(16), Rows(9, seed=1), batch_size=[8 // RANKS, 4], **options)
    model.load(str(folder / "final"))
    model.save(str(folder / "again"))
    model.load(str(folder / "again"))
    scores = model.evaluate(DataLoader(Rows(11, seed=2), batch_size=4), verbose=0)
    assert stopping.stopped_epoch < 30
    predicted = model.predict(Rows(5), batch_size=2, stack_outputs=True, verbose=0)
    return [stopping.stopped_epoch, scores["acc"], predicted]


@script
def without_seeds(folder):
    """What the ranks must agree on counts once, and noise counts once for each row."""
    dist = ours()

    class Augmented(Rows):
        def __getitem__(self, index):
            return *super().__getitem__(index), np.random.rand(1)

    def distinct(values):
        return len({value for own in dist.comm.world.world().all_gather_object("a test", values) for value in own})

    model = nn.Linear(5, 3)
    optimizer, noise, scalars, shared = paddle.optimizer.SGD(0.1, model.parameters()), [], [], []
    for workers in (0, 1):
        training, _ = paddle.io.random_split(Augmented(20), [8, 12])
        shared += [repr(training.indices), float(nn.Linear(2, 2).weight.sum()), random.random()]
        for x, y, drawn in DataLoader(training, batch_size=4, shuffle=True, num_workers=workers):
            t = paddle.rand([len(x), 1])
            F.cross_entropy(model(F.dropout(x) * t + paddle.randn(x.shape)), y).backward()
            optimizer.step()
            noise += [*t.flatten().tolist(), *np.random.rand(len(x)), *drawn.flatten().tolist()]
            scalars.append(np.random.rand())
    return [distinct(shared), distinct(noise), distinct(scalars)]


@script
def refusals(folder):
    dist, messages = ours(), {}
    model = nn.Linear(5, 3)
    messages["No optimizer exists"] = refusal(lambda: model(paddle.ones([2, 5])).mean().backward())
    model, optimizer = build()
    extra = paddle.create_parameter([1], "float32")
    (model(paddle.ones([2, 5])) * extra).mean().backward()
    messages["No optimizer trains"] = refusal(lambda: extra.grad)
    sliced = DataLoader(Subset(Rows(16), range(RANK, 16, RANKS)), batch_size=4)
    messages["datasets differ"] = refusal(lambda: fit(*build(), sliced))
    sliced = dist.shard_dataloader(sliced, mesh())
    messages["is_dataset_splitted=True"] = refusal(lambda: fit(*build(), sliced))
    batches = dist.shard_dataloader([(np.full((4, 5), RANK, "float32"), np.zeros((4, 1), "int64"))], mesh())
    messages["give different batches"] = refusal(lambda: fit(*build(), batches))
    clips = [(np.ones((1 + index, 5), "float32"), np.zeros((1 + index, 1), "int64")) for index in range(RANKS)]
    clips = DataLoader(Subset(clips, range(RANKS)), batch_size=RANKS)
    messages["samples differ in shape"] = refusal(lambda: fit(*build(), dist.shard_dataloader(clips, mesh())))
    assert RANKS == 1 or all(words in text and ".py, line " in text for words, text in messages.items()), messages
    return [len(messages)]


@script
def an_examined_loss(folder):
    """Also run on the accelerator."""
    dist = ours()
    model, optimizer = build(nn.BatchNorm1D(6))
    optimizer = dist.shard_optimizer(optimizer, dist.ShardingStage3())
    for x, y in dist.shard_dataloader(DataLoader(Rows(15), batch_size=5), mesh()):
        loss = F.cross_entropy(model(x), y, ignore_index=1) + model(x).square().mean().sqrt()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    result = numbers([model.parameters(), loss])
    message = refusal(lambda: fit(lambda x: model(x + x.flip(0)), optimizer)) if RANKS > 1 else "`flip`"
    assert "`flip`" in message, message
    return result


def numbers(result):
    if isinstance(result, list | tuple):
        return [number for item in result for number in numbers(item)]
    return np.asarray(result, "float64").ravel().tolist()


if __name__ == "__main__":
    report_cases({"result": lambda: numbers(SCRIPTS[sys.argv[2]](Path(sys.argv[1])))})
