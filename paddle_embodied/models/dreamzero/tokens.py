"""The tokens of one pass through the transformer, and which see which. No Paddle.

Latents are held as patches, [frames, tokens of a frame, 4 * channels], so more channels are just more columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from paddle_embodied.backbones import wan_tokens
from paddle_embodied.backbones.wan_tokens import PATCH, TokenRows
from paddle_embodied.core.ranges import Ranges, offsets
from paddle_embodied.models.dreamzero.config import MASK_CHANNELS, DreamZeroConfig
from paddle_embodied.nn.flow import TRAIN_STEPS
from paddle_embodied.nn.positions import Angles, frequencies, sinusoid


def frame_patches(latents: np.ndarray) -> np.ndarray:
    """From the autoencoder's [frames, height, width, channels]."""
    return wan_tokens.to_patches(latents.transpose(3, 0, 1, 2)).reshape(len(latents), -1, latents.shape[-1] * PATCH**2)


def first_frame_channels(latents: np.ndarray) -> np.ndarray:
    """Wan2.1's extra input: a mask of frame 0, then the latents of that frame followed by grey ones."""
    mask = np.zeros((*latents.shape[:-1], MASK_CHANNELS), np.float32)
    mask[0] = 1
    return frame_patches(np.concatenate([mask, latents], axis=-1))


class Noisy(NamedTuple):
    """A clip's video and actions, each with its noise levels."""

    video: np.ndarray
    frame_sigmas: np.ndarray
    actions: np.ndarray
    action_sigmas: np.ndarray


@dataclass(frozen=True, eq=False)
class Run:
    """Neighbouring tokens of one kind that see the same keys."""

    values: np.ndarray
    sigmas: np.ndarray
    radians: np.ndarray
    owner: int


@dataclass(frozen=True)
class Scene:
    """One clip, or one rollout since its last start. It gives tokens their positions."""

    config: DreamZeroConfig
    grid: tuple[int, int]  # rows and columns of tokens in a frame
    condition: np.ndarray | None = None  # `first_frame_channels`
    owner: int = 0  # whose prompt and CLIP tokens it reads

    def frames(self, block: int) -> slice:
        """The latent frames of a block. Block -1 is frame 0."""
        return slice(max(0, 1 + block * self.config.block_frames), 1 + (block + 1) * self.config.block_frames)

    def video(self, block: int, patches: np.ndarray, sigma: float) -> Run:
        frames = self.frames(block)
        if self.condition is not None:
            patches = np.concatenate([patches, self.condition[frames]], axis=-1)
        positions = wan_tokens.grid_positions(len(patches), *self.grid, frames.start)
        radians = wan_tokens.grid_radians(positions, self.config.dit.head_size)
        return Run(patches.reshape(len(positions), -1), np.full(len(positions), sigma), radians, self.owner)

    def vectors(self, block: int, values: np.ndarray, sigmas: np.ndarray | float) -> Run:
        """A block's actions, or its state. Each kind counts its own positions from 0."""
        radians = wan_tokens.line_radians(block * len(values) + np.arange(len(values)), self.config.dit.head_size)
        return Run(values, np.broadcast_to(sigmas, len(values)), radians, self.owner)


@dataclass(frozen=True)
class Tokens:
    """Their order is actions, noisy video, clean video, states. The last layer computes only the first two kinds."""

    actions: Any  # None, like `action_times` and `states`, in a pass that only fills the cache
    action_times: Any
    patches: Any
    noisy: int  # how many of the patches
    states: Any
    times: Any  # a row for each distinct noise level
    layout: TokenRows


class Sequencer:
    """Collects the runs of a pass, then lays them end to end."""

    def __init__(self, config: DreamZeroConfig) -> None:
        self.config = config
        self.actions: list[Run] = []
        self.noisy: list[Run] = []
        self.clean: list[Run] = []
        self.states: list[Run] = []
        self.sees: dict[Run, Sequence[Run]] = {}

    def add_clean(self, video: Run, earlier: Sequence[Run] = ()) -> None:
        self.clean.append(video)
        self.sees[video] = [*earlier, video]

    def add_block(self, video: Run, actions: Run, state: Run, earlier: Sequence[Run] = ()) -> None:
        """A block to be denoised, as when sampling: all its tokens see each other."""
        self.noisy.append(video)
        self.actions.append(actions)
        self.states.append(state)
        self.sees |= dict.fromkeys((video, actions, state), (*earlier, video, actions, state))

    def add_clip(self, scene: Scene, clean: np.ndarray, noisy: Noisy, states: np.ndarray) -> None:
        """Teacher forcing: each noisy block sees the clean frames before it. The last clean block has no reader."""
        first = scene.video(-1, noisy.video[:1], noisy.frame_sigmas[0])
        self.noisy.append(first)
        self.sees[first] = [first]
        earlier: list[Run] = []
        for block, state in enumerate(states):
            before = scene.video(block - 1, clean[scene.frames(block - 1)], 0.0)
            self.add_clean(before, earlier)
            earlier.append(before)
            frames, horizon = scene.frames(block), self.config.action_horizon
            steps = slice(block * horizon, (block + 1) * horizon)
            video = scene.video(block, noisy.video[frames], noisy.frame_sigmas[frames.start])
            actions = scene.vectors(block, noisy.actions[steps], noisy.action_sigmas[steps])
            alone = scene.vectors(block, state[None], actions.sigmas[0])
            self.add_block(video, actions, alone, earlier)
            self.sees[alone] = [alone]  # unlike when sampling; the released weights were trained so

    def tokens(self, text_keys: Sequence[int], cached: int = 0) -> Tokens:
        """`text_keys` has each owner's count. Every token also sees the `cached` keys, which come first."""
        size, runs = self.config.dit, [*self.actions, *self.noisy, *self.clean, *self.states]
        starts = offsets(len(run.values) for run in runs)
        place = {run: (starts[i], starts[i + 1]) for i, run in enumerate(runs)}
        key_place = {run: (cached + start, cached + end) for run, (start, end) in place.items()}
        spans = [(*place[run], *key_place[seen]) for run in runs for seen in self.sees[run]]
        sigmas, groups = np.unique(np.concatenate([run.sigmas for run in runs]), return_inverse=True)
        owners = [(len(run.values), run.owner) for run in runs]
        layout = TokenRows(
            groups.astype(np.int32),
            Angles.of(np.concatenate([run.radians for run in runs])),
            Ranges([(0, starts[-1], 0, cached), *spans]),
            wan_tokens.owner_ranges(owners, text_keys),
            wan_tokens.owner_ranges(owners, [self.config.clip.tokens] * len(text_keys)),
        )
        action_times = None
        if self.actions:
            times = TRAIN_STEPS * np.concatenate([run.sigmas for run in self.actions])
            action_times = sinusoid(times, frequencies(size.width // 2, 10_000.0))
        return Tokens(
            actions=_joined(self.actions),
            action_times=action_times,
            patches=_joined(self.noisy + self.clean),
            noisy=sum(len(run.values) for run in self.noisy),
            states=_joined(self.states),
            times=wan_tokens.time_features(sigmas, size.time_width),
            layout=layout,
        )


def _joined(runs: Sequence[Run]) -> np.ndarray | None:
    return np.concatenate([run.values for run in runs], dtype=np.float32) if runs else None
