import dataclasses

import numpy as np
import paddle
import pytest

from paddle_embodied.api.choices import load_config
from paddle_embodied.api.encoders import Encoders
from paddle_embodied.backbones.umt5_inputs import Umt5Size
from paddle_embodied.backbones.wan_tokens import WanSize, to_patches
from paddle_embodied.backbones.wan_vae_size import WanVaeSize
from paddle_embodied.core.encoders import Encode
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Draw, Robot, Sample
from paddle_embodied.models.lingbot_va import LingBotVA, LingBotVAConfig
from paddle_embodied.models.lingbot_va.actions import RelativePoses, ToChannels
from paddle_embodied.models.lingbot_va.clips import Clip, Noise, training_batch
from paddle_embodied.nn import flow
from paddle_embodied.ops.arrays import to_tensors
from paddle_embodied.robots.statistics import Summary
from paddle_embodied.serving.paddle_runner import PaddleRunner
from paddle_embodied.transforms.pipeline import Pipeline
from paddle_embodied.transforms.rotations import quaternion_to_matrix
from unittests.models.lingbot_va_cases import CASES, PROMPTS
from unittests.named_values import normal
from unittests.parity import Reference, assert_close, exported_shapes, total_loss

SIZES = {
    "dit": WanSize(layers=2, width=24, heads=2, head_size=12, mlp=28, text_width=16, time_width=8),
    "vae": WanVaeSize(width=4, decoder_width=4, blocks=1),
    "text": Umt5Size(layers=1, width=16, heads=2, head_size=8, mlp=24, vocab_size=512),
}
ARM = Robot("arm", {"front": (48, 40), "wrist": (48, 40)}, 8, 7, 10.0)


def unit_summary(width):
    return Summary.of(np.repeat([[-1.0], [1.0]], 50, axis=0) * np.ones(width))


class Loaded:
    """A case's family, with the reference's weights in the policy and in its encoders."""

    def __init__(self, name, **changes):
        self.case, self.reference = case, reference = CASES[name], Reference(f"lingbot_va_{name}")
        self.config = LingBotVAConfig(**SIZES, **case.settings | changes)
        width = len(self.config.action_channels)
        robot = Robot("arm", dict.fromkeys(case.cameras, case.camera_size), width, width, 10.0)
        self.family = family = LingBotVA(self.config, [robot])
        self.policy = policy = family.build_policy()
        self.tensors = family.weight_map(policy).tensors
        reference.load_into(policy, self.tensors)
        policy.encoders = Encoders(family)
        for key, encoder in family.encoders.items():
            reference.load_into(policy.encoders[key], encoder.weight_map(policy.encoders[key]).tensors, key)
        self.pipeline = Pipeline(family, {"arm": {"action": unit_summary(width)}})
        self.pipeline.steps["arm"].append(Encode(policy.encoders.features))

    def sample(self, index):
        case = self.case
        images, actions = case.images(f"clip{index}", 4 * case.frames[index] - 3), case.actions(index)
        raw = Sample(images, None, actions[self.config.actions_per_frame :], PROMPTS[index], "arm")
        return self.pipeline.apply(raw, None)[0]

    def clip(self, index):
        config, case, sample = self.config, self.case, self.sample(index)
        # LeRobot's policy takes actions as they are, with no scaling and none put in front.
        sample.actions[:, config.action_channels] = case.actions(index)
        clip = Clip.draw(sample, np.random.default_rng(0), dataclasses.replace(config, empty_prompts=0))
        frames, size = case.frames[index], sample.extras["tiling"].size
        noises = {
            kind: Noise(
                flow.table(config.video_shift)[case.steps(index, kind)],
                to_patches(normal(f"clip{index}{kind}", 48, frames, *size)).reshape(clip.video.shape),
            )
            for kind in ("video", "history")
        }
        values = normal(f"clip{index}action", 30, frames, config.actions_per_frame).transpose(1, 2, 0)
        return dataclasses.replace(
            clip,
            video_noise=noises["video"],
            history_noise=noises["history"] if case.has_noisy_history(index) else None,
            action_noise=Noise(flow.table(config.action_shift)[case.steps(index, "action")], values),
        )

    def runner(self):
        return PaddleRunner(self.policy, self.family, self.pipeline)

    def observation(self, name, count):
        state = np.tile([0, 0, 0, 0, 0, 0, 1, 0], 2)[: len(self.config.action_channels)]
        return {"images": self.case.images(name, count), "state": state, "prompt": PROMPTS[0]}


