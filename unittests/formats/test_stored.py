"""What each released format version stored still opens, and gives the same results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from paddle_embodied.cli import main
from unittests.formats import store_robots
from unittests.formats.store import actions_of
from unittests.training.runs import metrics


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v[0-9]*")), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("source", ["run", "export"])
def test_it_gives_the_same_actions(expected, source):
    np.testing.assert_allclose(actions_of(source), expected["actions"], atol=1e-4)


@pytest.mark.parametrize("command", ["-c config.yaml", "--output-dir run"])
def test_the_checkpoint_resumes_from_the_feature_cache(expected, command):
    assert main(["train", *command.split(), "--resume"]) == 0
    np.testing.assert_allclose([row["loss"] for row in metrics("run")], expected["losses"][2:], rtol=1e-4)


def test_the_packs_verify_and_train(expected, capsys):
    assert main(["pack", "--verify", "packs.jsonl", "--model-path", "builtin", "--num-processes", "1"]) == 0
    assert "Every count matches" in capsys.readouterr().out
    flags = "--model-name vlm_tiny --dataset-path packs.jsonl --train-iters 1 --output-dir vlm --no-visualdl"
    assert main(["train", *flags.split()]) == 0
    assert main(["serve", "vlm", "--port", "0"]) == 1
    assert "paddle-embodied generate" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("run/checkpoints/step_2/manifest.json", "export run --out new"),
        ("export/run_config.json", "export export --out new"),
        ("packs.jsonl", "pack --verify packs.jsonl --num-processes 1"),
    ],
)
def test_a_later_version_asks_for_an_upgrade(expected, file, command, capsys):
    values = json.JSONDecoder().raw_decode(Path(file).read_text())[0]
    Path(file).write_text(json.dumps(values | {"format_version": 99}) + "\n")
    assert main(command.split()) == 1
    assert "upgrade paddle-embodied" in capsys.readouterr().err.lower()


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("v*/robots/*")), ids=lambda path: path.name)
def test_each_robot_keeps_its_slot_columns_and_scaling(folder, tmp_path):
    found, stored = store_robots.actions_of(folder, tmp_path), json.loads((folder / "actions.json").read_text())
    assert list(found) == list(stored)
    for name, actions in stored.items():
        np.testing.assert_allclose(found[name], actions, rtol=1e-5, atol=1e-5)
