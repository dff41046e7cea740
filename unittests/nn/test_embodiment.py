import numpy as np
import paddle
import pytest

from paddle_embodied.core.ranges import Slots
from paddle_embodied.nn.embodiment import CategoryLinear, DomainLinear
from unittests.named_values import normal
from unittests.parity import assert_close


@pytest.mark.parametrize("kind", [CategoryLinear, DomainLinear])
@pytest.mark.parametrize("ids", [[2, 2, 2], [0, 3, 3], [3, 0, 3]])
def test_each_token_uses_its_own_slot(kind, ids, form):
    layer, lengths = kind(4, 5, 6), [2, 3, 1]
    weight, bias = layer.parameters()
    weights, biases, inputs, probe = normal("w", 4, 5, 6), normal("b", 4, 6), normal("x", 6, 5), normal("probe", 6, 6)
    weight.set_value(weights.reshape(weight.shape))
    bias.set_value(biases)
    x = paddle.to_tensor(inputs, stop_gradient=False)
    y = layer(x, Slots(ids, lengths))
    (y * paddle.to_tensor(probe)).sum().backward()
    owner = np.eye(4)[np.repeat(ids, lengths)]
    assert_close(y, np.einsum("ts,ti,sio->to", owner, inputs, weights) + owner @ biases)
    assert_close(x.grad, np.einsum("ts,to,sio->ti", owner, probe, weights))
    assert_close(weight.grad, np.einsum("ts,ti,to->sio", owner, inputs, probe).reshape(weight.shape))
    assert_close(bias.grad, owner.T @ probe)


def test_slots_that_do_not_fit_are_refused():
    layer, x = CategoryLinear(2, 5, 6), paddle.zeros([3, 5])
    with pytest.raises(ValueError, match="Slot 2"):
        layer(x, Slots([2], 3))
    with pytest.raises(ValueError, match="2 tokens"):
        layer(x, Slots([0, 1]))
