"""DreamZero against its authors' code, vllm-omni's cached step and LoongForge's training pass."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_embodied import load_config
from paddle_embodied.backbones.clip_inputs import ClipSize
from paddle_embodied.backbones.umt5_inputs import Umt5Size
from paddle_embodied.backbones.wan_tokens import TextRows, WanSize
from paddle_embodied.backbones.wan_vae_size import WanVaeSize
from paddle_embodied.core.encoders import Encode, Pending
from paddle_embodied.core.sample import Robot, Sample
from paddle_embodied.models.dreamzero import DreamZero, DreamZeroConfig, processing
from paddle_embodied.models.dreamzero.mosaics import find_mosaic
from paddle_embodied.models.dreamzero.rollout import Rollout
from paddle_embodied.models.dreamzero.tokens import Noisy, Scene, Sequencer, frame_patches
from paddle_embodied.ops.arrays import to_tensor, to_tensors
from unittests.models import dreamzero_cases as cases
from unittests.named_values import normal, pixels
from unittests.parity import Reference, assert_close, exported_shapes

ROBOT = Robot("arm", {"front": cases.PICTURE_SIZE}, 5, 7, 10.0)


def small_config(variant):
    channels, is_14b = cases.CHANNELS[variant], variant == "14b"
    return DreamZeroConfig(
        dit=WanSize(2, 24, 2, 12, 32, 36 if is_14b else 48, channels, text_width=20, time_width=16, image_width=12),
        vae=WanVaeSize("2.1" if is_14b else "2.2", channels, width=4, decoder_width=4, blocks=1),
        text=Umt5Size(layers=2, width=20, heads=2, head_size=6, mlp=28, vocab_size=512),
        clip=ClipSize(layers=3, width=12, heads=2, mlp=48, patch=2, image_size=32),
        max_text_tokens=16,
        hidden_width=14,
        video_size=cases.VIDEO_SIZE[variant],
        action_horizon=8,
        max_blocks=cases.BLOCKS,
        max_action_dim=9,
        max_state_dim=6,
        reused_steps=load_config("dreamzero").model.reused_steps,
        video_final_noise=0.0 if is_14b else 0.6,
    )


class Twin:
    """Our policy and encoders, with the weights that the authors' model had."""

    def __init__(self, variant):
        self.reference, self.config = Reference(f"dreamzero_{variant}"), small_config(variant)
        self.family = DreamZero(self.config, [ROBOT])
        self.policy = self.family.build_policy()
        self.policy.encoders = self
        self.tensors = self._load(self.policy, self.family.weight_map(self.policy), "")
        self.layers = {name: encoder.build() for name, encoder in self.family.encoders.items()}
        for name, prefix in {"vae": "vae.model.", "text": "text_encoder.", "clip": "image_encoder.model."}.items():
            self._load(self.layers[name], self.family.encoders[name].weight_map(self.layers[name]), prefix)

    def _load(self, layer, mapping, prefix):
        tensors = {
            ours: dataclasses.replace(item, names=tuple(prefix + x.removeprefix("action_head.") for x in item.names))
            for ours, item in mapping.tensors.items()
        }
        self.reference.load_into(layer, tensors)
        return tensors

    def features(self, pending):
        return self.family.encoders[pending.encoder].encode(self.layers[pending.encoder], pending.inputs).numpy()

    def encoded(self, sample, text):
        """Through our transforms, but for the token ids, which are the reference's."""
        mosaic = self.family.mosaic(ROBOT)
        sample = processing.Compose(self.config, self.family.tokenizer, mosaic, ("front",), 6).apply(sample, None)
        return Encode(self.features).apply(sample.with_extras(text=Pending("text", text)), None)


@pytest.mark.parametrize("variant", cases.VIDEO_SIZE)
def test_loss_and_gradients_of_uneven_clips_match_the_authors(variant, form):
    twin, clips = Twin(variant), [cases.clip(variant, blocks) for blocks in cases.CLIP_BLOCKS]
    samples = [twin.encoded(Sample({"front": x.video}, x.states[:, :5], x.actions), text=x.text) for x in clips]
    noises = [processing.Noise(x.video_noise, x.action_noise, x.frame_levels, x.action_levels) for x in clips]
    batch = to_tensors(processing.training_batch(samples, noises, [7, 7], twin.config))
    sums = twin.policy(batch)
    terms = paddle.stack([sums[term] / batch.counts[term] for term in ("dynamics", "action")])
    terms.sum().backward()
    for found, wanted in zip(terms, twin.reference["terms"], strict=True):
        assert_close(found, wanted)
    twin.reference.check_gradients(twin.policy, twin.tensors)


