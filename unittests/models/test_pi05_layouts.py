"""The folders in unittests/published/pi05 were written by LeRobot 0.7.1, LeRobot 0.4.4 and openpi themselves."""

import dataclasses
import json
import os
import shutil
import sys

import ml_dtypes  # noqa: F401  (the stored weights are bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from paddle_embodied import api, load_config, load_policy, train
from paddle_embodied.api.inheriting import settle_config, starting_origin
from paddle_embodied.api.origin import open_origin
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Robot, Sample
from paddle_embodied.layouts.lerobot.normalizer import exported_statistics
from paddle_embodied.layouts.lerobot.relative_actions import written_steps
from paddle_embodied.layouts.lerobot.steps import RELATIVE
from paddle_embodied.models.pi05.aloha import AdaptAloha
from paddle_embodied.models.pi05.layouts.openpi import norm_stats
from paddle_embodied.robots.statistics import Summary
from unittests.launching import ROOT, finish, start
from unittests.models.pi05_robots import acting, largest_error, record, robot_rows, write_dataset
from unittests.named_values import named_rng, normal
from unittests.paligemma_tokenizer import write_tokenizer
from unittests.published_folders import PUBLISHED, edited_copy, step_named
from unittests.reference_scripts import needs_reference
from unittests.slow import slow

STORED = PUBLISHED / "pi05"
TOKENIZER = f"model.tokenizer={STORED / 'lerobot' / 'tokenizer'}"  # the older folders name the hub's
LIBERO_ASSET = "assets/physical-intelligence/libero"
LIBERO_BY_HAND = [
    "model.action_horizon=10",
    "model.state_in_prompt=false",
    "model.relative_action_dims=[]",
    "robot.cameras=[image,wrist_image]",
]
FOLDERS = {  # the recording -> its folder, and the settings that it is opened with
    "lerobot": ("lerobot", []),
    "lerobot_0_4": ("lerobot_0_4", [TOKENIZER]),
    **{
        f"openpi_{name}": ("openpi", [TOKENIZER, f"robot.embodiment={name}"])
        for name in ("pi05_libero", "pi05_droid", "pi05_aloha")
    },
}


def error_of(policy, recording):
    return largest_error(STORED / f"{recording}.json", acting(policy))


