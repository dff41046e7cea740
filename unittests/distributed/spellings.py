"""More scripts for script_table.py: Paddle's own spellings, real models, and what must be refused."""

import copy

import numpy as np
import paddle
from paddle import nn
from paddle import optimizer as optim
from paddle.io import DataLoader, DistributedBatchSampler

import paddle_embodied.distributed as dist
from unittests.distributed.ordinary_scripts import Custom, Rows, epoch, fit, mlp, momentum, squared_error, start

ROWS = {}  # name -> the script, the forms to run it in, and what it says of its loss


def row(*forms, loss="auto"):
    def add(function):
        ROWS[function.__name__] = function, forms or ["one line"], loss
        return function

    return add


def adamw(model):
    return optim.AdamW(0.01, epsilon=1e-4, parameters=model.parameters())


def is_sharded(model):
    return not next(iter(model.parameters()))._is_initialized()


# These follow the examples in Paddle's documentation and tests. In one process they skip the distributed calls.


@row()
def paddles_auto_dp_example(form):
    model = mlp()
    optimizer = adamw(model)
    model.train()
    for x, y in DataLoader(Rows(), batch_size=4, shuffle=False, drop_last=True):
        y.stop_gradient = True
        loss = paddle.mean(model(x))
        loss.backward()
        optimizer.step()
        model.clear_gradients()
    return [model.state_dict(), loss.item()]


@row()
def paddles_stages_without_shard_layer(form):
    results = []
    for stage in (None, dist.ShardingStage1, dist.ShardingStage2, paddle.distributed.ShardingStage3):
        model, batch = mlp(), paddle.linspace(-1, 1, 40).reshape([8, 5])
        optimizer = adamw(model)
        if not form.is_one_process:
            mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
            optimizer = dist.shard_optimizer(optimizer, stage and stage("x", mesh))
        for _ in range(3):
            model(batch).backward()
            optimizer.step()
            optimizer.clear_grad()
        results.append(model.state_dict())
    assert form.is_one_process or is_sharded(model)
    return results


@row(loss="sum")
def paddles_fully_shard_example(form):
    """It splits its own data, and its loss is not reduced."""
    model, data = mlp(), Rows(count=8)
    optimizer, loader = adamw(model), DataLoader(data, batch_size=2)
    if not form.is_one_process:
        dist.auto_parallel.set_mesh(form.mesh)
        loader = DataLoader(data, batch_sampler=DistributedBatchSampler(data, batch_size=1))
        loader = dist.shard_dataloader(dataloader=loader, meshes=[form.mesh], shard_dims="dp")
        model = dist.fully_shard(model, mesh=form.mesh, enable_tensor_fusion_and_overlap=False)
    for step, batch in enumerate(loader):
        model(batch[0]).backward()
        if step % 2:
            optimizer.step()
            optimizer.clear_grad()
    assert form.is_one_process or is_sharded(model)
    return model.state_dict()


@row()
def fully_shard_layer_by_layer_and_resumed(form):
    def build():
        model = Custom(lambda parts, x: parts[0](x), mlp())
        if not form.is_one_process:
            for layer in (model.parts[0][0], model.parts[0][2], model):
                dist.fully_shard(layer)
        return model, adamw(model)

    model, optimizer = build()
    epoch(form, model, optimizer, form.loader(Rows()))
    if not form.is_one_process:
        assert is_sharded(model)
        dist.save_state_dict({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, form.folder)
        model, optimizer = build()
        dist.load_state_dict({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, form.folder)
    return epoch(form, model, optimizer, form.loader(Rows()))


@row("one line", 0, 3)
def paddles_own_collectives_on_the_models_results(form):
    model, _, loader = start(form, batch_size=6)
    x, _ = next(iter(loader))
    outputs, total = model(x).detach(), model(x).sum().detach()
    parts = [outputs]
    if not form.is_one_process:
        paddle.distributed.all_gather(parts := [], outputs)
        paddle.distributed.all_reduce(total)
    return [paddle.concat(parts), total]


@row("one line", 3)
def exported_with_jit_save(form):
    model = mlp()
    fit(form, model)
    path = str(form.folder / f"exported_{dist.get_rank()}")
    paddle.jit.save(model if form.stage is None else copy.deepcopy(model), path, [paddle.static.InputSpec([None, 5])])
    return paddle.jit.load(path)(paddle.ones([2, 5]))


@row("one line", 3)
def resnet_18(form):
    """In float64, since the rounding of float32 alone moves 20 batch norms over 5 images by more than 1e-5."""
    paddle.set_default_dtype("float64")
    try:
        model = paddle.vision.models.resnet18(num_classes=3)
    finally:
        paddle.set_default_dtype("float32")

    def loss(form, model, x, y):
        return squared_error(form, model, x.astype("float64"), y.astype("float64"))

    state, _ = fit(form, model, lambda model: optim.SGD(0.01, model.parameters()), Rows(3, 32, 32, count=5), loss)
    return [value.flatten()[:500] for value in state.values()]


class HalfLinear(nn.Linear):
    """What `amp.decorate` makes on an accelerator. A CPU cannot multiply in half precision, so it widens."""

    def forward(self, x):
        return nn.functional.linear(x, self.weight.astype("float32"), self.bias.astype("float32"))


@row("one line", 0, 1, 2, 3)
def half_precision_weights(form):
    """Each step is smaller than bfloat16 can show, so only master weights move. All rows are equal, to round alike."""
    model, data = nn.Sequential(HalfLinear(5, 3)), Rows(count=24)
    model[0].weight.set_value(np.ones((5, 3), "float32"))
    model.to(dtype="bfloat16")
    data.x[:] = 1

    def make(model):
        return dist.RuleOptimizer("SGD", 0.003, model.parameters())

    state, _ = fit(form, model, make, data, lambda form, model, x, y: form.mean(model(x)) * 1.5, batch_size=2)
    assert state["0.weight"].dtype == paddle.bfloat16 and state["0.weight"].astype("float32").max() < 0.99
    return [value.astype("float32") for value in state.values()]


@row()
def refused_second_pass_without_training(form):
    model, optimizer, loader = start(form)
    epoch(form, model, optimizer, loader)
    return sum(float(model(x).sum()) for x, _ in loader)


@row()
def refused_own_learning_rates(form):
    return fit(form, make=lambda model: optim.SGD(0.1 + form.rank, model.parameters()))


@row()
def refused_weights_that_come_apart(form):
    return fit(form, after_step=lambda model: model[0].bias.set_value(paddle.full([6], float(form.rank))))


@row("one line", 2)
def refused_skipping_on_one_rank(form):
    model, optimizer, loader = start(form, make=momentum)
    for index, (x, _) in enumerate(loader):
        if index != form.rank:
            model(x).mean().backward()
            optimizer.step()
    return model.state_dict()