@pytest.mark.parametrize("name", CASES)
def test_loss_and_gradients_of_uneven_clips_match_lerobot(name, form):
    loaded = Loaded(name)
    batch = training_batch([loaded.clip(0), loaded.clip(1)], loaded.case.chunk, loaded.case.window, loaded.config)
    loss = total_loss(loaded.policy(to_tensors(batch)), batch.counts)
    loss.backward()
    assert_close(loss, loaded.reference["loss"])
    loaded.reference.check_gradients(loaded.policy, loaded.tensors)


@pytest.mark.parametrize("name", CASES)
def test_four_closed_loop_chunks_match_lerobot(name, form):
    loaded = Loaded(name)
    case, config, memory, done, previous = loaded.case, loaded.config, None, 0, 1
    episode = case.images("episode", sum(case.chunk_steps))
    for chunk, steps in enumerate(case.chunk_steps):
        seen = {camera: frames[done + 1 - previous : done + 1] for camera, frames in episode.items()}
        sample, invert = loaded.pipeline.apply(Sample(seen, instruction=PROMPTS[0], embodiment="arm"), None)
        batch = loaded.family.collate([sample], [Draw(0, chunk)])
        batch = dataclasses.replace(
            batch,
            video_noise=normal(f"video{chunk}", 1, 48, config.chunk_frames, *batch.tiling.size),
            noise=normal(f"action{chunk}", 30, batch.noise.shape[1]).T.copy()[None],
        )
        with paddle.no_grad():
            actions, memory = loaded.policy.predict(to_tensors(batch), memory)
        assert_close(invert(actions[0].numpy()), loaded.reference["actions"][done : done + steps], name=f"{chunk}")
        done, previous = done + steps, steps


@pytest.mark.parametrize(("sizes", "key"), [(SIZES, "shapes"), ({}, "published")])
def test_every_name_and_shape_maps(sizes, key):
    family, expected = LingBotVA(LingBotVAConfig(**sizes), [ARM]), Reference("lingbot_va_libero").facts[key]
    with paddle.LazyGuard():
        mapping = family.weight_map(family.build_policy())
    assert exported_shapes(mapping) == expected
    authors = {name.removeprefix("transformer.") for name in expected} | {"patch_embedding.weight"}
    assert {name for name in authors if not mapping.is_ignored(name)} == {t.names[1] for t in mapping.tensors.values()}


def test_an_episode_needs_every_image_and_survives_a_bad_call():
    loaded = Loaded("libero")
    first, second = loaded.observation("first", 1), loaded.observation("second", 12)
    runner, undisturbed = loaded.runner(), loaded.runner()
    assert runner.infer(first)["actions"].shape == undisturbed.infer(first)["actions"].shape == (12, 7)
    with pytest.raises(UserError, match="each of the last 12 actions, and got 8"):
        runner.infer(loaded.observation("second", 8))
    with pytest.raises(UserError, match="began with the cameras"):
        runner.infer(second | {"images": second["images"] | {loaded.case.cameras[1]: None}})
    assert np.array_equal(runner.infer(second)["actions"], undisturbed.infer(second)["actions"])
    assert runner.infer(first)["actions"].shape == (12, 7)


def test_served_poses_start_from_the_episodes_first_state():
    loaded, found = Loaded("robotwin", relative_poses=(0, 8)), []
    for shift in (0, 2):
        runner, first = loaded.runner(), loaded.observation("first", 1)
        first["state"][8] += shift
        runner.infer(first)
        found.append(runner.infer(loaded.observation("second", 16))["actions"])
    assert_close(found[1] - found[0], np.tile(2.0 * (np.arange(16) == 8), (32, 1)))


def test_imagining_sees_only_the_first_frame():
    loaded = Loaded("robotwin")
    sample = loaded.sample(1)
    real = sample.extras["views"]
    other = sample.with_extras(views=[np.concatenate([view[:1], -view[1:]]) for view in real])
    with paddle.no_grad():
        imagined, again = (loaded.policy.imagine(None, item) for item in (sample, other))
    for found, repeated, wanted in zip(imagined, again, real, strict=True):
        assert found.shape == wanted.shape and np.array_equal(found, repeated)
        assert np.array_equal(found[0], wanted[0])


@pytest.mark.parametrize(("name", "absent"), [("libero", 0), ("robotwin", 0), ("robotwin", 2)])
def test_an_absent_camera_is_black_and_moves_no_other(name, absent):
    loaded = Loaded(name)
    seen, camera = loaded.observation("first", 1), loaded.case.cameras[absent]
    without, black = (
        loaded.runner().infer(seen | {"images": seen["images"] | {camera: frames}})["actions"]
        for frames in (None, 0 * seen["images"][camera])
    )
    assert np.array_equal(without, black)


def test_relative_action_dims_is_answered_with_the_reason():
    with pytest.raises(UserError, match="reads no state.*model.relative_poses"):
        load_config("lingbot_va_tiny", "model.relative_action_dims=[0]")