def copy_of(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


def fine_tune(folder, start, data, *settings, model="pi05", **flags):
    flags = {"train_iters": 1, "lr_base": 0, "global_batch_size": 1, "num_workers": 0, "dtype": "float32"} | flags
    config = load_config(model, *settings, pretrained_checkpoint=start, dataset_path=data, output_dir=folder, **flags)
    return train(config).folder


@pytest.fixture
def openpi_fine_tune(tmp_path):
    """As openpi's trainer leaves it, with the statistics of one robot."""
    folder = copy_of("openpi", tmp_path)
    for asset in ("droid", "trossen"):
        shutil.rmtree(folder / "assets" / asset)
    return folder


@pytest.mark.parametrize("recording", FOLDERS)
def test_an_upstream_folder_gives_its_own_loaders_actions(recording):
    name, settings = FOLDERS[recording]
    assert error_of(load_policy(STORED / name, settings=settings), recording) <= 1e-4


@pytest.mark.parametrize("todays", ["model.prompt_state_dim=0", "model.image_border=-1"])
def test_lerobot_0_4_needs_its_padded_state_and_its_border(todays):
    assert error_of(load_policy(STORED / "lerobot_0_4", settings=[TOKENIZER, todays]), "lerobot_0_4") > 1e-3


def test_empty_cameras_are_left_out_unless_a_rename_fills_them(tmp_path):
    (robot,) = load_policy(STORED / "lerobot").metadata["robots"].values()
    assert list(robot["cameras"]) == ["observation.images.top", "observation.images.hand"]
    assert robot["conventions"]["replan_steps"] == 4

    def fill(pipeline):
        pipeline["steps"][0]["config"]["rename_map"] = {"side": "observation.images.empty_camera_0"}

    folder = edited_copy(STORED / "lerobot", tmp_path / "copy", "policy_preprocessor.json", fill)
    (robot,) = load_policy(folder).metadata["robots"].values()
    assert list(robot["cameras"])[2:] == ["side"]


def test_a_camera_of_the_base_model_that_the_dataset_lacked_is_not_asked_for(tmp_path):
    def add_camera(config):
        config["input_features"]["observation.images.right_wrist_0_rgb"] = {"type": "VISUAL", "shape": [3, 224, 224]}

    folder = edited_copy(STORED / "lerobot", tmp_path / "copy", "config.json", add_camera)
    path = folder / "policy_preprocessor_step_3_normalizer_processor.safetensors"
    seen = {f"observation.images.{name}.mean": np.ones((3, 1, 1), np.float32) for name in ("top", "hand")}
    save_file(load_file(path) | seen, path)
    assert error_of(load_policy(folder), "lerobot") <= 1e-4


def test_the_relative_step_is_read_under_its_earlier_name(tmp_path):
    folder = copy_of("lerobot", tmp_path)
    path = folder / "policy_preprocessor.json"
    path.write_text(path.read_text().replace("relative_actions_processor", "delta_actions_processor"))
    assert error_of(load_policy(folder), "lerobot") <= 1e-4


def test_an_openpi_folder_asks_for_what_its_config_holds(openpi_fine_tune):
    with pytest.raises(UserError) as error:
        load_policy(openpi_fine_tune, settings=[TOKENIZER])
    for setting in ("robot.embodiment", *(item.partition("=")[0] for item in LIBERO_BY_HAND)):
        assert f"{setting}=" in str(error.value)
    assert error_of(load_policy(openpi_fine_tune, settings=[TOKENIZER, *LIBERO_BY_HAND]), "openpi_pi05_libero") <= 1e-4


def test_openpis_converter_gives_the_horizon_and_may_leave_the_statistics_behind(openpi_fine_tune, tmp_path):
    converted = {"action_dim": 32, "action_horizon": 10, "paligemma_variant": "gemma_2b", "precision": "bfloat16"}
    (openpi_fine_tune / "config.json").write_text(json.dumps(converted))
    shutil.move(openpi_fine_tune / "assets", tmp_path)
    settings = [TOKENIZER, *LIBERO_BY_HAND[1:]]
    with pytest.raises(UserError, match=r"robot\.statistics=.*norm_stats\.json"):
        load_policy(openpi_fine_tune, settings=settings)
    settings.append(f"robot.statistics={tmp_path / LIBERO_ASSET / 'norm_stats.json'}")
    assert error_of(load_policy(openpi_fine_tune, settings=settings), "openpi_pi05_libero") <= 1e-4


@pytest.mark.parametrize(("given", "horizon"), [([], 10), (["model.action_horizon=50"], 50)])
def test_a_fine_tune_is_told_what_it_inherits_from_a_converted_base(given, horizon, tmp_path, caplog):
    base = copy_of("openpi", tmp_path)
    (base / "config.json").write_text(json.dumps({"action_horizon": 10, "paligemma_variant": "gemma_2b"}))
    config = load_config("pi05", TOKENIZER, *given, pretrained_checkpoint=base, dataset_format="dummy")
    with caplog.at_level("INFO", "paddle_embodied"):
        assert settle_config(config, starting_origin(config)).model.action_horizon == horizon
    assert ("The horizon here is 10, and model.action_horizon=50 would" in caplog.text) == (not given)
    assert ("model.action_horizon=10 (not 50)" in caplog.text) == (not given)
    assert (
        "its own settings: model.relative_action_dims=[] model.adapt_to_pi=false model.state_in_prompt=true"
        in caplog.text
    )


def test_a_named_config_holds_over_the_converters_horizon(tmp_path, caplog):
    base = copy_of("openpi", tmp_path)
    (base / "config.json").write_text(json.dumps({"action_horizon": 10, "paligemma_variant": "gemma_2b"}))
    assert error_of(load_policy(base, settings=FOLDERS["openpi_pi05_aloha"][1]), "openpi_pi05_aloha") <= 1e-4
    assert "The horizon here is 50, and model.action_horizon=10 would" in caplog.text


@pytest.mark.parametrize(("family", "scaling"), [("pi05", "q99"), ("pi0", "mean_std")])
def test_a_config_without_scaling_has_lerobots_default_and_asks_for_statistics(family, scaling, tmp_path):
    stored = PUBLISHED / family / "lerobot"
    folder = edited_copy(stored, tmp_path / "copy", "config.json", lambda config: config.pop("normalization_mapping"))
    for file in folder.glob("policy_*"):
        file.unlink()
    assert open_origin(folder, "policy").model["scaling"] == scaling
    with pytest.raises(UserError, match=r"robot\.statistics="):
        load_policy(folder)


def test_openpi_folders_that_cannot_be_used_are_refused(openpi_fine_tune):
    with pytest.raises(UserError, match="not those of a robot with 14 state"):
        load_policy(openpi_fine_tune, settings=[TOKENIZER, "robot.embodiment=pi05_aloha"])


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config.json", lambda c: c.update(use_proprioceptive_memory=True), "from the oldest state"),
        ("config.json", lambda c: c.update(max_period=10.0), "max_period"),
        ("config.json", lambda c: c.update(rtc_config={"jacobian": True}), "rtc_config"),
        ("config.json", lambda c: c.update(image_resolution=[224, 224]), "image_resolution"),
        ("config.json", lambda c: c.update(from_the_future=1), "from_the_future"),
        ("policy_preprocessor.json", lambda p: p["steps"].append({"class": "os.system"}), "os.system"),
        ("policy_preprocessor.json", lambda p: p["steps"].pop(4), "pi05_prepare_state"),
        ("policy_preprocessor.json", lambda p: p["steps"].insert(1, p["steps"].pop(4)), "before"),
        (
            "policy_preprocessor.json",
            lambda p: step_named(p, "tokenizer_processor")["config"].update(task_key="x"),
            "task_key",
        ),
        ("policy_preprocessor.json", lambda p: p["steps"][0]["config"].update(rename_map="x"), "rename_map"),
        ("policy_postprocessor.json", lambda p: p["steps"][0]["config"].update(eps=[]), "eps"),
        ("policy_postprocessor.json", lambda p: p["steps"].pop(1), "absolute_actions_processor"),
    ],
)
def test_what_a_lerobot_folder_asks_and_we_cannot_do_is_refused(tmp_path, file, change, named):
    folder = edited_copy(STORED / "lerobot", tmp_path / "copy", file, change)
    with pytest.raises(UserError, match=named):
        load_policy(folder)


