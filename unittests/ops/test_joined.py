"""Operations that join several layers, and products in narrower types, against NumPy and the plain forms."""

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_embodied import ops
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.nn.layers import MLP, Linear, project
from paddle_embodied.ops import devices, precision
from paddle_embodied.ops.channel_attention import channel_attention
from paddle_embodied.ops.cpu import products
from paddle_embodied.ops.flat import Part, write_parts
from paddle_embodied.ops.grid_convolution import convolve, convolve_transposed
from paddle_embodied.ops.keyed_dropout import dropped_attention
from unittests.named_values import normal
from unittests.ops.kernels import both_forms_agree, require_kernels
from unittests.parity import assert_close

EDGES = [
    (1, 1, 1),
    (5, 401, 17),
    (43, 1100, 290),
    (391, 35, 111),
]  # rows, inputs and outputs, around the kernels' blocks


@pytest.fixture(autouse=True)
def kernels():
    require_kernels()


def layer_inputs(rows, inputs, outputs):
    shapes = {"x": (rows, inputs), "weight": (inputs, outputs), "bias": (outputs,), "residual": (rows, outputs)}
    return [normal(name, *shape) for name, shape in shapes.items()]


@pytest.mark.parametrize("sizes", EDGES)
def test_a_residual_inside_the_product(sizes):
    x, weight, bias, residual = arrays = layer_inputs(*sizes)
    assert_close(ops.linear(*map(paddle.to_tensor, arrays)), x @ weight + bias + residual, 1e-5)
    both_forms_agree(ops.linear, *arrays)


