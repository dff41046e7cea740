"""Serving and training from the folders that Isaac-GR00T and LeRobot save."""

import json
import logging
import shutil

import numpy as np
import pytest

from paddle_embodied import export, load_config, load_policy, train
from paddle_embodied.api.datasets import open_run_data, plan_model
from paddle_embodied.api.inheriting import starting_origin
from paddle_embodied.api.policies import open_stored
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Robot
from unittests.models.groot_folders import (
    BACKBONE,
    N16,
    N16_SETTINGS,
    N17,
    assert_acts_as_recorded,
    lerobot_folder,
    recorded,
)
from unittests.parity import assert_close
from unittests.published_folders import edited_copy, step_named

G1 = "real_g1_relative_eef_relative_joints"
PACK, ENCODE = "groot_n1_7_pack_inputs_v1", "groot_n1_7_vlm_encode_v1"
# Dummy data with the widths and cameras of the folders' `new_embodiment`. It sorts `hand` before `top`.
ARM = ["data.dummy.state_dim=6", "data.dummy.action_dim=6", "data.dummy.image_size=[75,100]"]
ARM += ["data.rename_cameras={observation.images.camera_0: top, observation.images.camera_1: hand}"]
ONE_IDLE_STEP = {"dataset_format": "dummy", "train_iters": 1, "lr_base": 0, "min_lr": 0, "lr_warmup_iters": 0}
ONE_IDLE_STEP |= {"per_device_batch_size": 2, "visualdl": False}


@pytest.fixture
def nvidia_hub(hub):
    hub.add("nvidia/GR00T-N1.7-3B", N17 / "groot")
    hub.add("nvidia/Cosmos-Reason2-2B", BACKBONE)
    return hub


def options(values):
    return values["processor_kwargs"]


def modalities(values, tag="new_embodiment"):
    return options(values)["modality_configs"][tag]


@pytest.mark.parametrize(("root", "settings"), [(N17, []), (N16, N16_SETTINGS)], ids=["n1_7", "n1_6"])
def test_every_tag_acts_as_in_isaac_groot(root, settings):
    policy, cases = load_policy(root / "groot", settings=settings), recorded(root / "groot.npz")
    assert len(cases) == 3
    for tag, (observation, noise, actions) in cases.items():
        assert_close(policy.infer(observation | {"embodiment": tag}, noise=noise)["actions"], actions)


@pytest.mark.parametrize("variant", ["lerobot", "lerobot_relative", "lerobot_libero"])
def test_a_lerobot_folder_acts_as_in_lerobot(variant, nvidia_hub, tmp_path):
    observation, noise, actions = recorded(N17 / "lerobot.npz")[variant]
    policy = load_policy(lerobot_folder(variant, tmp_path / "policy"))
    chunk = policy.infer(observation, noise=noise)["actions"]
    assert len(chunk) == 6
    assert policy.metadata["robots"]["robot"]["conventions"]["replan_steps"] == len(actions)
    assert_close(chunk[: len(actions)], actions)  # LeRobot returns only those that it will run
    assert not [name for name in nvidia_hub.downloaded if name.endswith(".safetensors")]


def test_a_suite_of_a_hub_repository_is_served_with_its_own_tag(hub, tmp_path):
    def keep_libero(values):
        del options(values)["modality_configs"]["new_embodiment"]

    for suite in ("libero_10", "libero_goal"):
        edited_copy(N17 / "groot", tmp_path / "repo" / suite, "processor_config.json", keep_libero)
    hub.add("nvidia/GR00T-N1.7-LIBERO", tmp_path / "repo")
    (robot,) = open_stored("nvidia/GR00T-N1.7-LIBERO/libero_10")[0].robots
    assert (robot.embodiment, robot.conventions.gripper, robot.conventions.replan_steps) == (
        "libero_sim",
        "openness",
        8,
    )
    assert_acts_as_recorded("nvidia/GR00T-N1.7-LIBERO/libero_10", recorded(N17 / "groot.npz")["libero_sim"])
    assert all(name.startswith("libero_10/") for name in hub.downloaded)
    with pytest.raises(UserError, match="libero_goal"):
        load_policy("nvidia/GR00T-N1.7-LIBERO")


def test_the_top_of_a_training_run_has_its_processor_in_a_sub_folder(tmp_path):
    folder = shutil.copytree(N17 / "groot", tmp_path / "run")
    (folder / "processor").mkdir()
    for name in ("processor_config.json", "statistics.json", "embodiment_id.json"):
        (folder / name).rename(folder / "processor" / name)
    assert_acts_as_recorded(folder, recorded(N17 / "groot.npz")[G1], f"robot.embodiment={G1}")


