"""Slots, joint groups, and bad input, which both GR00T versions share."""

import dataclasses

import numpy as np
import pytest

from paddle_embodied import load_policy, train
from paddle_embodied.api.choices import load_config
from paddle_embodied.api.datasets import open_run_data, plan_model
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.layouts import Origin
from paddle_embodied.core.sample import Draw, Robot, Sample
from paddle_embodied.models.groot_n1_6 import GrootN16
from paddle_embodied.models.groot_n1_7 import GrootN17
from paddle_embodied.robots.statistics import Summary
from paddle_embodied.transforms.pipeline import Pipeline
from unittests.models import groot_cases as cases
from unittests.named_values import normal, pixels
from unittests.parity import assert_close

SPEC = cases.ROBOTS["new_embodiment"]
ARM = Robot("so100", SPEC["cameras"], 6, 6, 10.0, SPEC["state"], SPEC["action"])


def family(*dotlist, robots=(ARM,), size="groot_n1_6_tiny"):
    return plan_model(load_config(size, *dotlist), robots, Origin(), None)[1]


def own(*settings):
    return [f"model.embodiment.{item}" for item in settings]


def pipeline(family):
    widths = {kind: len(family.settings("so100").groups(ARM, kind).columns) for kind in ("state", "action")}
    return Pipeline(family, {"so100": {kind: Summary.of(normal(kind, 200, width)) for kind, width in widths.items()}})


def test_slots_follow_tags_then_names():
    def slots(*names, size="groot_n1_6"):
        robots = [dataclasses.replace(ARM, embodiment=name) for name in names]
        model = family(robots=robots, size=size)
        return {name: (model.slot(name), model.tag(name)) for name in names}

    assert slots("zebra", "gr1", "ant") == {
        "gr1": (20, "gr1"),
        "ant": (10, "new_embodiment"),
        "zebra": (3, "new_embodiment"),
    }
    assert slots("zebra", "gr1", size="groot_n1_6_tiny") == {"gr1": (0, "gr1"), "zebra": (1, "new_embodiment")}
    assert family(*own("tag=libero_panda"), size="groot_n1_6").embodiments["so100"].slot == 2


def test_groups_are_chosen_ordered_and_encoded():
    chosen = own("state_groups=arm,gripper", "sin_cos_state=arm", "mean_std_state=gripper", "action_groups=gripper,arm")
    sample = Sample(**cases.raw_sample(1) | {"embodiment": "so100", "state": normal("far", 1, 6) + 9})
    sample = sample.replace(actions=sample.actions / 4)
    seen, invert = pipeline(family(*chosen, *own("horizon=4"))).apply(sample, None)
    figures, arm = Summary.of(normal("state", 200, 6)), sample.state[0, 1:]
    gripper = (sample.state[0, 0] - figures.mean[5]) / figures.std[5]
    assert_close(seen.state[0], [*np.sin(arm), *np.cos(arm), gripper])
    assert np.corrcoef(seen.actions[:4, 0], sample.actions[:, 5])[0, 1] > 0.9999
    assert_close(invert(seen.actions), sample.actions)


def test_only_the_chosen_action_groups_come_back():
    model = family(*own("action_groups=arm", "relative=arm", "state_groups=gripper", "horizon=4"))
    sample = Sample(**cases.raw_sample(1))
    (step,) = model.action_transforms(ARM)
    seen = step.apply(sample, None)
    assert_close(seen.actions, sample.actions[:, :5] - sample.state[:, 1:])
    assert_close(step.invert(seen.actions, sample), sample.actions[:, :5])


def test_relative_groups_of_a_real_dataset_have_a_range_for_each_step(real_data):
    settings = own("relative=left_arm,right_arm", "action_groups=right_arm,left_arm,waist")
    data = open_run_data(load_config("groot_n1_7_tiny", *settings, dataset_path=real_data / "gr1_sim_v20"))
    (summaries,) = data.statistics.values()
    spread = (summaries["action_by_step"].max - summaries["action_by_step"].min)[:, :14].mean(1)
    assert spread[-1] > 1.2 * spread[0]
    sample = data.train.load(40, Draw(0, 0))
    seen, invert = Pipeline(data.family, data.statistics).apply(sample, None)
    assert_close(invert(seen.actions)[:, :14], sample.actions[:, [*range(7), *range(22, 29)]])


