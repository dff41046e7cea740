"""Zarr replay buffers, written by the library as Diffusion Policy and UMI do."""

import json
import pickle
import shutil

import numpy as np
import pytest
import zarr
from imagecodecs.numcodecs import Jpegxl, register_codecs

from paddle_embodied import UserError, load_config, open_dataset, train
from paddle_embodied.data.scan import DatasetScan
from unittests.named_values import normal, pixels

ENDS = [7, 12, 20]
ARRAYS = {"action": normal("action", 20, 2), "state": normal("state", 20, 3), "img": pixels("img", 20, 8, 12, 3)}


def write(path, arrays=ARRAYS, ends=ENDS, version=2, **options):
    """`options` are those of single arrays."""
    root = zarr.open_group(path, mode="w", zarr_format=version)
    root.create_array("meta/episode_ends", data=np.array(ends))
    for name, values in arrays.items():
        root.create_array(f"data/{name}", data=values, **{"chunks": (4, *values.shape[1:])} | options.get(name, {}))
    return path


def zipped(folder, inside="."):
    return shutil.make_archive(folder, "zip", folder if inside == "." else folder.parent, inside)


def describe(path, name, **changes):
    file = path / "data" / name / ".zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("form", ["folder", "zip", "zipped folder", "format 3", "floats", "hub"])
def test_every_form_gives_the_same_episodes(tmp_path, form, hub):
    arrays = ARRAYS | {"img": ARRAYS["img"].astype(np.float32)} if form == "floats" else ARRAYS
    shards = {"img": {"shards": (8, 8, 12, 3)}} if form == "format 3" else {}
    path = write(tmp_path / "demos.zarr", arrays, version=3 if form == "format 3" else 2, **shards)
    if "zip" in form:
        path = zipped(path, "." if form == "zip" else path.name)
    if form == "hub":
        hub.add("someone/demos", path, kind="dataset")
        path = "someone/demos"
    dataset = pickle.loads(pickle.dumps(open_dataset(path)))
    assert (dataset.lengths, dataset.cameras, dataset.fps) == ({0: 7, 1: 5, 2: 8}, ["img"], None)
    episode = dataset.episode(1)
    np.testing.assert_array_equal(episode.actions, ARRAYS["action"][7:12])
    np.testing.assert_array_equal(episode.states, ARRAYS["state"][7:12])
    np.testing.assert_array_equal(episode.frames("img", [4, 0]), ARRAYS["img"][[11, 7]])
    assert [dataset.reader.decoded_together(1, "img", index) for index in (0, 2)] == [range(1), range(1, 5)]
    assert not DatasetScan(dataset).problems


def test_umis_buffer_trains_through_workers(tmp_path):
    register_codecs(["imagecodecs_jpegxl"], verbose=False)
    widths = {"eef_pos": 3, "eef_rot_axis_angle": 3, "gripper_width": 1, "demo_start_pose": 6}
    arrays = {f"robot0_{name}": normal(name, 20, width) for name, width in widths.items()}
    frames = {"chunks": (1, 8, 12, 3), "compressors": Jpegxl(lossless=True, numthreads=1)}
    path = zipped(write(tmp_path / "cup.zarr", arrays | {"camera0_rgb": ARRAYS["img"]}, camera0_rgb=frames))
    episode = open_dataset(path).episode(2)
    np.testing.assert_array_equal(episode.actions, np.concatenate(list(arrays.values())[:3], axis=1)[12:])
    np.testing.assert_array_equal(episode.frames("camera0_rgb", [1]), ARRAYS["img"][13:14])
    flags = {"train_iters": 2, "num_workers": 1, "visualdl": False, "output_dir": tmp_path / "run"}
    folder = train(load_config("pi05_tiny", "data.instruction=go", dataset_path=path, **flags)).folder
    assert '"fps": null' in next(folder.rglob("run_config.json")).read_text()


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


@pytest.mark.parametrize("place", ["compressor", "filters", "objects"])
@pytest.mark.parametrize("name", ["action", "img"])
def test_a_pickle_is_never_loaded(tmp_path, place, name):
    path, codec = write(tmp_path / "demos.zarr"), {"id": "pickle", "protocol": 5}
    changes = {"compressor": codec} if place == "compressor" else {"compressor": None, "filters": [codec]}
    describe(path, name, **changes, dtype="|O" if place == "objects" else "<f4")
    for chunk in (path / "data" / name).glob("[0-9]*"):
        chunk.write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    with pytest.raises(UserError, match="pickle"):
        DatasetScan(open_dataset(path, cameras=["img"]))
    assert not (tmp_path / "ran").exists()


def test_a_missing_codec_is_named(tmp_path):
    path = write(tmp_path / "demos.zarr")
    describe(path, "img", compressor={"id": "homemade"})
    assert any("img is left out" in line and "homemade" in line for line in open_dataset(path).warnings)


@pytest.mark.parametrize(
    ("harm", "message", "episodes"),
    [
        (lambda path: (path / "data/action/4.0").unlink(), "lacks data/action/4.0", [2]),
        (lambda path: (path / "data/img/2.0.0.0").unlink(), "lacks data/img/2.0.0.0", [1]),
        (lambda path: (path / "data/state/1.0").write_bytes(b"damaged" * 9), "data/state is damaged", [0, 1]),
    ],
)
def test_a_lost_chunk_is_a_fault_of_its_episodes(tmp_path, harm, message, episodes):
    path = write(tmp_path / "demos.zarr")
    assert not DatasetScan(open_dataset(path)).problems
    harm(path)
    ((said, broken),) = DatasetScan(open_dataset(path)).problems.items()
    assert message in said and broken == episodes


@pytest.mark.parametrize(("ends", "message"), [([7, 5, 20], "never fall"), ([7, 12, 25], "has 20 rows")])
def test_ends_that_do_not_fit(tmp_path, ends, message):
    with pytest.raises(UserError, match=message):
        open_dataset(write(tmp_path / "demos.zarr", ends=ends))


def test_paths_that_are_no_buffer(tmp_path):
    archive = zipped(write(tmp_path / "demos.zarr"))
    with pytest.raises(UserError, match="Did you mean .*demos.zarr"):
        open_dataset(tmp_path)
    with open(archive, "r+b") as file:
        file.truncate(500)
    with pytest.raises(UserError, match="damaged or unfinished"):
        open_dataset(archive)


def test_pushts_demonstrations_equal_lerobots_copy(real_data):
    ours, theirs = (open_dataset(real_data / name) for name in ("pusht_replay.zarr", "pusht_v30_images"))
    assert (len(ours.lengths), sum(ours.lengths.values())) == (206, 25_650)
    episode, copy = ours.episode(2), theirs.episode(2)
    np.testing.assert_array_equal(episode.actions, copy.actions)
    np.testing.assert_array_equal(episode.states[:, :2], copy.states)
    np.testing.assert_array_equal(episode.frames("img", [0, 90]), copy.frames(theirs.cameras[0], [0, 90]))