def test_an_excluded_state_still_anchors_relative_actions(tmp_path):
    folder = edited_copy(
        N17 / "groot", tmp_path / "a", "processor_config.json", lambda v: options(v).update(exclude_state=True)
    )
    policy = load_policy(folder, settings=["robot.embodiment=new_embodiment"])
    observation, noise, _ = recorded(N17 / "groot.npz")["new_embodiment"]
    first, second = (policy.infer(observation | {"state": observation["state"] + n}, noise=noise) for n in (0, 1))
    assert_close(second["actions"] - first["actions"], np.tile([1, 1, 1, 1, 1, 0], (4, 1)))


def test_outliers_are_clipped_only_if_the_folder_says_so(tmp_path):
    loose = edited_copy(
        N17 / "groot", tmp_path / "a", "processor_config.json", lambda v: options(v).update(clip_outliers=False)
    )
    observation, noise, _ = recorded(N17 / "groot.npz")["libero_sim"]
    for folder, is_clipped in ((N17 / "groot", True), (loose, False)):
        policy = load_policy(folder, settings=["robot.embodiment=libero_sim"])
        near, far = (policy.infer(observation | {"state": np.full(5, n)}, noise=noise)["actions"] for n in (9.0, 20.0))
        assert np.array_equal(near, far) == is_clipped


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("config.json", lambda v: v.update(state_history_length=2), "state_history_length"),
        ("config.json", lambda v: v.update(use_alternate_vl_dit=False), "use_alternate_vl_dit"),
        ("config.json", lambda v: v.update(tactile_tokens=4), "tactile_tokens"),
        ("config.json", lambda v: v["diffusion_model_cfg"].pop("positional_embeddings"), "positional_embeddings"),
        ("config.json", lambda v: v["diffusion_model_cfg"].update(norm_eps=1e-3), "norm_eps"),
        ("Qwen/Qwen3-VL-tiny/config.json", lambda v: v["text_config"].update(hidden_act="relu"), "hidden_act"),
        ("Qwen/Qwen3-VL-tiny/preprocessor_config.json", lambda v: v.update(image_std=[1, 1, 1]), "image_std"),
        ("processor_config.json", lambda v: options(v).update(use_albumentations=False), "use_albumentations"),
        ("processor_config.json", lambda v: options(v).update(use_mean_std=True), "use_mean_std"),
        ("processor_config.json", lambda v: options(v).update(sharpen=True), "sharpen"),
        ("processor_config.json", lambda v: modalities(v)["video"].update(delta_indices=[0, 15]), "present one"),
        ("processor_config.json", lambda v: modalities(v)["state"].update(delta_indices=[-1, 0]), "delta_indices"),
        ("processor_config.json", lambda v: modalities(v)["action"].update(delta_indices=[0, 2]), "consecutive"),
        ("processor_config.json", lambda v: modalities(v)["action"]["action_configs"][0].update(type="EEF"), "ROT6D"),
        ("processor_config.json", lambda v: modalities(v).update(tactile={}), "tactile"),
        ("statistics.json", lambda v: v["new_embodiment"].pop("relative_action"), "GR00T's format"),
        ("statistics.json", lambda v: v["new_embodiment"]["state"]["joints"].update(std=[1]), "of one length"),
        ("statistics.json", lambda v: v.pop("new_embodiment"), "libero_sim"),
    ],
)
def test_what_cannot_be_honoured_in_nvidias_folder_is_named(file, edit, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_stored(edited_copy(N17 / "groot", tmp_path / "a", file, edit), ["robot.embodiment=new_embodiment"])


def test_a_tag_that_cannot_be_served_does_not_block_the_others(tmp_path):
    def with_future(values):
        modalities(values, G1)["video"]["delta_indices"] = [0, 20]

    stored = open_stored(edited_copy(N17 / "groot", tmp_path / "a", "processor_config.json", with_future))
    assert list(stored[1].robots) == ["libero_sim", "new_embodiment"]


def test_a_tag_with_earlier_frames_acts_as_upstream_and_keeps_them_in_a_run_and_its_export(tmp_path):
    def with_history(values):
        modalities(values, "libero_sim")["video"]["delta_indices"] = [-15, 0]

    folder = edited_copy(N17 / "groot", tmp_path / "a", "processor_config.json", with_history)
    observation, noise, actions = recorded(N17 / "history.npz")["libero_sim"]
    observation["images"] = {name.rpartition(".")[2]: frames for name, frames in observation["images"].items()}
    policy = load_policy(folder, settings=["robot.embodiment=libero_sim"])
    assert_close(policy.infer(observation | {"step": 20}, noise=noise)["actions"][: len(actions)], actions)

    data = ["data.dummy.state_dim=5", "data.dummy.action_dim=4", "data.embodiment=libero_sim"]
    flags = {
        "pretrained_checkpoint": folder,
        "output_dir": tmp_path / "run",
        "validation_episodes": 1,
        "eval_samples": 2,
    }
    run = train(load_config("groot_n1_7_tiny", *data, **flags, **ONE_IDLE_STEP)).folder
    (robot,) = load_policy(export(run, tmp_path / "out", "groot")).metadata["robots"].values()
    assert robot["history"] == {"frames": [-15, 0], "states": [0]}
    with pytest.raises(UserError, match="no earlier ones"):
        export(run, tmp_path / "lerobot", "lerobot")


def test_a_lerobot_folder_repeats_the_present_frame_as_lerobot_does(nvidia_hub, tmp_path):
    folder = lerobot_folder("lerobot", tmp_path / "a")
    twice = edited_copy(folder, tmp_path / "b", "policy_preprocessor.json", setting_of(PACK, video_horizon=2))
    policy = load_policy(twice)
    views = list(policy.prepare(recorded(N17 / "lerobot.npz")["lerobot"][0]).sample.images.values())
    assert len(views) == 4 and policy.metadata["robots"]["robot"]["history"] is None
    np.testing.assert_array_equal(views[:2], views[2:])


def setting_of(step, **changes):
    return lambda values: step_named(values, step)["config"].update(changes)


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("config.json", lambda v: v.update(tokenizer_assets_repo="lerobot/eagle"), "N1.5"),
        ("config.json", lambda v: v.update(action_decode_transform="calvin"), "action_decode_transform"),
        ("config.json", lambda v: v.update(action_decode_transform="libero"), "gripper must be the last"),
        ("config.json", lambda v: v.update(memory=3), "memory"),
        ("policy_preprocessor.json", setting_of(PACK, normalize_min_max=False), "normalize_min_max"),
        ("policy_preprocessor.json", setting_of(ENCODE, image_target_size=[256, 320]), "image_target_size"),
        ("policy_preprocessor.json", lambda v: step_named(v, PACK).pop("state_file"), "no statistics"),
        ("policy_preprocessor.json", lambda v: v["steps"].insert(2, {"registry_name": "smooth"}), "smooth"),
        ("policy_postprocessor.json", lambda v: v["steps"][0]["config"].update(env_action_dim=3), "action's width"),
    ],
)
def test_what_cannot_be_honoured_in_a_lerobot_folder_is_named(file, edit, message, nvidia_hub, tmp_path):
    with pytest.raises(UserError, match=message):
        open_stored(edited_copy(N17 / "lerobot", tmp_path / "a", file, edit))


