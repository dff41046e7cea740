import dataclasses
import re

import numpy as np
import paddle
import pytest
import safetensors.numpy

from paddle_embodied import api
from paddle_embodied.api import policies
from paddle_embodied.api.datasets import open_run_data
from paddle_embodied.api.origin import open_origin
from paddle_embodied.backbones.sizes import Qwen3Size
from paddle_embodied.backbones.wan_vae_size import WanVaeSize
from paddle_embodied.core.errors import UserError
from paddle_embodied.core.sample import Draw, Robot, Sample
from paddle_embodied.models.cosmos3 import Cosmos3, Cosmos3Config
from paddle_embodied.models.cosmos3.family import draw_level
from paddle_embodied.models.cosmos3.packing import (
    Captions,
    Noise,
    Observations,
    PackedClips,
    from_tokens,
    noise_tokens,
    training_batch,
)
from paddle_embodied.models.cosmos3.processing import Compose, Framing, caption, prompt
from paddle_embodied.ops.arrays import to_tensors
from paddle_embodied.transforms.pipeline import Pipeline
from paddle_embodied.transforms.vectors import pad_columns
from unittests.named_values import named_rng, normal, pixels
from unittests.parity import Reference, assert_close, exported_shapes, total_loss

CONFIG = Cosmos3Config(
    language=Qwen3Size(3, 24, 4, 2, 16, 32, 5e6, (4, 2, 2)),
    vocab_size=512,
    vae=WanVaeSize(width=4, decoder_width=4, blocks=1),
    max_action_dim=12,
    domains=6,
    domain_id=2,
    canvases=((64, 64), (64, 96)),
    inference_steps=5,
    train_text_stream=True,
)
ROBOTS = [Robot("long", {"a": (64, 64)}, 7, 7, 15.0), Robot("short", {"a": (50, 84)}, 0, 7, 10.0)]
CLIPS = {"long": (8, 10, 0.85), "short": (4, 6, 0.3)}  # actions, words, noise level
DROID = Robot("panda", dict.fromkeys("abc", (360, 640)), 8, 8, 15.0)
SMALL_CANVASES = ((256, 256), (256, 320), (320, 256), (192, 320), (320, 192))


@pytest.fixture(scope="module")
def reference():
    return Reference("cosmos3")


def loaded(reference, **changes):
    """The family, the policy and the VAE, with LeRobot's weights."""
    family = Cosmos3(dataclasses.replace(CONFIG, **changes), ROBOTS)
    policy, encoder = family.build_policy(), family.encoders["vae"]
    reference.load_into(policy, family.weight_map(policy).tensors)
    vae = encoder.build()
    names = {
        name: dataclasses.replace(item, names=(f"model.network.vae.{item.names[0]}",))
        for name, item in encoder.weight_map(vae).tensors.items()
    }
    reference.load_into(vae, names)
    return family, policy, lambda frames: encoder.encode(vae, frames).numpy()


def reference_inputs(family, encode, names, is_training):
    clips, texts, noises = [], [], []
    for name in names:
        (steps, words, _), robot = CLIPS[name], family.robots[name]
        frames = pixels(f"{name} video", steps + 1, *Framing.of(robot, family.config).canvas, 3)
        sample = Sample(
            state=normal(f"{name} state", 1, 7) if robot.state_dim else None,
            embodiment=name,
            extras={"latents": encode(frames if is_training else frames[:1])},
        )
        clip = family.clip(sample, pad_columns(normal(f"{name} actions", steps, 7), 12) * is_training)
        clips.append(clip)
        texts.append(named_rng(f"{name} words").integers(1, 200, words))
        video_noise = normal(f"{name} video noise", *clip.latents.shape)
        noises.append(Noise(video_noise, normal(f"{name} noise", *clip.actions.shape)))
    return clips, texts, noises


def reference_batch(family, encode, names):
    levels = [CLIPS[name][2] for name in names]
    return to_tensors(training_batch(*reference_inputs(family, encode, names, True), levels, family.config))


def test_a_batch_of_uneven_clips_matches_lerobot_on_each_alone(reference, form):
    family, policy, encode = loaded(reference)
    batch = reference_batch(family, encode, CLIPS)
    assert batch.observations.latent_shapes == ((3, 4, 4, 48), (2, 3, 5, 48))
    assert len(batch.observations.time_rows) == 3 * 4 + 2 * 6 + 9 + 4  # no padding
    loss = total_loss(policy(batch), batch.counts)
    loss.backward()
    assert_close(loss, reference["loss"])
    reference.check_gradients(policy, family.weight_map(policy).tensors)


