"""Exports for Isaac-GR00T and LeRobot. `tools/references/groot_round_trip.py` runs them through those loaders."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from paddle_embodied import export, load_config, load_policy
from paddle_embodied.api.policies import build_lazily, open_stored
from paddle_embodied.checkpoint.exporting import own_tensors, upstream_tensors
from paddle_embodied.checkpoint.weights import open_weights
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.layouts import Export
from paddle_embodied.core.sample import Robot
from paddle_embodied.models.groot_n1_6 import GrootN16
from paddle_embodied.models.groot_n1_7 import GrootN17
from paddle_embodied.robots.statistics import Summary
from unittests.models import groot_folders as folders
from unittests.models.groot_folders import BACKBONE, N16, N16_SETTINGS, N17, assert_acts_as_recorded, recorded
from unittests.named_values import normal, pixels
from unittests.parity import assert_close
from unittests.published_folders import edited_copy
from unittests.reference_scripts import needs_reference

GROUPS = {"arm": (0, 5), "gripper": (5, 6)}
ARM = Robot("so100", {"top": (480, 640), "wrist": (480, 640)}, 6, 6, 30.0, GROUPS, GROUPS)


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return folders.train_run("groot_n1_7", tmp_path_factory.mktemp("groot"), *folders.RELATIVE_ARM)


@pytest.fixture
def tiny_eagle():
    with folders.tiny_eagle_as_published():
        yield


@pytest.mark.parametrize("layout", ["groot", "lerobot"])
def test_an_export_of_our_run_acts_as_the_run_does_even_after_a_move(layout, run, tmp_path):
    folder = export(run, tmp_path / "out", layout).rename(tmp_path / "moved")
    policy = load_policy(run)
    frames = [pixels(name, *folders.FRAME_SIZE, 3) for name in ("first", "second")]
    observation = {"state": normal("state", 6), "prompt": "Open the drawer."}
    noise = normal("noise", 16, 6)
    wanted = policy.infer(observation | {"images": dict(zip(folders.CAMERAS, frames, strict=True))}, noise=noise)
    exported = load_policy(folder)
    (robot,) = exported.metadata["robots"].values()
    found = exported.infer(observation | {"images": dict(zip(robot["cameras"], frames, strict=True))}, noise=noise)
    assert_close(found["actions"], wanted["actions"])


@pytest.mark.usefixtures("tiny_eagle")
@pytest.mark.parametrize(("root", "settings"), [(N17, []), (N16, N16_SETTINGS)], ids=["n1_7", "n1_6"])
def test_nvidias_folder_is_written_back_with_its_keys_and_its_actions(root, settings, tmp_path):
    source, folder = root / "groot", export(root / "groot", tmp_path / "out", "groot", settings=settings)
    theirs, ours = (read(path / "processor_config.json") for path in (source, folder))
    assert ours["processor_class"] == theirs["processor_class"]
    assert set(ours["processor_kwargs"]) <= set(theirs["processor_kwargs"])  # NVIDIA's class refuses any other
    for tag, modalities in theirs["processor_kwargs"]["modality_configs"].items():
        assert ours["processor_kwargs"]["modality_configs"][tag] == modalities
        assert read(folder / "embodiment_id.json")[tag] == read(source / "embodiment_id.json")[tag]
    shapes = [open_weights(path).shapes for path in (source, folder)]
    assert set(shapes[0]) ^ set(shapes[1]) <= {"backbone.model.lm_head.weight", "action_head.mask_token"}
    assert all(shapes[0].get(name, shape) == shape for name, shape in shapes[1].items())
    policy = load_policy(folder, settings=[item for item in settings if "pad_to_square" not in item])
    for tag, (observation, noise, actions) in recorded(root / "groot.npz").items():
        assert_close(policy.infer(observation | {"embodiment": tag}, noise=noise)["actions"], actions)


def test_a_lerobot_folder_is_written_back_with_its_keys_and_its_actions(hub, tmp_path):
    hub.add("nvidia/Cosmos-Reason2-2B", BACKBONE)
    source = folders.lerobot_folder("lerobot_libero", tmp_path / "source")
    folder = export(source, tmp_path / "out", "lerobot")
    assert set(read(folder / "config.json")) <= set(read(source / "config.json"))
    for name in ("policy_preprocessor.json", "policy_postprocessor.json"):
        theirs, ours = (
            [(s["registry_name"], set(s["config"]), s.get("state_file")) for s in read(p / name)["steps"]]
            for p in (source, folder)
        )
        assert ours == theirs
    assert open_weights(folder).shapes == open_weights(source).shapes
    assert_acts_as_recorded(folder, recorded(N17 / "lerobot.npz")["lerobot_libero"])


@needs_reference
def test_lerobot_gives_the_same_actions_from_our_exports():
    script = Path(__file__).parents[2] / "tools" / "references" / "groot_round_trip.py"
    python = Path(os.environ["PADDLE_EMBODIED_REFERENCE_ENV"]) / "bin" / "python"
    subprocess.run([sys.executable, script, "--lerobot", python], check=True, timeout=900)


def written(name, layout, folder, *settings, robots=(ARM,), tokenizer=BACKBONE):
    """An export's small files, and the names of its files of weights. No weights are made."""
    kind = GrootN16 if "n1_6" in name else GrootN17
    family = kind(load_config(name, *settings).model, robots, tokenizer)
    statistics = {}
    for key, robot in family.robots.items():
        widths = {part: len(family.settings(key).groups(robot, part).columns) for part in ("state", "action")}
        statistics[key] = {part: Summary.of(normal(part, 50, width)) for part, width in widths.items()}
        statistics[key]["action_by_step"] = Summary.of(normal("steps", 50, family.horizon(robot), widths["action"]))
    policy, saved = build_lazily(family), []
    shapes = {name: tuple(parameter.shape) for name, parameter in policy.named_parameters()}
    tensors = upstream_tensors(own_tensors(shapes, pytest.fail), family.weight_map(policy))
    writer = next(item for item in kind.layouts if item.name == layout)
    try:
        writer.write(
            Export(family, statistics, tensors, None, lambda path, *_, **__: saved.append(path), folder), folder
        )
    except UserError:
        assert not saved
        raise
    return saved


