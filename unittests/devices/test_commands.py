"""`--device`, `--nproc` and `doctor`, as a user types them."""

import re

import pytest

from paddle_embodied import load_config, load_policy
from paddle_embodied.api.memory import training_advice
from paddle_embodied.cli import main
from paddle_embodied.core.errors import UserError
from paddle_embodied.ops import devices
from unittests.devices.harness import DEVICE, IS_SIMULATED, command, needs_simulator

TRAIN = ["train", "--model-name", "pi05_tiny", "--dataset-format", "dummy", "--train-iters", "1", "--no-visualdl"]


def test_doctor_tries_the_device_and_its_collectives():
    status, output = command("doctor", SIM_DELAY_MS=300)
    assert status == 0, output
    assert f" on {DEVICE}:0" in output and re.search(r"AdamW +ok: fused", output)
    assert len(re.findall(r"\d ranks +ok", output)) == 4 or "not tried" in output


@needs_simulator
def test_doctor_on_one_device_says_what_it_could_not_try():
    status, output = command("doctor", "--device", "sim:0", SIM_DEVICES=1, SIM_FUSED=0)
    assert status == 0, output
    assert re.search(r"flash attention +not available", output) and re.search(r"collectives +not tried", output)


def test_a_cpu_build_beside_an_nvidia_driver_is_pointed_out(tmp_path, monkeypatch, capsys):
    for folder, has_driver, flags in (("plain", False, []), ("unused", True, []), ("meant", True, ["--device", "cpu"])):
        monkeypatch.setattr(devices, "NVIDIA_DRIVER", tmp_path if has_driver else tmp_path / "absent")
        assert main([*TRAIN, "--num-workers", "0", "--output-dir", tmp_path / folder, *flags]) == 0
        assert ("Paddle's CPU build" in capsys.readouterr().err) == (folder == "unused" and IS_SIMULATED)


@needs_simulator
def test_more_ranks_than_devices_are_refused(tmp_path):
    status, output = command(*TRAIN, "--output-dir", tmp_path, "--nproc", "3", SIM_DEVICES=2)
    assert status == 1 and "needs 3 sim devices, and Paddle sees 2" in output and "Traceback" not in output


def test_cpu_ranks_run_beside_an_accelerator(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # from which Paddle's launcher would count one device
    status, output = command(*TRAIN, "--output-dir", tmp_path, "--nproc", "2", "--device", "CPU", SIM_DEVICES=1)
    assert status == 0 and "2 ranks at stage 0 on cpu" in output, output


@needs_simulator
def test_running_out_of_memory_names_the_next_setting(tmp_path):
    status, output = command(*TRAIN, "--output-dir", tmp_path, "--per-device-batch-size", "256", SIM_MEMORY_MB=64)
    assert status == 1 and "Traceback" not in output, output
    assert output.splitlines()[-1].startswith("Error: Out of memory on sim:0. Try --recompute.")


def test_the_advice_goes_on_to_the_next_setting():
    steps = [
        ({}, "--sharding-stage 2"),
        ({"sharding_stage": 2}, "--sharding-stage 3"),
        ({"sharding_stage": 3}, "--recompute"),
        ({"recompute": True}, "--global-batch-size 8 --per-device-batch-size 2"),
        ({"global_batch_size": 8, "per_device_batch_size": 1}, "data.feature_cache"),
    ]
    flags = {"per_device_batch_size": 4}
    for followed, advice in steps:
        flags |= followed
        assert advice in training_advice(load_config("fastwam_tiny", **flags), 2)


@pytest.mark.parametrize("device", ["tpu", "cpu:1", "gpu:99", "", "gpu:x"])
def test_an_absent_device_is_refused(device, tmp_path, capsys):
    assert main([*TRAIN, "--output-dir", str(tmp_path / "run"), f"--device={device}"]) == 1
    assert "Paddle sees: cpu" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_serving_refuses_what_it_cannot_do(tiny_run, tmp_path, capsys):
    with pytest.raises(UserError, match="Unknown --dtype 'float16'"):
        load_policy(tiny_run, dtype="float16")
    assert main(["serve", str(tiny_run), "--port", "0", "--device", "tpu"]) == 1
    evaluate = ["eval", str(tiny_run), "--benchmark", "open-loop", "--output-dir", str(tmp_path)]
    assert main([*evaluate, "--device", "tpu"]) == 1
    assert capsys.readouterr().err.count("--device tpu is not among") == 2
