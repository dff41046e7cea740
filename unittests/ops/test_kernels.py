"""The C++ kernels against the plain forms, and attention against a dense NumPy softmax."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

from paddle_embodied import ops
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.ops import optimizer
from paddle_embodied.ops.activation import ACTIVATIONS
from paddle_embodied.ops.convolution import convolution
from paddle_embodied.ops.cpu.build import build_kernels, supported_instruction_sets
from unittests.named_values import normal
from unittests.ops.kernels import both_forms_agree, require_kernels
from unittests.parity import assert_close


@pytest.fixture(autouse=True)
def kernels():
    require_kernels()


def random_ranges(rng, queries, keys):
    edges = [0, *sorted(rng.choice(np.arange(1, keys), 4, replace=False).tolist()), keys]
    spans = [(0, queries - 1, 0, edges[1])]
    for start, end in zip(edges[1:], edges[2:], strict=False):
        first, last = sorted(rng.integers(0, queries + 1, 2).tolist())
        spans.append((first, last, start, end, bool(rng.integers(2))))
    return Ranges(spans)


@pytest.mark.parametrize("seed", range(12))
def test_attention(seed):
    rng = np.random.default_rng(seed)
    queries, keys, key_heads, sharing, size = map(int, rng.integers([3, 6, 1, 1, 2], [150, 260, 4, 4, 80]))
    ranges = random_ranges(rng, queries, keys)
    q = normal("q", queries, key_heads * sharing, size)
    k, v = normal("kv", 2, keys, key_heads, size)
    bias = normal("bias", keys) * (seed % 2)
    key_bias = paddle.to_tensor(bias) if seed % 2 else None
    both_forms_agree(lambda *qkv: ops.attention(*qkv, ranges, key_bias=key_bias), q, k, v)

    scores = np.einsum("qhd,khd->hqk", q, k.repeat(sharing, 1)) / np.sqrt(size) + bias
    weights = np.exp(scores) * ranges.mask(queries, keys)
    expected = np.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdims=True) + 1e-30), v.repeat(sharing, 1))
    assert_close(ops.attention(*map(paddle.to_tensor, (q, k, v)), ranges, key_bias=key_bias), expected, 1e-5)


def test_causal_blocks():
    ranges = Ranges.blocks([70, 1, 130], causal=True)
    assert (ranges.mask(201, 201)[71:, 71:] == np.tri(130)).all()
    both_forms_agree(lambda *qkv: ops.attention(*qkv, ranges), *normal("qkv", 3, 201, 2, 16))


@pytest.mark.parametrize("norm", [ops.rms_norm, ops.layer_norm])
def test_norms(norm):
    x, groups = 3 + normal("x", 700, 53), paddle.to_tensor(np.arange(700, dtype=np.int32) % 3)
    both_forms_agree(norm, x)
    both_forms_agree(norm, x, *normal("affine", 2, 53))
    both_forms_agree(lambda *inputs: norm(*inputs, groups, plus_one=True), x, *normal("tables", 2, 4, 53))


def test_gated_residual():
    groups = paddle.to_tensor(np.arange(700, dtype=np.int32) % 3)
    both_forms_agree(lambda *inputs: ops.gated_residual(*inputs, groups), *normal("x", 2, 700, 53), normal("g", 3, 53))


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations(kind):
    x = 4 * normal("x", 701, 53)
    both_forms_agree(lambda x: ops.activation(x, kind), x)
    both_forms_agree(lambda x, up: ops.activation(x, kind, up), x, normal("up", 701, 53))
    assert np.isnan(ops.activation(paddle.to_tensor([np.nan]), kind).item())


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(interleaved):
    cos, sin = map(paddle.to_tensor, normal("angles", 2, 19, 11))
    both_forms_agree(lambda x: ops.rotary(x, cos, sin, interleaved), normal("x", 19, 3, 22))


def test_linear_with_a_strided_input():
    both_forms_agree(lambda x, w, b: ops.linear(x.T, w, b), normal("x", 33, 70), normal("w", 33, 9), normal("b", 9))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 400, 17), (101, 217, 809), (300, 790, 64)])
def test_linear_across_the_edges_of_its_blocks(sizes):
    rows, inputs, outputs = sizes
    both_forms_agree(ops.linear, normal("x", rows, inputs), normal("w", inputs, outputs), normal("b", outputs))


@pytest.mark.parametrize("seed", range(10))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    clips, frames, rows, columns, inputs, outputs = map(int, rng.integers(1, [3, 5, 36, 14, 35, 40]))
    depth, stride = (1, 3)[seed % 2], (1, 1 + seed // 8, 1 + seed // 8)
    x, weight = normal("x", clips, frames + 2, rows, columns, inputs), normal("w", outputs, inputs, depth, 3, 3)
    tensors = [paddle.to_tensor(item) for item in (x, weight, normal("b", outputs))]
    settings = stride, (int(rng.integers(depth)), 1, 1), (0, 1, 1)
    residual = convolution(*tensors, *settings)
    for extras in ((), (paddle.to_tensor(normal("gain", inputs)), residual)):
        with ops.plain_forms():
            wanted = convolution(*tensors, *settings, *extras)
        assert_close(convolution(*tensors, *settings, *extras), wanted, 1e-5)


@pytest.mark.parametrize("order", [[0, 2, 1, 3], [3, 0, 2, 1], [0, 1, 2, 3]])
def test_permuted(order):
    both_forms_agree(lambda x: ops.permuted(x, order), normal("x", 3, 70, 1, 5))


@pytest.mark.parametrize(("start", "end"), [(0, 2), (2, 5), (3, None), (0, None)])
def test_part(start, end):
    x = normal("x", 2, 7, 3)
    assert_close(ops.part(paddle.to_tensor(x), start, end, axis=1), x[:, start:end], 0)


@pytest.mark.parametrize("rows", [[2], [0, 3, 4]])
def test_table_rows(rows):
    both_forms_agree(lambda table: ops.table_rows(table, np.array(rows)), normal("table", 5, 90, 81))


@pytest.mark.parametrize("rows", [[], [-1], [5], [2, 2], [3, 1]])
def test_rows_that_a_table_cannot_give_are_refused(rows):
    with pytest.raises(ValueError, match="not rising rows"):
        ops.table_rows(paddle.ones([5, 2]), np.array(rows))


def test_dropout_keeps_its_share_and_follows_the_seed():
    x = paddle.to_tensor(np.ones((300, 333), np.float32), stop_gradient=False)
    paddle.seed(1)
    first, second = ops.dropout(x, 0.2), ops.dropout(x, 0.2)
    first.sum().backward()
    assert np.unique(first.numpy()).tolist() == [0, 1.25]
    assert float(first.mean()) == pytest.approx(1, abs=0.01)
    assert float((first * second).mean()) == pytest.approx(1, abs=0.01)  # the two masks are independent
    assert_close(x.grad, first, 0)
    paddle.seed(1)
    assert_close(ops.dropout(x, 0.2), first, 0)


@pytest.mark.parametrize("shape", [(1, 1), (37, 9), (9, 37), (50, 50)])
def test_muon_maps_each_singular_value_by_its_polynomial(shape, form):
    start, gradient, earlier = normal("muon", 3, *shape)
    weight, momentum = paddle.to_tensor(start), paddle.to_tensor(earlier)
    optimizer.muon(weight, paddle.to_tensor(gradient), momentum, rate=0.1, beta=0.8, iterations=3, decay=0.5)
    assert_close(momentum, 0.8 * earlier + 0.2 * gradient, 1e-6)
    left, values, right = np.linalg.svd((0.64 * earlier + 0.36 * gradient).astype(float), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert_close(weight, 0.95 * start - 0.02 * np.sqrt(max(shape)) * (left * values) @ right, 1e-5)


def test_adam_matches_paddle(form):
    start = normal("weight", 5001)
    parameter = paddle.create_parameter([5001], "float32", default_initializer=paddle.nn.initializer.Assign(start))
    reference = paddle.optimizer.AdamW(0.01, 0.8, 0.9, 1e-3, [parameter], 0.1)
    weight, first, second = paddle.to_tensor(start), paddle.zeros([5001]), paddle.zeros([5001])
    for step in range(1, 5):
        values = normal(f"gradient {step}", 5001)
        values[1000:4100] = 0  # as of words that are never seen, but for one that is seen once
        values[3000] = step == 2
        parameter.grad = gradient = paddle.to_tensor(values)
        assert optimizer.sum_of_squares([gradient]) == pytest.approx(float(gradient.square().sum()), rel=1e-5)
        optimizer.adam(
            weight, gradient, first, second, step=step, rate=0.01, beta1=0.8, beta2=0.9, epsilon=1e-3, decay=0.1
        )
        reference.step()
    assert_close(weight - paddle.to_tensor(start), parameter.numpy() - start)


def test_shapes_that_would_overrun_memory_are_refused():
    x = paddle.ones([4, 2, 8])
    with pytest.raises(ValueError, match="ranges need"):
        ops.attention(x, x, x, Ranges.blocks([5]))
    with pytest.raises(ValueError, match="below 2"):
        ops.rms_norm(paddle.ones([1, 8]), paddle.ones([2, 8]), groups=paddle.to_tensor([2], "int32"))
    with pytest.raises(ValueError, match="same key twice"):
        ops.attention(x, x, x, Ranges([(0, 4, 0, 3), (1, 2, 2, 4)]))


BUILDS = {
    **{name: (name, "c++") for name in supported_instruction_sets()},
    "clang": (supported_instruction_sets()[0], "clang++"),
}
if "avx512" not in supported_instruction_sets():
    BUILDS["as wide as avx512"] = ("baseline", "c++ -DWIDEST_LANES")


@pytest.mark.parametrize("name", BUILDS)
def test_each_build_on_two_threads(name, monkeypatch):
    instruction_set, compiler = BUILDS[name]
    probe = f"{compiler} -fopenmp -fsyntax-only -include omp.h -x c++ /dev/null"
    if subprocess.run(probe, shell=True, capture_output=True, timeout=60).returncode:
        pytest.skip(f"no {compiler} with OpenMP")
    monkeypatch.setenv("CXX", compiler)
    build_kernels(instruction_set)  # or each test would try a compile that fails
    environment = {**os.environ, "PADDLE_EMBODIED_KERNELS": instruction_set, "OMP_NUM_THREADS": "2"}
    others = ("test_convolutions.py", "test_grids.py", "test_joined.py", "test_blocks.py")
    files = [__file__, *map(Path(__file__).with_name, others)]
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", "not each_build and not every_famil"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout
