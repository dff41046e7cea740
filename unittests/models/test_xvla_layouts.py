"""X-VLA's folders. tools/references/xvla_folder.py wrote them, and recorded LeRobot's actions."""

import functools
import json
import logging
import shutil
import sys
from types import SimpleNamespace as Fake

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from paddle_embodied import load_config, load_policy, train
from paddle_embodied.api import export
from paddle_embodied.api.policies import open_stored
from paddle_embodied.core.errors import UserError
from paddle_embodied.data.writer import DatasetWriter
from paddle_embodied.evaluation.catalog import make_benchmark
from paddle_embodied.evaluation.closed_loop import fit_to_policy
from paddle_embodied.evaluation.rollout import PolicyAdapter, Protocol, play
from unittests.named_values import named_rng, normal, pixels
from unittests.parity import assert_close
from unittests.published_folders import PUBLISHED, edited_copy, read_tensors, step_named
from unittests.reference_scripts import needs_reference, run_reference

FOLDERS = PUBLISHED / "xvla"
TOKENIZER = f"model.tokenizer={FOLDERS / 'finetuned' / 'tokenizer'}"
PREPROCESSOR = "policy_preprocessor.json"
CAMERAS = {"arm": (90, 50), "top": (60, 80)}  # the fine-tune's, in sorted order. Its own order is the reverse


def recording(name):
    return dict(np.load(FOLDERS / f"{name}.npz"))


def act(policy, seen, absent=()):
    (robot,) = policy.family.robots.values()
    names = {camera: camera.removeprefix("observation.images.") for camera in robot.active_cameras}
    images = {camera: None if name in absent else seen.get(f"images/{name}") for camera, name in names.items()}
    observation = {"images": images, "state": seen["state"], "prompt": str(seen["prompt"])}
    return policy.infer(observation, noise=seen["noise"])["actions"]


def write_dataset(path, name="so101", width=6):
    """Joint 4 never moves, and the last column is a gripper that rarely does."""
    with DatasetWriter(path, 10, name) as writer:
        for episode in range(2):
            values = named_rng(f"episode {episode}").uniform(-1, 3, (2, 60, width)).astype(np.float32)
            values[..., 4], values[..., -1] = 12.5, (np.arange(60) == 7) * episode
            frames = {f"observation.images.{camera}": pixels(camera, 60, *size, 3) for camera, size in CAMERAS.items()}
            writer.add_episode("put the cup down", {"observation.state": values[0], "action": values[1]}, frames)
    return path


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("xvla") / "data")


def trained(folder, dataset, name, *settings, **flags):
    short = {"train_iters": 1, "per_device_batch_size": 2, "num_workers": 0, "lr_warmup_iters": 0, "dtype": "float32"}
    short["loss_spike_threshold"] = 1e6  # so that no step is skipped
    return train(load_config(name, *settings, dataset_path=dataset, output_dir=folder, **short | flags)).folder


@pytest.fixture(scope="module")
def our_run(tmp_path_factory, dataset):
    folder = tmp_path_factory.mktemp("ours") / "run"
    return trained(folder, dataset, "xvla_tiny", TOKENIZER, "model.resize=pad", "model.domains.so101=5", train_iters=3)


def domains_of(run):
    return {name: own.slot for name, own in open_stored(run)[1].embodiments.items()}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("finetuned", []),
        ("libero", []),
        ("authors", ["robot.embodiment=calvin"]),
        ("authors", ["robot.embodiment=mine", "model.domains.mine=2", "robot.cameras=[image0,image1]"]),
    ],
)
def test_a_folder_gives_its_recorded_actions(name, settings):
    seen = recording(name)
    assert_close(act(load_policy(FOLDERS / name, settings=settings), seen), seen["actions"])


def test_cameras_move_up_past_an_absent_one_as_in_lerobot():
    seen = recording("finetuned")
    assert_close(act(load_policy(FOLDERS / "finetuned"), seen, absent=["top"]), seen["actions_without_top"])


def test_the_order_of_steps_in_the_published_base_model_is_read(tmp_path):
    def domain_first(pipeline):
        pipeline["steps"].insert(3, pipeline["steps"].pop(5))
        assert pipeline["steps"][3]["registry_name"] == "xvla_add_domain_id"

    folder, seen = (
        edited_copy(FOLDERS / "finetuned", tmp_path / "f", PREPROCESSOR, domain_first),
        recording("finetuned"),
    )
    assert_close(act(load_policy(folder), seen), seen["actions"])


