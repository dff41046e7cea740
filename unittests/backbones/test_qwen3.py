"""What GR00T's parity tests, which hold these backbones to transformers, do not reach."""

import numpy as np
import paddle
import pytest

from paddle_embodied.backbones.patch_grids import Splice
from paddle_embodied.backbones.qwen3 import Qwen3Model
from paddle_embodied.backbones.qwen3_inputs import prompt_positions, rotary_angles
from paddle_embodied.backbones.sizes import Qwen3Size, Qwen3VisionSize
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.ops.arrays import to_tensors
from unittests.parity import assert_close


@pytest.mark.parametrize("qk_norm", [True, False])
def test_a_cache_continues_a_prompt(form, qk_norm):
    size = Qwen3Size(layers=2, width=16, heads=4, key_heads=2, head_size=8, mlp=24, qk_norm=qk_norm)
    model, tokens = Qwen3Model(size, 32), np.arange(9) * 3

    def run(start, end, cache):
        inputs = Splice.of(tokens[start:end], np.zeros(end - start, bool)), rotary_angles(np.arange(start, end), size)
        return model(*to_tensors(inputs), Ranges.blocks([end - start], [end], causal=True), cache=cache)

    cache = []
    assert_close(paddle.concat([run(0, 5, cache), run(5, 8, cache), run(8, 9, cache)]), run(0, 9, None))


def test_an_image_takes_up_its_longer_side():
    is_image = np.array([0, 1, 1, 1, 1, 1, 1, 0], bool)
    positions = prompt_positions(is_image, [(2, 3)])
    assert positions[[0, 1, 6, 7]].tolist() == [[0, 0, 0], [1, 1, 1], [1, 2, 3], [4, 4, 4]]
    with pytest.raises(ValueError, match="do not fill"):
        prompt_positions(is_image, [(2, 2)])


def test_sizes_that_cannot_work_are_refused():
    with pytest.raises(UserError, match="half of head_size"):
        Qwen3Size(head_size=32, rope_sections=(24, 20, 20))
    with pytest.raises(UserError, match="rising layers from 0 to 3"):
        Qwen3VisionSize(layers=4)
