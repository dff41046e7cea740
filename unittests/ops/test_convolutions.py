import numpy as np
import paddle
import pytest

from paddle_embodied import ops
from paddle_embodied.ops.channel_norms import batch_norm, film, folded, group_norm
from paddle_embodied.ops.grid_convolution import convolve, convolve_transposed, max_pool
from unittests.named_values import normal
from unittests.ops.kernels import both_forms_agree
from unittests.parity import assert_close


def check(function, *shapes):
    both_forms_agree(function, *(normal(str(index), *shape) for index, shape in enumerate(shapes)))


@pytest.mark.parametrize(
    ("shape", "kernel", "outputs", "stride"),
    [
        ((2, 37, 30, 3), (7, 7), 10, 2),  # several batches of windows
        ((3, 5, 4, 6), (3, 3), 5, 2),
        ((2, 5, 5, 20), (1, 1), 7, 2),
        ((1, 1, 1, 2), (3, 3), 3, 1),
        ((3, 9, 5), (3,), 4, 2),
        ((3, 2, 5), (5,), 4, 1),
        ((4, 23, 19, 16), (3, 3), 32, 1),  # these three go by tiles, and the first in several batches
        ((16, 3, 3, 48), (3, 3), 16, 1),
        ((23, 6, 32), (5,), 16, 1),
    ],
)
def test_a_convolution_matches_plain_paddle(shape, kernel, outputs, stride):
    result = (shape[0], *(-(-side // stride) for side in shape[1:-1]), outputs)
    weight = (*kernel, shape[-1], outputs)
    check(lambda x, w, bias, residual: convolve(x, w, bias, stride, residual), shape, weight, (outputs,), result)
    fixed_x, fixed_weight = paddle.to_tensor(normal("x", *shape)), paddle.to_tensor(normal("w", *weight))
    check(lambda w: convolve(fixed_x, w, stride=stride), weight)
    check(lambda x: convolve(x, fixed_weight, stride=stride), shape)


def test_a_transposed_convolution_matches_plain_paddle():
    check(convolve_transposed, (3, 5, 6), (4, 7, 6), (7,))


@pytest.mark.parametrize("shape", [(2, 7, 6, 19), (1, 1, 1, 3)])
def test_pooling_matches_plain_paddle(shape):
    check(lambda x: max_pool(x, 3, 2), shape)
    # In a flat part of an image all cells tie, and only one may take the gradient.
    both_forms_agree(lambda x: max_pool(x, 3, 2), np.ones(shape, np.float32))


@pytest.mark.parametrize(("shape", "groups"), [((3, 5, 24), 4), ((2, 9, 11, 6), 1)])
def test_group_norm_matches_plain_paddle(shape, groups):
    check(lambda x, weight, bias: group_norm(x, weight, bias, groups, 1e-5), shape, shape[-1:], shape[-1:])


@pytest.mark.parametrize("is_plain", [False, True])
def test_batch_norm_gives_the_moments(is_plain):
    x = 3 + normal("x", 4, 9, 5, 20)
    with ops.plain_forms(is_plain):
        _, mean, variance = batch_norm(paddle.to_tensor(x), paddle.ones([20]), paddle.zeros([20]), 1e-5)
    assert_close(mean, x.mean((0, 1, 2)), 1e-5)
    assert_close(variance, x.var((0, 1, 2)), 1e-5)


def test_batch_norm_matches_plain_paddle():
    check(lambda *inputs: batch_norm(*inputs, 1e-5)[0], (5, 19, 19, 20), (20,), (20,))  # enough for two threads


def test_a_frozen_norm_is_folded_as_in_plain_paddle():
    x, norm = paddle.to_tensor(normal("x", 2, 4, 4, 3)), list(map(paddle.to_tensor, normal("norm", 4, 19) ** 2))
    check(lambda kernel: convolve(x, *folded(kernel, norm, 1e-5)), (3, 3, 3, 19))


@pytest.mark.parametrize("columns", [19, 38])
def test_film_matches_plain_paddle(columns):
    check(film, (3, 5, 19), (3, columns))


def test_shapes_that_do_not_fit_never_reach_a_kernel():
    x, zeros = paddle.zeros([2, 4, 6]), paddle.zeros
    for call in (
        lambda: convolve(x, zeros([3, 5, 6])),
        lambda: convolve(x, zeros([3, 6, 6]), stride=2, residual=x),
        lambda: convolve_transposed(x, zeros([4, 6, 5]), zeros([6])),
        lambda: group_norm(x, zeros([6]), zeros([6]), 4, 1e-5),
        lambda: batch_norm(x, zeros([5]), zeros([6]), 1e-5),
        lambda: film(x, zeros([1, 6])),
    ):
        with pytest.raises(ValueError, match="shape|residual"):
            call()
