"""`convert`, the writer, and `inspect` on several datasets."""

import json

import numpy as np
import pytest

from paddle_embodied import UserError, open_dataset
from paddle_embodied.cli import main
from paddle_embodied.core.config_files import parse_dotlist
from paddle_embodied.data.writer import DatasetWriter
from unittests.datasets import columns, numbered_frames, numbers_on, write_v2, write_v3
from unittests.reference_scripts import needs_reference, run_reference

FRONT = "observation.images.front"
REAL = {
    "bridge_v30_h264": [],
    "droid_v30_h264": ["data.action_keys=action.joint_position", "data.state_keys=observation.state.joint_positions"],
    "fractal_v30_av1": [],
    "franka_sim_v21_av1": ["data.action_keys=action.joints", "data.state_keys=state.joints"],
    "gr1_sim_v20": [],
    "gr1_sim_v30_av1": [],
    "pusht_replay.zarr": ["data.fps=10", "data.episodes=[0,1]"],
    "pusht_v30_images": [],
    "studio_v30_tiny": [],
}


def convert(*words):
    assert main(["convert", *words]) == 0
    return open_dataset(words[words.index("--out") + 1])


def all_frames(dataset, id):
    return dataset.episode(id).frames(dataset.cameras[0], range(dataset.lengths[id]))


def write_named(path, joints, fps=10, camera="front"):
    with DatasetWriter(str(path), fps, "arm", names={"action": joints}) as writer:
        action = np.tile([{"a": 1, "b": 2}[joint] for joint in joints], (5, 1))
        texts = ["reach"] * 2 + ["<b>grasp"] * 3
        writer.add_episode(texts, {"action": action, "reward": [0, 0, 0, 0, 1]}, {camera: numbered_frames(0, 5)})
    return path


@pytest.mark.parametrize("write", [write_v2, write_v3, lambda path: write_v3(path, keyframes=30)])
def test_video_is_copied_without_loss_around_a_dropped_episode(write, tmp_path, capsys):
    source = open_dataset(write(tmp_path / "in"))
    new = convert(source.path, "--out", tmp_path / "out", "data.exclude_episodes=[1]", "data.instruction=tidy up")
    assert "2 of 2 videos were copied" in capsys.readouterr().out
    assert new.lengths == {0: 12, 1: 15} and new.cameras == [FRONT] and not new.warnings
    for id, old in enumerate((0, 2)):
        np.testing.assert_array_equal(all_frames(new, id), all_frames(source, old))
        np.testing.assert_array_equal(new.episode(id).actions, source.episode(old).actions)
        assert new.episode(id).instruction == "tidy up"


def test_an_episode_that_starts_between_keyframes_is_encoded_again(tmp_path, capsys, monkeypatch):
    from paddle_embodied.transforms.encoding import VideoWriter

    add = VideoWriter.add
    with monkeypatch.context() as patched:
        patched.setattr(VideoWriter, "add", lambda writer, frame, is_cut: add(writer, frame))
        write_v3(tmp_path / "in", keyframes=100)
    new = convert(tmp_path / "in", "--out", tmp_path / "out")
    assert "3 of 3" not in capsys.readouterr().out
    assert [number for id in range(3) for number in numbers_on(all_frames(new, id))] == list(range(36))


def test_frames_are_written_as_training_reads_them(tmp_path):
    settings = ["data.frame_stride=2", "data.flip=horizontal", "data.validation_ids=[0]"]
    new = convert(write_v3(tmp_path / "in"), "--out", tmp_path / "out", *settings)
    assert (new.fps, new.reader.reserved) == (5, [2])
    assert numbers_on(all_frames(new, 2)[:, :, ::-1]) == new.episode(2).states[:, 0].tolist() == [0, 2, 4, 6, 8, 10]


def test_merged_datasets_keep_their_joints_instructions_and_marks(tmp_path):
    new = convert(write_named(tmp_path / "a", "ab"), write_named(tmp_path / "b", "ba"), "--out", tmp_path / "out")
    assert new.joint_names("action") == ("a", "b") and new.episode(1).actions[0].tolist() == [1, 2]
    assert new.episode(1).instructions == ["reach"] * 2 + ["<b>grasp"] * 3
    assert new.reader.read(1, ["reward"])[0][:, 0].tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("other", "words", "message"),
    [
        ({"camera": "wrist"}, [], "lacks wrist"),
        ({"fps": 30}, ["data.match_datasets=false"], "another frame rate"),
        ({}, ["data.skip_idle=true"], "no use for data.skip_idle"),
        ({}, ["data.exclude_episodes=[0]"], "belong to one dataset"),
        ({}, ["--out", "a/inside"], "inside the dataset"),
        ({}, ["--out", "."], "already exists"),
    ],
)
def test_what_cannot_be_one_dataset_is_refused(other, words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_named(tmp_path / "a", "ab"), write_named(tmp_path / "b", "ab", **other)
    assert main(["convert", "a", "b", "--out", "out", *words]) == 1
    assert message in capsys.readouterr().err and sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_the_writer_refuses_a_bad_episode_and_goes_on(tmp_path):
    with DatasetWriter(tmp_path / "data", 10) as writer:
        for videos, message in (
            ({"front": numbered_frames(0, 3)}, "lengths differ"),
            ({"front": numbered_frames(0, 4) / 255}, "uint8 RGB"),
            ({"../front": numbered_frames(0, 4)}, "Rename"),
        ):
            with pytest.raises(UserError, match=message):
                writer.add_episode("go", columns(0, 4), videos)
        writer.add_episode("go", columns(0, 4), {"front": numbered_frames(0, 4)})
    assert open_dataset(tmp_path / "data").lengths == {0: 4}


def test_inspect_lists_episodes_and_checks_a_mixture(tmp_path, capsys):
    first, second = write_named(tmp_path / "a", "ab"), write_named(tmp_path / "b", "ab", fps=30)
    assert main(["inspect", write_v3(tmp_path / "c"), "--by-episode"]) == 0
    assert "2        15      0.0   0.03          task 2" in capsys.readouterr().out
    assert main(["inspect", first, second, "--json", "--preview", tmp_path / "look"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert "two lengths of time" in report["problems"][0] and report["datasets"][1]["by_episode"][0]["idle"] == 1
    assert len(list((tmp_path / "look").glob("*.png"))) == 2
    assert main(["inspect", f"data.mixture=[{{path: {first}}}, {{path: {second}, frame_stride: 3}}]"]) == 0


@needs_reference
def test_lerobot_trains_on_a_conversion_of_each_real_dataset(real_data, tmp_path):
    folders = [tmp_path / name.replace(".", "_") for name in REAL]
    for folder, (name, settings) in zip(folders, REAL.items(), strict=True):
        dataset = convert(real_data / name, "--out", folder, *settings)
        source = open_dataset(real_data / name, **parse_dotlist(settings).get("data", {}))
        last = source.episode(source.episode_ids[-1])
        frames = {new: view[0] for new, view in zip(dataset.cameras, last.views([len(last) - 1]).values(), strict=True)}
        if last.clip(source.cameras[0]):
            copied = dataset.episode(dataset.episode_ids[-1]).frames(dataset.cameras[0], [len(last) - 1])[0]
            np.testing.assert_array_equal(copied, frames[dataset.cameras[0]])
        np.savez(folder.with_suffix(".npz"), action=last.actions[-1], **frames)
    run_reference("lerobot_training.py", *folders)