def test_a_base_model_that_is_gone_is_taken_for_the_published_one(nvidia_hub, tmp_path, caplog):
    folder = edited_copy(N17 / "lerobot", tmp_path / "a", "config.json", lambda v: v.update(base_model_path="/gone/b"))
    model = open_stored(folder)[1].config
    assert (model.head, model.action_horizon) == (load_config("groot_n1_7").model.head, 40)
    assert "are assumed" in caplog.text


def run_data(name, folder, *settings, **flags):
    config = load_config(name, *settings, dataset_format="dummy", pretrained_checkpoint=folder, **flags)
    return open_run_data(config, origin=starting_origin(config))


@pytest.mark.parametrize(
    ("name", "settings", "flags", "is_kept"),
    [
        ("groot_n1_6", N16_SETTINGS, {}, True),
        ("groot_n1_6", N16_SETTINGS, {"statistics": "data"}, False),
        ("groot_n1_6", [*N16_SETTINGS, "model.use_shipped_statistics=false"], {}, False),
        ("groot_n1_6", [*N16_SETTINGS, "model.embodiment.relative=[]"], {}, False),
        ("groot_n1_7", [], {}, False),
        ("groot_n1_7", [], {"statistics": "checkpoint"}, True),
        ("groot_n1_7", ["model.use_shipped_statistics=true"], {}, True),
    ],
)
def test_statistics_are_kept_as_each_version_keeps_them(name, settings, flags, is_kept):
    data = run_data(name, N17.with_name(name) / "groot", *ARM, *settings, **flags)
    assert bool(data.statistics["dummy"]["action"].scales) == is_kept
    assert list(data.family.robots["dummy"].cameras) == ["top", "hand"]
    assert (data.family.horizon(data.family.robots["dummy"]), data.family.embodiments["dummy"].slot) == (4, 10)