def test_a_folder_tells_evaluation_how_to_run_it():
    (libero,), (arm,) = (open_stored(FOLDERS / name)[1].robots.values() for name in ("libero", "finetuned"))
    assert (libero.conventions.pose, libero.state_dim, libero.action_dim) == ("ee6d", 20, 20)
    assert (arm.conventions.pose, arm.conventions.replan_steps) == (None, 3)


def test_evaluation_does_what_lerobots_libero_steps_do(monkeypatch):
    """From what the simulator shows to what it is told, with no flag given."""
    seen, sent = recording("libero"), []
    position, turn = seen["simulator_state"][:3], Rotation.from_rotvec(seen["simulator_state"][3:6])
    raw = {"agentview_image": seen["images/image"][::-1, ::-1], "robot0_eye_in_hand_image": seen["images/image2"]}
    raw |= {"robot0_eef_pos": position, "robot0_eef_quat": turn.as_quat(), "robot0_gripper_qpos": np.zeros(2)}
    # robosuite's controller has its frame a quarter turn from the hand's.
    controller = Fake(ee_pos=position, ee_ori_mat=(turn * Rotation.from_euler("z", -90, degrees=True)).as_matrix())
    env = Fake(seed=int, reset=int, set_init_state=lambda _: raw, check_success=lambda: len(sent) == 15)
    env.env, env.step = Fake(robots=[Fake(controller=controller)]), lambda action: (sent.append(action) or raw,)
    task = Fake(problem_folder="a", bddl_file="b", language=str(seen["prompt"]))
    suite = Fake(get_task_names=lambda: ["t"], get_task=lambda _: task, get_task_init_states=lambda _: ["s"])
    suites = Fake(get_benchmark_dict=lambda: {"libero_spatial": lambda: suite})
    monkeypatch.setitem(sys.modules, "libero.libero", Fake(get_libero_path=str))
    monkeypatch.setitem(sys.modules, "libero.libero.envs", Fake(OffScreenRenderEnv=lambda **_: env))
    monkeypatch.setitem(sys.modules, "libero.libero.benchmark", suites)

    policy = load_policy(FOLDERS / "libero")
    session = Fake(reset=lambda seed=None: None, infer=functools.partial(policy.infer, noise=seen["noise"]))
    client = Fake(metadata=policy.metadata, session=lambda: session, **vars(session))
    asked = Protocol("libero")
    protocol, _ = fit_to_policy(asked, PolicyAdapter(client, asked).robot, streams=False)
    world = make_benchmark("libero", protocol.options)
    world.start("t", 0, 0)
    play(world, PolicyAdapter(client, protocol), "t", 0, None)

    ours, theirs = np.array(sent[10:]), seen["simulator_actions"]  # after the ten settling steps
    assert_close(ours[:, :3], theirs[:, :3])
    assert_close(Rotation.from_rotvec(ours[:, 3:6]).as_matrix(), Rotation.from_rotvec(theirs[:, 3:6]).as_matrix())
    assert ours[:, 6].tolist() == theirs[:, 6].tolist()


@pytest.mark.parametrize("settings", [[], ["robot.embodiment=mine"]])
def test_the_authors_folder_asks_for_the_domain(settings):
    with pytest.raises(UserError, match=r"robot.embodiment=.*Bridge, RT1, Calvin, libero"):
        load_policy(FOLDERS / "authors", settings=settings)


def test_the_authors_code_is_neither_fetched_nor_run(hub, tmp_path):
    folder = shutil.copytree(FOLDERS / "authors", tmp_path / "authors")
    for name in ("modeling_xvla.py", "configuration_xvla.py", "processing_xvla.py"):
        (folder / name).write_text("raise SystemExit('it was run')")
    hub.add("owner/X-VLA-Calvin", folder)
    seen = recording("authors")
    assert_close(act(load_policy("owner/X-VLA-Calvin", settings=["robot.embodiment=Calvin"]), seen), seen["actions"])
    assert not [name for name in hub.downloaded if str(name).endswith(".py")]


def test_a_fine_tune_at_rate_0_keeps_the_folders_domain_cameras_and_statistics(dataset, tmp_path):
    run = trained(tmp_path / "run", dataset, "xvla_tiny", pretrained_checkpoint=FOLDERS / "finetuned", lr_base=0)
    seen = recording("finetuned")
    assert domains_of(run) == {"so101": 4}
    assert_close(act(load_policy(run), seen), seen["actions"])


