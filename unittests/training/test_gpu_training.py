"""Whole runs through the GPU's paths, on stand-ins, and through `--compile`. Each must give the ordinary run."""

from unittest.mock import patch

import numpy as np
import paddle
import pytest

from paddle_embodied import ops
from paddle_embodied.core.config_files import shipped_configs
from paddle_embodied.core.errors import UserError
from paddle_embodied.nn.dropout import attention_within_samples
from paddle_embodied.ops import compiling, devices, graphs
from paddle_embodied.ops.arrays import keeping_constants, to_tensor
from paddle_embodied.training.trainer import Trainer
from unittests.named_values import normal
from unittests.ops.gpu_stand_ins import no_host_copies, pretend_gpu, pretend_graphs
from unittests.training.runs import curves, launch_runs, run

FLAGS = {"dataset_format": "dummy", "train_iters": 3, "global_batch_size": 2, "save_interval": 0, "visualdl": False}
FLAGS |= {"lr_warmup_iters": 0, "num_workers": 0}
ONE_LAYOUT = ["data.dummy.words=[3,3]", "model.state_in_prompt=false"]


def trained(folder, name="pi05_tiny", dotlist=(), **flags):
    run(name, dotlist, FLAGS | {"output_dir": folder} | flags)
    return curves(folder)


@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.endswith("_tiny")])
def test_a_family_trains_alike_and_never_waits_inside_a_pass(name, tmp_path, monkeypatch):
    wanted, add = trained(tmp_path / "cpu", name), Trainer._add_micro_batch
    with pretend_gpu() as calls:
        np.testing.assert_allclose(trained(tmp_path / "gpu", name), wanted, rtol=2e-4)
    has_no_flash = name.startswith(("diffusion", "act"))  # one has no attention, and the other drops its weights
    assert calls["flash_attn_unpadded"] + calls["flashmask_attention"] > 10 or has_no_flash
    assert calls["adamw"] > 2

    def twice(self, *arguments):
        add(self, *arguments)  # which sends the constants
        with no_host_copies():
            return add(self, *arguments)

    monkeypatch.setattr(Trainer, "_add_micro_batch", twice)
    with ops.plain_forms():  # as on a GPU in float32, or after a failed trial
        trained(tmp_path / "watched", name, train_iters=1)


@pytest.mark.parametrize("name", ["pi05_tiny", "lingbot_va_tiny", "xvla_tiny", "groot_n1_7_tiny"])
def test_compiling_changes_nothing(name, tmp_path, caplog):
    with patch.object(compiling, "_checked_program", wraps=compiling._checked_program) as build:
        found = trained(tmp_path / "compiled", name, compile=True, recompute=name == "pi05_tiny")
    np.testing.assert_allclose(found, trained(tmp_path / "eager", name), rtol=1e-4)
    assert 3 <= build.call_count <= 20
    assert "uncompiled" not in caplog.text


