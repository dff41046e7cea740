"""A run that resumes, or starts from another, reads its data as the checkpoint learnt it."""

import json
import shutil

import h5py
import numpy as np
import pytest

from paddle_embodied import UserError, load_config, train
from paddle_embodied.api.datasets import open_run_data
from paddle_embodied.api.inheriting import starting_origin
from paddle_embodied.api.origin import resumed_origin
from paddle_embodied.api.resuming import resumed_config
from paddle_embodied.checkpoint.reading import Checkpoint
from paddle_embodied.core.sample import Draw
from unittests.data.recordings import JOINTS, numbers, picture, record, write
from unittests.training.runs import metrics

FLAGS = {"train_iters": 1, "per_device_batch_size": 2, "num_workers": 0, "visualdl": False}
ADDED_SINCE = ("own_keys", "instruction_key", "match_datasets", "state_names", "action_names", "shuffle_window")


def as_version_1(folder, edit=lambda stored: None):
    """The origin of a resume, had the first release written this run's checkpoint."""
    file = folder / "checkpoints/step_1/run_config.json"
    stored = json.loads(file.read_text()) | {"format_version": 1}
    for section in (stored["data"], *stored["data"]["mixture"], *stored["robots"]):
        for key in ADDED_SINCE:
            section.pop(key, None)
    edit(stored)
    file.write_text(json.dumps(stored))
    return resumed_origin(Checkpoint(file.parent))


def resumed_source(config, origin):
    return open_run_data(resumed_config(config, origin, ranks=1), origin=origin).train


def test_a_released_mixture_keeps_what_its_entries_inherited_and_its_orders(tmp_path, said):
    paths = [
        write(record("v2", [4], fps=fps, joints=JOINTS[::step]), tmp_path / f"{fps}")
        for fps, step in ((10, 1), (20, -1))
    ]

    def config(*dotlist, **entry):
        entries = [{"path": str(paths[0])}, {"path": str(paths[1]), **entry}]
        dotlist = (f"data.mixture={json.dumps(entries)}", "data.flip=vertical", *dotlist)
        return load_config("pi05_tiny", *dotlist, output_dir=tmp_path / "run", **FLAGS)

    origin = as_version_1(train(config("data.match_datasets=false")).folder)
    second = resumed_source(config(flip="none"), origin).parts[1].scan.dataset
    assert second.config.flip == "vertical"
    assert "goes on with flip=vertical" in said.text
    np.testing.assert_array_equal(second.episode(0).actions, numbers(0, range(4), "action")[:, ::-1])


def test_a_released_run_keeps_its_cameras(tmp_path):
    path, cameras = write(record("robomimic", [4]), tmp_path / "data"), ["next_obs/front", "obs/front"]
    with h5py.File(path / "demos.hdf5", "a") as file:
        file["data/demo_0/next_obs/front"] = [picture(0, step + 1, 0) for step in range(4)]
    flags = {"dataset_path": path, "output_dir": tmp_path / "run", **FLAGS}
    folder = train(load_config("pi05_tiny", f"data.cameras={','.join(cameras)}", **flags)).folder
    origin = as_version_1(folder, lambda stored: stored["data"].update(cameras=None))
    assert list(resumed_source(load_config("pi05_tiny", **flags), origin).load(0, Draw(0, 0)).images) == cameras


def test_a_released_run_keeps_its_revision_its_instructions_and_its_lack_of_a_state(tmp_path, hub):
    recording = record("v3", [4], state_key="state")
    recording.edit_rows.append(lambda rows: [row.update({"annotation.task": 1}) for row in rows])
    recording.edit_tasks.append(lambda tasks: tasks.append({"task_index": 1, "task": "annotated"}))
    path = write(recording, tmp_path / "main")
    (path / "meta/modality.json").write_text(json.dumps({"annotation": {"task": {}}}))
    hub.add("lab/set", path, kind="dataset")
    flags = {"dataset_path": "lab/set", "output_dir": tmp_path / "run", **FLAGS}
    folder = train(load_config("pi05_tiny", "data.state_keys=[]", **flags)).folder
    hub.add("lab/set", write(record("v3", [9]), tmp_path / "tag"), "v3.0", "dataset")
    origin = as_version_1(folder, lambda stored: stored["data"].update(state_keys=None))
    source = resumed_source(load_config("pi05_tiny", **flags), origin)
    sample = source.load(0, Draw(0, 0))
    assert (len(source), sample.state, sample.instruction) == (4, None, "put block 0 away")


def test_a_second_fine_tune_puts_the_joints_in_the_checkpoints_order(tmp_path):
    first = write(record("v3", [4]), tmp_path / "first")
    folder = train(load_config("pi05_tiny", dataset_path=first, output_dir=tmp_path / "run", **FLAGS)).folder
    second = write(record("v3", [4], joints=JOINTS[::-1]), tmp_path / "second")

    def first_sample(*dotlist):
        config = load_config("pi05_tiny", *dotlist, dataset_path=second, pretrained_checkpoint=folder)
        return open_run_data(config, origin=starting_origin(config)).train.load(0, Draw(0, 0))

    np.testing.assert_array_equal(first_sample().actions[:4], numbers(0, range(4), "action"))
    with pytest.raises(UserError, match=r"as shoulder, elbow, wrist, gripper, and .* has x, y, z, open"):
        first_sample("data.action_names=x,y,z,open")


def test_a_windowed_run_resumes_exactly_with_any_cache(tmp_path):
    flags = FLAGS | {"dataset_path": write(record("v3", [150, 140]), tmp_path / "data"), "save_interval": 2}
    flags |= {"train_iters": 4}
    whole = train(load_config("pi05_tiny", "data.shuffle_window=128", output_dir=tmp_path / "whole", **flags)).folder
    broken = shutil.copytree(whole, tmp_path / "broken", ignore=shutil.ignore_patterns("step_4"))
    dotlist = ("data.shuffle_window=128", "data.frame_cache_gb=0")
    train(load_config("pi05_tiny", *dotlist, output_dir=broken, resume=True, **flags))
    assert [row["loss"] for row in metrics(broken)] == [row["loss"] for row in metrics(whole)]
