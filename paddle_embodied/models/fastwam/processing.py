"""From samples to the frozen encoders' inputs, and from their features to FastWAM's batches."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_embodied.backbones.umt5_inputs import prompt_tokens
from paddle_embodied.backbones.wan_tokens import PATCH, TextRows, TokenRows, from_patches, time_features, to_patches
from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE
from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.sample import Draw, Sample, Transform
from paddle_embodied.core.text import Tokenizer
from paddle_embodied.models.fastwam.attention import Part, Passes, video_seen_by_actions
from paddle_embodied.models.fastwam.config import FastWamConfig
from paddle_embodied.nn import flow
from paddle_embodied.transforms.images import to_signed
from paddle_embodied.transforms.vectors import pad_columns


@dataclass(frozen=True)
class StopAfterEnd(Transform):
    """Sets moves to zero past an episode's end. Those steps have no loss, but the others attend to them."""

    dims: tuple[int, ...]

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        if sample.action_valid is None:
            return sample
        actions = sample.targets.copy()
        actions[np.ix_(~sample.action_valid, np.array(self.dims))] = 0
        return sample.replace(actions=actions)


@dataclass(frozen=True)
class ForEncoders(Transform):
    """Joins the views, with black for an absent one, and hands them and the prompt to the frozen encoders."""

    tokenizer: Tokenizer
    config: FastWamConfig
    views: Mapping[str, tuple[int, int]]  # camera -> height and width

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        config, frames = self.config, len(next(iter(sample.images.values())))
        views = [
            sample.images[camera] if camera in sample.images else np.zeros((frames, *size, 3), np.uint8)
            for camera, size in self.views.items()
        ]
        rows = [views] if config.mosaic == "row" else [views[:1], views[1:]]
        pixels = to_signed(np.concatenate([np.concatenate(row, axis=2) for row in rows], axis=1))
        tokens = prompt_tokens(
            self.tokenizer, config.prompt(sample.instruction), config.text_tokens, config.clean_prompt
        )
        return sample.replace(images={}).with_extras(latents=Pending("vae", pixels), text=Pending("text", tokens))


@dataclass(frozen=True)
class Noise:
    """What is drawn for one sample. Video noise has the shape of its future's patches."""

    video: np.ndarray
    actions: np.ndarray
    video_sigma: float = 1.0
    action_sigma: float = 1.0
    guide: np.ndarray | None = None
    guide_sigma: float = 0.0


@dataclass(frozen=True)
class Prompts:
    text: Any  # [real tokens, text width]
    states: Any  # [samples, state width], each of which becomes one more token; None for robots that have none
    layout: TextRows


@dataclass(frozen=True)
class Observations:
    prompts: Prompts
    present: Any  # the patches of each sample's present frame
    noise: Any  # [samples, horizon, action width]
    # [samples, latent channels, future frames, rows, columns], padded to the widest sample. None if no video is sampled
    video_noise: Any
    present_rows: TokenRows
    future_rows: TokenRows  # its keys follow the present's. It also serves for `idm`'s finished future
    action_rows: TokenRows
    grids: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class ExpertInputs:
    """One expert's pass in training."""

    inputs: Any  # [tokens, channels]
    time_features: Any  # a row for each part of each sample
    layout: TokenRows
    target: Any  # for the first tokens
    weights: Any


@dataclass(frozen=True)
class TrainingBatch:
    """It holds no `Observations`, because training runs the present frame in one pass with the noisy future."""

    prompts: Prompts
    video: ExpertInputs  # every future, every present, then every guide
    actions: ExpertInputs
    counts: Mapping[str, float]


def token_grid(sample: Sample) -> tuple[int, int]:
    _, height, width, _ = sample.extras["latents"].shape
    return height // PATCH, width // PATCH


def draw_noise(sample: Sample, draw: Draw, config: FastWamConfig, action_width: int) -> Noise:
    rng = draw.rng("flow")
    patches = (config.future_frames * math.prod(token_grid(sample)), config.vae.channels * PATCH**2)
    video_level, action_level, guide_level, coin = rng.random(4).tolist()
    actions = rng.standard_normal((config.action_horizon, action_width), np.float32)
    is_guide_noised = config.variant == "idm" and coin < config.guide_noise_chance
    return Noise(
        rng.standard_normal(patches, np.float32),
        actions,
        flow.shifted(video_level, config.video_shift),
        flow.shifted(action_level, config.action_shift),
        rng.standard_normal(patches, np.float32) if is_guide_noised else None,
        flow.shifted(guide_level, config.video_shift) if is_guide_noised else 0.0,
    )


def _patches(sample: Sample, frames: slice) -> np.ndarray:
    return to_patches(sample.extras["latents"][frames].transpose(3, 0, 1, 2))


def _prompts(samples: Sequence[Sample], config: FastWamConfig, state_width: int) -> Prompts:
    texts = [sample.extras["text"] for sample in samples]
    state_tokens = [1 if state_width else 0] * len(samples)
    layout = TextRows.of([len(text) for text in texts], config.text_tokens, state_tokens)
    states = [np.zeros(0, np.float32) if sample.state is None else sample.state[0] for sample in samples]
    padded = np.stack([pad_columns(state, state_width) for state in states]) if state_width else None
    return Prompts(np.concatenate(texts), padded, layout)


