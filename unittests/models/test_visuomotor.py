"""ACT and Diffusion Policy, against what LeRobot computed from its own folders."""

import dataclasses
import functools
import json
import shutil

import numpy as np
import pytest

from paddle_embodied import UserError, export, load_config, load_policy, train
from paddle_embodied.api.policies import open_stored
from paddle_embodied.checkpoint.reading import Checkpoint
from paddle_embodied.core.sample import Draw, Sample
from paddle_embodied.ops.arrays import to_array, to_tensors
from paddle_embodied.serving.history import History
from paddle_embodied.training.losses import SAMPLES, mean_losses, term_weights, weighted_loss
from unittests.models import visuomotor_cases as cases
from unittests.models.visuomotor_cases import ENVIRONMENT, STATE
from unittests.models.visuomotor_folders import reference_of, tensors_of, whole_folder
from unittests.named_values import normal
from unittests.parity import assert_close
from unittests.published_folders import PUBLISHED, edited_copy, read_tensors, write_tensors
from unittests.reference_scripts import needs_reference, run_reference
from unittests.training.runs import curves, launch_runs, metrics, run

CASES = ["act/cameras", "act/ensemble", "diffusion/cameras", "diffusion/shared", "diffusion/keypoints"]
FLAGS = {"dataset_format": "dummy", "train_iters": 2, "global_batch_size": 2, "visualdl": False, "num_workers": 0}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    yield functools.cache(lambda name: whole_folder(name, root / name))
    shutil.rmtree(root)


def input_shapes(folder):
    features = json.loads((folder / "config.json").read_text())["input_features"]
    return {key: feature["shape"] for key, feature in features.items()}


def ours(features):
    """The frames, and the state with the environment's after it."""
    state = np.concatenate([features[key] for key in (STATE, ENVIRONMENT) if key in features], axis=-1)
    return {key: frames for key, frames in features.items() if frames.dtype == np.uint8}, state


def episode(policy, shapes):
    """The action of each step, with the noise that LeRobot's `select_action` was given."""
    (robot,), history, waiting, actions = policy.family.robots.values(), History(policy), [], []
    for step in range(cases.STEPS):
        images, state = ours(cases.features_of(f"step {step}", shapes))
        history.add({"images": images, "state": state})
        if not waiting:
            request, noises = policy.prepare(history.observation()), {}
            batch = policy.family.collate([request.sample], [request.draw])
            if hasattr(batch, "noise"):
                count = policy.family.config.inference_steps
                drawn = np.array([cases.noise_of(step, draw, *batch.noise.shape) for draw in range(count + 1)])
                noises = {"noise": drawn[0], "fresh_noise": None if batch.fresh_noise is None else drawn[1:]}
            chunk = policy.finish(request, *policy.predict([request], noises))["actions"]
            waiting = list(chunk[: robot.conventions.replan_steps])
        actions.append(waiting.pop(0))
    return np.array(actions)


def training_batch(policy, name, shapes):
    family = policy.family
    config, (robot,) = family.config, family.robots.values()
    shapes = shapes | dict.fromkeys(robot.cameras if config.image_size else (), (3, *(config.image_size or ())))
    steps = getattr(config, "observation_steps", 1)
    images, states = ours(cases.features_of(name, shapes, cases.SAMPLES, steps))
    samples = [
        Sample(
            {key: frames[i] for key, frames in images.items()}, states[i], actions, "", robot.embodiment, None, valid
        )
        for i, (actions, valid) in enumerate(zip(*cases.targets_of(name, config.action_horizon, 4), strict=True))
    ]
    samples = [policy.pipeline.apply(sample, None)[0] for sample in samples]
    if config.model_type == "diffusion":
        return family.batch(samples, normal("noise", cases.SAMPLES, config.action_horizon, 4), np.array(cases.LEVELS))
    batch = family.training_batch(samples, [Draw(0, 0)] * cases.SAMPLES)
    noise = normal("noise", *batch.targets.style_noise.shape)
    return dataclasses.replace(batch, targets=dataclasses.replace(batch.targets, style_noise=noise))


@pytest.mark.parametrize("name", CASES)
def test_loss_gradients_and_running_statistics_match_lerobot(name, folder_of, form):
    reference, policy = reference_of(name), load_policy(folder_of(name))
    network, batch = policy.policy, training_batch(policy, reference.facts["batch"], input_shapes(folder_of(name)))
    network.train()
    sums, counts = network(to_tensors(batch)), batch.counts | {SAMPLES: cases.SAMPLES}
    weighted_loss(sums, term_weights(counts, 1)).backward()
    assert_close(mean_losses({term: float(value) for term, value in sums.items()}, counts)["loss"], reference["loss"])
    wanted = {key: cells for key, cells in reference.arrays.items() if key.startswith(("grad/", "after/"))}
    largest = max(cells[0] for key, cells in wanted.items() if key.startswith("grad/"))
    tensors = policy.family.weight_map(network).tensors
    for path, parameter in network.named_parameters():
        kind, values = ("after", parameter) if parameter.stop_gradient else ("grad", parameter.grad)
        if (key := f"{kind}/{tensors[path].names[0]}") in wanted or kind == "grad":
            found = cases.thinned(tensors[path].from_ours(to_array(values)))
            assert_close(found, wanted.pop(key), floor=1e-6 * largest * (kind == "grad"), name=key)
    assert not wanted


