import numpy as np
import pytest

from paddle_embodied.nn.unipc import UniPC, noise_levels
from unittests.named_values import normal
from unittests.parity import Reference, assert_close


@pytest.mark.parametrize("steps", [1, 2, 3, 16, 30])
def test_unipc_matches_diffusers(steps):
    reference, solver, x = Reference("wan_encoders"), UniPC(noise_levels(steps, 5.0)), normal("start", 2, 6)
    assert solver.times == reference[f"unipc_times/{steps}"].tolist()
    for time in solver.times:
        x = solver.step(np.sin(3 * x + time / 200), x)
    assert_close(x, reference[f"unipc/{steps}"])
