"""The folder that DreamZero's authors' own code wrote, against the actions that their own policy gave."""

import json
import shutil

import numpy as np
import pytest
import yaml

from paddle_embodied import export, load_config, load_policy, train
from paddle_embodied.api.origin import open_origin
from paddle_embodied.api.policies import open_stored
from paddle_embodied.backbones.wan_vae_size import WanVaeSize
from paddle_embodied.core.errors import UserError
from paddle_embodied.data.writer import DatasetWriter
from unittests.models import dreamzero_cases as cases
from unittests.named_values import normal, pixels
from unittests.parity import Reference, assert_close
from unittests.published_folders import PUBLISHED, edited_copy, read_tensors, write_tensors

DROID = PUBLISHED / "dreamzero" / "droid"
TOKENIZER = f"model.tokenizer={PUBLISHED / 'dreamzero' / 'umt5-xxl'}"
CAMERAS = ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left")
IN_DATASET = "observation.images."


@pytest.fixture(scope="module")
def recorded():
    with np.load(PUBLISHED / "dreamzero" / "droid.npz") as stored:
        return dict(stored)


def follow_episode(policy, recorded, prefix="", cameras=CAMERAS):
    chunks = []
    for call in cases.episode(CAMERAS):
        images = {prefix + camera: call["images"].get(camera) for camera in cameras}
        answer = policy.infer(call | {"images": images}, noise=recorded["noise"], video_noise=recorded["video_noise"])
        chunks.append(answer["actions"])
    return np.stack(chunks)


def fine_tune(folder, cameras, width, *settings, start=DROID):
    with DatasetWriter(folder / "data", 15, "franka") as writer:
        columns = {name: normal(name, 20, width) for name in ("observation.state", "action")}
        columns["observation.state"][:, 1], columns["action"][:, 1] = 0.25, 0.5  # still, as in the folder's statistics
        writer.add_episode("Wave", columns, {IN_DATASET + name: pixels(name, 20, 32, 48, 3) for name in cameras})
    options = {"dataset_path": folder / "data", "output_dir": folder / "run", "pretrained_checkpoint": start}
    steps = {"train_iters": 1, "per_device_batch_size": 1, "lr_base": 0, "min_lr": 0, "visualdl": False}
    train(load_config("dreamzero_tiny", TOKENIZER, *settings, **options, **steps))
    return folder / "run"


def test_the_folder_acts_as_the_authors_policy_does(recorded):
    assert_close(follow_episode(load_policy(DROID, settings=[TOKENIZER]), recorded), recorded["actions"])


def test_it_is_served_from_the_hub_with_umt5s_tokenizer(recorded, hub):
    hub.add("GEAR-Dreams/DreamZero-DROID", DROID)
    hub.add("google/umt5-xxl", PUBLISHED / "dreamzero" / "umt5-xxl")
    open_origin("GEAR-Dreams/DreamZero-DROID", "policy")
    assert not [name for name in hub.downloaded if name.endswith(".safetensors")]
    assert_close(follow_episode(load_policy("GEAR-Dreams/DreamZero-DROID"), recorded), recorded["actions"])


def test_an_export_needs_the_folder_no_longer(recorded, tmp_path):
    copy = shutil.copytree(DROID, tmp_path / "copy")
    exported = export(copy, tmp_path / "export", settings=[TOKENIZER])
    shutil.rmtree(copy)
    assert_close(follow_episode(load_policy(exported), recorded), recorded["actions"])


def test_a_fine_tune_on_the_same_robot_starts_where_the_folder_ended(recorded, tmp_path):
    policy = load_policy(fine_tune(tmp_path, CAMERAS, 8))
    assert_close(follow_episode(policy, recorded, IN_DATASET), recorded["actions"])


def test_a_dropped_camera_keeps_its_tile(recorded, tmp_path):
    kept = (CAMERAS[0], CAMERAS[2])
    found = follow_episode(load_policy(fine_tune(tmp_path, kept, 8)), recorded, IN_DATASET, kept)
    original = load_policy(DROID, settings=[TOKENIZER])
    call = next(cases.episode(CAMERAS))
    call["images"][CAMERAS[1]] = None
    wanted = original.infer(call, noise=recorded["noise"], video_noise=recorded["video_noise"])["actions"]
    assert_close(found[0], wanted)


@pytest.mark.parametrize("has_experiment", [True, False])
def test_another_robot_takes_the_network_but_not_the_mosaic(tmp_path, has_experiment):
    start = shutil.copytree(DROID, tmp_path / "start")
    if not has_experiment:
        shutil.rmtree(start / "experiment_cfg")
        with pytest.raises(UserError, match=r"Copy experiment_cfg/conf\.yaml"):
            load_policy(start)
    config = load_policy(fine_tune(tmp_path, ("top", "side"), 4, start=start)).family.config
    assert (config.dit.width, config.clip_weights, config.crop_first) == (24, str(start), has_experiment)
    assert (config.mosaic, config.relative_action_dims) == ("row", ())


def with_tensors(folder, tensors):
    shutil.copytree(DROID, folder, ignore=shutil.ignore_patterns("model*"))
    write_tensors(folder, tensors)
    return folder


