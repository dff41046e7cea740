"""Whole blocks against the same layers on plain Paddle, and the cases in which a block must not be joined."""

import contextlib
import gc
import itertools
import weakref
from unittest.mock import patch

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

from paddle_embodied import load_config, load_policy, ops, train
from paddle_embodied.backbones import davit
from paddle_embodied.backbones.qwen3 import Qwen3Layer
from paddle_embodied.backbones.siglip import EncoderLayer
from paddle_embodied.backbones.sizes import Qwen3Size
from paddle_embodied.core.config import TrainingConfig
from paddle_embodied.core.ranges import Ranges, offsets
from paddle_embodied.models._groot import head
from paddle_embodied.nn.layers import Linear, freeze, through
from paddle_embodied.nn.lora import Adapter
from paddle_embodied.nn.positions import Angles
from paddle_embodied.ops import internals
from paddle_embodied.ops.arrays import to_tensors
from paddle_embodied.ops.cpu import native
from paddle_embodied.ops.cpu.blocks import kernel_list, plan, running, separate_operations
from paddle_embodied.ops.cpu.blocks.kernel_list import KernelList
from paddle_embodied.ops.cpu.blocks.placeholders import Buffer
from paddle_embodied.ops.rearranging import column_parts
from unittests.models.test_every_family import NAMES, chunks_of
from unittests.named_values import normal, random_weight
from unittests.ops.kernels import both_forms_agree, require_kernels
from unittests.parity import assert_close
from unittests.training.runs import metrics

RANGES = Ranges.blocks([4, 5])


@pytest.fixture(autouse=True)
def kernels():
    require_kernels()


@contextlib.contextmanager
def counting_passes():
    with patch.object(KernelList, "run", autospec=True, side_effect=KernelList.run) as run:
        yield run


def randomised(layer, seed="weights"):
    for name, parameter in layer.named_parameters():
        parameter.set_value(random_weight(f"{seed} {name}", parameter.shape, centre=float("norm" in name)))
    return layer


def outcome(layer, function, arrays, frozen=()):
    """The results, and then the gradient of each input and parameter."""
    paddle.seed(3)
    inputs = [paddle.to_tensor(array, stop_gradient=place in frozen) for place, array in enumerate(arrays)]
    results = function(*inputs)
    sum((y * paddle.to_tensor(normal(f"up {i}", *y.shape))).sum() for i, y in enumerate(results)).backward()
    gradients = [item.grad for item in (*inputs, *layer.parameters())]
    found = [None if item is None else item.numpy() for item in (*results, *gradients)]
    layer.clear_gradients(set_to_zero=False)
    return found


def agrees(layer, function, *arrays, frozen=(), reference=ops.plain_forms, passes=2):
    with counting_passes() as run:
        found = outcome(layer, function, arrays, frozen)
    assert run.call_count == passes
    with reference():
        wanted = outcome(layer, function, arrays, frozen)
    largest = max(np.abs(item).max() for item in wanted if item is not None)
    for index, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        # A joined projection gives zeros to a layer whose result nobody read.
        ours, theirs = (0 if item is None else item for item in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-6 * largest, err_msg=f"result {index}")


def decoder():
    """With a function of the tokens and of past keys and values, and arrays for it."""
    layer = randomised(Qwen3Layer(Qwen3Size(1, 20, 4, 2, 6, 33)))
    angles, ranges = to_tensors(Angles.at(np.arange(9), 6)), Ranges([(0, 9, 0, 12, True)])
    return layer, lambda x, *past: layer(x, angles, ranges, *past), [normal("x", 9, 20), *normal("past", 2, 3, 2, 6)]


@pytest.mark.parametrize("read", [(0, 1, 2), (2,), (0,), (1, 2)])
def test_any_of_the_results_may_go_unread(read):
    layer, function, arrays = decoder()
    agrees(layer, lambda *inputs: [y for i, y in enumerate(function(*inputs)) if i in read], *arrays)


