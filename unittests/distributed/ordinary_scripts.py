"""Training scripts as people write them. script_table.py runs each in one process, and in five forms on several ranks.

A script takes a `Form`, and returns the numbers that must come out the same. Its docstring is its row in the manual.
"""

import copy
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle import optimizer as optim
from paddle.distributed.fleet.utils import recompute
from paddle.io import DataLoader, Dataset, IterableDataset
from paddle.nn.utils import clip_grad_norm_ as clip_imported_early
from paddle.vision.models import resnet

import paddle_embodied.distributed as dist

SCRIPTS = {}
LOSS_WORDS = {  # the scripts that need enable_auto_dp(loss=...)
    "`backward()` of a scaled loss that is not reduced": "sum",
    "A sum over the number of rows": "mean",
    "one_hot and unique": "mean",
    "Experts that only some ranks run": "mean",
}


def script(function):
    SCRIPTS[function.__doc__] = function
    return function


class Rows(Dataset):
    """In batches of 7, these 15 rows divide by neither two nor three ranks, and the last batch leaves ranks idle."""

    def __init__(self, *shape, count=15, seed=0):
        rng = np.random.default_rng(seed)
        self.x = rng.standard_normal((count, *(shape or [5]))).astype("float32")
        self.y = rng.standard_normal((count, 3)).astype("float32")

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