def test_a_program_that_is_wrong_is_not_used(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(paddle.jit, "to_static", lambda function, **_: lambda given: 2 * function(given))
    np.testing.assert_allclose(trained(tmp_path / "a", compile=True), trained(tmp_path / "b"), rtol=1e-4)
    assert "plain_norm runs uncompiled" in caplog.text


@pytest.fixture
def replays(monkeypatch):
    return pretend_graphs(monkeypatch)


@pytest.mark.parametrize("flags", [{}, {"dtype": "bfloat16", "gradient_accumulation_steps": 2}])
def test_graphs_change_nothing(flags, replays, tmp_path, caplog):
    found = trained(tmp_path / "graphs", dotlist=ONE_LAYOUT, cuda_graphs=True, train_iters=5, **flags)
    np.testing.assert_allclose(found, trained(tmp_path / "b", dotlist=ONE_LAYOUT, train_iters=5, **flags), rtol=1e-4)
    assert len(replays) == 5 * flags.get("gradient_accumulation_steps", 1)
    assert "CUDA" not in caplog.text


def test_a_graph_that_ignores_its_inputs_is_not_used(replays, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(graphs, "record", lambda work: (work(), lambda: None))
    found = trained(tmp_path / "graphs", dotlist=ONE_LAYOUT, cuda_graphs=True)
    np.testing.assert_allclose(found, trained(tmp_path / "eager", dotlist=ONE_LAYOUT), rtol=1e-4)
    assert caplog.text.count("a replay differs") == 1


def test_a_graph_that_repeats_its_dropout_is_not_used(replays, tmp_path, caplog, monkeypatch):
    def with_one_seed(work, record=graphs.record):
        return record(lambda: paddle.seed(0) and work())

    flags = {"use_lora": True, "lora_dropout": 0.9, "lora_modules_to_save": (), "cuda_graphs": True}
    with ops.plain_forms():  # our own kernel takes its seed from the host
        trained(tmp_path / "fresh", dotlist=ONE_LAYOUT, **flags)
        assert "CUDA" not in caplog.text
        monkeypatch.setattr(graphs, "record", with_one_seed)
        trained(tmp_path / "frozen", dotlist=ONE_LAYOUT, **flags)
    assert "the same dropout masks" in caplog.text


def test_recorded_attention_drops_weights_without_flash_attention():
    q, k, v = (paddle.to_tensor(item) for item in normal("qkv", 3, 10, 2, 4))
    with keeping_constants(), patch.object(paddle.nn.functional, "scaled_dot_product_attention", None):
        barely, halved = (attention_within_samples(q, k, v, 2, rate).numpy() for rate in (1e-9, 0.5))
    np.testing.assert_allclose(barely, attention_within_samples(q, k, v, 2, 0).numpy(), atol=1e-5)
    assert np.abs(halved - barely).max() > 0.1


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_a_failed_recording_is_ended_or_else_stops_the_run(is_spoilt):
    with patch.object(graphs.graphs, "CUDAGraph", autospec=True) as kind:
        kind.return_value.capture_end.side_effect = OSError("invalidated") if is_spoilt else None
        with pytest.raises(UserError if is_spoilt else RuntimeError, match="sends an array"), keeping_constants():
            graphs.record(lambda: to_tensor(np.ones(1)))
    assert [call[0] for call in kind.return_value.method_calls] == ["capture_begin", "capture_end"]


def test_graphs_need_a_gpu(tmp_path):
    with pytest.raises(UserError, match="needs a GPU"):
        trained(tmp_path / "run", cuda_graphs=True)


def test_a_cpu_trains_with_bfloat16_products_and_recomputes_them_alike(tmp_path, monkeypatch):
    stored = trained(tmp_path / "stored", dtype="bfloat16", train_iters=2)
    monkeypatch.setenv("PADDLE_EMBODIED_CPU_BFLOAT16", "1")
    if not devices.current().has_bfloat16():
        pytest.skip("it needs our kernels")
    multiplied = trained(tmp_path / "multiplied", dtype="bfloat16", train_iters=2)
    assert multiplied != stored
    np.testing.assert_allclose(multiplied, stored, rtol=2e-2)
    np.testing.assert_allclose(
        trained(tmp_path / "again", dtype="bfloat16", train_iters=2, recompute=True), multiplied, rtol=1e-5
    )


def test_bfloat16_products_give_one_run_at_every_stage_with_frozen_weights_and_adapters(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_EMBODIED_CPU_BFLOAT16", "1")
    flags = FLAGS | {"dtype": "bfloat16", "use_lora": True, "global_batch_size": 3, "save_interval": 3}
    layouts = {"1": {"sharding_stage": 1}, "3": {"sharding_stage": 3, "recompute": True}}
    names = ("smolvla_tiny", "act_tiny")
    cases = [
        (name, [], flags | own | {"output_dir": tmp_path / name / label})
        for name in names
        for label, own in layouts.items()
    ]
    launch_runs(2, tmp_path, cases)
    for name in names:
        alone = trained(tmp_path / name / "alone", name, **flags)
        for label in layouts:
            np.testing.assert_allclose(curves(tmp_path / name / label), alone, rtol=2e-3)