@pytest.mark.parametrize(("name", "guidance"), [("long", 1.0), ("short", 1.0), ("long", 3.0)])
def test_sampled_actions_and_video_match_lerobot(reference, form, name, guidance):
    family, policy, encode = loaded(reference, action_horizon=CLIPS[name][0], guidance_scale=guidance)
    clips, texts, noises = reference_inputs(family, encode, [name], False)
    empty_captions = Captions.of([np.array([5, 6, 7])], clips, family.config) if guidance != 1 else None
    observed = Observations.of(PackedClips.of(clips, texts, family.config), empty_captions, noises, CLIPS[name][0])
    batch = to_tensors(observed)
    with paddle.no_grad():
        assert_close(policy.predict(batch)[0][0], reference[f"{name} actions {guidance}"])
        start = noise_tokens(observed.clips, observed.video_noise, observed.noise)
        video, _ = policy.denoise(batch.clips, start, batch.empty_captions)
    assert_close(from_tokens(video.numpy(), clips[0].latents.shape), reference[f"{name} video {guidance}"])


def test_robots_that_are_served_together_act_as_each_does_alone(reference):
    family, policy, _ = loaded(reference, action_horizon=4)
    samples = [
        Sample(state=state, instruction=name, embodiment=name, extras={"latents": normal(name, 1, 4, 6, 48)})
        for name, state in (("long", normal("state", 1, 7)), ("short", None))
    ]
    draws = [Draw(0, 0, place) for place in range(2)]
    with paddle.no_grad():
        together, _ = policy.predict(to_tensors(family.observation_batch(samples, draws)))
        for index in range(2):
            alone, _ = policy.predict(to_tensors(family.observation_batch([samples[index]], [draws[index]])))
            assert_close(together[index], alone[0], 1e-5)


def test_a_preview_is_sampled_from_the_first_frame_alone(reference):
    family, policy, encode = loaded(reference)
    whole, blind = (reference_inputs(family, encode, ["short"], is_training) for is_training in (True, False))
    with paddle.no_grad():
        [video], [again] = (
            policy.imagine(to_tensors(training_batch(*x, [0.3], family.config)), None) for x in (whole, blind)
        )
    latents = whole[0][0].latents
    assert_close(video, again, 1e-5)
    assert_close(video[0], latents[0], 1e-5)
    assert np.abs(video[1] - latents[1]).mean() > 0.1


def test_samples_that_share_a_caption_do_not_see_each_other(reference):
    family, policy, encode = loaded(reference)
    once, twice = (reference_batch(family, encode, ["long"] * count) for count in (1, 2))
    assert len(twice.observations.captions.tokens) == 10
    assert_close(total_loss(policy(twice), twice.counts), total_loss(policy(once), once.counts), 1e-5)


def test_only_the_generator_trains_by_default(reference):
    family = Cosmos3(dataclasses.replace(CONFIG, train_text_stream=False), ROBOTS)
    policy = policies.build_lazily(family)
    tensors = family.weight_map(policy).tensors
    trained = {tensors[name].names[1] for name, item in policy.named_parameters() if not item.stop_gradient}
    assert trained == set(reference.facts["trained"])


@pytest.mark.parametrize(
    ("name", "cameras", "size"),
    [("one", 1, (200, 300)), ("two", 2, (130, 190)), ("three", 3, (160, 280)), ("small", 1, (40, 48))],
)
def test_picture_and_caption_match_lerobot(reference, name, cameras, size):
    config = Cosmos3Config(canvases=SMALL_CANVASES, caption_style="json", view_description="Left is a wrist.")
    robot = Robot("arm", {f"{i}": size for i in range(cameras)}, 8, 8, 15.0)
    framing, facts = Framing.of(robot, config), reference.facts["rigs"][name]
    sample = Sample({camera: pixels(f"{name} {camera}", 1, *size, 3) for camera in robot.cameras})
    for rounds_down in (False, True):
        canvas = Compose(tuple(robot.cameras), framing, rounds_down).apply(sample, None).extras["latents"].inputs[0]
        errors = np.abs(canvas[::13, ::3].astype(int) - reference[f"canvas {name}"])
        assert errors.max() <= 1
    assert errors.mean() < 0.01  # LeRobot rounds down too
    assert list(framing.cells) == facts["cells"]
    assert caption("Lift the café cup", 32, robot, config) == facts["caption"]


def test_the_droid_recipe_frames_and_describes_a_clip_as_published():
    config = api.load_config("cosmos3_nano").model
    assert Framing.of(DROID, config)[1:] == ((540, 640), (544, 736), (33, 40))
    assert caption("Open the drawer", 32, DROID, config) == (
        "Open the drawer. This video contains concatenated views from multiple camera perspectives. The top row is "
        "from the wrist-mounted camera. The bottom row contains two horizontally concatenated third-person "
        "perspective views of the scene from opposite sides, with the robot visible. The video is 2.0 seconds long "
        "and is of 15 FPS. This video is of 544x736 resolution."
    )