def test_a_fine_tune_of_a_lerobot_folder_starts_where_it_ended_and_may_drop_a_camera(tmp_path):
    write_dataset(
        tmp_path / "data",
        {"observation.images.hand": (90, 70), "observation.images.top": (48, 64)},
        8,
        7,
        frames=12,
        still=0.5,
    )
    first = fine_tune(tmp_path / "first", STORED / "lerobot", tmp_path / "data")
    assert error_of(load_policy(first), "lerobot") <= 1e-4
    second = fine_tune(tmp_path / "second", first, tmp_path / "data", "data.cameras=[observation.images.hand]")
    cameras, whole = {"observation.images.hand": (90, 70)}, acting(load_policy(first))

    def without_top(frames, *rest):
        return whole(frames | {"observation.images.top": None}, *rest)

    record(tmp_path / "dropped.json", cameras, robot_rows("state", 8), without_top, (6, 32))
    assert largest_error(tmp_path / "dropped.json", acting(load_policy(second))) <= 1e-6


def test_the_libero_recipe_goes_on_from_openpis_checkpoint(openpi_fine_tune, tmp_path):
    write_dataset(tmp_path / "data", {"image": (256, 256), "wrist_image": (270, 480)}, 8, 7, frames=3, still=0.25)
    run = fine_tune(tmp_path / "run", openpi_fine_tune, tmp_path / "data", TOKENIZER, model="pi05_libero")
    assert error_of(load_policy(run), "openpi_pi05_libero") <= 1e-4


