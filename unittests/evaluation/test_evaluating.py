import csv
import json
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from paddle_embodied import load_config, load_policy, open_dataset, train
from paddle_embodied.cli import main
from paddle_embodied.evaluation.benchmark import Observation
from paddle_embodied.evaluation.benchmarks.metaworld import INSTRUCTIONS
from paddle_embodied.evaluation.demonstrations import impossible_instructions, refuse
from paddle_embodied.evaluation.report import wilson
from paddle_embodied.serving.server import PolicyServer
from unittests.datasets import numbers_on, write_v3
from unittests.launching import ROOT

TOY = ["--benchmark", "toy", "--import", Path(__file__).with_name("toy_benchmark.py")]


def rows(folder):
    return {
        (row["task"], row["episode"]): row
        for row in map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    }


@pytest.fixture(scope="module")
def url(tiny_run):
    server = PolicyServer(load_policy(tiny_run), port=0)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server.url
    server.shutdown()


def test_bad_episodes_are_recorded_and_a_rerun_tries_only_those(url, tmp_path, monkeypatch, capsys):
    command = ["eval", "--server", url, *TOY, "--output-dir", tmp_path]
    assert main([*command, "--tasks", "raises,crashes,=<b>wins,loses"]) == 0
    assert main([*command, "--tasks", "sticks", "--episode-timeout", "2"]) == 0
    first = rows(tmp_path)
    assert {task: row["failure"] for (task, _), row in first.items()} == {
        "=<b>wins": None,
        "loses": "step_limit",
        "raises": "episode_error",
        "crashes": "episode_crash",
        "sticks": "episode_timeout",
    }
    assert "&lt;b&gt;" in (tmp_path / "report.html").read_text()
    assert next(csv.DictReader((tmp_path / "summary.csv").open()))["task"] == "'=<b>wins"
    assert (tmp_path / first["loses", 0]["video"]).stat().st_size

    monkeypatch.setenv("TOY_IS_MENDED", "1")
    assert main([*command, "--workers", "2"]) == 0
    assert "80.0% (4 of 5" in capsys.readouterr().out
    assert rows(tmp_path)["loses", 0] == first["loses", 0]
    assert main([*command, "--seed", "2"]) == 1
    assert "results for another seed" in capsys.readouterr().err

    assert main([*command[:-1], tmp_path / "again", "--tasks", "loses", "--episodes", "2"]) == 0
    again = rows(tmp_path / "again")
    assert again["loses", 0]["total"] == first["loses", 0]["total"] != again["loses", 1]["total"]


def test_each_way_of_chunking_runs_with_a_delay(url, tmp_path, capsys):
    command = [
        "eval",
        "--server",
        url,
        *TOY,
        "--tasks",
        "loses",
        "--videos",
        "0",
        "--replan-steps",
        "2",
        "--delay-steps",
        "2",
    ]
    for mode in ("async", "rtc"):
        assert main([*command, "--chunking", mode, "--output-dir", tmp_path / mode]) == 0
        assert "at seams" in capsys.readouterr().out
    plain, continued = (rows(tmp_path / mode)["loses", 0] for mode in ("async", "rtc"))
    assert plain["seam_jumps"][0] == continued["seam_jumps"][0] == 1
    assert plain["total"] != continued["total"]
    assert main([*command, "--output-dir", tmp_path / "blocking"]) == 1
    assert "move_columns" in capsys.readouterr().err


COUNTER = ["--benchmark", "counter", *TOY[2:]]


def test_failures_are_filmed_first(url, tmp_path):
    assert main(["eval", "--server", url, *COUNTER, "--episodes", "7", "--videos", "3", "--output-dir", tmp_path]) == 0
    filmed = {episode: row["video"] for (_, episode), row in rows(tmp_path).items() if row["video"]}
    assert sorted(filmed) == [0, 3, 5]
    assert {f"videos/{file.name}" for file in (tmp_path / "videos").iterdir()} == set(filmed.values())


def test_a_recording_has_what_was_played_and_who_played_it(url, tmp_path, capsys):
    command = ["eval", "--server", url, *COUNTER, "--takeover", "500", "--output-dir", tmp_path / "eval"]
    for episodes in ("2", "4"):  # the second run adds to the first
        assert main([*command, "--record", tmp_path / "data", "--episodes", episodes]) == 0
    assert "the expert played 70% of the steps" in capsys.readouterr().out
    dataset, results = open_dataset(tmp_path / "data"), rows(tmp_path / "eval")
    assert dataset.lengths == {0: 14, 1: 14, 2: 14, 3: 15}
    for id, length in dataset.lengths.items():
        episode, (intervention, success) = dataset.episode(id), dataset.reader.read(id, ["intervention", "success"])
        assert numbers_on(episode.frames(dataset.cameras[0], range(length))) == episode.states[:, 0].tolist()
        assert episode.actions.sum(dtype=np.float64) == pytest.approx(results["count", id]["total"])
        assert np.flatnonzero(intervention).tolist() == list(range(2, 12)) and set(success[:, 0]) == {id != 3}
    flags = {"dataset_path": tmp_path / "data", "output_dir": tmp_path / "run", "train_iters": 1, "num_workers": 0}
    assert train(load_config("pi05_tiny", "data.weight_key=intervention", **flags)).step == 1
    assert main([*command, "--record", tmp_path / "other"]) == 1
    assert "were not recorded" in capsys.readouterr().err