def test_relative_poses():
    poses, step = normal("poses", 5, 8), RelativePoses((0,))
    poses[:, 3:7] /= np.linalg.norm(poses[:, 3:7], axis=1, keepdims=True)
    relative, matrices = step.apply(Sample(actions=poses), None).actions, quaternion_to_matrix(poses[:, 3:7])
    assert_close(relative[0], [0, 0, 0, 0, 0, 0, 1, poses[0, 7]])
    assert_close(relative[:, :3], poses[:, :3] - poses[0, :3])
    assert_close(quaternion_to_matrix(relative[:, 3:7]), matrices[0].T @ matrices)
    assert_close(step.invert(relative, Sample(extras={"first_state": poses[:1]})), poses)


def test_actions_are_scaled_clipped_and_scattered_after_a_frame_of_zeros():
    summary = Summary.of(np.repeat([[1.0], [5.0]], 50, axis=0) * np.ones(8))
    step = ToChannels.fit(summary, (0,), (9, 1, 2, 3, 4, 5, 6, 0), width=11, leading=4)
    actions = np.array([[4, 3, 9, 0.5, 0.5, 0.5, 0.5, 2]], np.float32)
    found = step.apply(Sample(actions=actions), None).actions
    assert_close(found[:4], np.tile([-1.5, -1.5, -1.5, 0, 0, 0, 0, 0, 0, -1.5, 0], (4, 1)))
    assert_close(found[4], [-0.5, 0, 1.5, 0.5, 0.5, 0.5, 0.5, 0, 0, 0.5, 0])
    assert_close(step.invert(found[4:], Sample()), np.minimum(actions, 6))


def test_clips_differ_in_length_and_stay_inside_their_episode():
    family = LingBotVA(LingBotVAConfig(clip_frames=(3, 5), actions_per_frame=8), [ARM])
    windows = {left: family.window(ARM, left, None) for left in range(family.min_steps(ARM), 60)}
    assert all(len(window.actions) == window.frames[-1] < left for left, window in windows.items())
    assert {window.frames for window in windows.values()} == {tuple(range(0, 8 * n + 1, 2)) for n in (1, 2, 3, 4)}
    assert {family.cost(ARM, window) for window in windows.values()} == {n * (32 + 8) for n in (2, 3, 4, 5)}


def test_clips_of_other_lengths_and_sizes_do_not_affect_each_other():
    robots = [ARM, Robot("solo", {"front": (48, 40)}, 3, 3, 10.0)]
    family = LingBotVA(LingBotVAConfig(**SIZES, image_size=(32, 32), image_sizes={"solo": (64, 96)}), robots)
    policy, encode = family.build_policy(), Encode(Encoders(family).features)
    pipeline = Pipeline(family, {robot.embodiment: {"action": unit_summary(robot.action_dim)} for robot in robots})
    samples = []
    for robot, steps in zip(robots, (16, 4), strict=True):
        images = dataclasses.replace(CASES["libero"], cameras=list(robot.cameras)).images("clip", steps + 1)
        raw = Sample(images, None, normal("a", steps, robot.action_dim), robot.embodiment, robot.embodiment)
        samples.append(encode.apply(pipeline.apply(raw, None)[0], None))
    assert [sample.extras["tiling"].grid for sample in samples] == [(1, 2), (2, 3)]
    draws = [Draw(0, 0, place, 2) for place in range(2)]
    alone = [policy(to_tensors(family.collate([samples[i]], [draws[i]]))) for i in range(2)]
    for term, total in policy(to_tensors(family.collate(samples, draws))).items():
        assert_close(total, alone[0][term] + alone[1][term])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_size": (128, 100)}, "widths by 32"),
        ({"camera_layout": "wrists_above", "image_size": (96, 96)}, "heights must divide by 64"),
        ({"camera_layout": "wrists_above"}, "needs 3 cameras"),
        ({"image_sizes": {"army": (64, 64)}}, "Did you mean 'arm'"),
        ({"actions_per_frame": 6}, "divide by 4"),
        ({"action_dim": 6}, "Raise model.action_dim"),
        ({"action_channels": (0, 1, 2, 3, 4, 5, 5)}, "a different channel"),
        ({"relative_poses": (1,)}, "7 columns of its own"),
        ({"clip_frames": (1, 4)}, "from 2 up"),
        ({"video_steps_run": 21}, "over model.video_steps"),
        ({"vae": WanVaeSize(channels=16)}, "must equal model.vae.channels"),
    ],
)
def test_settings_that_do_not_fit(settings, message):
    with pytest.raises(UserError, match=message):
        LingBotVA(LingBotVAConfig(**settings), [ARM])