@pytest.mark.parametrize("offset", [0, 1])
def test_the_droid_recipe_reads_real_columns(real_data, offset):
    changes = (
        "model.tokenizer=builtin",
        "model.max_view_side=64",
        "data.cameras=null",
        f"model.action_offset={offset}",
    )
    data = open_run_data(api.load_config("cosmos3_nano", *changes, dataset_path=real_data / "droid_v30_h264"))
    episode = data.train.parts[0].scan.dataset.episode(data.train.place(100).episode)
    sample, invert = Pipeline(data.family, data.statistics).apply(data.train.load(100, Draw(0, 0)), None)
    actions = episode.actions[100 + offset :][:32]
    assert_close(sample.actions[:, :7], actions[:, :7])
    assert_close(sample.actions[:, 7], 1 - actions[:, 7])
    assert_close(sample.state[0], [*episode.states[100, :7], 1 - episode.states[100, 7]])
    assert_close(invert(sample.actions), actions)


@pytest.mark.parametrize("name", ["waver", "uniform", "logitnormal"])
def test_noise_levels_have_lerobots_deciles(reference, name):
    rng = named_rng(name)
    deciles = np.quantile([draw_level(rng, name, 5.0) for _ in range(30_000)], np.arange(1, 10) / 10)
    assert_close(deciles, reference[f"levels {name}"], 0.01)


def test_every_published_name_and_shape_maps(reference):
    family = Cosmos3(Cosmos3Config(), [DROID])
    mapping = family.weight_map(policies.build_lazily(family))
    assert exported_shapes(mapping) == reference.facts["diffusers"]
    read = {name: shape for name, shape in reference.facts["lerobot"].items() if not mapping.is_ignored(name)}
    assert {item.names[1]: list(item.shape) for item in mapping.tensors.values()} == read


@pytest.mark.parametrize("restart", [False, True])
def test_lerobots_file_starts_a_run(reference, tmp_path, restart):
    safetensors.numpy.save_file(reference.weights(), tmp_path / "model.safetensors")
    family = Cosmos3(dataclasses.replace(CONFIG, restart_action_layers=restart), ROBOTS)
    matched = policies.match_for_training(open_origin(tmp_path, "weights"), policies.build_lazily(family), family)
    fresh = {name.partition(".")[0] for name in matched.shapes if matched.read(name) is None}
    assert fresh == ({"action_proj_in", "action_proj_out", "action_modality_embed"} if restart else set())


def test_clips_vary_in_length_and_stay_inside_their_episode():
    family, rng = Cosmos3(Cosmos3Config(min_horizon=8), [DROID]), named_rng("windows")
    assert family.min_steps(DROID) == 9
    assert {len(family.window(DROID, 20, rng).frames) for _ in range(50)} == {9, 13, 17}


@pytest.mark.parametrize("dropout", [0, 1])
def test_caption_dropout(dropout):
    family = Cosmos3(dataclasses.replace(CONFIG, caption_dropout=dropout), ROBOTS)
    extras = {"latents": normal("z", 2, 4, 4, 48)}
    sample = Sample(actions=normal("a", 4, 12), instruction="Wave", embodiment="long", extras=extras)
    text = "" if dropout else caption("Wave", 4, ROBOTS[0], CONFIG)
    tokens = family.training_batch([sample], [Draw(0, 0)]).observations.captions.tokens
    assert tokens.tolist() == family.tokenizer.encode(prompt(text), special_tokens=False)


@pytest.mark.parametrize(
    ("size", "canvas", "shift"),
    [((256, 300), (256, 320), 3), ((600, 400), (768, 512), 5), ((720, 1280), (720, 1280), 10)],
)
def test_the_size_of_the_picture_can_choose_the_canvas_and_the_shift(size, canvas, shift):
    robot = Robot("arm", {"a": size}, 8, 8, 15.0)
    family = Cosmos3(Cosmos3Config(canvases=(), training_shift=None), [robot])
    assert (Framing.of(robot, family.config).canvas, family.training_shift("arm")) == (canvas, shift)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"action_horizon": 10}, "multiples of 4"),
        ({"min_horizon": 36}, "must not exceed action_horizon"),
        ({"canvases": ((60, 64),)}, "multiples of 16"),
        ({"max_action_dim": 6}, "Raise model.max_action_dim"),
        ({"domain_id": 32}, "32 slots, 0 are free"),
        ({"domain_ids": {"pandas": 1}}, "Did you mean 'panda'"),
        ({"flipped_dims": (8,)}, "must be below 8"),
        ({"max_view_side": 12}, "under 16 pixels"),
        ({"view_size": (0, 64)}, "at least 2 by 2"),
        ({"view_size": (1000, 1000), "canvases": ()}, "shorter side may be 960"),
        ({"guidance_interval": (900, 100)}, "the lower time first"),
    ],
)
def test_bad_settings_are_explained(changes, words):
    with pytest.raises(UserError, match=re.escape(words)):
        Cosmos3(Cosmos3Config(**changes), [DROID])