class Custom(nn.Layer):
    """Some layers in a LayerList, and `function(layers, x)` as the forward pass."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.parts = function, nn.LayerList(layers)

    def forward(self, x):
        return self.function(self.parts, x)


def momentum(model, **options):
    return optim.Momentum(0.05, parameters=model.parameters(), **options)


def start(form, model=None, make=momentum, data=None, **options):
    model = mlp() if model is None else model
    return model, form.shard(model, make(model)), form.loader(data or Rows(), **options)


def squared_error(form, model, x, y):
    return form.mean((model(x) - y) ** 2)


def fit(form, model=None, make=momentum, data=None, loss=squared_error, before_step=None, after_step=None, **options):
    model, optimizer, loader = start(form, model, make, data, **options)
    seen = []
    for x, y in loader:
        value = loss(form, model, x, y)
        value.backward()
        if before_step:
            seen.append(before_step(model))
        optimizer.step()
        if after_step:
            seen.append(after_step(model))
        optimizer.clear_grad()
    return [model.state_dict(), seen]


def epoch(form, model, optimizer, loader):
    for x, y in loader:
        squared_error(form, model, x, y).backward()
        optimizer.step()
        optimizer.clear_grad()
    return model.state_dict()


def add_row(name, function):
    SCRIPTS[name] = function


# Optimizers


class SignDescent(optim.Optimizer):
    def step(self):
        with paddle.no_grad():
            for parameter in self._parameter_list:
                parameter.set_value(parameter - self.get_lr() * paddle.tanh(parameter.grad))


def with_groups(model):
    first, rest = model.parameters()[:2], model.parameters()[2:]
    return optim.RMSProp(0.01, parameters=[{"params": first, "learning_rate": 0.5, "rho": 0.5}, {"params": rest}])


OPTIMIZERS = {
    "SGD": lambda model: optim.SGD(0.1, model.parameters(), weight_decay=0.1),
    "Momentum": lambda model: momentum(model, use_nesterov=True),
    "Adam": lambda model: optim.Adam(0.01, epsilon=1e-4, parameters=model.parameters()),
    "Adam with amsgrad": lambda model: optim.Adam(0.01, 0.9, 0.5, 1e-4, parameters=model.parameters(), amsgrad=True),
    "AdamW": lambda model: optim.AdamW(0.01, epsilon=1e-4, parameters=model.parameters(), weight_decay=0.2),
    "Adamax": lambda model: optim.Adamax(0.01, epsilon=1e-4, parameters=model.parameters()),
    "Adagrad": lambda model: optim.Adagrad(0.05, parameters=model.parameters(), initial_accumulator_value=0.1),
    "Adadelta": lambda model: optim.Adadelta(1.0, parameters=model.parameters()),
    "ASGD": lambda model: optim.ASGD(0.1, batch_num=2, parameters=model.parameters()),
    "NAdam": lambda model: optim.NAdam(0.01, epsilon=1e-4, parameters=model.parameters()),
    "RAdam": lambda model: optim.RAdam(0.05, parameters=model.parameters()),
    "RMSProp, with parameter groups": with_groups,
    "Rprop": lambda model: optim.Rprop(0.01, parameters=model.parameters()),
    "Lamb": lambda model: optim.Lamb(0.02, epsilon=1e-4, parameters=model.parameters()),
    "Muon": lambda model: dist.Muon(0.02, model.named_parameters(), weight_decay=0.1, epsilon=1e-4),
    "LookAhead": lambda model: paddle.incubate.LookAhead(optim.SGD(0.1, model.parameters()), k=2),
    "An optimizer of the script's own": lambda model: SignDescent(0.05, model.parameters()),
    "L1Decay": lambda model: momentum(model, weight_decay=paddle.regularizer.L1Decay(0.05)),
    "ClipGradByGlobalNorm": lambda model: momentum(model, grad_clip=nn.ClipGradByGlobalNorm(0.3)),
    "ClipGradByNorm": lambda model: momentum(model, grad_clip=nn.ClipGradByNorm(0.2)),
    "ClipGradByValue": lambda model: momentum(model, grad_clip=nn.ClipGradByValue(0.05)),
}
for name, make in OPTIMIZERS.items():
    add_row(name, lambda form, make=make: fit(form, make=make))


@script
def lbfgs(form):
    """LBFGS with a closure"""
    model, optimizer, loader = start(form, make=lambda model: optim.LBFGS(0.2, 2, parameters=model.parameters()))
    batches = iter(loader)
    x, y = next(batches)

    def closure():
        optimizer.clear_grad()
        loss = squared_error(form, model, x, y)
        loss.backward()
        return loss

    optimizer.step(closure)
    return model.state_dict()


@script
def plateau(form):
    """ReduceOnPlateau on the training loss"""
    schedule = optim.lr.ReduceOnPlateau(0.3, patience=0, factor=0.5)
    model, optimizer, loader = start(form, make=lambda model: optim.SGD(schedule, model.parameters()), shuffle=True)
    losses = []
    for _ in range(2):
        for x, y in loader():
            loss = squared_error(form, model, x, y)
            loss.backward()
            optimizer.minimize(loss)
            optimizer.clear_grad()
            schedule.step(float(loss))
            losses.append(float(loss))
    return [model.state_dict(), losses]


@script
def two_optimizers(form):
    """A GAN, with two models and two optimizers"""
    generator, critic = mlp(), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    for_generator, for_critic = form.shard(generator, momentum(generator)), form.shard(critic, momentum(critic))
    for x, y in form.loader(Rows()):
        for_critic.clear_grad()
        form.mean(F.softplus(critic(generator(x).detach())) + F.softplus(-critic(y))).backward()
        for_critic.step()
        for_generator.clear_grad()
        form.mean(F.softplus(-critic(generator(x)))).backward()
        for_generator.step()
    return [generator.state_dict(), critic.state_dict()]


# Gradients

add_row("clip_grad_norm_", lambda form: fit(form, before_step=lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.3)))
add_row(
    "clip_grad_norm_ of one layer, imported early",
    lambda form: fit(form, before_step=lambda model: clip_imported_early(model[0].parameters(), 0.1, float("inf"))),
)
add_row(
    "clip_grad_value_", lambda form: fit(form, before_step=lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.05))
)
add_row(
    "Logging gradients after the step", lambda form: fit(form, after_step=lambda model: model[0].weight.grad.numpy())
)


@script
def rank_zero_logs(form):
    """Logging gradients under `if rank == 0`"""
    weights, seen = fit(form, before_step=lambda model: model[0].bias.grad.numpy() if form.rank == 0 else None)
    return [weights, form.from_rank_zero(seen)]


@script
def edited_gradients(form):
    """Assigning to `grad`"""

    def squash(model):
        model[0].weight.grad = paddle.tanh(model[0].weight.grad * 5)

    return fit(form, before_step=squash)


@script
def skipped_batch(form):
    """Skipping a batch with `model.clear_gradients()`"""
    model, optimizer, loader = start(form)
    for index, (x, y) in enumerate(loader):
        squared_error(form, model, x, y).backward()
        if index != 1:
            optimizer.step()
        model.clear_gradients()
    return model.state_dict()


@script
def cleared_layer(form):
    """Clearing one layer's gradients"""
    return fit(form, before_step=lambda model: model[0].clear_gradients())


@script
def accumulation(form):
    """Accumulating, also across steps"""
    model, optimizer, loader = start(form, batch_size=4)
    for index, (x, y) in enumerate(loader):
        (squared_error(form, model, x, y) / 2).backward()
        if index % 2:
            optimizer.step()
    return model.state_dict()


def loss_scaler():
    """Paddle turns it off on a CPU, though its kernels run there."""
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        return paddle.amp.GradScaler(init_loss_scaling=1024.0, incr_every_n_steps=2)


