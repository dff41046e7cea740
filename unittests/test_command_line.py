"""A newcomer's mistakes each get one short message."""

import json
import socket
import subprocess
import sys

import pytest

from paddle_embodied import load_config, load_policy, train
from paddle_embodied.cli import foreign_flags, main
from unittests.datasets import write_v3

TRAIN = "train --model-name pi05_tiny --output-dir {tmp}/out --train-iters 1"
DUMMY = f"{TRAIN} --dataset-format dummy"
AGAIN = "train --model-name pi05_tiny --dataset-format dummy --output-dir {run}"
MISTAKES = {
    "trian": "Did you mean 'train'",
    "train": "--model-name pi05_tiny",
    "train --model-name pi5_tiny": "Did you mean 'pi05_tiny'",
    "train -c {tmp}/none.yaml": "none.yaml: No such file",
    TRAIN: "--dataset-path",
    f"{TRAIN} --dataset-path {{tmp}}/typo": "typo does not exist",
    f"{TRAIN} --dataset-path {{tmp}}/data/meta": "holds meta/info.json",
    f"{TRAIN} --dataset-path {{tmp}}/data data.cameras=frnt": "Did you mean 'front'",
    f"{TRAIN} --dataset-path {{tmp}}/data --output-dir {{tmp}}/data/run": "inside the dataset",
    f"{TRAIN} --dataset-path {{tmp}}/data --validation-episodes 3": "leaves none",
    f"{DUMMY} --train-iter 5": "Did you mean '--train-iters'",
    f"{DUMMY} --lr-base fast": "must be a number",
    f"{DUMMY} model.action_horizn=5": "Did you mean 'model.action_horizon'",
    f"{DUMMY} lr=5": "training.lr_base=1e-4",
    f"{DUMMY} --nproc 100000": "--nproc must be from 1",
    f"{DUMMY} --sharding-stage 3 --hsdp-shard-size 2": "must divide the 1 ranks",
    f"{DUMMY} --distributed-strategy ddp --sharding-stage 3": "Give one of them",
    f"{DUMMY} --freeze-modules visoin": "Did you mean 'vision'",
    f"{DUMMY} --lr-group expret=1e-4": "Did you mean 'expert'",
    f"{DUMMY} --use-lora --lora-target-modules qproj": "Did you mean 'q_proj'",
    f"{DUMMY} model.max_action_dim=4": "Raise model.max_action_dim",
    f"{DUMMY} model.max_text_tokens=5": "set model.max_text_tokens=26",
    f"{DUMMY} --tokenizer-path {{tmp}}": "no tokenizer.json",
    f"{DUMMY} --video-backend decord": "PyAV",
    f"{DUMMY} --trainer-type mine": "Unknown trainer type",
    f"{DUMMY} --resume": "no run in",
    f"{DUMMY} --pretrained-checkpoint {{run}} model.expert_mlp=64": "of another shape",
    f"{DUMMY.replace('pi05', 'xvla')} --pretrained-checkpoint {{run}}": "is a pi05 model",
    AGAIN: "Add --resume",
    f"{AGAIN} --resume model.expert_mlp=64": "other values of model.expert_mlp",
    f"{DUMMY} data.frame_cache_gb=inf": "at most",
    f"{DUMMY} --dry-run --trainer-type mine": "Unknown trainer type",
    f"{DUMMY} --dry-run --pretrained-checkpoint {{tmp}}/typo": "typo does not exist",
    f"{DUMMY} --dry-run --pretrained-checkpoint {{run}} model.expert_mlp=64": "of another shape",
    f"{DUMMY.replace('pi05', 'xvla')} --dry-run --pretrained-checkpoint {{run}}": "is a pi05 model",
    f"{DUMMY} --cuda-graphs --sharding-stage 3": "use stage 2",
    f"{DUMMY.replace('pi05', 'vlm')} --dataset-path {{tmp}}/rows.jsonl": "makes its own rows",
    "eval {run} --benchmark open-loop --output-dir {tmp}/out --server-python python": "no use for server_python",
    "eval {run} --benchmark open-loop --output-dir {tmp}/out --embodiment dumy": "Did you mean 'dummy'",
    "export {tmp}/data --out {tmp}/out": "holds no checkpoint",
    "export {run} --out {tmp}/data": "already exists",
    "export {run}": "--out",
    "serve {run} --keys liber --port 0": "Did you mean 'libero'",
    "eval {run} --benchmark metawrld --output-dir {tmp}/out": "Did you mean 'metaworld'",
    "eval --benchmark metaworld --output-dir {tmp}/out": "--server URL",
    "inspect {tmp}/data data.episodes=9": "has episodes 0, 1, 2",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_names_its_mend(command, tiny_run, tmp_path, capsys):
    write_v3(tmp_path / "data")
    assert main([word.format(tmp=tmp_path, run=tiny_run) for word in command.split()]) == 1
    message = capsys.readouterr().err.partition("Error: ")[2]
    assert MISTAKES[command] in message
    assert len(message) < 700


@pytest.mark.parametrize(
    ("flags", "stage"),
    [
        ("ddp --trainer-type FinetuneTrainer", 0),
        ("ddp --zero-optimizer", 1),
        ("fsdp", 3),
        ("hsdp --hsdp-shard-size 1", 3),
    ],
)
def test_loongforges_strategies_are_stages(flags, stage, tmp_path, capsys):
    assert main([*DUMMY.format(tmp=tmp_path).split(), "--no-visualdl", "--distributed-strategy", *flags.split()]) == 0
    assert f"at stage {stage}" in capsys.readouterr().err


def test_a_flag_that_lacks_its_switch_is_warned_of(tmp_path, capsys):
    assert main([*DUMMY.format(tmp=tmp_path).split(), "--dry-run", "--lora-r", "4", "--num-samples", "50"]) == 0
    assert capsys.readouterr().err == "Warning: --lora-r does nothing without --use-lora.\n"


def test_the_dry_run_checks_local_weights_and_fetches_none(tiny_run, tmp_path, capsys, monkeypatch):
    assert main(["export", tiny_run, "--out", tmp_path / "theirs", "--layout", "upstream"]) == 0
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    for name, verdict in {
        tiny_run: "fits",
        tmp_path / "theirs/model.safetensors": "fits",
        "a/b": "not checked",
    }.items():
        assert main(["train", "--model-name", "pi05_tiny", "--dry-run", "--pretrained-checkpoint", name]) == 0
        assert verdict in capsys.readouterr().out.splitlines()[-1]


def test_a_busy_port_is_found_before_the_policy_is_opened(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert main(["serve", tmp_path / "absent", "--port", str(other.getsockname()[1])]) == 1
    assert "the port is in use" in capsys.readouterr().err


def test_a_smaller_micro_batch_keeps_the_files_global_batch(tmp_path):
    (tmp_path / "run.yaml").write_text("base: pi05_tiny\ntraining: {global_batch_size: 64}")
    training = load_config(tmp_path / "run.yaml", per_device_batch_size=2).training
    assert (training.samples_per_step(2), training.micro_batches(2, 64)) == (64, 16)


def test_held_out_episodes_are_found_from_another_folder(tmp_path, monkeypatch, capsys):
    write_v3(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    assert main([*TRAIN.format(tmp=tmp_path).split(), "--dataset-path", "data", "--validation-episodes", "1"]) == 0
    monkeypatch.chdir(tmp_path / "out")
    for more in ([], ["--dataset-path", "../data"]):
        assert main(["eval", ".", "--benchmark", "open-loop", "--output-dir", "eval", *more]) == 0
        assert "1 held-out episodes of data" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["xvla_tiny", "groot_n1_7_tiny", "cosmos3_tiny"])
def test_a_robot_keeps_its_own_weights_in_a_later_run(name, tmp_path):
    write_v3(tmp_path / "data")

    def run(label, robots, *more, **flags):
        mixture = json.dumps([{"path": str(tmp_path / "data"), "embodiment": robot} for robot in robots])
        flags |= {"output_dir": tmp_path / label, "train_iters": 1, "global_batch_size": 1, "visualdl": False}
        return train(load_config(name, f"data.mixture={mixture}", *more, **flags)).folder

    both = run("both", "ab")
    assert load_policy(run("alone", "b", pretrained_checkpoint=both)).family.slot("b") == 1
    third = run("third", "c", pretrained_checkpoint=tmp_path / "alone")
    assert load_policy(third).family.slot("c") == 2  # `a` has left, and its weights are still its own


def test_flags_that_only_pytorch_needs_are_refused_with_their_replacement(capsys):
    for instead, names in foreign_flags.REFUSED.items():
        for name in names.split():
            assert main(["train", f"--{name}"]) == 1
            assert instead in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    code = "import sys; from paddle_embodied.cli import main; main(['--help']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).split()
    assert {"train", "serve", "eval", "pack"} <= set(modules)
    assert not {"paddle", "numpy", "pyarrow", "cv2"} & set(modules)
