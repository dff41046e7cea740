"""What examples/pusht.yaml adds to Diffusion Policy."""

import dataclasses
import json

import numpy as np
import pytest

from paddle_embodied import UserError, load_config, load_policy, train
from paddle_embodied.cli import main
from paddle_embodied.core.sample import Sample
from paddle_embodied.models.diffusion.schedule import NoiseSchedule, sample
from paddle_embodied.transforms.pushing import Pushing
from unittests.data.test_replay_buffer import write
from unittests.launching import ROOT
from unittests.named_values import named_rng, normal
from unittests.parity import assert_close
from unittests.training.runs import metrics

RECIPE = ROOT / "examples/pusht.yaml"


def test_velocities_and_trailing_steps_are_those_of_diffusers():
    recorded = np.load(ROOT / "unittests/references/diffusion_sampling.npz")
    schedule = NoiseSchedule(predicts="velocity", sampler="ddim", spacing="trailing")
    actions, noise, steps = normal("actions", 3, 4, 2), normal("noise", 3, 4, 2), schedule.steps(4)
    assert_close(schedule.wanted(actions, noise, np.array([0, 40, 99])), recorded["velocity"])
    assert_close(sample(lambda x, i: np.sin(x + steps[i].level), noise, steps, [], None), recorded["sampled"])


def scene(move=lambda points: points, turn=lambda angles: angles):
    """The transform for a goal, and a sample, after all points and angles have been changed alike."""
    pushers, poses, targets = normal("pushers", 2, 2), normal("poses", 3, 3), normal("targets", 4, 2)
    poses = np.hstack([move(poses[:, :2]), turn(poses[:, 2:])])
    state = np.hstack([move(pushers), poses[:2]])
    return Pushing(tuple(poses[2])), Sample(state=state, actions=move(targets), present_row=1)


def test_a_push_looks_the_same_wherever_it_happens():
    rotation = np.array([[np.cos(2), np.sin(2)], [-np.sin(2), np.cos(2)]])
    (pushing, seen), (other, moved) = scene(), scene(lambda points: points @ rotation + 7, lambda angles: angles + 2)
    here, there = pushing.apply(seen, None), other.apply(moved, None)
    assert_close(there.state, here.state)
    assert_close(there.actions, here.actions)
    assert_close(other.invert(here.actions, moved), moved.actions)


def test_a_flipped_sample_is_that_of_the_scene_in_a_mirror():
    (pushing, seen), (other, mirrored) = scene(), scene(lambda points: points * [-1, 1], np.negative)
    rng, flipping = named_rng("flips"), dataclasses.replace(pushing, mirror=True)
    plain, wanted = flipping.apply(seen, None), other.apply(mirrored, None)
    flipped = [own for _ in range(40) if not np.array_equal((own := flipping.apply(seen, rng)).state, plain.state)]
    assert 10 < len(flipped) < 30
    assert_close(flipped[0].state, wanted.state)
    assert_close(flipped[0].actions, wanted.actions)


def test_strictness_enlarges_only_the_close_up_and_only_when_serving():
    pushing, seen = scene()
    strict, served = dataclasses.replace(pushing, near=(9, 9), strictness=3), seen.replace(actions=None)
    assert_close(strict.apply(served, None).state, dataclasses.replace(pushing, near=(3, 3)).apply(seen, None).state)
    assert_close(strict.apply(seen, None).state, dataclasses.replace(pushing, near=(9, 9)).apply(seen, None).state)


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    """The pusher heads for the object."""
    states = 256 + 80 * normal("states", 60, 5)
    path = tmp_path_factory.mktemp("demos") / "demos.zarr"
    return write(path, {"state": states, "action": (states[:, :2] + states[:, 2:4]) / 2}, ends=[30, 60])


def test_the_recipe_learns_and_plays_an_episode(demos, tmp_path):
    pytest.importorskip("gym_pusht")
    flags = {"train_iters": 60, "log_interval": 10, "validation_episodes": 1, "eval_samples": 8, "visualdl": False}
    run = train(load_config(RECIPE, dataset_path=demos, output_dir=tmp_path / "run", **flags)).folder
    losses = [row["loss"] for row in metrics(run) if "loss" in row]
    assert losses[-1] < 0.7 * losses[0]
    arguments = ["--benchmark", "pusht", "--episodes", "1", "--output-dir", tmp_path / "eval", "max_steps=20"]
    assert main(["eval", run, *arguments]) == 0
    row = json.loads((tmp_path / "eval/results.jsonl").read_text())
    assert row["steps"] == 20 and row["video"] and "score" in row

    seen = {"state": [100, 100, 200, 200, 1], "step": 0}
    for temperature, repeats in ((0, True), (1, False)):
        policy = load_policy(run, settings=[f"model.noise.temperature={temperature}"])
        assert np.array_equal(policy.infer(seen)["actions"], policy.infer(seen)["actions"]) == repeats


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.kernel=3", "leave out its kernel"),
        ("data.state_keys=[action]", "has 2 and 2"),
        ("data.relative_actions=true", "Leave out relative actions"),
    ],
)
def test_what_does_not_go_with_it(setting, message, demos, tmp_path):
    with pytest.raises(UserError, match=message):
        train(load_config(RECIPE, setting, dataset_path=demos, output_dir=tmp_path / "run"))
