import numpy as np
import pytest

from paddle_embodied.core.sample import Sample
from paddle_embodied.robots.statistics import Summary
from paddle_embodied.transforms import images, rotations
from paddle_embodied.transforms.vectors import Normalize, PadActions, RelativeActions


@pytest.mark.parametrize("mode", ["q99", "min_max", "mean_std", "scale", "identity"])
@pytest.mark.parametrize("seed", range(5))
def test_a_chain_of_transforms_inverts(mode, seed):
    rng = np.random.default_rng(seed)
    rows = (rng.standard_normal((400, 5)) * [1, 100, 5e-4, 0, 0] + [0, -30, 1.569, 7, 0]).astype(np.float32)
    rows[0, 4] = 1  # a gripper that moves once
    summaries = {"state": Summary.of(rows), "action": Summary.of(rows)}
    sample, trail = Sample(state=rows[9:10], actions=rows[:8]), []
    for step in (RelativeActions((0, 1), (0, 1)), Normalize.fit(summaries, mode), PadActions(5, 9)):
        trail.append((step, sample))
        sample = step.apply(sample, None)
    actions = sample.actions
    assert actions.shape == (8, 9)
    assert mode == "identity" or np.abs(actions).max() < 25
    for step, seen in reversed(trail):
        actions = step.invert(actions, seen)
    np.testing.assert_allclose(actions, rows[:8], rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(actions[:, 2], rows[:8, 2], atol=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
def test_6d_rotations_round_trip(interleaved):
    matrices = rotations.quaternion_to_matrix(np.random.default_rng(0).standard_normal((20, 10, 4)))
    found = rotations.matrix_from_6d(3 * rotations.matrix_to_6d(matrices, interleaved), interleaved)
    np.testing.assert_allclose(found, matrices, atol=1e-7)


def test_a_lost_pose_spoils_only_its_own_matrix():
    matrices = rotations.quaternion_to_matrix(np.array([[0, 0, 0, 0], [0, 0, 3, 3], [np.nan, 0, 0, 1]]))
    assert np.isnan(matrices[[0, 2]]).all()
    np.testing.assert_allclose(matrices[1] @ [1, 0, 0], [0, 1, 0], atol=1e-12)


@pytest.mark.parametrize("step", [images.Crop(0.8), images.ColorJitter()])
def test_one_draw_augments_all_views_and_serving_is_not_random(step):
    frames = np.random.default_rng(0).integers(0, 256, (2, 20, 30, 3), np.uint8)
    sample = Sample({"a": frames, "b": frames})
    drawn, fixed = step.apply(sample, np.random.default_rng(1)).images, step.apply(sample, None).images
    np.testing.assert_array_equal(drawn["a"], drawn["b"])
    np.testing.assert_array_equal(fixed["a"], step.apply(sample, None).images["a"])
    assert drawn["a"].shape == frames.shape
    assert (drawn["a"] != fixed["a"]).any()