def scaled(form, finish):
    data, scaler, scales = Rows(), loss_scaler(), []
    data.y[8] = 3e37  # one rank's gradient overflows in the second step
    model, optimizer, loader = start(form, data=data)
    for x, y in loader:
        with paddle.amp.auto_cast(enable=False, dtype="float16"):
            loss = scaler.scale(form.mean(model(x) * y))
        loss.backward()
        finish(scaler, optimizer, model, loss)
        optimizer.clear_grad()
        scales.append(scaler.state_dict()["scale"])
    assert scales[-1] == 512
    return [model.state_dict(), scales]


@script
def scaler_step(form):
    """GradScaler, with `unscale_`, clipping and an overflow on one rank"""

    def finish(scaler, optimizer, model, loss):
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        scaler.step(optimizer)
        scaler.update()

    return scaled(form, finish)


add_row("GradScaler.minimize", lambda form: scaled(form, lambda scaler, opt, model, loss: scaler.minimize(opt, loss)))


@script
def gradient_penalty(form):
    """A gradient penalty"""

    def loss(form, model, x, y):
        x = x.detach()
        x.stop_gradient = False
        output = model(x)
        (slope,) = paddle.grad(output.sum(), x, create_graph=True)
        return form.mean((output - y) ** 2) + form.mean(slope**2)

    return fit(form, loss=loss)


# Losses


def with_labels(y):
    return paddle.argmax(y, axis=1)


LOSSES = {
    "A summed loss": lambda form, model, x, y: F.mse_loss(model(x), y, "sum"),
    "`backward()` of a loss that is not reduced": lambda form, model, x, y: (model(x) - y) ** 2 * 0.1,
    "`backward()` of a scaled loss that is not reduced": lambda form, model, x, y: (
        (model(x) - y) ** 2 * (0.3 / x.shape[1])
    ),
    "A masked sum over the mask's sum": lambda form, model, x, y: (
        ((model(x) - y) ** 2 * (y > -0.5).astype("float32")).sum() / (y > -0.5).astype("float32").sum()
    ),
    "Cross-entropy with ignore_index": lambda form, model, x, y: F.cross_entropy(
        model(x), with_labels(y), ignore_index=2
    ),
    "Cross-entropy with class weights": lambda form, model, x, y: F.cross_entropy(
        model(x), with_labels(y), paddle.to_tensor([1.0, 3.0, 0.5])
    ),
    "An L2 term in the loss": lambda form, model, x, y: (
        squared_error(form, model, x, y) + 0.1 * sum((item**2).sum() for item in model.parameters())
    ),
    "An L2 term through `paddle.norm(parameter)`": lambda form, model, x, y: (
        squared_error(form, model, x, y) + 0.1 * paddle.norm(model[0].weight)
    ),
    "nll_loss, summed": lambda form, model, x, y: F.nll_loss(F.log_softmax(model(x)), with_labels(y), reduction="sum"),
    "A sum over the number of rows": lambda form, model, x, y: ((model(x) - y) ** 2).sum() / len(x),
    "A mean over `x[mask]`": lambda form, model, x, y: form.mean(((model(x) - y) ** 2)[y > -0.8]),
}
for name, loss in LOSSES.items():
    add_row(name, lambda form, loss=loss: fit(form, loss=loss))


class WithLoss(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, labels):
        return F.cross_entropy(self.body(x), labels, ignore_index=2)


add_row(
    "A model that returns its own masked loss",
    lambda form: fit(form, WithLoss(), loss=lambda form, model, x, y: model(x, with_labels(y))),
)


@script
def l2_in_block(form):
    """The same inside `dist.whole_weights`"""

    def loss(form, model, x, y):
        with dist.whole_weights(model):
            penalty = paddle.norm(model[0].weight)
        return squared_error(form, model, x, y) + 0.1 * penalty

    return fit(form, loss=loss)


# Weights


@script
def moving_average(form):
    """A moving average over `parameters()`, in a deep copy"""
    model, optimizer, loader = start(form)
    average = copy.deepcopy(model)
    for x, y in loader:
        squared_error(form, model, x, y).backward()
        optimizer.step()
        optimizer.clear_grad()
        with paddle.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.set_value(0.8 * slow + 0.2 * fast)
    return [average.state_dict(), average(paddle.ones([1, 5]))]


@script
def best_copy(form):
    """`deepcopy(model)` keeps the weights of its time"""
    return [[item.state_dict() for item in fit(form, after_step=copy.deepcopy)[1]]]


