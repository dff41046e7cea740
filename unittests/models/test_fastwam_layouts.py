"""FastWAM's folders. tools/references/fastwam_folder.py had the upstreams write them, and recorded their actions."""

import json
import shutil

import numpy as np
import pytest

from paddle_embodied import load_policy
from paddle_embodied.api import export
from paddle_embodied.api.policies import open_stored
from paddle_embodied.core.errors import UserError
from paddle_embodied.robots.conventions import Conventions
from unittests.models import wan_folder_cases as cases
from unittests.models.wan_runs import (  # noqa: F401  (a fixture)
    assert_same_form,
    continued,
    encoders_hub,
    local_encoders,
    tensor_shapes,
    trained,
    write_dataset,
)
from unittests.named_values import normal
from unittests.parity import assert_close
from unittests.published_folders import edited_copy, step_named
from unittests.reference_scripts import needs_reference, run_reference

pytestmark = pytest.mark.usefixtures("encoders_hub")

FOLDERS = cases.PUBLISHED / "fastwam"
LEROBOT, AUTHORS = FOLDERS / "lerobot", FOLDERS / "authors"
LIBERO, ROBOTWIN = "libero_uncond_2cam224", "robotwin_joint_3cam_384"
CAMERAS = ["observation.images.wrist", "observation.images.front"]
TINY_HEADS = "model.video.head_size=12"
PLAIN_PROMPT = "push the red block"
# What fastwam_tiny needs in order to use the stored encoders, whose VAE has the published 48 channels.
FOR_LEROBOT = [
    *("model.vae.channels=48", "model.video.in_channels=48", "model.video.out_channels=48"),
    *("model.text={width: 16, head_size: 8, mlp: 24, vocab_size: 128}", "model.video.text_width=16"),
    *local_encoders(),
]


def robot_of(policy):
    (robot,) = policy.family.robots.values()
    return robot


def act(policy, cameras=CAMERAS, prompt=cases.PROMPT, absent=(), **noise):
    robot, horizon = robot_of(policy), policy.family.config.action_horizon
    seen = cases.observation(cameras, robot.state_dim)
    seen["images"] |= dict.fromkeys(absent)
    return policy.infer(seen | {"prompt": prompt}, normal("noise", horizon, robot.action_dim), **noise)["actions"]


def recorded(name):
    return {**np.load(FOLDERS / "lerobot_actions.npz"), **np.load(FOLDERS / "authors_actions.npz")}[name]


@pytest.fixture(scope="module")
def relative(tmp_path_factory):
    folder = shutil.copytree(FOLDERS / "lerobot_relative", tmp_path_factory.mktemp("fastwam") / "relative")
    shutil.copy(LEROBOT / "model.safetensors", folder)
    return folder


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("fastwam") / "data", CAMERAS)


@pytest.fixture(scope="module")
def our_run(tmp_path_factory, dataset):
    """Its cameras are not in sorted order."""
    settings = [*FOR_LEROBOT, f"data.cameras=[{','.join(CAMERAS)}]", "data.conventions.replan_steps=3"]
    return trained(tmp_path_factory.mktemp("fastwam") / "run", dataset, "fastwam_tiny", *settings, train_iters=2)


def test_lerobots_folder_gives_its_actions_and_says_how_to_evaluate_it():
    policy = load_policy(LEROBOT)
    assert_close(act(policy), recorded("lerobot"), 0, 1e-4)
    assert list(robot_of(policy).cameras) == sorted(CAMERAS)
    assert robot_of(policy).conventions == Conventions(gripper="native", replan_steps=5)


def test_relative_actions_and_another_prompt_with_local_encoders(relative, encoders_hub):  # noqa: F811
    assert_close(act(load_policy(relative, settings=local_encoders())), recorded("lerobot_relative"), 0, 1e-4)
    assert not encoders_hub.downloaded


@pytest.mark.parametrize(
    ("name", "conventions", "noise"),
    [
        (LIBERO, Conventions(gripper="openness", replan_steps=10), {}),
        (ROBOTWIN, Conventions(replan_steps=24), {"video_noise": normal("video noise", 48, 3, 24, 20)[:, 1:]}),
    ],
)
def test_the_authors_files_give_their_actions(encoders_hub, name, conventions, noise):  # noqa: F811
    encoders_hub.add("yuanty/fastwam", AUTHORS)
    policy = load_policy(f"yuanty/fastwam/{name}.pt", settings=[TINY_HEADS, *local_encoders()])
    assert_close(act(policy, list(robot_of(policy).cameras), **noise), recorded(name), 0, 1e-4)
    assert robot_of(policy).conventions == conventions
    assert sorted(encoders_hub.downloaded) == [f"{name}.pt", f"{name}_dataset_stats.json"]