def test_one_random_crop_and_colour_serve_all_views():
    view = pixels("view", 1, 60, 80, 3)
    robot = dataclasses.replace(ARM, cameras={"a": (60, 80), "b": (60, 80)})
    steps = pipeline(family(robots=[robot]))
    sample = Sample({"a": view, "b": view}, normal("state", 1, 6), embodiment="so100")
    first, second = (steps.apply(sample, np.random.default_rng(seed))[0].images for seed in (0, 1))
    assert first["a"].shape == (1, 48, 64, 3)
    assert (first["a"] == first["b"]).all()
    assert (first["a"] != second["a"]).any()
    squared = pipeline(family("model.pad_to_square=true", robots=[robot])).apply(sample, None)[0].images["a"]
    assert squared.shape == (1, 48, 48, 3)
    assert not squared[0, :3].any()
    with pytest.raises(UserError, match="one side over 8 times"):
        steps.apply(sample.replace(images={"a": pixels("strip", 1, 2, 900, 3)}), None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (own("relative=amr"), "Did you mean 'arm'"),
        (own("relative=arm", "relative_to=arm=gripper"), "has 5 columns, and 'gripper' 1"),
        (own("relative=arm", "relative_to=arm=elbow"), "Name one of these in relative_to"),
        (own("relative_to=arm=arm"), "which is not relative"),
        (own("relative=arm", "action_groups=gripper"), "among the groups in use"),
        (own("relative_poses=arm"), "must have 9 columns"),
        (own("state_groups=arm,arm"), "share a column"),
        (own("action_columns.hand=4,9"), "of 6 columns"),
        (own("horizon=17"), "model.action_horizon is 16"),
        (own("slot=4"), "Choose from 0 to 3"),
        (["model.head.slots=32", *own("tag=libero")], "libero_panda"),
        (["model.embodiments.so101.slot=1"], "Did you mean 'so100'"),
        (["model.max_action_dim=5"], "Raise model.max_action_dim"),
        (["model.max_state_dim=8", *own("sin_cos_state=arm")], "11 state dimensions"),
        (["model.tune_top_llm_layers=3"], "more than the 2 layers"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        family(*settings)


def test_robots_never_share_a_slot():
    robots = [ARM, dataclasses.replace(ARM, embodiment="other")]
    with pytest.raises(UserError, match="share slot 1"):
        family(*own("slot=1"), robots=robots)
    with pytest.raises(UserError, match="1 are free for other, so100"):
        family("model.head.slots=1", robots=robots)


def test_a_tokenizer_without_the_chat_markers_is_refused(tmp_path):
    file = cases.write_tokenizer(tmp_path)
    file.write_text(file.read_text().replace("im_start", "begin"))
    with pytest.raises(UserError, match="Qwen3 tokenizer"):
        pipeline(family(f"model.tokenizer={tmp_path}"))


def test_newer_tags_take_their_slots_and_move_no_other_robot():
    def slots(*settings, names):
        robots = [dataclasses.replace(ARM, embodiment=name) for name in names]
        model = GrootN17(load_config("groot_n1_7", *settings).model, robots)
        return [model.embodiments[name].slot for name in names]

    for tag, slot in {"unitree_g1_sonic": 11, "robocasa_panda_omron": 10, "robocasa_gr1_tabletop": 10}.items():
        assert slots(*own(f"tag={tag}"), names=["so100"]) == [slot]
    assert slots(names=["ant", "robocasa_panda_omron"]) == [10, 3]
    assert slots(names=["real_r1_pro_sharpa_relative_eef", "real_r1_pro_sharpa_relative_eef_human"]) == [26, 26]


def test_a_later_run_on_some_of_the_robots_keeps_their_slots_groups_and_widths():
    wide = dataclasses.replace(ARM, embodiment="aloha", state_dim=14, action_dim=14)
    first = family(*own("relative=arm"), robots=[ARM, wide])
    origin = Origin(
        dataclasses.asdict(first.config),
        robots=list(first.robots.values()),
        robot_settings={name: own.settings for name, own in first.embodiments.items()},
        sections={"training": {}},
        family=GrootN16,
    )
    for robots in ([ARM], [ARM, dataclasses.replace(ARM, embodiment="new")]):
        second = plan_model(load_config("groot_n1_6_tiny"), robots, origin, None)[1]
        assert (second.slot("so100"), second.settings("so100").relative, second.width("action")) == (1, ("arm",), 14)
    assert (second.slot("new"), second.settings("new").relative) == (2, ())


def test_a_later_run_keeps_the_mask_token(tmp_path):
    flags = {"dataset_format": "dummy", "train_iters": 1, "lr_base": 0, "min_lr": 0, "visualdl": False}
    flags |= {"lr_warmup_iters": 0, "per_device_batch_size": 1}
    train(load_config("groot_n1_6_tiny", "model.state_token_dropout=0.8", output_dir=tmp_path / "a", **flags))
    train(load_config("groot_n1_6_tiny", pretrained_checkpoint=tmp_path / "a", output_dir=tmp_path / "b", **flags))
    images = {f"observation.images.camera_{index}": pixels("view", 64, 64, 3) for index in range(2)}
    observation = {"images": images, "state": normal("state", 8), "prompt": "go"}
    assert_close(*(load_policy(tmp_path / name).infer(observation)["actions"] for name in "ab"))