@script
def clamping(form):
    """Clamping weights"""

    @paddle.no_grad()
    def clamp(model):
        model[0].weight.clip_(-0.3, 0.3)
        model[2].weight.set_value(model[2].weight.clip(-0.4, 0.4))
        paddle.assign(paddle.full([6], 0.1), model[0].bias)

    return fit(form, after_step=clamp)


@script
def written_state(form):
    """Writing into the tensors of `state_dict()`"""
    model, optimizer, loader = start(form)
    state = model.state_dict()
    state["0.weight"].set_value(np.full((5, 6), 0.2, "float32"))
    with paddle.no_grad():
        state["2.bias"][1] = 3.0
    epoch(form, model, optimizer, loader)
    return state


@script
def saved_and_loaded(form):
    """`paddle.save`, then `set_state_dict` of a layer"""
    model, optimizer, loader = start(form)
    paddle.save(model[0].state_dict(), path := str(form.folder / f"layer_{form.rank}.pdparams"))
    epoch(form, model, optimizer, loader)
    model[0].set_state_dict(paddle.load(path))
    return epoch(form, model, optimizer, loader)


@script
def resumed(form):
    """`dist.save_state_dict` and `dist.load_state_dict`"""
    model, optimizer, loader = start(form, make=OPTIMIZERS["Adamax"])
    epoch(form, model, optimizer, loader)
    if not form.is_one_process:
        dist.save_state_dict({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, form.folder)
        epoch(form, model, optimizer, loader)
        dist.load_state_dict({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, form.folder)
    return epoch(form, model, optimizer, loader)


@script
def frozen_later(form):
    """Freezing a layer, and thawing it again"""
    model, optimizer, loader = start(form)
    for is_frozen in (True, False):
        model[0].weight.stop_gradient = is_frozen
        epoch(form, model, optimizer, loader)
    return model.state_dict()


@script
def thawed(form):
    """Thawing a layer that was frozen from the start"""
    model = mlp()
    model[0].weight.stop_gradient = True
    model, optimizer, loader = start(form, model)
    epoch(form, model, optimizer, loader)
    model[0].weight.stop_gradient = False
    return epoch(form, model, optimizer, loader)


@script
def doubles(form):
    """Weights in float64"""
    model = mlp()
    model.to(dtype="float64")
    return fit(form, model, loss=lambda form, m, x, y: squared_error(form, m, x.astype("float64"), y.astype("float64")))


# Layers


def masked_writes(parts, x):
    hidden = parts[0](x)
    hidden[hidden > 0.5] = 0.5
    hidden[:, [0, 2]] = hidden[:, [1, 3]] * 2
    return parts[1](hidden.masked_fill(hidden < -1, -1.0))


def experts(parts, x):
    """Each row goes to one expert, and an expert without rows is not run."""
    output = paddle.zeros([x.shape[0], 3]) + 0 * x[:, :3]
    for index, expert in enumerate(parts):
        rows = paddle.nonzero(x[:, :4].argmax(1) == index).flatten()
        if rows.shape[0]:
            output[rows] = expert(x[rows])
    return output


def tokens(x):
    return (x.abs() * 3).astype("int64").clip(max=5)


def one_hot_rows(parts, x):
    values, places = paddle.unique(tokens(x)[:, 0], return_inverse=True)
    return parts[0](F.one_hot(values[places], 6))


@script
def sparse_embedding(form):
    """A sparse embedding, with SGD"""
    model = Custom(lambda parts, x: parts[0](tokens(x)).sum(1), nn.Embedding(6, 3, sparse=True))
    return fit(form, model, lambda model: optim.SGD(0.1, model.parameters()))


def tied():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 3))
    model[2].weight = model[0].weight
    return model


def recurrent(layer):
    return Custom(lambda parts, x: parts[1](parts[0](x)[0][:, -1]), layer, nn.Linear(4, 3))


def on_images(*layers):
    return nn.Sequential(nn.Conv2D(2, 4, 3), *layers, nn.AdaptiveAvgPool2D(2), nn.Flatten(), nn.Linear(16, 3))


