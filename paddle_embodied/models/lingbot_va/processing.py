"""From samples to LingBot-VA's batches. Clips of any length and size are laid end to end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from paddle_embodied.backbones.umt5_inputs import prompt_tokens
from paddle_embodied.backbones.wan_layout import (
    PATCH,
    TextLayout,
    TokenLayout,
    grid_positions,
    grid_radians,
    owner_ranges,
    time_features,
)
from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.errors import require
from paddle_embodied.core.ranges import Ranges, Span, offsets
from paddle_embodied.core.sample import Sample, Transform
from paddle_embodied.core.text import Tokenizer
from paddle_embodied.models.lingbot_va.config import LingBotVAConfig
from paddle_embodied.models.lingbot_va.views import Tiling
from paddle_embodied.nn import flow
from paddle_embodied.nn.positions import Angles
from paddle_embodied.transforms.images import to_signed


def action_positions(frames: int, per_frame: int, first_frame: int = 0) -> np.ndarray:
    """A frame's actions are spread between it and the next, one row and one column outside the picture."""
    times = np.add.outer(first_frame + np.arange(frames), np.arange(1, per_frame + 1) / (per_frame + 1))
    return np.pad(times.reshape(-1, 1), ((0, 0), (0, 2)), constant_values=-1)


@dataclass(frozen=True)
class ForEncoders(Transform):
    """Names what the frozen encoders should read. When serving the pixels stay, since the policy streams them."""

    tokenizer: Tokenizer
    config: LingBotVAConfig

    def apply(self, sample: Sample, rng: np.random.Generator | None) -> Sample:
        config, stride = self.config, self.config.vae.stride
        require(
            config.camera_layout == "row" or len(sample.images) == 3,
            f"model.camera_layout=wrists_above needs all three cameras, and a sample has {len(sample.images)}.",
        )
        views = [to_signed(frames) for frames in sample.images.values()]
        sizes = tuple((view.shape[1] // stride, view.shape[2] // stride) for view in views)
        text, no_text = (
            Pending("text", prompt_tokens(self.tokenizer, prompt, config.max_text_tokens))
            for prompt in (sample.instruction, "")
        )
        return sample.with_extras(
            views=views if sample.actions is None else [Pending("vae", view) for view in views],
            cameras=tuple(sample.images),
            tiling=Tiling(config.camera_layout, sizes),
            text=text,
            no_text=no_text,
        ).replace(images={})


@dataclass(frozen=True)
class Observation:
    """What `predict` takes: one robot's images since the last call."""

    views: Sequence[Any]  # [images, H, W, 3] in -1..1, for each camera
    cameras: tuple[str, ...]
    tiling: Tiling
    text: Any  # [tokens, text width]
    no_text: Any
    used: Any  # [action channels]: 1 for those that the robot has
    video_noise: Any  # [a chunk's tokens, 4 * latent channels]
    action_noise: Any  # [a chunk's actions, action channels]

    @classmethod
    def of(cls, sample: Sample, rng: np.random.Generator, config: LingBotVAConfig) -> Self:
        given = {name: sample.extras[name] for name in ("views", "cameras", "tiling", "text", "no_text", "used")}
        video = (config.chunk_frames * given["tiling"].tokens, PATCH**2 * config.vae.channels)
        actions = (config.chunk_frames * config.actions_per_frame, len(given["used"]))
        noise = [rng.standard_normal(shape, np.float32) for shape in (video, actions)]
        return cls(**given, video_noise=noise[0], action_noise=noise[1])


@dataclass(frozen=True)
class Noise:
    """For one stream of one clip."""

    levels: np.ndarray  # [frames]
    values: np.ndarray  # [frames, tokens of a frame, width]

    @classmethod
    def draw(cls, rng: np.random.Generator, shape: tuple[int, ...], shift: float, first_index: int = 0) -> Self:
        levels = flow.table(shift)[rng.integers(first_index, flow.TRAIN_STEPS, shape[0])]
        return cls(levels, rng.standard_normal(shape, np.float32))

    def onto(self, data: np.ndarray) -> np.ndarray:
        return flow.noised(data, self.values, self.levels.astype(np.float32)[:, None, None])


@dataclass(frozen=True)
class Clip:
    """A training sample with its random draws."""

    video: np.ndarray  # [frames, tokens of a frame, 4 * latent channels]
    actions: np.ndarray  # [frames, actions of a frame, action channels]
    grid: tuple[int, int]
    used: np.ndarray
    text: np.ndarray
    video_noise: Noise
    action_noise: Noise
    history_noise: Noise | None

    @classmethod
    def draw(cls, sample: Sample, rng: np.random.Generator, config: LingBotVAConfig) -> Self:
        extras, tiling = sample.extras, sample.extras["tiling"]
        video = tiling.to_tokens(extras["views"]).reshape(len(extras["views"][0]), tiling.tokens, -1)
        actions = np.reshape(np.asarray(sample.actions), (len(video), config.actions_per_frame, -1))
        is_noisy, is_empty = rng.random(2) < (config.noisy_history, config.empty_prompts)
        return cls(
            video,
            actions,
            tiling.grid,
            extras["used"],
            extras["no_text" if is_empty else "text"],
            Noise.draw(rng, video.shape, config.video_shift),
            Noise.draw(rng, actions.shape, config.action_shift),
            Noise.draw(rng, video.shape, config.video_shift, flow.TRAIN_STEPS // 2) if is_noisy else None,
        )


@dataclass(frozen=True)
class Modality:
    """The video or the actions of a batch: the noisy tokens of every clip, then the history's."""

    inputs: Any  # [tokens, width]
    time_features: Any  # a row for each frame
    target: Any  # [noisy tokens, width]
    weights: Any  # broadcasts to `target`; a clip's add up to its mean bell weight


@dataclass(frozen=True)
class TrainingBatch:
    """Tokens run: noisy video, noisy actions, history video, history actions; each clip after clip."""

    video: Modality
    actions: Modality
    order: Any  # each token's row in [video, actions]
    layout: TokenLayout
    text: Any
    text_layout: TextLayout
    counts: Mapping[str, float]


@dataclass(frozen=True)
class _Run:
    """One clip's tokens of one kind."""

    owner: int
    inputs: np.ndarray  # [frames, tokens of a frame, width]
    levels: np.ndarray
    positions: np.ndarray

    @property
    def tokens(self) -> int:
        return len(self.positions)


def _runs(owner: int, clip: Clip, chunk: int) -> list[_Run]:
    """The four kinds, in the order of a batch."""
    frames, per_frame, _ = clip.actions.shape
    in_video, in_actions = grid_positions(frames, *clip.grid), action_positions(frames, per_frame)
    history = clip.history_noise
    read = (frames - 1) // chunk * chunk  # nothing comes after the last chunk's actions, so nothing reads them
    return [
        _Run(owner, clip.video_noise.onto(clip.video), clip.video_noise.levels, in_video),
        _Run(owner, clip.action_noise.onto(clip.actions) * clip.used, clip.action_noise.levels, in_actions),
        _Run(owner, history.onto(clip.video), history.levels, in_video)
        if history
        else _Run(owner, clip.video, np.zeros(frames), in_video),
        _Run(owner, clip.actions[:read], np.zeros(read), in_actions[: read * per_frame]),
    ]


def _spans(runs: Sequence[_Run], starts: Sequence[int], chunk: int, window: int) -> Iterator[Span]:
    """One clip's attention. Chunk c's video has rank 2c, and its actions 2c + 1.

    A token sees the history of the `window` ranks before its own, and the tokens of its own kind and rank.
    """

    def tokens(kind: int, first: int, end: int) -> tuple[int, int]:
        frames, per_frame, _ = runs[kind].inputs.shape
        low, high = (starts[kind] + per_frame * min(frames, max(0, index) * chunk) for index in (first, end))
        return low, high

    for kind, run in enumerate(runs):
        for index in range(-(-len(run.inputs) // chunk)):
            own, rank = tokens(kind, index, index + 1), 2 * index + kind % 2
            yield Span(*own, *own)
            yield Span(*own, *tokens(2, (rank - window + 1) // 2, (rank + 1) // 2))
            yield Span(*own, *tokens(3, (rank - window) // 2, rank // 2))


def _rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])


def _modality(
    runs: Sequence[_Run], noisy: Sequence[tuple[np.ndarray, Noise, np.ndarray]], shift: float, time_width: int
) -> Modality:
    """`noisy` has each clip's data, its noise and the mask of its channels."""
    weights = []
    for data, noise, used in noisy:
        cells = data[..., 0].size * data.shape[-1] * used.mean()
        weights.append(np.outer(flow.bell_weight(noise.levels, shift).repeat(data.shape[1]), used / cells))
    return Modality(
        _rows([run.inputs for run in runs]),
        time_features(np.concatenate([run.levels for run in runs]), time_width),
        _rows([noise.values - data for data, noise, _ in noisy]),
        np.concatenate(weights).astype(np.float32),
    )


def training_batch(clips: Sequence[Clip], chunk: int, window: int, config: LingBotVAConfig) -> TrainingBatch:
    """Each clip counts the same in the loss, however long it is, as in the authors' batches of one."""
    by_clip = [_runs(owner, clip, chunk) for owner, clip in enumerate(clips)]
    kinds = [list(runs) for runs in zip(*by_clip, strict=True)]
    runs, video, actions = sum(kinds, []), kinds[0] + kinds[2], kinds[1] + kinds[3]
    starts = offsets(run.tokens for run in runs)
    edges = starts[:: len(clips)]
    # Video and actions are embedded apart, so inputs and time rows run: both kinds of video, both kinds of actions.
    order = np.argsort(np.concatenate([np.arange(edges[kind], edges[kind + 1]) for kind in (0, 2, 1, 3)]))
    per_frame = [run.inputs.shape[1] for run in video + actions for _ in run.levels]
    text_layout = TextLayout.of([len(clip.text) for clip in clips], config.max_text_tokens)
    layout = TokenLayout(
        np.repeat(np.arange(len(per_frame), dtype=np.int32), per_frame)[order],
        Angles.of(grid_radians(np.concatenate([run.positions for run in runs]), config.dit.head_size)),
        Ranges(span for i, own in enumerate(by_clip) for span in _spans(own, starts[i :: len(clips)], chunk, window)),
        owner_ranges(((run.tokens, run.owner) for run in runs), text_layout.key_lengths),
    )
    width = config.dit.time_width
    return TrainingBatch(
        _modality(video, [(clip.video, clip.video_noise, np.ones(1)) for clip in clips], config.video_shift, width),
        _modality(
            actions, [(clip.actions, clip.action_noise, clip.used) for clip in clips], config.action_shift, width
        ),
        order,
        layout,
        np.concatenate([clip.text for clip in clips]),
        text_layout,
        dict.fromkeys(("video", "action"), float(len(clips))),
    )