def test_an_untagged_robot_with_other_cameras_does_not_take_a_strangers_ranges():
    data = run_data("groot_n1_6", N16 / "groot", *ARM[:2], *N16_SETTINGS, "model.embodiment.horizon=5")
    assert not bool(data.statistics["dummy"]["action"].scales)
    assert (data.family.settings("dummy").relative, data.family.slot("dummy")) == ((), 3)  # 10 is the stranger's


def test_a_tagged_robot_of_other_widths_keeps_only_the_slot(caplog):
    with caplog.at_level(logging.INFO):
        data = run_data("groot_n1_7", N17 / "groot", "model.embodiment.tag=libero_sim")
    assert (data.family.embodiments["dummy"].slot, data.family.horizon(data.family.robots["dummy"])) == (2, 8)
    assert "'libero_sim' with 5 state and 4 action" in caplog.text


def test_groups_and_cameras_are_found_by_name_for_each_robot_of_a_mixture():
    cameras = dict.fromkeys(["observation.images.image2", "observation.images.image"], (64, 64))
    panda = Robot("libero_sim", cameras, 7, 4, 10, {"gripper": (0, 2), "x": (4, 7)}, {"x": (0, 3), "gripper": (3, 4)})
    other = Robot("so100", {"top": (64, 64)}, 6, 6, 10)
    config = load_config("groot_n1_7", pretrained_checkpoint=N17 / "groot")
    family = plan_model(config, [panda, other], starting_origin(config), None)[1]
    assert family.settings("libero_sim").state_groups == ("x", "gripper")
    assert family.settings("so100").relative == ("arm",)
    assert [list(robot.cameras) for robot in family.robots.values()] == [list(cameras)[::-1], ["top", "hand"]]


def test_training_starts_from_nvidias_folder_and_a_second_run_keeps_everything(tmp_path):
    case = recorded(N17 / "groot.npz")["new_embodiment"]
    first, second, third = (tmp_path / name for name in "abc")
    flags = ONE_IDLE_STEP | {"statistics": "checkpoint"}
    train(load_config("groot_n1_7_tiny", *ARM, pretrained_checkpoint=N17 / "groot", output_dir=first, **flags))
    assert_acts_as_recorded(first, case)
    train(load_config("groot_n1_7_tiny", *ARM, pretrained_checkpoint=first, output_dir=second, **flags))
    assert_acts_as_recorded(second, case)

    one_camera = [*ARM, "data.cameras=[hand]"]
    train(load_config("groot_n1_7_tiny", *one_camera, pretrained_checkpoint=first, output_dir=third, **flags))
    observation = case[0] | {"images": {"hand": case[0]["images"]["hand"]}}
    alone = load_policy(first).infer(observation | {"images": observation["images"] | {"top": None}}, noise=case[1])
    assert_acts_as_recorded(third, (observation, case[1], alone["actions"]))


def test_training_starts_from_a_lerobot_folder(nvidia_hub, tmp_path):
    observation, noise, actions = recorded(N17 / "lerobot.npz")["lerobot_relative"]
    names = {f"observation.images.camera_{n}": name for n, name in enumerate(observation["images"])}
    data = ["data.dummy.state_dim=5", "data.dummy.action_dim=5", "data.dummy.image_size=[75,100]"]
    flags = ONE_IDLE_STEP | {"pretrained_checkpoint": lerobot_folder("lerobot_relative", tmp_path / "policy")}
    flags["statistics"] = "checkpoint"  # the dummy data moves a joint that the policy's never did
    train(
        load_config(
            "groot_n1_7_tiny", *data, f"data.rename_cameras={json.dumps(names)}", output_dir=tmp_path / "run", **flags
        )
    )
    assert_close(load_policy(tmp_path / "run").infer(observation, noise=noise)["actions"][: len(actions)], actions)


def test_a_base_model_with_no_robots_trains_and_cannot_be_served(tmp_path):
    folder = shutil.copytree(N17 / "groot", tmp_path / "base", ignore=shutil.ignore_patterns("statistics.json"))
    data = run_data("groot_n1_7_tiny", folder)
    assert (data.config.model.head.layers, data.config.model.image_edge) == (5, 48)
    with pytest.raises(UserError, match=r"no robot in processor_config\.json and statistics\.json"):
        load_policy(folder)
