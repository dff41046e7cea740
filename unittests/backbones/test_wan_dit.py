import dataclasses

import numpy as np
import paddle
import pytest

from paddle_embodied.backbones import wan_tokens
from paddle_embodied.backbones.wan_dit import WanDiT, diffusers_names, original_names
from paddle_embodied.backbones.wan_tokens import WAN21_I2V_14B, TextRows, TokenRows, WanSize, owner_ranges
from paddle_embodied.core.ranges import Ranges
from paddle_embodied.nn.naming import upstream_names
from paddle_embodied.nn.positions import Angles
from paddle_embodied.ops.arrays import to_tensors
from unittests.named_values import normal
from unittests.parity import Reference, assert_close

TINY = WanSize(2, 32, 2, 16, 40, in_channels=6, out_channels=6, text_width=12, time_width=16)
SIZES = {"2.2": TINY, "2.1": dataclasses.replace(TINY, in_channels=9, out_channels=4, image_width=10)}
SIGMAS = {"2.2": [0, 0.3, 0.3, 0, 0.85, 0.125], "2.1": [0.3] * 3 + [0.85] * 3}
RADIANS = wan_tokens.grid_radians(wan_tokens.grid_positions(3, 2, 3), 16)


@pytest.fixture(scope="module")
def reference():
    return Reference("wan_dit")


def loaded(reference, version):
    dit = WanDiT(SIZES[version])
    tensors = upstream_names(dit, diffusers_names())
    reference.load_into(dit, tensors, f"weights/{version}")
    return dit, tensors


@pytest.mark.parametrize("version", SIZES)
def test_output_and_gradients_match_diffusers(reference, version, form):
    dit, tensors = loaded(reference, version)
    prompts, runs = TextRows.of([8, 3], 8 if version == "2.2" else 512), [(18, 0), (18, 1)]
    layout = TokenRows(
        np.repeat(np.arange(6, dtype=np.int32), 6),
        Angles.of(np.tile(RADIANS, (2, 1))),
        Ranges.blocks([18, 18]),
        owner_ranges(runs, prompts.key_lengths),
        owner_ranges(runs, [5, 5]),
    )
    words = normal("text", 2, 512, 12)
    patches = np.concatenate([*map(wan_tokens.to_patches, normal("latents", 2, dit.size.in_channels, 3, 4, 6))])
    image = normal("image", 10, 10) if version == "2.1" else None
    context = dit.context(*to_tensors((np.concatenate([words[0, :8], words[1, :3]]), prompts, image)))
    patches, layout, features = to_tensors((patches, layout, wan_tokens.time_features(SIGMAS[version], 16)))
    time = dit.time(features)
    x, _ = dit(dit.patch_embedding(patches), time.modulation, context, layout)
    output = dit.head(x, time.embedding, layout.groups)
    output.square().mean().backward()
    clips = paddle.stack([wan_tokens.from_patches(clip, 4, 6) for clip in paddle.split(output, 2)])
    assert_close(clips, reference[f"{version}/output"])
    reference.check_gradients(dit, tensors, f"{version}/grad/")


def test_a_cache_and_unfinished_tokens_change_nothing(reference):
    dit, _ = loaded(reference, "2.2")
    prompt, x = TextRows.of([3], 8), paddle.to_tensor(normal("x", 18, 32))
    context = dit.context(*to_tensors((normal("text", 3, 12), prompt)), reuse=True)
    modulation = dit.time(paddle.to_tensor(wan_tokens.time_features([0.4], 16))).modulation

    def run(start, end, spans, **options):
        groups, texts = np.zeros(end - start, np.int32), owner_ranges([(end - start, 0)], prompt.key_lengths)
        layout = to_tensors(TokenRows(groups, Angles.of(RADIANS[start:end]), Ranges(spans), texts))
        return dit(x[start:end], modulation, context, layout, **options)

    whole, _ = run(0, 18, [(0, 6, 0, 6), (6, 18, 0, 18)])
    nothing, cache = run(0, 6, [(0, 6, 0, 6)], outputs=0)
    assert nothing is None
    assert_close(run(6, 18, [(0, 12, 0, 18)], past=cache, outputs=5)[0], whole[6:11])


@pytest.mark.parametrize(("version", "size"), [("2.2", WanSize()), ("2.1", WAN21_I2V_14B)])
def test_published_names_and_shapes(reference, version, size):
    with paddle.LazyGuard():
        tensors = upstream_names(WanDiT(size), diffusers_names())
    assert {item.names[0]: list(item.shape) for item in tensors.values()} == reference.facts[f"published/{version}"]


def test_original_names_are_those_that_diffusers_converts(reference):
    holder = paddle.nn.LayerDict({"dit": WanDiT(dataclasses.replace(SIZES["2.1"], layers=1))})
    tensors = upstream_names(holder, original_names("dit."), diffusers_names("dit."))
    assert {item.names[0]: item.names[-1] for item in tensors.values()} == reference.facts["original"]
