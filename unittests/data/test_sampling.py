"""Windows, statistics, mixtures, the frame cache, the sampler and the workers."""

import collections
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from paddle_embodied import UserError, load_config, register_reader
from paddle_embodied.api.configs import config_from
from paddle_embodied.api.datasets import open_run_data
from paddle_embodied.core.config import DummyConfig
from paddle_embodied.core.sample import Draw
from paddle_embodied.data.dummy import DummyReader
from paddle_embodied.data.loader import load_steps
from paddle_embodied.data.mixture import open_datasets
from paddle_embodied.data.sampler import Sampler, split_batch
from paddle_embodied.robots.statistics import Summary
from unittests.datasets import numbers_on, write_v2, write_v3

pytestmark = pytest.mark.usefixtures("cache")


def run_data(path, *dotlist, **flags):
    return open_run_data(load_config("pi05_tiny", *dotlist, **({"dataset_path": path} if path else {}), **flags))


def images(data):
    return [data.train.load(index, Draw(0, 0)).images["front"] for index in range(len(data.train))]


@pytest.mark.parametrize("seed", range(4))
def test_windows_stay_inside_their_episode(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lengths, horizon, stride = rng.integers(1, 25, 4).tolist(), int(rng.integers(1, 12)), int(rng.integers(1, 4))
    sizes = ["model.vision.patch=4", "model.vision.image_size=48", f"model.action_horizon={horizon}"]
    source = run_data(write_v3(tmp_path / "data", lengths), *sizes, f"data.frame_stride={stride}").train
    episodes = [
        range(first, first + length, stride) for first, length in zip(np.cumsum([0, *lengths]), lengths, strict=False)
    ]
    wanted = [list(episode[start : start + horizon]) for episode in episodes for start in range(len(episode))]
    assert len(source) == len(wanted)
    for index, steps in enumerate(wanted):
        sample = source.load(index, Draw(0, 0))
        assert (sample.actions[:, 0] - 0.5).tolist() == steps + steps[-1:] * (horizon - len(steps))
        assert sample.action_valid.tolist() == [offset < len(steps) for offset in range(horizon)]
        assert numbers_on(sample.images["front"]) == [sample.state[0, 0]] == steps[:1]


def test_large_float32_values_keep_their_deviation():
    assert Summary.of(np.float32([[10000], [10001], [10002]])).std[0] == pytest.approx(0.8165, abs=1e-4)


def test_statistics_come_from_the_training_frames_after_the_action_transform(tmp_path):
    path = write_v3(tmp_path / "data", [10, 10])
    (path / "meta/stats.json").write_text("wrong")
    assert run_data(path).statistics["arm"]["action"].max[0] == 19.5
    assert (
        np.ptp(
            [
                run_data(path, validation_episodes=1).statistics["arm"]["state"].to_json()[key][0]
                for key in ("min", "max")
            ]
        )
        == 9
    )
    relative = run_data(path, "model.relative_action_dims=[0]", "model.action_horizon=3").statistics["arm"]
    assert (relative["action"].min[0], relative["action"].max[0]) == (0.5, 2.5)
    assert relative["action_by_step"].mean[:, 0].tolist() == [0.5, 1.5, 2.5]


def test_the_frame_cache_changes_no_pixel_and_follows_the_data(tmp_path, cache):
    path = write_v2(tmp_path / "data", [40, 9])
    wanted = images(run_data(path, "data.frame_cache_gb=0"))
    assert not (cache / "frames").exists()
    np.testing.assert_array_equal(images(run_data(path)), wanted)
    blocks = sorted((cache / "frames").glob("*/*/*"))
    assert len(blocks) == 4
    blocks[0].write_bytes(blocks[0].read_bytes()[:1000])  # as a power cut might leave it
    np.testing.assert_array_equal(images(run_data(path)), wanted)
    videos = path / "videos/chunk-000/front"
    shutil.copy(videos / "episode_000000.mp4", videos / "episode_000001.mp4")
    np.testing.assert_array_equal(images(run_data(path))[40:], wanted[:9])


def test_the_frame_cache_keeps_to_its_limit(tmp_path, cache):
    for name in ("first", "second"):
        path = write_v2(tmp_path / name, [40, 40])
        np.testing.assert_array_equal(
            images(run_data(path, "data.frame_cache_gb=0.0005")), images(run_data(path, "data.frame_cache_gb=0"))
        )
        assert 0 < sum(file.stat().st_size for file in (cache / "frames").glob("*/*/*")) <= 500_000


def test_a_mixture_of_formats_and_robots(tmp_path):
    @register_reader("made_up")
    class MadeUp(DummyReader):
        def __init__(self, path):
            super().__init__(DummyConfig(), 200)

    entries = [
        {"path": str(write_v2(tmp_path / "a")), "weight": 3},
        {"path": str(tmp_path / "a"), "format": "made_up", "weight": 1},
    ]
    data = run_data(None, f"data.mixture={json.dumps(entries)}")
    assert {name: robot.action_dim for name, robot in data.family.robots.items()} == {"arm": 3, "dummy": 7}
    sampler = Sampler(data.sizes, 8, 0, data.weights)
    drawn = [index for step in range(200) for index in sampler.indices(step)]
    assert np.mean(np.array(drawn) < 36) == pytest.approx(0.75, abs=0.02)
    assert set(drawn) == set(range(len(data.train)))
    with pytest.raises(UserError, match="own `embodiment`"):
        run_data(None, f"data.mixture={json.dumps(entries)}", "data.embodiment=same")


def test_a_mixture_entry_can_set_a_key_back_to_its_default(tmp_path):
    path = str(write_v2(tmp_path / "data"))
    entries = [{"path": path}, {"path": path, "flip": "none", "color_order": "rgb", "episodes": None}]
    shared = ["data.flip=horizontal", "data.color_order=bgr", "data.episodes=[1]"]
    config = load_config("pi05_tiny", f"data.mixture={json.dumps(entries)}", *shared)
    stored = config_from(json.loads(json.dumps(config.to_dict())))
    assert stored == config
    inherited, own = (dataset for dataset, _ in open_datasets(stored.data, stored.training))
    assert (inherited.config.flip, inherited.config.color_order, inherited.episode_ids) == ("horizontal", "bgr", [1])
    assert (own.config.flip, own.config.color_order, own.episode_ids) == ("none", "rgb", [0, 1, 2])
    assert numbers_on(own.episode(1).frames("front", [0])) == [12]


@pytest.mark.parametrize("drop_last", [False, True])
def test_each_epoch_has_each_sample_once_and_any_step_can_be_asked_for(drop_last):
    sampler = Sampler([23], 5, 1, drop_last=drop_last)
    stream = [index for step in range(12) for index in sampler.indices(step)]
    length = 20 if drop_last else 23
    assert len(set(stream[:length])) == len(set(stream[length : 2 * length])) == length
    assert stream[:length] != stream[length : 2 * length]
    assert Sampler([23], 5, 1, drop_last=drop_last).indices(7) == stream[35:40]
    assert Sampler([23], 5, 1, shuffle=False).indices(4) == [20, 21, 22, 0, 1]


@pytest.mark.parametrize("ranks", [2, 64])
def test_clips_that_vary_eightfold_are_split_evenly(ranks):
    for seed in range(50):
        costs = np.random.default_rng(seed).integers(1, 9, 8 * ranks).astype(float)
        groups = split_batch(costs.tolist(), ranks)
        assert sorted(place for group in groups for place in group) == list(range(8 * ranks))
        assert collections.Counter(map(len, groups)) == {8: ranks}
        assert max(costs[group].sum() for group in groups) <= 1.05 * costs.sum() / ranks


def test_the_other_ways_of_splitting_a_batch():
    assert split_batch([1] * 5, 2, "cyclic") == [[0, 2, 4], [1, 3]]
    assert split_batch([1] * 5, 2, "block") == [[0, 1, 2], [3, 4]]


class Moody:
    def __call__(self, order):
        if order == "raise":
            raise UserError("frame 3 is broken")
        return os._exit(1) if order == "die" else order


def large_batch(order):
    values = np.random.default_rng(order).integers(0, 255, (301, 333), np.uint8)
    return {"whole": values, "columns": values.T, "strided": values[::2], "wide": values / 2, "none": values[:0]}


def test_large_arrays_arrive_through_shared_memory_and_leave_nothing_open():
    before = len(os.listdir("/proc/self/fd"))
    steps = list(load_steps(large_batch, [[step, step + 100] for step in range(6)], 2, "fork"))
    for step, batches in enumerate(steps):
        np.testing.assert_equal(batches, [large_batch(step), large_batch(step + 100)])
    assert Path("/proc/self/maps").read_text().count("memfd:batch") == 12 and steps[0][0]["whole"].flags.writeable
    del steps, batches
    assert "memfd:batch" not in Path("/proc/self/maps").read_text()
    assert len(os.listdir("/proc/self/fd")) < before + 12


def test_the_memory_of_a_dropped_batch_is_used_again_and_that_of_a_kept_one_is_not():
    places, kept = set(), {}
    for step, (batch,) in enumerate(load_steps(large_batch, [[step] for step in range(30)], 1, "fork")):
        np.testing.assert_equal(batch, large_batch(step))
        places.add(batch["whole"].ctypes.data)
        kept.setdefault("part", batch["wide"][5:9])
    assert len(places) < 8 and (kept["part"] == large_batch(0)["wide"][5:9]).all()


@pytest.mark.parametrize(("order", "message"), [("raise", "frame 3 is broken"), ("die", "worker died")])
def test_a_workers_error_reaches_the_trainer(order, message):
    assert list(load_steps(Moody(), [[1, 2], [], [3]], 1, "fork")) == [[1, 2], [], [3]]
    with pytest.raises(UserError, match=message):
        list(load_steps(Moody(), [[1], [order]], 1, "fork"))
