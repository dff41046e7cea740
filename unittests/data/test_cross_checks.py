"""What a dataset says twice is compared, and what it holds but a run does not use is named."""

import json

import cv2
import h5py
import numpy as np
import pytest

from paddle_embodied import UserError, load_config, open_dataset
from paddle_embodied.api.datasets import open_run_data
from paddle_embodied.cli import console, main
from paddle_embodied.core.sample import Draw
from paddle_embodied.data.scan import DatasetScan
from unittests.data.recordings import JOINTS, key_of, numbers, picture, record, spelled, write

pytestmark = pytest.mark.usefixtures("cache")
FRONT = key_of("front")


def scanned(path, **settings):
    return DatasetScan(open_dataset(path, **settings))


def refusal(path, **settings):
    with pytest.raises(UserError) as caught:
        scanned(path, **settings).require_no_problems()
    return str(caught.value)


def shown(dataset, episode, steps, camera=None):
    return [spelled(frame)[:2] for frame in dataset.episode(episode).frames(camera or dataset.cameras[0], steps)]


def test_a_clean_dataset_gives_no_warning(tmp_path):
    for format in ("v2", "v3", "aloha", "robomimic"):
        assert scanned(write(record(format, [6, 4]), tmp_path / format)).warnings == []


def test_next_observations_are_cameras_only_on_request(tmp_path):
    recording = record("robomimic", [4], cameras=["front", "wrist"])
    later = [picture(0, step + 1, 0) for step in range(4)]
    recording.edit_demo.append(lambda group, _: group.update({"next_obs/front": later, "next_obs/wrist": later}))
    path = write(recording, tmp_path / "data")
    assert open_dataset(path).cameras == ["front", "wrist"]
    asked = open_dataset(path, cameras=["obs/front", "next_obs/front"])
    assert [shown(asked, 0, [2], camera) for camera in asked.cameras] == [[(0, 2)], [(0, 3)]]


def test_a_short_span_is_refused_with_both_counts(tmp_path):
    recording = record("v3", [30, 30, 30])
    del recording.takes[0].film["front"][20:]
    path = write(recording, tmp_path / "data")
    message = refusal(path)
    assert "Episode 0 has 30 rows" in message
    assert "has 20 frames" in message
    assert message.endswith("data.exclude_episodes=[0]")
    with pytest.raises(UserError, match="30 rows"):
        shown(open_dataset(path), 0, [25])
    assert shown(open_dataset(path), 1, [0, 29]) == [(1, 0), (1, 29)]


def test_spans_that_only_end_too_late_keep_working(tmp_path):
    recording, key = record("v3", [10, 12, 8]), f"videos/{FRONT}/to_timestamp"
    recording.edit_episodes.append(lambda rows: [row.update({key: row[key] + 0.5}) for row in rows])
    scan = scanned(write(recording, tmp_path / "data"))
    assert not scan.problems
    assert shown(scan.dataset, 2, [0, 7]) == [(2, 0), (2, 7)]


def test_a_video_that_was_only_cut_short_serves_its_whole_episodes(tmp_path):
    recording = record("v3", [10, 10, 10], spans="rows")
    del recording.takes[2].film["front"][6:]
    path = write(recording, tmp_path / "data")
    assert "If it was, leave out only the episodes that it lacks" in refusal(path)
    scan = scanned(path, exclude_episodes=[2])
    assert not scan.problems
    assert "too few for episodes 2" in " ".join(scan.warnings)


def test_frames_lost_early_are_found_by_the_cut_even_without_the_last_episode(tmp_path):
    recording = record("v3", [10, 10, 10, 10], spans="rows")
    del recording.takes[1].film["front"][7:]
    scan = scanned(write(recording, tmp_path / "data"), exclude_episodes=[3])
    assert scan.episode_ids == [0]
    assert "at frame 20, but the cut is at 17" in " ".join(scan.problems)


