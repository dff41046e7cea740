"""Which frame reaches which camera, and in what proportions."""

import numpy as np
import pytest

from paddle_embodied import load_policy
from paddle_embodied.serving.keys import load_key_map, pair_cameras
from unittests.named_values import pixels


def test_cameras_that_share_a_last_name_get_different_views():
    cameras = ["obs/left/rgb", "obs/right/rgb"]
    assert pair_cameras(cameras, cameras[::-1], "") == {camera: camera for camera in cameras}
    assert list(pair_cameras(cameras, ["a/rgb", "b/rgb"], "").values()) == ["a/rgb", "b/rgb"]
    assert list(pair_cameras(["x.top", "x.wrist"], ["y/wrist", "y/top"], "").values()) == ["y/top", "y/wrist"]


def test_openpis_black_bars_are_cut_off_and_stretching_is_warned_of(tiny_run, caplog):
    tools, policy = pytest.importorskip("openpi_client.image_tools"), load_policy(tiny_run)

    def actions(frame):
        policy.reset()
        images = dict.fromkeys(policy.family.robots["dummy"].cameras, frame)
        return policy.infer({"images": images, "state": np.zeros(8), "prompt": "open"})["actions"]

    frame = pixels("frame", 64, 64, 3)
    for size in ((64, 101), (90, 64)):
        np.testing.assert_array_equal(actions(tools.resize_with_pad(frame, *size)), actions(frame))
    assert not caplog.messages
    actions(pixels("wide", 64, 101, 3))
    assert "trained at 64x64" in caplog.text


@pytest.mark.parametrize(
    ("preset", "cameras", "views"),
    [
        ("aloha", "head_camera left_camera right_camera", "cam_high cam_left_wrist cam_right_wrist"),
        ("aloha", "hand_left hand_right top_head", "cam_left_wrist cam_right_wrist cam_high"),
        ("aloha", "a b c", "cam_high cam_left_wrist cam_right_wrist"),
        ("aloha", "high leftWrist low rightWrist", "cam_high cam_left_wrist cam_low cam_right_wrist"),
        ("libero", "gripper static", "wrist_image image"),
        ("droid", "front left", "exterior_image_1_left wrist_image_left"),
    ],
)
def test_cameras_pair_by_where_their_names_say_they_are(preset, cameras, views):
    keys = load_key_map(preset, cameras.split()).images.values()
    assert [key.removeprefix("images.").removeprefix("observation/") for key in keys] == views.split()


def test_a_key_file_may_say_that_a_camera_is_absent(tmp_path):
    (tmp_path / "keys.yaml").write_text("images: {top: picture, wrist: null}")
    keys = load_key_map(str(tmp_path / "keys.yaml"), ["top", "wrist"])
    assert keys({"picture": "frame", "state": [0]})["images"] == {"top": "frame", "wrist": None}