@pytest.mark.parametrize(("parts", "head_size"), [(1, None), (3, None), (1, 5), (3, 5)])
def test_projections(parts, head_size):
    def project_all(x, first, bias, second):
        results = ops.projections(x, [ops.Affine(first, bias), ops.Affine(second)], parts, head_size)
        assert results[-1].shape == ([14, 3 // parts, 5] if head_size else [2, 7, 15 // parts])
        return paddle.concat([result.reshape([14, -1]) for result in results], axis=1)

    x, first, bias, second = arrays = (
        normal("x", 2, 7, 401),
        normal("a", 401, 60),
        normal("b", 60),
        normal("c", 401, 15),
    )
    wanted = np.concatenate([x @ first + bias, x @ second], axis=2).reshape(14, -1)
    assert_close(project_all(*map(paddle.to_tensor, arrays)), wanted, 1e-5)
    both_forms_agree(project_all, *arrays)


@pytest.mark.parametrize("frozen", [(), ("x",), ("gate", "up"), ("down",), ("x", "gate", "up", "bias"), ("gate",)])
@pytest.mark.parametrize("is_gated", [False, True])
def test_an_mlp_with_any_part_frozen(frozen, is_gated):
    shapes = {"x": (9, 21), "gate": (21, 50), "bias": (50,), "down": (50, 21), "residual": (9, 21)}
    arrays = {
        name: normal(name, *shape) / 3 for name, shape in (shapes | {"up": (21, 50)} if is_gated else shapes).items()
    }
    trained = [name for name in arrays if name not in frozen]

    def mlp(*tensors):
        given = {name: paddle.to_tensor(array) for name, array in arrays.items()} | dict(
            zip(trained, tensors, strict=True)
        )
        inner = [ops.Affine(given["gate"], given["bias"]), *([ops.Affine(given["up"])] if is_gated else [])]
        return ops.feed_forward(given["x"], inner, "gelu_tanh", ops.Affine(given["down"]), given["residual"])

    both_forms_agree(mlp, *(arrays[name] for name in trained))


def test_a_users_hook_on_a_linear_layer_still_runs():
    mlp, x = MLP(4, 8, "silu"), paddle.to_tensor(normal("x", 3, 4))
    assert float(mlp(x).abs().max()) > 0
    mlp.fc1.register_forward_post_hook(lambda layer, inputs, output: output * 0)
    assert float(mlp(x).abs().max()) == 0
    mlp.fc2.register_forward_post_hook(lambda layer, inputs, output: output * 0)
    assert_close(mlp(x, residual=x), x, 0)
    plain, hooked = project(x, Linear(4, 8), mlp.fc1)
    assert float(plain.abs().max()) > 0 == float(hooked.abs().max())


def test_shapes_that_would_overrun_memory_are_refused():
    x, square = paddle.ones([3, 4]), ops.Affine(paddle.ones([4, 4]))
    with pytest.raises(ValueError, match="differ in shape"):
        ops.linear(x, *square, x[:2])
    with pytest.raises(ValueError, match="differ in shape"):
        ops.feed_forward(x, [square], "silu", square, x[:2])
    with pytest.raises(ValueError, match="does not fit"):
        ops.feed_forward(x, [square], "silu", ops.Affine(paddle.ones([5, 4])))
    with pytest.raises(ValueError, match="cannot be cut"):
        ops.projections(x, [square], parts=3)


@pytest.mark.parametrize(("tokens", "groups", "size"), [(1, 1, 1), (49, 3, 32), (400, 2, 7)])
def test_channel_attention(tokens, groups, size):
    if tokens > 1:  # one channel's softmax has no gradient to compare
        both_forms_agree(lambda *qkv: channel_attention(*qkv, groups), *normal("qkv", 3, 2, tokens, groups * size))
    q, k, v = normal("qkv", 3, 2, tokens, groups, size)
    weights = np.exp(np.einsum("ntgi,ntgj->ngij", q, k) / np.sqrt(tokens))
    wanted = np.einsum("ngij,ntgj->ntgi", weights / weights.sum(-1, keepdims=True), v).reshape(2, tokens, -1)
    assert_close(
        channel_attention(*(paddle.to_tensor(x.reshape(wanted.shape)) for x in (q, k, v)), groups), wanted, 1e-5
    )


@pytest.mark.parametrize("lengths", [[5, 5, 5], [5, 5, 3, 3, 5]])
def test_the_plain_attention_takes_samples_of_one_length_together(lengths):
    tokens, bias = sum(lengths), paddle.to_tensor(normal("bias", sum(lengths)))
    arrays = normal("q", tokens, 4, 6), *normal("kv", 2, tokens, 2, 6)
    both_forms_agree(lambda *qkv: ops.attention(*qkv, Ranges.blocks(lengths), key_bias=bias), *arrays)


def as_int8(weight):
    integers, scales = products.quantized(weight)
    tensor = paddle.to_tensor(integers)
    setattr(tensor, products.SCALES, paddle.to_tensor(scales))
    return tensor, integers * scales


@pytest.mark.parametrize("sizes", EDGES)
@paddle.no_grad()
def test_int8_weights(sizes, form):
    x, weight, bias, residual = layer_inputs(*sizes)
    tensor, rounded = as_int8(weight)
    assert (np.abs(rounded - weight) <= np.abs(weight).max(0) / 253).all()
    found = ops.linear(paddle.to_tensor(x), tensor, paddle.to_tensor(bias), paddle.to_tensor(residual))
    assert_close(found, x @ rounded + bias + residual, 1e-4)


@paddle.no_grad()
def test_int8_sums_never_overflow_and_rows_keep_apart():
    x = np.array([[1.0], [0.0], [np.nan], [np.inf], [-1e-6]], np.float32).repeat(1500, 1)
    tensor, _ = as_int8(np.ones((1500, 40), np.float32) * np.arange(40, dtype=np.float32))
    found = np.concatenate(ops.projections(paddle.to_tensor(x), [ops.Affine(tensor)], parts=2), axis=1)
    np.testing.assert_allclose(found[[0, 1, 4]], np.outer([1500, 0, -1.5e-3], np.arange(40)), rtol=1e-5)
    assert np.isnan(found[2:4]).all()


def in_bfloat16(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.fixture
def bfloat16_products(monkeypatch):
    monkeypatch.setenv("PADDLE_EMBODIED_CPU_BFLOAT16", "1")


@pytest.mark.parametrize("sizes", EDGES)
def test_bfloat16_products_round_their_factors_and_nothing_else(sizes, bfloat16_products):
    x, weight, bias, residual = arrays = layer_inputs(*sizes)
    tensors, upstream = [paddle.to_tensor(item, stop_gradient=False) for item in arrays], normal("up", *residual.shape)
    with devices.current().autocast("bfloat16"):
        y = ops.linear(*tensors)
    y.backward(paddle.to_tensor(upstream))
    assert_close(y, in_bfloat16(x) @ in_bfloat16(weight) + bias + residual, 1e-5)
    assert_close(tensors[0].grad, in_bfloat16(upstream) @ in_bfloat16(weight).T, 1e-5)
    assert_close(tensors[1].grad, in_bfloat16(x).T @ in_bfloat16(upstream), 1e-5)
    assert_close(tensors[2].grad, upstream.sum(0), 1e-5)


@pytest.mark.parametrize("sizes", [(7, 35, 18), (43, 601, 1102)])
@pytest.mark.parametrize("multiplies", [False, True])
def test_frozen_weights_that_are_stored_in_bfloat16(multiplies, sizes):
    x, weight, bias, upstream = layer_inputs(*sizes)
    layer = ops.Affine(paddle.to_tensor(in_bfloat16(weight)).astype("bfloat16"), paddle.to_tensor(bias))
    tensor, rounded = paddle.to_tensor(x, stop_gradient=False), in_bfloat16 if multiplies else np.asarray
    with precision.cpu_bfloat16(multiplies):
        found = paddle.concat(ops.projections(tensor, [layer], parts=2), axis=1)
    found.backward(paddle.to_tensor(upstream))
    assert_close(found, rounded(x) @ in_bfloat16(weight) + bias, 1e-5)
    assert_close(tensor.grad, rounded(upstream) @ in_bfloat16(weight).T, 1e-5)


@pytest.mark.parametrize("multiplies", [False, True])
def test_a_rows_result_does_not_depend_on_the_other_rows(multiplies):
    x, weight, _, _ = map(paddle.to_tensor, layer_inputs(401, 700, 100))
    with precision.cpu_bfloat16(multiplies):
        whole = ops.linear(x, weight)
        for rows in (1, 3, 7, 50):
            assert_close(ops.linear(x[-rows:], weight), whole[-rows:], 0)


_RANGES, _CODES = Ranges([(0, 70, 0, 131, True), (70, 75, 131, 230)]), np.arange(1, 150, 2, np.int32) * 7919
_HEADS = (75, 2, 37), (230, 2, 37), (230, 2, 37)
ROUNDED = {
    "attention": (lambda *qkv: ops.attention(*qkv, _RANGES), _HEADS),
    "dropped attention": (lambda *qkv: dropped_attention(*qkv, 5, None, paddle.to_tensor(_CODES), "", 0.1), _HEADS),
    "convolution": (lambda x, weight: convolve(x, weight, stride=2), [(4, 17, 15, 3), (3, 3, 3, 20)]),
    "convolution along one axis": (convolve, [(23, 6, 32), (5, 32, 16)]),
    "transposed convolution": (convolve_transposed, [(3, 5, 7), (4, 9, 7), (9,)]),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_other_products_are_rounded_too_in_both_passes(name):
    (function, shapes), results = ROUNDED[name], []
    for multiplies in (True, False):
        inputs = [paddle.to_tensor(normal(str(i), *shape), stop_gradient=False) for i, shape in enumerate(shapes)]
        with precision.cpu_bfloat16(multiplies):
            output = function(*inputs)
        output.backward(paddle.to_tensor(normal("upstream", *output.shape)))
        results.append([item.numpy() for item in (output, inputs[0].grad, inputs[1].grad)])
    for narrow, wide in zip(*results, strict=True):
        assert 1e-4 < np.linalg.norm(narrow - wide) / np.linalg.norm(wide) < 1e-2


@pytest.mark.parametrize(("vendor", "is_offered"), [("AuthenticAMD", True), ("GenuineIntel", False)])
def test_bfloat16_products_are_offered_only_where_they_are_faster(vendor, is_offered, monkeypatch):
    monkeypatch.delenv("PADDLE_EMBODIED_CPU_BFLOAT16")
    monkeypatch.setattr(products, "cpu_features", lambda: {vendor})
    for instruction_set in ("avx512_bf16", "avx512"):
        monkeypatch.setattr(products.native, "instruction_set", lambda name=instruction_set: name)
        assert products.has_bfloat16() == (is_offered and instruction_set == "avx512_bf16")


def test_a_wrong_choice_of_products_is_named(monkeypatch):
    monkeypatch.setenv("PADDLE_EMBODIED_CPU_BFLOAT16", "yes")
    with pytest.raises(UserError, match="PADDLE_EMBODIED_CPU_BFLOAT16"):
        devices.current().autocast("bfloat16")


def test_parts_are_laid_out_with_zeros_between_them():
    flat, square = paddle.full([12], 7.0), paddle.to_tensor([[1.0, 2.0], [3.0, 4.0]])
    write_parts(flat, [Part(1, 5, square.T), Part(6, 8, None), Part(8, 10, square[0].astype("float64"))])
    assert flat.tolist() == [0, 1, 3, 2, 4, 0, 7, 7, 1, 2, 0, 0]


def test_a_part_has_memory_of_its_own(form):
    x = paddle.ones([3, 6])
    ops.part(x, 1, 4, axis=1).zero_()
    assert float(x.min()) == 1
