"""The open-loop report finds a planted fault, and none in a sound policy."""

import json

import numpy as np
import pytest

from paddle_embodied import open_dataset
from paddle_embodied.data.writer import DatasetWriter
from paddle_embodied.evaluation.open_loop import evaluate_open_loop
from paddle_embodied.evaluation.paired import NOISE, error_cells, success_cells
from paddle_embodied.evaluation.replaying import Trial
from paddle_embodied.evaluation.rollout import PolicyAdapter, Protocol
from unittests.datasets import numbered_frames, numbers_on

HORIZON, PROMPTS = 6, ("<b>up", "down")


def position(top, wrist, prompt, offsets):
    """Each camera spells the time, and each is needed for one joint. The prompt sets the third one's direction."""
    sign = 1 - 2 * PROMPTS.index(prompt)
    return np.stack([np.sin((top + offsets) / 5), np.cos((wrist - 1000 + offsets) / 7), sign + 0 * offsets], axis=1)


class Scripted:
    checkpoint = "scripted"

    def __init__(self, fault):
        robot = {"cameras": ["top", "wrist"], "state_dim": 3, "action_dim": 3}
        self.fault, self.metadata = fault, {"robots": {"arm": robot}, "weights": fault}

    def reset(self, seed):
        self.rng = np.random.default_rng(seed)

    def infer(self, seen):
        top, wrist = (numbers_on(seen["images"][camera])[0] for camera in ("top", "wrist"))
        wrist, prompt = (
            top + 1000 if self.fault == "blind" else wrist,
            PROMPTS[0] if self.fault == "deaf" else seen["prompt"],
        )
        actions = position(top, wrist, prompt, np.arange(HORIZON) + (self.fault != "late"))
        if self.fault == "one joint lags":
            actions[:, 0] = position(top, wrist, prompt, np.arange(HORIZON) - 1)[:, 0]
        if self.fault == "copies":
            actions = 0.9 * seen["state"] + 0.1 * actions
        return {"actions": actions + self.rng.normal(0, 0.03, actions.shape)}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("waves") / "data"
    with DatasetWriter(path, 10, "arm") as writer:
        for first, prompt in zip((0, 100), PROMPTS, strict=True):
            path_taken = position(first, first + 1000, prompt, np.arange(41))
            videos = {"top": numbered_frames(first, 40), "wrist": numbered_frames(first + 1000, 40)}
            writer.add_episode(prompt, {"observation.state": path_taken[:-1], "action": path_taken[1:]}, videos)
    return open_dataset(path)


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("none", None),
        ("one joint lags", None),
        ("blind", "The policy ignores the camera wrist."),
        ("deaf", "The policy ignores the prompt."),
        ("copies", "The policy copies its state"),
        ("late", "The policy's actions come 1 step late."),
    ],
)
def test_the_report_names_the_fault(fault, finding, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("paddle_embodied.evaluation.open_loop.MAX_PLOTTED_EPISODES", 0)
    trial = Trial(PolicyAdapter(Scripted(fault), Protocol("open-loop")), dataset, [0, 1], "waves", "episodes")
    _, *findings = evaluate_open_loop([trial], tmp_path)
    assert [text[: len(finding or "")] for text in findings] == [finding] * bool(finding)
    assert json.loads((tmp_path / "open_loop.json").read_text())["datasets"]["waves"]["findings"] == findings
    assert (
        len(list(tmp_path.glob("worst_moments/*.jpg"))) == 4 * 2 and "<b>" not in (tmp_path / "report.html").read_text()
    )


def test_a_difference_is_judged_on_paired_episodes():
    first = [False] * 20 + [True] * 20
    for wins, verdict in ((5, NOISE), (6, "better")):  # by chance, 2 / 2**5 and 2 / 2**6
        assert success_cells([True] * wins + first[wins:], first)["against the first"].endswith(verdict)
    assert error_cells([1.1, 5.12, 9.11], [1, 5, 9])["against the first"] == "+0.11 (+0.0852 to +0.135): worse"
    assert error_cells([1.1, 4.8, 9.2], [1, 5, 9])["against the first"].endswith(NOISE)
    assert error_cells([9], [1])["against the first"].endswith(NOISE)
