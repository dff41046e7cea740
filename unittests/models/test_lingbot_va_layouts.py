"""LingBot-VA's folders. tools/references/lingbot_va_folder.py had the upstreams write them, and recorded actions."""

import json
import shutil

import numpy as np
import pytest

from paddle_embodied import load_policy
from paddle_embodied.api import export
from paddle_embodied.api.policies import open_stored
from paddle_embodied.core.errors import UserError
from unittests.models import wan_folder_cases as cases
from unittests.models.wan_runs import (  # noqa: F401  (a fixture)
    assert_same_form,
    continued,
    encoders_hub,
    local_encoders,
    trained,
    write_dataset,
)
from unittests.named_values import normal
from unittests.parity import assert_close
from unittests.published_folders import edited_copy, step_named
from unittests.reference_scripts import needs_reference, run_reference

pytestmark = pytest.mark.usefixtures("encoders_hub")

FOLDERS = cases.PUBLISHED / "lingbot_va"
LEROBOT = FOLDERS / "lerobot"
CAMERAS = ["observation.images.scene", "observation.images.hand"]
CHANNELS = [0, 1, 2, 3, 4, 5, 28]
SHORT_CLIPS = "model.clip_frames=[2,2]"
FOR_LEROBOT = [  # what lingbot_va_tiny needs: the published 48 latent channels, and a tokenizer of T5's kind
    *("model.vae.channels=48", "model.dit.in_channels=48", "model.dit.out_channels=48"),
    f"model.tokenizer={cases.ENCODERS / 'tokenizer'}",
]