def test_copies_of_an_episode_may_share_its_frames(tmp_path):
    recording = record("v3", [8, 8])
    span = {f"videos/{FRONT}/from_timestamp": 0.0, f"videos/{FRONT}/to_timestamp": 0.8}
    recording.edit_episodes.append(lambda rows: rows[1].update(span))
    assert "have different rows, and both claim frames 0 to 7" in refusal(write(recording, tmp_path / "slip"))
    columns = ("action", "observation.state")
    recording.edit_rows.append(lambda rows: [rows[8 + i].update({k: rows[i][k] for k in columns}) for i in range(8)])
    assert not scanned(write(recording, tmp_path / "copies")).problems


def test_image_arrays_that_are_not_rgb(tmp_path):
    recording, grey = record("aloha", [3]), picture(0, 1, 0)[..., 1]
    depth = np.frombuffer(cv2.imencode(".png", grey.astype(np.uint16) * 200)[1].tobytes(), np.uint8)
    arrays = {"grey": [grey] * 3, "lidar": [depth] * 3, "signed": np.full((3, 48, 64, 3), -0.5)}
    recording.edit_demo.append(lambda group, _: group["observations/images"].update(arrays))
    path = write(recording, tmp_path / "data")
    dataset = open_dataset(path)
    assert dataset.cameras == ["front", "grey"]
    np.testing.assert_array_equal(dataset.episode(0).frames("grey", [0])[0], np.dstack([grey] * 3))
    assert "images/lidar is left out, since it is a depth map" in " ".join(dataset.warnings)
    assert "values from -0.5 to -0.5" in refusal(path, cameras=["observations/images/signed"])


def test_floats_that_outgrow_their_first_scale_are_refused(tmp_path):
    recording = record("aloha", [3, 3], storage="float_0_255")
    recording.edit_demo.append(lambda group, take: take.id or group["observations/images/front"].__setitem__(..., 0))
    assert "its first frames were 0 to 1" in refusal(write(recording, tmp_path / "data"))


def test_an_empty_first_demo_spoils_only_itself(tmp_path):
    recording = record("robomimic", [4, 5, 6])
    recording.edit_demo.append(lambda group, take: take.id or group.clear())
    path = write(recording, tmp_path / "data")
    assert "is empty. (episodes 0)" in refusal(path)
    assert shown(open_dataset(path), 2, [5]) == [(2, 5)]
    assert not scanned(path, exclude_episodes=[0]).problems


def test_episode_groups_at_the_root_of_a_file(tmp_path):
    with h5py.File(tmp_path / "trajectories.H5", "w") as file:
        for episode in (3, 4):
            file[f"traj_{episode}/actions"] = numbers(episode, range(2), "action")
            file[f"traj_{episode}/task"] = ["reach", "lift"]
        file["retake/actions"] = numbers(9, range(2), "action")
    dataset = open_dataset(tmp_path)
    assert (dataset.episode_ids, dataset.episode(4).instructions) == ([3, 4], ["reach", "lift"])
    assert "trajectories.H5:retake are not used" in dataset.warnings[0]


def test_two_statements_of_the_task_can_each_be_chosen(tmp_path):
    recording = record("v3", [3, 3])
    recording.takes[1].task_index = 0
    path = write(recording, tmp_path / "merged")
    assert "'put block 0 away' by its task_index, and 'put block 1 away' in the list" in refusal(path)
    texts = [scanned(path, instruction_key=key).instructions for key in ("task_index", "tasks")]
    assert texts == [["put block 0 away"], ["put block 0 away", "put block 1 away"]]
    assert not scanned(path, instruction="tidy up").problems
    assert "Unknown column in data.instruction_key" in refusal(path, instruction_key="words")


def test_a_reworded_task_is_used_with_a_warning(tmp_path):
    recording = record("v2", [3])
    recording.edit_tasks.append(lambda tasks: tasks[0].update(task="stow it"))
    scan = scanned(write(recording, tmp_path / "data"))
    assert scan.instructions == ["stow it"]
    assert "data.instruction_key=tasks" in scan.warnings[0]


