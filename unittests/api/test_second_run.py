"""A run that starts from another continues where that one ended."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from paddle_embodied import UserError, load_config, load_policy, train
from paddle_embodied.api.origin import open_origin
from paddle_embodied.cli import main
from paddle_embodied.data.writer import DatasetWriter
from unittests.named_values import normal, pixels

TOP, WRIST = "observation.images.top", "observation.images.hand"
QUICK = {"train_iters": 2, "visualdl": False, "eval_samples": 2}


def record(folder, episodes, scale=1.0):
    """Each episode moves in a range of its own, so leaving one out changes the statistics."""
    with DatasetWriter(folder, 10, "arm") as writer:
        for episode in episodes:
            columns = {
                key: scale * (episode + normal(f"{key}{episode}", 12, 3)) for key in ("observation.state", "action")
            }
            writer.add_episode(
                "reach", columns, {name: pixels(f"{name}{episode}", 12, 32, 32, 3) for name in (TOP, WRIST)}
            )
    return folder


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return record(tmp_path_factory.mktemp("second") / "data", range(5))


@pytest.fixture(scope="module")
def first(dataset):
    """It has its cameras against the sorted order, relative actions, a short horizon and one held-out episode."""
    dotlist = [f"data.cameras=[{TOP},{WRIST}]", "model.relative_action_dims=[0,1]", "model.action_horizon=4"]
    flags = {"dataset_path": dataset, "output_dir": dataset.parent / "first", "validation_episodes": 1}
    return train(load_config("pi05_tiny", *dotlist, "model.train_expert_only=true", **QUICK, **flags)).folder


@pytest.fixture
def second(first, dataset, tmp_path):
    def run(*dotlist, **flags):
        flags = {"dataset_path": dataset, "pretrained_checkpoint": first, "output_dir": tmp_path / "run"} | flags
        return train(load_config("pi05_tiny", *dotlist, lr_base=0, **(QUICK | flags))).folder

    return run


def act(source, **images):
    images = images or {TOP: "top", WRIST: "wrist"}
    frames = {name: seed and pixels(seed, 32, 32, 3) for name, seed in images.items()}
    return load_policy(source).infer({"images": frames, "state": [1, 2, 3], "prompt": "reach"})["actions"]


def trained_episodes(run):
    return set(open_origin(run, "run").own_episodes[0].episodes)


def test_settings_camera_order_and_statistics_are_kept(first, second):
    run = second("data.exclude_episodes=[4]")
    np.testing.assert_array_equal(act(run), act(first))
    assert not load_policy(run).family.config.train_expert_only  # freezing is each run's own choice


def test_statistics_are_recomputed_on_request(first, second):
    assert np.abs(act(second("data.episodes=[0,1]", statistics="data")) - act(first)).max() > 0.01


def test_a_run_that_inherited_settings_resumes_with_the_same_command(second, first):
    second()
    np.testing.assert_array_equal(act(second(train_iters=3, resume=True)), act(first))


def test_a_resumed_run_says_where_it_comes_from(first, dataset, tmp_path, caplog):
    flags = {"dataset_path": dataset, "output_dir": shutil.copytree(first, tmp_path / "run"), "validation_episodes": 1}
    with caplog.at_level("INFO", "paddle_embodied"):
        train(load_config("pi05_tiny", resume=True, **(QUICK | {"train_iters": 3}), **flags))
    assert "random weights" not in caplog.text
    assert f"trained, from {tmp_path}/run/checkpoints/step_2" in caplog.text


def test_the_users_settings_win_with_a_warning(second, caplog):
    run = second("model.relative_action_dims=[]")
    assert load_policy(run).family.configs["arm"].relative_action_dims == ()
    assert "replace those that the checkpoint has for 'arm': relative_action_dims" in caplog.text
    assert "gets its statistics from the data: your model settings change what its actions mean" in caplog.text
    with pytest.raises(UserError, match="--statistics checkpoint cannot be honoured"):
        second("model.relative_action_dims=[]", statistics="checkpoint", output_dir=run.with_name("other"))


def test_a_setting_changed_in_python_counts_as_the_users(first, dataset, tmp_path):
    config = load_config("pi05_tiny", dataset_path=dataset, pretrained_checkpoint=first, output_dir=tmp_path, **QUICK)
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, inference_steps=3))
    model = load_policy(train(config).folder).family.config
    assert (model.inference_steps, model.action_horizon) == (3, 4)


def test_the_model_is_found_from_the_checkpoint(first, dataset, tmp_path):
    flags = ["--pretrained-checkpoint", first, "--dataset-path", dataset, "--output-dir", tmp_path, "--lr-base", "0"]
    assert main(["train", *flags, "--train-iters", "1", "--dtype", "float32", "--num-workers", "0"]) == 0
    np.testing.assert_array_equal(act(tmp_path), act(first))


def test_data_outside_the_kept_range_is_reported(second, tmp_path, caplog):
    second(validation_episodes=1)
    assert "goes outside" not in caplog.text
    degrees = record(tmp_path / "degrees", range(2), scale=57.3)
    second(dataset_path=degrees, output_dir=tmp_path / "other")
    assert "scales do not fit" in caplog.text
    assert "goes outside" not in caplog.text
    second(dataset_path=record(tmp_path / "wider", range(2), scale=1.5), output_dir=tmp_path / "third")
    assert "outside the checkpoint's range in state dimensions 0 (" in caplog.text


def test_another_robot_gets_its_own_statistics(second, caplog):
    run = second("data.embodiment=other", "data.episodes=[0]")
    assert open_origin(run, "run").statistics["other"]["state"].max.max() < 4
    assert "knows only 'arm' with 3 state and 3 action dimensions" in caplog.text
    assert list(open_origin(run, "run").robots[0].cameras) == [TOP, WRIST]  # though the wrist's name sorts first


def test_a_camera_may_be_dropped(first, second):
    run = second(f"data.cameras=[{WRIST}]")
    assert list(load_policy(run).metadata["robots"]["arm"]["cameras"]) == [WRIST]
    np.testing.assert_array_equal(act(run, **{WRIST: "wrist"}), act(first, **{TOP: None, WRIST: "wrist"}))
    with pytest.raises(UserError, match="must have the cameras"):
        act(run)


def test_an_unknown_camera_is_refused(second):
    with pytest.raises(UserError, match="data.rename_cameras"):
        second(f"data.rename_cameras={{{TOP}: side}}")


def test_only_episodes_that_no_run_trained_on_are_held_out(first, second, tmp_path, caplog):
    (held,) = set(range(5)) - trained_episodes(first)
    left_out = min(trained_episodes(first))
    run = second(f"data.exclude_episodes=[{left_out}]", validation_episodes=2)
    assert trained_episodes(run) == set(range(5)) - {held, left_out}
    assert "Only 1 of" in caplog.text
    everything = second(output_dir=tmp_path / "all")
    third = second(pretrained_checkpoint=everything, validation_episodes=1, output_dir=tmp_path / "third")
    assert "None of" in caplog.text
    assert "val_loss" not in (third / "metrics.jsonl").read_text()


def test_trained_episodes_are_recognised_in_a_renumbered_copy(first, second, tmp_path):
    copy = record(tmp_path / "copy", [7, *sorted(trained_episodes(first))])
    assert trained_episodes(second(dataset_path=copy, validation_episodes=1)) == {1, 2, 3, 4}


def test_open_loop_does_not_call_trained_episodes_held_out(first, second, tmp_path, capsys):
    (held,) = set(range(5)) - trained_episodes(first)
    seen = min(trained_episodes(first))
    run = second(f"data.episodes=[{held},{seen}]", validation_episodes=1)
    for episode, kind in ((held, "held-out episode"), (seen, "training episode")):
        command = ["eval", run, "--benchmark", "open-loop", "--output-dir", tmp_path / str(episode)]
        assert main([*command, "--episode-ids", str(episode)]) == 0
        assert kind in capsys.readouterr().out


def test_a_released_checkpoint_says_what_it_trained_on_through_its_settings(first, second, tmp_path):
    old = Path(shutil.copytree(first / "checkpoints" / "step_2", tmp_path / "old"))
    manifest = json.loads((old / "manifest.json").read_text())
    for name in ("run_config.json", "trained_episodes.json"):
        del manifest["files"][name]
    manifest.pop("checksum", None)
    (old / "manifest.json").write_text(json.dumps(manifest))
    (old / "trained_episodes.json").unlink()
    (old / "run_config.json").write_text(
        json.dumps(json.loads((old / "run_config.json").read_text()) | {"format_version": 1})
    )
    assert trained_episodes(second(pretrained_checkpoint=old, validation_episodes=2)) == trained_episodes(first)