@pytest.mark.parametrize(("variant", "form"), [("14b", "cpp"), ("5b", "plain")], indirect=["form"])
def test_a_rollout_matches_the_authors(variant, form):
    twin, memory, blocks = Twin(variant), None, []
    with paddle.no_grad():
        for call, wanted in zip(cases.calls(variant), twin.reference["actions"], strict=True):
            sample = Sample({"front": call.video}, call.state[:, :5], instruction=call.prompt)
            seen = processing.Seen(twin.encoded(sample, call.text), Pending("text", call.negative), twin.config)
            observation = to_tensors(processing.Observation(seen, call.action_noise[None], call.video_noise[None]))
            actions, memory = twin.policy.predict(observation, memory)
            assert_close(actions[0], wanted)
            blocks.append(memory.block)
        video, _ = memory.sample(frame_patches(call.video_noise), call.action_noise, seen.state)
    assert_close(video, frame_patches(twin.reference["video"]))
    assert blocks == [0, 1, 2, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("name", ["droid", "agibot", "yam", "gr1"])
def test_mosaics_and_prompts_match_the_authors(name):
    reference, mosaic = Reference("dreamzero"), find_mosaic(name, [])
    views = list(pixels("views", 2, 3, 4, 6, 3).swapaxes(0, 1)[: len(mosaic.tiles)])
    np.testing.assert_array_equal(mosaic.join(views), reference[f"mosaic/{name}"])
    assert mosaic.prompt(cases.INSTRUCTION) == reference.facts["prompts"][name]


@pytest.mark.parametrize(("name", "key"), [("dreamzero_full_wan21_14b", "14b"), ("dreamzero_full_wan22_5b", "5b")])
def test_every_published_name_and_shape_maps(name, key):
    published = Reference("dreamzero").facts["published"]
    family = DreamZero(load_config(name).model, [Robot("droid", dict.fromkeys("abc", (180, 320)), 8, 8, 15.0)])
    with paddle.LazyGuard():
        mapping = family.weight_map(family.build_policy())
    assert exported_shapes(mapping) == {f"action_head.model.{name}": shape for name, shape in published[key].items()}


@pytest.mark.parametrize("name", ["text", "clip"])
def test_every_name_in_wans_encoder_files_maps(name):
    encoder = DreamZero(DreamZeroConfig(), [ROBOT]).encoders[name]
    with paddle.LazyGuard():
        mapping = encoder.weight_map(encoder.build())
    published = Reference("dreamzero").facts["published"][name]
    read = {alias: list(item.shape) for item in mapping.tensors.values() for alias in item.names if alias in published}
    assert len(read) == len(mapping.tensors)
    assert read == {key: shape for key, shape in published.items() if not mapping.is_ignored(key)}


@pytest.fixture
def denoiser():
    """The weights and inputs that the two ports share."""
    config = DreamZeroConfig(
        dit=WanSize(2, 48, 2, 24, 96, 36, 16, text_width=32, time_width=16, image_width=1280),
        text=Umt5Size(width=32),
        max_text_tokens=8,
        hidden_width=24,
        max_action_dim=7,
        max_state_dim=8,
        guidance=1.0,
    )
    family, reference = DreamZero(config, [ROBOT]), Reference("dreamzero_cached")
    policy, weights = family.build_policy(), cases.wan_names(reference.weights())
    object.__setattr__(config, "action_horizon", 6)  # fewer actions than frames, which no dataset's window could give
    tensors = family.weight_map(policy).tensors
    names = {ours: item.names[0].removeprefix("action_head.model.") for ours, item in tensors.items()}
    for ours, parameter in policy.named_parameters():
        parameter.set_value(np.ascontiguousarray(tensors[ours].to_ours(weights[names[ours]], parameter.shape)))
    clean, noisy, condition = (patches(normal(x, 1, n, 5, 4, 4)) for x, n in (("clean", 16), ("noisy", 16), ("y", 20)))
    vectors = {"actions": normal("action", 12, 7), "states": normal("state", 2, 8)}
    context = {"text": normal("text", 8, 32), "clip": normal("clip", 257, 1280)}
    scene = Scene(config, (2, 2), condition)
    return SimpleNamespace(
        policy=policy, names=names, reference=reference, scene=scene, clean=clean, noisy=noisy, **vectors, **context
    )


def patches(latents):
    return frame_patches(latents[0].transpose(1, 2, 3, 0))


def test_a_cached_step_matches_vllm_omni(denoiser, form):
    with paddle.no_grad():
        rollout = Rollout.start(denoiser.policy, denoiser.scene, denoiser.clean[:1], [denoiser.text], denoiser.clip)
        video, actions = rollout.velocity(denoiser.noisy[1:3], 0.7, denoiser.actions[:6], 0.7, denoiser.states[:1])
    assert_close(video, patches(denoiser.reference["video"]))
    assert_close(actions, denoiser.reference["action"][0])


def test_a_training_pass_matches_loongforge(denoiser, form):
    wanted = Reference("dreamzero_training_pass").arrays
    policy, sequencer = denoiser.policy, Sequencer(denoiser.scene.config)
    frame_sigmas, action_sigmas = (wanted[name][0].astype(float) / 1000 for name in ("timestep", "timestep_action"))
    noisy = Noisy(denoiser.noisy, frame_sigmas, denoiser.actions, action_sigmas)
    sequencer.add_clip(denoiser.scene, denoiser.clean, noisy, denoiser.states)
    context = policy.dit.context(to_tensor(denoiser.text), to_tensors(TextRows.of([8], 8)), to_tensor(denoiser.clip))
    video, actions = policy.velocity(to_tensors(sequencer.tokens([8])), context)
    assert_close(video, np.concatenate(patches(wanted["video"])))
    assert_close(actions, wanted["action"][0])
    (video.square().mean() + actions.square().mean()).backward()
    norms = {denoiser.names[name]: np.linalg.norm(item.grad.numpy()) for name, item in policy.named_parameters()}
    assert {f"grad_norm/{name}" for name in norms} == {name for name in wanted if name.startswith("grad_norm/")}
    for name, norm in norms.items():
        assert_close(norm, wanted[f"grad_norm/{name}"], floor=1e-6 * max(norms.values()), name=name)