def test_wilson_intervals():
    assert wilson(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert wilson(0, 40) == pytest.approx((0, 0.0876), abs=1e-4)


def test_open_loop_uses_the_held_out_episodes(tiny_run, tmp_path, capsys):
    assert main(["eval", tiny_run, "--benchmark", "open-loop", "--output-dir", tmp_path]) == 0
    assert "1 held-out episodes" in capsys.readouterr().out
    assert (tmp_path / "report.html").read_text().count("data:image/svg+xml") == 7 + 1  # and by step in the chunk


def test_open_loop_names_its_checkpoint_and_keeps_anothers_report(tiny_run, tmp_path):
    for step in (2, 4, 4):
        command = ["eval", tiny_run / f"checkpoints/step_{step}", "--benchmark", "open-loop"]
        assert main([*command, "--output-dir", tmp_path]) == 0
    (earlier,) = tmp_path.glob("earlier_*")
    assert f"The checkpoint is {tiny_run}/checkpoints/step_2." in (earlier / "report.html").read_text()
    assert f"The checkpoint is {tiny_run}/checkpoints/step_4." in (tmp_path / "report.html").read_text()


def test_open_loop_scores_each_dataset_of_a_mixture(tmp_path, capsys):
    entries = {
        "full": {"embodiment": "a"},
        "one_eye": {"embodiment": "a", "cameras": ["front"]},
        "other": {"embodiment": "b"},
    }
    for name, entry in entries.items():
        write_v3(tmp_path / name, cameras=("front", "wrist"))
        entry["path"] = str(tmp_path / name)
    flags = {"output_dir": tmp_path / "run", "train_iters": 1, "validation_episodes": 1, "num_workers": 0}
    train(load_config("pi05_tiny", f"data.mixture={json.dumps(list(entries.values()))}", **flags))
    command = ["eval", tmp_path / "run", "--benchmark", "open-loop", "--output-dir", tmp_path / "eval"]

    def errors(*more):
        assert main([*command, *more]) == 0
        found = list(map(json.loads, (tmp_path / "eval/results.jsonl").read_text().splitlines()))
        assert capsys.readouterr().out.count("on 1 held-out episodes") == len(found)
        return {row["dataset"]: row["mean_absolute_error"] for row in found}

    every = errors()
    assert list(every) == ["full (a)", "one_eye (a)", "other (b)"]
    assert every["full (a)"] != every["one_eye (a)"]
    assert errors("--embodiment", "b") == {"other": every["other (b)"]}
    assert errors("--dataset-path", tmp_path / "one_eye") == {"one_eye": every["one_eye (a)"]}
    assert main([*command, "--episode-ids", "0"]) == 1
    assert "Pick it from the mixture" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["libero", "calvin", "simplerenv", "robotwin"])
def test_a_missing_simulator_gives_its_install_command(name, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["eval", "run", "--benchmark", name, "--output-dir", tmp_path]) == 1
    assert "install" in capsys.readouterr().err.splitlines()[-1]


def test_the_client_side_needs_only_the_client_install(url, tmp_path):
    blocked = ["paddle", "pyarrow", "safetensors", "h5py", "filelock", "ml_dtypes", "tokenizers"]
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked})); "
    code += "from paddle_embodied.cli import main; sys.exit(main())"
    command = ["eval", "--server", url, *TOY, "--tasks", "loses", "--output-dir", tmp_path]
    subprocess.run([sys.executable, "-c", code, *map(str, command)], check=True, timeout=300)


def test_metaworld_from_recording_to_evaluation(url, tmp_path):
    pytest.importorskip("metaworld")

    def command(*words):
        return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=600)

    task = ["--tasks", "button-press-v3", "--episodes", 1]
    recorded = command("-m", "paddle_embodied", "record", "--benchmark", "metaworld", "--out", tmp_path / "data", *task)
    if "cannot render" in recorded.stderr:
        pytest.skip(recorded.stderr)
    episode = open_dataset(tmp_path / "data").episode(0)
    assert (episode.instruction, episode.states.shape[1]) == ("press the button in", 4)
    assert episode.frames("observation.images.front", [0]).std() > 20
    train(
        load_config(
            ROOT / "examples/quickstart.yaml",
            dataset_path=tmp_path / "data",
            output_dir=tmp_path / "run",
            train_iters=2,
            validation_episodes=0,
        )
    )
    evaluate = [
        "-m",
        "paddle_embodied",
        "eval",
        "--benchmark",
        "metaworld",
        "--output-dir",
        tmp_path / "eval",
        *task,
        "max_steps=8",
    ]
    assert (
        "Use a policy trained on this"
        in command(
            *evaluate, "--server", url, "--cameras", "observation.images.camera_0=observation.images.front"
        ).stderr
    )
    assert "Success rate: 0.0% (0 of 1" in command(*evaluate, tmp_path / "run").stdout
    checked = command(ROOT / "tools/simulators/check.py", "metaworld")
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_a_refusal_asks_for_an_absent_object_and_withdraws():
    tasks = list(INSTRUCTIONS)
    assert impossible_instructions("faucet-open-v3", tasks) == ["pull the drawer open", "press the button in"]
    assert impossible_instructions("reach-v3", tasks) == []
    hand = np.zeros(4)
    world = SimpleNamespace(
        action_dim=4,
        start=lambda *_: hand.fill(0),
        observe=lambda: Observation({}, hand.copy(), "its own"),
        expert_action=lambda: np.ones(4),
        step=lambda action: np.add(hand, action / 100, out=hand),
    )
    episodes = list(refuse(world, tasks[2:], 5, seed=0, noise=0))
    assert [episode.observations[0].prompt for episode in episodes[::5]] == [
        "press the button in",
        "pull the drawer open",
    ]
    distances = np.array([[episode.observations[i].state[0] for i in (0, -1)] for episode in episodes])
    assert (distances[:, 1] <= distances[:, 0]).all() and distances[:, 1].sum() < 0.5 * distances[:, 0].sum()