def test_all_that_is_unused_is_named_once_with_its_setting(tmp_path, said):
    recording = record("v3", [6, 6, 6, 6], cameras=["front", "wrist"])
    extra = {"observation.effort": [0.0], "action.base": [0.0], "next.reward": 0.0, "subtask": "reach"}
    recording.edit_rows.append(lambda rows: [row.update(extra) for row in rows])
    recording.edit_episodes.append(lambda rows: rows.pop(1))
    path = write(recording, tmp_path / "data")
    open_run_data(load_config("pi05_tiny", f"data.cameras={FRONT}", "data.exclude_episodes=[3]", dataset_path=path))
    for thing, mend in [
        ("images.wrist", "data.cameras"),
        ("observation.effort", "data.state_keys"),
        ("action.base", "data.action_keys"),
        ("subtask", "data.instruction_key"),
        ("Episodes 1 ", "meta/episodes"),
        ("Episodes 3 ", "data.exclude_episodes"),
    ]:
        (message,) = [message for message in said.messages if thing in message]
        assert mend in message
    assert "next.reward" not in said.text
    assert f"cameras  {FRONT} 64x48\n  state    observation.state (4 dimensions)\n  action   action (4" in said.text


def test_names_pick_order_or_label_the_dimensions(tmp_path):
    path = write(record("v2", [3]), tmp_path / "data")
    picked = open_dataset(path, action_names=["gripper", "elbow"]).episode(0).actions
    np.testing.assert_array_equal(picked, numbers(0, range(3), "action")[:, [3, 1]])
    labelled = open_dataset(path, action_names=list("abcd"))
    np.testing.assert_array_equal(labelled.episode(0).actions, numbers(0, range(3), "action"))
    assert labelled.robot(0).action_names == tuple("abcd")
    assert "has griper, and the dataset has" in refusal(path, action_names=["griper", "wrist", "elbow", "shoulder"])
    assert "in another order" in scanned(path, action_names=JOINTS[::-1]).warnings[0]


def mixed(tmp_path, second, *dotlist, first=None, **entry):
    paths = [write(first or record("v3", [4]), tmp_path / "a"), write(second, tmp_path / "b")]
    entries = [{"path": str(paths[0])}, {"path": str(paths[1]), "embodiment": "arm", **entry}]
    return open_run_data(load_config("pi05_tiny", f"data.mixture={json.dumps(entries)}", *dotlist))


def with_names(recording, names, **more):
    keys = (recording.action_key, recording.state_key)
    recording.edit_info.append(lambda info: [info["features"][key].update(names=names, **more) for key in keys])
    return recording


def with_groups(recording, groups):
    modality = {kind: {name: {"start": a, "end": b} for name, (a, b) in groups.items()} for kind in ("state", "action")}
    recording.edit_files.append(lambda path: (path / "meta/modality.json").write_text(json.dumps(modality)))
    return with_names(recording, None)


@pytest.mark.parametrize("how", ["names", "hdf5", "another style", "groups"])
def test_one_robots_joints_are_put_in_one_order(tmp_path, how):
    first, joints = record("v3", [4]), (*JOINTS[3:], *JOINTS[:3])
    second = record("aloha" if how == "hdf5" else "v2", [4], joints=joints)
    if how == "another style":
        with_names(second, {"motors": [f"main_{joint}" for joint in joints]})
    if how == "groups":
        with_groups(first, {"arm": (0, 3), "hand": (3, 4)})
        with_groups(second, {"hand": (0, 1), "arm": (1, 4)})
    source = mixed(tmp_path, second, first=first).train
    first_sample, second_sample = (source.load(index, Draw(0, 0)) for index in (1, 5))
    np.testing.assert_array_equal(second_sample.actions, first_sample.actions)
    np.testing.assert_array_equal(second_sample.state, first_sample.state)


