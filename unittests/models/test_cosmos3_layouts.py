"""Folders that LeRobot and diffusers wrote, against the actions that LeRobot gave.

If PADDLE_EMBODIED_REFERENCE_ENV names the environment of tools/references/setup_env.sh, LeRobot also runs our exports.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from paddle_embodied import export, load_config, load_policy, train
from paddle_embodied.api.origin import open_origin
from paddle_embodied.checkpoint.reading import Checkpoint
from paddle_embodied.core.errors import UserError
from paddle_embodied.data.writer import DatasetWriter
from unittests.named_values import normal, pixels
from unittests.parity import assert_close
from unittests.published_folders import PUBLISHED, edited_copy, read_tensors, step_named, write_tensors
from unittests.reference_scripts import needs_reference, run_reference

ROOT = Path(__file__).parents[2]
FOLDERS = PUBLISHED / "cosmos3"
LIBERO, PIPELINE = FOLDERS / "lerobot", FOLDERS / "diffusers"
ONE_STEP = {"train_iters": 1, "per_device_batch_size": 1, "lr_warmup_iters": 0, "visualdl": False}
# What makes `cosmos3_tiny` a policy that LeRobot can run.
AS_LEROBOT = (
    f"model.tokenizer={LIBERO / 'tokenizer'}",
    "model.caption_style=json",
    "model.canvases=[]",
    "model.pixel_rounding=down",
    "model.action_horizon=4",
    "model.inference_steps=3",
)


def recording(path):
    with np.load(path) as stored:
        return dict(stored)


def act(policy, recorded, absent=(), sizes=None):
    (robot,) = policy.family.robots.values()
    images = {camera: pixels(camera, *(sizes or size), 3) for camera, size in robot.active_cameras.items()}
    observation = {
        "images": images | dict.fromkeys(absent),
        "state": recorded.get("state"),
        "prompt": str(recorded["prompt"]),
    }
    return policy.infer(observation, noise=recorded["noise"], video_noise=recorded["video_noise"])["actions"]


def write_dataset(path, cameras, state_dim, size=(40, 56), rare_move=1):
    """Dimension 1 never moves, and the last rarely does."""
    with DatasetWriter(path, 20, "arm") as writer:
        columns = {"observation.state": normal("state", 120, state_dim), "action": normal("action", 120, 7)}
        for values in columns.values():
            values[:, 1], values[:, -1] = 0.25, rare_move * (np.arange(120) == 60)
        frames = {f"observation.images.{name}": pixels(name, 1, *size, 3).repeat(120, axis=0) for name in cameras}
        writer.add_episode("Wave", columns, frames)
    return path


def fine_tune(folder, cameras, state_dim, *settings, **options):
    data = write_dataset(folder / "data", cameras, state_dim, rare_move="pretrained_checkpoint" not in options)
    train(load_config("cosmos3_tiny", *settings, dataset_path=data, output_dir=folder / "run", **ONE_STEP | options))
    return folder / "run"


@pytest.fixture(scope="module")
def droid(tmp_path_factory):
    """It shares its weights and its tokenizer with the first folder."""
    folder = shutil.copytree(LIBERO, tmp_path_factory.mktemp("droid") / "policy")
    return shutil.copytree(FOLDERS / "lerobot_droid", folder, dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["lerobot", "lerobot_droid"])
def test_lerobots_folder_and_its_export_act_as_lerobot_does(droid, tmp_path, name):
    folder, recorded = LIBERO if name == "lerobot" else droid, recording(FOLDERS / f"{name}.npz")
    assert_close(act(load_policy(folder), recorded), recorded["actions"])
    assert_close(act(load_policy(export(folder, tmp_path / "out", "lerobot")), recorded), recorded["actions"])


def test_an_export_has_what_lerobots_own_folder_has(tmp_path):
    out = export(LIBERO, tmp_path / "out", "lerobot")
    assert {path.relative_to(out) for path in out.rglob("*") if path.name != "README.md"} == {
        path.relative_to(LIBERO) for path in LIBERO.rglob("*")
    }
    ours, theirs = ({name: item.shape for name, item in read_tensors(folder).items()} for folder in (out, LIBERO))
    assert ours == theirs
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (out, LIBERO))
    assert set(ours) <= set(theirs)
    ours, theirs = (json.loads((folder / "policy_preprocessor.json").read_text())["steps"] for folder in (out, LIBERO))
    for our_step, their_step in zip(ours, theirs, strict=True):
        assert our_step["registry_name"] == their_step["registry_name"]
        assert set(our_step["config"]) <= set(their_step["config"])


def test_weights_in_shards_hold_the_vae_too(tmp_path):
    folder = shutil.copytree(LIBERO, tmp_path / "copy", ignore=shutil.ignore_patterns("model.safetensors"))
    write_tensors(folder, read_tensors(LIBERO), shard_bytes=500_000)
    assert not (folder / "model.safetensors").exists()
    recorded = recording(FOLDERS / "lerobot.npz")
    assert_close(act(load_policy(folder), recorded), recorded["actions"])


@pytest.mark.parametrize("dropped", [(), ("observation.images.wrist",)])
def test_a_fine_tune_starts_where_the_folder_ended(tmp_path, dropped):
    """The dataset has other statistics, smaller frames, and its cameras in another order."""
    cameras = ("front",) if dropped else ("front", "wrist")
    run = fine_tune(tmp_path, cameras, 8, pretrained_checkpoint=LIBERO, lr_base=0, min_lr=0)
    recorded = recording(FOLDERS / "lerobot.npz")
    wanted = act(load_policy(LIBERO), recorded, absent=dropped) if dropped else recorded["actions"]
    assert_close(act(load_policy(run), recorded, sizes=(150, 180)), wanted)
    if dropped:
        with pytest.raises(UserError, match=r"dropped camera observation\.images\.wrist"):
            export(run, tmp_path / "out", "lerobot")


@pytest.fixture(scope="module", params=["model.scaling=q99", "model.scaling=identity"])
def trained(request, tmp_path_factory):
    """Our own policy, with three cameras, a state row and a flipped gripper, and its export."""
    folder = tmp_path_factory.mktemp("trained")
    run = fine_tune(
        folder,
        ("a", "b", "c"),
        7,
        *AS_LEROBOT,
        request.param,
        "model.flipped_dims=[6]",
        "model.view_size=[120,168]",
        "model.max_view_side=null",
    )
    return run, export(run, folder / "out", "lerobot")


def test_our_own_policy_acts_the_same_once_it_is_exported(trained):
    recorded = {
        "prompt": "Wave",
        "state": normal("state", 7),
        "noise": normal("noise", 4, 7),
        "video_noise": normal("video", 2, 11, 10, 8),
    }
    assert_close(act(load_policy(trained[1]), recorded), act(load_policy(trained[0]), recorded))


@needs_reference
def test_lerobot_runs_our_own_policy(trained, tmp_path):
    run_reference("cosmos3_folder.py", trained[1], tmp_path / "recorded.npz")
    recorded = recording(tmp_path / "recorded.npz")
    assert_close(act(load_policy(trained[0]), recorded), recorded["actions"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.caption_style=sentences"], "caption_style=sentences"),
        (["model.canvases=[[64,64]]"], r"canvas \(64, 64\).*model\.canvases=\[\]"),
        (["model.use_state=true"], "state of width 8 and an action of 7"),
        (["model.tokenizer=builtin"], "model.tokenizer=builtin"),
    ],
)
def test_what_lerobot_cannot_do_is_not_exported(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        export(LIBERO, tmp_path / "out", "lerobot", settings=settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("config.json", lambda config: config.update(type="cosmos3_edge"), "Cosmos3-Edge"),
        ("config.json", lambda config: config.update(mode="forward_dynamics"), "`mode`"),
        ("config.json", lambda config: config.update(base_fps=30.0), "`base_fps`"),
        ("config.json", lambda config: config.update(a_new_idea=1), "a_new_idea"),
        ("config.json", lambda config: config.update(fps=None), r"robot\.fps="),
        ("config.json", lambda config: config["vae"]["latents_std"].reverse(), "`latents_std`"),
        (
            "config.json",
            lambda config: config["mot_backbone"]["text_config"].update(attention_bias=True),
            "attention_bias",
        ),
        ("policy_preprocessor.json", lambda steps: steps["steps"].pop(6), "lacks the step cosmos3_prompt_processor"),
        (
            "policy_preprocessor.json",
            lambda steps: step_named(steps, "cosmos3_video_canvas_processor")["config"].update(spatial_compression=8),
            "spatial_compression",
        ),
        (
            "policy_postprocessor.json",
            lambda steps: steps["steps"].append({"registry_name": "cosmos3_libero_action_processor"}),
            "cosmos3_libero_action_processor",
        ),
    ],
)
def test_a_lerobot_folder_that_we_cannot_follow_is_refused(tmp_path, file, edit, message):
    with pytest.raises(UserError, match=message):
        load_policy(edited_copy(LIBERO, tmp_path / "copy", file, edit))


def test_every_camera_of_the_picture_must_be_named():
    with pytest.raises(UserError, match="all 2 cameras"):
        load_policy(LIBERO, settings=["robot.cameras=[top]"])


def test_the_example_script_starts_from_nvidias_pipeline(tmp_path, hub):
    hub.add("nvidia/Cosmos3-Nano", PIPELINE)
    data = write_dataset(tmp_path / "data", ("front",), 7)
    flags = ["--train-iters=1", "--per-device-batch-size=1", "--num-workers=0", "--dtype=float32", "--no-visualdl"]
    variables = {"NPROC": "1", "OUTPUT_DIR": str(tmp_path / "run")}
    command = [ROOT / "examples" / "train_cosmos3.sh", data, *flags, "model.action_horizon=4"]
    subprocess.run(command, check=True, timeout=300, env=os.environ | variables)
    assert not [name for name in hub.downloaded if name.startswith("vision_encoder/")]
    published, saved = read_tensors(PIPELINE / "transformer"), Checkpoint(tmp_path / "run" / "checkpoints" / "step_1")
    np.testing.assert_array_equal(saved.read("embed_tokens.weight"), published["embed_tokens.weight"])
    restarted = saved.read("action_modality_embed.weight") - published["action_modality_embed"]
    assert np.abs(restarted).max() > 0.05
    assert (export(tmp_path / "run", tmp_path / "out", "lerobot") / "model.safetensors").exists()


def test_the_pipeline_is_served_once_its_robot_and_recipe_are_given(tmp_path):
    with pytest.raises(UserError, match=r"(?s)robot\.cameras=.*robot\.action_dim=.*robot\.fps="):
        load_policy(PIPELINE)
    robot = ["robot.cameras=[front]", "robot.state_dim=7", "robot.action_dim=7", "robot.fps=15"]
    with pytest.raises(UserError, match=r"(?s)model\.caption_style=.*model\.domain_id="):
        load_policy(PIPELINE, settings=robot)
    recipe = "view_size=[64,64] view_description=Ahead caption_style=json action_horizon=4 domain_id=8 flipped_dims=[6]"
    settings = [*robot, *(f"model.{setting}" for setting in recipe.split()), "model.inference_steps=2"]
    with pytest.raises(UserError, match=r"robot\.statistics="):
        load_policy(PIPELINE, settings=[*settings, "model.scaling=q99"])
    statistics = {"observation.state": {"q01": [-1] * 7, "q99": [1] * 7}, "action": {"q01": [1] * 7, "q99": [5] * 7}}
    (tmp_path / "stats.json").write_text(json.dumps(statistics))
    observation = {"images": {"front": pixels("front", 50, 70, 3)}, "state": np.zeros(7), "prompt": "Wave"}
    unscaled, scaled = (
        load_policy(PIPELINE, settings=[*settings, *scaling]).infer(observation)["actions"]
        for scaling in (["model.scaling=identity"], ["model.scaling=q99", f"robot.statistics={tmp_path}/stats.json"])
    )
    assert unscaled.shape == (4, 7)
    assert_close(scaled[:, :6], 3 + 2 * unscaled[:, :6])


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("transformer/config.json", "hidden_act", "relu2"),
        ("transformer/config.json", "video_temporal_causal", True),
        ("transformer/config.json", "quantization_config", {}),
        ("scheduler/scheduler_config.json", "_class_name", "FlowMatchEulerDiscreteScheduler"),
    ],
)
def test_a_pipeline_that_we_cannot_follow_is_refused(tmp_path, file, key, value):
    with pytest.raises(UserError, match=key):
        open_origin(
            edited_copy(PIPELINE, tmp_path / "copy", file, lambda config: config.update({key: value})), "policy"
        )