def test_what_the_authors_files_leave_unsaid_is_asked_for_before_the_weights(encoders_hub, tmp_path):  # noqa: F811
    with pytest.raises(UserError, match=f"Name one of the policies.*{LIBERO}.pt"):
        load_policy(AUTHORS)
    with pytest.raises(UserError, match="model.video.head_size"):
        load_policy(AUTHORS / f"{LIBERO}.pt")
    shutil.copy(AUTHORS / f"{LIBERO}.pt", tmp_path)
    with pytest.raises(UserError, match="robot.statistics="):
        load_policy(tmp_path)
    (tmp_path / f"{LIBERO}.pt").rename(tmp_path / "step_2000.pt")
    shutil.copy(AUTHORS / f"{LIBERO}_dataset_stats.json", tmp_path / "dataset_stats.json")
    encoders_hub.add("someone/own", tmp_path)
    with pytest.raises(UserError, match=r"(?s)variant=.*scaling=.*view_size=.*mosaic=.*robot.cameras="):
        load_policy("someone/own")
    assert encoders_hub.downloaded == ["dataset_stats.json"]
    said = ["model.variant=uncond", "model.scaling=min_max", "model.view_size=[224,224]", "model.mosaic=row"]
    policy = load_policy("someone/own", settings=[*said, "robot.cameras=[a,b]", TINY_HEADS, *local_encoders()])
    assert_close(act(policy, ["a", "b"]), recorded(LIBERO), 0, 1e-4)


def test_damaged_statistics_of_the_authors_are_refused(tmp_path):
    file = f"{LIBERO}_dataset_stats.json"
    folder = edited_copy(AUTHORS, tmp_path / "a", file, lambda values: values["action"]["default"].pop("global_max"))
    with pytest.raises(UserError, match=f"`action` in .*{file} must give"):
        load_policy(folder / f"{LIBERO}.pt")


def test_a_fine_tune_starts_as_lerobots_folder_acts(tmp_path, relative):
    run = continued(tmp_path / "run", write_dataset(tmp_path / "data", CAMERAS, still=0.5), "fastwam_tiny", relative)
    assert_close(act(load_policy(run)), recorded("lerobot_relative"), 0, 1e-4)


def test_a_fine_tune_serves_the_datas_gripper_and_keeps_a_dropped_cameras_place(tmp_path, dataset):
    policy = load_policy(continued(tmp_path / "run", dataset, "fastwam", LEROBOT, f"data.cameras=[{CAMERAS[0]}]"))
    before = load_policy(LEROBOT, settings=["model.toggle_action_dims=[]"])
    assert_close(act(policy, absent=CAMERAS[1:]), act(before, absent=CAMERAS[1:]))
    assert robot_of(policy).conventions == Conventions(gripper="openness", replan_steps=5)
    with pytest.raises(UserError, match="dropped camera"):
        export(tmp_path / "run", tmp_path / "out", "lerobot")


def test_a_fine_tune_starts_as_the_authors_file_acts(tmp_path):
    cameras = ["observation.images.image", "observation.images.wrist_image"]
    data, start = write_dataset(tmp_path / "data", cameras), AUTHORS / f"{LIBERO}.pt"
    run = continued(tmp_path / "run", data, "fastwam_libero_authors", start, TINY_HEADS, *local_encoders())
    assert_close(act(load_policy(run), cameras), recorded(LIBERO), 0, 1e-4)


def test_a_base_without_statistics_trains_another_robot(tmp_path, relative):
    base = edited_copy(relative, tmp_path / "base", "config.json", lambda _: None)
    for name, step in (("preprocessor", "normalizer_processor"), ("postprocessor", "unnormalizer_processor")):
        pipeline = json.loads((base / f"policy_{name}.json").read_text())
        del step_named(pipeline, step)["state_file"]
        (base / f"policy_{name}.json").write_text(json.dumps(pipeline))
    with pytest.raises(UserError, match="robot.statistics="):
        load_policy(base)
    data = write_dataset(tmp_path / "data", ["observation.images.top"], 4, 5)
    config = open_stored(continued(tmp_path / "run", data, "fastwam_tiny", base))[1].config
    assert (config.relative_action_dims, config.view_size, config.video.width) == ((), (64, 64), 24)