def test_other_joints_rates_and_units_are_refused_with_both_descriptions(tmp_path):
    with pytest.raises(UserError, match=r"shoulder, elbow, wrist, gripper in .*, and x, y, z, open in"):
        mixed(tmp_path / "names", with_names(record("v2", [4]), ["x", "y", "z", "open"]))
    with pytest.raises(UserError, match=r"10 frames a second in .* and 30 in .*frame_stride"):
        mixed(tmp_path / "rates", record("v2", [4], fps=30))
    radians, degrees = (with_names(record("v2", [4]), None, unit=unit) for unit in ("rad", "degrees"))
    with pytest.raises(UserError, match=r"in rad in .*, and in degrees in"):
        mixed(tmp_path / "units", degrees, first=radians)
    assert mixed(tmp_path / "strided", record("v2", [6], fps=30), frame_stride=3).sizes == [4, 2]
    assert mixed(tmp_path / "as they are", record("v2", [6], fps=30), "data.match_datasets=false").sizes == [4, 6]


def test_what_may_be_meant_between_datasets_is_a_warning(tmp_path, said):
    second = record("v2", [4], cameras=["wrist"])
    second.edit_rows.append(lambda rows: [row.update(action=[57 * x for x in row["action"]]) for row in rows])
    mixed(tmp_path, second)
    assert "rename_cameras" in said.text
    assert "in the same units?" in said.text


@pytest.mark.parametrize(
    "value", [-1, float("nan"), float("inf"), 1e300, 10**400, "many", [3]], ids=lambda v: str(v)[:6]
)
def test_absurd_numbers_in_metadata_name_their_file_and_key(tmp_path, value):
    path = write(with_groups(record("v2", [3]), {"arm": (0, 4)}), tmp_path / "data")
    for name, key, edit in [
        ("info.json", "fps", lambda info: info.update(fps=value)),
        ("info.json", "chunks_size", lambda info: info.update(chunks_size=value)),
        ("episodes.jsonl", "length", lambda row: row.update(length=value)),
        ("episodes.jsonl", "episode_index", lambda row: row.update(episode_index=value)),
        ("modality.json", "state.arm.end", lambda modality: modality["state"]["arm"].update(end=value)),
    ]:
        file = path / "meta" / name
        clean = file.read_text()
        edit(values := json.loads(clean))
        file.write_text(json.dumps(values))
        assert f"In {file}, '{key}" in refusal(path)
        file.write_text(clean)


@pytest.mark.parametrize("value", [-1.0, float("nan"), float("inf"), 1e300])
def test_absurd_times_and_hdf5_rates(tmp_path, value):
    recording, key = record("v3", [3]), f"videos/{FRONT}/from_timestamp"
    recording.edit_episodes.append(lambda rows: rows[0].update({key: value}))
    assert f"file-000.parquet, '{key}" in refusal(write(recording, tmp_path / "v3"))
    recording = record("aloha", [3])
    recording.edit_demo.append(lambda group, _: group.attrs.update(fps=value))
    assert "episode_0.hdf5, 'fps'" in refusal(write(recording, tmp_path / "aloha"))


def test_inspect_shows_joints_plain_numbers_the_measured_rate_and_mends(tmp_path, capsys):
    recording = record("aloha", [9, 9], cameras=["front", "wrist"])

    def edit(group, _):
        group["timestamps"] = np.arange(9) / 8
        group["observations/images/wrist"][...] = 0
        group["action"][0, 0] = -0.00002

    recording.edit_demo.append(edit)
    assert main(["inspect", write(recording, tmp_path / "data")]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "10 frames a second, measured 8" in output
    assert "data.fps=8 corrects that" in output
    assert "0 shoulder -0.00002 to 1,008" in output
    assert "wrist is black in episodes 0, 1. data.cameras=[front] leaves the camera out" in output


def test_one_robot_spelt_in_two_ways_is_pointed_out(tmp_path, said):
    mixed(tmp_path, record("v2", [4]), embodiment="ARM ")
    assert "'ARM ', 'arm' count as different robots" in said.text


def test_a_datasets_text_cannot_steer_the_terminal(tmp_path, capsys):
    recording = record("v2", [3])
    recording.edit_info.append(lambda info: info["features"].update({"\x1b[2Jghost": {"dtype": "video"}}))
    path = write(recording, tmp_path / "data")
    with console.messages():
        open_dataset(path)
    assert "names \\x1b[2Jghost" in capsys.readouterr().err
