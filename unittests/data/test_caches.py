"""Data that outgrows the frame cache, damage to the cache, and the limit on open files."""

import json
import os
import shutil

import numpy as np
import pytest

from paddle_embodied import UserError, load_config, train
from paddle_embodied.api.datasets import open_run_data
from paddle_embodied.core.sample import Draw
from paddle_embodied.data import handles, summaries, video
from paddle_embodied.data.sampler import STRETCH, Sampler
from paddle_embodied.data.summaries import widened
from paddle_embodied.robots.statistics import Summary
from unittests.data.recordings import key_of, record, spelled, video_file, write

pytestmark = pytest.mark.usefixtures("cache")
FRONT = key_of("front")


def run_data(path, *dotlist):
    return open_run_data(load_config("pi05_tiny", *dotlist, **({"dataset_path": path} if path else {})))


def samples(data, indices=None):
    return [data.train.load(index, Draw(0, 0)) for index in indices or range(len(data.train))]


def pixels(data):
    return np.stack([sample.images[FRONT] for sample in samples(data)])


def windowed(episodes, window, **options):
    return Sampler([sum(sizes) for sizes in episodes], 10, 5, window=window, episode_sizes=episodes, **options)


def stream_of(sampler, steps):
    return np.array([index for step in steps for index in sampler.indices(step)])


def test_a_windowed_epoch_has_each_sample_once_and_follows_from_the_step():
    episodes = [[300, 0, 77, 623] * 8, [500] * 4]
    first, second = np.split(stream_of(windowed(episodes, 1000), range(2000)), 2)
    assert sorted(first) == sorted(second) == list(range(10_000))
    assert not np.array_equal(first, second)
    assert windowed(episodes, 1000).indices(1234) == second[2340:2350].tolist()
    assert windowed(episodes, 10_000).indices(7) == windowed(episodes, None).indices(7)
    assert np.mean(stream_of(windowed(episodes, 1000, weights=[1, 3]), range(1000)) < 8000) == 0.25


