import dataclasses

import numpy as np
import paddle
import pytest
import safetensors.numpy

from paddle_embodied.api.choices import load_config
from paddle_embodied.backbones.umt5_inputs import Umt5Size
from paddle_embodied.backbones.wan_dit import diffusers_names, original_names
from paddle_embodied.backbones.wan_tokens import WanSize, to_patches
from paddle_embodied.backbones.wan_vae_size import WanVaeSize
from paddle_embodied.checkpoint.matching import Matched
from paddle_embodied.checkpoint.weights import open_weights
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Draw, Robot, Sample
from paddle_embodied.models.fastwam import FastWam, FastWamConfig, processing
from paddle_embodied.models.fastwam.processing import ForEncoders, Noise, StopAfterEnd
from paddle_embodied.nn.flow import shifted
from paddle_embodied.nn.naming import upstream_names
from paddle_embodied.ops.arrays import to_tensors
from paddle_embodied.transforms.images import resize
from unittests.named_values import normal, pixels
from unittests.parity import Reference, assert_close, exported_shapes, total_loss

CAMERAS = ["observation.images.a", "observation.images.b"]
ROBOT = Robot("arm", dict.fromkeys(CAMERAS, (80, 96)), 8, 7, 10.0)
CONFIG = FastWamConfig(
    video=WanSize(3, 24, 2, 12, 28, in_channels=4, out_channels=4, text_width=10, time_width=16),
    expert_width=14,
    expert_mlp=20,
    vae=WanVaeSize(channels=4),
    text=Umt5Size(width=10),
    text_tokens=12,
    view_size=(64, 64),
    action_horizon=8,
)
LEROBOT, AUTHORS = Reference("fastwam"), Reference("fastwam_authors")
VARIANTS = ["uncond", "joint", "idm"]


def family_of(*robots, **changes):
    return FastWam(dataclasses.replace(CONFIG, **changes), robots or [ROBOT])


def loaded(family, reference=LEROBOT):
    policy = family.build_policy()
    tensors = family.weight_map(policy).tensors
    reference.load_into(policy, tensors)
    return policy, tensors


def reference_samples():
    latents, text = normal("latents", 2, 4, 3, 4, 8).transpose(0, 2, 3, 4, 1), normal("text", 2, 12, 10)
    return [
        Sample(
            state=normal("state", 2, 8)[i : i + 1],
            actions=normal("action", 2, 8, 7)[i],
            embodiment="arm",
            frame_valid=np.arange(9) < frames,
            action_valid=np.arange(8) < steps,
            extras={"latents": latents[i], "text": text[i, :words]},
        )
        for i, (frames, steps, words) in enumerate([(6, 8, 9), (5, 5, 4)])
    ]


def reference_noises():
    video, guide = ([*map(to_patches, normal(f"{n} noise", 2, 4, 3, 4, 8)[:, :, 1:])] for n in ("video", "guide"))
    actions = normal("action noise", 2, 8, 7)
    return [
        Noise(video[0], actions[0], shifted(0.1, 5), shifted(0.3, 5)),
        Noise(video[1], actions[1], shifted(0.4, 5), shifted(0.05, 5), guide[1], shifted(0.15, 5)),
    ]


def observed(samples):
    return [sample.replace(actions=None).with_extras(latents=sample.extras["latents"][:1]) for sample in samples]


def reference_observations(family):
    return to_tensors(processing.observation_batch(observed(reference_samples()), reference_noises(), family.config, 8))


