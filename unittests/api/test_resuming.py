"""A resumed run is the same run, whatever has happened to its command, its folder and its data."""

import json
import shutil

import numpy as np
import pytest

from paddle_embodied import load_policy
from paddle_embodied.cli import main
from unittests.datasets import write_lines, write_walks
from unittests.packing.cases import sample
from unittests.training.runs import curves, last_weights, metrics, saved_steps

SMALL = "--model-name pi05_tiny model.vision.image_size=28 --global-batch-size 2 --no-visualdl"
FEW = "--eval-samples 2"
UNUSUAL = (
    "--optimizer Momentum --optimizer-options momentum=0.5 --use-lora --lora-r 2 --lora-alpha 7 --ema-decay 0.5 "
    "--lr-base 0.1 --seed 5 --validation-episodes 1 --eval-interval 2 --eval-samples 2 --eval-action-samples 1 "
    "--keep-best 1 data.augmentation.preset=openpi data.relative_actions=true data.flip=vertical"
)


@pytest.fixture
def command(capsys):
    """Runs `train`, which must end with that status, and returns what it said."""

    def run(line, status=0):
        found, said = main(["train", *line.split()]), capsys.readouterr().err
        assert found == status, said
        return said

    return run


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A LoRA run of four steps. Its paths were given from another folder, and its base is gone."""
    folder = tmp_path_factory.mktemp("resuming")
    write_walks(folder / "data", range(4))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for flags in (
            f"--output-dir base --train-iters 1 --validation-episodes 1 {FEW}",
            f"--output-dir run --train-iters 4 --save-interval 2 --pretrained-checkpoint base {UNUSUAL}",
        ):
            assert main(["train", *f"{SMALL} --dataset-path data {flags}".split()]) == 0
    shutil.rmtree(folder / "base")
    return folder / "run"


@pytest.fixture
def broken(whole, tmp_path):
    """A copy that followed links, as `scp -r` does, and lacks the last checkpoint."""
    return shutil.copytree(whole, tmp_path / "copy", ignore=shutil.ignore_patterns("step_4"))


def held_out(folder):
    records = json.loads((folder / f"checkpoints/step_{saved_steps(folder)[-1]}/trained_episodes.json").read_text())
    return [record["validation"] for record in records["own"]]


@pytest.mark.parametrize("again", ["", SMALL, f"{SMALL} --pretrained-checkpoint gone {UNUSUAL}"], ids=len)
def test_the_folder_is_enough(command, whole, broken, again):
    said = command(f"--resume --output-dir {broken} {again}")
    assert "with new" not in said and "Warning" not in said
    assert curves(broken) == curves(whole)
    assert metrics(broken)[-1]["val_action_error"] == metrics(whole)[-1]["val_action_error"]
    for averaged in (False, True):
        np.testing.assert_equal(last_weights(broken, averaged), last_weights(whole, averaged))
    assert (broken / "best").resolve().parent == broken / "checkpoints"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--optimizer AdamW", "optimizer=Momentum"),
        ("--lora-alpha 32", "lora_alpha=7"),
        ("--lora-r 4", "lora_r=2"),
        ("--no-use-lora", "use_lora=True"),
        ("training.ema_decay=null", "ema_decay=0.5"),
        ("--freeze-modules projector", "freeze_modules="),
        ("--eval-samples 4", "eval_samples=2"),
        ("--validation-episodes 0 --keep-best 0", "other held-out episodes"),
        ("data.flip=none", "flip=vertical"),
        ("data.frame_stride=2", "no longer has those"),
        ("model.action_horizon=5", "model.action_horizon"),
        ("--model-name xvla_tiny", "another model.model_type"),
    ],
)
def test_a_change_that_would_spoil_the_run_is_refused(command, whole, broken, change, named):
    assert named in command(f"--resume --output-dir {broken} {change}", status=1).partition("Error: ")[2]
    assert saved_steps(broken) == [2]
    assert (broken / "run.json").read_text() == (whole / "run.json").read_text()


def test_a_harmless_change_is_named_and_then_kept(command, broken):
    assert "with new train_iters, lr_base" in command(f"--resume --output-dir {broken} --train-iters 3 --lr-base 0")
    assert "with new train_iters." in command(f"--resume --output-dir {broken} --train-iters 4")
    assert [row["lr"] for row in metrics(broken)[2:]] == [0, 0]


def test_data_that_has_moved_is_the_same_data(command, whole, broken, tmp_path):
    moved = shutil.copytree(whole.parent / "data", tmp_path / "moved")
    assert "Warning" not in command(f"--resume --output-dir {broken} --dataset-path {moved}")
    assert curves(broken) == curves(whole)


@pytest.mark.parametrize("numbers", [range(9, 13), [0, 1, 9, 10], [0, 1]], ids=str)
def test_data_that_was_replaced_is_refused(command, broken, tmp_path, numbers):
    other = write_walks(tmp_path / "data", numbers)
    assert "no longer has those" in command(f"--resume --output-dir {broken} --dataset-path {other}", status=1)


@pytest.mark.parametrize("numbers", [range(9), range(8, -1, -1)], ids=["appended", "renumbered"])
def test_data_that_has_grown_keeps_its_held_out_episodes(command, tmp_path, numbers):
    data, folder = write_walks(tmp_path / "data", range(4)), tmp_path / "run"
    command(f"{SMALL} --dataset-path {data} --output-dir {folder} --train-iters 1 --validation-episodes 2 {FEW}")
    before = held_out(folder)
    write_walks(data, numbers)
    assert "are new to this run" in command(f"--resume --output-dir {folder} --train-iters 2")
    assert [set(listed) for listed in held_out(folder)] == [set(listed) for listed in before]


def test_a_mixture_resumes_as_its_entries_were_written(command, tmp_path):
    entries = [{"path": str(write_walks(tmp_path / "a", [0, 1])), "flip": "none"}, {"path": str(tmp_path / "b")}]
    write_walks(tmp_path / "b", [2, 3])
    mixture = json.dumps(entries, separators=",:")
    command(
        f"{SMALL} data.mixture={mixture} data.flip=both --output-dir {tmp_path}/whole --train-iters 3 --save-interval 1"
    )
    broken = shutil.copytree(tmp_path / "whole", tmp_path / "broken", ignore=shutil.ignore_patterns("step_[23]"))
    assert "with new" not in command(f"--resume --output-dir {broken}")
    assert curves(broken) == curves(tmp_path / "whole")


def test_conversations_may_be_added_but_not_replaced(command, tmp_path):
    def write(lengths):
        write_lines(tmp_path / "rows.jsonl", [sample("Count.", "one " * length) for length in lengths])

    write([1, 2, 3])
    command(f"--model-name vlm_tiny --dataset-path {tmp_path}/rows.jsonl --output-dir {tmp_path}/run --train-iters 1")
    write([1, 2, 3, 4])
    command(f"--resume --output-dir {tmp_path}/run --train-iters 2")
    write([5, 6, 7, 8])
    assert "no longer has those" in command(f"--resume --output-dir {tmp_path}/run --train-iters 3", status=1)


def test_a_run_without_a_checkpoint_starts_again_as_it_was(command, tmp_path):
    schedule = "--train-iters 3 --lr-decay-style lambda_linear --lambda-cycle-length 2"
    command(f"{SMALL} --dataset-format dummy --output-dir {tmp_path}/whole {schedule}")
    broken = shutil.copytree(tmp_path / "whole", tmp_path / "broken", ignore=shutil.ignore_patterns("checkpoints"))
    assert "starts again" in command(f"--resume --output-dir {broken}")
    assert [(row["loss"], row["lr"]) for row in metrics(broken)] == [
        (row["loss"], row["lr"]) for row in metrics(tmp_path / "whole")
    ]


def test_a_file_without_a_model_takes_the_family_from_the_checkpoint(command, tiny_run, tmp_path):
    training = {"pretrained_checkpoint": str(tiny_run), "dataset_format": "dummy", "train_iters": 1, "num_workers": 0}
    (tmp_path / "run.yaml").write_text(json.dumps({"training": training | {"global_batch_size": 1}}))
    command(f"-c {tmp_path}/run.yaml --output-dir {tmp_path}/run")
    assert load_policy(tmp_path / "run").family.config == load_policy(tiny_run).family.config
