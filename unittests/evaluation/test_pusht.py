"""PushT's adapter against the environment as LeRobot makes it."""

import numpy as np
import pytest

from paddle_embodied.evaluation.benchmark import Status, TrainedRobot
from paddle_embodied.evaluation.catalog import make_benchmark
from paddle_embodied.evaluation.closed_loop import fit_to_policy
from paddle_embodied.evaluation.rollout import Protocol
from paddle_embodied.robots.conventions import Conventions

pytest.importorskip("gym_pusht")
gymnasium = pytest.importorskip("gymnasium")


@pytest.mark.parametrize(
    ("cameras", "width", "kind"),
    [(["img"], 2, "pixels_agent_pos"), ([], 5, "state"), ([], 18, "environment_state_agent_pos")],
)
def test_a_policy_sees_what_lerobot_would_show_it(cameras, width, kind):
    protocol, _ = fit_to_policy(Protocol("pusht"), TrainedRobot(cameras, width, 2, Conventions()), streams=False)
    world, theirs = make_benchmark("pusht", protocol.options), gymnasium.make("gym_pusht/PushT-v0", obs_type=kind)
    world.start("pusht", 3, protocol.seed)
    _, info = theirs.reset(seed=1003)
    rewards = []
    for _ in range(12):
        target = (info["block_pose"][:2] + 256) / 2
        world.step(target)
        seen, reward, _, _, info = theirs.step(target)
        rewards.append(reward)
    parts = {"state": seen} if kind == "state" else dict(seen)
    images, state, _ = world.observe()
    np.testing.assert_array_equal(list(images.values()), [parts.pop("pixels")] if cameras else [])
    np.testing.assert_allclose(state, np.concatenate([parts[key] for key in sorted(parts)]), rtol=1e-6)
    assert world.details()["score"] == pytest.approx(max(rewards), abs=1e-4) and max(rewards) > 0
    assert world.step_limit("pusht") == theirs.spec.max_episode_steps
    assert world.picture(world.observe()).shape == (96, 96, 3)


@pytest.mark.parametrize(("offset", "status"), [(0.5, Status.SUCCESS), (3, Status.RUNNING)])
def test_success_needs_95_percent(offset, status):
    world = make_benchmark("pusht", {})
    world.start("pusht", 0, 1)
    world._env.agent.position, world._env.block.angle = (20, 20), np.pi / 4
    world._env.block.position = (256 + offset, 256)
    assert world.step(np.array([20.0, 20.0])) == status
