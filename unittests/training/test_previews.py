import av
import numpy as np
import pytest
from visualdl import LogReader

from paddle_embodied.core.errors import UserError
from paddle_embodied.training.previews import side_by_side
from unittests.named_values import pixels
from unittests.training.runs import curves, launch_runs, run

SMALL = ["model.image_size=[32,32]", "model.video_steps=2", "model.action_steps=1"]


def settings(folder, **flags):
    common = {"dataset_format": "dummy", "train_iters": 3, "global_batch_size": 2, "save_interval": 0}
    return "lingbot_va_tiny", SMALL, common | {"output_dir": folder, "preview_interval": 2} | flags


def frames_of(path):
    with av.open(str(path)) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]).astype(np.float32)


@pytest.fixture(scope="module")
def previewed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("previews") / "run"
    run(*settings(folder))
    return folder


def test_videos_come_at_each_interval_and_at_the_end(previewed):
    names = sorted(path.name for path in (previewed / "previews").iterdir())
    assert names == [f"step_{step}_{index}.mp4" for step in (2, 3) for index in (0, 1)]
    video = frames_of(previewed / "previews" / "step_3_0.mp4")
    assert video.shape == (17, 2 * 32, 2 * 32, 3)  # the longest clip; a row for each camera


def test_visualdl_gets_every_preview(previewed):
    [log] = (previewed / "visualdl" / "previews").iterdir()
    assert [record.id for record in LogReader(file_path=str(log)).get_data("image", "real_above_predicted/1")] == [2, 3]


def test_previews_do_not_change_the_run(previewed, tmp_path):
    run(*settings(tmp_path / "run", preview_interval=0))
    assert curves(tmp_path / "run") == curves(previewed)
    assert not (tmp_path / "run" / "previews").exists()


def test_a_sharded_policy_gives_the_same_video(previewed, tmp_path):
    launch_runs(2, tmp_path / "launch", [settings(tmp_path / "run", sharding_stage=3, visualdl=False)])
    np.testing.assert_allclose(curves(tmp_path / "run"), curves(previewed), rtol=1e-4)
    found, wanted, earlier = (
        np.concatenate([frames_of(folder / f"previews/step_{step}_{index}.mp4") for index in (0, 1)])
        for folder, step in ((tmp_path / "run", 3), (previewed, 3), (previewed, 2))
    )
    # Where one pixel is rounded the other way, the codec changes some whole frames.
    same, other = (np.quantile(np.abs(wanted - video).mean((1, 2, 3)), 0.25) for video in (found, earlier))
    assert same < 0.5 < other


def test_a_policy_without_video_is_refused(tmp_path):
    with pytest.raises(UserError, match="predicts no video"):
        run("pi05_tiny", [], settings(tmp_path / "run")[2])


def test_the_real_clip_is_on_the_left():
    head, wrist = pixels("head", 9, 4, 6, 3), pixels("wrist", 9, 2, 3, 3)
    video = side_by_side([head, wrist / 127.5 - 1, head], [np.ones((5, 4, 6, 3)), np.zeros((5, 2, 3, 3))])
    assert video.shape == (5, 6, 12, 3)
    assert np.array_equal(video[:, :4, :6], head[:5]) and np.array_equal(video[:, 4:, :3], wrist[:5])
    assert (video[:, :4, 6:] == 255).all() and (video[:, 4:, 6:9] == 128).all()