@pytest.mark.parametrize("variant", VARIANTS)
def test_loss_gradients_and_actions_match(variant, form):
    reference, family = LEROBOT if variant == "uncond" else AUTHORS, family_of(variant=variant)
    policy, tensors = loaded(family, reference)
    batch = to_tensors(processing.training_batch(reference_samples(), reference_noises(), [7, 7], family.config, 8))
    loss = total_loss(policy(batch), batch.counts)
    loss.backward()
    assert_close(loss, reference[f"{variant}/loss"])
    reference.check_gradients(policy, tensors, f"{variant}/grad/")
    with paddle.no_grad():
        actions, _ = policy.predict(reference_observations(family))
    assert_close(actions, reference[f"{variant}/actions"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_unlike_robots_in_one_batch_do_not_affect_each_other(variant):
    family = family_of(ROBOT, Robot("small", {"c": (64, 64)}, 0, 3, 10.0), variant=variant)
    policy, (first, second) = loaded(family)[0], reference_samples()
    samples = [first, second.replace(embodiment="small", state=None).with_extras(latents=normal("narrow", 3, 4, 4, 4))]
    draws = [Draw(1, 2, place) for place in range(2)]

    def run(part):
        with paddle.no_grad():
            sums = policy(to_tensors(family.collate(samples[part], draws[part])))
            actions, _ = policy.predict(to_tensors(family.collate(observed(samples[part]), draws[part])))
        return paddle.stack(list(sums.values())), actions

    both, one, other = run(slice(2)), run(slice(1)), run(slice(1, 2))
    assert_close(both[0], one[0] + other[0], 1e-5)
    assert_close(both[1], paddle.concat([one[1], other[1]]), 1e-5)
    assert not family.collate(samples, draws).actions.weights[8:, 3:].any()


def test_sampling_computes_the_present_and_the_text_once():
    family = family_of()
    policy, rows = family.build_policy(), []
    for layer in (policy.video.patch_embedding, policy.action.blocks[0].cross_attn.k, policy.video.blocks[-1].ffn):
        layer.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[0]))
    with paddle.no_grad():
        policy.predict(reference_observations(family))
    assert rows == [2 * 8, (9 + 2) + (4 + 2)]  # a prompt has its words, the state and one key for all padding


def test_an_imagined_clip_starts_from_the_present_and_ignores_the_real_future():
    family, sample = family_of(), reference_samples()[0]
    policy, latents = loaded(family)[0], sample.extras["latents"]
    clips = []
    for given in (sample, sample.with_extras(latents=np.concatenate([latents[:1], -latents[1:]]))):
        with paddle.no_grad():
            clips += policy.imagine(to_tensors(family.collate([given], [Draw(0, 0)])), given)
    assert tuple(clips[0].shape) == latents.shape
    assert_close(clips[0][0], latents[0], 0)
    assert_close(clips[0], clips[1], 0)


def encoded(family, robot, images):
    sizes = {camera: family.resize(robot, camera) for camera in robot.cameras}
    sample = Sample({camera: resize(frames, *sizes[camera]) for camera, frames in images.items()})
    encode = ForEncoders(family.tokenizer, family.config, {camera: size[:2] for camera, size in sizes.items()})
    return encode.apply(sample, None).extras["latents"].inputs


def test_prompt_and_pixels_match_lerobot():
    assert [CONFIG.prompt(task) for task in ("push the block", "lift")] == LEROBOT.facts["prompts"]
    mosaic = encoded(family_of(), ROBOT, {camera: pixels(camera, 2, 9, 80, 96, 3)[0] for camera in CAMERAS})
    assert_close(mosaic[::4, ::3, ::3], LEROBOT["pixels"])


def test_robotwin_mosaic_with_an_absent_camera():
    robot = Robot("twin", dict.fromkeys(["head", "left", "right"], (48, 64)), 14, 14, 10.0)
    images = {"head": np.full((1, 48, 64, 3), 255, np.uint8), "right": np.full((1, 48, 64, 3), 153, np.uint8)}
    mosaic = encoded(family_of(robot, mosaic="robotwin"), robot, images)
    assert_close(mosaic[0, ..., 0], np.kron([[1, 1], [1, 1], [-1, 0.2]], np.ones((32, 32))))


def test_moves_stop_after_the_episode():
    sample = Sample(actions=np.ones((3, 2), np.float32), action_valid=np.array([True, True, False]))
    assert StopAfterEnd((0,)).apply(sample, None).actions.tolist() == [[1, 1], [1, 1], [0, 1]]


def test_relative_action_dims_makes_offsets_from_the_state():
    config = load_config("fastwam_tiny", "model.relative_action_dims=[0,2]").model
    (step,) = FastWam(config, [ROBOT]).action_transforms(ROBOT)
    sample = Sample(state=normal("state", 1, 8), actions=normal("action", 8, 7))
    offsets = step.apply(sample, None).actions
    assert_close(offsets, sample.actions - sample.state[0, :7] * [1, 0, 1, 0, 0, 0, 0])
    assert_close(step.invert(offsets, sample), sample.actions)


