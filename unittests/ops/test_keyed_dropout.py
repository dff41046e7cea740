import numpy as np
import paddle
import pytest

from paddle_embodied import ops
from paddle_embodied.nn.dropout import sample_ranges
from paddle_embodied.ops.keyed_dropout import dropped_attention, keyed_dropout
from unittests.named_values import named_rng, normal
from unittests.ops.kernels import both_forms_agree
from unittests.parity import assert_close


def codes(count):
    return paddle.to_tensor(named_rng("codes").integers(-(2**31), 2**31, count, np.int32) | 1)


def test_the_kernel_drops_what_plain_paddle_does():
    both_forms_agree(lambda x: keyed_dropout(x, codes(9), "site", 0.3), normal("x", 9, 37))


def test_cells_are_dropped_at_the_rate_and_independently():
    ones = paddle.ones([2000, 200])
    first, second = (keyed_dropout(ones, codes(2000), site, 0.25).numpy() for site in ("first", "second"))
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3], rtol=1e-6)
    assert np.abs((first == 0).mean(0) - 0.25).max() < 0.04
    assert (first == 0).sum(1).var() == pytest.approx(200 * 0.25 * 0.75, rel=0.1)  # the binomial's
    assert np.abs(np.corrcoef(first.T, second.T) - np.eye(400)).max() < 0.12


@pytest.mark.parametrize(("queries", "keys", "has_bias"), [(5, 7, True), (110, 53, False)])
def test_attention_matches_plain_paddle_and_at_rate_0_the_usual_one(queries, keys, has_bias):
    arrays = normal("q", 2 * queries, 3, 8), normal("k", 2 * keys, 3, 8), normal("v", 2 * keys, 3, 8)
    bias = paddle.to_tensor(np.where(np.arange(2 * keys) % 5 == 4, -1e4, 0).astype(np.float32)) if has_bias else None
    both_forms_agree(lambda *inputs: dropped_attention(*inputs, 2, bias, codes(2 * queries), "site", 0.3), *arrays)
    inputs = list(map(paddle.to_tensor, arrays))
    usual = ops.attention(*inputs, sample_ranges(2, queries, keys), key_bias=bias).flatten(1)
    assert_close(dropped_attention(*inputs, 2, bias, codes(2 * queries), "site", 0.0), usual, 1e-5)


def test_codes_that_do_not_fit_never_reach_a_kernel():
    for wrong in (codes(3), codes(4).astype("int64")):
        with pytest.raises(ValueError, match="int32 codes"):
            keyed_dropout(paddle.ones([4, 2]), wrong, "site", 0.1)
