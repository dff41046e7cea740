import dataclasses

import numpy as np
import paddle
import pytest

from paddle_embodied import load_config
from paddle_embodied.api.encoders import Encoders
from paddle_embodied.checkpoint.matching import Matched
from paddle_embodied.core.encoders import Encode
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Draw, Robot, Sample, seeded
from paddle_embodied.models.dreamzero import DreamZero
from paddle_embodied.models.dreamzero.config import RelativeToBlock
from paddle_embodied.models.dreamzero.mosaics import find_mosaic
from paddle_embodied.models.dreamzero.processing import Compose, Noise, block_frames
from paddle_embodied.ops.arrays import to_tensors
from paddle_embodied.robots.statistics import Summary
from paddle_embodied.transforms.pipeline import Pipeline
from unittests.named_values import normal, pixels
from unittests.parity import assert_close

ARM = Robot("arm", {"front": (32, 32)}, 5, 7, 10.0)
CART = Robot("cart", {"left": (32, 32), "right": (32, 32)}, 0, 2, 10.0)


def tiny(*settings, robots=(ARM,)):
    return DreamZero(load_config("dreamzero_tiny", "model.block_frames=2", *settings).model, robots)


def prepared(family, robot, blocks):
    """A training clip as `collate` finds it."""
    summaries = {
        name: {"action": Summary.of(normal("actions", 50, item.action_dim))} for name, item in family.robots.items()
    }
    sample = Sample(
        {camera: pixels(camera, 1 + 8 * blocks, 32, 32, 3) for camera in robot.cameras},
        normal("state", blocks, robot.state_dim) if robot.state_dim else None,
        normal("action", 8 * blocks, robot.action_dim),
        f"move the {robot.embodiment} " * blocks,
        robot.embodiment,
    )
    return Encode(Encoders(family).features).apply(Pipeline(family, summaries).apply(sample, None)[0], None)


def test_clips_of_other_lengths_and_sizes_do_not_affect_each_other():
    family = tiny(robots=(ARM, CART))
    policy, samples = family.build_policy(), [prepared(family, ARM, 2), prepared(family, CART, 1)]
    draws = [Draw(0, 0, place) for place in range(2)]
    batch = family.collate(samples, draws)
    alone = [policy(to_tensors(family.collate([sample], [draw]))) for sample, draw in zip(samples, draws, strict=True)]
    for term, together in policy(to_tensors(batch)).items():
        assert_close(together, alone[0][term] + alone[1][term], 1e-5)
    assert batch.counts == {"dynamics": 5 + 3, "action": 16 + 8}
    assert len(batch.tokens.patches) == (5 + 3) * 2 + (3 + 1) * 4  # no padding, and no last clean block


@pytest.mark.parametrize(("steps_left", "blocks"), [(25, 1), (48, 1), (49, 2), (500, 4)])
def test_a_window_holds_whole_blocks_and_a_closing_frame(steps_left, blocks):
    family = DreamZero(load_config("dreamzero").model, [ARM])
    window = family.window(ARM, steps_left, seeded(0))
    assert family.min_steps(ARM) == 25
    assert window.frames == tuple(range(0, 24 * blocks + 1, 3))
    assert window.states == (0, 24, 48, 72)[:blocks]
    assert window.actions == tuple(range(24 * blocks))


def test_actions_are_offsets_from_their_own_blocks_state():
    sample, step = Sample(state=normal("state", 2, 5), actions=normal("action", 6, 7)), RelativeToBlock.of((1, 2), ARM)
    wanted = sample.actions.copy()
    wanted[:3, 1:3] -= sample.state[0, 1:3]
    wanted[3:, 1:3] -= sample.state[1, 1:3]
    assert_close(step.apply(sample, None).actions, wanted)
    assert_close(step.invert(wanted, sample), sample.actions)


def test_a_frame_after_each_action_is_thinned_to_the_frames_of_training():
    steps = np.arange(1, 25)
    assert block_frames(steps, 8).tolist() == [1, *range(3, 25, 3)]


