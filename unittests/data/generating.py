"""Makes a dataset from a seed, reads it as a user would, and checks that nothing was misread in silence."""

import re
from typing import NamedTuple

import numpy as np

from paddle_embodied import UserError, open_dataset
from paddle_embodied.data.inspection import inspect_dataset
from paddle_embodied.data.scan import DatasetScan
from unittests.data import recordings
from unittests.data.slips import SLIPS, random_recording


class Case(NamedTuple):
    recording: recordings.Recording
    slips: list[str]
    expected_words: list[str]


def make_case(seed, first_slip=None):
    """One to three slips, of different topics."""
    rng = np.random.default_rng(seed)
    names = [first_slip or str(rng.choice(list(SLIPS)))]
    format = str(rng.choice(SLIPS[names[0]].formats))
    for _ in range(0 if first_slip else rng.integers(3)):
        topics = {SLIPS[name].topic for name in names}
        names.append(str(rng.choice([n for n, s in SLIPS.items() if format in s.formats and s.topic not in topics])))
    recording = random_recording(format, rng, any(SLIPS[name].needs_video for name in names))
    names.sort(key=lambda name: name != "ids_have_gaps")  # the others refer to episodes by id
    words = [SLIPS[name].apply(recording, recording.takes[rng.integers(len(recording.takes))], rng) for name in names]
    return Case(recording, names, [word for word in words if word])


def check_case(case, path):
    """Returns "read", "partly refused" or "refused". An assertion fails for anything else."""
    recordings.write(case.recording, path)
    may_refuse = not all(SLIPS[name].is_harmless for name in case.slips)
    excluded = []
    # A user who is refused leaves out what the message says, and tries again.
    for _ in range(3):
        try:
            scan = DatasetScan(open_dataset(path, exclude_episodes=excluded))
            scan.require_no_problems()
            break
        except UserError as error:
            assert may_refuse, f"Refused for no reason: {error}"
            assert str(path) in str(error), f"The message names no file: {error}"
            advice = re.search(r"set data\.exclude_episodes=\[([\d,]+)\]$", str(error))
            if not advice:
                return "refused"
            excluded = [int(id) for id in advice[1].split(",")]
    else:
        raise AssertionError(f"Leaving out {excluded}, as advised, did not help.")
    if not scan.dataset.cameras:  # only aborted takes are left
        assert may_refuse
        report = inspect_dataset(scan)
        assert "There is no camera" in " ".join(report["problems"] + report["warnings"])
        return "refused"
    said = " ".join(scan.warnings)
    for take in case.recording.takes:
        if take.id in scan.episode_ids:
            check_episode(case.recording, scan, take)
        elif take.id not in excluded:
            file = recordings.data_file(case.recording, path, take).name
            assert re.search(rf"Episodes [\d, ]*\b{take.id}\b|{file}", said), f"Episode {take.id} vanished: {said}"
    if not may_refuse and len(scan.episode_ids) == len(case.recording.takes):
        assert all(word in said for word in case.expected_words), f"{case.expected_words} are not in: {said}"
    return "partly refused" if excluded else "read"


def check_episode(recording, scan, take):
    """Through the scan's flat files, as training reads."""
    dataset = scan.dataset
    for kind in ("action", "state"):
        if kind == "state" and not dataset.state_keys:
            assert "data.state_keys" in " ".join(scan.warnings)
            continue
        joints = [recordings.JOINTS.index(name) for name in dataset.dimensions(kind).names]
        wanted = recordings.numbers(take.id, take.steps, kind)[:, joints]
        np.testing.assert_array_equal(scan.rows(f"{kind}s", take.id), wanted)
    texts = {scan.instructions[index] for index in scan.rows("tasks", take.id)[:, 0]}
    assert texts == {recordings.task_of(take.id)}
    assert [re.split(r"[./]", name)[-1] for name in dataset.cameras] == recording.cameras
    for number, camera in enumerate(dataset.cameras):
        frames = dataset.episode(take.id).frames(camera, range(len(take.steps)))
        assert frames.dtype == np.uint8
        shown = list(map(recordings.spelled, frames))
        assert shown == [(take.id, step, number) for step in take.steps], f"Episode {take.id} shows {shown}"
        assert np.abs(frames[:, -3].astype(int) - (220, 30, 30)).max() < 40
