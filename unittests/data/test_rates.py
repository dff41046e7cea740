"""A frame rate that no file states stays unknown, and whatever needs it asks."""

import numpy as np
import pytest

from paddle_embodied import UserError, load_config, load_policy, open_dataset, train
from paddle_embodied.cli import main
from paddle_embodied.serving.client import ActionStream
from unittests.data.recordings import record, write

FLAGS = {"train_iters": 1, "global_batch_size": 1, "visualdl": False}


@pytest.fixture
def unstated(tmp_path):
    return write(record("aloha", [20], edit_demo=[lambda demo, _: demo.file.attrs.pop("fps", None)]), tmp_path / "data")


def test_inspect_says_that_it_is_unknown(unstated, capsys):
    assert (open_dataset(unstated).fps, open_dataset(unstated, fps=50, frame_stride=2).fps) == (None, 25)
    assert main(["inspect", unstated, "--preview", unstated.parent / "look"]) == 0
    assert "an unknown rate (data.fps states it)" in capsys.readouterr().out


def test_a_policy_claims_no_rate(unstated, tmp_path, said):
    policy = load_policy(
        train(load_config("pi05_tiny", dataset_path=unstated, output_dir=tmp_path / "run", **FLAGS)).folder
    )
    assert [robot["fps"] for robot in policy.metadata["robots"].values()] == [None]
    ActionStream(policy, 50).close()
    assert "steps a second" not in said.text


def test_a_model_that_is_told_the_rate_asks_for_it(unstated, tmp_path):
    flags = FLAGS | {"dataset_path": unstated, "output_dir": tmp_path / "run"}
    with pytest.raises(UserError, match="needs the frame rate.*Set data.fps"):
        train(load_config("cosmos3_tiny", **flags))
    assert train(load_config("cosmos3_tiny", "data.fps=50", **flags)).step == 1


def test_the_rate_that_inspect_advises_is_whole(tmp_path, capsys):
    recording = record("v3", [40], fps=30)
    recording.takes[0].seconds = np.arange(40) / 24.6
    main(["inspect", write(recording, tmp_path / "data")])
    assert "data.fps=25 corrects" in "".join(capsys.readouterr())
