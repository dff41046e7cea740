"""A new robot inherits no column, slot or scaling of another, whatever the family and the layout."""

import numpy as np
import pytest

from paddle_embodied import UserError, load_config, load_policy, train
from paddle_embodied.api.datasets import open_run_data
from paddle_embodied.api.inheriting import starting_origin
from unittests.models.starts import FOLDERS, published  # noqa: F401

GROOT = ["model.embodiment={relative: [arm], horizon: 3, state_columns: {arm: [0, 6]}, action_columns: {arm: [0, 6]}}"]
SEVEN_JOINTS = {
    "pi05": ["data.relative_actions=true", "model.max_action_dim=16"],
    "pi0": ["data.relative_actions=true", "model.max_action_dim=16", "model.max_state_dim=16"],
    "smolvla": ["model.relative_action_dims=[0,1,2,3,4,5]"],
    "groot_n1_6": GROOT,
    "groot_n1_7": GROOT,
    "xvla": ["model.relative_action_dims=[0,1]"],
    "cosmos3": ["model.relative_action_dims=[0,1]", "model.flipped_dims=[6]", "model.view_description=Above."],
    "fastwam": ["model.relative_action_dims=[0,1]", "model.delta_action_dims=[2]"],
    "lingbot_va": ["model.action_channels=[6,5,4,3,2,1,0]", "model.relative_poses=[0]", "model.mirror_images=true"],
    "act": ["model.relative_action_dims=[0,1]", "model.environment_dims=2", "model.pixel_mean=[0.5,0.5,0.5]"],
    "diffusion": ["data.relative_actions=true", "model.environment_dims=2"],
    "dreamzero": ["model.relative_action_dims=[0,1]", "model.mosaic=libero"],
}
LONG_EPISODES = "data.dummy.episode_frames=[140,140]"


def joints(count):
    return [f"data.dummy.state_dim={count}", f"data.dummy.action_dim={count}", LONG_EPISODES]


def robot_of(name, start, *settings):
    config = load_config(name, *settings, dataset_format="dummy", num_samples=140, pretrained_checkpoint=start)
    origin = starting_origin(config)
    (own,) = open_run_data(config, origin=origin).family.embodiments.values()
    return own, origin


def assert_is_new(name, start, caplog, *settings):
    with caplog.at_level("INFO", "paddle_embodied"):
        own, origin = robot_of(name, start, *settings)
    unset = load_config(name).model
    assert own.config == origin.family.embodiment_of(own.robot, unset).config.updated(
        {"horizon": own.settings["horizon"]} if "groot" in name else {}
    )
    assert own.slot is None or own.slot not in origin.slots_in_use
    assert not any(summary.scales for summary in own.statistics.values())
    assert not origin.robots or "'dummy' is a new robot. It inherits the network and its settings" in caplog.text
    assert own.slot is None or not origin.robots or f"It uses slot {own.slot}." in caplog.text


@pytest.mark.parametrize("family", SEVEN_JOINTS)
def test_after_our_own_run_only_its_robot_keeps_anything(family, tmp_path, caplog):
    name, flags = f"{family}_tiny", {"dataset_format": "dummy", "train_iters": 1, "global_batch_size": 1}
    run = train(
        load_config(name, *joints(7), *SEVEN_JOINTS[family], output_dir=tmp_path, visualdl=False, **flags)
    ).folder
    (before,) = load_policy(run).family.embodiments.values()
    assert before.transforms()

    with caplog.at_level("INFO", "paddle_embodied"):
        same, _ = robot_of(name, run, *joints(7))
    assert (same.config, same.slot) == (before.config, before.slot)
    np.testing.assert_array_equal(
        same.statistics["action"].scales["q99"].centre, before.statistics["action"].scales["q99"].centre
    )
    assert "'dummy' is the checkpoint's robot" in caplog.text

    assert_is_new(name, run, caplog, *joints(12))  # of the same name
    other, _ = robot_of(name, run, *joints(7), "data.embodiment=other")
    assert not other.transforms()
    assert other.slot is None or other.slot != before.slot


@pytest.mark.parametrize("folder", [name for name, (family, *_) in FOLDERS.items() if family != "vlm"])
def test_a_published_folder_passes_nothing_of_its_robots_to_another(folder, published, caplog):  # noqa: F811
    family, settings, _ = FOLDERS[folder]
    fitting = {"xvla": ["model.action_mode=auto"], "cosmos3": ["model.action_horizon=4", "model.domain_id=0"]}
    assert_is_new(family, published(folder), caplog, *joints(3), *settings, *fitting.get(family, []))


def test_a_key_for_every_robot_cannot_move_a_known_one_to_anothers_slot(tmp_path):
    flags = {"dataset_format": "dummy", "train_iters": 1, "global_batch_size": 1, "visualdl": False}
    run = train(load_config("groot_n1_6_tiny", output_dir=tmp_path, **flags)).folder
    with pytest.raises(UserError, match=r"another robot's weights.*model\.embodiments\.dummy\.slot=0"):
        robot_of("groot_n1_6_tiny", run, "model.embodiment.slot=2")
    assert robot_of("groot_n1_6_tiny", run, "model.embodiments.dummy.slot=2")[0].slot == 2