def test_cameras_must_send_equally_many_frames():
    family = tiny(robots=(CART,))
    compose = Compose(family.config, family.tokenizer, family.mosaic(CART), tuple(CART.cameras), 1)
    with pytest.raises(UserError, match="as many frames"):
        compose.apply(Sample({"left": pixels("left", 4, 16, 32, 3), "right": pixels("right", 1, 16, 32, 3)}), None)


def test_an_absent_camera_is_black():
    view = pixels("view", 1, 4, 6, 3)
    np.testing.assert_array_equal(
        find_mosaic("libero", []).join([None, view]), np.concatenate([0 * view, view], axis=2)
    )


@pytest.mark.parametrize("decoupled", [False, True])
def test_noise_levels(decoupled):
    config = tiny(f"model.decouple_video_action_noise={decoupled}").config
    sample = Sample(actions=np.zeros((16, 1)), extras={"latents": np.zeros(5)})
    draws = [Noise.draw(sample, config, seeded(index)) for index in range(400)]
    frames, actions = np.array([x.frame_levels for x in draws]), np.array([x.action_levels for x in draws])
    np.testing.assert_array_equal(frames[:, 1::2], frames[:, 2::2])
    assert (frames[:, 0] != frames[:, 1]).mean() > 0.9
    assert (actions == frames[:, 1::2].repeat(8, axis=1)).all() != decoupled
    assert frames.mean() == pytest.approx(250 if decoupled else 500, abs=25)
    assert actions.mean() == pytest.approx(500, abs=25)


def test_a_preview_sees_only_the_first_frame():
    family = tiny()
    policy, sample = family.build_policy(), prepared(family, ARM, 2)
    latents = sample.extras["latents"]
    blind = sample.with_extras(latents=np.concatenate([latents[:1], 0 * latents[1:]]))
    with paddle.no_grad():
        (dreamt,), (again,) = policy.imagine(None, sample), policy.imagine(None, blind)
    assert dreamt.shape == latents.shape
    np.testing.assert_array_equal(dreamt[0], latents[0])
    np.testing.assert_array_equal(dreamt, again)


@pytest.mark.parametrize(("in_channels", "loads"), [(4, True), (12, False)])
def test_only_a_model_without_first_frame_channels_may_start_without_image_attention(in_channels, loads):
    """Wan2.2's files have none. In Wan2.1's its absence is damage."""
    family = tiny(f"model.dit.in_channels={in_channels}")
    policy = family.build_policy()
    mapping, shapes = family.weight_map(policy), {name: item.shape for name, item in policy.named_parameters()}
    wan = {item.names[1]: item.shape for name, item in mapping.tensors.items() if "dit." in name and "img" not in name}
    weights = dataclasses.make_dataclass("Weights", ["path", "shapes", "changes"])("wan", wan, {})
    if loads:
        assert len(Matched(weights, shapes, mapping, native=False, whole=False).found) == len(wan)
    else:
        with pytest.raises(UserError, match=r"missing.*img_emb"):
            Matched(weights, shapes, mapping, native=False, whole=False)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.mosaic=droid", "left exterior, right exterior, wrist.*model.mosaic=row"),
        ("model.mosaics={arn: gr1}", "Did you mean 'arm'"),
        ("model.view_size=[32, 40]", "must divide by 16"),
        ("model.view_size=[0, 32]", "must be positive"),
        ("model.max_action_dim=6", "Raise model.max_action_dim"),
        ("model.max_state_dim=4", "Raise model.max_state_dim"),
        ("model.action_horizon=12", "multiple of 8"),
        ("model.min_blocks=3", "must not exceed max_blocks"),
        ("model.reused_steps=[0]", "reused_steps"),
        ("model.text.width=16", "text_width must be 16"),
        ("model.dit.in_channels=8", "in_channels must be 4, or 12"),
    ],
)
def test_bad_settings_are_refused(setting, message):
    with pytest.raises(UserError, match=message):
        tiny(setting)