IMAGES, SEQUENCES = (2, 6, 6), (3, 5)
MODELS = {
    "BatchNorm2D, in a ResNet block": (lambda: on_images(resnet.BasicBlock(4, 4)), IMAGES),
    "BatchNorm1D, channels last": (
        lambda: nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1D(2, data_format="NLC"), nn.Flatten(), nn.Linear(6, 3)),
        SEQUENCES,
    ),
    "`nn.BatchNorm`, with an activation": (lambda: on_images(nn.BatchNorm(4, act="tanh")), IMAGES),
    "InstanceNorm and GroupNorm": (lambda: on_images(nn.InstanceNorm2D(4), nn.Tanh(), nn.GroupNorm(2, 4)), IMAGES),
    "weight_norm": (lambda: mlp(nn.utils.weight_norm(nn.Linear(6, 6))), ()),
    "spectral_norm": (lambda: mlp(nn.utils.spectral_norm(nn.Linear(6, 6))), ()),
    "LSTM": (lambda: recurrent(nn.LSTM(5, 2, num_layers=2, direction="bidirect")), SEQUENCES),
    "GRU": (lambda: recurrent(nn.GRU(5, 4)), SEQUENCES),
    "An RNN of cells": (lambda: recurrent(nn.RNN(nn.LSTMCell(5, 4))), SEQUENCES),
    "A transformer layer": (
        lambda: nn.Sequential(
            nn.Linear(5, 4), nn.TransformerEncoderLayer(4, 2, 8, 0.0), nn.Flatten(), nn.Linear(12, 3)
        ),
        SEQUENCES,
    ),
    "one_hot and unique": (lambda: Custom(one_hot_rows, nn.Linear(6, 3)), ()),
    "einsum": (lambda: Custom(lambda parts, x: paddle.einsum("bi,bj->bi", parts[0](x), x), nn.Linear(5, 3)), ()),
    "`x[mask] = y`, index lists and masked_fill": (lambda: Custom(masked_writes, nn.Linear(5, 6), nn.Linear(6, 3)), ()),
    "Experts that only some ranks run": (lambda: Custom(experts, *(nn.Linear(5, 3) for _ in range(4))), ()),
    "Tied weights": (tied, ()),
    "Recomputation": (lambda: Custom(lambda parts, x: recompute(parts[1], parts[0](x)), nn.Linear(5, 5), mlp()), ()),
}
for name, (build, shape) in MODELS.items():
    add_row(name, lambda form, build=build, shape=shape: fit(form, build(), data=Rows(*shape)))


# Loaders


def error_over(loader, model):
    return sum(float(((model(x) - y) ** 2).sum()) for x, y in loader) / len(loader.dataset)


def validated(form, validate):
    model, optimizer, loader = start(form, on_images(nn.BatchNorm2D(4)), data=Rows(*IMAGES), shuffle=True)
    held_out, scores = DataLoader(Rows(*IMAGES, count=5, seed=1), batch_size=2), []
    for _ in range(2):
        model.train()
        epoch(form, model, optimizer, loader)
        model.eval()
        scores.append(validate(held_out, model))
    return [model.state_dict(), form.from_rank_zero(scores)]


add_row("Validation under `no_grad`", lambda form: validated(form, paddle.no_grad()(error_over)))
add_row("Validation after `eval()` alone", lambda form: validated(form, error_over))
add_row(
    "Validation under `if rank == 0`",
    lambda form: validated(form, lambda loader, model: error_over(loader, model) if form.rank == 0 else None),
)


@script
def careless_validation(form):
    """Validation with neither"""
    model, optimizer, loader = start(form)
    epoch(form, model, optimizer, loader)
    return error_over(DataLoader(Rows(seed=1), batch_size=4), model)


@script
def statistics_first(form):
    """A pass over the data before training"""
    data = Rows()
    mean = sum(x.sum(0) for x, _ in DataLoader(data, batch_size=7)) / len(data)
    return fit(form, data=data, loss=lambda form, model, x, y: squared_error(form, model, x - mean, y))


@script
def alone(form):
    """A backward pass on rank 0, inside `dist.local()`"""

    def saliency(model):
        if form.rank == 0:
            with dist.local():
                x = paddle.ones([2, 5])
                x.stop_gradient = False
                model(x).sum().backward()
                return x.grad.numpy()
        return None

    weights, seen = fit(form, after_step=saliency)
    return [weights, form.from_rank_zero(seen)]


@script
def second_dataset(form):
    """A second dataset, trained on in eval mode"""
    model, optimizer, loader = start(form)
    epoch(form, model, optimizer, loader)
    model.eval()
    return epoch(form, model, optimizer, form.loader(Rows(seed=1), shuffle=True))


@script
def cached_batches(form):
    """`list(loader)`, trained on later"""
    model, optimizer, loader = start(form)
    return epoch(form, model, optimizer, list(loader))


class Stream(IterableDataset):
    def __iter__(self):
        rows = Rows()
        return (rows[index] for index in range(len(rows)))

    def __bool__(self):
        return True


add_row("An IterableDataset", lambda form: fit(form, data=Stream()))
