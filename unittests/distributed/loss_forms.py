"""More scripts for script_table.py: ways to write a loss, each of which must be one process's or be refused."""

import numpy as np
import paddle
import paddle.nn.functional as F

from unittests.distributed.ordinary_scripts import Rows, fit, mlp, momentum, start


def errors(model, x, y):
    return (model(x) - y) ** 2


def kept(y):
    return (y > 0.3).astype("float32")


def in_place(model, x, y):
    terms = paddle.zeros([2])
    terms[0], terms[1] = errors(model, x, y).mean(), model(x).abs().mean()
    return terms.sum().scale_(0.5)


def adversarial(model, x, y):
    x = x.detach()
    x.stop_gradient = False
    (slope,) = paddle.grad(errors(model, x, y).mean(), x)
    return errors(model, x.detach() + 5 * slope, y).mean()


def two_views(model, x, y):
    first, second = model(paddle.concat([x, x * 0.5])).chunk(2)
    return F.mse_loss(first, y) + F.l1_loss(first, second)


def dice(model, x, y):
    found = F.sigmoid(model(x))
    return 1 - (2 * (found * kept(y)).sum(0) / (found.sum(0) + kept(y).sum(0) + 1)).mean()


def scaled_by_rows(model, x, y):
    return errors(model, x, y).mean() * len(x)


def branch_on_own_rows(model, x, y):
    loss = errors(model, x, y).mean()
    return loss * 0.5 if float(x[0, 0]) > 0 else loss


EQUAL = {
    "the root of a mean": lambda model, x, y: errors(model, x, y).mean().sqrt(),
    "a mean over a mean": lambda model, x, y: (errors(model, x, y) * kept(y)).mean() / (kept(y).mean() + 1e-8),
    "stacked means": lambda model, x, y: paddle.stack([F.mse_loss(model(x), y), F.l1_loss(model(x), y)]).sum(),
    "a sum and a mean": lambda model, x, y: errors(model, x, y).sum() + 0.1 * model(x).abs().mean(),
    "a negated sum": lambda model, x, y: -F.log_softmax(model(x))[:, 0].sum(),
    "the mean of each row's sum": lambda model, x, y: errors(model, x, y).sum(1).mean(),
    "a mean over a mask that some ranks have nothing of": lambda model, x, y: errors(model, x, y)[y > 0.9].mean(),
    "one value of each row": lambda model, x, y: -F.log_softmax(model(x))[paddle.arange(len(x)), y.argmax(1)].mean(),
    "nll_loss with weights": lambda model, x, y: F.nll_loss(model(x), y.argmax(1), paddle.to_tensor([1.0, 3.0, 0.5])),
    "terms written into a tensor": in_place,
    "a step along the input's gradient": adversarial,
    "two views in one batch": two_views,
    "Dice by class": dice,
}
MIXES, TWO_WAYS = "affect each other", "may be a constant, or come from the number of rows"
REFUSED = {
    "in-batch negatives": (
        lambda model, x, y: F.cross_entropy(model(x) @ model(x + 1).T, paddle.arange(x.shape[0])),
        MIXES,
    ),
    "outputs centred over the batch": (
        lambda model, x, y: ((out := model(x)) - out.mean(0) - y).square().mean(),
        MIXES,
    ),
    "targets scaled by their deviation": (lambda model, x, y: errors(model, x, y / (y.abs().mean() + 1)).mean(), MIXES),
    "mixup": (lambda model, x, y: errors(model, 0.6 * x + 0.4 * x.flip(0), y).mean(), MIXES),
    "mixup by a permutation": (lambda model, x, y: errors(model, x + x[paddle.randperm(len(x))], y).mean(), MIXES),
    "the hardest sample": (lambda model, x, y: errors(model, x, y).mean(1).max(), MIXES),
    "weights by place in the batch": (
        lambda model, x, y: (errors(model, x, y).mean(1) * paddle.linspace(1, 2, len(x))).mean(),
        MIXES,
    ),
    "Python's sum over the samples": (lambda model, x, y: sum(errors(model, x, y).mean(1)), MIXES),
    "a sum over a fixed number": (lambda model, x, y: errors(model, x, y).sum() / 7, TWO_WAYS),
    "a sum over a count made by hand": (
        lambda model, x, y: errors(model, x, y).sum() / paddle.ones([2]).sum(),
        TWO_WAYS,
    ),
    "a sum of rows that were divided": (lambda model, x, y: (errors(model, x, y) / x.shape[0]).sum(), TWO_WAYS),
    "a mean times the rows": (scaled_by_rows, TWO_WAYS),
    "a branch on this rank's rows": (branch_on_own_rows, "in different ways"),
    "data that went through NumPy": (
        lambda model, x, y: errors(model, paddle.to_tensor(x.numpy()), paddle.to_tensor(y.numpy())).sum(),
        "differs between the ranks",
    ),
    "an operation that is not listed": (lambda model, x, y: paddle.i0(model(x)).mean(), "cannot tell"),
}


def pad(samples):
    longest = max(len(x) for x, _ in samples)
    return np.stack([np.pad(x, [(0, longest - len(x)), (0, 0)]) for x, _ in samples]), np.stack([y for _, y in samples])


class Sequences(Rows):
    def __getitem__(self, index):
        return np.tile(self.x[index], (1 + index % 4, 1)), self.y[index]


def padded_by_collate(form):
    """The mean over time covers the padding, so it depends on the longest sample of the whole batch."""
    model = mlp()
    optimizer = form.shard(model, momentum(model))
    for x, y in paddle.io.DataLoader(Sequences(), batch_size=7, collate_fn=pad):
        F.mse_loss(model(x).mean(1), y).backward()
        optimizer.step()
        optimizer.clear_grad()
    return model.state_dict()


def gradients_by_hand(form):
    model, optimizer, loader = start(form)
    for x, y in loader:
        gradients = paddle.grad(errors(model, x, y).sum(), model.parameters())
        with paddle.no_grad():
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.subtract_(0.02 * gradient)
    return model.state_dict()


def several_batches_in_one_loss(form):
    model, optimizer, loader = start(form)
    sum(errors(model, x, y).mean() for x, y in list(loader)).backward()
    optimizer.step()
    return model.state_dict()


def reported(loss):
    def script(form):
        losses = []

        def noted(form, model, x, y):
            losses.append(loss(model, x, y))
            return losses[-1]

        return [fit(form, data=Rows(count=14), loss=noted), losses]

    return script


ROWS = {f"loss: {name}": reported(loss) for name, loss in EQUAL.items()}
ROWS |= {f"loss: {name}": reported(loss) for name, (loss, _) in REFUSED.items()}
ROWS |= {f"loss: {item.__name__}": item for item in (padded_by_collate, gradients_by_hand, several_batches_in_one_loss)}