def test_a_fine_tune_may_keep_one_of_an_openpi_bases_assets(tmp_path):
    write_dataset(tmp_path / "data", {"front": (32, 48)}, 8, 8, frames=3, still=0.25)
    settings = [TOKENIZER, "data.embodiment=droid"]
    run = fine_tune(tmp_path / "run", STORED / "openpi", tmp_path / "data", *settings, statistics="checkpoint")
    stored = json.loads((STORED / "openpi/assets/droid/norm_stats.json").read_text())["norm_stats"]
    assert load_policy(run).pipeline.statistics["droid"]["action"].q01.tolist() == stored["actions"]["q01"][:8]


@pytest.mark.parametrize("project", ["lerobot", "openpi"])
def test_a_base_model_trains_with_the_datas_statistics_and_is_not_served_bare(tmp_path, project):
    base = STORED / "openpi"
    if project == "lerobot":
        base = copy_of("lerobot_base", tmp_path)
        shutil.copy(STORED / "openpi" / "model.safetensors", base)
    with pytest.raises(UserError, match=r"robot\.statistics="):
        load_policy(base, settings=[TOKENIZER])
    states = write_dataset(tmp_path / "data", {"front": (32, 48)}, 5, 4, frames=8)
    policy = load_policy(fine_tune(tmp_path / "run", base, tmp_path / "data", TOKENIZER))
    config = policy.family.config
    assert (config.action_horizon, config.prompt_state_dim, config.image_border, config.expert_width) == (50, 0, -1, 16)
    np.testing.assert_allclose(policy.pipeline.statistics["arm"]["state"].mean, states.mean(0), rtol=1e-5)
    stored = load_file(base / "model.safetensors")["paligemma_with_expert.paligemma.lm_head.weight"]
    np.testing.assert_array_equal(policy.policy.embed_tokens.weight.numpy(), stored.astype(np.float32))


def test_from_the_hub_a_refusal_comes_before_the_weights_are_downloaded(hub, tmp_path):
    def add_memory(config):
        config["use_proprioceptive_memory"] = True

    hub.add("someone/memory", edited_copy(STORED / "lerobot", tmp_path / "copy", "config.json", add_memory))
    hub.add("someone/openpi", STORED / "openpi")
    for name, refusal in (("someone/memory", "use_proprioceptive_memory"), ("someone/openpi", "robot.embodiment")):
        with pytest.raises(UserError, match=refusal):
            load_policy(name)
    assert "model.safetensors" not in hub.downloaded
    hub.add("someone/libero", STORED / "lerobot_0_4")
    hub.add("google/paligemma-3b-pt-224", STORED / "lerobot" / "tokenizer")
    assert error_of(load_policy("someone/libero"), "lerobot_0_4") <= 1e-4


def shapes(folder):
    return {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}


def test_a_lerobot_export_has_what_lerobots_own_folder_has(tmp_path):
    theirs, ours = STORED / "lerobot", api.export(STORED / "lerobot", tmp_path / "out", "lerobot")
    assert error_of(load_policy(ours), "lerobot") <= 1e-4
    assert shapes(ours) == shapes(theirs)
    assert {path.name for path in theirs.rglob("*")} <= {path.name for path in ours.rglob("*")}
    our_config, their_config = (json.loads((folder / "config.json").read_text()) for folder in (ours, theirs))
    differing = {key for key, value in our_config.items() if value != their_config[key]}
    assert differing == {"input_features", "push_to_hub", "relative_exclude_joints"}
    for file in ("policy_preprocessor.json", "policy_postprocessor.json"):
        our_steps, their_steps = (json.loads((folder / file).read_text())["steps"] for folder in (ours, theirs))
        for our_step, their_step in zip(our_steps, their_steps, strict=True):
            assert our_step | {"config": set(our_step["config"])} == their_step | {"config": set(their_step["config"])}


