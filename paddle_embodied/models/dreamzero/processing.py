"""From samples to DreamZero's batches. Clips may differ in length and size, and none is padded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from paddle_embodied.backbones.clip_inputs import clip_pixels
from paddle_embodied.backbones.umt5_inputs import prompt_tokens
from paddle_embodied.backbones.wan_layout import PATCH, TextLayout
from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.errors import require
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.text import Tokenizer
from paddle_embodied.models.dreamzero.config import DreamZeroConfig
from paddle_embodied.models.dreamzero.mosaics import NEGATIVE_PROMPT, Mosaic
from paddle_embodied.models.dreamzero.tokens import Noisy, Scene, Sequencer, Tokens, first_frame_channels, frame_patches
from paddle_embodied.nn import flow
from paddle_embodied.transforms.images import resize, to_signed
from paddle_embodied.transforms.vectors import RelativeActions, pad_columns


class RelativeToBlock(RelativeActions):
    """Each block's actions are offsets from that block's own state."""

    def _shifted(self, actions: np.ndarray, sample: Sample, sign: int) -> np.ndarray:
        assert sample.state is not None
        states = sample.state.repeat(len(actions) // len(sample.state), axis=0)
        shifted = actions.copy()
        shifted[:, list(self.action_dims)] += sign * states[:, list(self.state_dims)]
        return shifted


@dataclass(frozen=True)
class KeepBlockFrames(Transform):
    """When serving, thins or stretches the frames since the last call to a block's, after the oldest as a lead-in."""

    pictures: int

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        if sample.actions is not None:
            return sample
        counts = {len(frames) for frames in sample.images.values()}
        require(len(counts) == 1, f"Every camera must send as many frames, not {sorted(counts)}.")
        count = counts.pop()
        kept = [0] if count == 1 else [0, *((np.arange(1, self.pictures + 1) * count - 1) // self.pictures)]
        return sample.replace(images={camera: frames[kept] for camera, frames in sample.images.items()})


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

    def _text(self, prompt: str) -> Pending:
        return Pending("text", prompt_tokens(self.tokenizer, prompt, self.config.max_text_tokens))

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        config = self.config
        video = self.mosaic.join([sample.images.get(camera) for camera in self.cameras])
        video = resize(video, *config.video_size) if config.video_size else video
        blocks = 1 if sample.actions is None else len(sample.actions) // config.action_horizon
        state = np.zeros((blocks, 0), np.float32) if sample.state is None else sample.state
        sample = sample.replace(images={}, state=pad_columns(state, self.state_width))
        sample = sample.with_extras(text=self._text(self.mosaic.prompt(sample.instruction)))
        if sample.actions is None:  # which frames are encoded depends on the episode's memory
            guide = {} if config.guidance == 1 else {"negative": self._text(NEGATIVE_PROMPT)}
            return sample.with_extras(video=video, **guide)
        first = first_frame_inputs(video[0], len(video), config)
        return sample.with_extras(latents=Pending("vae", to_signed(video)), **first)


class Noise(NamedTuple):
    """What is drawn for one clip. Levels are rows of the table of 1000, where 0 is pure noise."""

    video: np.ndarray  # like the latents
    actions: np.ndarray
    frame_levels: np.ndarray
    action_levels: np.ndarray

    @classmethod
    def draw(cls, sample: Sample, config: DreamZeroConfig, rng: np.random.Generator) -> Self:
        assert sample.actions is not None
        steps = len(sample.actions)
        groups = 1 + steps // config.action_horizon  # frame 0, then the blocks
        if config.decouple_video_action_noise:
            levels = (flow.TRAIN_STEPS * rng.beta(1, 3, groups)).astype(int).clip(max=flow.TRAIN_STEPS - 1)
            action_levels = rng.integers(flow.TRAIN_STEPS, size=steps)
        else:
            levels = rng.integers(flow.TRAIN_STEPS, size=groups)
            action_levels = levels[1:].repeat(config.action_horizon)
        video, actions = (rng.standard_normal(x.shape, np.float32) for x in (sample.extras["latents"], sample.actions))
        return cls(video, actions, levels.repeat(config.block_frames)[config.block_frames - 1 :], action_levels)


@dataclass(frozen=True)
class DreamZeroBatch:
    tokens: Tokens
    text: Any  # the prompts' features, end to end
    text_layout: TextLayout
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
        assert sample.actions is not None
        assert sample.state is not None
        latents, actions = sample.extras["latents"], sample.actions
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
        width = actions.shape[1]
        parts.append(
            {
                "text": sample.extras["text"],
                "clip": sample.extras["clip"],
                "video_target": np.concatenate(video_noise - clean),
                "video_weights": frame_weights.repeat(clean.shape[1])[:, None],
                "action_target": noise.actions - actions,
                "action_weights": np.outer(flow.bell_weight(action_sigmas, config.shift), np.arange(width) < real)
                / width,
            }
        )
    arrays = {name: np.concatenate([part[name] for part in parts], dtype=np.float32) for name in parts[0]}
    text_layout = TextLayout.of([len(part["text"]) for part in parts], config.max_text_tokens)
    frames = sum(len(noise.frame_levels) for noise in noises)
    counts = {"dynamics": float(frames), "action": float(len(arrays["action_target"]))}
    return DreamZeroBatch(sequencer.tokens(text_layout.key_lengths), text_layout=text_layout, counts=counts, **arrays)


class Observation:
    """One call of a rollout. It is no dataclass, so its arrays stay on the host, where the encoders read them."""

    def __init__(self, sample: Sample, video_noise: np.ndarray, action_noise: np.ndarray) -> None:
        assert sample.state is not None
        self.task = (sample.embodiment, sample.instruction)
        self.video: np.ndarray = sample.extras["video"]  # one frame, or a lead-in and a block's; in 0..255
        self.prompts: list[np.ndarray] = [sample.extras[name] for name in ("text", "negative") if name in sample.extras]
        self.state, self.video_noise, self.action_noise = sample.state, frame_patches(video_noise), action_noise
        self.counts: Mapping[str, float] = {}