def test_a_window_bounds_the_frames_in_use_and_still_mixes_every_batch():
    window, stretches = 8 * STRETCH, 100
    order = stream_of(windowed([[STRETCH] * 60, [STRETCH] * 40], window), range(stretches * STRETCH // 10)) // STRETCH
    in_use = [len(set(order[start : start + 200])) for start in range(0, len(order), 200)]
    assert 6 <= min(in_use) <= max(in_use) <= 13
    assert np.mean([len(set(batch)) for batch in order.reshape(-1, 10)]) > 5


def test_with_a_window_a_small_cache_decodes_each_frame_about_once(tmp_path, cache, monkeypatch, said):
    path = write(record("v3", [256] * 10, keyframes=250), tmp_path / "data")
    small = ["model.vision.patch=4", "model.vision.image_size=64", "data.frame_cache_gb=0.008"]  # a third of the frames
    run_data(path, *small)
    assert "data.shuffle_window=300" in said.text
    data, decoded, read = run_data(path, *small, "data.shuffle_window=300"), [], video.Video.read
    monkeypatch.setattr(video.Video, "read", lambda self, positions: decoded.extend(positions) or read(self, positions))
    order = stream_of(data.sampler(16), range(160)).tolist()
    assert [spelled(sample.images[FRONT][0])[:2] for sample in samples(data, order)] == [divmod(i, 256) for i in order]
    assert len(decoded) <= 1.25 * 2560
    assert sum(file.stat().st_size for file in (cache / "frames").glob("*/*/*")) <= 8e6


def test_a_new_run_picks_its_window_and_a_resumed_one_keeps_it(tmp_path, cache):
    path = write(record("v3", [256] * 12, keyframes=250), tmp_path / "data")
    small = ["model.vision.patch=16", "model.vision.image_size=64", "data.frame_cache_gb=0.018"]

    def window_of(name, *settings, **flags):
        flags |= {"dataset_path": path, "per_device_batch_size": 1, "num_workers": 0, "output_dir": tmp_path / name}
        folder = train(load_config("pi05_tiny", *small, *settings, **{"train_iters": 1} | flags)).folder
        return json.loads((folder / "run.json").read_text())["data"]["shuffle_window"]

    chosen = window_of("chosen")
    assert 1000 <= chosen < 3072
    assert window_of("chosen", "data.frame_cache_gb=1", resume=True, train_iters=2) == chosen
    assert window_of("whole", "data.shuffle_window=0") == 0
    assert window_of("roomy", "data.frame_cache_gb=1") is None
    assert window_of("roomy", resume=True, train_iters=2) is None


def test_jpeg_frames_are_the_same_whether_or_not_they_are_cached(tmp_path, cache):
    path = write(record("v2", [40, 9]), tmp_path / "data")
    uncached = pixels(run_data(path, "data.jpeg_quality=90", "data.frame_cache_gb=0"))
    for gigabytes in (0.00005, 1, 1):
        np.testing.assert_array_equal(
            pixels(run_data(path, "data.jpeg_quality=90", f"data.frame_cache_gb={gigabytes}")), uncached
        )
    used = sum(file.stat().st_size for file in (cache / "frames").glob("*/*/*"))
    exact = pixels(run_data(path))
    assert 0 < np.abs(exact - uncached).mean() < 4
    assert used < exact.size * 2 / 5


@pytest.mark.parametrize("damage", ["zeroed", "zeroed at the end", "empty", "removed"])
def test_whatever_a_power_cut_leaves_in_the_cache_is_made_again(tmp_path, cache, damage):
    path = write(record("v2", [20, 9]), tmp_path / "data")

    def contents():
        data = run_data(path)
        loaded = [(s.actions, s.state, s.instruction, s.images[FRONT]) for s in samples(data)]
        return loaded, data.statistics["arm"]["action"].to_json()

    wanted = contents()
    files = [file for file in cache.rglob("*") if file.is_file() and file.stat().st_size]
    assert {"actions", "states", "tasks", "scan.json", "used", "0-0"} <= {file.name for file in files}
    for file in files:
        content = file.read_bytes()
        kept = {"zeroed at the end": content[: len(content) // 2]}.get(damage, b"")
        file.write_bytes(b"" if damage == "empty" else kept.ljust(len(content), b"\0"))
        if damage == "removed":
            file.unlink()
        np.testing.assert_equal(contents(), wanted)


@pytest.mark.parametrize("other_length", [5, 20])
def test_a_video_replaced_during_a_run_stops_it_and_stays_out_of_the_cache(tmp_path, cache, other_length):
    recording = record("v2", [20, other_length])
    path = write(recording, tmp_path / "data")
    own, other = (video_file(recording, path, take, "front") for take in recording.takes)
    data = run_data(path)
    own.rename(tmp_path / "kept.mp4")
    shutil.copy(other, own)
    with pytest.raises(UserError, match=r"episode_000000\.mp4 was changed or removed during the run.*--resume"):
        samples(data, [18])
    assert not list((cache / "frames").glob("*/*/*"))


@pytest.mark.parametrize("format", ["v2", "aloha"])
def test_a_mixture_keeps_to_one_limit_of_open_files(tmp_path, format, monkeypatch):
    monkeypatch.setattr(handles, "OPEN_FILES", 4)
    first = write(record(format, [2] * 3), tmp_path / "data")
    entries = [{"path": str(shutil.copytree(first, tmp_path / f"copy-{number}"))} for number in range(8)]
    before = len(os.listdir("/proc/self/fd"))
    data = run_data(None, f"data.mixture={json.dumps(entries)}", "data.frame_cache_gb=0")
    assert len(samples(data)) == 48
    assert len(os.listdir("/proc/self/fd")) - before <= 4


@pytest.mark.parametrize("mode", ["q99", "mean_std", "min_max"])
@pytest.mark.parametrize("moves", [1, 40, 90])
@pytest.mark.parametrize("noise", [0, 1e-4, 1e-3, 1e-2, 3e-2])
def test_a_rare_move_is_scaled_to_a_bounded_value_and_back(mode, moves, noise):
    values = np.random.default_rng(0).normal(0, [noise, 1], (10_000, 2))
    values[:moves, 0] = 1
    summary = Summary.of(values)
    scaling = widened(summary, "action").scale(mode)
    assert np.abs(scaling.forward(values)).max() <= 10
    np.testing.assert_allclose(scaling.backward(scaling.forward(values)), values, atol=1e-5)
    np.testing.assert_array_equal(scaling.forward(values)[:, 1], summary.scale(mode).forward(values)[:, 1])


@pytest.mark.parametrize("relative", ["[]", "[0]"])
def test_statistics_of_a_selection_still_hold_a_rare_move(tmp_path, monkeypatch, said, relative):
    monkeypatch.setattr(summaries, "MAX_FRAMES", 150)
    monkeypatch.setattr(summaries, "MAX_WINDOWS", 150)
    recording, rng = record("v3", [300, 300]), np.random.default_rng(0)
    recording.edit_rows.append(lambda rows: [row.update(action=rng.normal(0, 0.001, 4).tolist()) for row in rows])
    recording.edit_rows.append(lambda rows: rows[402]["action"].__setitem__(3, 1.0))
    data = run_data(
        write(recording, tmp_path / "data"), f"model.relative_action_dims={relative}", "model.action_horizon=2"
    )
    assert data.statistics["arm"]["action"].scale("q99").forward(np.ones((1, 4)))[0, 3] == pytest.approx(1, abs=0.01)
    assert "action dimensions 3 (usually" in said.text