def test_encoders_that_the_folder_lacks_come_from_wan(tmp_path):
    tensors = {name: values for name, values in read_tensors(DROID).items() if ".text_encoder." not in name}
    model = open_origin(with_tensors(tmp_path / "copy", tensors), "policy").model
    assert model["text_weights"] == load_config("dreamzero").model.text_weights
    assert model["vae_weights"] == str(tmp_path / "copy" / "model.safetensors")


def test_the_5b_form_is_read_with_wan22s_autoencoder(tmp_path):
    tensors = {name: values for name, values in read_tensors(DROID).items() if ".vae." not in name}
    weights = Reference("dreamzero_5b").weights()
    tensors |= {f"action_head.{name}": values for name, values in weights.items() if name.startswith("vae.")}

    def edit(config):
        head = config["action_head_cfg"]["config"]
        head |= {"target_video_height": 160, "target_video_width": 320}
        head["vae_cfg"]["_target_"] += "38"
        dit = {"model_type": "ti2v", "in_dim": 48, "out_dim": 48, "concat_first_frame_latent": False}
        head["diffusion_model_cfg"] |= dit

    folder = edited_copy(with_tensors(tmp_path / "weights", tensors), tmp_path / "copy", "config.json", edit)
    config = open_stored(folder, [TOKENIZER])[1].config
    assert config.vae == WanVaeSize("2.2", 48, width=4, decoder_width=4, blocks=1)
    assert (config.reads_first_frame, config.video_size) == (False, (160, 320))


def test_a_save_of_adapters_alone_is_refused(tmp_path):
    layer = "action_head.model.base_model.model.blocks.0.self_attn.q"
    tensors = {
        f"{layer}.lora_A.default.weight": normal("A", 4, 24),
        f"{layer}.lora_B.default.weight": normal("B", 24, 4),
    }
    with pytest.raises(UserError, match=r"save_lora_only.*merge_and_unload"):
        load_policy(with_tensors(tmp_path / "copy", tensors))


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        (None, "tiled", True),
        (None, "num_frames", 9),
        (None, "a_new_idea", 1),
        ("diffusion_model_cfg", "_target_", "their_fork.Model"),
        ("diffusion_model_cfg", "model_type", "t2v"),
        ("diffusion_model_cfg", "max_chunk_size", -1),
        ("diffusion_model_cfg", "num_state_per_block", 2),
        ("text_encoder_cfg", "shared_pos", True),
        ("vae_cfg", "_target_", "their_fork.Vae"),
    ],
)
def test_a_network_that_we_cannot_build_is_refused(tmp_path, section, key, value):
    def edit(config):
        head = config["action_head_cfg"]["config"]
        (head[section] if section else head)[key] = value

    with pytest.raises(UserError, match=key):
        open_origin(edited_copy(DROID, tmp_path / "copy", "config.json", edit), "policy")


@pytest.fixture(scope="module")
def droid_conf():
    """The keys of conf.yaml that serving reads, as JSON, which is YAML too."""
    conf = yaml.safe_load((DROID / "experiment_cfg" / "conf.yaml").read_text())
    kept = {key: value for key, value in conf.items() if key.startswith("relative_action")}
    return json.dumps(kept | {"transforms": {"oxe_droid": conf["transforms"]["oxe_droid"]}})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"action.gripper_position": "q99"', '"action.gripper_position": "binary"', "normalization_modes"),
        ('"linear"', '"cubic"', "interpolation"),
        ("VideoColorJitter", "VideoNormalize", "VideoNormalize"),
        ('"relative_action_per_horizon": false', '"relative_action_per_horizon": true', "relative_action_per_horizon"),
        ('"always_use_default_instruction": false', '"always_use_default_instruction": true', "always_use_default"),
        (
            '"state_concat_order": ["state.joint_position", "state.gripper_position"]',
            '"state_concat_order": ["state.gripper_position", "state.joint_position"]',
            "same columns",
        ),
        ("state.gripper_position", "state.fingers", "do not describe 'oxe_droid' in full"),
        ("./checkpoints/umt5-xxl", "/data/my_words", r"model\.tokenizer=.*my_words"),
    ],
)
def test_transforms_that_we_cannot_follow_are_refused(tmp_path, droid_conf, old, new, message):
    assert old in droid_conf
    folder = shutil.copytree(DROID, tmp_path / "copy")
    (folder / "experiment_cfg" / "conf.yaml").write_text(droid_conf.replace(old, new))
    with pytest.raises(UserError, match=message):
        load_policy(folder)


def test_a_folder_with_several_robots_asks_which(tmp_path, droid_conf):
    folder = edited_copy(
        DROID, tmp_path / "copy", "experiment_cfg/metadata.json", lambda robots: robots.update(yam=robots["oxe_droid"])
    )
    conf = json.loads(droid_conf)
    conf["transforms"]["yam"] = conf["transforms"]["oxe_droid"]
    (folder / "experiment_cfg" / "conf.yaml").write_text(json.dumps(conf))
    with pytest.raises(UserError, match=r"robot\.embodiment=.*oxe_droid, yam"):
        load_policy(folder)
    assert load_policy(folder, settings=[TOKENIZER, "robot.embodiment=yam"]).family.config.mosaic == "yam"
