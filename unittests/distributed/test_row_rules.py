"""Where a rule says that an operation keeps samples apart, each part of a batch gives its rows of the result."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from paddle_embodied.distributed.scripts import interception, row_rules, tracking
from paddle_embodied.distributed.scripts.parts import Rows, Unknown
from paddle_embodied.distributed.scripts.shares import Share
from paddle_embodied.distributed.scripts.spellings import disable_auto_dp

ROWS, PARTS = 7, [slice(0, 4), slice(4, 6), slice(6, 7)]
RNG = np.random.default_rng(0)
BATCH = {
    "x": RNG.standard_normal((ROWS, 6), "float32"),
    "p": RNG.uniform(0.1, 0.9, (ROWS, 6)).astype("float32"),
    "v": RNG.standard_normal((ROWS, 4, 6), "float32"),
    "im": RNG.standard_normal((ROWS, 4, 6, 6), "float32"),
    "k": RNG.integers(4, size=ROWS),
}


def written(target, index, value):
    target = target.clone()
    target[index] = value
    return target


KEPT = """
linear(v); lstm(v)[0]; lstm(v)[1][0]; cells(v)[0]; attention(v); conv(im); conv1(v); deconv(im); table(k); prelu(x)
group_norm(im); instance_norm(im); F.layer_norm(v, [4, 6]); F.local_response_norm(im, 2); F.normalize(x)
F.scaled_dot_product_attention(im, im, im, is_causal=True); F.interpolate(im, scale_factor=2, mode="bilinear")
F.avg_pool2d(im, 2); F.max_pool1d(v, 2); F.adaptive_avg_pool2d(im, 1); F.unfold(im, 2); F.pixel_shuffle(im, 2)
F.grid_sample(im, im[..., :2]); F.pad(im, [1, 1, 1, 1]); F.pad(x, [0, 0, 1, 1]); F.glu(x); F.one_hot(k, 5)
x.sum(1); v.sum(axis=[1, 2], keepdim=True); x.T.mean(0); x.max(-1); x.std(1); x.norm(axis=1); x.prod(1); x.argmax(1)
x.logsumexp(1); x.topk(2)[0]; x.sort(1); x.cumsum(1); x.flip(1); x.roll(1, 1); paddle.median(x, 1); paddle.diff(x)
F.softmax(x); F.log_softmax(x.T, 0); paddle.fft.rfft(x).abs(); paddle.tril(v); paddle.cdist(v, v)
x.tile([1, 2]); x.tile([2, 1]); x.repeat_interleave(2, 0); x.repeat_interleave(2, 1); x.expand([3, -1, 6])
x.unsqueeze([0, 2]); x[:, None].squeeze(1); v.view([-1, 6]); v.flatten(); v.mT; v.transpose([1, 0, 2]).reshape([-1, 6])
v.reshape([-1, 6]).reshape([-1, 2, 12]); im.transpose([0, 2, 1]); linear(v.transpose([1, 0, 2]).flatten(0, 1))
x.split([2, 4], 1)[1]; x.chunk(2, -1)[0]; x.unbind(1)[2]; paddle.stack([x, p]); paddle.stack([x, p], -1)
paddle.concat([x, paddle.ones([len(x), 2])], 1); paddle.concat([x, p]); paddle.concat([x, p]).chunk(2)[1]
paddle.concat([x, p])[len(x) :]; x[:, 1]; v[None, ..., ::2]; x[:, [0, 2]]; x.T[1:3]; w[k]; w[:, k]
x[paddle.arange(len(x)), k]; paddle.gather(w, k); paddle.index_select(x, paddle.arange(2), 1)
paddle.slice(x, [1], [0], [2])
x.take_along_axis(k[:, None], 1); x.put_along_axis(k[:, None], 1.0, 1); paddle.index_sample(x, k[:, None])
written(x, np.s_[:, 1], p[:, 0]); written(x, x > 0, 0.0); written(paddle.zeros([2, len(x), 6]), 1, x)
x @ w; w @ x.T; paddle.matmul(w, x, transpose_y=True); x @ w[0]; v @ v.mT; paddle.matmul(x=v, y=w); paddle.dot(x, p)
paddle.einsum("bi,ij->jb", x, w); paddle.einsum("...i,...j->...ij", x, p); paddle.where(x > 0, x, 0.0)
x.masked_fill(x > 0, 1.0); x + paddle.arange(6.0); x * paddle.arange(6.0).expand([len(x), 6]); paddle.lerp(x, p, 0.5)
F.cross_entropy(x, k, w[0].abs(), reduction="none"); F.cross_entropy(x, k, label_smoothing=0.1, reduction="none")
F.nll_loss(x, k, reduction="none"); F.kl_div(x, p, "none"); F.binary_cross_entropy_with_logits(x, p, reduction="none")
F.smooth_l1_loss(x, p, "none"); F.sigmoid_focal_loss(x, p, reduction="none"); F.cosine_similarity(x, p)
paddle.to_tensor(x); x.astype("float64"); x.data; x.clone().add_(p); x.clone().reshape_([-1, 2, 3])
paddle.zeros_like(x)
"""
MIXED = """
x.flip(0); x.roll(1); x.roll(1, 0); x.cumsum(0); x[:, :1].cumsum(); F.softmax(x, 0); x.sort(0); x.max(0); x.max()
x.norm()
x[0]; x[:1]; x[:100]; x[::-1]; x[k * 0]; x[paddle.arange(len(x)).flip(0)]; x.unbind(0)[0]; paddle.gather(x, k * 0)
x @ x.T; x.T @ x; paddle.einsum("bi,ci->bc", x, x); paddle.einsum("bi,bj->ij", x, x); paddle.outer(k, k)
x[:, 0] - x[:, :1]; paddle.tril(x); F.pad(x, [1, 0, 0, 0]); F.layer_norm(x.T[None], [6, len(x)])
conv1(v[None, :, :, 0].mT)
x - x.mean(0); x / x.abs().sum(); paddle.concat([x, paddle.zeros([1, 6])]); paddle.dot(x[:, 0], x[:, 1])
written(x, 0, 1.0); lstm(x[None])[0]; paddle.unique(k); paddle.nonzero(k); F.linear(x.T, p)
"""


def listed(text):
    return [item.strip() for item in text.strip().replace("\n", ";").split(";")]


@pytest.fixture(scope="module")
def names():
    paddle.seed(0)
    layers = {"linear": nn.Linear(6, 3), "lstm": nn.LSTM(6, 3), "cells": nn.RNN(nn.GRUCell(6, 2)), "prelu": nn.PReLU()}
    layers |= {"attention": nn.MultiHeadAttention(6, 2), "conv": nn.Conv2D(4, 2, 3), "conv1": nn.Conv1D(4, 2, 1)}
    layers |= {"deconv": nn.Conv2DTranspose(4, 2, 3), "table": nn.Embedding(5, 3), "group_norm": nn.GroupNorm(2, 4)}
    layers |= {"instance_norm": nn.InstanceNorm2D(4), "w": paddle.randn([6, 6])}
    interception.install()
    yield layers | {"paddle": paddle, "F": F, "np": np, "written": written}
    disable_auto_dp()


def on_rows(expression, names, rows):
    batch = {name: paddle.to_tensor(values[rows]) for name, values in BATCH.items()}
    tracking.mark(batch, Share(rows=rows.stop - rows.start, is_examined=True), None)
    return eval(expression, names | batch)


def by_sample(tensor, part, count):
    shape = tensor.shape
    return tensor.numpy().reshape(*shape[: part.axis], -1, count, part.run, *shape[part.axis + 1 :])


def check_is_kept(expression, names):
    whole = on_rows(expression, names, slice(0, ROWS))
    for rows in PARTS:
        found = on_rows(expression, names, rows)
        part = found.batch_part
        assert isinstance(part, Rows), (rows, part)
        wanted = by_sample(whole, part, ROWS).take(range(rows.start, rows.stop), part.axis + 1)
        np.testing.assert_allclose(by_sample(found, part, part.count), wanted, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("expression", listed(KEPT))
def test_a_part_gives_its_rows_of_the_whole(expression, names):
    check_is_kept(expression, names)


def test_so_does_each_element_wise_function(names):
    random = tracking.DRAWS | {"empty_like", "rrelu"}
    checked = 0
    for name in (name for name, rule in row_rules.RULES.items() if rule is row_rules.RULES["abs"]):
        module = "paddle" if hasattr(paddle, name) else "F"
        for arguments in ("(p)", "(p, p * p)") if name not in random else ():
            try:
                is_usable = on_rows(f"{module}.{name}{arguments}", names, PARTS[0]).shape == [4, 6]
            except (AttributeError, TypeError, ValueError, RuntimeError, AssertionError, OSError):
                continue
            if is_usable:
                check_is_kept(f"{module}.{name}{arguments}", names)
                checked += 1
                break
    assert checked >= 80


@pytest.mark.parametrize("expression", listed(MIXED))
def test_what_mixes_samples_is_unknown(expression, names):
    # A single row has only one order, and is its own transpose.
    for rows in PARTS[: 2 if "arange" in expression or "outer" in expression else 3]:
        assert isinstance(on_rows(expression, names, rows).batch_part, Unknown), rows