def test_lerobots_folder_is_written_as_it_was_read(tmp_path):
    out = export(LEROBOT, tmp_path / "out", "lerobot")
    assert_same_form(out, LEROBOT)
    assert not any(path.is_dir() for path in out.iterdir())  # the frozen parts are named, not copied
    assert_close(act(load_policy(out)), recorded("lerobot"), 0, 1e-4)


def test_our_export_keeps_the_order_of_cameras_and_reads_back_after_a_move(tmp_path, our_run):
    moved = export(our_run, tmp_path / "out", "lerobot").rename(tmp_path / "moved")
    policy = load_policy(moved)
    assert_close(act(policy, prompt=PLAIN_PROMPT), act(load_policy(our_run), prompt=PLAIN_PROMPT))
    assert robot_of(policy).conventions == Conventions(gripper="openness", replan_steps=3)
    for part in ("vae", "text_encoder"):
        assert tensor_shapes(moved / part) == tensor_shapes(cases.ENCODERS / part)


@needs_reference
def test_lerobot_loads_our_exports(tmp_path, our_run, dataset):
    changes = ["model.relative_action_dims=[0,3]", "model.scaling=q99", "model.scaled_limit=null"]
    changes += ["model.clean_prompt=false", "model.action_inference_shift=2", "model.view_size=[32,48]"]
    other = trained(tmp_path / "run", dataset, "fastwam_tiny", *FOR_LEROBOT, *changes, train_iters=2)
    ours = {}
    for name, run, settings, prompt in [
        ("plain", our_run, [], PLAIN_PROMPT),
        ("relative", other, ["model.toggle_action_dims=[6]"], cases.PROMPT),
    ]:
        export(run, tmp_path / name, "lerobot", settings=settings)
        actions = act(load_policy(run, settings=settings), prompt=prompt)
        ours[name] = {"cameras": CAMERAS, "prompt": prompt, "actions": actions.tolist()}
    (tmp_path / "actions.json").write_text(json.dumps(ours))
    run_reference("fastwam_folder.py", "--check", tmp_path)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.variant=joint", "model.variant=joint"),
        ("model.action_horizon=6", "model.action_horizon"),
        ("model.vae_weights=null", "model.vae_weights"),
        ("model.tokenizer=builtin", "tokenizer"),
        ("model.scaling=mean_std model.scaled_limit=3", "model.scaled_limit"),
    ],
)
def test_what_lerobot_cannot_express_is_refused(tmp_path, our_run, setting, message):
    with pytest.raises(UserError, match=message):
        export(our_run, tmp_path / "out", "lerobot", settings=setting.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        (None, "lite_kv_fusion", True),
        (None, "tiled", True),
        (None, "new_idea", 1),
        (None, "action_dim", 9),
        (None, "image_size", [64, 97]),
        (None, "action_video_freq_ratio", 0),
        ("video_dit_config", "action_conditioned", True),
        ("video_dit_config", "video_attention_mask_mode", "bidirectional"),
        ("action_dit_config", "num_layers", 1),
        ("action_scheduler", "num_train_timesteps", 100),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, section, key, value):
    def edit(config):
        config.get(section, config)[key] = value

    with pytest.raises(UserError, match=key):
        open_stored(edited_copy(LEROBOT, tmp_path / "copy", "config.json", edit))


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("vae", "latents_mean", [0.0] * 48),
        ("vae", "dim_mult", [1, 2, 4]),
        ("vae", "new_idea", 1),
        ("text_encoder", "feed_forward_proj", "relu"),
        ("text_encoder", "model_type", "t5"),
    ],
)
def test_an_encoder_of_another_kind_is_refused_by_name(tmp_path, part, key, value):
    copy = edited_copy(
        cases.ENCODERS / part, tmp_path / part, "config.json", lambda config: config.update({key: value})
    )
    with pytest.raises(UserError, match=key):
        open_stored(LEROBOT, [f"model.{part.removesuffix('_encoder')}_weights={copy}"])


def test_the_toggle_is_not_a_training_setting(tmp_path, dataset):
    with pytest.raises(UserError, match="only served actions"):
        trained(tmp_path / "run", dataset, "fastwam_tiny", "model.toggle_action_dims=[6]")