def test_a_second_fine_tune_keeps_domains_and_may_drop_a_camera(our_run, dataset, tmp_path):
    second = trained(
        tmp_path / "second",
        dataset,
        "xvla_tiny",
        "data.cameras=[observation.images.top]",
        pretrained_checkpoint=our_run,
        lr_base=0,
    )
    seen = recording("finetuned") | {"noise": normal("noise", 10, 6)}
    assert domains_of(second) == {"so101": 5}
    assert_close(act(load_policy(second), seen), act(load_policy(our_run), seen, absent=["arm"]), 1e-6)
    with pytest.raises(UserError, match=r"cannot express the empty slot of observation\.images\.arm"):
        export(second, tmp_path / "export", "lerobot")
    other = trained(tmp_path / "other", dataset, "xvla_tiny", "data.embodiment=new", pretrained_checkpoint=our_run)
    assert domains_of(other) == {"new": 6}


def test_the_authors_recipe_gives_a_new_robot_its_own_domain_and_trains_only_that_at_first(dataset, tmp_path):
    start = FOLDERS / "authors"
    run = trained(tmp_path / "run", dataset, "xvla_finetune", "model.action_mode=auto", pretrained_checkpoint=start)
    assert domains_of(run) == {"so101": 19}
    before = read_tensors(export(start, tmp_path / "before", "upstream", settings=["robot.embodiment=Bridge"]))
    after = read_tensors(export(run, tmp_path / "after", "upstream"))
    changed = {name: np.flatnonzero((after[name] != before[name]).any(-1)).tolist() for name in after}
    layers = ("action_encoder.fc", "action_encoder.bias", "action_decoder.fc", "action_decoder.bias", "soft_prompt_hub")
    assert {name: rows for name, rows in changed.items() if rows} == {
        f"model.transformer.{layer}.weight": [19] for layer in layers
    }


def test_another_robot_does_not_take_a_lerobot_folders_domain(dataset, tmp_path):
    start = FOLDERS / "libero"
    run = trained(tmp_path / "run", dataset, "xvla", "model.action_mode=auto", pretrained_checkpoint=start)
    assert domains_of(run) == {"so101": 19}


