"""From samples to FastWAM's batches. Latents and text features are already there, so all of it is NumPy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paddle_embodied.backbones.umt5_inputs import prompt_tokens
from paddle_embodied.backbones.wan_layout import PATCH, TextLayout, TokenLayout, time_features, to_patches
from paddle_embodied.backbones.wan_vae_size import TIME_STRIDE
from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.sample import Draw, Sample, Transform
from paddle_embodied.core.text import Tokenizer
from paddle_embodied.models.fastwam.config import FastWamConfig
from paddle_embodied.models.fastwam.layout import Layouts, Part, video_seen_by_actions
from paddle_embodied.nn import flow
from paddle_embodied.transforms.images import to_signed
from paddle_embodied.transforms.vectors import pad_columns

PROMPT = "A video recorded from a robot's point of view executing the following instruction: {}"


@dataclass(frozen=True)
class StopAfterEnd(Transform):
    """Steps past an episode's end carry no loss, but the others attend to them. There, moves are zero."""

    dims: tuple[int, ...]

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        if sample.actions is None or sample.action_valid is None:
            return sample
        actions = sample.actions.copy()
        actions[np.ix_(~sample.action_valid, np.array(self.dims))] = 0
        return sample.replace(actions=actions)


@dataclass(frozen=True)
class Encode(Transform):
    """Joins the views, with black for an absent one, and hands them and the prompt to the frozen encoders."""

    tokenizer: Tokenizer
    config: FastWamConfig
    views: Mapping[str, tuple[int, int]]  # camera -> height and width

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        frames = len(next(iter(sample.images.values())))
        views = [
            sample.images[camera] if camera in sample.images else np.zeros((frames, *size, 3), np.uint8)
            for camera, size in self.views.items()
        ]
        rows = [views] if self.config.mosaic == "row" else [views[:1], views[1:]]
        pixels = to_signed(np.concatenate([np.concatenate(row, axis=2) for row in rows], axis=1))
        tokens = prompt_tokens(self.tokenizer, PROMPT.format(sample.instruction), self.config.text_tokens)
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
    layout: TextLayout


@dataclass(frozen=True)
class Stream:
    """One expert's pass in training."""

    inputs: Any  # [tokens, channels]
    time_features: Any  # a row for each part of each sample
    layout: TokenLayout
    target: Any  # for the first tokens
    weights: Any


@dataclass(frozen=True)
class TrainingBatch:
    prompts: Prompts
    video: Stream  # every future, every present, then every guide
    actions: Stream
    counts: Mapping[str, float]


@dataclass(frozen=True)
class SamplingBatch:
    prompts: Prompts
    present: Any  # patches
    video_noise: Any
    action_noise: Any  # [samples, horizon, action width]
    present_layout: TokenLayout
    future_layout: TokenLayout  # after the present's keys. A guide is laid out alike
    action_layout: TokenLayout
    grids: Sequence[tuple[int, int]]
    counts: Mapping[str, float] = field(default_factory=dict)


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


def _prompts(samples: Sequence[Sample], config: FastWamConfig, state_width: int) -> tuple[Prompts, Layouts]:
    texts = [sample.extras["text"] for sample in samples]
    layout = TextLayout.of([len(text) for text in texts], config.text_tokens, [int(state_width > 0)] * len(samples))
    states = [np.zeros(0, np.float32) if sample.state is None else sample.state[0] for sample in samples]
    padded = np.stack([pad_columns(state, state_width) for state in states]) if state_width else None
    layouts = Layouts(config, [token_grid(sample) for sample in samples], layout.key_lengths)
    return Prompts(np.concatenate(texts), padded, layout), layouts


def _mean_over(valid: np.ndarray, weight: float) -> np.ndarray:
    """Cell weights that make a sum of errors `weight` times their mean over the valid cells."""
    return (valid * (weight / max(1, valid.sum()))).astype(np.float32)


def _video_stream(samples: Sequence[Sample], noises: Sequence[Noise], layouts: Layouts) -> Stream:
    config, futures = layouts.config, [_patches(sample, slice(1, None)) for sample in samples]
    drawn = list(zip(futures, noises, strict=True))
    parts = {
        Part.FUTURE: [(flow.noised(x, noise.video, noise.video_sigma), noise.video_sigma) for x, noise in drawn],
        Part.PRESENT: [(_patches(sample, slice(1)), 0.0) for sample in samples],
    }
    if config.variant == "idm":
        parts[Part.GUIDE] = [
            (x if noise.guide is None else flow.noised(x, noise.guide, noise.guide_sigma), noise.guide_sigma)
            for x, noise in drawn
        ]
    weights = []
    for sample, (future, noise) in zip(samples, drawn, strict=True):
        # A latent frame counts if any of the frames behind it is inside the episode.
        valid = np.asarray(sample.frame_valid)[1:].reshape(-1, TIME_STRIDE).any(axis=1)
        weight = config.video_loss_weight * float(flow.bell_weight(noise.video_sigma, config.video_shift))
        weights.append(
            _mean_over(np.repeat(valid, len(future) // config.future_frames)[:, None], weight / future.shape[1])
        )
    inputs, sigmas = zip(*(run for runs in parts.values() for run in runs), strict=True)
    return Stream(
        np.concatenate(inputs),
        time_features(sigmas, config.video.time_width),
        layouts.of(list(parts)),
        np.concatenate([noise.video - future for future, noise in drawn]),
        np.concatenate(weights),
    )


def _action_stream(
    samples: Sequence[Sample], noises: Sequence[Noise], real_dims: Sequence[int], layouts: Layouts
) -> Stream:
    config, inputs, targets, weights = layouts.config, [], [], []
    for sample, noise, dims in zip(samples, noises, real_dims, strict=True):
        actions = np.asarray(sample.actions)
        inputs.append(flow.noised(actions, noise.actions, noise.action_sigma))
        targets.append(noise.actions - actions)
        weight = config.action_loss_weight * float(flow.bell_weight(noise.action_sigma, config.action_shift))
        valid = np.outer(np.asarray(sample.action_valid), np.arange(actions.shape[1]) < dims)
        weights.append(_mean_over(valid, weight))
    return Stream(
        np.concatenate(inputs),
        time_features([noise.action_sigma for noise in noises], config.video.time_width),
        layouts.of([Part.ACTIONS], video_seen_by_actions(config)),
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
    prompts, layouts = _prompts(samples, config, state_width)
    video, actions = _video_stream(samples, noises, layouts), _action_stream(samples, noises, real_dims, layouts)
    return TrainingBatch(prompts, video, actions, dict.fromkeys(("video", "action"), float(len(samples))))


def sampling_batch(
    samples: Sequence[Sample], noises: Sequence[Noise], config: FastWamConfig, state_width: int
) -> SamplingBatch:
    prompts, layouts = _prompts(samples, config, state_width)
    return SamplingBatch(
        prompts,
        np.concatenate([_patches(sample, slice(1)) for sample in samples]),
        np.concatenate([noise.video for noise in noises]),
        np.stack([noise.actions for noise in noises]),
        layouts.of([Part.PRESENT]),
        layouts.of([Part.FUTURE], [Part.PRESENT]),
        layouts.of([Part.ACTIONS], video_seen_by_actions(config)),
        layouts.grids,
    )
