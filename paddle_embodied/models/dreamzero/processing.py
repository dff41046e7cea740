"""From samples to DreamZero's batches. Clips may differ in length and size, and none is padded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from paddle_embodied.backbones.clip_inputs import clip_pixels
from paddle_embodied.backbones.umt5_inputs import prompt_tokens
from paddle_embodied.backbones.wan_tokens import PATCH, TextRows
from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.text import Tokenizer
from paddle_embodied.models.dreamzero.config import DreamZeroConfig
from paddle_embodied.models.dreamzero.mosaics import Mosaic
from paddle_embodied.models.dreamzero.tokens import Noisy, Scene, Sequencer, Tokens, first_frame_channels, frame_patches
from paddle_embodied.nn import flow
from paddle_embodied.transforms.images import resize, to_signed
from paddle_embodied.transforms.vectors import pad_columns


@dataclass(frozen=True)
class CropThenResize(Transform):
    """Keeps `share` of each side: at one random place for all frames and views, else the centre."""

    share: float
    size: tuple[int, int]

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        down, across = (0.5, 0.5) if rng is None else rng.random(2)
        images = {}
        for camera, frames in sample.images.items():
            height, width = frames.shape[1:3]
            rows, columns = max(1, int(height * self.share)), max(1, int(width * self.share))
            top, left = round(down * (height - rows)), round(across * (width - columns))
            kept = frames[:, top : top + rows, left : left + columns]
            images[camera] = resize(kept, *self.size, "bilinear_antialias")
        return sample.replace(images=images)


def block_frames(video: np.ndarray, pictures: int) -> np.ndarray:
    """Thins or stretches the frames since the last call to a block's `pictures`, after the oldest as a lead-in.

    A lone frame starts an episode, and stays alone.
    """
    if len(video) == 1:
        return video
    spread = (np.arange(1, pictures + 1) * len(video) - 1) // pictures
    return video[[0, *spread]]


def first_frame_inputs(picture: np.ndarray, frames: int, config: DreamZeroConfig) -> dict[str, Pending]:
    """What the encoders read of the picture, in 0..255, that opens a clip of so many frames."""
    inputs = {"clip": Pending("clip", clip_pixels(picture, config.clip.image_size))}
    if config.reads_first_frame:
        video = np.zeros((frames, *picture.shape), np.float32)
        video[0] = to_signed(picture)
        inputs["condition"] = Pending("vae", video)
    return inputs


def open_scene(config: DreamZeroConfig, latents: np.ndarray, condition: np.ndarray | None, owner: int = 0) -> Scene:
    grid = (latents.shape[1] // PATCH, latents.shape[2] // PATCH)
    return Scene(config, grid, None if condition is None else first_frame_channels(condition), owner)


@dataclass(frozen=True)
class Compose(Transform):
    """Joins the cameras, writes the prompt, pads the state, and asks for the frozen encoders' features."""

    config: DreamZeroConfig
    tokenizer: Tokenizer
    mosaic: Mosaic
    cameras: tuple[str, ...]
    state_width: int

    def apply_to_observation(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        """The video is not encoded yet: when serving, the episode's memory decides which frames are."""
        config = self.config
        counts = {len(frames) for frames in sample.images.values()}
        require(len(counts) == 1, f"Every camera must send as many frames, not {sorted(counts)}.")
        video = self.mosaic.join([sample.images.get(camera) for camera in self.cameras])
        if config.crop_first:
            video = np.floor(video)
        if config.video_size:
            video = resize(video, *config.video_size)
        state = np.zeros((1, 0), np.float32) if sample.state is None else sample.state
        tokens = prompt_tokens(self.tokenizer, self.mosaic.prompt(sample.instruction), config.max_text_tokens)
        sample = sample.replace(images={}, state=pad_columns(state, self.state_width))
        return sample.with_extras(video=video, text=Pending("text", tokens))

    def apply_to_targets(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        assert sample.state is not None
        extras = dict(sample.extras)
        video = extras.pop("video")
        extras |= {"latents": Pending("vae", to_signed(video)), **first_frame_inputs(video[0], len(video), self.config)}
        blocks = len(sample.targets) // self.config.action_horizon
        # A robot without a state has one row of zeros, which serves every block.
        return sample.replace(state=np.broadcast_to(sample.state, (blocks, self.state_width)), extras=extras)


class Noise(NamedTuple):
    """What is drawn for one clip. Levels are rows of the table of 1000, where 0 is pure noise."""

    video: np.ndarray  # like the latents
    actions: np.ndarray
    frame_levels: np.ndarray
    action_levels: np.ndarray

    @classmethod
    def draw(cls, sample: Sample, config: DreamZeroConfig, rng: np.random.Generator) -> Self:
        steps = len(sample.targets)
        groups = 1 + steps // config.action_horizon  # frame 0, then the blocks
        if config.decouple_video_action_noise:
            levels = (flow.TRAIN_STEPS * rng.beta(1, 3, groups)).astype(int).clip(max=flow.TRAIN_STEPS - 1)
            action_levels = rng.integers(flow.TRAIN_STEPS, size=steps)
        else:
            levels = rng.integers(flow.TRAIN_STEPS, size=groups)
            action_levels = levels[1:].repeat(config.action_horizon)
        video = rng.standard_normal(sample.extras["latents"].shape, np.float32)
        actions = rng.standard_normal(sample.targets.shape, np.float32)
        frame_levels = np.concatenate([levels[:1], levels[1:].repeat(config.block_frames)])
        return cls(video, actions, frame_levels, action_levels)


@dataclass(frozen=True)
class DreamZeroBatch:
    """Training reads whole clips and serving one block beside a cache, so this shares no part with `Observation`."""

    tokens: Tokens
    text: Any  # the prompts' features, end to end
    text_rows: TextRows
    clip: Any  # the first frames' features, end to end
    video_target: Any  # a row for each noisy patch
    video_weights: Any  # [noisy patches, 1]
    action_target: Any
    action_weights: Any  # 0 on padded dimensions
    counts: Mapping[str, float]  # latent frames and action steps


def training_batch(
    samples: Sequence[Sample], noises: Sequence[Noise], action_dims: Sequence[int], config: DreamZeroConfig
) -> DreamZeroBatch:
    sequencer, table, parts = Sequencer(config), flow.table(config.shift), []
    for owner, (sample, noise, real) in enumerate(zip(samples, noises, action_dims, strict=True)):
        assert sample.state is not None
        latents, actions = sample.extras["latents"], sample.targets
        clean, video_noise = frame_patches(latents), frame_patches(noise.video)
        frame_sigmas, action_sigmas = table[noise.frame_levels], table[noise.action_levels]
        noisy = Noisy(
            flow.noised(clean, video_noise, frame_sigmas.astype(np.float32)[:, None, None]),
            frame_sigmas,
            flow.noised(actions, noise.actions, action_sigmas.astype(np.float32)[:, None]),
            action_sigmas,
        )
        sequencer.add_clip(
            open_scene(config, latents, sample.extras.get("condition"), owner), clean, noisy, sample.state
        )
        # A frame's error is its mean. So is a step's, over the padded width, although only real dimensions count.
        frame_weights = flow.bell_weight(frame_sigmas, config.shift) / clean[0].size
        is_real = np.arange(actions.shape[1]) < real
        parts.append(
            {
                "text": sample.extras["text"],
                "clip": sample.extras["clip"],
                "video_target": np.concatenate(video_noise - clean),
                "video_weights": frame_weights.repeat(clean.shape[1])[:, None],
                "action_target": noise.actions - actions,
                "action_weights": np.outer(flow.bell_weight(action_sigmas, config.shift), is_real) / len(is_real),
            }
        )
    arrays = {name: np.concatenate([part[name] for part in parts], dtype=np.float32) for name in parts[0]}
    text_rows = TextRows.of([len(part["text"]) for part in parts], config.max_text_tokens)
    frames = sum(len(noise.frame_levels) for noise in noises)
    counts = {"dynamics": float(frames), "action": float(len(arrays["action_target"]))}
    return DreamZeroBatch(sequencer.tokens(text_rows.key_lengths), text_rows=text_rows, counts=counts, **arrays)


class Seen:
    """What one call shows. It is no dataclass, so its arrays stay on the host, where the encoders read them."""

    def __init__(self, sample: Sample, negative_prompt: Pending | None, config: DreamZeroConfig) -> None:
        assert sample.state is not None
        self.task = (sample.embodiment, sample.instruction)
        self.video = block_frames(sample.extras["video"], config.block_pictures)  # in 0..255
        self.state = sample.state
        self.prompt: np.ndarray = sample.extras["text"]
        self.negative_prompt = negative_prompt  # None without guidance


@dataclass(frozen=True)
class Observation:
    """One call of one episode."""

    seen: Seen
    noise: Any  # [1, horizon, padded width]
    video_noise: Any  # [1, latent frames of a block, rows, columns, channels]