def test_an_openpi_export_has_what_openpis_own_folder_has(tmp_path):
    name, settings = FOLDERS["openpi_pi05_aloha"]
    ours = api.export(STORED / name, tmp_path / "out", "openpi", settings=settings)
    assert error_of(load_policy(ours), "openpi_pi05_aloha") <= 1e-4
    assert shapes(ours) == shapes(STORED / name)
    paths = (ours / "assets/pi05_aloha/norm_stats.json", STORED / "openpi/assets/trossen/norm_stats.json")
    our_figures, their_figures = (json.loads(path.read_text())["norm_stats"] for path in paths)
    assert our_figures.keys() == their_figures.keys()
    for key, figures in their_figures.items():
        assert our_figures[key].keys() == figures.keys()
        for figure, values in figures.items():
            np.testing.assert_allclose(our_figures[key][figure], values[:14], atol=2e-6)


@pytest.fixture(scope="module")
def own_run(tmp_path_factory):
    """Its sizes are not the published ones, and its data has a flat and a rarely moving dimension."""
    folder = tmp_path_factory.mktemp("own")
    states = write_dataset(folder / "data", {"front": (48, 64), "wrist": (64, 40)}, 8, 7)
    settings = [f"model.tokenizer={write_tokenizer(folder / 'tokenizer', 2048)}", "model.vision.image_size=224"]
    flags = {"dataset_path": folder / "data", "output_dir": folder / "run", "train_iters": 2, "global_batch_size": 1}
    run = train(load_config("pi05_tiny", *settings, "model.relative_action_dims=[0,3]", **flags)).folder
    policy = load_policy(run)
    record(folder / "actions.json", policy.family.robots["arm"].cameras, states, acting(policy), (10, 7))
    return run


@pytest.mark.parametrize("layout", ["lerobot", "openpi"])
def test_an_export_of_our_own_run_reads_back_with_nothing_asked(own_run, tmp_path, layout, caplog):
    out = api.export(own_run, tmp_path / "out", layout)
    assert "only at the published size, and this policy differs in model.vision" in caplog.text
    assert ("resizes by bilinear_8bit" in caplog.text) == (layout == "openpi")
    assert largest_error(own_run.parent / "actions.json", acting(load_policy(out))) <= 1e-4


@pytest.mark.parametrize("layout", ["lerobot", "openpi"])
def test_an_export_keeps_the_settings_of_real_time_chunking(own_run, tmp_path, layout, caplog):
    wanted = {"overlap": 4, "schedule": "exp", "max_guidance": 3.0, "max_delay": 2, "method": "guided"}
    settings = [f"model.rtc.{key}={value}" for key, value in wanted.items()]
    out = api.export(own_run, tmp_path / "out", layout, settings=settings)
    assert open_origin(out, "policy").model["rtc"] == wanted
    assert ("openpi has no real-time chunking" in caplog.text) == (layout == "openpi")