def closed_loop(policy, cameras=CAMERAS, chunks=3, change=lambda frames: frames):
    """The actions of the first chunks, from the frames and the noise that the script gives LeRobot."""
    family, config = policy.family, policy.family.config
    (robot,) = family.robots.values()
    steps = config.chunk_frames * config.actions_per_frame
    episode = cases.observation(cameras, robot.state_dim, "episode", 3 * steps - config.actions_per_frame)
    height, width, _ = family.resize(robot, cameras[0])
    size = (height, width * len(robot.cameras)) if config.camera_layout == "row" else (height * 3 // 2, width)
    actions, start, end = [], 0, 1
    for chunk in range(chunks):
        seen = episode | {"images": {name: change(frames[start:end]) for name, frames in episode["images"].items()}}
        noise = normal(f"noise {chunk}", steps, family.width("action"))
        video_noise = normal(f"video noise {chunk}", 48, config.chunk_frames, size[0] // 16, size[1] // 16)
        actions.append(policy.infer(seen, noise, video_noise)["actions"])
        start, end = end, end + len(actions[-1])
    return np.concatenate(actions)


def assert_acts_as_recorded(policy, name="lerobot", **options):
    actions = closed_loop(policy, **{"chunks": 1} | options)
    assert_close(actions, np.load(FOLDERS / "lerobot_actions.npz")[name][: len(actions)], 0, 1e-4)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("lingbot") / "data", CAMERAS, still=0.25)


@pytest.fixture(scope="module")
def robotwin(tmp_path_factory):
    folder = shutil.copytree(FOLDERS / "lerobot_robotwin", tmp_path_factory.mktemp("lingbot") / "robotwin")
    shutil.copy(LEROBOT / "model.safetensors", folder)
    return folder


@pytest.fixture(scope="module")
def authors(tmp_path_factory):
    folder = shutil.copytree(cases.ENCODERS, tmp_path_factory.mktemp("lingbot") / "authors")
    return shutil.copytree(FOLDERS / "authors", folder, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def our_run(tmp_path_factory, dataset):
    settings = [*FOR_LEROBOT, f"data.cameras=[{','.join(CAMERAS)}]", "model.image_size=[32,64]", SHORT_CLIPS]
    return trained(tmp_path_factory.mktemp("lingbot") / "run", dataset, "lingbot_va_tiny", *settings, train_iters=2)


def test_lerobots_folders_give_their_actions_for_three_chunks(robotwin):
    assert_acts_as_recorded(load_policy(LEROBOT), chunks=3)
    cameras = [f"observation.images.{name}_camera" for name in ("head", "right", "left")]
    assert_acts_as_recorded(load_policy(robotwin), "lerobot_robotwin", cameras=cameras, chunks=3)


def test_robotwins_offsets_are_added_once_by_evaluation_or_by_the_policy(robotwin):
    def from_start(folder, *settings):
        (robot,) = open_stored(folder, settings)[1].robots.values()
        return robot.conventions.poses_from_start

    assert from_start(robotwin)
    assert not from_start(robotwin, "model.relative_poses=[0,8]", "robot.state_dim=16")
    assert not from_start(LEROBOT)


def test_another_scaling_of_the_action_is_honoured(tmp_path):
    def edit(pipeline):
        step_named(pipeline, "unnormalizer_processor")["config"]["norm_map"]["ACTION"] = "IDENTITY"

    scaled = closed_loop(load_policy(edited_copy(LEROBOT, tmp_path / "a", "policy_postprocessor.json", edit)), chunks=1)
    low, high = np.quantile(cases.recorded("action", 7), [0.01, 0.99], axis=0)
    assert_close(low + (scaled + 1) / 2 * (high - low), np.load(FOLDERS / "lerobot_actions.npz")["lerobot"][:12])


def authors_settings(statistics):
    settings = [f"action_channels={CHANNELS}", "image_size=[32,64]", "camera_layout=row", "mirror_images=true"]
    settings += ["actions_per_frame=4", "chunk_frames=4", "window=30", "action_shift=0.05"]
    settings += ["video_steps=3", "action_steps=4"]
    robot = [f"robot.cameras=[{','.join(CAMERAS)}]", f"robot.statistics={statistics}"]
    return [*(f"model.{setting}" for setting in settings), *robot]


@pytest.mark.parametrize("by_channel", [True, False])
def test_the_authors_folder_acts_as_lerobots_copy_of_it(tmp_path, authors, encoders_hub, by_channel):  # noqa: F811
    quantiles = np.zeros((2, 30))
    quantiles[:, CHANNELS] = np.quantile(cases.recorded("action", 7), [0.01, 0.99], axis=0)
    figures = dict(zip(("q01", "q99"), (quantiles if by_channel else quantiles[:, CHANNELS]).tolist(), strict=True))
    (tmp_path / "quantiles.json").write_text(json.dumps(figures if by_channel else {"action": figures}))
    assert_acts_as_recorded(load_policy(authors, settings=authors_settings(tmp_path / "quantiles.json")))
    assert not encoders_hub.downloaded


def test_what_the_authors_folder_leaves_unsaid_is_asked_for_before_the_weights(tmp_path, authors, encoders_hub):  # noqa: F811
    encoders_hub.add("robbyant/lingbot-va-posttrain", authors)
    with pytest.raises(
        UserError, match=r"(?s)model.action_channels=.*mirror_images=.*robot.cameras=.*robot.statistics="
    ):
        load_policy("robbyant/lingbot-va-posttrain")
    assert set(encoders_hub.downloaded) == {"transformer/config.json", "vae/config.json", "text_encoder/config.json"}
    (tmp_path / "short.json").write_text(json.dumps({"q01": [0] * 7, "q99": [1] * 7}))
    with pytest.raises(UserError, match="short.json must give .* 30 numbers each"):
        load_policy(authors, settings=authors_settings(tmp_path / "short.json"))


@pytest.mark.parametrize("alone", [False, True])
def test_training_from_the_authors_folder_asks_for_nothing(tmp_path, dataset, authors, alone):
    start, settings = (FOLDERS / "authors" / "transformer", local_encoders()) if alone else (authors, [])
    stored = open_stored(continued(tmp_path / "run", dataset, "lingbot_va_tiny", start, SHORT_CLIPS, *settings))
    assert (stored[1].config.dit.width, stored[1].config.text.width, stored[1].width("action")) == (24, 16, 30)


def test_a_fine_tune_starts_as_lerobots_folder_acts(tmp_path, dataset):
    run = continued(tmp_path / "run", dataset, "lingbot_va", LEROBOT, SHORT_CLIPS)
    assert_acts_as_recorded(load_policy(run))
    assert_acts_as_recorded(load_policy(export(run, tmp_path / "out", "lerobot")))


def test_frames_that_the_data_mirrors_are_not_mirrored_back(tmp_path, dataset):
    policy = load_policy(
        continued(tmp_path / "run", dataset, "lingbot_va", LEROBOT, SHORT_CLIPS, "data.flip=horizontal")
    )
    assert policy.metadata["robots"]["arm"]["conventions"]["flip"] == "horizontal"
    assert_acts_as_recorded(policy, change=lambda frames: frames[:, :, ::-1])


def test_a_fine_tune_keeps_a_dropped_cameras_place(tmp_path, dataset):
    run = continued(tmp_path / "run", dataset, "lingbot_va", LEROBOT, SHORT_CLIPS, f"data.cameras=[{CAMERAS[1]}]")
    seen = cases.observation(CAMERAS, 8)
    seen["images"][CAMERAS[0]] = None
    assert_close(load_policy(run).infer(seen)["actions"], load_policy(LEROBOT).infer(seen)["actions"])
    with pytest.raises(UserError, match="dropped camera"):
        export(run, tmp_path / "out", "lerobot")


def test_another_robot_leaves_the_folders_channels_and_tiling_behind(tmp_path, dataset, robotwin):
    stored = open_stored(continued(tmp_path / "run", dataset, "lingbot_va", robotwin, SHORT_CLIPS))
    config = stored[1].config
    assert not stored[1].robots["arm"].conventions.poses_from_start
    assert (config.action_channels, config.camera_layout, config.actions_per_frame) == (None, "row", 8)


def test_lerobots_folder_is_written_as_it_was_read(tmp_path):
    out = export(LEROBOT, tmp_path / "out", "lerobot")
    assert_same_form(out, LEROBOT)
    assert not any(path.is_dir() for path in out.iterdir())  # the frozen parts are named, not copied


def test_our_export_carries_its_encoders_and_reads_back_after_a_move(tmp_path, our_run):
    moved = export(our_run, tmp_path / "out", "lerobot").rename(tmp_path / "moved")
    assert_close(closed_loop(load_policy(moved), chunks=1), closed_loop(load_policy(our_run), chunks=1))


@needs_reference
def test_lerobot_loads_our_exports(tmp_path, our_run):
    cameras = [*CAMERAS, "observation.images.other_hand"]
    changes = ["camera_layout=wrists_above", "mirror_images=true", "chunk_frames=2", "actions_per_frame=8"]
    changes += ["video_steps_run=2", "action_guidance=2", "window=4", f"action_channels={CHANNELS}"]
    settings = [*FOR_LEROBOT, *(f"model.{change}" for change in changes), f"data.cameras=[{','.join(cameras)}]"]
    data = write_dataset(tmp_path / "data", cameras)
    other = trained(tmp_path / "run", data, "lingbot_va_tiny", *settings, train_iters=2)
    ours = {}
    for name, run, seen in [("row", our_run, CAMERAS), ("wrists_above", other, cameras)]:
        export(run, tmp_path / name, "lerobot")
        ours[name] = {"cameras": seen, "actions": closed_loop(load_policy(run), seen).tolist()}
    (tmp_path / "actions.json").write_text(json.dumps(ours))
    run_reference("lingbot_va_folder.py", "--check", tmp_path)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.relative_poses=[0]", "model.relative_poses"),
        ("model.vae.version=2.1", "model.vae other than"),
        ("model.tokenizer=builtin", "T5's kind"),
    ],
)
def test_what_lerobot_cannot_express_is_refused(tmp_path, our_run, setting, message):
    with pytest.raises(UserError, match=message):
        export(our_run, tmp_path / "out", "lerobot", settings=[setting])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("patch_size", [1, 4, 4]),
        ("cross_attn_norm", False),
        ("camera_layout", "grid"),
        ("video_exec_step", 0),
        ("x", 1),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(UserError, match=rf"`{key}`|: {key}\."):
        open_stored(edited_copy(LEROBOT, tmp_path / "copy", "config.json", lambda config: config.update({key: value})))
