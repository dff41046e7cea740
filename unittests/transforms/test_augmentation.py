import numpy as np
import pytest

from paddle_embodied.core.config import Augmentation
from paddle_embodied.core.sample import Sample
from paddle_embodied.transforms.images import ColorJitter, Crop
from paddle_embodied.transforms.pipeline import MoveViews, augmented

RAMP = np.broadcast_to(np.arange(100, dtype=np.float32)[None, None, :, None], (2, 50, 100, 3))


def moved(seed, **amounts):
    return MoveViews(**amounts).apply(Sample({"top": RAMP, "left_wrist": RAMP}), np.random.default_rng(seed)).images


def test_a_crop_keeps_its_share_at_a_random_place_inside_the_frame():
    rows = [moved(seed, crop=0.8, rotation=0)["top"][0, 0, :, 0] for seed in range(50)]
    np.testing.assert_allclose([np.ptp(row) for row in rows], 0.8 * 99, atol=0.2)
    assert min(row[0] for row in rows) < 2 and max(row[-1] for row in rows) > 97


def test_a_turn_stays_within_its_limit_and_spares_wrist_views():
    views = [moved(seed, crop=1, rotation=5) for seed in range(50)]
    angles = [np.degrees(np.arcsin((view["top"][0, 45, 50, 0] - view["top"][0, 5, 50, 0]) / 40)) for view in views]
    assert -5.1 < min(angles) < -4 and 4 < max(angles) < 5.1
    assert all(view["left_wrist"] is RAMP and np.array_equal(*view["top"]) for view in views)


@pytest.mark.parametrize(
    ("own", "settings", "wanted"),
    [
        ([Crop(0.9)], {}, [Crop(0.9)]),
        ([], {"preset": "openpi", "rotation": 0}, [MoveViews(0.95, 0), ColorJitter(0.3, 0.4, 0.5, 0)]),
        ([ColorJitter(0.2, 0.2, 0.2, 0)], {"hue": 0.1, "contrast": 0}, [ColorJitter(0.2, 0, 0.2, 0.1)]),
    ],
)
def test_the_settings_join_the_familys_own_steps(own, settings, wanted):
    assert augmented(own, Augmentation(**settings)) == wanted