def test_a_new_robot_that_takes_bridges_domain_gets_a_warning(dataset, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        run = trained(tmp_path / "run", dataset, "xvla_tiny", "model.num_domains=30")
    assert domains_of(run) == {"so101": 0}
    assert "'so101' takes domain 0, which is Bridge's" in caplog.text
    assert load_config("xvla").model.first_free_domain == 19  # so the published size needs no warning


def test_a_folder_exported_again_is_what_lerobot_wrote(tmp_path):
    theirs, seen = FOLDERS / "finetuned", recording("finetuned")
    ours = export(theirs, tmp_path / "export", "lerobot")
    assert_close(act(load_policy(ours), seen), seen["actions"])
    assert {path.relative_to(ours) for path in ours.rglob("*") if path.name != "README.md"} == {
        path.relative_to(theirs) for path in theirs.rglob("*")
    }
    np.testing.assert_equal(read_tensors(ours), read_tensors(theirs))

    def stored(folder, name):
        return json.loads((folder / name).read_text())

    assert set(stored(ours, "config.json")) <= set(stored(theirs, "config.json"))
    for name in (PREPROCESSOR, "policy_postprocessor.json"):
        our_steps, their_steps = (
            [(step["registry_name"], set(step["config"])) for step in stored(folder, name)["steps"]]
            for folder in (ours, theirs)
        )
        assert our_steps == their_steps


def test_our_run_reads_back_from_its_export(our_run, tmp_path):
    seen = recording("finetuned") | {"noise": normal("noise", 10, 6)}
    exported = export(our_run, tmp_path / "export", "lerobot")
    assert_close(act(load_policy(exported), seen), act(load_policy(our_run), seen))


@needs_reference
@pytest.mark.parametrize(
    ("width", "settings"),
    [
        (6, []),
        (6, ["model.scaling=mean_std", "model.use_state=false", "model.views=3", "model.domain_projections=true"]),
        (10, ["model.action_mode=ee6d", "model.scaling=identity", "model.max_state_dim=20"]),
    ],
)
def test_lerobot_gives_our_actions_from_our_export(width, settings, tmp_path):
    data = write_dataset(tmp_path / "data", width=width)
    shared = (TOKENIZER, "model.resize=pad", "model.domains.so101=5")
    run = trained(tmp_path / "run", data, "xvla_tiny", *shared, *settings, train_iters=5)
    policy = load_policy(run)
    seen = recording("finetuned") | {
        "state": normal("state", width),
        "noise": normal("noise", 10, policy.family.space.width),
    }
    np.savez(tmp_path / "ours.npz", **seen | {"actions": act(policy, seen)})
    run_reference("xvla_folder.py", export(run, tmp_path / "export", "lerobot"), tmp_path / "ours.npz")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("finetuned", ["model.resize=stretch"], "model.resize=stretch"),
        ("finetuned", ["model.tokenizer=builtin", "model.language.vocab_size=300"], "builtin"),
        ("authors", ["robot.embodiment=libero", "robot.state_dim=0"], "without a state"),
        ("libero", ["model.action_mode=agibot_ee6d", "model.scaling=q99", "robot.action_dim=10"], "for one arm"),
    ],
)
def test_what_lerobot_cannot_express_is_refused(name, settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        export(FOLDERS / name, tmp_path / "export", "lerobot", settings=settings)
    assert not (tmp_path / "export").exists()


def test_a_state_too_narrow_for_lerobots_gripper_mask_is_not_exported(tmp_path):
    data = write_dataset(tmp_path / "data", width=10)
    poses = ("model.action_mode=ee6d", "model.scaling=identity", "model.resize=pad")
    with pytest.raises(UserError, match="state narrower than both arms"):
        export(trained(tmp_path / "run", data, "xvla_tiny", TOKENIZER, *poses), tmp_path / "export", "lerobot")


def setting(*path, **change):
    def edit(values):
        for key in path:
            values = values[key]
        values.update(change)

    return edit


def step_setting(name, **change):
    return lambda pipeline: step_named(pipeline, name)["config"].update(change)


def without_step(name):
    return lambda pipeline: pipeline["steps"].remove(step_named(pipeline, name))


def with_step(name):
    return lambda pipeline: pipeline["steps"].append({"registry_name": name, "config": {}})


VISION, TEXT = ("florence_config", "vision_config"), ("florence_config", "text_config")
REFUSED = [
    ("finetuned", "config.json", setting(action_mode="so101_bimanual"), "so101_bimanual"),
    ("finetuned", "config.json", setting(domain_feature_key="dataset_index"), "domain_feature_key"),
    ("finetuned", "config.json", setting(resize_imgs_with_padding=None), "resize_imgs_with_padding"),
    ("finetuned", "config.json", setting(resize_imgs_with_padding=[64, 96]), "squares of one size"),
    ("finetuned", "config.json", setting(num_experts=4), "num_experts"),
    ("finetuned", "config.json", setting(florence_config={}), "lacks `text_config`"),
    ("finetuned", "config.json", setting(*VISION, num_groups=[1, 1, 1, 1]), "num_groups"),
    ("finetuned", "config.json", setting(*VISION, patch_stride=[2, 2, 2, 2]), "patch_stride"),
    ("finetuned", "config.json", setting(*TEXT, scale_embedding=True), "scale_embedding"),
    ("finetuned", PREPROCESSOR, step_setting("tokenizer_processor", padding="longest"), "`padding` to 'longest'"),
    ("finetuned", PREPROCESSOR, step_setting("xvla_imagenet_normalize", image_keys=["top"]), "image_keys"),
    ("finetuned", PREPROCESSOR, step_setting("xvla_add_domain_id", domain_id=30), "0 to 29"),
    ("finetuned", PREPROCESSOR, without_step("xvla_imagenet_normalize"), "lacks the step xvla_imagenet_normalize"),
    ("finetuned", PREPROCESSOR, with_step("xvla_image_scale"), "xvla_image_scale"),
    ("libero", "policy_postprocessor.json", with_step("xvla_rotation_6d_to_axis_angle"), "xvla_rotation_6d"),
    ("authors", "config.json", setting(action_mode="auto", idx_for_delta=[0, 1]), "idx_for_delta"),
    ("authors", "config.json", setting(action_mode="arx_ee6d"), "arx_ee6d"),
    ("authors", "preprocessor_config.json", setting(size={"shortest_edge": 64}), "equal height and width"),
    ("authors", "preprocessor_config.json", setting(image_mean=[0.5] * 3), "image_mean"),
    ("authors", "preprocessor_config.json", setting(resample=2), "resample"),
]


@pytest.mark.parametrize(("name", "file", "edit", "message"), REFUSED, ids=[case[-1] for case in REFUSED])
def test_what_cannot_be_honoured_is_refused_by_name(name, file, edit, message, tmp_path):
    folder = edited_copy(FOLDERS / name, tmp_path / name, file, edit)
    with pytest.raises(UserError, match=message):
        open_stored(folder, ["robot.embodiment=libero"])