@pytest.mark.parametrize("inputs", [(), (0,), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("parts", [(), ("input_layernorm", "self_attn"), ("mlp",)])
def test_any_part_may_be_frozen(inputs, parts):
    layer, function, arrays = decoder()
    freeze(*(getattr(layer, name) for name in parts))
    agrees(layer, function, *arrays, frozen=inputs)
    keys, _, x = function(*(paddle.to_tensor(item, stop_gradient=i in inputs) for i, item in enumerate(arrays)))
    assert (keys.stop_gradient, x.stop_gradient) == (len(inputs) == 3 and "self_attn" in parts, False)


def test_adapters_are_part_of_the_block():
    layer = davit.Block(davit.ChannelAttention(8, 2), 8, 0.0)
    for linear in [item for item in layer.sublayers() if isinstance(item, Linear)]:
        linear.lora = Adapter(*linear.weight.shape, TrainingConfig(lora_r=3, lora_alpha=5))
    agrees(randomised(layer), lambda x: [layer(x)], normal("x", 2, 3, 5, 8))


def test_dropped_paths_and_padded_windows():
    layer = randomised(davit.Block(davit.WindowAttention(8, 2, 3), 8, 0.5))
    agrees(layer, lambda x: [layer(x)], normal("x", 6, 4, 5, 8))


def test_dropout_draws_what_separate_operations_do_and_afresh_each_time():
    layer, x = randomised(head.ContextBlock(12, 2, 0.3)), normal("x", 9, 12)
    agrees(layer, lambda x: [layer(x, RANGES)], x, reference=separate_operations)
    first, second = (layer(paddle.to_tensor(x), RANGES) for _ in range(2))
    assert float((first - second).abs().max()) > 0.1


def stack(count=3):
    return paddle.nn.LayerList(randomised(EncoderLayer(12, 2, 20), f"layer {index}") for index in range(count))


def test_layers_of_one_kind_share_a_plan_and_keep_their_own_weights():
    layers = stack()
    running._plan.cache_clear()
    agrees(layers, lambda x: [through(layers, x, RANGES)], normal("x", 9, 12), passes=6)
    assert running._plan.cache_info().misses == 1


def test_a_layer_that_runs_twice():
    (layer,) = stack(1)
    agrees(layer, lambda x: [layer(layer(x, RANGES), RANGES)], normal("x", 9, 12), passes=4)


@pytest.mark.parametrize("is_recomputed", [False, True])
def test_activations_last_until_the_backward_pass_or_are_recomputed(is_recomputed):
    (layer,), made = stack(1), []

    def watched(floats):
        made.append(weakref.ref(room := kernel_list.allocate(floats)))
        return room

    x = paddle.to_tensor(normal("x", 9, 12), stop_gradient=False)
    with patch.object(plan, "allocate", watched):
        y = recompute(lambda x: layer(x, RANGES), x, use_reentrant=False) if is_recomputed else layer(x, RANGES)
        assert (made[0]() is None) == is_recomputed
        y.sum().backward()
    assert [item() for item in made] == [None] * (1 + is_recomputed)


def test_a_frozen_stack_is_one_pass_and_a_trained_one_is_not():
    layers, x = stack(), paddle.to_tensor(normal("x", 9, 12))
    with separate_operations():
        wanted = through(layers, x, RANGES)
    for passes in (3, 1):
        with counting_passes() as run:
            assert_close(through(layers, x, RANGES), wanted, 0)
        assert run.call_count == passes
        freeze(layers)


class Halved(Linear):
    def forward(self, x):
        return super().forward(x) / 2


def halved(layer):
    internals.become(layer.mlp.fc2.weight, layer.mlp.fc2.weight.astype("bfloat16"))


CHANGES = {
    "a hook": lambda layer: layer.mlp.fc2.register_forward_post_hook(lambda _, inputs, output: paddle.tanh(output)),
    "a subclass": lambda layer: setattr(layer.mlp, "fc2", randomised(Halved(20, 12))),
    "one of Paddle's layers": lambda layer: setattr(layer, "layer_norm2", paddle.nn.Tanh()),
    "a replaced method": lambda layer: setattr(layer.layer_norm1, "forward", paddle.sin),
    "a setting": lambda layer: setattr(layer.mlp, "activation", "silu"),
    "a weight": lambda layer: layer.mlp.fc1.weight.set_value(normal("other", 12, 20)),
    "weights in another type": lambda layer: layer.mlp.fc2.weight.set_value(normal("other", 20, 12)) or halved(layer),
    "a weight of another size": lambda layer: setattr(layer, "mlp", randomised(EncoderLayer(12, 2, 7)).mlp),
}


@pytest.mark.parametrize("change", CHANGES)
@paddle.no_grad()
def test_a_change_after_the_first_call_takes_effect(change):
    layers, x = stack(), paddle.to_tensor(normal("x", 9, 12))
    before = through(layers, x, RANGES)
    CHANGES[change](layers[1])
    found = through(layers, x, RANGES)
    with ops.plain_forms():
        assert_close(found, through(layers, x, RANGES), 2e-5)
    assert float((found - before).abs().max()) > 0.01


def test_a_described_layer_is_freed_with_its_last_name():
    (layer,) = stack(1)
    layer(paddle.to_tensor(normal("x", 9, 12)), RANGES)
    weight, layer = weakref.ref(layer.mlp.fc1.weight), None
    gc.collect()
    assert weight() is None


def test_a_view_that_is_not_dense_is_read_in_its_order():
    (layer,) = stack(1)
    agrees(layer, lambda x: [layer(x.T, RANGES)], normal("x", 12, 9))


def test_wrong_inputs_give_the_operations_own_errors():
    layer, time = head.Block(12, 12, 2, 0.0), paddle.ones([2, 12])
    with pytest.raises(ValueError, match="groups must be 9 int32 values below 2"):
        layer(paddle.ones([9, 12]), time, paddle.full([9], 2, "int32"), RANGES)
    with pytest.raises(ValueError, match="The ranges need 9 queries"):
        layer(paddle.ones([8, 12]), time, paddle.zeros([8], "int32"), RANGES)


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_are_alive_together_never_overlap(seed):
    rng = np.random.default_rng(seed)
    buffers = [Buffer(int(elements)) for elements in rng.integers(1, 100, 14)]
    edges = offsets(map(kernel_list.floats_for, buffers[:4]))
    tenants = {buffer: start - edges[-1] for buffer, start in zip(buffers[:4], edges, strict=False)}
    uses = [[buffers[i] for i in rng.choice(14, 3)] for _ in range(9)]
    starts = tenants | kernel_list.lay_out(uses, buffers[4:], tenants)
    assert all(start >= 0 or start + buffer.elements <= 0 for buffer, start in starts.items())
    for now in range(len(uses)):
        alive = {*tenants, *itertools.chain(*uses[: now + 1])} & set(itertools.chain(*uses[now:]))
        cells = [cell for buffer in alive for cell in range(starts[buffer], starts[buffer] + buffer.elements)]
        assert len(cells) == len(set(cells)) and min(cells) >= -edges[-1]


def test_rows_in_another_order_with_blanks_between():
    x, rows = normal("x", 5, 3, 2), np.array([3, 5, 0, 1, 5])
    assert_close(ops.reordered(paddle.to_tensor(x), rows), np.concatenate([x, 0 * x])[rows], 0)
    both_forms_agree(lambda x: ops.reordered(x, rows), x)
    for wrong in ([0, 0], [6], [-1]):
        with pytest.raises(ValueError, match="not distinct rows"):
            ops.reordered(paddle.to_tensor(x), np.array(wrong))


def test_parts_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="cannot be laid end to end"):
        ops.concatenated([paddle.ones([2, 3]), paddle.ones([2, 4])])
    with pytest.raises(ValueError, match="cannot be cut"):
        column_parts(paddle.ones([2, 7]), 3)


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("vlm")])
def test_every_familys_blocks_are_joined(name, tmp_path):
    """A block that Paddle refuses to trace would only be slower, so no other test would notice."""
    refusals, make_plan = [], running.Plan

    def watched(*arguments):
        try:
            return make_plan(*arguments)
        except (AttributeError, TypeError, ValueError) as error:
            refusals.append((arguments[0], error))
            raise

    running._plan.cache_clear()
    flags = {"dataset_format": "dummy", "train_iters": 1, "global_batch_size": 2, "visualdl": False, "use_lora": True}
    with patch.object(running, "Plan", watched), counting_passes() as run:
        folder = train(load_config(name, output_dir=tmp_path / "run", **flags)).folder
        trained = run.call_count
        policy = load_policy(folder, dtype="int8")
        found = chunks_of(policy), chunks_of(policy)  # the second has the time's tables from the first
    assert refusals == []
    assert 0 < trained < run.call_count
    with separate_operations(), patch.object(native, "call", wraps=native.call) as call:
        np.testing.assert_array_equal(found, [chunks_of(policy)] * 2)
    assert call.called


@pytest.mark.parametrize("name", NAMES)
def test_every_family_runs_as_many_whole_blocks_in_bfloat16(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_EMBODIED_CPU_BFLOAT16", "1")
    flags = {"dataset_format": "dummy", "train_iters": 2, "global_batch_size": 2, "visualdl": False, "num_workers": 0}
    passes, losses = {}, {}
    for dtype in ("float32", "bfloat16"):
        with counting_passes() as run:
            folder = train(load_config(name, output_dir=tmp_path / dtype, dtype=dtype, save_interval=0, **flags)).folder
        passes[dtype], losses[dtype] = run.call_count, [row["loss"] for row in metrics(folder)]
    assert passes["bfloat16"] == passes["float32"] > 0
    assert losses["bfloat16"] != losses["float32"]
    np.testing.assert_allclose(losses["bfloat16"], losses["float32"], rtol=2e-2)