def _passes(samples: Sequence[Sample], config: FastWamConfig, prompts: Prompts) -> Passes:
    return Passes(config, [token_grid(sample) for sample in samples], prompts.layout.key_lengths)


def _mean_over(valid: np.ndarray, weight: float) -> np.ndarray:
    """Cell weights that make a sum of errors `weight` times their mean over the valid cells."""
    return (valid * (weight / max(1, valid.sum()))).astype(np.float32)


def _video_weights(sample: Sample, noise: Noise, config: FastWamConfig) -> np.ndarray:
    """One for each token of the future. A latent frame counts if any of its four images is inside the episode."""
    tokens, channels = noise.video.shape
    valid = np.asarray(sample.frame_valid)[1:].reshape(-1, TIME_STRIDE).any(axis=1)
    weight = config.video_loss_weight * float(flow.bell_weight(noise.video_sigma, config.video_shift))
    return _mean_over(np.repeat(valid, tokens // config.future_frames)[:, None], weight / channels)


def _video_inputs(samples: Sequence[Sample], noises: Sequence[Noise], passes: Passes) -> ExpertInputs:
    config, targets, weights = passes.config, [], []
    segments: dict[Part, list[tuple[np.ndarray, float]]] = {Part.FUTURE: [], Part.PRESENT: []}  # patches and their σ
    for sample, noise in zip(samples, noises, strict=True):
        future = _patches(sample, slice(1, None))
        segments[Part.FUTURE].append((flow.noised(future, noise.video, noise.video_sigma), noise.video_sigma))
        segments[Part.PRESENT].append((_patches(sample, slice(1)), 0.0))
        if config.variant == "idm":
            guide = future if noise.guide is None else flow.noised(future, noise.guide, noise.guide_sigma)
            segments.setdefault(Part.GUIDE, []).append((guide, noise.guide_sigma))
        targets.append(noise.video - future)
        weights.append(_video_weights(sample, noise, config))
    in_order = [segment for part in segments.values() for segment in part]
    return ExpertInputs(
        np.concatenate([patches for patches, _ in in_order]),
        time_features([sigma for _, sigma in in_order], config.video.time_width),
        passes.layout(list(segments)),
        np.concatenate(targets),
        np.concatenate(weights),
    )


def _action_inputs(
    samples: Sequence[Sample], noises: Sequence[Noise], real_dims: Sequence[int], passes: Passes
) -> ExpertInputs:
    config, inputs, targets, weights = passes.config, [], [], []
    for sample, noise, dims in zip(samples, noises, real_dims, strict=True):
        actions = sample.targets
        inputs.append(flow.noised(actions, noise.actions, noise.action_sigma))
        targets.append(noise.actions - actions)
        weight = config.action_loss_weight * float(flow.bell_weight(noise.action_sigma, config.action_shift))
        valid = np.outer(np.asarray(sample.action_valid), np.arange(actions.shape[1]) < dims)
        weights.append(_mean_over(valid, weight))
    return ExpertInputs(
        np.concatenate(inputs),
        time_features([noise.action_sigma for noise in noises], config.video.time_width),
        passes.layout([Part.ACTIONS], video_seen_by_actions(config)),
        np.concatenate(targets),
        np.concatenate(weights),
    )


def training_batch(
    samples: Sequence[Sample],
    noises: Sequence[Noise],
    real_dims: Sequence[int],
    config: FastWamConfig,
    state_width: int,
) -> TrainingBatch:
    """`real_dims` is the number of action dimensions that each sample's robot has."""
    prompts = _prompts(samples, config, state_width)
    passes = _passes(samples, config, prompts)
    video, actions = _video_inputs(samples, noises, passes), _action_inputs(samples, noises, real_dims, passes)
    return TrainingBatch(prompts, video, actions, dict.fromkeys(("video", "action"), float(len(samples))))


def video_noise(samples: Sequence[Sample], noises: Sequence[Noise]) -> np.ndarray:
    """For `Observations.video_noise`."""
    latents = [
        from_patches(noise.video, *sample.extras["latents"].shape[1:3])
        for sample, noise in zip(samples, noises, strict=True)
    ]
    widest = max(item.shape[-1] for item in latents)
    return np.stack([pad_columns(item, widest) for item in latents])


def observation_batch(
    samples: Sequence[Sample], noises: Sequence[Noise], config: FastWamConfig, state_width: int
) -> Observations:
    prompts = _prompts(samples, config, state_width)
    passes = _passes(samples, config, prompts)

    def at_one_time(part: Part, cached: Sequence[Part] = ()) -> TokenRows:
        rows = passes.layout([part], cached)
        return dataclasses.replace(rows, groups=np.zeros_like(rows.groups))

    return Observations(
        prompts,
        np.concatenate([_patches(sample, slice(1)) for sample in samples]),
        np.stack([noise.actions for noise in noises]),
        video_noise(samples, noises) if config.samples_video else None,
        at_one_time(Part.PRESENT),
        at_one_time(Part.FUTURE, [Part.PRESENT]),
        at_one_time(Part.ACTIONS, video_seen_by_actions(config)),
        passes.grids,
    )
