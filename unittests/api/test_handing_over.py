"""What a run says of itself: its log, its baseline, a comparison, and an export's card."""

import json
import logging

import numpy as np
import pytest

import paddle_embodied
from paddle_embodied import export, load_config, open_dataset, train
from paddle_embodied.cli import main
from paddle_embodied.evaluation.results import Results
from paddle_embodied.evaluation.rollout import Protocol
from unittests.datasets import write_walks
from unittests.training.runs import metrics

ROBOT = "<script>[a](b)|*x*"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    data, flags = write_walks(folder / "walks", range(7)), {"train_iters": 2, "num_workers": 0, "visualdl": False}
    for name, rate, held_out, wins in (("a", 1e-3, "[0,1,2]", 10), ("b", 0, "[1,2,3]", 18)):
        settings = f"data.validation_ids={held_out}", f"data.embodiment={ROBOT}", "training.eval_action_samples=99"
        train(load_config("pi05_tiny", *settings, dataset_path=data, output_dir=folder / name, lr_base=rate, **flags))
        served = {"checkpoint": f"{name}/checkpoints/step_2", "denoising_steps": 3}
        results = Results(folder / name / "eval", Protocol("toy"), name, served=served)
        for episode in range(20 + (name == "b")):
            results.add("task", episode, {"success": episode < wins})
    return folder


def test_validation_gives_the_error_of_holding_still(runs):
    dataset, horizon = open_dataset(runs / "walks"), load_config("pi05_tiny").model.action_horizon
    episodes = list(map(dataset.episode, range(3)))
    errors = [np.abs(e.actions[step : step + horizon] - e.states[step]) for e in episodes for step in range(len(e))]
    assert metrics(runs / "a")[-1]["val_hold_still_error"] == pytest.approx(np.concatenate(errors).mean(), rel=1e-5)


def test_a_run_keeps_its_version_command_and_console(tmp_path, caplog):
    caplog.set_level(logging.INFO, "paddle_embodied")
    command = ["train", "--model-name", "pi05_tiny", "--dataset-format", "dummy", "--output-dir", str(tmp_path)]
    command += ["--train-iters", "2", "--num-workers", "0", "--profile", "--profile-step-start", "2"]
    assert main(command) == 0 and main([*command, "--resume", "--optimizer", "SGD"]) == 1
    first, second = (tmp_path / "console.log").read_text().split("== ")[1:]
    assert f"paddle_embodied {paddle_embodied.__version__}" in first and "\n$ " in first and "2/2" in first
    assert "A traced step took" in first and "backward" in first and "Error: " in second


def test_runs_are_compared_on_the_episodes_that_all_have(runs, tmp_path, capsys):
    assert main(["compare", runs / "a", runs / "b", "--output-dir", tmp_path]) == 0
    printed = capsys.readouterr().out
    settings = [line.split() for line in printed.split("\n\n")[0].splitlines()[2:]]
    assert [line[0] for line in settings] == ["data.validation_ids", "training.lr_base"]
    assert "18 of 20, 90.0% (70% to 97%)  +40.0 points, winning 8 and losing 0: better" in printed
    assert "on 2 held-out episodes of walks" in printed and "(holding still)" in printed
    assert (tmp_path / "report.html").read_text().count("data:image/svg+xml") == 3
    assert main(["compare", runs / "a/eval", runs / "b/eval", "--output-dir", tmp_path]) == 0
    assert "b/eval" in capsys.readouterr().out
    assert main(["compare", runs / "a", runs / "a"]) == 1


def test_an_export_has_a_card_and_no_path(runs, tmp_path, capsys):
    base = export(runs / "a", tmp_path / "base", "upstream")
    card = (base / "README.md").read_text()
    assert "| walks | 4 episodes |" in card and "10 of 20" in card and "holding still" in card
    assert "random weights" in card and "front (48x32)" in card
    assert not any(text in card for text in ("<script>", "[a]", "|*"))
    assert [file.name for file in base.rglob("*.*") if str(runs).encode() in file.read_bytes()] == []
    assert (
        "None was recorded"
        in (export(runs / "a", tmp_path / "changed", settings=["model.inference_steps=1"]) / "README.md").read_text()
    )

    command = ["eval", base, "--benchmark", "open-loop", "--output-dir", tmp_path / "eval"]
    assert main(command) == 1 and "Give --dataset-path" in capsys.readouterr().err
    assert main([*command, "--dataset-path", runs / "walks"]) == 0 and "on 3 episodes" in capsys.readouterr().out


def test_a_card_follows_a_base_that_was_named_from_another_folder(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(runs)
    flags = {
        "dataset_path": "walks",
        "train_iters": 1,
        "num_workers": 0,
        "pretrained_checkpoint": "a/checkpoints/step_2",
    }
    run = train(load_config("pi05_tiny", f"data.embodiment={ROBOT}", output_dir=tmp_path / "run", **flags)).folder
    monkeypatch.chdir(tmp_path)
    card = (export(run, "out") / "README.md").read_text()
    assert "It goes on from step_2." in card and "random weights" in card and "base_model" not in card


def test_a_card_names_the_bases_licence(runs, tmp_path, hub):
    base = export(runs / "a", tmp_path / "base", "upstream")
    for file in base.glob("*.json"):
        file.unlink()
    (base / "README.md").write_text("---\nlicense: gemma\n---\n")
    hub.add("lab/base", base)
    flags = {"dataset_path": runs / "walks", "train_iters": 1, "num_workers": 0, "pretrained_checkpoint": "lab/base"}
    run = train(load_config("pi05_tiny", output_dir=tmp_path / "run", **flags)).folder
    card = (export(run, tmp_path / "out") / "README.md").read_text()
    assert "base_model: lab/base" in card and "Its base is lab/base, whose licence is gemma." in card
    assert json.loads((tmp_path / "out/run_config.json").read_text())["training"]["output_dir"] == "run"
