"""`ActionStream(record=...)`."""

import errno
import json
import os
import signal
import sys
import threading
from unittest.mock import patch

import numpy as np
import pytest

from paddle_embodied import UserError, open_dataset
from paddle_embodied.data.lerobot import output
from paddle_embodied.data.takes import Take
from paddle_embodied.serving import recorder
from paddle_embodied.serving.client import ActionStream
from unittests.datasets import numbered_frames, numbers_on, write_v3
from unittests.launching import finish, start
from unittests.reference_scripts import needs_reference, run_reference

CAMERA = "observation.images.front"


class Onwards:
    """Its chunk for the state x is x + 1, x + 2 and so on."""

    def __init__(self, history=None):
        robot = {"state_names": ["x", "y"], "action_names": ["x", "y"], "history": history}
        self.metadata, self.calls = {"robots": {"arm": robot}, "default_prompt": "go on"}, []

    def infer(self, message):
        self.calls.append(message)
        return {"actions": np.atleast_2d(message["state"])[-1] + 1.0 + np.arange(200)[:, None]}

    def reset(self, seed):
        pass


def streaming(folder, policy=None):
    return ActionStream(policy or Onwards(), 30, record=folder, pace=False, max_lag=600)


def drive(stream, steps, taken_over=()):
    """The camera reuses one array. A person moves the robot by 2 at a step."""
    frame, position = np.zeros((32, 48, 3), np.uint8), 0
    for step in range(steps):
        frame[:] = numbered_frames(position, 1)[0]
        seen = {"images": {CAMERA: frame, "absent": None}, "state": [position, position]}
        position = int((stream.take_over(seen, [position + 2] * 2) if step in taken_over else stream.step(seen))[0])
    return position


def column(dataset, episode, name):
    return dataset.reader.read(episode, [name])[0][:, 0]


def test_episodes_are_kept_as_played_and_a_later_program_adds_to_them(tmp_path):
    with streaming(tmp_path) as stream:
        assert drive(stream, 8, taken_over=(3, 4)) == 10
        stream.reset(success=True)
        stream.reset()
        drive(stream, 3)
    with streaming(str(tmp_path)) as stream:
        drive(stream, 5)
        stream.close(success=False)
    dataset = open_dataset(tmp_path)
    episode = dataset.episode(0)
    assert dataset.lengths == {0: 8, 1: 3, 2: 5} and not dataset.warnings
    assert (dataset.embodiment, dataset.fps, dataset.joint_names("action")) == ("arm", 30, ("x", "y"))
    assert episode.actions[:, 0].tolist() == [1, 2, 3, 5, 7, 8, 9, 10] and episode.instruction == "go on"
    assert numbers_on(episode.frames(CAMERA, range(8))) == episode.states[:, 0].tolist() == [0, 1, 2, 3, 5, 7, 8, 9]
    assert np.flatnonzero(column(dataset, 0, "intervention")).tolist() == [3, 4]
    assert np.flatnonzero(column(dataset, 0, "inference_seconds")).tolist() == [0, 5]
    assert np.all(np.diff(column(dataset, 0, "seconds")) > 0)
    np.testing.assert_array_equal([column(dataset, id, "success")[0] for id in range(3)], [1, np.nan, 0])
    assert json.loads((tmp_path / "meta/stats.json").read_text())["action"]["count"] == [16]


def test_the_history_goes_on_through_a_takeover():
    policy = Onwards({"frames": [-2, 0], "states": [-2, 0]})
    with streaming(None, policy) as stream:
        drive(stream, 5, taken_over=(0, 2, 3))
    assert [(call["step"], call["state"][:, 0].tolist()) for call in policy.calls] == [(1, [0, 2]), (4, [3, 7])]


def test_no_tick_waits_for_the_encoder_and_a_backlog_costs_only_its_episode(tmp_path, monkeypatch):
    may_encode, add = threading.Event(), Take.add
    monkeypatch.setattr(Take, "add", lambda take, tick: may_encode.wait(60) and add(take, tick))
    monkeypatch.setattr(recorder, "MOST_WAITING_BYTES", 10 * 32 * 48 * 3)
    with streaming(tmp_path) as stream:
        drive(stream, 4)
        stream.reset()
        assert drive(stream, 20) == 20 and not (tmp_path / "meta").exists()
        may_encode.set()
    assert stream.lost_episodes == 1 and open_dataset(tmp_path).lengths == {0: 4}


@pytest.mark.parametrize("place", [(Take, "add"), (output, "write_json"), (output, "_write_table")])
def test_a_full_disk_stops_nothing_and_spoils_nothing(place, tmp_path, caplog):
    with streaming(tmp_path) as stream:
        drive(stream, 4)
    stream, has_failed = streaming(tmp_path), threading.Event()

    def fail(*_):
        has_failed.set()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with patch.object(*place, fail):
        assert drive(stream, 5) == 5
        stream.reset()
        assert has_failed.wait(60)
    drive(stream, 6)
    stream.close()
    assert stream.lost_episodes == 1 and "No space left" in caplog.text
    dataset = open_dataset(tmp_path)
    assert dataset.lengths == {0: 4, 1: 6} and numbers_on(dataset.episode(1).frames(CAMERA, [5])) == [5]


def test_a_kill_loses_only_the_episode_in_hand(tmp_path):
    code = f"""
import os, time
from unittests.serving.test_recording import drive, streaming
stream = streaming({str(tmp_path)!r})
drive(stream, 4)
stream.reset()
drive(stream, 50)
while not stream._recorder.recording.episodes:
    time.sleep(0.01)
os.kill(os.getpid(), 9)
"""
    assert finish(start([sys.executable, "-c", code]), 120)[0] == -signal.SIGKILL
    assert open_dataset(tmp_path).lengths == {0: 4}
    with streaming(tmp_path) as stream:
        drive(stream, 2)
    assert open_dataset(tmp_path).lengths == {0: 4, 1: 2}


def test_what_cannot_be_recorded_is_refused_before_the_first_action(tmp_path):
    with pytest.raises(UserError, match="is no recording"):
        streaming(write_v3(tmp_path / "theirs"))
    with streaming(tmp_path / "ours") as stream:
        with pytest.raises(UserError, match="Another program"):
            streaming(tmp_path / "ours")
        with pytest.raises(UserError, match="uint8 RGB"):
            stream.step({"images": {CAMERA: b"jpeg"}, "state": [0, 0]})
        drive(stream, 2)
    with pytest.raises(UserError, match="at 30 steps a second"):
        ActionStream(Onwards(), 10, record=tmp_path / "ours")
    with streaming(tmp_path / "ours") as stream, pytest.raises(UserError, match="recorded with the cameras"):
        stream.step({"images": {CAMERA: np.zeros((16, 16, 3), np.uint8)}, "state": [0, 0]})


@needs_reference
def test_lerobot_trains_on_a_recording(tmp_path):
    with streaming(tmp_path) as stream:
        for steps in (8, 5, 7):
            drive(stream, steps, taken_over=(2,))
            stream.reset()
    run_reference("lerobot_training.py", tmp_path)