@pytest.mark.parametrize("name", [*CASES, "act/old", "diffusion/old"])
def test_a_folder_acts_as_in_lerobot(name, folder_of):
    found = episode(load_policy(folder_of(name)), input_shapes(folder_of(name)))
    np.testing.assert_allclose(found, reference_of(name)["actions"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["act/old", "diffusion/cameras"])
def test_an_export_has_lerobots_tensors_and_acts_the_same(name, folder_of, tmp_path):
    exported = export(folder_of(name), tmp_path / "out", "lerobot")
    found, wanted = read_tensors(exported), {key: x for key, x in tensors_of(name).items() if ".buffer_" not in key}
    assert found.keys() == wanted.keys()
    for key, values in wanted.items():
        assert_close(found[key], values * ("num_batches" not in key), 1e-6, name=key)  # which no result depends on
    actions = episode(load_policy(exported), input_shapes(exported))
    np.testing.assert_allclose(actions, reference_of(name)["actions"], atol=1e-4, rtol=0)


EXPORTS = {
    "act": ("act", "model.image_size=null model.environment_dims=3 model.pixel_std=[0.2,0.3,0.4,0.5,0.6,0.7]"),
    "act_ensemble": ("act", "model.temporal_ensemble=0.1 model.vae_layers=0 data.cameras=[] model.environment_dims=2"),
    "diffusion": ("diffusion", "model.resnet_norm=batch model.environment_dims=2 model.noise.predicts=noise"),
    "diffusion_keypoints": ("diffusion", "data.cameras=[] model.environment_dims=6 model.noise.sampler=ddim"),
}


@needs_reference
def test_lerobot_loads_our_runs_and_acts_as_we_do(tmp_path):
    for label, (family, settings) in EXPORTS.items():
        config = load_config(
            f"{family}_tiny",
            "model.resnet={depth: 18, width: 64}",
            *settings.split(),
            output_dir=tmp_path / "runs" / label,
            lr_base=1e-4,
            **FLAGS,
        )
        exported = export(folder := train(config).folder, tmp_path / label, "lerobot")
        np.save(exported.with_suffix(".npy"), episode(load_policy(folder), input_shapes(exported)))
    run_reference("visuomotor.py", *(tmp_path / label for label in EXPORTS))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("act/cameras", "replace_final_stride_with_dilation", True),
        ("act/cameras", "feedforward_activation", "glu"),
        ("act/cameras", "n_obs_steps", 2),
        ("act/cameras", "vision_backbone", "resnext50_32x4d"),
        ("diffusion/shared", "beta_schedule", "sigmoid"),
        ("diffusion/shared", "crop_shape", 84),
        ("diffusion/shared", "crop_ratio", 0),
        ("diffusion/shared", "something_new", 1),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, key, value, tmp_path):
    folder = edited_copy(PUBLISHED / name, tmp_path / "edited", "config.json", lambda keys: keys.update({key: value}))
    with pytest.raises(UserError, match=key):
        open_stored(folder)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("act_tiny", "model.environment_dims=9", "data.state_keys"),
        ("act_tiny", "model.pixel_mean=[0.5]", "three numbers"),
        ("act_tiny", "model.temporal_ensemble=0.01 data.relative_actions=true", "cannot average relative"),
        ("act_tiny", "model.resnet_weights=imagenet", "no ImageNet weights"),
        ("act", "", "timm/resnet18.tv_in1k"),  # which this hub lacks
        ("diffusion", "model.resnet_norm=group", "model.resnet_weights=random"),
        ("diffusion_tiny", "model.crop=[40,50]", "larger than the frames"),
        ("diffusion_tiny", "model.action_horizon=6", "multiple of 4"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_step_1(name, settings, message, hub, tmp_path):
    with pytest.raises(UserError, match=message):
        train(load_config(name, *settings.split(), output_dir=tmp_path, **FLAGS))


@pytest.mark.parametrize(
    ("name", "resnets"), [("act", ["backbone"]), ("diffusion", ["cameras.0.resnet", "cameras.1.resnet"])]
)
def test_every_resnet_starts_from_imagenet(name, resnets, hub, tmp_path, caplog):
    prefix = "model.backbone."  # LeRobot's ACT keeps torchvision's names
    stored = {key.removeprefix(prefix): x for key, x in tensors_of("act/old").items() if key.startswith(prefix)}
    (tmp_path / "timm").mkdir()
    write_tensors(tmp_path / "timm", stored | {"fc.bias": np.zeros(1000), "bn1.num_batches_tracked": np.zeros(())})
    hub.add("timm/resnet18.tv_in1k", tmp_path / "timm")
    settings = ["model.resnet={depth: 18, width: 64}", "model.resnet_weights=imagenet"]
    settings += ["model.resnet_norm=batch"] * (name == "diffusion")
    flags = FLAGS | {"train_iters": 1, "lr_base": 0, "min_lr": 0, "save_training_state": False}
    with caplog.at_level("INFO", "paddle_embodied"):
        folder = train(load_config(f"{name}_tiny", *settings, output_dir=tmp_path / "run", **flags)).folder
    assert "the backbone timm/resnet18.tv_in1k" in caplog.text
    weights = Checkpoint(folder / "checkpoints" / "step_1")
    for path in resnets:
        kernel = weights.read(f"{path}.layer4.1.unit2.conv.weight")
        np.testing.assert_array_equal(kernel.transpose(3, 2, 0, 1), stored["layer4.1.conv2.weight"])
        np.testing.assert_array_equal(
            weights.read(f"{path}.layer2.0.shortcut.norm.bias"), stored["layer2.0.downsample.1.bias"]
        )


@pytest.mark.parametrize("name", ["act_tiny", "diffusion_tiny"])
def test_another_robot_keeps_all_weights_but_those_of_its_widths(name, tmp_path, caplog):
    first = train(load_config(name, output_dir=tmp_path / "first", **FLAGS)).folder
    other = ["data.dummy.state_dim=3", "data.dummy.action_dim=2", "data.dummy.cameras=1"]
    flags = FLAGS | {"lr_base": 0, "min_lr": 0, "pretrained_checkpoint": first}
    second = train(load_config(name, *other, output_dir=tmp_path / "second", **flags)).folder
    before, after = (Checkpoint(path / "checkpoints" / "step_2") for path in (first, second))
    fresh = [key for key in after.shapes if not np.array_equal(before.read(key), after.read(key))]
    assert 0 < len(fresh) < len(after.shapes) / 8
    assert all(before.shapes[key] != after.shapes[key] for key in fresh)
    assert "These start from random values" in caplog.text


def test_a_further_camera_starts_from_the_first_ones_encoder(tmp_path):
    first = train(load_config("diffusion_tiny", "data.dummy.cameras=1", output_dir=tmp_path / "first", **FLAGS)).folder
    flags = FLAGS | {"lr_base": 0, "min_lr": 0, "pretrained_checkpoint": first, "output_dir": tmp_path / "second"}
    second = train(load_config("diffusion_tiny", "data.embodiment=other", **flags)).folder
    before, after = (Checkpoint(path / "checkpoints" / "step_2") for path in (first, second))
    name = "cameras.{}.resnet.stem.conv.weight"
    np.testing.assert_array_equal(after.read(name.format(1)), before.read(name.format(0)))


def test_the_divergence_is_logged_beside_its_weighted_loss(tmp_path):
    run("act_tiny", ["model.kl_weight=3"], FLAGS | {"output_dir": tmp_path})
    row = metrics(tmp_path)[-1]
    assert row["kl_loss"] == pytest.approx(3 * row["kl"])
    assert row["loss"] == pytest.approx(row["action_loss"] + row["kl_loss"])


def test_three_ranks_at_stage_3_give_the_one_process_run(tmp_path):
    """With ACT's dropout and VAE, and with Diffusion Policy's random crops and live batch norms."""
    families = {"act_tiny": [], "diffusion_tiny": ["model.resnet_norm=batch", "model.noise.predicts=noise"]}
    flags = FLAGS | {"train_iters": 4, "global_batch_size": 5, "lr_base": 1e-4, "lr_warmup_iters": 0}
    sharded = flags | {"sharding_stage": 3, "recompute": True}
    launch_runs(
        3,
        tmp_path / "launch",
        [(name, own, sharded | {"output_dir": tmp_path / name}) for name, own in families.items()],
    )
    for name, own in families.items():
        run(name, own, flags | {"output_dir": tmp_path / f"{name}_alone"})
        np.testing.assert_allclose(curves(tmp_path / name), curves(tmp_path / f"{name}_alone"), rtol=1e-4)
    three, one = (
        Checkpoint(tmp_path / name / "checkpoints" / "step_4") for name in ("diffusion_tiny", "diffusion_tiny_alone")
    )
    for key in (key for key in one.shapes if key.endswith(("._mean", "._variance"))):
        assert_close(three.read(key), one.read(key), name=key)
