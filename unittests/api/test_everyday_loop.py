"""Augmentation, relative actions, validation, the best checkpoints, small LoRA checkpoints and the open-loop report."""

import json
import shutil

import numpy as np
import pytest

from paddle_embodied import export, load_config, load_policy, open_dataset, train
from paddle_embodied.api.datasets import open_run_data
from paddle_embodied.checkpoint.reading import Checkpoint, list_checkpoints
from paddle_embodied.cli import main
from paddle_embodied.core import advantage
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.registry import register_trainer
from paddle_embodied.core.sample import Draw
from paddle_embodied.data.writer import DatasetWriter
from paddle_embodied.training import Trainer
from paddle_embodied.transforms.pipeline import Pipeline
from unittests.named_values import normal, pixels
from unittests.training.runs import curves, metrics

JOINTS = ["shoulder.pos", "elbow.pos", "Gripper.pos", "wrist.pos"]
FLAGS = {"global_batch_size": 2, "train_iters": 2, "visualdl": False, "lr_warmup_iters": 0}
FRAME = pixels("frame", 64, 64, 3)


def states(episode):
    return (1000 * (1 + episode) + 2 * np.arange(40)[:, None] + normal(f"states {episode}", 40, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Three episodes far apart, in servo ticks. Each action is one tick ahead of the state."""
    path = tmp_path_factory.mktemp("arm") / "data"
    with DatasetWriter(path, 10, "arm") as writer:
        for episode in range(3):
            columns = {"observation.state": states(episode), "action": states(episode) + 1}
            frames = {"top": np.broadcast_to(FRAME, (40, 64, 64, 3))}
            writer.add_episode("lift it", columns | {"good": np.full((40, 1), episode)}, frames)
    info = json.loads((path / "meta/info.json").read_text())
    for key in ("observation.state", "action"):
        info["features"][key]["names"] = JOINTS
    (path / "meta/info.json").write_text(json.dumps(info))
    return path


def trained(dataset, folder, *settings, name="pi05_tiny", **flags):
    return train(load_config(name, *settings, dataset_path=dataset, output_dir=folder, **FLAGS | flags)).folder


def observation(policy, prompt="lift it"):
    images = dict.fromkeys(policy.metadata["robots"]["arm"]["cameras"], FRAME)
    return {"images": images, "state": states(1)[0], "prompt": prompt}


@pytest.mark.parametrize(
    "family", ["pi05", "smolvla", "groot_n1_6", "groot_n1_7", "xvla", "fastwam", "dreamzero", "cosmos3"]
)
def test_one_setting_makes_all_joints_but_the_gripper_relative(family, dataset):
    data = open_run_data(load_config(f"{family}_tiny", "data.relative_actions=true", dataset_path=dataset))
    spread = data.statistics["arm"]["action"].std
    assert (spread > 100).tolist() == [False, False, True, False]


def test_a_family_that_cannot_be_relative_names_what_it_has(dataset):
    with pytest.raises(UserError, match="cannot take data.relative_actions.*model.relative_poses"):
        open_run_data(load_config("lingbot_va_tiny", "data.relative_actions=true", dataset_path=dataset))


def test_augmentation_changes_only_what_training_sees(dataset):
    data = open_run_data(load_config("pi05_tiny", "data.augmentation.preset=openpi", dataset_path=dataset))
    pipeline = Pipeline(data.family, data.statistics, augmentation=data.config.data.augmentation)
    sample = data.train.load(0, Draw(0, 0))
    seen = [pipeline.apply(sample, rng)[0].images for rng in (None, *(Draw(0, step).rng("a") for step in (0, 0, 1)))]
    same = [np.array_equal(*(list(images.values()) for images in (seen[1], other))) for other in seen]
    assert same == [False, True, True, False] and np.array_equal(*seen[0].values(), *sample.images.values())


def test_training_augments(dataset, tmp_path):
    plain, changed = trained(dataset, tmp_path / "a"), trained(dataset, tmp_path / "b", "data.augmentation.crop=0.5")
    assert curves(plain) != curves(changed)


@pytest.fixture(scope="module")
def validated(dataset, tmp_path_factory):
    settings = ["data.relative_actions=true", "data.episodes=[0,2]", "data.validation_ids=[1]"]
    return trained(dataset, tmp_path_factory.mktemp("validated") / "run", *settings, eval_action_samples=40)


def test_validation_gives_the_served_policys_error_on_the_named_episodes(validated, dataset):
    policy, errors = load_policy(validated), []
    episode = open_dataset(dataset).episode(1)
    for step in range(40):
        policy.reset(seed=step)
        images = {camera: episode.frames(camera, [step])[0] for camera in episode.dataset.cameras}
        chunk = policy.infer({"images": images, "state": episode.states[step], "prompt": "lift it"})["actions"]
        errors.append(np.abs(chunk[: 40 - step] - episode.actions[step : step + 10]))
    assert metrics(validated)[-1]["val_action_error"] == pytest.approx(np.concatenate(errors).mean(), rel=1e-4)


def test_a_later_run_cannot_validate_on_what_was_trained_on_or_resume_with_other_actions(validated, dataset, tmp_path):
    with pytest.raises(UserError, match="data.validation_ids names 2 .* trained on"):
        trained(dataset, tmp_path / "later", "data.validation_ids=[1,2]", pretrained_checkpoint=validated)
    with pytest.raises(UserError, match="other values of model.relative_action_dims"):
        trained(dataset, trained(dataset, tmp_path / "run"), "data.relative_actions=true", resume=True)


def test_the_open_loop_report_compares_with_holding_still(validated, tmp_path, capsys):
    assert main(["eval", str(validated), "--benchmark", "open-loop", "--output-dir", str(tmp_path)]) == 0
    (row,) = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    holding = np.abs(states(1) + 1 - states(1)[::10].repeat(10, axis=0)).mean()
    assert row["episode"] == 1 and row["error_of_holding_still"] == pytest.approx(holding, rel=1e-3)
    assert f"{row['mean_absolute_error'] / holding:.1f} times that of holding still" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text()
    assert all(f"<figcaption>{joint}: error " in page for joint in JOINTS)


@register_trainer("with_given_scores")
class WithGivenScores(Trainer):
    def validate(self, steps):
        return {"val_loss": -self.step, "val_action_error": [5, 2, 4, float("nan"), 3, 9, 1, 8][self.step - 1]}


@pytest.mark.parametrize("async_save", [False, True])
def test_the_best_checkpoints_stay_beside_the_last_through_a_resume(dataset, tmp_path, async_save):
    flags = {"trainer_type": "with_given_scores", "validation_episodes": 1, "eval_interval": 1, "save_interval": 4}
    flags |= {"keep_best": 2, "keep_last": 1, "async_save": async_save}
    for steps, kept in ((6, [2, 5, 6]), (8, [2, 7, 8])):
        run = trained(dataset, tmp_path / "run", **flags, train_iters=steps, resume=steps == 8)
        assert [Checkpoint(folder).step for folder in list_checkpoints(run)] == kept
    moved = run.rename(tmp_path / "moved")
    best, seventh = load_policy(moved / "best"), load_policy(moved / "checkpoints" / "step_7")
    assert best.metadata["weights"] == seventh.metadata["weights"] != load_policy(moved).metadata["weights"]


def test_keeping_the_best_needs_something_to_compare(dataset, tmp_path):
    with pytest.raises(UserError, match="--keep-best needs held-out data"):
        trained(dataset, tmp_path, keep_best=1)


def test_lora_saves_its_frozen_weights_once_and_outlives_its_base(validated, dataset, tmp_path):
    def size(folder):
        return sum(file.stat().st_size for file in folder.glob("shard-*"))

    base = export(validated, tmp_path / "base")
    flags = {"use_lora": True, "lora_r": 1, "lora_modules_to_save": [], "save_interval": 1, "keep_last": 2}
    flags |= {"pretrained_checkpoint": base, "lr_decay_iters": 4}
    whole = trained(dataset, tmp_path / "whole", **flags, train_iters=4)
    run = trained(dataset, tmp_path / "run", **flags)
    shutil.rmtree(base)
    run = trained(dataset, run.rename(tmp_path / "moved"), **flags, train_iters=4, resume=True)
    (frozen,), last = run.glob("checkpoints/frozen_*"), run / "checkpoints" / "step_4"
    assert curves(run) == curves(whole) and size(last) < 0.1 * size(frozen)
    exported = load_policy(export(run, tmp_path / "export"))
    np.testing.assert_array_equal(*(p.infer(observation(p))["actions"] for p in (exported, load_policy(whole))))
    with pytest.raises(UserError, match=f"Put its run's checkpoints/{frozen.name} beside it"):
        load_policy(shutil.copytree(last, tmp_path / "alone" / "step_4"))


def test_serving_asks_for_good_actions_and_can_be_guided(dataset, tmp_path):
    run = trained(dataset, tmp_path / "run", "data.advantage_key=good")

    def one_step(strength, prompt="lift it"):
        policy = load_policy(run, settings=[f"model.advantage_guidance={strength}"] * (strength is not None), steps=1)
        return policy.infer(observation(policy, prompt))["actions"]

    plain, positive = one_step(0), one_step(None)
    np.testing.assert_array_equal(positive, one_step(0, "lift it" + advantage.POSITIVE))
    assert np.abs(positive - plain).max() > 1
    np.testing.assert_allclose(one_step(3), plain + 3 * (positive - plain), atol=0.05)
    with pytest.raises(UserError, match="model.advantage_guidance=0"):
        export(run, tmp_path / "export", "lerobot")