@pytest.mark.parametrize(
    ("layout", "settings", "named"),
    [
        ("lerobot", ["model.tokenizer=builtin"], "model.tokenizer=builtin"),
        ("openpi", ["model.tokenizer=builtin"], "model.tokenizer=builtin"),
        ("lerobot", ["model.prompt_state_dim=32"], "model.prompt_state_dim"),
        ("openpi", ["model.image_border=-3"], "model.image_border"),
        ("lerobot", ["model.state_in_prompt=false", "model.prompt_format=openpi"], "model.prompt_format"),
        ("openpi", ["model.state_in_prompt=false"], "model.prompt_format"),
    ],
)
def test_what_a_layout_cannot_express_is_refused_and_nothing_is_left(own_run, tmp_path, layout, settings, named):
    with pytest.raises(UserError, match=f"cannot express.*{named}"):
        api.export(own_run, tmp_path / "out", layout, settings=settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("names", "excluded"),
    [
        (("pan", "lift", "claw"), ["claw"]),
        (("j10", "j11", "j1"), ["absolute", "gripper"]),
        ((), ["absolute", "gripper"]),
    ],
)
def test_relative_dimensions_are_exported_by_the_robots_names_if_those_tell_them_apart(names, excluded):
    step = written_steps((0, 1), Robot("arm", {}, 3, 3, 10.0, action_names=names))[RELATIVE]
    assert step.config["exclude_joints"] == excluded
    assert [any(word in name for word in excluded) for name in step.config["action_names"]] == [False, False, True]


def test_openpi_takes_only_its_own_image_size(tmp_path):
    with pytest.raises(UserError, match=r"cannot express.*image_size"):
        api.export(STORED / "lerobot", tmp_path / "out", "openpi")


def test_a_resting_state_stays_in_its_bin_under_lerobots_float32():
    rng = named_rng("resting")
    rest, reach = rng.uniform(-300, 300, 1000).astype(np.float32), rng.uniform(0.01, 90, 1000)
    summary = dataclasses.replace(
        Summary.of(np.stack([rest, rest + reach])), q01=np.float64(rest), q99=np.float64(rest)
    )
    figures = exported_statistics(summary, "q99", "state")
    scaled = 2 * (rest - figures["q01"]) / (figures["q99"] - figures["q01"]) - 1
    assert scaled.dtype == np.float32
    assert 0 <= scaled.min() <= scaled.max() < 2 / 256


def test_openpi_puts_a_resting_state_in_our_bin_and_can_scale_it_back():
    rows = np.float64(robot_rows("state", 4)) * 0.7 + 0.11
    stored = norm_stats(dict.fromkeys(("state", "action"), Summary.of(rows)), "q99")["norm_stats"]
    low, high = np.array(stored["state"]["q01"]), np.array(stored["state"]["q99"]) + 1e-6
    scaled = (rows[0] - low) / (high - low) * 2 - 1
    assert 0 <= scaled[1:3].min() <= scaled[1:3].max() < 2 / 256
    np.testing.assert_allclose((scaled + 1) / 2 * (high - low) + low, rows[0], atol=1e-8)


def test_alohas_targets_are_the_inverse_of_its_actions():
    transform = AdaptAloha.of(Robot("aloha", {}, 14, 14, 50.0))
    sample = Sample(state=np.full((1, 14), 0.5, np.float32), actions=normal("aloha", 5, 14))
    np.testing.assert_allclose(
        transform.invert(transform.apply(sample, None).actions, sample), sample.actions, atol=1e-6
    )
    with pytest.raises(UserError, match=r"model\.adapt_to_pi=false"):
        AdaptAloha.of(Robot("arm", {}, 8, 7, 10.0))


@needs_reference
def test_lerobots_own_loader_takes_policies_trained_here():
    python = f"{os.environ['PADDLE_EMBODIED_REFERENCE_ENV']}/bin/python"
    status, output = finish(start([sys.executable, ROOT / "tools/references/pi05_exports.py", python]))
    assert status == 0, output
    assert output.count("every tensor was loaded") == 6


@slow
def test_the_main_job_runs_at_a_small_size(tmp_path):
    script = [ROOT / "tools/benchmarks/pi05_main_job.py", ROOT / "examples/metaworld/demos"]
    status, output = finish(start([sys.executable, *script, "--small", "--scratch", tmp_path]), timeout=600)
    assert status == 0, output
    reported = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
    assert [row["stage"] for row in reported if "stage" in row] == ["build", "train", "serve", "export"]
    assert reported[-1]["tensors_as_lerobot_asks"] == len(shapes(STORED / "lerobot"))