@pytest.fixture
def cosmos_tokenizer(tmp_path_factory):
    markers = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    ids = dict(zip(markers, (151_652, 151_653, 151_655, 151_656), strict=True))
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    values = json.loads(tokenizers.Tokenizer(tokenizers.models.BPE()).to_str())
    values["model"]["vocab"] = ids
    path.write_text(json.dumps(values))
    return path


@pytest.mark.parametrize(
    ("name", "layout"), [("groot_n1_6", "groot"), ("groot_n1_7", "groot"), ("groot_n1_7", "lerobot")]
)
def test_at_the_published_size_an_export_names_only_the_hub(name, layout, cosmos_tokenizer, hub, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    assert written(name, layout, folder, tokenizer=cosmos_tokenizer) == [folder / "model.safetensors"]
    assert all(file.is_file() and str(tmp_path).encode() not in file.read_bytes() for file in folder.iterdir())
    read_back, published = open_stored(folder)[1].config, load_config(name).model
    assert dataclasses.replace(read_back, embodiment=published.embodiment) == published


def own(*settings):
    return [f"model.embodiment.{item}" for item in settings]


@pytest.mark.parametrize(
    ("name", "layout", "settings", "changes", "message"),
    [
        ("groot_n1_6_tiny", "groot", [], {}, "model.vision"),
        ("groot_n1_7_tiny", "groot", [], {"tokenizer": "builtin"}, "builtin"),
        ("groot_n1_7_tiny", "groot", ["model.stretch_to_square=true"], {}, "stretch_to_square"),
        ("groot_n1_7_tiny", "groot", own("libero_gripper=true"), {}, "libero_gripper"),
        ("groot_n1_7_tiny", "groot", own("relative=arm", "state_groups=gripper"), {}, "the group 'arm'"),
        ("groot_n1_7_tiny", "groot", [], {"robots": [ARM, dataclasses.replace(ARM, embodiment="b")]}, "same tag"),
        (
            "groot_n1_7_tiny",
            "groot",
            [],
            {"robots": [dataclasses.replace(ARM, cameras={"a": (9, 9), "b": (6, 9)})]},
            "proportions",
        ),
        (
            "groot_n1_7_tiny",
            "lerobot",
            [],
            {"robots": [dataclasses.replace(ARM, cameras={"a": (9, 9), "b": (6, 6)})]},
            "sizes",
        ),
        ("groot_n1_7_tiny", "lerobot", own("sin_cos_state=arm"), {}, "sin_cos_state"),
        ("groot_n1_7_tiny", "lerobot", own("mean_std_action=arm"), {}, "mean_std_action"),
        ("groot_n1_7_tiny", "lerobot", own("action_groups=gripper,arm"), {}, "action_groups"),
        ("groot_n1_7_tiny", "lerobot", ["model.action_horizon=50"], {}, "horizon of 50"),
        ("groot_n1_7_tiny", "lerobot", ["model.default_instruction=go"], {}, "default_instruction"),
    ],
)
def test_what_a_layout_cannot_express_is_refused_before_any_weights(name, layout, settings, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        written(name, layout, tmp_path, *settings, **changes)


def test_columns_that_never_or_rarely_move_keep_their_scaling(tmp_path):
    rows = np.tile(normal("rows", 400, 3), 2).astype(np.float64)
    rows[:, [0, 3]] = 0.7
    rows[2:, [1, 4]] = -1
    summaries = {"state": Summary.of(rows), "action": Summary.of(rows)}
    settings = own("state_columns.a=0,3", "action_columns.a=0,3", "mean_std_state=a", "mean_std_action=a")
    robot = Robot("so100", ARM.cameras, 6, 6, 30.0)
    family = GrootN17(load_config("groot_n1_7_tiny", *settings).model, [robot], BACKBONE)
    tensors = {"backbone.model.model.language_model.norm.weight": None}
    family.layouts[0].write(
        Export(family, {"so100": summaries}, tensors, None, lambda *_, **__: None, tmp_path), tmp_path
    )
    stored = open_stored(tmp_path)
    (own_again,) = stored[1].embodiments.values()
    before = family.settings("so100").scaling(robot, summaries, "q99", True)[0]
    after = own_again.config.scaling(own_again.robot, own_again.statistics, "q99", True)[0]
    values = normal("values", 5, 6)
    assert_close(after.state.forward(values), before.state.forward(values))
    assert_close(after.invert(values, None), before.invert(values, None))
    assert list(stored[1].robots["new_embodiment"].state_groups) == ["a", "columns_3_to_5"]


@pytest.mark.parametrize("layout", ["groot", "lerobot"])
def test_the_ramp_of_real_time_chunking_goes_out_and_comes_back(layout, hub, tmp_path):
    hub.add("nvidia/Cosmos-Reason2-2B", BACKBONE)
    hub.add("nvidia/GR00T-N1.7-3B", N17 / "groot")
    source = N17 / "groot" if layout == "groot" else folders.lerobot_folder("lerobot", tmp_path / "source")
    source = edited_copy(source, tmp_path / "edited", "config.json", lambda values: values.update(rtc_ramp_rate=2.5))
    folder = export(source, tmp_path / "out", layout)
    assert read(folder / "config.json")["rtc_ramp_rate"] == 2.5
    chunking = load_policy(folder, settings=["model.rtc.method=guided"]).family.config.rtc
    assert (chunking.ramp_rate, chunking.method) == (2.5, "guided")