def test_the_joint_velocity_depends_on_its_time_and_not_on_earlier_calls():
    family = family_of(variant="joint", inference_steps=3)
    policy, batch = loaded(family, AUTHORS)[0], reference_observations(family)
    with paddle.no_grad():
        context, times = policy.observe(batch), policy.times()[:-1]
        forwards = [policy.velocity(batch.noise, t, context) for t in times]
        for step in (2, 0, 0, 2, 1):
            assert_close(policy.velocity(batch.noise, times[step], context), forwards[step], 0)


def test_loss_weights_and_the_guides_chance():
    def batch(**changes):
        return family_of(variant="idm", **changes).collate(reference_samples(), [Draw(0, 0, 0), Draw(0, 0, 1)])

    clean, noised = batch(guide_noise_chance=0), batch(guide_noise_chance=1, video_loss_weight=2, action_loss_weight=3)
    assert_close(noised.video.weights, 2 * clean.video.weights)
    assert_close(noised.actions.weights, 3 * clean.actions.weights)
    assert (clean.video.inputs != noised.video.inputs).any(axis=1).tolist() == [False] * 48 + [True] * 32


@pytest.mark.parametrize(("config", "key"), [(CONFIG, "shapes"), (FastWamConfig(), "published")])
def test_every_name_and_shape_maps(config, key):
    family = FastWam(config, [ROBOT])
    with paddle.LazyGuard():
        policy = family.build_policy()
    assert exported_shapes(family.weight_map(policy)) == LEROBOT.facts[key]


def matched(folder, arrays, family, whole=False):
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    policy = family.build_policy()
    shapes = {name: parameter.shape for name, parameter in policy.named_parameters()}
    return Matched(open_weights(folder), shapes, family.weight_map(policy), native=False, whole=whole)


@pytest.mark.parametrize("layout", [original_names, diffusers_names])
def test_the_action_expert_starts_from_plain_wan_as_the_authors_start_it(tmp_path, layout):
    policy, _ = loaded(family_of(), AUTHORS)
    video = dict(policy.video.named_parameters())
    wan = {
        item.names[0]: item.from_ours(video[n].numpy()) for n, item in upstream_names(policy.video, layout()).items()
    }
    found = matched(tmp_path, wan, family_of())
    expected = {name.removeprefix("start/"): item for name, item in AUTHORS.arrays.items() if name.startswith("start/")}
    for name, upstream in upstream_names(policy.action, original_names()).items():
        if f"action.{name}" not in found.fresh:
            assert_close(upstream.from_ours(found.read(f"action.{name}")), expected.pop(upstream.names[0]), 1e-5)
    assert not expected and len(found.fresh) == 6
    with pytest.raises(UserError, match="missing"):
        matched(tmp_path, wan, family_of(), whole=True)


def test_a_partial_action_expert_is_an_error(tmp_path):
    arrays = AUTHORS.weights()
    del arrays["mot.mixtures.action.blocks.1.ffn.0.weight"]
    with pytest.raises(UserError, match="1 missing"):
        matched(tmp_path, arrays, family_of())


def test_another_robot_keeps_all_but_its_own_layers(tmp_path):
    arrays = AUTHORS.weights() | {"optimizer.state.0.exp_avg": np.zeros(3, np.float32)}
    found = matched(tmp_path, arrays, family_of(dataclasses.replace(ROBOT, state_dim=0, action_dim=44)))
    assert found.fresh == ["action.action_encoder.weight", "action.head.weight", "action.head.bias"]
    assert not found.derived


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"video_frames": 8}, "5, 9, 13"),
        ({"view_size": (64, 40)}, "80 pixels wide.*divides by 32"),
        ({"view_size": (0, 64)}, "positive"),
        ({"mosaic": "robotwin", "view_size": (96, 64)}, "divides by 64"),
        ({"mosaic": "robotwin"}, "needs 3 cameras"),
        ({"delta_action_dims": (7,)}, "from 0 to 6"),
        ({"toggle_action_dims": (-1,)}, "from 0 to 6"),
        ({"prompt_template": "{task.__class__}"}, "no braces"),
        ({"vae": WanVaeSize()}, "model.vae.channels"),
        ({"text": Umt5Size()}, "model.text.width"),
    ],
)
def test_bad_settings(changes, message):
    with pytest.raises(UserError, match=message):
        family_of(**changes)
