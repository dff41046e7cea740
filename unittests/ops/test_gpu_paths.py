"""What we pass to Paddle's GPU operations, and what happens when one of them is missing or wrong."""

from unittest.mock import Mock

import numpy as np
import paddle
import pytest

from paddle_embodied import ops
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.ops import arrays, checklist, devices, graphs
from paddle_embodied.ops.attention import FLASH_CHECKS
from paddle_embodied.ops.gpu.attention import mask_columns, sequences
from unittests.named_values import normal
from unittests.ops import gpu_stand_ins
from unittests.ops.gpu_stand_ins import pretend_gpu
from unittests.ops.kernels import agrees_with_plain
from unittests.parity import assert_close


def test_every_path_passes_its_self_check():
    with pretend_gpu() as calls:
        assert [check.fault_of_fused() for check in checklist.FUSED_CHECKS] == [""] * 12
    assert len(calls) == 7


def test_random_ranges_reach_the_kernels_unchanged():
    kinds = set()
    for seed in range(300):
        rng = np.random.default_rng(seed)
        rows, columns = (np.cumsum([0, *rng.integers(1, 4, 3)]).tolist() for _ in range(2))
        columns = rows if seed % 3 == 0 else columns
        cells = [(i, j) for i in range(3) for j in range(3) if rng.random() < (0.9 if i == j else 0.2)]
        ranges = Ranges((*rows[i : i + 2], *columns[j : j + 2], i == j and seed % 2 == 0) for i, j in cells)
        layout, wanted = (ranges.spans, rows[-1], columns[-1]), ranges.mask(rows[-1], columns[-1])
        if (table := mask_columns(*layout)) is not None:
            places = np.arange(rows[-1])[:, None]
            assert (((places < table[0, 0, :, 0]) & (places >= table[0, 0, :, 1])) == wanted).all()
        if ranges.spans and (runs := sequences(*layout)) is not None:
            keys, found = np.arange(columns[-1]) if runs.key_rows is None else runs.key_rows, np.zeros_like(wanted)
            for i, (top, bottom) in enumerate(zip(runs.query_edges, runs.query_edges[1:], strict=False)):
                own = keys[runs.key_edges[i] : runs.key_edges[i + 1]]
                found[top:bottom, own] = np.tri(bottom - top, len(own)) if runs.causal else True
            assert (found == wanted).all()
            kinds.add((runs.causal, runs.key_rows is None, table is None))
    assert len(kinds) >= 4


@pytest.mark.parametrize(
    ("spans", "kernel"),
    [
        ([(0, 4, 0, 3), (4, 9, 3, 8)], "flash_attn_unpadded"),
        ([(0, 4, 0, 8), (4, 9, 3, 8)], "flashmask_attention"),
        ([(0, 9, 0, 8, True), (0, 1, 0, 0)], None),  # the first query sees nothing
        ([(0, 2, 0, 8), (2, 4, 5, 8), (4, 9, 0, 3)], "flash_attn_unpadded"),
        ([(2, 4, 5, 8), (0, 2, 0, 8), (4, 9, 0, 3)], "flashmask_attention"),  # the same, listed in a better order
    ],
)
def test_attention_picks_its_kernel(spans, kernel):
    bias = paddle.to_tensor(normal("bias", 8))
    with pretend_gpu() as calls:
        assert not checklist.check_fused_operations()
        calls.clear()
        attend = lambda *qkv: ops.attention(*qkv, Ranges(spans), 0.3, bias)  # noqa: E731
        agrees_with_plain(attend, normal("q", 9, 4, 7), *normal("kv", 2, 8, 2, 7))
    assert list(calls) == [kernel] * bool(kernel)


def test_a_key_bias_survives_bfloat16():
    q, k, v = paddle.zeros([1, 1, 8]), paddle.zeros([2, 1, 8]), paddle.eye(2, 8).unsqueeze(1)
    ranges, bias = Ranges.blocks([1], [2]), paddle.to_tensor(np.log([497, 489]), "float32")
    with pretend_gpu(paddle.bfloat16) as calls, FLASH_CHECKS.unpadded.alone():
        found = ops.attention(q, k, v.astype("bfloat16"), ranges, key_bias=bias)
        assert ops.attention(q, k, v, ranges).dtype == paddle.float32  # which flash attention refuses
    assert (found.dtype, calls) == (paddle.bfloat16, {"flash_attn_unpadded": 1})
    assert_close(found.astype("float32")[0, 0, :2], np.array([497, 489]) / 986, 3e-3)


def missing(**_):
    raise RuntimeError("(NotFound) The kernel is not registered.")


def with_a_wrong_gradient(**arguments):
    y, inverse = gpu_stand_ins.rms_norm(**arguments)
    return (y + y.detach()) / 2, inverse


@pytest.mark.parametrize(("stand_in", "cause"), [(missing, "not registered"), (with_a_wrong_gradient, "off by")])
def test_a_failed_path_warns_once_and_the_plain_form_runs(stand_in, cause, caplog):
    with pretend_gpu(rms_norm=stand_in):
        for _ in range(2):
            agrees_with_plain(ops.rms_norm, normal("x", 5, 8), normal("gain", 8))
    (warning,) = caplog.messages
    assert "RMS norm" in warning and cause in warning


def test_serving_keeps_a_kernel_whose_backward_pass_is_wrong(caplog):
    x = paddle.to_tensor(normal("x", 5, 8))
    with pretend_gpu(rms_norm=with_a_wrong_gradient) as calls, paddle.no_grad():
        assert not checklist.check_fused_operations(backward=False)
        calls.clear()
        ops.rms_norm(x)
    assert calls == {"rms_norm": 1} and not caplog.messages


def test_a_graph_is_recorded_on_the_device_in_use(monkeypatch):
    made = Mock()
    monkeypatch.setattr(graphs.graphs, "CUDAGraph", made)
    graphs.record(lambda: None)
    assert made.call_args.args[0].is_cpu_place()


def test_uploads_are_pinned_and_run_one_batch_ahead(monkeypatch):
    sent, to_tensor = [], paddle.to_tensor

    class Pinned:
        def __init__(self, array, place):
            assert place == "gpu_pinned"
            self.array = array

        def cuda(self, blocking):
            sent.append((int(self.array[0]), blocking))
            return to_tensor(self.array)

    monkeypatch.setattr(devices, "current", lambda: devices.Cuda("gpu:0"))
    monkeypatch.setattr(paddle, "to_tensor", Pinned)
    seen = [(int(batch["x"][0]), len(sent)) for batch in arrays.upload_ahead({"x": np.array([i])} for i in range(3))]
    assert seen == [(0, 2), (1, 3), (2, 3)]
    monkeypatch.setattr(devices.accelerators, "_LARGEST_PINNED", 1)
    arrays.to_tensors([np.array([7])])  # a batch is pinned whatever its size
    assert sent[-1][0] == 7 and not any(blocking for _, blocking in sent)
